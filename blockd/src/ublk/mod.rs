//! The ublk front end: disks as block devices.
//!
//! A few threads, each with one io_uring, serve all devices, and buffers exist only for requests in flight,
//! so an idle device costs no thread and almost no memory. Devices are made with user recovery: when blockd
//! dies the kernel holds their requests, and gives them again to the blockd that takes over.

mod control;
mod queue;
mod request;
mod ring;
mod spares;

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use libublk::sys;
use tokio::sync::OnceCell;
use tokio_util::sync::CancellationToken;

use crate::device::Device;
use crate::error::{Error, Result, blocking};
use control::Control;
use queue::Queue;
use ring::RingHandle;
use spares::Spares;

const QUEUE_DEPTH: u16 = 64;
const MAX_TRANSFER: u32 = 512 << 10;
const MAX_DISCARD_SECTORS: u32 = (1 << 30) / 512;
const MAX_THREADS: usize = 8;
const NEEDED_FEATURES: u64 =
    (sys::UBLK_F_USER_COPY | sys::UBLK_F_USER_RECOVERY | sys::UBLK_F_USER_RECOVERY_REISSUE) as u64;
const RECOVERY_WAIT: Duration = Duration::from_secs(30);
/// The kernel does not mark the requests that it held for a dead daemon, but it sends them at once.
const BACKLOG_TIME: Duration = Duration::from_millis(100);
/// What a VMM can leave in the host's cache of a disk, and so what a capture may have to flush.
const MAX_DIRTY_BYTES: &str = "4194304";

/// Says why ublk can be used here, or why not.
pub fn probe() -> Result<String, String> {
    if !Path::new(control::PATH).exists() {
        let _ = Command::new("modprobe").arg("ublk_drv").stdout(Stdio::null()).stderr(Stdio::null()).status();
    }
    if !Path::new(control::PATH).exists() {
        return Err(format!("the kernel has no ublk driver ({} is missing)", control::PATH));
    }
    match Control::open().and_then(|mut control| control.features()) {
        Ok(features) if features & NEEDED_FEATURES == NEEDED_FEATURES => Ok("the kernel has ublk".into()),
        Ok(_) => Err("the kernel's ublk lacks user copy or user recovery".into()),
        Err(error) => {
            Err(format!("the kernel's ublk cannot be used (Linux 6.5 and io_uring are needed): {error}"))
        }
    }
}

/// Removes the devices that carry this home's tag, except those in `keep`.
pub async fn remove_others(tag: u64, keep: Vec<u32>) -> Result<()> {
    let Ok(devices) = fs::read_dir("/sys/class/ublk-char") else { return Ok(()) };
    let ids =
        devices.flatten().filter_map(|entry| entry.file_name().to_str()?.strip_prefix("ublkc")?.parse().ok());
    let ids: Vec<u32> = ids.filter(|id| !keep.contains(id)).collect();
    with_control("remove a ublk device that was left behind", move |control| {
        for id in ids {
            if control.info(id).is_ok_and(|info| info.ublksrv_flags == tag) {
                control.delete(id)?;
            }
        }
        Ok(())
    })
    .await
}

pub struct Ublk {
    tag: u64,
    /// Started with the first device.
    rings: OnceCell<Vec<RingHandle>>,
    spares: Spares,
}

/// What is fixed when a device starts.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Shape {
    size: u64,
    is_writable: bool,
}

pub struct UblkDevice {
    pub id: u32,
    /// What it serves. A spare has nothing yet.
    served: Arc<OnceLock<Arc<Device>>>,
    /// Cancelled once its queue has ended and closed the character device.
    ended: CancellationToken,
    /// The ID may belong to another device afterwards, so it must not be removed twice.
    removed: OnceCell<()>,
}

impl Ublk {
    pub fn new(tag: u64) -> Arc<Self> {
        Arc::new(Self { tag, rings: OnceCell::new(), spares: Spares::for_cores(cores()) })
    }

    /// Only guests come often enough for spares.
    pub async fn add(self: &Arc<Self>, device: &Arc<Device>, is_guests: bool) -> Result<UblkDevice> {
        let shape = Shape { size: device.volume.size(), is_writable: device.volume.is_writable() };
        let added = match is_guests.then(|| self.take_spare(shape)).flatten() {
            Some(spare) => spare,
            None => self.start(shape).await?,
        };
        added.served.get_or_init(|| device.clone());
        Ok(added)
    }

    async fn start(&self, shape: Shape) -> Result<UblkDevice> {
        let info = sys::ublksrv_ctrl_dev_info {
            nr_hw_queues: 1,
            queue_depth: QUEUE_DEPTH,
            max_io_buf_bytes: MAX_TRANSFER,
            flags: NEEDED_FEATURES,
            ublksrv_flags: self.tag,
            ..Default::default()
        };
        let id = with_control("add a ublk device", move |control| control.add(info)).await;
        let id = id.map_err(|error| match error {
            // Which of these a kernel answers depends on which of its two limits is reached.
            Error::System { source, .. }
                if matches!(source.raw_os_error(), Some(libc::EACCES | libc::ENOSPC)) =>
            {
                Error::DeviceLimit
            }
            error => error,
        })?;
        let (added, parameters) = (UblkDevice::new(id), parameters(shape));
        let start = async {
            self.serve(&added, Arc::default()).await?;
            with_control("start a ublk device", move |control| {
                control.set_parameters(id, parameters)?;
                control.start(id)?;
                bound_host_cache(id);
                Ok(())
            })
            .await
        };
        match start.await {
            Ok(()) => Ok(added),
            Err(error) => added.remove().await.and(Err(error)),
        }
    }

