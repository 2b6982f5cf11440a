//! Commands to `/dev/ublk-control`, as `include/uapi/linux/ublk_cmd.h` defines them. All of them block.
//!
//! `libublk` supplies the kernel's types. Its own controller is not used, because it can start only devices
//! that have a thread to themselves.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::time::Duration;

use io_uring::types::{Fd, SubmitArgs, Timespec};
use io_uring::{IoUring, opcode, squeue};
use libublk::sys;

pub const PATH: &str = "/dev/ublk-control";
/// Starting a device waits for its queue, and removing one for its users; neither may hang the daemon.
const TIMEOUT: Duration = Duration::from_secs(60);

pub struct Control {
    file: File,
    ring: IoUring<squeue::Entry128>,
}

impl Control {
    pub fn open() -> io::Result<Self> {
        Ok(Self {
            file: File::options().read(true).write(true).open(PATH)?,
            ring: IoUring::builder().build(2)?,
        })
    }

    pub fn features(&mut self) -> io::Result<u64> {
        self.exchange(sys::UBLK_U_CMD_GET_FEATURES, u32::MAX, 0, 0)
    }

    /// Returns the new device's ID.
    pub fn add(&mut self, info: sys::ublksrv_ctrl_dev_info) -> io::Result<u32> {
        let info = sys::ublksrv_ctrl_dev_info { dev_id: u32::MAX, ..info };
        Ok(self.exchange(sys::UBLK_U_CMD_ADD_DEV, u32::MAX, 0, info)?.dev_id)
    }

    pub fn info(&mut self, id: u32) -> io::Result<sys::ublksrv_ctrl_dev_info> {
        self.exchange(sys::UBLK_U_CMD_GET_DEV_INFO, id, 0, Default::default())
    }

    pub fn set_parameters(&mut self, id: u32, parameters: sys::ublk_params) -> io::Result<()> {
        self.exchange(sys::UBLK_U_CMD_SET_PARAMS, id, 0, parameters).map(drop)
    }

    pub fn start(&mut self, id: u32) -> io::Result<()> {
        self.exchange(sys::UBLK_U_CMD_START_DEV, id, std::process::id().into(), ())
    }

    /// Fails with `EBUSY` until the kernel has finished with the daemon that died.
    pub fn begin_recovery(&mut self, id: u32) -> io::Result<()> {
        self.exchange(sys::UBLK_U_CMD_START_USER_RECOVERY, id, 0, ())
    }

    pub fn end_recovery(&mut self, id: u32) -> io::Result<()> {
        self.exchange(sys::UBLK_U_CMD_END_USER_RECOVERY, id, std::process::id().into(), ())
    }

    pub fn stop(&mut self, id: u32) -> io::Result<()> {
        self.exchange(sys::UBLK_U_CMD_STOP_DEV, id, 0, ())
    }

    /// Where the kernel can, this does not wait for those who still have the device open.
    pub fn delete(&mut self, id: u32) -> io::Result<()> {
        self.exchange(sys::UBLK_U_CMD_DEL_DEV_ASYNC, id, 0, ())
            .or_else(|_| self.exchange(sys::UBLK_U_CMD_DEL_DEV, id, 0, ()))
    }

    /// `T` is the plain C structure that the command reads or fills, or `()`.
    fn exchange<T: Copy>(&mut self, command: u32, id: u32, data: u64, value: T) -> io::Result<T> {
        let mut buffer = Box::new(value);
        let address = if size_of::<T>() == 0 { 0 } else { (&raw mut *buffer) as u64 };
        // struct ublksrv_ctrl_cmd: device, queue (none), the buffer's length and address, one word of data.
        let fields: [&[u8]; 5] = [
            &id.to_ne_bytes(),
            &u16::MAX.to_ne_bytes(),
            &(size_of::<T>() as u16).to_ne_bytes(),
            &address.to_ne_bytes(),
            &data.to_ne_bytes(),
        ];
        let mut payload = [0; 80];
        payload[..24].copy_from_slice(&fields.concat());
        let entry = opcode::UringCmd80::new(Fd(self.file.as_raw_fd()), command).cmd(payload).build();
        // SAFETY: the buffer is freed only after the command has completed; otherwise it is leaked below.
        unsafe { self.ring.submission().push(&entry) }.map_err(io::Error::other)?;

        let limit = Timespec::from(TIMEOUT);
        loop {
            let waited = self.ring.submitter().submit_with_args(1, &SubmitArgs::new().timespec(&limit));
            let result = self.ring.completion().next().map(|completion| completion.result());
            match (result, waited) {
                (Some(0..), _) => return Ok(*buffer),
                (Some(errno), _) => return Err(io::Error::from_raw_os_error(-errno)),
                (None, Err(error)) if error.kind() != io::ErrorKind::Interrupted => {
                    Box::leak(buffer);
                    // A new ring, so that this command is cancelled and its completion never taken for another's.
                    self.ring = IoUring::builder().build(2)?;
                    return Err(error);
                }
                (None, _) => {}
            }
        }
    }
}
