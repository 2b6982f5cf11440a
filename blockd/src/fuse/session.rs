//! Answering FUSE requests.
//!
//! A thread answers at once whatever is local. A request that has to wait for the store goes to a task,
//! which replies when it can, so one guest's misses never hold up another's hits. `fuse-backend-rs` gives
//! the wire types; its server is not used, since it can reply only from the thread that read the request.

use std::io::{IoSlice, Read, Write};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fuse_backend_rs::abi::fuse_abi::{
    Attr, AttrOut, Dirent, EntryOut, FallocateIn, FsOptions, InHeader, InitIn, InitOut, Kstatfs, Opcode,
    OpenIn, OpenOptions, OpenOut, OutHeader, ReadIn, SetattrIn, SetattrValid, StatfsOut, WriteIn, WriteOut,
};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use tokio::runtime::Handle;
use vm_memory::ByteValued;

use super::{Fuse, file_name};
use crate::device::{Device, Role};
use crate::thread::Thread;

const ROOT: u64 = 1;
const PROTOCOL_MINOR: u32 = 31;
const MAX_TRANSFER: usize = 1 << 20;
/// The kernel's default of 12 would make every guest's read-ahead wait behind a few misses. This is several
/// times what the queues of one guest's disks hold.
const MAX_BACKGROUND: u16 = 8192;
/// What the kernel reads around a fault on a memory file. A guest's pages are scattered, so most of its usual 128 KiB
/// would be fetched, copied and cached for nothing.
const READ_AROUND: u32 = 32 << 10;
/// Busy guests may never let the queue run empty.
const MAX_BACKLOG_TIME: Duration = Duration::from_secs(1);
/// A device's size never changes.
const ATTRIBUTE_SECONDS: u64 = 1 << 30;
const FOPEN_PARALLEL_DIRECT_WRITES: u32 = 1 << 6;

pub fn run(fuse: &Arc<Fuse>, runtime: &Handle) {
    let mut session = Session { fuse, runtime, data: vec![0; MAX_TRANSFER], scratch: Vec::new() };
    let mut request = vec![0; MAX_TRANSFER + 4096];
    fuse.backlog.call_once(|| {
        let (began, mut queue) = (Instant::now(), [PollFd::new(fuse.connection.as_fd(), PollFlags::POLLIN)]);
        while poll(&mut queue, PollTimeout::ZERO) == Ok(1) && began.elapsed() < MAX_BACKLOG_TIME {
            let request = receive(fuse, &mut request);
            session.note_left_over(request);
            session.answer(request);
        }
    });
    loop {
        session.answer(receive(fuse, &mut request));
    }
}

/// Empty if the read was interrupted.
fn receive<'a>(fuse: &Fuse, buffer: &'a mut [u8]) -> &'a [u8] {
    match (&*fuse.connection).read(buffer).map_err(|error| error.raw_os_error().map(Errno::from_raw)) {
        Ok(length) => &buffer[..length],
        Err(Some(Errno::EINTR | Errno::EAGAIN | Errno::ENOENT)) => &[],
        Err(errno) => {
            // Someone unmounted or aborted it. The next daemon mounts anew and reports the lost files.
            tracing::error!(?errno, "the FUSE connection has ended");
            let _ = fuse.keeper.end();
            std::process::exit(1);
        }
    }
}

struct Session<'a> {
    fuse: &'a Arc<Fuse>,
    runtime: &'a Handle,
    data: Vec<u8>,
    scratch: Vec<u8>,
}

