//! How a VMM's process ended, and whose doing that was.

use std::fmt;
use std::process::ExitStatus;

#[derive(Debug, Clone)]
pub struct Exit {
    /// Unknown for an adopted VM, and for one that was ended because its guest had halted.
    pub status: Option<ExitStatus>,
    /// The last lines from the guest's console and the VMM, without control characters.
    pub log_tail: String,
    pub(crate) last_words: Option<LastWords>,
    pub(crate) was_told_to: bool,
}

/// What a guest's kernel prints as it stops.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum LastWords {
    Panic(String),
    Reset,
    Halted,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Cause {
    /// The guest's kernel had nothing left to kill for memory.
    GuestOutOfMemory,
    /// With the kernel's reason.
    GuestPanic(String),
    /// It rebooted, halted or powered off.
    GuestShutdown,
    VmmCrash,
}

const MOST_REASON_CHARS: usize = 200;

impl LastWords {
    pub fn in_line(line: &str) -> Option<Self> {
        let (_time, said) = line.trim_end().split_once("] ")?;
        if let Some(reason) = said.strip_prefix("Kernel panic - not syncing: ") {
            return Some(Self::Panic(
                reason.chars().filter(|it| !it.is_control()).take(MOST_REASON_CHARS).collect(),
            ));
        }
        match said {
            "reboot: System halted"
            | "reboot: Power down"
            | "reboot: Power off not available: System halted instead" => Some(Self::Halted),
            "reboot: Restarting system" | "sysrq: Resetting" => Some(Self::Reset),
            _ => None,
        }
    }

    /// A panic is the cause of the reset that follows it.
    pub fn after(earlier: Option<Self>, later: Self) -> Option<Self> {
        match (earlier, later) {
            (Some(panic @ Self::Panic(_)), Self::Reset) => Some(panic),
            (_, later) => Some(later),
        }
    }
}

impl Exit {
    /// A guest that stops ends its VMM with success, so nothing that it printed can explain a failure away.
    pub fn cause(&self) -> Cause {
        let is_for_memory =
            |reason: &str| reason.contains("deadlocked on memory") || reason.starts_with("Out of memory");
        match (self.status.map(|status| status.success()), &self.last_words) {
            (Some(false), _) | (None, None) => Cause::VmmCrash,
            _ if self.was_told_to => Cause::VmmCrash,
            (_, Some(LastWords::Panic(reason))) if is_for_memory(reason) => Cause::GuestOutOfMemory,
            (_, Some(LastWords::Panic(reason))) => Cause::GuestPanic(reason.clone()),
            (_, Some(LastWords::Reset | LastWords::Halted)) => Cause::GuestShutdown,
            (Some(true), None) => Cause::GuestPanic("its CPU was reset, as by a triple fault".into()),
        }
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.status {
            Some(status) => write!(f, "the VMM ended ({status})")?,
            None => f.write_str("the VMM ended")?,
        }
        if self.log_tail.is_empty() { Ok(()) } else { write!(f, "; its last output was:\n{}", self.log_tail) }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;

    use super::*;

    fn cause(status: Option<i32>, log: &str) -> Cause {
        let last_words = log.lines().filter_map(LastWords::in_line).fold(None, LastWords::after);
        Exit {
            status: status.map(ExitStatus::from_raw),
            log_tail: log.into(),
            last_words,
            was_told_to: false,
        }
        .cause()
    }

    #[test]
    fn the_guest_is_blamed_only_if_its_vmm_did_not_fail() {
        let panic = "[ 1.0] Kernel panic - not syncing: Oh\x1b no\r\n[ 1.1] reboot: Restarting system";
        assert_eq!(cause(Some(0), panic), Cause::GuestPanic("Oh no".into()));
        assert_eq!(cause(None, panic), Cause::GuestPanic("Oh no".into()));
        assert_eq!(cause(Some(9), panic), Cause::VmmCrash);
        assert_eq!(cause(None, ""), Cause::VmmCrash);
        assert_eq!(cause(None, "[ 2.0] reboot: System halted"), Cause::GuestShutdown);
        let deadlock = "[ 3.0] Kernel panic - not syncing: System is deadlocked on memory";
        assert_eq!(cause(Some(0), deadlock), Cause::GuestOutOfMemory);
    }
}
