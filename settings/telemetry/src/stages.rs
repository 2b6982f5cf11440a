//! Timing the spans whose target is `stage`.

use std::sync::LazyLock;
use std::time::Instant;

use prometheus::HistogramVec;
use tracing::span::{Attributes, Id};
use tracing::{Metadata, Subscriber};
use tracing_subscriber::Layer;
use tracing_subscriber::layer::Context;
use tracing_subscriber::registry::{LookupSpan, SpanRef};

static SECONDS: LazyLock<HistogramVec> = LazyLock::new(|| {
    crate::histograms(
        "stage_seconds",
        "How long each stage of a start, a capture or a fetch took",
        &["stage"],
    )
});

pub struct Timer;

struct Began(Instant);

pub fn is_stage(metadata: &Metadata<'_>) -> bool {
    metadata.is_span() && metadata.target() == "stage"
}

pub fn seconds_of<'a, S: LookupSpan<'a>>(span: &SpanRef<'a, S>) -> Option<f64> {
    span.extensions().get().map(|Began(at)| at.elapsed().as_secs_f64())
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Timer {
    fn on_new_span(&self, _: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        context.span(id).inspect(|span| span.extensions_mut().insert(Began(Instant::now())));
    }

    fn on_close(&self, id: Id, context: Context<'_, S>) {
        if let Some(span) = context.span(&id)
            && let Some(seconds) = seconds_of(&span)
        {
            SECONDS.with_label_values(&[span.name()]).observe(seconds);
        }
    }
}
