//! Handing stall times on to the next daemon.
//!
//! The record is written twice a second if it has changed, and else only touched. So its age tells a successor
//! for how long no daemon has served, which counts for those whose requests it finds waiting.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use aenv_registry_cache::format::Format;
use serde::{Deserialize, Serialize};

use super::{Account, Micros, PageFaults, Summed, covered, now};
use crate::changes::Sweep;
use crate::daemon::Daemon;
use crate::error::blocking;
use crate::folder::{self, Folder};

const STALLS: Format = Format { name: "stall times", magic: *b"AENVSTAL", version: 1 };
const SAVE_INTERVAL: Duration = Duration::from_millis(500);
/// The first sum must come after the requests that the last daemon left have been charged.
const SAVES_PER_SUM: u32 = 20;

#[derive(Default, PartialEq, Serialize, Deserialize)]
struct Record {
    /// By the number of each one's last device, which no later attach has.
    owners: BTreeMap<u64, OwnerRecord>,
    /// By the number of a memory file and then by process: one span, as long as all of its waits.
    page_faults: BTreeMap<u64, BTreeMap<u32, (Micros, Micros)>>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
struct OwnerRecord {
    total: Micros,
    process: Option<u32>,
    /// While its process is not known: from when that one's page faults are still to be added.
    open_since: Option<Micros>,
}

/// What the last daemon knew. Without its record, times start from zero.
pub struct Inherited {
    record: Record,
    pub last_served: Micros,
}

impl Inherited {
    pub fn read(folder: &Folder) -> Self {
        let path = folder.stalls();
        let age = fs::metadata(&path).and_then(|file| file.modified()).ok().and_then(|at| at.elapsed().ok());
        let last_served = now().saturating_sub(age.unwrap_or_default().as_micros() as Micros);
        Self { record: STALLS.read_file(&path).unwrap_or_default(), last_served }
    }

    pub fn account(&self, last_device: Option<u64>) -> Account {
        let known = last_device.and_then(|number| self.record.owners.get(&number)).copied();
        let OwnerRecord { total, process, open_since } =
            known.unwrap_or(OwnerRecord { total: 0, process: None, open_since: None });
        Account::new(Summed { total, process, until: open_since.unwrap_or(self.last_served) })
    }

    pub fn page_faults(&self, file: u64) -> PageFaults {
        let faults = PageFaults::default();
        for (&process, &(start, end)) in self.record.page_faults.get(&file).into_iter().flatten() {
            faults.of(Some(process)).add(start..end);
        }
        faults
    }
}

impl Daemon {
    /// Returns once the daemon is ending, and the times have been saved a last time.
    pub async fn keep_stall_times(self: Arc<Self>) {
        let (mut saved, mut sweep) = (None, Sweep::default());
        for round in (1..=SAVES_PER_SUM).cycle() {
            let (is_last, daemon) = (self.ending.is_cancelled(), self.clone());
            let may_differ = sweep.is_due() || round == SAVES_PER_SUM;
            let save = move || {
                if round == SAVES_PER_SUM {
                    daemon.sum_up_stalls();
                }
                Ok(daemon.save_stalls(saved, may_differ))
            };
            saved = blocking(save).await.ok().flatten();
            if is_last {
                return;
            }
            let _ = tokio::time::timeout(SAVE_INTERVAL, self.ending.cancelled()).await;
        }
    }

    /// Takes and returns what the file is known to hold. A failure costs only precision, so it is not reported.
    fn save_stalls(&self, saved: Option<Record>, may_differ: bool) -> Option<Record> {
        let path = self.folder.stalls();
        let record = (may_differ || saved.is_none()).then(|| self.stall_record());
        let mut is_behind = false;
        if let Some(record) = record.filter(|record| saved.as_ref() != Some(record)) {
            is_behind = match record.owners.is_empty() {
                true => folder::remove(&path).is_err(),
                false => STALLS.write_file(&path, &record).is_err(),
            };
            if !is_behind {
                return Some(record);
            }
        }
        if is_behind || saved.as_ref().is_some_and(|saved| !saved.owners.is_empty()) {
            File::open(&path).and_then(|file| file.set_modified(SystemTime::now())).ok()?;
        }
        saved.filter(|_| !is_behind)
    }

    fn stall_record(&self) -> Record {
        let (mut record, now) = (Record::default(), now());
        for attachment in self.all_attachments() {
            let summed = *attachment.user.account.summed.lock();
            let total = attachment.stalled_until(&summed, |pid| summed.process == Some(pid), now);
            let open = attachment.memory.as_ref().filter(|_| summed.process.is_none());
            if let (Some(memory), Some(faults)) = (open, attachment.page_faults()) {
                record.page_faults.entry(memory.file.device.number).or_insert_with(|| faults.condensed(now));
            }
            let owner =
                OwnerRecord { total, process: summed.process, open_since: open.map(|_| summed.until) };
            record.owners.extend(attachment.devices().last().map(|device| (device.number, owner)));
        }
        record
    }
}

impl PageFaults {
    fn condensed(&self, now: Micros) -> BTreeMap<u32, (Micros, Micros)> {
        let timelines = self.0.lock();
        let spans = timelines.iter().filter_map(|(process, timeline)| {
            let spans = timeline.spans(now);
            let end = spans.last()?.end;
            Some(((*process)?, (end - covered(spans, 0..end), end)))
        });
        spans.collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_records_bytes_are_pinned() {
        let body =
            r#"{"owners":{"2":{"total":5,"process":null,"open_since":1}},"page_faults":{"3":{"40":[6,9]}}}"#;
        let bytes = STALLS.seal_json(&serde_json::from_str::<Record>(body).unwrap());
        assert_eq!(bytes[..bytes.len() - 16], [b"AENVSTAL\x01\0\0\0", body.as_bytes()].concat());
    }
}
