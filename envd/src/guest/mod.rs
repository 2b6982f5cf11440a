//! Everything that envd does to the machine as its init.
//!
//! envd's own files live in [`OWN_DIR`]. That is under `/dev`, the one folder whose contents never come from
//! the image, so they cost no disk writes and survive a full disk. Each is a mount point or lies in a read-only
//! mount, so they survive `rm -rf /` too.

mod boot;
mod cgroups;
pub mod devices;
mod drives;
mod freeze;
mod identity;
mod memory;
pub mod modules;
mod packets;
mod root;
pub mod systemd;
pub mod usage;

use std::io;

use aenv_envd_control::{Failure, FailureKind, Init};
use nix::mount::{MsFlags, mount};

pub use self::cgroups::{Cgroup, Cgroups};
use self::freeze::Freezer;
pub use self::identity::{Random, set_clock};
pub use self::memory::{layout, reclaim};
pub use self::packets::PacketCounter;

pub const LINK: &str = "eth0";
pub const OWN_DIR: &str = "/dev/.aenv";

/// A step of setting up the guest failed.
#[derive(Debug, thiserror::Error)]
#[error("cannot {step}: {cause}")]
pub struct StepError {
    step: String,
    cause: io::Error,
}

impl StepError {
    pub fn blamed_on(self, kind: FailureKind) -> Failure {
        Failure { kind, message: self.to_string() }
    }
}

impl From<StepError> for Failure {
    fn from(error: StepError) -> Self {
        error.blamed_on(FailureKind::Other)
    }
}

/// Names the step that a system error belongs to.
pub trait Step<T> {
    fn step(self, step: impl ToString) -> Result<T, StepError>;
}

impl<T, E: Into<io::Error>> Step<T> for Result<T, E> {
    fn step(self, step: impl ToString) -> Result<T, StepError> {
        self.map_err(|cause| StepError { step: step.to_string(), cause: cause.into() })
    }
}

/// What has been done to the machine so far, so that a repeated call does only what is left.
pub struct Machine {
    has_root: bool,
    root_limit: Option<u64>,
    mounted_drives: usize,
    sandbox_id: Option<String>,
    pub has_run_systemd: bool,
    pub freezer: Freezer,
}

impl Machine {
    pub fn boot() -> Result<Self, StepError> {
        boot::prepare()?;
        memory::configure()?;
        Ok(Self {
            has_root: false,
            root_limit: None,
            mounted_drives: 0,
            sandbox_id: None,
            has_run_systemd: false,
            freezer: Freezer::default(),
        })
    }

    pub fn become_sandbox(&mut self, init: &Init) -> Result<(), Failure> {
        if let Some(drive) = init.mount_root
            && !self.has_root
        {
            root::await_drive(&drives::name(0), drive.size_bytes)
                .map_err(|error| error.blamed_on(FailureKind::RootMissing))?;
            root::enter(init.default_workdir.as_deref())
                .map_err(|error| error.blamed_on(FailureKind::RootUnmountable))?;
            self.has_root = true;
            self.sandbox_id = None;
        }
        let unfit = |error: StepError| error.blamed_on(FailureKind::RootUnmountable);
        if let Some(limit) = init.root_limit_bytes.filter(|&limit| self.root_limit != Some(limit)) {
            drives::limit(&drives::name(0), "/", limit, init.must_fit).map_err(unfit)?;
            self.root_limit = Some(limit);
        }
        for drive in init.drives.iter().skip(self.mounted_drives) {
            let name = drives::name(self.mounted_drives + 1);
            root::await_drive(&name, drive.size_bytes)
                .map_err(|error| error.blamed_on(FailureKind::RootMissing))?;
            self.freezer.drives.extend(drives::mount_drive(&name, drive, init.must_fit).map_err(unfit)?);
            self.mounted_drives += 1;
        }
        // A sandbox that merely resumes keeps its boot ID, and any name that it has given itself.
        if self.sandbox_id.as_ref() != Some(&init.sandbox_id) {
            identity::renew_boot_id()?;
            identity::set_hostname(&init.hostname)?;
            self.sandbox_id = Some(init.sandbox_id.clone());
        }
        Ok(())
    }
}

fn own_file(name: &str) -> String {
    format!("{OWN_DIR}/{name}")
}

fn bind(source: &str, target: &str) -> Result<(), StepError> {
    mount(Some(source), target, None::<&str>, MsFlags::MS_BIND, None::<&str>)
        .step(format_args!("bind {source} to {target}"))
}

fn make_read_only(bound: &str) -> Result<(), StepError> {
    let flags = MsFlags::MS_BIND | MsFlags::MS_REMOUNT | MsFlags::MS_RDONLY;
    mount(None::<&str>, bound, None::<&str>, flags, None::<&str>).step(format_args!("make {bound} read-only"))
}
