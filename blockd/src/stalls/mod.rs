//! For how long each owner has been stalled on storage.
//!
//! An owner's disks share one timeline. A memory file is shared, so it has one for each process that faulted on it.
//! An owner's time is the union of its own, its process's, and that of the faults whose process is not known.
//! Once an owner's process has been named, its past is summed up now and then, and forgotten.

mod record;
mod timeline;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

pub use record::Inherited;
use timeline::covered;
pub use timeline::{Micros, Timeline, now};

use crate::attachment::Attachment;
use crate::daemon::Daemon;

/// One owner's time.
pub struct Account {
    pub timeline: Arc<Timeline>,
    summed: Mutex<Summed>,
}

#[derive(Clone, Copy)]
struct Summed {
    total: Micros,
    /// The timelines count from here on.
    until: Micros,
    process: Option<u32>,
}

impl Account {
    pub fn starting_now() -> Self {
        Self::new(Summed { total: 0, until: now(), process: None })
    }

    fn new(summed: Summed) -> Self {
        Self { timeline: Arc::default(), summed: Mutex::new(summed) }
    }
}

/// The waits for one memory file, by process. `None` is for the kernel's threads, and for those that are gone.
#[derive(Default)]
pub struct PageFaults(Mutex<HashMap<Option<u32>, Arc<Timeline>>>);

impl PageFaults {
    pub fn of(&self, process: Option<u32>) -> Arc<Timeline> {
        self.0.lock().entry(process).or_default().clone()
    }

    fn spans(&self, counts: impl Fn(u32) -> bool, now: Micros) -> Vec<Range<Micros>> {
        let timelines = self.0.lock();
        let counted = timelines.iter().filter(|(process, _)| process.is_none_or(&counts));
        counted.flat_map(|(_, timeline)| timeline.spans(now)).collect()
    }

    fn forget_until(&self, time: Micros) {
        // The count first: a wait that ends between the two must not be lost.
        self.0.lock().retain(|_, timeline| (Arc::strong_count(timeline) > 1) | timeline.forget_until(time));
    }
}

impl Attachment {
    fn page_faults(&self) -> Option<&PageFaults> {
        self.memory.as_ref()?.file.device.page_faults()
    }

    /// `counts` says which processes' page faults do.
    fn stalled_until(&self, summed: &Summed, counts: impl Fn(u32) -> bool, now: Micros) -> Micros {
        let mut spans = self.user.account.timeline.spans(now);
        spans.extend(self.page_faults().map(|faults| faults.spans(counts, now)).unwrap_or_default());
        summed.total + covered(spans, summed.until..now)
    }

    /// Returns the time before which it needs no timeline any more.
    fn sum_up_stalls(&self) -> Micros {
        let (mut summed, now) = (self.user.account.summed.lock(), now());
        if summed.process.is_some() || self.memory.is_none() {
            let total = self.stalled_until(&summed, |pid| summed.process == Some(pid), now);
            (summed.total, summed.until) = (total, now);
            self.user.account.timeline.forget_until(now);
        }
        summed.until
    }
}

impl Daemon {
    pub fn stalled(&self, owner: &str, process: Option<u32>) -> Duration {
        let Some(attachment) = self.attachment(owner) else { return Duration::ZERO };
        let mut summed = attachment.user.account.summed.lock();
        summed.process = process.or(summed.process);
        crate::changes::note();
        let counts = |pid| summed.process.is_none_or(|own| own == pid);
        Duration::from_micros(attachment.stalled_until(&summed, counts, now()))
    }

    fn sum_up_stalls(&self) {
        let (attachments, mut needed) = (self.all_attachments(), HashMap::new());
        for attachment in &attachments {
            let until = attachment.sum_up_stalls();
            if let (Some(memory), Some(faults)) = (&attachment.memory, attachment.page_faults()) {
                let (_, earliest) = needed.entry(memory.file.device.number).or_insert((faults, until));
                *earliest = until.min(*earliest);
            }
        }
        needed.into_values().for_each(|(faults, earliest)| faults.forget_until(earliest));
    }
}
