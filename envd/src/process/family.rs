//! A command with all that it has started, and how far a signal to it reaches.
//!
//! A job that moves to a session of its own means to outlive its command, and is spared. So is a job of a
//! terminal's shell, which gets the hangup. Nothing is spared of a command that has used up its processes: that
//! is a fork bomb.

use std::collections::HashSet;

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::{Pid, getpgid, getsid};

use super::brake::Brake;
use super::ending::Troubles;
use crate::guest::Cgroup;

/// Looks for process groups that were made while the others were being killed.
const MAX_SWEEPS: usize = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    SparingDetached,
    All,
}

/// Signals to its members can fail only because those have just exited.
#[derive(Clone)]
pub struct Family {
    /// Also the ID of its session and of its first process group.
    pub leader: Pid,
    pub is_on_terminal: bool,
    pub cgroup: Option<Cgroup>,
    pub brake: Brake,
}

impl Family {
    /// Only while the leader lives, since its ID may then go to another.
    pub fn signal(&self, signal: Signal, reach: Reach) {
        // First and always, since root may have moved the leader to another cgroup.
        let _ = killpg(self.leader, signal);
        if self.reaches_all(signal, reach) {
            self.signal_rest(signal, Some(self.leader));
        } else if signal == Signal::SIGKILL && !self.is_on_terminal {
            self.kill_session();
        }
    }

    /// Signals what an ended command has left, and returns whether there was any.
    ///
    /// To E2B's clients such a command no longer exists, and some kill it just to tidy up. So a server that it
    /// started is left alone, unless all is asked for or it has run wild.
    pub fn signal_leftovers(&self, signal: Signal, reach: Reach) -> bool {
        if self.is_alive() && self.reaches_all(signal, reach) {
            self.signal_rest(signal, None);
            return true;
        }
        signal == Signal::SIGKILL && self.troubles().oom_kills > 0 && self.kill_session()
    }

    pub fn is_alive(&self) -> bool {
        self.cgroup.as_ref().is_some_and(Cgroup::is_populated)
    }

    pub fn processes(&self) -> Vec<Pid> {
        self.cgroup.as_ref().map(Cgroup::processes).unwrap_or_default()
    }

    pub fn troubles(&self) -> Troubles {
        self.cgroup.as_ref().map_or_else(Troubles::default, |cgroup| Troubles {
            oom_kills: cgroup.oom_kills(),
            hit_process_limit: cgroup.refused_forks() > 0,
            disk_full: false,
        })
    }

    fn reaches_all(&self, signal: Signal, reach: Reach) -> bool {
        reach == Reach::All || (signal == Signal::SIGKILL && self.troubles().hit_process_limit)
    }

    /// Signals all but the process group that has had the signal already.
    fn signal_rest(&self, signal: Signal, signalled: Option<Pid>) {
        if signal == Signal::SIGKILL && self.cgroup.as_ref().is_some_and(|cgroup| cgroup.kill().is_ok()) {
            return;
        }
        for pid in self.processes().into_iter().filter(|&pid| getpgid(Some(pid)).ok() != signalled) {
            let _ = kill(pid, signal);
        }
    }

    /// Group by group, since no fork outruns a signal to a group. Returns whether there was any.
    fn kill_session(&self) -> bool {
        let mut killed = HashSet::new();
        for _ in 0..MAX_SWEEPS {
            let before = killed.len();
            let members = self.processes().into_iter().filter(|&pid| getsid(Some(pid)) == Ok(self.leader));
            for group in members.flat_map(|pid| getpgid(Some(pid))).filter(|&group| killed.insert(group)) {
                let _ = killpg(group, Signal::SIGKILL);
            }
            if killed.len() == before {
                break;
            }
        }
        !killed.is_empty()
    }
}
