//! Setting up the logs.

use std::io::{self, IsTerminal};

use aenv_settings::LogFormat;
use tracing::{Event, Span, Subscriber};
use tracing_subscriber::filter::{FilterExt, filter_fn};
use tracing_subscriber::fmt::format::{FmtSpan, Writer};
use tracing_subscriber::fmt::{self, FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::registry::LookupSpan;
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{EnvFilter, Layer};

use crate::json::JsonLines;
use crate::stages::{self, is_stage};

const SANDBOX_TARGET: &str = "sandbox";

/// Sends logs to standard error, filtered by `AENV_LOG`, else by `default_filter`, and begins to time stages.
///
/// With `stage=debug`, each stage of a start, a capture or a fetch is also logged with its time when it ends.
pub fn init_logging(default_filter: &str, format: LogFormat) {
    let filter = EnvFilter::try_from_env("AENV_LOG").unwrap_or_else(|_| EnvFilter::new(default_filter));
    let lines = match format {
        LogFormat::Json => JsonLines(io::stderr).with_filter(filter).boxed(),
        LogFormat::Text => fmt::layer()
            .with_span_events(FmtSpan::CLOSE)
            .event_format(OnlyStagesEnd(fmt::format().with_target(false)))
            .with_writer(io::stderr)
            .with_ansi(io::stderr().is_terminal())
            .with_filter(filter.and(filter_fn(|it| it.target() != SANDBOX_TARGET)))
            .boxed(),
    };
    tracing_subscriber::registry().with(lines).with(stages::Timer.with_filter(filter_fn(is_stage))).init();
}

/// For a task that serves one sandbox. Text leaves it out, since each of its lines has the ID in some form already.
pub fn sandbox_span(id: &str) -> Span {
    tracing::error_span!(target: SANDBOX_TARGET, parent: None, "sandbox", sandbox = id)
}

/// Other spans only lend their fields to events, so their ends are not worth a line.
struct OnlyStagesEnd<F>(F);

impl<S, N, F> FormatEvent<S, N> for OnlyStagesEnd<F>
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
    F: FormatEvent<S, N>,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        line: Writer<'_>,
        event: &Event<'_>,
    ) -> std::fmt::Result {
        if event.metadata().is_span() && !is_stage(event.metadata()) {
            return Ok(());
        }
        self.0.format_event(context, line, event)
    }
}
