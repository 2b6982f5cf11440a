//! What has become of the thread that made a FUSE request.

use std::num::NonZeroU32;

const SIGKILL_BIT: u64 = 1 << (libc::SIGKILL - 1);

/// The kernel gives 0 for a thread outside our PID namespace, of which nothing can be known.
#[derive(Clone, Copy, Debug)]
pub struct Thread(pub NonZeroU32);

#[derive(Debug, PartialEq, Eq)]
pub enum Fate {
    Lives {
        process: u32,
    },
    /// It has been killed, or is gone.
    Ending,
    Unknown,
}

impl Thread {
    /// `None` if it is gone, or is one of the kernel's, which have no memory of their own.
    pub fn user_process(self) -> Option<u32> {
        let status = std::fs::read(format!("/proc/{}/status", self.0)).ok()?;
        let status = String::from_utf8_lossy(&status);
        let field = |name| status.lines().find_map(|line| line.strip_prefix(name));
        field("VmSize:").and(field("Tgid:"))?.trim().parse().ok()
    }

    pub fn fate(self) -> Fate {
        let status = match std::fs::read(format!("/proc/{}/status", self.0)) {
            Ok(status) => String::from_utf8_lossy(&status).into_owned(),
            Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH)) => {
                return Fate::Ending;
            }
            Err(_) => return Fate::Unknown,
        };
        let field = |name: &str| status.lines().find_map(|line| line.strip_prefix(name)).unwrap_or("").trim();
        let is_killed =
            |name| u64::from_str_radix(field(name), 16).is_ok_and(|pending| pending & SIGKILL_BIT != 0);
        if is_killed("SigPnd:") || is_killed("ShdPnd:") || field("State:").starts_with(['Z', 'X']) {
            return Fate::Ending;
        }
        field("Tgid:").parse().map_or(Fate::Unknown, |process| Fate::Lives { process })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_leads_to_its_process_until_it_is_killed() {
        let own = std::thread::spawn(|| {
            Thread(nix::unistd::gettid().as_raw().cast_unsigned().try_into().unwrap()).fate()
        });
        assert_eq!(own.join().unwrap(), Fate::Lives { process: std::process::id() });

        let mut child = std::process::Command::new("sleep").arg("100").spawn().unwrap();
        let thread = Thread(child.id().try_into().unwrap());
        child.kill().unwrap();
        assert_eq!(thread.fate(), Fate::Ending);
        child.wait().unwrap();
        assert_eq!(thread.fate(), Fate::Ending);
    }
}
