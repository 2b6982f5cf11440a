//! The FUSE front end: one flat folder with a file for each device.
//!
//! It serves guest memory always, and disks where there is no ublk. It keeps no state that the kernel knows
//! of: a file's inode number is its device's number, and there are no handles. That is what lets a new
//! blockd carry on with a connection that an old one opened.

mod keeper;
mod session;

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Once};

use dashmap::DashMap;
use fuse_backend_rs::abi::fuse_abi::{NotifyOpcode, OutHeader};
use nix::errno::Errno;
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use vm_memory::ByteValued;

use crate::device::{Device, Role};
use crate::error::{Error, Result};
use crate::folder::Folder;
pub use keeper::Keeper;

/// Threads only serve what is local, so a few keep up with any number of devices.
const THREADS: std::ops::RangeInclusive<usize> = 2..=16;

pub struct Fuse {
    mount: PathBuf,
    connection: Arc<File>,
    /// The name of the mount, which is new for each connection.
    id: String,
    keeper: Keeper,
    files: DashMap<u64, Arc<Device>>,
    /// Done once the requests that waited for this daemon have been read.
    backlog: Once,
}

impl Fuse {
    /// Takes over the keeper's connection, or mounts a new one. Requests wait until [`Self::serve`].
    pub fn connect(folder: &Folder) -> Result<Arc<Self>> {
        let (keeper, mount) = (Keeper::new(folder.path()), folder.mount());
        let kept = keeper.connection()?.zip(mounted_id(&mount)).filter(|(connection, _)| resend(connection));
        let (connection, id) = match kept {
            Some(kept) => kept,
            None => shut_down(folder).and_then(|()| mount_new(&mount))?,
        };
        let connection = Arc::new(connection);
        keeper.supervise(connection.clone())?;
        Ok(Arc::new(Self { mount, connection, id, keeper, files: DashMap::new(), backlog: Once::new() }))
    }

    /// A file that was opened under another ID no longer works.
    pub fn id(&self) -> &str {
        &self.id
    }

    pub fn keeper(&self) -> &Keeper {
        &self.keeper
    }

    pub fn serve(self: &Arc<Self>) -> Result<()> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        for _ in 0..cores.clamp(*THREADS.start(), *THREADS.end()) {
            let (fuse, runtime) = (self.clone(), tokio::runtime::Handle::current());
            let thread = std::thread::Builder::new().name("fuse".into());
            thread
                .spawn(move || session::run(&fuse, &runtime))
                .map_err(Error::system("start a FUSE thread"))?;
        }
        Ok(())
    }

    pub fn publish(&self, device: &Arc<Device>) {
        self.files.insert(device.number, device.clone());
    }

    pub fn withdraw(&self, device: &Arc<Device>) {
        device.close();
        if self.files.remove_if(&device.number, |_, served| Arc::ptr_eq(served, device)).is_some() {
            self.keeper.forget(self.path(device));
        }
    }

    pub fn path(&self, device: &Device) -> PathBuf {
        self.mount.join(file_name(device))
    }
}

/// Unmounts the folder and ends the keeper, which fails whatever still uses a file.
pub fn shut_down(folder: &Folder) -> Result<()> {
    Keeper::new(folder.path()).end()?;
    loop {
        match umount2(&folder.mount(), MntFlags::MNT_DETACH | MntFlags::MNT_FORCE) {
            Ok(()) => {}
            Err(Errno::EINVAL | Errno::ENOENT) => return Ok(()),
            Err(errno) => return Err(Error::system("unmount the FUSE folder")(errno)),
        }
    }
}

/// Queues again the requests that the last daemon had read. Before Linux 6.9 that cannot be done, and those
/// would hang for ever, so the connection is better given up and its users ended with a reason.
fn resend(mut connection: &File) -> bool {
    let notice =
        OutHeader { len: size_of::<OutHeader>() as u32, error: NotifyOpcode::Resend as i32, unique: 0 };
    let sent = connection.write(notice.as_slice());
    sent.inspect_err(|error| tracing::warn!(%error, "the FUSE connection cannot be taken over")).is_ok()
}

fn file_name(device: &Device) -> String {
    let role = match device.role {
        Role::Disk => "disk",
        Role::Memory => "memory",
        Role::Sink => "sink",
    };
    format!("{:016x}.{role}", device.number)
}

/// Asks the mount table, because asking the folder would wait for this very daemon.
fn mounted_id(mount: &Path) -> Option<String> {
    let escape = |path: String, (from, to): (&str, &str)| path.replace(from, to);
    let escapes = [("\\", "\\134"), (" ", "\\040"), ("\t", "\\011"), ("\n", "\\012")];
    let wanted = escapes.into_iter().fold(mount.to_string_lossy().into_owned(), escape);
    let table = fs::read("/proc/self/mounts").unwrap_or_default();
    let table = String::from_utf8_lossy(&table);
    let line = table.lines().rfind(|line| line.split(' ').nth(1) == Some(&wanted))?;
    line.split(' ').next().map(str::to_owned)
}

fn mount_new(folder: &Path) -> Result<(File, String)> {
    match fs::create_dir(folder) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(Error::file(folder)(error)),
        _ => {}
    }
    let connection = File::options().read(true).write(true).open("/dev/fuse");
    let connection = connection.map_err(Error::system("open /dev/fuse (try `modprobe fuse`)"))?;
    // VMMs run as other users. They are kept out by the folder above, and are handed only their own files.
    let options = format!("fd={},rootmode=40000,user_id=0,group_id=0,allow_other", connection.as_raw_fd());
    let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOATIME;
    let id = format!("aenv-{:016x}", rand::random::<u64>());
    mount(Some(&*id), folder, Some("fuse.aenv"), flags, Some(&*options))
        .map_err(Error::system("mount FUSE"))?;
    Ok((connection, id))
}
