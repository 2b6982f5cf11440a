//! Runs real VMs, with plain files in place of those that blockd serves.

use std::fs::{File, Permissions};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_assets::Assets;
use aenv_vmm::{BootSpec, Init, Pages, Preference, Programs, RestoreSpec, RootDrive, Shape, Slot, SlotPool};
use aenv_vmm::{GuestError, Vm, Vmm, probe_kvm, select};
use tempfile::TempDir;

use crate::client::Client;

pub const PATIENCE: Duration = Duration::from_secs(120);
pub const DISK_BYTES: u64 = 1 << 30;
const SHAPE: Shape = Shape { cpus: 2, memory_mib: 256 };
const PAGE_BYTES: u64 = 4096;

pub struct Rig {
    pub vmm: Arc<dyn Vmm>,
    pub pool: SlotPool,
    /// Long, and with a comma, since socket addresses and QEMU's options have trouble with those.
    pub dir: TempDir,
}

pub struct Snapshot {
    pub state: Vec<u8>,
    memory: PathBuf,
    /// The blank has none.
    pub disk: Option<PathBuf>,
}

pub struct Running {
    pub slot: Slot,
    pub vm: Arc<dyn Vm>,
    sink: PathBuf,
    disk: Option<PathBuf>,
}

impl Rig {
    /// `AENV_VMM` chooses the VMM.
    pub async fn new() -> Self {
        let dir = tempfile::Builder::new()
            .prefix(&format!("aenv,{}", "x".repeat(100)))
            .tempdir_in("/var/tmp")
            .unwrap();
        let preference = std::env::var("AENV_VMM").map_or(Preference::Auto, |name| name.parse().unwrap());
        let (vmm, reason) = select(preference, &Programs::on_path(), &probe_kvm(dir.path())).unwrap();
        println!("{}, because {reason}", vmm.identity());
        Self { vmm, pool: SlotPool::open(dir.path().join("slots")).await.unwrap(), dir }
    }

    pub fn slots_dir(&self) -> PathBuf {
        self.dir.path().join("slots")
    }

    pub async fn blank(&self) -> Snapshot {
        let assets = Assets::default();
        let (kernel, initramfs) = (assets.kernel().unwrap(), assets.ensure_initramfs(&envd()).unwrap());
        let (memory, sink) = (self.zeros(SHAPE.memory_bytes()), self.zeros(SHAPE.memory_bytes()));
        let spec = BootSpec {
            kernel: kernel.vmlinux,
            initramfs: initramfs.path,
            shape: SHAPE,
            memory_file: memory,
            memory_sink: sink.clone(),
        };
        let (slot, started) = (self.pool.take().await.unwrap(), Instant::now());
        let vm = self.vmm.boot(&slot, spec).await.unwrap();
        expect_answer(&*vm, slot.guest().wait_ready(PATIENCE)).await;
        println!("booted in {:?}", started.elapsed());
        let running = Running { slot, vm, sink, disk: None };
        let blank = self.capture(&running).await;
        self.end(running).await;
        blank
    }

    /// Makes an ext4 drive of what `fill` puts in a folder.
    pub fn disk(&self, fill: impl FnOnce(&Path)) -> PathBuf {
        let (tree, disk) = (TempDir::new_in(&self.dir).unwrap(), self.zeros(DISK_BYTES));
        fill(tree.path());
        succeed(Command::new("mkfs.ext4").args(["-q", "-b", "4096", "-d"]).args([tree.path(), &disk]));
        disk
    }

    /// Restores a snapshot and leaves it frozen. `image` is the drive for a blank, and is written in place.
    pub async fn restore(&self, snapshot: &Snapshot, image: Option<&Path>) -> aenv_vmm::Result<Running> {
        let (memory, sink) = (self.copy(&snapshot.memory), self.copy(&snapshot.memory));
        let disk = image.map_or_else(|| self.copy(snapshot.disk.as_ref().unwrap()), Path::to_owned);
        let spec = RestoreSpec {
            limits: Default::default(),
            shape: SHAPE,
            state: snapshot.state.clone(),
            memory_file: memory,
            drives: vec![disk.clone()],
            known_drives: image.is_none().into(),
        };
        let (slot, started) = (self.pool.take().await?, Instant::now());
        match self.vmm.restore(&slot, spec).await {
            Ok(vm) => {
                println!("restored in {:?}", started.elapsed());
                Ok(Running { slot, vm, sink, disk: Some(disk) })
            }
            Err(error) => self.pool.release(slot).await.and(Err(error)),
        }
    }

