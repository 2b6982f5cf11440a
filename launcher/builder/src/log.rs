//! A build's log, and commands' output as lines of it.

use std::collections::VecDeque;

use aenv_registry_cache::{LogEntry, LogLevel};
use jiff::Timestamp;
use parking_lot::Mutex;

use crate::agent::Channel;

/// Beyond this, commands' output is left out. The log is stored whole, again and again while it grows.
const MAX_BYTES: usize = 4 << 20;
/// What an entry takes besides its message.
const ENTRY_BYTES: usize = 90;
/// A longer line becomes several.
const MAX_LINE: usize = 2000;
/// What a failure quotes.
const TAIL_LINES: usize = 20;

#[derive(Default)]
pub struct Log(Mutex<Inner>);

#[derive(Default)]
struct Inner {
    entries: Vec<LogEntry>,
    output_bytes: usize,
    step: Option<String>,
}

impl Log {
    /// Later entries belong to this step.
    pub fn enter(&self, step: &str) {
        self.0.lock().step = Some(step.into());
    }

    pub fn step(&self) -> Option<String> {
        self.0.lock().step.clone()
    }

    pub fn info(&self, message: impl Into<String>) {
        self.add(LogLevel::Info, message.into());
    }

    pub fn warn(&self, message: impl Into<String>) {
        self.add(LogLevel::Warn, message.into());
    }

    pub fn add(&self, level: LogLevel, message: String) {
        let mut inner = self.0.lock();
        // Clients page by whole milliseconds, so no two entries share one.
        let after = inner.entries.last().map_or(0, |last| last.timestamp.as_millisecond() + 1);
        let timestamp = Timestamp::from_millisecond(Timestamp::now().as_millisecond().max(after));
        let entry = LogEntry {
            timestamp: timestamp.expect("it is about now"),
            level,
            message,
            step: inner.step.clone(),
        };
        inner.entries.push(entry);
    }

    pub fn read<T>(&self, read: impl FnOnce(&[LogEntry]) -> T) -> T {
        read(&self.0.lock().entries)
    }

    /// What a guest decides the amount of.
    pub fn add_output(&self, level: LogLevel, line: &str) {
        let mut inner = self.0.lock();
        let (before, after) =
            (inner.output_bytes, inner.output_bytes.saturating_add(line.len() + ENTRY_BYTES));
        inner.output_bytes = after;
        drop(inner);
        if after <= MAX_BYTES {
            self.add(level, line.into());
        } else if before <= MAX_BYTES {
            self.warn("The log is full, so further output is left out. A failure still shows its last lines");
        }
    }
}

/// One command's output.
pub struct Transcript<'a> {
    log: &'a Log,
    level: LogLevel,
    /// The start of a line, for each channel.
    partial: [Vec<u8>; 2],
    tail: VecDeque<String>,
}

impl<'a> Transcript<'a> {
    pub fn new(log: &'a Log, level: LogLevel) -> Self {
        Self { log, level, partial: Default::default(), tail: VecDeque::new() }
    }

    pub fn write(&mut self, channel: Channel, bytes: &[u8]) {
        for &byte in bytes {
            let line = &mut self.partial[channel as usize];
            let is_inside_character = byte & 0xc0 == 0x80 && line.len() < MAX_LINE + 3;
            // A progress bar's every state is a line too.
            if byte == b'\n' || byte == b'\r' || line.len() >= MAX_LINE && !is_inside_character {
                self.end_line(channel);
            }
            if byte != b'\n' && byte != b'\r' {
                self.partial[channel as usize].push(byte);
            }
        }
    }

    /// Its last lines, each after a line break.
    pub fn finish(mut self) -> String {
        self.end_line(Channel::Stdout);
        self.end_line(Channel::Stderr);
        self.tail.iter().flat_map(|line| ["\n", line]).collect()
    }

    fn end_line(&mut self, channel: Channel) {
        let line = printable(&String::from_utf8_lossy(&std::mem::take(&mut self.partial[channel as usize])));
        if !line.trim().is_empty() {
            self.log.add_output(self.level, &line);
            if self.tail.len() == TAIL_LINES {
                self.tail.pop_front();
            }
            self.tail.push_back(line);
        }
    }
}

/// Without colours, or anything else by which a guest could drive the reader's terminal.
pub fn printable(line: &str) -> String {
    let (mut text, mut chars) = (String::new(), line.chars().peekable());
    while let Some(c) = chars.next() {
        if c == '\x1b' && chars.next_if_eq(&'[').is_some() {
            chars.find(|c| ('@'..='~').contains(c));
        } else if !c.is_control() || c == '\t' || c == '\n' {
            text.push(c);
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn output_becomes_plain_lines_and_is_bounded() {
        let log = Log::default();
        let mut transcript = Transcript::new(&log, LogLevel::Info);
        transcript.write(Channel::Stdout, b"\x1b[1;31mcaf\xc3");
        transcript.write(Channel::Stderr, b"other\x07\r\n");
        transcript.write(Channel::Stdout, b"\xa9\x1b[0m\n");
        transcript.write(Channel::Stdout, "€".repeat(2 * MAX_BYTES / 3).as_bytes());
        transcript.write(Channel::Stdout, b"\nlast");
        assert!(transcript.finish().ends_with("€\nlast"));
        log.read(|entries| {
            assert_eq!([&entries[0].message, &entries[1].message], ["other", "café"]);
            assert!(entries.iter().all(|entry| !entry.message.contains('\u{fffd}')));
            assert!(entries.iter().map(|entry| entry.message.len()).sum::<usize>() < MAX_BYTES);
            assert_eq!(entries.last().unwrap().level, LogLevel::Warn);
            assert!(entries.is_sorted_by(|a, b| a.timestamp < b.timestamp));
        });
    }
}
