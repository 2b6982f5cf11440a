//! Shows how imports are going: as bars for people, or as lines of JSON for programs.

use std::io::{self, Write};
use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_importer::{OnProgress, Progress};
use indicatif::{MultiProgress, ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};
use parking_lot::Mutex;
use serde_json::{Value, json};

const EVENT_INTERVAL: Duration = Duration::from_millis(100);
const IMAGE_BAR: &str = "{prefix:30!} {wide_bar} {bytes:>10}/{total_bytes:10} {msg}";
const LIST_BAR: &str = "{pos}/{len} images {wide_bar} {elapsed}, about {eta} to go";

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Mode {
    /// Bars on standard error, if that is a terminal
    Bar,
    /// One JSON object a line on standard output
    Json,
    None,
}

pub struct Display {
    mode: Mode,
    bars: MultiProgress,
}

impl Display {
    pub fn new(mode: Mode) -> Self {
        let target =
            if mode == Mode::Bar { ProgressDrawTarget::stderr() } else { ProgressDrawTarget::hidden() };
        Self { mode, bars: MultiProgress::with_draw_target(target) }
    }

    /// Follows one import, until the result is dropped.
    pub fn image(&self, label: &str) -> OnProgress {
        let bar = self.bar(IMAGE_BAR, 1).with_prefix(label.to_owned());
        bar.tick();
        Arc::new(move |progress| {
            bar.update(|state| {
                state.set_len(progress.total_bytes);
                state.set_pos(progress.done_bytes);
            });
            bar.set_message(format!("layer {}/{}", progress.layer, progress.layers));
        })
    }

    pub fn list(&self, entries: usize) -> ProgressBar {
        let bar = self.bar(LIST_BAR, entries as u64);
        bar.tick();
        bar
    }

    /// A line on standard error, above the bars.
    pub fn say(&self, line: &str) {
        if self.mode == Mode::Bar {
            self.bars.suspend(|| _ = writeln!(io::stderr(), "{line}"));
        }
    }

    fn bar(&self, template: &str, length: u64) -> ProgressBar {
        let style = ProgressStyle::with_template(template).expect("the template is valid");
        let bar = ProgressBar::with_draw_target(Some(length), ProgressDrawTarget::hidden());
        self.bars.insert(0, bar.with_style(style).with_finish(ProgressFinish::AndClear))
    }
}

/// Prints an event for each new layer, for the end, and ten times a second between them.
pub fn events() -> OnProgress {
    let latest = Mutex::new((Progress::default(), Instant::now()));
    Arc::new(move |progress| {
        let Progress { done_bytes, total_bytes, layer, layers } = progress;
        let (shown, shown_at) = &mut *latest.lock();
        let due = layer != shown.layer || done_bytes == total_bytes || shown_at.elapsed() >= EVENT_INTERVAL;
        if due && progress != *shown {
            (*shown, *shown_at) = (progress, Instant::now());
            emit(&json!({
                "event": "progress",
                "done_bytes": done_bytes,
                "total_bytes": total_bytes,
                "layer": layer,
                "layers": layers,
            }));
        }
    })
}

/// The import is worth finishing even if nobody reads this any more.
pub fn emit(event: &Value) {
    _ = writeln!(io::stdout(), "{event}");
}