    pub async fn start(&self, snapshot: &Snapshot, image: Option<&Path>, init: Init) -> (Running, Client) {
        let running = self.restore(snapshot, image).await.unwrap();
        let (guest, started) = (running.slot.guest(), Instant::now());
        running.vm.resume().await.unwrap();
        expect_answer(&*running.vm, guest.init(&init, PATIENCE)).await;
        println!("thawed and initialised in {:?}", started.elapsed());
        (running, Client { guest, token: init.access_token })
    }

    /// Saves a VM and leaves it frozen. The sink began as a copy of the memory, so it ends as the whole of it.
    pub async fn capture(&self, running: &Running) -> Snapshot {
        running.vm.pause().await.unwrap();
        let saved = running.vm.save().await.unwrap();
        if let Pages::PrivateInProcess { pid, regions } = &saved.pages {
            copy_private_pages(*pid, regions[0].start, &running.sink);
        }
        let disk = running.disk.as_ref().map(|disk| self.copy(disk));
        Snapshot { state: saved.state, memory: self.copy(&running.sink), disk }
    }

    pub async fn end(&self, running: Running) {
        self.pool.release(running.slot).await.unwrap();
        running.vm.wait().await;
    }

    pub fn zeros(&self, bytes: u64) -> PathBuf {
        let (file, path) = tempfile::NamedTempFile::new_in(&self.dir).unwrap().keep().unwrap();
        file.set_len(bytes).unwrap();
        file.set_permissions(Permissions::from_mode(0o666)).unwrap();
        path
    }

    fn copy(&self, source: &Path) -> PathBuf {
        let copy = self.zeros(0);
        succeed(Command::new("cp").arg("--sparse=always").args([source, &copy]));
        copy
    }
}

/// Also after a failed assertion, no VM is left.
impl Drop for Rig {
    fn drop(&mut self) {
        let reset = SlotPool::reset(self.slots_dir(), drop);
        let runtime = || tokio::runtime::Builder::new_current_thread().build().unwrap();
        std::thread::spawn(move || runtime().block_on(reset)).join().unwrap().unwrap();
    }
}

/// Fails with the guest's console if envd does not answer.
async fn expect_answer(vm: &dyn Vm, call: impl Future<Output = Result<(), GuestError>>) {
    let answer = tokio::select! {
        answer = call => answer,
        exit = vm.wait() => panic!("{exit}"),
    };
    if let Err(error) = answer {
        vm.kill();
        panic!("{error}; {}", vm.wait().await);
    }
}

/// Who a sandbox of this name is.
pub fn named(name: &str) -> Init {
    Init {
        access_token: format!("token-of-{name}"),
        sandbox_id: name.into(),
        hostname: name.into(),
        mount_root: Some(RootDrive { size_bytes: DISK_BYTES }),
        ..Init::default()
    }
}

/// Stands in for a ublk device. It is detached once the returned file and the VMM have closed it.
pub fn loop_device(disk: &Path) -> (PathBuf, File) {
    let output = Command::new("losetup").args(["--find", "--show"]).arg(disk).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let device = PathBuf::from(String::from_utf8(output.stdout).unwrap().trim());
    let holder = File::open(&device).unwrap();
    succeed(Command::new("losetup").arg("--detach").arg(&device));
    (device, holder)
}

pub fn succeed(command: &mut Command) {
    assert!(command.status().unwrap().success(), "{command:?} failed");
}

/// The static build, which `make` puts beside the other programs.
fn envd() -> PathBuf {
    let beside = || std::env::current_exe().unwrap().ancestors().nth(2).unwrap().join("aenv-envd");
    std::env::var_os("AENV_ENVD").map_or_else(beside, PathBuf::from)
}

fn copy_private_pages(pid: u32, start: u64, sink: &Path) {
    const PRESENT_OR_SWAPPED: u64 = 0b11 << 62;
    const FILE_BACKED: u64 = 1 << 61;
    let mut entries = vec![0; (SHAPE.memory_bytes() / PAGE_BYTES * 8) as usize];
    File::open(format!("/proc/{pid}/pagemap"))
        .unwrap()
        .read_exact_at(&mut entries, start / PAGE_BYTES * 8)
        .unwrap();

    let source = File::open(format!("/proc/{pid}/mem")).unwrap();
    let sink = File::options().write(true).open(sink).unwrap();
    let mut page = [0; PAGE_BYTES as usize];
    for (entry, offset) in entries.as_chunks().0.iter().zip((0..).step_by(page.len())) {
        let entry = u64::from_ne_bytes(*entry);
        if entry & PRESENT_OR_SWAPPED != 0 && entry & FILE_BACKED == 0 {
            source.read_exact_at(&mut page, start + offset).unwrap();
            sink.write_all_at(&page, offset).unwrap();
        }
    }
}
