//! The latest starts and ends of commands, kept until the host asks for them.

use std::collections::VecDeque;
use std::time::SystemTime;

use aenv_envd_control::Event;
use parking_lot::Mutex;

const KEPT: usize = 512;
const MESSAGE_CHARS: usize = 200;
/// Their JSON fits a reply, whatever they say.
const BATCH: usize = 16;

#[derive(Default)]
pub struct Events(Mutex<VecDeque<Event>>);

impl Events {
    pub fn add<'a>(&self, pid: i32, words: impl IntoIterator<Item = &'a str>) {
        let message = one_line(words);
        let mut events = self.0.lock();
        if events.len() == KEPT {
            events.pop_front();
        }
        events.push_back(Event { at: SystemTime::now(), pid, message });
    }

    pub fn clear(&self) {
        self.0.lock().clear();
    }

    /// The oldest few, and whether there are more.
    pub fn take(&self) -> (Vec<Event>, bool) {
        let mut events = self.0.lock();
        let count = events.len().min(BATCH);
        (events.drain(..count).collect(), !events.is_empty())
    }
}

/// The start of the words, with spaces between them and in place of control characters.
pub fn one_line<'a>(words: impl IntoIterator<Item = &'a str>) -> String {
    let chars = words.into_iter().flat_map(|word| " ".chars().chain(word.chars())).skip(1);
    chars.take(MESSAGE_CHARS).map(|c| if c.is_control() { ' ' } else { c }).collect()
}
