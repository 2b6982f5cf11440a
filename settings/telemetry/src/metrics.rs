//! Declaring metrics, and writing them out.
//!
//! Names are given without their prefix, `aenv_PROGRAM_`. So the same code measures any daemon, and a server can pass
//! blockd's page on with its own.

use prometheus::core::Collector;
use prometheus::proto::MetricFamily;
use prometheus::{CounterVec, GaugeVec, HistogramOpts, HistogramVec, IntCounterVec, Opts, TextEncoder};

/// From a warm read to an upload that waits for a store that is away.
const BUCKETS_SECONDS: [f64; 17] =
    [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 600.0];
const VALID: &str = "names and labels are constants, and each is declared once";

/// For a `static`. A series is shown from when its labels are first used.
pub fn counters(name: &str, help: &str, labels: &[&str]) -> IntCounterVec {
    registered(IntCounterVec::new(Opts::new(name, help), labels))
}

/// The same, for times in seconds.
pub fn histograms(name: &str, help: &str, labels: &[&str]) -> HistogramVec {
    registered(HistogramVec::new(HistogramOpts::new(name, help).buckets(BUCKETS_SECONDS.into()), labels))
}

fn registered<T: Collector + Clone + 'static>(made: prometheus::Result<T>) -> T {
    made.and_then(|metric| prometheus::register(Box::new(metric.clone())).map(|()| metric)).expect(VALID)
}

/// One scrape. It begins with all that has been counted, and with what is known of the process.
pub struct Page {
    program: &'static str,
    families: Vec<MetricFamily>,
}

impl Page {
    /// It blocks briefly, on `/proc`.
    pub fn of(program: &'static str) -> Self {
        let mut page = Self { program, families: prometheus::gather() };
        page.gauges("build_info", "Always 1", "version", [(env!("CARGO_PKG_VERSION"), 1)]);
        crate::process::describe(&mut page);
        page
    }

    pub fn gauge(&mut self, name: &str, help: &str, value: u64) {
        self.real_gauge(name, help, value as f64);
    }

    /// One for each value of a label.
    pub fn gauges<L: AsRef<str>>(
        &mut self,
        name: &str,
        help: &str,
        label: &str,
        values: impl IntoIterator<Item = (L, u64)>,
    ) {
        let gauges = GaugeVec::new(Opts::new(name, help), &[label]).expect(VALID);
        values
            .into_iter()
            .for_each(|(label, value)| gauges.with_label_values(&[label.as_ref()]).set(value as f64));
        self.families.extend(gauges.collect().into_iter().filter(|it| !it.get_metric().is_empty()));
    }

    /// A total that is kept elsewhere.
    pub fn counter(&mut self, name: &str, help: &str, value: u64) {
        self.real_counter(name, help, value as f64);
    }

    pub(crate) fn real_gauge(&mut self, name: &str, help: &str, value: f64) {
        let gauges = GaugeVec::new(Opts::new(name, help), &[]).expect(VALID);
        gauges.with_label_values::<&str>(&[]).set(value);
        self.families.extend(gauges.collect());
    }

    pub(crate) fn real_counter(&mut self, name: &str, help: &str, value: f64) {
        let counters = CounterVec::new(Opts::new(name, help), &[]).expect(VALID);
        counters.with_label_values::<&str>(&[]).inc_by(value);
        self.families.extend(counters.collect());
    }

    /// In Prometheus's text format.
    pub fn into_text(mut self) -> String {
        for family in &mut self.families {
            family.set_name(format!("aenv_{}_{}", self.program, family.name()));
        }
        self.families.sort_by(|a, b| a.name().cmp(b.name()));
        TextEncoder::new().encode_to_string(&self.families).expect("no family is empty")
    }
}
