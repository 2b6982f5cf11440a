//! What can go wrong on the host's side of a VM.

use std::io;

use crate::Exit;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// No VMM can run here. The text gives the remedy.
    #[error("{0}")]
    Unavailable(String),
    #[error("all {0} slots are in use")]
    NoFreeSlot(u32),
    /// There is nothing to adopt.
    #[error("the VM has ended")]
    Gone,
    #[error("cannot {step}: {cause}")]
    Host { step: String, cause: io::Error },
    /// The VMM is still there, and said no.
    #[error("the VMM refused {request}: {reason}")]
    Refused { request: String, reason: String },
    /// The VMM is in an unknown state, and should be killed.
    #[error("the VMM did not answer {request} in time")]
    TimedOut { request: String },
    #[error("{0}")]
    Exited(Exit),
}

/// Names the step that a system error belongs to.
pub(crate) trait Step<T> {
    fn step(self, step: impl ToString) -> Result<T>;
}

impl<T, E: Into<io::Error>> Step<T> for Result<T, E> {
    fn step(self, step: impl ToString) -> Result<T> {
        self.map_err(|cause| Error::Host { step: step.to_string(), cause: cause.into() })
    }
}

/// Counts it as success if what was to be removed is not there.
pub(crate) fn or_absent(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

/// Runs `work` where it may wait for the kernel or the disk.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.step("finish a task")?
}
