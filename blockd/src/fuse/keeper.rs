//! Starting `aenv-keeper`, and asking it things.

use std::fs::File;
use std::io::{self, IoSliceMut, Read, Write};
use std::net::Shutdown;
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;

use aenv_settings::{SocketPath, sibling_program};
use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg};

use crate::error::{Error, Result, blocking};

const SOCKET: &str = "keeper";

#[derive(Clone)]
pub struct Keeper {
    folder: PathBuf,
}

impl Keeper {
    pub fn new(folder: &Path) -> Self {
        Self { folder: folder.into() }
    }

    /// Starts a keeper for the connection, and another whenever that one ends while blockd lives.
    pub fn supervise(&self, connection: Arc<File>) -> Result<()> {
        let keeper = self.clone();
        let mut presence = self.ensure(&connection).map_err(Error::system("start aenv-keeper"))?;
        let watch = move || loop {
            // The keeper never answers an unfinished request, so this returns when it is gone.
            let _ = presence.read(&mut [0]);
            std::thread::sleep(std::time::Duration::from_millis(100));
            match keeper.ensure(&connection) {
                Ok(next) => presence = next,
                Err(error) => return tracing::error!(%error, "no keeper: guests will not survive a restart"),
            }
        };
        std::thread::Builder::new()
            .name("keeper".into())
            .spawn(watch)
            .map(drop)
            .map_err(Error::system("watch aenv-keeper"))
    }

    /// The connection that a running keeper holds, if there is one.
    pub fn connection(&self) -> Result<Option<File>> {
        let receive = || {
            let Some(stream) = self.send(b"1 descriptor")? else { return Ok(None) };
            let (mut text, mut space) = ([0; 2], nix::cmsg_space!(RawFd));
            let mut text = [IoSliceMut::new(&mut text)];
            let message =
                recvmsg::<()>(stream.as_raw_fd(), &mut text, Some(&mut space), MsgFlags::MSG_CMSG_CLOEXEC)?;
            match message.cmsgs()?.next() {
                Some(ControlMessageOwned::ScmRights(fds)) => {
                    // SAFETY: the kernel has just made this descriptor for us, so nothing else owns it.
                    Ok(fds.first().map(|&fd| unsafe { File::from_raw_fd(fd) }))
                }
                _ => Err(io::Error::other("it sent no descriptor")),
            }
        };
        receive().map_err(Error::system("get the FUSE connection from aenv-keeper"))
    }

    /// Writes out what the host has cached for a block device, and reports whether that worked.
    pub async fn flush(&self, device: PathBuf) -> Result<()> {
        let keeper = self.clone();
        blocking(move || keeper.call(&about("flush", &device)).map_err(Error::system("flush a disk"))).await
    }

    /// Makes the kernel drop a FUSE file that is no longer served. If it fails, the pages age out instead.
    pub fn forget(&self, file: PathBuf) {
        let keeper = self.clone();
        tokio::task::spawn_blocking(move || keeper.call(&about("forget", &file)));
    }

    /// Has the host drop what it caches of these ranges of a device or a file. It does not wait for that.
    pub fn evict(&self, path: &Path, ranges: &[Range<u64>]) {
        let _ = self.send(&about_ranges("evict", path, ranges));
    }

    /// Succeeds only if the host caches nothing of these ranges of a FUSE file any more. It blocks.
    pub fn invalidate(&self, path: &Path, ranges: &[Range<u64>]) -> Result<()> {
        self.call(&about_ranges("invalidate", path, ranges)).map_err(Error::system("drop cached pages"))
    }

    /// Has the host read these ranges of a file into its cache. It does not wait for that.
    pub fn preload(&self, path: &Path, ranges: &[Range<u64>]) {
        let _ = self.send(&about_ranges("preload", path, ranges));
    }

    /// Returns once no keeper runs.
    pub fn end(&self) -> Result<()> {
        let end = || self.send(b"1 exit")?.map_or(Ok(0), |mut stream| stream.read_to_end(&mut Vec::new()));
        end().map(drop).map_err(Error::system("end aenv-keeper"))
    }

    fn ensure(&self, connection: &File) -> io::Result<UnixStream> {
        if let Some(running) = self.connect()? {
            return Ok(running);
        }
        let socket = SocketPath::new(&self.folder, SOCKET)?;
        socket.clear()?;
        let mut child = Command::new(sibling_program("aenv-keeper")?)
            .stdin(connection.try_clone()?)
            .stdout(OwnedFd::from(UnixListener::bind(&socket)?))
            .stderr(Stdio::null())
            .env_clear()
            .current_dir(&self.folder)
            .process_group(0)
            .spawn()?;
        std::thread::Builder::new().name("reaper".into()).spawn(move || child.wait())?;
        UnixStream::connect(&socket)
    }

    fn call(&self, request: &[u8]) -> io::Result<()> {
        let stream = self.send(request)?.ok_or_else(|| io::Error::other("aenv-keeper is not running"))?;
        match io::read_to_string(stream)?.as_str() {
            "ok" => Ok(()),
            "" => Err(io::Error::other("aenv-keeper gave no answer")),
            error => Err(io::Error::other(error)),
        }
    }

    fn send(&self, request: &[u8]) -> io::Result<Option<UnixStream>> {
        let Some(mut stream) = self.connect()? else { return Ok(None) };
        stream.write_all(request)?;
        stream.shutdown(Shutdown::Write)?;
        Ok(Some(stream))
    }

    fn connect(&self) -> io::Result<Option<UnixStream>> {
        UnixStream::connect(SocketPath::new(&self.folder, SOCKET)?).map(Some).or_else(|error| {
            match error.kind() {
                io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused => Ok(None),
                _ => Err(error),
            }
        })
    }
}

fn about(words: &str, path: &Path) -> Vec<u8> {
    [b"1", words.as_bytes(), path.as_os_str().as_bytes()].join(&b' ')
}

fn about_ranges(word: &str, path: &Path, ranges: &[Range<u64>]) -> Vec<u8> {
    let ranges: String =
        ranges.iter().map(|range| format!("{}+{},", range.start, range.end - range.start)).collect();
    about(&format!("{word} {ranges}"), path)
}
