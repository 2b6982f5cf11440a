//! One ublk device's side of the kernel interface: its character device and its request descriptors.

use std::ffi::c_void;
use std::fs::File;
use std::io;
use std::num::NonZeroUsize;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::ptr::NonNull;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};

use io_uring::types::Fd;
use io_uring::{opcode, squeue};
use libublk::sys;
use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};
use tokio_util::sync::DropGuard;

use super::QUEUE_DEPTH;
use crate::device::Device;

const MAPPED_BYTES: NonZeroUsize =
    NonZeroUsize::new((QUEUE_DEPTH as usize * size_of::<sys::ublksrv_io_desc>()).next_multiple_of(4096))
        .unwrap();

pub struct Queue {
    device: Arc<OnceLock<Arc<Device>>>,
    /// Set while the requests that come are taken to have waited for this daemon.
    pub has_backlog: Arc<AtomicBool>,
    descriptors: Descriptors,
    character_device: File,
    /// Last, so that it tells of the end only after the fields above have let go of the kernel's device.
    _ended: DropGuard,
}

impl Queue {
    pub fn open(
        id: u32,
        device: Arc<OnceLock<Arc<Device>>>,
        has_backlog: Arc<AtomicBool>,
        ended: DropGuard,
    ) -> io::Result<Self> {
        let character_device = File::options().read(true).write(true).open(format!("/dev/ublkc{id}"))?;
        Ok(Self {
            device,
            has_backlog,
            descriptors: Descriptors::map(&character_device)?,
            character_device,
            _ended: ended,
        })
    }

    /// A spare's requests are refused before they come to this.
    pub fn device(&self) -> &Device {
        self.device.get().expect("it is no spare")
    }

    pub fn is_spare(&self) -> bool {
        self.device.get().is_none()
    }

    /// The request that the kernel has handed out under `tag`.
    pub fn request(&self, tag: u16) -> sys::ublksrv_io_desc {
        assert!(tag < QUEUE_DEPTH);
        // SAFETY: the mapping has a descriptor for each tag, and any bytes are a valid one.
        unsafe { self.descriptors.0.cast::<sys::ublksrv_io_desc>().add(tag.into()).read_volatile() }
    }

    /// Copies a write's data out of the kernel's request.
    pub fn take_data(&self, tag: u16, buffer: &mut [u8]) -> io::Result<()> {
        self.character_device.read_exact_at(buffer, data_position(tag))
    }

    /// Copies a read's data into the kernel's request.
    pub fn give_data(&self, tag: u16, data: &[u8]) -> io::Result<()> {
        self.character_device.write_all_at(data, data_position(tag))
    }

    /// The command that waits for the next request under `tag`, after ending the last one with `result`.
    pub fn fetch(&self, tag: u16, result: Option<i32>) -> squeue::Entry {
        let command =
            if result.is_some() { sys::UBLK_U_IO_COMMIT_AND_FETCH_REQ } else { sys::UBLK_U_IO_FETCH_REQ };
        // struct ublksrv_io_cmd: queue 0, the tag, the result, and no buffer.
        let mut payload = [0; 16];
        payload[2..4].copy_from_slice(&tag.to_ne_bytes());
        payload[4..8].copy_from_slice(&result.unwrap_or(0).to_ne_bytes());
        opcode::UringCmd16::new(Fd(self.character_device.as_raw_fd()), command).cmd(payload).build()
    }
}

fn data_position(tag: u16) -> u64 {
    u64::from(sys::UBLKSRV_IO_BUF_OFFSET) + (u64::from(tag) << sys::UBLK_TAG_OFF)
}

/// The kernel's read-only table of requests.
struct Descriptors(NonNull<c_void>);

// SAFETY: the mapping belongs to the process, not to a thread, and is only ever read.
unsafe impl Send for Descriptors {}
// SAFETY: as for `Send`.
unsafe impl Sync for Descriptors {}

impl Descriptors {
    fn map(character_device: &File) -> io::Result<Self> {
        let flags = MapFlags::MAP_SHARED | MapFlags::MAP_POPULATE;
        // SAFETY: a new mapping at an address of the kernel's choice overlaps nothing.
        Ok(Self(unsafe { mmap(None, MAPPED_BYTES, ProtFlags::PROT_READ, flags, character_device, 0) }?))
    }
}

impl Drop for Descriptors {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping that `map` made, and no reference into it is ever handed out.
        let _ = unsafe { munmap(self.0, MAPPED_BYTES.get()) };
    }
}
