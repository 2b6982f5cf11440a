//! A sandbox's recent metrics and log. They are kept in memory, so a restart of the server empties them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use aenv_vmm::{Guest, Report, Usage};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::Instant;

use super::handle::View;
use super::traffic::Traffic;

const KEPT_SAMPLES: usize = 720;
const KEPT_ENTRIES: usize = 1000;
const MESSAGE_CHARS: usize = 256;
const BUSY_INTERVAL: Duration = Duration::from_secs(5);
/// For a sandbox that has had no call, and that nobody has asked about, for this long.
const QUIET_INTERVAL: Duration = Duration::from_secs(60);
/// The shortest time over which a CPU's use is measured.
const LEAST_INTERVAL: Duration = Duration::from_millis(200);
const ANSWER_PATIENCE: Duration = Duration::from_secs(2);
/// Enough for all the events that envd keeps.
const MOST_REPORTS: usize = 33;

#[derive(Clone, Copy)]
pub struct Sample {
    pub at: Timestamp,
    /// Of all its CPUs, since the sample before.
    pub cpu_percent: f32,
    pub usage: Usage,
}

#[derive(Clone)]
pub struct Entry {
    pub at: Timestamp,
    /// The command that it is about. If there is none, the server wrote it.
    pub pid: Option<i32>,
    pub message: String,
}

#[derive(Default)]
pub struct Journal {
    pages: Mutex<Pages>,
    /// The latest reading. It is locked while the guest is asked.
    reading: tokio::sync::Mutex<Option<(Instant, Usage)>>,
}

#[derive(Default)]
struct Pages {
    samples: VecDeque<Sample>,
    entries: VecDeque<Entry>,
    read_at: Option<Instant>,
}

impl Journal {
    pub fn note(&self, message: &str) {
        self.write(Timestamp::now(), None, message);
    }

    pub fn samples(&self) -> Vec<Sample> {
        let mut pages = self.pages.lock();
        pages.read_at = Some(Instant::now());
        pages.samples.iter().copied().collect()
    }

    pub fn entries(&self) -> Vec<Entry> {
        self.pages.lock().entries.iter().cloned().collect()
    }

    /// Makes sure of a recent sample, if the guest answers.
    pub async fn refresh(&self, guest: &Guest) {
        let latest = self.pages.lock().samples.back().map(|sample| sample.at);
        if latest.is_none_or(|at| at + BUSY_INTERVAL < Timestamp::now()) && !self.ask(guest).await {
            tokio::time::sleep(LEAST_INTERVAL).await;
            self.ask(guest).await;
        }
    }

    /// Fetches the guest's events. Returns whether that gave a sample too.
    pub async fn ask(&self, guest: &Guest) -> bool {
        let (mut reading, mut latest) = (self.reading.lock().await, None);
        let deadline = Instant::now() + ANSWER_PATIENCE;
        for _ in 0..MOST_REPORTS {
            let Ok(Report { usage, events, has_more_events }) = guest.report(ANSWER_PATIENCE).await else {
                break;
            };
            for event in events {
                self.write(event.at.try_into().unwrap_or(Timestamp::MAX), Some(event.pid), &event.message);
            }
            latest = Some(usage);
            if !has_more_events || Instant::now() > deadline {
                break;
            }
        }
        let Some(usage) = latest.filter(|_| reading.is_none_or(|(at, _)| at.elapsed() >= LEAST_INTERVAL))
        else {
            return false;
        };
        let before = reading.replace((Instant::now(), usage));
        let Some(cpu_percent) = before.and_then(|(_, before)| cpu_percent(before, usage)) else {
            return false;
        };
        keep(
            &mut self.pages.lock().samples,
            KEPT_SAMPLES,
            Sample { at: Timestamp::now(), cpu_percent, usage },
        );
        true
    }

    /// Takes samples for as long as the sandbox is on this node.
    pub(super) async fn follow(self: Arc<Self>, mut view: watch::Receiver<View>, traffic: Arc<Traffic>) {
        let mut asked_at = Instant::now();
        while view.wait_for(|view| view.guest.is_some()).await.is_ok() && view.has_changed().is_ok() {
            tokio::time::sleep(BUSY_INTERVAL).await;
            let is_watched = self.pages.lock().read_at.is_some_and(|at| at.elapsed() < QUIET_INTERVAL);
            let is_due =
                is_watched || !traffic.is_quiet_for(QUIET_INTERVAL) || asked_at.elapsed() >= QUIET_INTERVAL;
            let guest = view.borrow().guest.clone();
            if let Some(guest) = guest.filter(|_| is_due) {
                asked_at = Instant::now();
                self.ask(&guest).await;
            }
        }
    }

    /// Times only rise, whatever the guest's clock says, so that a reader can go on from the last that it saw.
    fn write(&self, at: Timestamp, pid: Option<i32>, message: &str) {
        let message =
            message.chars().take(MESSAGE_CHARS).map(|c| if c.is_control() { ' ' } else { c }).collect();
        let entries = &mut self.pages.lock().entries;
        let earliest = entries.back().map_or(0, |last| last.at.as_millisecond() + 1);
        let at = at.min(Timestamp::now()).as_millisecond().max(earliest);
        keep(
            entries,
            KEPT_ENTRIES,
            Entry { at: Timestamp::from_millisecond(at).unwrap_or_default(), pid, message },
        );
    }
}

/// `None` if the counters went back, as after a rollback.
fn cpu_percent(before: Usage, now: Usage) -> Option<f32> {
    let busy = now.busy_ticks.checked_sub(before.busy_ticks)? as f32;
    let idle = now.idle_ticks.checked_sub(before.idle_ticks)? as f32;
    Some(100.0 * busy / (busy + idle).max(1.0))
}

fn keep<T>(items: &mut VecDeque<T>, most: usize, item: T) {
    if items.len() == most {
        items.pop_front();
    }
    items.push_back(item);
}
