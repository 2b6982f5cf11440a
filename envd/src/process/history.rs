//! What is remembered of running and recently ended commands, so that a client can ask again.
//!
//! It is all in memory, and so in every snapshot: hence the small bounds. When output takes too much, that of
//! the command which has been quiet for longest goes first. A command's end outlasts its output.

use std::sync::Arc;
use std::time::Instant;

use jiff::Timestamp;
use parking_lot::Mutex;
use serde::Serialize;
use tokio_util::sync::CancellationToken;

use super::ending::End;
use super::followers::Followers;
use super::messages::{Channel, Info, Selector};
use super::tail::Tail;
use crate::events::one_line;

const ENDED_COMMANDS: usize = 256;
const OUTPUT_BYTES: usize = 2 << 20;

/// In the order of their starts.
#[derive(Default)]
pub struct History(Mutex<Vec<Arc<Record>>>);

pub struct Record {
    pub heading: Heading,
    pub state: Mutex<State>,
    pub followers: Followers,
    pub ended: CancellationToken,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Heading {
    pub pid: i32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tag: Option<String>,
    /// The start of its command line.
    pub command: String,
    started_at: Timestamp,
}

pub struct State {
    /// By [`Channel`].
    pub tails: [Tail; 3],
    /// Set once the tails have all of the output.
    pub conclusion: Option<Conclusion>,
    active_at: Instant,
}

#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Conclusion {
    ended_at: Timestamp,
    end: End,
}

impl History {
    pub fn begin(&self, Info { pid, tag, config }: &Info) -> Arc<Record> {
        let command = one_line(std::iter::once(&config.cmd).chain(&config.args).map(String::as_str));
        let record = Arc::new(Record {
            heading: Heading { pid: *pid, tag: tag.clone(), command, started_at: now() },
            state: State { tails: Default::default(), conclusion: None, active_at: Instant::now() }.into(),
            followers: Followers::default(),
            ended: CancellationToken::new(),
        });
        self.0.lock().push(record.clone());
        record
    }

    pub fn append(&self, record: &Record, channel: Channel, data: &[u8]) {
        let mut state = record.state.lock();
        let before = state.memory_bytes();
        state.tails[channel as usize].push(data);
        state.active_at = Instant::now();
        if state.memory_bytes() > before {
            drop(state);
            self.trim_output();
        }
    }

    pub fn conclude(&self, record: &Record, end: End) {
        let mut state = record.state.lock();
        (state.conclusion, state.active_at) = (Some(Conclusion { ended_at: now(), end }), Instant::now());
        drop(state);
        record.ended.cancel();

        let mut records = self.0.lock();
        let ended = || records.iter().enumerate().filter(|(_, record)| record.ended.is_cancelled());
        if ended().count() > ENDED_COMMANDS
            && let Some((oldest, _)) = ended().min_by_key(|(_, record)| record.state.lock().active_at)
        {
            // Others may still hold the record.
            records.remove(oldest).state.lock().forget_output();
        }
    }

    pub fn all(&self) -> Vec<Arc<Record>> {
        self.0.lock().clone()
    }

    /// The latest that matches.
    pub fn find(&self, selector: &Selector) -> Option<Arc<Record>> {
        self.0.lock().iter().rfind(|record| record.matches(selector)).cloned()
    }

    fn trim_output(&self) {
        let records = self.0.lock();
        let size = |record: &Arc<Record>| record.state.lock().memory_bytes();
        let mut total: usize = records.iter().map(size).sum();
        if total <= OUTPUT_BYTES {
            return;
        }
        let mut by_age: Vec<_> = records.iter().collect();
        by_age.sort_by_cached_key(|record| record.state.lock().active_at);
        for record in by_age {
            if total <= OUTPUT_BYTES {
                break;
            }
            total -= size(record);
            record.state.lock().forget_output();
        }
    }
}

impl Record {
    pub fn matches(&self, selector: &Selector) -> bool {
        match selector {
            Selector::Pid(pid) => self.heading.pid == pid.cast_signed(),
            Selector::Tag(tag) => self.heading.tag.as_ref() == Some(tag),
        }
    }
}

impl State {
    fn memory_bytes(&self) -> usize {
        self.tails.iter().map(Tail::memory_bytes).sum()
    }

    fn forget_output(&mut self) {
        self.tails.iter_mut().for_each(Tail::forget);
    }
}

/// `Timestamp::now` would panic at a time that root in the guest can set.
fn now() -> Timestamp {
    std::time::SystemTime::now().try_into().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use std::process::ExitStatus;

    use super::*;
    use crate::process::ending::Circumstances;
    use crate::process::messages::Config;
    use crate::process::tail::TAIL_BYTES;

    fn begin(history: &History, pid: usize) -> Arc<Record> {
        history.begin(&Info { pid: pid as i32, tag: Some("same".into()), config: Config::default() })
    }

    fn conclude(history: &History, record: &Record) {
        history.conclude(record, End::new(ExitStatus::default(), Circumstances::default()));
    }

    #[test]
    fn the_output_of_the_longest_quiet_goes_first() {
        let history = History::default();
        let server = begin(&history, 0);
        for pid in 1..=20 {
            history.append(&server, Channel::Stderr, b"still here");
            let record = begin(&history, pid);
            history.append(&record, Channel::Stdout, &vec![0; TAIL_BYTES]);
            conclude(&history, &record);
        }
        let sizes: Vec<_> = history.all().iter().map(|record| record.state.lock().memory_bytes()).collect();
        assert_eq!(sizes, [&[256][..], &[0; 13], &[TAIL_BYTES; 7]].concat());
        assert!(history.find(&Selector::Pid(1)).unwrap().state.lock().conclusion.is_some());
    }

    #[test]
    fn commands_are_forgotten_in_the_order_of_their_ends() {
        let history = History::default();
        let (_running, slow) = (begin(&history, 0), begin(&history, 1));
        (2..1000).for_each(|pid| conclude(&history, &begin(&history, pid)));
        conclude(&history, &slow);
        let pids: Vec<_> = history.all().iter().map(|record| record.heading.pid as usize).collect();
        assert_eq!(pids, [0, 1].into_iter().chain(1001 - ENDED_COMMANDS..1000).collect::<Vec<_>>());
        assert_eq!(history.find(&Selector::Tag("same".into())).unwrap().heading.pid, 999);
    }
}
