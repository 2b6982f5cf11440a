//! Logs as one flat JSON object a line.
//!
//! `tracing-subscriber`'s own JSON nests the fields of spans. Here `sandbox` and `request` are in the same place
//! whether an event has them or a span around it, so that one query finds them all.

use std::fmt::Debug;
use std::io::Write;

use serde_json::{Map, Value};
use tracing::field::{Field, Visit};
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::Layer;
use tracing_subscriber::fmt::MakeWriter;
use tracing_subscriber::layer::Context;
use tracing_subscriber::registry::{LookupSpan, Scope};

use crate::stages::{self, is_stage};

pub struct JsonLines<W>(pub W);

#[derive(Default)]
struct Fields(Map<String, Value>);

impl<W: for<'a> MakeWriter<'a>> JsonLines<W> {
    fn write(&self, level: &Level, Fields(mut line): Fields) {
        line.insert("time".into(), format!("{:.6}", jiff::Timestamp::now()).into());
        line.insert("level".into(), level.as_str().to_lowercase().into());
        // In one piece, or the lines of two threads would mix.
        _ = self.0.make_writer().write_all(format!("{}\n", Value::Object(line)).as_bytes());
    }
}

impl<S, W> Layer<S> for JsonLines<W>
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    W: for<'a> MakeWriter<'a> + 'static,
{
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        let mut fields = Fields::default();
        attributes.record(&mut fields);
        context.span(id).inspect(|span| span.extensions_mut().insert(fields));
    }

    fn on_record(&self, id: &Id, values: &Record<'_>, context: Context<'_, S>) {
        if let Some(span) = context.span(id)
            && let Some(fields) = span.extensions_mut().get_mut::<Fields>()
        {
            values.record(fields);
        }
    }

    fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
        let mut fields = context.event_scope(event).map(Fields::of).unwrap_or_default();
        event.record(&mut fields);
        self.write(event.metadata().level(), fields);
    }

    fn on_close(&self, id: Id, context: Context<'_, S>) {
        let Some(span) = context.span(&id).filter(|span| is_stage(span.metadata())) else { return };
        let mut fields = Fields::of(span.scope());
        fields.0.insert("message".into(), "a stage has ended".into());
        fields.0.insert("stage".into(), span.name().into());
        fields.0.insert("seconds".into(), stages::seconds_of(&span).into());
        self.write(span.metadata().level(), fields);
    }
}

impl Fields {
    /// The innermost span wins.
    fn of<'a, S: LookupSpan<'a>>(scope: Scope<'a, S>) -> Self {
        let own = scope.from_root().filter_map(|span| span.extensions().get::<Self>().map(|it| it.0.clone()));
        Self(own.flatten().collect())
    }

    fn set(&mut self, field: &Field, value: impl Into<Value>) {
        self.0.insert(field.name().into(), value.into());
    }
}

impl Visit for Fields {
    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        self.set(field, format!("{value:?}"));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.set(field, value);
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.set(field, value);
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.set(field, value);
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.set(field, value);
    }

    fn record_f64(&mut self, field: &Field, value: f64) {
        self.set(field, value);
    }
}
