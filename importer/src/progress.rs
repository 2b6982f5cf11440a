//! How far an import has come, in bytes of the layers' blobs.

use std::io::{self, Read};
use std::sync::Arc;

use crate::source::{Blob, Layer};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    /// A layer that was converted before counts at once.
    pub done_bytes: u64,
    pub total_bytes: u64,
    /// Counts from 1.
    pub layer: usize,
    pub layers: usize,
}

/// Called often and from several threads, one call at a time.
pub type OnProgress = Arc<dyn Fn(Progress) + Send + Sync>;

/// Makes the layer report as it is read. `start` is where the import stands before that.
pub(crate) fn watch(mut layer: Layer, start: Progress, report: OnProgress) -> Layer {
    let (open, size) = (layer.open, layer.size);
    layer.open = Box::new(move || Ok(watch_blob(open()?, size, start, report.clone())));
    layer
}

pub(crate) fn watch_blob(blob: Blob, size: u64, start: Progress, report: OnProgress) -> Blob {
    Box::new(Watched { blob, progress: start, end: start.done_bytes.saturating_add(size), report })
}

struct Watched {
    blob: Blob,
    progress: Progress,
    end: u64,
    report: OnProgress,
}

impl Read for Watched {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.blob.read(buffer)?;
        self.progress.done_bytes = self.progress.done_bytes.saturating_add(count as u64).min(self.end);
        (self.report)(self.progress);
        Ok(count)
    }
}