impl Session<'_> {
    fn note_left_over(&self, request: &[u8]) {
        if let Ok((InHeader { opcode, nodeid, pid, .. }, _)) = split(request)
            && matches!(
                Opcode::from(opcode),
                Opcode::Read | Opcode::Write | Opcode::Fallocate | Opcode::Fsync
            )
            && let Ok(device) = self.device(nodeid)
        {
            device.note_left_over(pid.try_into().ok().map(Thread));
        }
    }

    fn answer(&mut self, request: &[u8]) {
        if let Ok((header, body)) = split::<InHeader>(request)
            && let Err(errno) = self.dispatch(&header, body)
        {
            reply(self.fuse, header.unique, Err(errno));
        }
    }

    /// On `Ok`, the request has been answered or will be.
    fn dispatch(&mut self, header: &InHeader, body: &[u8]) -> Result<(), Errno> {
        let InHeader { unique, nodeid: node, .. } = *header;
        let answer = match Opcode::from(header.opcode) {
            Opcode::Read => return self.read(header, self.device(node)?, split(body)?.0),
            Opcode::Write => return self.write(unique, self.device(node)?, split(body)?),
            Opcode::Fallocate => return self.fallocate(unique, self.device(node)?, split(body)?.0),
            Opcode::Forget | Opcode::BatchForget | Opcode::Interrupt => return Ok(()),
            Opcode::Init => bytes(init(split(body)?.0)),
            Opcode::Lookup => bytes(self.lookup(body)?),
            Opcode::Getattr => bytes(self.attributes(node)?),
            Opcode::Setattr => {
                let (change, current) = (split::<SetattrIn>(body)?.0, self.attributes(node)?);
                if change.valid & SetattrValid::SIZE.bits() != 0 && change.size != current.attr.size {
                    return Err(Errno::EPERM);
                }
                bytes(current)
            }
            Opcode::Open => bytes(open(&*self.device(node)?, split(body)?.0)?),
            Opcode::Opendir => bytes(OpenOut::default()),
            Opcode::Readdir => self.list(split(body)?.0),
            Opcode::Statfs => {
                bytes(StatfsOut { st: Kstatfs { bsize: 4096, namelen: 255, ..Default::default() } })
            }
            // A write that was answered already survives blockd, and nothing waits for the host's disk.
            Opcode::Fsync | Opcode::Flush | Opcode::Release | Opcode::Releasedir | Opcode::Destroy => {
                Vec::new()
            }
            _ => return Err(Errno::ENOSYS),
        };
        reply(self.fuse, unique, Ok(&answer));
        Ok(())
    }

    fn read(
        &mut self,
        &InHeader { unique, pid, .. }: &InHeader,
        device: Arc<Device>,
        ReadIn { offset, size, .. }: ReadIn,
    ) -> Result<(), Errno> {
        let length = device.volume.size().saturating_sub(offset).min(size.into()) as usize;
        let buffer = self.data.get_mut(..length).ok_or(Errno::EINVAL)?;
        if device.role == Role::Memory {
            device.early_pages.note(offset..offset + length as u64);
        }
        if length == 0 || device.volume.try_read(offset, buffer, &mut self.scratch) {
            reply(self.fuse, unique, Ok(buffer));
        } else {
            self.later(unique, async move {
                let mut buffer = vec![0; length];
                device.read(offset, &mut buffer, pid.try_into().ok().map(Thread)).await.map(|()| buffer)
            });
        }
        Ok(())
    }

    fn write(&self, unique: u64, device: Arc<Device>, (write, data): (WriteIn, &[u8])) -> Result<(), Errno> {
        let data = data.get(..write.size as usize).ok_or(Errno::EINVAL)?;
        let written = WriteOut { size: write.size, padding: 0 };
        if device.try_write(write.offset, data) {
            reply(self.fuse, unique, Ok(written.as_slice()));
        } else {
            let data = data.into();
            self.later(unique, async move {
                device.write_in_turn(write.offset, data).await.map(|()| bytes(written))
            });
        }
        Ok(())
    }

    fn fallocate(&self, unique: u64, device: Arc<Device>, request: FallocateIn) -> Result<(), Errno> {
        // After a success the kernel would zero its cached pages, which guests share.
        if device.role == Role::Memory {
            return Err(Errno::EROFS);
        }
        let FallocateIn { offset, length, mode, .. } = request;
        let inside = length.min(device.volume.size().saturating_sub(offset));
        if inside < length && mode.cast_signed() & libc::FALLOC_FL_KEEP_SIZE == 0 {
            return Err(Errno::ENOSPC);
        }
        let zeroes = mode.cast_signed() & (libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_ZERO_RANGE) != 0;
        if zeroes && inside > 0 {
            self.later(unique, async move { device.zero(offset, inside).await.map(|()| Vec::new()) });
        } else {
            reply(self.fuse, unique, Ok(&[]));
        }
        Ok(())
    }

    fn lookup(&self, name: &[u8]) -> Result<EntryOut, Errno> {
        let name = str::from_utf8(name).map_err(|_| Errno::ENOENT)?.trim_end_matches('\0');
        let number = name.split('.').next().and_then(|digits| u64::from_str_radix(digits, 16).ok());
        let device =
            number.and_then(|number| self.device(number).ok()).filter(|device| file_name(device) == name);
        let nodeid = device.ok_or(Errno::ENOENT)?.number;
        let AttrOut { attr, attr_valid, .. } = self.attributes(nodeid)?;
        // The name is looked up each time, so that a withdrawn file is gone at once.
        Ok(EntryOut { nodeid, attr, attr_valid, entry_valid: 0, ..Default::default() })
    }

    fn attributes(&self, ino: u64) -> Result<AttrOut, Errno> {
        let (mode, size) = match ino {
            ROOT => (libc::S_IFDIR | 0o755, 0),
            _ => (libc::S_IFREG | 0o666, self.device(ino)?.volume.size()),
        };
        let attr =
            Attr { ino, size, blocks: size / 512, mode, nlink: 1, blksize: 4096, ..Default::default() };
        Ok(AttrOut { attr, attr_valid: ATTRIBUTE_SECONDS, ..Default::default() })
    }

    /// A device's number is also its place in the listing, so the listing can be resumed as files come and go.
    fn list(&self, ReadIn { offset, size, .. }: ReadIn) -> Vec<u8> {
        let files = self.fuse.files.iter().filter(|device| device.number > offset);
        let mut files: Vec<_> = files.map(|device| (device.number, file_name(&device))).collect();
        files.sort_unstable();
        let mut listing = Vec::new();
        for (ino, name) in files {
            let end = (listing.len() + size_of::<Dirent>() + name.len()).next_multiple_of(8);
            if end > size as usize {
                break;
            }
            listing.extend(
                Dirent { ino, off: ino, namelen: name.len() as u32, type_: libc::DT_REG.into() }.as_slice(),
            );
            listing.extend(name.as_bytes());
            listing.resize(end, 0);
        }
        listing
    }

    fn device(&self, node: u64) -> Result<Arc<Device>, Errno> {
        self.fuse.files.get(&node).map(|device| device.clone()).ok_or(Errno::ENODEV)
    }

    fn later(&self, unique: u64, work: impl Future<Output = Result<Vec<u8>, Errno>> + Send + 'static) {
        let fuse = self.fuse.clone();
        self.runtime
            .spawn(async move { reply(&fuse, unique, work.await.as_deref().map_err(|&errno| errno)) });
    }
}

