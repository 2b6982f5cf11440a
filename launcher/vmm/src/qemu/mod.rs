//! QEMU's `microvm`, for hosts where Firecracker cannot run.
//!
//! QEMU has no diff snapshots, so only its devices are saved by it. Guest memory is a private mapping of the
//! memory file, in which the pages that have changed are exactly those that have become anonymous.
//!
//! QEMU opens its files as root, and then confines itself to the jail and the slot's user.

mod command;
mod holes;
mod monitor;

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tracing::{Instrument, debug_span};

use self::command::{Launcher, Start};
use self::monitor::Monitor;
use crate::error::{Step, blocking};
use crate::jail::{Jail, STATE};
use crate::machine::{self, DRIVES};
use crate::process::Process;
use crate::regions::{self, Regions};
use crate::{Accelerator, BootSpec, Error, Exit, Identity, Kind, Pages, RestoreSpec, Result, Saved, Slot};
use crate::{Limits, Vm, VmHandle, Vmm};

const JAIL: &str = "qemu";

pub struct Qemu {
    launcher: Launcher,
    identity: Identity,
}

impl Qemu {
    /// `program` is `qemu-system-x86_64`. Blocks.
    pub fn new(program: PathBuf, accelerator: Accelerator) -> Result<Self> {
        let identity = machine::identify(Kind::Qemu, &program, accelerator)?;
        Ok(Self { launcher: Launcher::new(program, &identity), identity })
    }
}

#[async_trait]
impl Vmm for Qemu {
    fn identity(&self) -> &Identity {
        &self.identity
    }

    async fn boot(&self, slot: &Slot, spec: BootSpec) -> Result<Arc<dyn Vm>> {
        let (launcher, jail) = (self.launcher.clone(), Jail::of(slot, JAIL));
        let (memory_file, limit) = (spec.memory_file.clone(), slot.limiter(spec.shape, Limits::default()));
        let command = blocking(move || {
            limit()?;
            jail.create(&DRIVES, None)?;
            let start = Start::Boot { kernel: &spec.kernel, initramfs: &spec.initramfs };
            launcher.command(&jail, spec.shape, &spec.memory_file, start).step("make QEMU's arguments")
        });
        let mut vm = Instance::new(slot, Process::spawn(slot, command.await?).await?);
        vm.process.set_up(vm.resume()).await?;
        vm.regions = vm.process.set_up(regions::record(slot, vm.process.handle.pid, memory_file)).await?;
        Ok(Arc::new(vm))
    }

    async fn restore(&self, slot: &Slot, spec: RestoreSpec) -> Result<Arc<dyn Vm>> {
        let (launcher, jail) = (self.launcher.clone(), Jail::of(slot, JAIL));
        let (memory_file, limit) = (spec.memory_file.clone(), slot.limiter(spec.shape, spec.limits));
        let (command, uri, new_drives) = blocking(move || {
            limit()?;
            let state = lz4_flex::decompress_size_prepended(&spec.state).map_err(io::Error::other);
            jail.create(&DRIVES[spec.drives.len()..], Some(&state.step("expand the VM's state")?))?;
            let mut new_drives = Vec::new();
            for (name, path) in DRIVES.into_iter().zip(&spec.drives).skip(spec.known_drives) {
                let size = File::open(path).and_then(|mut file| file.seek(SeekFrom::End(0)));
                new_drives.push((name, size.step(format_args!("measure {}", path.display()))?));
            }
            let command = launcher.command(
                &jail,
                spec.shape,
                &spec.memory_file,
                Start::Restore { drives: &spec.drives, limits: spec.limits },
            );
            let mut command = command.step("make QEMU's arguments")?;
            let uri = launcher.offer_state(&jail, &mut command).step("open the VM's state")?;
            Ok((command, uri, new_drives))
        })
        .await?;
        let mut vm = Instance::new(slot, Process::spawn(slot, command).await?);
        *vm.new_drives.lock() = new_drives;
        vm.process
            .set_up(vm.process.attend("migrate-incoming", vm.load(&uri)))
            .instrument(debug_span!(target: "stage", "load"))
            .await?;
        vm.regions = vm.process.set_up(regions::record(slot, vm.process.handle.pid, memory_file)).await?;
        Ok(Arc::new(vm))
    }

    async fn adopt(&self, slot: &Slot, handle: VmHandle) -> Result<Arc<dyn Vm>> {
        let vm = Instance::new(slot, Process::adopt(slot, handle)?);
        // Without them it still runs, and only a capture is refused.
        Ok(Arc::new(Instance { regions: regions::recall(slot)?.unwrap_or_default(), ..vm }))
    }
}

struct Instance {
    process: Process,
    jail: Jail,
    regions: Regions,
    /// The drives that the guest has yet to be told about, with their sizes.
    new_drives: Mutex<Vec<(&'static str, u64)>>,
}

impl Instance {
    fn new(slot: &Slot, process: Process) -> Self {
        Self { process, jail: Jail::of(slot, JAIL), regions: Regions::new(), new_drives: Mutex::default() }
    }

    async fn execute(&self, command: &str, arguments: Value) -> Result<()> {
        let exchange =
            async { Monitor::connect(&self.jail).await?.execute(command, arguments).await.map(drop) };
        self.process.attend(command, exchange).await
    }

    async fn load(&self, uri: &str) -> Result<()> {
        let mut monitor = Monitor::connect(&self.jail).await?;
        monitor.execute("migrate-incoming", json!({ "uri": uri })).await?;
        // A load that fails ends the process.
        while monitor.execute("query-status", json!({})).await?["status"] == "inmigrate" {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        Ok(())
    }
}

#[async_trait]
impl Vm for Instance {
    fn handle(&self) -> VmHandle {
        self.process.handle
    }

    async fn pause(&self) -> Result<()> {
        self.execute("stop", json!({})).await
    }

    async fn resume(&self) -> Result<()> {
        self.execute("cont", json!({})).await?;
        // Not before: a loaded VM's drives are inactive until it first runs.
        let new_drives = std::mem::take(&mut *self.new_drives.lock());
        for (name, size) in new_drives {
            self.execute("block_resize", json!({ "node-name": name, "size": size })).await?;
        }
        Ok(())
    }

    async fn save(&self) -> Result<Saved> {
        const SAVE: &str = "xen-save-devices-state";
        let exchange = async {
            let mut monitor = Monitor::connect(&self.jail).await?;
            // QEMU would freeze a running guest itself, but thaw it before its pages had been copied.
            if monitor.execute("query-status", json!({})).await?["running"] != false {
                return Err(Error::Refused { request: SAVE.into(), reason: "the guest is running".into() });
            }
            // Despite its name this needs no Xen. If `live`, it would give up the drives.
            monitor.execute(SAVE, json!({ "filename": STATE, "live": false })).await
        };
        self.process.attend(SAVE, exchange).await?;
        let pages = Pages::PrivateInProcess { pid: self.process.handle.pid, regions: self.regions.clone() };
        // It has a third of a megabyte of zeros, which every start and capture would otherwise pass around.
        Ok(Saved { state: lz4_flex::compress_prepend_size(&self.jail.read_state().await?), pages })
    }

    fn memory_use(&self) -> u64 {
        self.process.memory_use()
    }

    async fn ping(&self) -> Result<()> {
        self.execute("query-status", json!({})).await
    }

    fn kill(&self) {
        self.process.kill();
    }

    async fn wait(&self) -> Exit {
        self.process.wait().await
    }
}