    /// Takes over a device whose daemon died.
    pub async fn recover(&self, id: u32, device: &Arc<Device>) -> Result<UblkDevice> {
        let tag = self.tag;
        with_control("take over a ublk device", move |control| {
            if control.info(id)?.ublksrv_flags != tag {
                return Err(io::Error::other("its number now belongs to another device"));
            }
            let deadline = Instant::now() + RECOVERY_WAIT;
            loop {
                match control.begin_recovery(id) {
                    Err(error) if error.raw_os_error() == Some(libc::EBUSY) && Instant::now() < deadline => {
                        std::thread::sleep(Duration::from_millis(10));
                    }
                    outcome => return outcome,
                }
            }
        })
        .await?;
        let (recovered, has_backlog) = (UblkDevice::new(id), Arc::new(AtomicBool::new(true)));
        recovered.served.get_or_init(|| device.clone());
        self.serve(&recovered, has_backlog.clone()).await?;
        with_control("take over a ublk device", move |control| control.end_recovery(id)).await?;
        tokio::spawn(async move {
            tokio::time::sleep(BACKLOG_TIME).await;
            has_backlog.store(false, Relaxed);
        });
        Ok(recovered)
    }

    async fn serve(&self, ublk: &UblkDevice, has_backlog: Arc<AtomicBool>) -> Result<()> {
        let ended = ublk.ended.clone().drop_guard();
        let start_rings = async || {
            // Some kernels refuse the 65th device unless told otherwise; others have no such limit.
            let _ = fs::write("/sys/module/ublk_drv/parameters/ublks_max", "65536");
            keep_udev_away();
            (0..cores().min(MAX_THREADS)).map(|_| RingHandle::spawn()).collect()
        };
        let rings =
            self.rings.get_or_try_init(start_rings).await.map_err(Error::system("start the ublk threads"))?;
        let queue = Queue::open(ublk.id, ublk.served.clone(), has_backlog, ended)
            .map_err(Error::system("open a ublk device"))?;
        rings[ublk.id as usize % rings.len()].serve(queue);
        Ok(())
    }
}

impl UblkDevice {
    fn new(id: u32) -> Self {
        Self { id, served: Arc::default(), ended: CancellationToken::new(), removed: OnceCell::new() }
    }

    pub fn path(&self) -> PathBuf {
        format!("/dev/ublkb{}", self.id).into()
    }

    pub async fn remove(&self) -> Result<()> {
        let id = self.id;
        let remove = async || {
            with_control("stop a ublk device", move |control| control.stop(id)).await?;
            self.ended.cancelled().await;
            with_control("delete a ublk device", move |control| control.delete(id)).await
        };
        self.removed.get_or_try_init(remove).await.copied()
    }
}

fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

async fn with_control<T: Send + 'static>(
    action: &'static str,
    work: impl FnOnce(&mut Control) -> io::Result<T> + Send + 'static,
) -> Result<T> {
    blocking(move || {
        Control::open().and_then(|mut control| work(&mut control)).map_err(Error::system(action))
    })
    .await
}

/// No volatile cache is declared, so the kernel sends no flushes: an answered write is as safe as it gets.
fn parameters(shape: Shape) -> sys::ublk_params {
    sys::ublk_params {
        len: size_of::<sys::ublk_params>() as u32,
        types: sys::UBLK_PARAM_TYPE_BASIC | sys::UBLK_PARAM_TYPE_DISCARD,
        basic: sys::ublk_param_basic {
            attrs: if shape.is_writable { 0 } else { sys::UBLK_ATTR_READ_ONLY },
            logical_bs_shift: 12,
            physical_bs_shift: 12,
            io_opt_shift: 12,
            io_min_shift: 12,
            max_sectors: MAX_TRANSFER / 512,
            dev_sectors: shape.size / 512,
            ..Default::default()
        },
        discard: sys::ublk_param_discard {
            discard_granularity: 4096,
            max_discard_sectors: MAX_DISCARD_SECTORS,
            max_write_zeroes_sectors: MAX_DISCARD_SECTORS,
            max_discard_segments: 1,
            ..Default::default()
        },
        ..Default::default()
    }
}

/// udev would probe each new disk as root, and might then assemble an array or link a label that a guest wrote.
fn keep_udev_away() {
    const RULES: &str = "/run/udev/rules.d";
    const RULE: &str = concat!(
        r#"SUBSYSTEM=="block", KERNEL=="ublkb*", OPTIONS:="nowatch", "#,
        r#"ENV{UDEV_DISABLE_PERSISTENT_STORAGE_RULES_FLAG}="1", ENV{SYSTEMD_READY}="0""#,
        "\n"
    );
    if Path::new("/run/udev").is_dir() {
        match fs::create_dir_all(RULES).and_then(|()| fs::write(format!("{RULES}/10-aenv.rules"), RULE)) {
            Ok(()) => {
                drop(Command::new("udevadm").args(["control", "--reload"]).stderr(Stdio::null()).status())
            }
            Err(error) => tracing::warn!(%error, "udev may probe guests' disks"),
        }
    }
}

fn bound_host_cache(id: u32) {
    for (setting, value) in [("strict_limit", "1"), ("max_bytes", MAX_DIRTY_BYTES)] {
        if let Err(error) = fs::write(format!("/sys/block/ublkb{id}/bdi/{setting}"), value) {
            tracing::warn!(%error, setting, "the host may cache many writes, which makes a pause slower");
        }
    }
}