fn init(offered: InitIn) -> InitOut {
    let wanted = FsOptions::ASYNC_READ
        | FsOptions::ASYNC_DIO
        | FsOptions::BIG_WRITES
        | FsOptions::MAX_PAGES
        | FsOptions::PARALLEL_DIROPS;
    InitOut {
        major: 7,
        minor: PROTOCOL_MINOR,
        max_readahead: offered.max_readahead.min(READ_AROUND),
        flags: offered.flags & wanted.bits() as u32,
        max_background: MAX_BACKGROUND,
        congestion_threshold: MAX_BACKGROUND,
        max_write: MAX_TRANSFER as u32,
        max_pages: (MAX_TRANSFER / 4096) as u16,
        time_gran: 1,
        ..Default::default()
    }
}

fn open(device: &Device, request: OpenIn) -> Result<OpenOut, Errno> {
    let for_writing = request.flags.cast_signed() & libc::O_ACCMODE != libc::O_RDONLY;
    let open_flags = match device.role {
        // Without this, each open would drop the pages that other guests share. VMMs open it for writing.
        Role::Memory => OpenOptions::KEEP_CACHE.bits(),
        _ if for_writing && !device.volume.is_writable() => return Err(Errno::EROFS),
        // No page cache: the guest has one, and a capture then has nothing to flush.
        Role::Disk | Role::Sink => OpenOptions::DIRECT_IO.bits() | FOPEN_PARALLEL_DIRECT_WRITES,
    };
    Ok(OpenOut { open_flags, ..Default::default() })
}

fn reply(fuse: &Fuse, unique: u64, outcome: Result<&[u8], Errno>) {
    let (error, body) = outcome.map_or_else(|errno| (-(errno as i32), &[][..]), |body| (0, body));
    let header = OutHeader { len: (size_of::<OutHeader>() + body.len()) as u32, error, unique };
    let sent = (&*fuse.connection).write_vectored(&[IoSlice::new(header.as_slice()), IoSlice::new(body)]);
    // ENOENT only means that whoever asked has given up.
    if let Some(error) = sent.err().filter(|error| error.raw_os_error() != Some(libc::ENOENT)) {
        tracing::warn!(%error, "a FUSE reply was refused");
    }
}

fn split<T: ByteValued + Default>(bytes: &[u8]) -> Result<(T, &[u8]), Errno> {
    let (head, rest) = bytes.split_at_checked(size_of::<T>()).ok_or(Errno::EINVAL)?;
    let mut value = T::default();
    value.as_mut_slice().copy_from_slice(head);
    Ok((value, rest))
}

fn bytes(value: impl ByteValued) -> Vec<u8> {
    value.as_slice().to_vec()
}
