//! How a command ended: E2B's end event, with more fields that stock clients ignore.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use nix::sys::signal::Signal;
use serde::Serialize;

pub const TIMED_OUT: &str = "the command timed out and was killed";

/// What a shell exits with when its last command died of SIGKILL.
const CHILD_KILLED: i32 = 128 + libc::SIGKILL;

/// What envd knows besides the exit status.
#[derive(Default)]
pub struct Circumstances {
    pub is_overdue: bool,
    /// The last one that a client sent.
    pub signal_sent: Option<Signal>,
    pub troubles: Troubles,
}

/// What a command ran short of, whether or not that ended it.
#[derive(Clone, Copy, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Troubles {
    pub oom_kills: u64,
    pub disk_full: bool,
    pub hit_process_limit: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    Exit,
    /// One that came from within the guest.
    Signal,
    /// By a client.
    Killed,
    Timeout,
    OutOfMemory,
}

#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct End {
    exit_code: i32,
    exited: bool,
    /// The wording is that of E2B's envd, since clients show it.
    status: String,
    /// The status and then its causes. It is all that a stock client learns of them.
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
    pub reason: Reason,
    #[serde(flatten)]
    troubles: Troubles,
}

impl End {
    pub fn new(exit: ExitStatus, Circumstances { is_overdue, signal_sent, troubles }: Circumstances) -> Self {
        let status = match (exit.code(), exit.signal()) {
            (Some(code), _) => format!("exit status {code}"),
            (_, Some(libc::SIGKILL)) => "signal: killed".into(),
            (_, Some(libc::SIGTERM)) => "signal: terminated".into(),
            _ => exit.to_string(),
        };
        let reason = match (exit.code(), exit.signal()) {
            (_, Some(libc::SIGKILL)) if is_overdue => Reason::Timeout,
            (_, Some(signal)) if signal_sent.is_some_and(|sent| sent as i32 == signal) => Reason::Killed,
            (Some(CHILD_KILLED), _) | (_, Some(libc::SIGKILL)) if troubles.oom_kills > 0 => {
                Reason::OutOfMemory
            }
            (Some(_), _) => Reason::Exit,
            (None, _) => Reason::Signal,
        };
        let Troubles { oom_kills, disk_full, hit_process_limit } = troubles;
        let causes = [
            (reason == Reason::Timeout).then(|| TIMED_OUT.into()),
            (oom_kills > 0).then(|| format!("out of memory: the kernel killed {oom_kills} of its processes")),
            disk_full.then(|| "disk full".into()),
            hit_process_limit.then(|| "too many processes".into()),
        ];
        // `job | tee log` succeeds although the job was killed, and that must not pass unnoticed.
        let error = (!exit.success() || oom_kills > 0)
            .then(|| causes.into_iter().flatten().fold(status.clone(), |text, cause| text + "; " + &cause));
        Self {
            exit_code: exit.code().unwrap_or(-1),
            exited: exit.code().is_some(),
            status,
            error,
            reason,
            troubles,
        }
    }

    pub fn describe(&self) -> &str {
        self.error.as_ref().unwrap_or(&self.status)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_is_blamed_only_for_a_kill_that_nobody_else_made() {
        let (killed, exit) = (libc::SIGKILL, |code: i32| code << 8);
        for (status, oom_kills, is_overdue, signal_sent, reason) in [
            (killed, 1, false, None, Reason::OutOfMemory),
            (exit(137), 1, false, None, Reason::OutOfMemory),
            (killed, 1, false, Some(Signal::SIGTERM), Reason::OutOfMemory),
            (killed, 0, false, None, Reason::Signal),
            (libc::SIGSEGV, 1, false, None, Reason::Signal),
            (exit(137), 0, false, None, Reason::Exit),
            (exit(2), 1, false, None, Reason::Exit),
            (exit(0), 1, false, None, Reason::Exit),
            (exit(0), 0, true, None, Reason::Exit),
            (killed, 1, true, None, Reason::Timeout),
            (killed, 1, false, Some(Signal::SIGKILL), Reason::Killed),
        ] {
            let troubles = Troubles { oom_kills, ..Troubles::default() };
            let end =
                End::new(ExitStatus::from_raw(status), Circumstances { is_overdue, signal_sent, troubles });
            assert_eq!(end.reason, reason, "{}", end.describe());
            assert_eq!(end.describe().contains("out of memory"), oom_kills > 0, "{}", end.describe());
        }
    }

    #[test]
    fn a_full_disk_is_an_error_only_with_a_failure() {
        let error = |code: i32| {
            let troubles = Troubles { disk_full: true, ..Troubles::default() };
            End::new(ExitStatus::from_raw(code << 8), Circumstances { troubles, ..Circumstances::default() })
                .error
        };
        assert_eq!((error(0), error(1)), (None, Some("exit status 1; disk full".into())));
    }
}
