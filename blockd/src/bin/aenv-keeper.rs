//! `aenv-keeper`: holds blockd's FUSE connection open, so that it outlives any one blockd.
//!
//! It also makes the few calls that wait on blockd's own devices. If blockd made them and were killed
//! meanwhile, its thread would wait forever for an answer, and its open files would keep a successor out.
//!
//! It gets `/dev/fuse` as standard input and a listening socket as standard output. A request is one
//! connection, holding a version, a word and perhaps a path; the reply is `ok` or an error's text.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, IoSlice, Read, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::ExitCode;

use fuse_backend_rs::abi::fuse_abi::{NotifyInvalInodeOut, NotifyOpcode, OutHeader};
use nix::errno::Errno;
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use nix::sys::uio::writev;
use vm_memory::ByteValued;

const ABOUT: &str = "aenv-keeper holds aenv-blockd's FUSE connection open. aenv-blockd starts it.";
const VERSION: &str = concat!("aenv-keeper ", env!("CARGO_PKG_VERSION"));
/// All FUSE requests stand in one queue, so this is how many a VMM's own may have to wait behind.
const PRELOADS_AT_ONCE: usize = 16;
/// The system call, since Linux 6.5.
const CACHESTAT: libc::c_long = 451;

fn main() -> ExitCode {
    if let Some(argument) = std::env::args_os().nth(1) {
        println!("{}", if argument == "--version" || argument == "-V" { VERSION } else { ABOUT });
        return ExitCode::SUCCESS;
    }
    let listener = io::stdout().as_fd().try_clone_to_owned().map(UnixListener::from);
    let Some(listener) = listener.ok().filter(|listener| listener.local_addr().is_ok()) else {
        eprintln!("{ABOUT} It is not run by hand.");
        return ExitCode::FAILURE;
    };
    for stream in listener.incoming().flatten() {
        // If no thread can be had the client sees its connection close, and the descriptor is still kept.
        let _ = std::thread::Builder::new().spawn(move || answer(stream));
    }
    ExitCode::FAILURE
}

fn answer(mut stream: UnixStream) -> io::Result<()> {
    let mut request = Vec::new();
    stream.read_to_end(&mut request)?;
    let outcome = match request.splitn(3, |&byte| byte == b' ').collect::<Vec<_>>()[..] {
        [b"1", b"descriptor"] => {
            let rights = [ControlMessage::ScmRights(&[io::stdin().as_raw_fd()])];
            sendmsg::<()>(stream.as_raw_fd(), &[IoSlice::new(b"ok")], &rights, MsgFlags::empty(), None)?;
            return Ok(());
        }
        [b"1", b"flush", path] => File::open(OsStr::from_bytes(path)).and_then(|device| device.sync_all()),
        // Looking for a file that is gone makes the kernel drop it, and its cached pages with it.
        [b"1", b"forget", path] => fs::exists(OsStr::from_bytes(path)).map(drop),
        [b"1", b"evict", arguments] => evict(arguments),
        [b"1", b"invalidate", arguments] => invalidate(arguments),
        [b"1", b"preload", arguments] => preload(arguments),
        [b"1", b"exit"] => {
            let _ = stream.write_all(b"ok");
            std::process::exit(0)
        }
        _ => Err(io::Error::other("the keeper does not know this request")),
    };
    stream.write_all(outcome.map_or_else(|error| error.to_string(), |()| "ok".into()).as_bytes())
}

fn evict(arguments: &[u8]) -> io::Result<()> {
    let (file, ranges) = open_ranges(arguments)?;
    advise(&file, &ranges, PosixFadviseAdvice::POSIX_FADV_DONTNEED)
}

/// Unlike advice, this waits for pages that are being read, and succeeds only if none is left.
fn invalidate(arguments: &[u8]) -> io::Result<()> {
    let (file, ranges) = open_ranges(arguments)?;
    let ino = file.metadata()?.ino();
    let len = (size_of::<OutHeader>() + size_of::<NotifyInvalInodeOut>()) as u32;
    let header = OutHeader { len, error: NotifyOpcode::InvalInode as i32, unique: 0 };
    for (off, len) in ranges {
        let notice = NotifyInvalInodeOut { ino, off, len };
        writev(io::stdin(), &[IoSlice::new(header.as_slice()), IoSlice::new(notice.as_slice())])?;
        // The kernel answers the notice with success whether or not it could drop them.
        if cached_pages(&file, [off, len])? > 0 {
            return Err(io::Error::other("a page stays in the host's cache"));
        }
    }
    Ok(())
}

fn cached_pages(file: &File, offset_and_length: [i64; 2]) -> io::Result<u64> {
    let mut counts = [0_u64; 5];
    // SAFETY: the arrays have the layouts of `cachestat_range` and `cachestat`, and outlive the call.
    let status = unsafe { libc::syscall(CACHESTAT, file.as_raw_fd(), &offset_and_length, &mut counts, 0) };
    Ok(Errno::result(status).map(|_| counts[0])?)
}

fn preload(arguments: &[u8]) -> io::Result<()> {
    let (file, ranges) = open_ranges(arguments)?;
    ranges.chunks(PRELOADS_AT_ONCE).try_for_each(|ranges| {
        advise(&file, ranges, PosixFadviseAdvice::POSIX_FADV_WILLNEED)?;
        let (last, _) = ranges[ranges.len() - 1];
        file.read_exact_at(&mut [0], last.cast_unsigned())
    })
}

fn advise(file: &File, ranges: &[(i64, i64)], advice: PosixFadviseAdvice) -> io::Result<()> {
    Ok(ranges.iter().try_for_each(|&(offset, length)| posix_fadvise(file, offset, length, advice))?)
}

/// The arguments read `OFFSET+LENGTH,OFFSET+LENGTH, PATH`.
fn open_ranges(arguments: &[u8]) -> io::Result<(File, Vec<(i64, i64)>)> {
    let space = arguments.iter().position(|&byte| byte == b' ').ok_or(io::ErrorKind::InvalidInput)?;
    let parse = |range: &str| {
        range.split_once('+').and_then(|(offset, length)| offset.parse().ok().zip(length.parse().ok()))
    };
    let ranges: Option<_> =
        String::from_utf8_lossy(&arguments[..space]).split_terminator(',').map(parse).collect();
    Ok((File::open(OsStr::from_bytes(&arguments[space + 1..]))?, ranges.ok_or(io::ErrorKind::InvalidInput)?))
}
