//! Stock Firecracker, in its jailer.
//!
//! A restore opens each drive at the path that it had when it was saved, so every file has a fixed name in the
//! jail.
//!
//! Firecracker's diff snapshots hold every page that was written, even those since given to the balloon: a guest
//! that had used 500 MB for a moment would stay frozen while 500 MB of zeros were saved. So only a VM that was
//! booted is saved that way. Of a restored one, Firecracker saves the state, and the pages are taken from its
//! process, as with QEMU. That also spares KVM the logging of writes.

mod api;
mod furnish;
mod jailer;

use std::num::NonZeroU64;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use firecracker_rs_sdk::models::{
    ActionType, BackendType, BootSource, Drive, InstanceActionInfo, MachineConfiguration, MemoryBackend,
    NetworkInterface, SnapshotCreateParams, SnapshotType, VM_STATE_PAUSED, VM_STATE_RESUMED,
};
use http::Method;
use serde::Serialize;
use serde_json::json;
use tracing::{Instrument, debug_span};

use self::furnish::Contents;
use self::jailer::Jailer;
use crate::error::blocking;
use crate::jail::{Jail, STATE};
use crate::machine::{self, DRIVES};
use crate::process::Process;
use crate::regions::{self, Regions};
use crate::slot::TAP;
use crate::{Accelerator, BootSpec, Exit, Identity, Kind, Pages, RestoreSpec, Result, Saved, Shape, Slot};
use crate::{Error, Limits, Vm, VmHandle, Vmm};

const KERNEL: &str = "kernel";
const INITRAMFS: &str = "initramfs";
const MEMORY: &str = "memory";
const SINK: &str = "sink";

/// There is no request for the state alone. But it is written first, so a request that then cannot open its
/// memory file, which is a folder, leaves a whole state and this complaint.
const NO_MEMORY_FILE: &str = "/";
const NO_MEMORY_COMPLAINT: &str = "Cannot perform open on the memory backing file";

pub struct Firecracker {
    jailer: Jailer,
    identity: Identity,
}

impl Firecracker {
    /// `firecracker` must be a static program, since the jail holds no libraries. Blocks.
    pub fn new(firecracker: PathBuf, jailer: PathBuf) -> Result<Self> {
        let identity = machine::identify(Kind::Firecracker, &firecracker, Accelerator::Kvm)?;
        Ok(Self { jailer: Jailer::new(jailer, &firecracker)?, identity })
    }

    /// Returns once it takes requests, by when it is in its jail.
    async fn spawn(&self, slot: &Slot) -> Result<Process> {
        let (jailer, jail, base) = (self.jailer.clone(), self.jailer.jail(slot), slot.dir.clone());
        let process = Process::spawn(slot, blocking(move || jailer.prepare(&base, &jail)).await?).await?;
        process.set_up(process.attend("the start", self.jailer.jail(slot).connect())).await?;
        Ok(process)
    }

    async fn furnish(
        &self,
        slot: &Slot,
        contents: Contents,
        shape: Shape,
        limits: Limits,
    ) -> Result<Instance> {
        let waiting = slot.waiting.lock().take();
        let process = match waiting {
            Some(process) => process,
            None => self.spawn(slot).await?,
        };
        let (jail, pidfd, limit) = (self.jailer.jail(slot), process.pidfd(), slot.limiter(shape, limits));
        let furnish = blocking(move || limit().and_then(|()| contents.put_in(&jail, pidfd.as_fd())));
        process.set_up(furnish).instrument(debug_span!(target: "stage", "furnish")).await?;
        Ok(Instance { process, jail: self.jailer.jail(slot), regions: None })
    }
}

#[async_trait]
impl Vmm for Firecracker {
    fn identity(&self) -> &Identity {
        &self.identity
    }

    async fn prepare(&self, slot: &Slot) -> Result<()> {
        let process = self.spawn(slot).await?;
        *slot.waiting.lock() = Some(process);
        Ok(())
    }

    /// A booted guest's memory is anonymous, and so as zero as the memory file, which is not needed.
    async fn boot(&self, slot: &Slot, spec: BootSpec) -> Result<Arc<dyn Vm>> {
        let contents = Contents {
            placeholders: &DRIVES,
            state: None,
            copied: vec![(KERNEL, spec.kernel), (INITRAMFS, spec.initramfs)],
            shared: vec![(SINK, spec.memory_sink)],
        };
        let vm = self.furnish(slot, contents, spec.shape, Limits::default()).await?;
        vm.process.set_up(vm.boot(spec.shape)).await?;
        Ok(Arc::new(vm))
    }

    async fn restore(&self, slot: &Slot, spec: RestoreSpec) -> Result<Arc<dyn Vm>> {
        let (real, placeholders) = DRIVES.split_at(spec.drives.len());
        let drives = real.iter().copied().zip(spec.drives);
        let contents = Contents {
            placeholders,
            state: Some(spec.state),
            copied: Vec::new(),
            shared: [(MEMORY, spec.memory_file.clone())].into_iter().chain(drives).collect(),
        };
        let mut vm = self.furnish(slot, contents, spec.shape, spec.limits).await?;
        vm.process
            .set_up(vm.load(real, spec.known_drives, spec.limits))
            .instrument(debug_span!(target: "stage", "load"))
            .await?;
        vm.regions =
            Some(vm.process.set_up(regions::record(slot, vm.process.handle.pid, spec.memory_file)).await?);
        Ok(Arc::new(vm))
    }

    async fn adopt(&self, slot: &Slot, handle: VmHandle) -> Result<Arc<dyn Vm>> {
        let (process, jail) = (Process::adopt(slot, handle)?, self.jailer.jail(slot));
        Ok(Arc::new(Instance { process, jail, regions: regions::recall(slot)? }))
    }
}

struct Instance {
    process: Process,
    jail: Jail,
    /// `None` if it was booted.
    regions: Option<Regions>,
}

impl Instance {
    async fn send(&self, method: Method, path: &str, body: impl Serialize) -> Result<()> {
        let request = format!("{method} {path}");
        self.process.attend(&request, api::send(&self.jail, method, path, body)).await
    }

    async fn boot(&self, shape: Shape) -> Result<()> {
        let machine = MachineConfiguration {
            vcpu_count: shape.cpus as isize,
            mem_size_mib: shape.memory_mib as isize,
            track_dirty_pages: Some(true),
            cpu_template: None,
            smt: None,
            huge_pages: None,
        };
        self.send(Method::PUT, "/machine-config", machine).await?;
        let source = BootSource {
            kernel_image_path: KERNEL.into(),
            initrd_path: Some(INITRAMFS.into()),
            boot_args: Some(format!("{} reboot=k", machine::kernel_arguments(shape))),
        };
        self.send(Method::PUT, "/boot-source", source).await?;
        for name in DRIVES {
            let drive = Drive {
                drive_id: name.into(),
                path_on_host: name.into(),
                // It is envd that mounts the root, not the kernel.
                is_root_device: false,
                is_read_only: false,
                partuuid: None,
                cache_type: None,
                rate_limiter: None,
                io_engine: None,
                socket: None,
            };
            self.send(Method::PUT, &format!("/drives/{name}"), drive).await?;
        }
        let interface = NetworkInterface {
            iface_id: "eth0".into(),
            host_dev_name: TAP.into(),
            guest_mac: Some(machine::guest_mac()),
            rx_rate_limiter: None,
            tx_rate_limiter: None,
        };
        self.send(Method::PUT, "/network-interfaces/eth0", interface).await?;
        // The SDK's model lacks free page reporting, which is all that the balloon is for.
        let balloon = json!({ "amount_mib": 0, "deflate_on_oom": false, "free_page_reporting": true });
        self.send(Method::PUT, "/balloon", balloon).await?;
        self.send(Method::PUT, "/actions", InstanceActionInfo { action_type: ActionType::InstanceStart })
            .await
    }

    async fn snapshot(&self, kind: SnapshotType, memory_file: &str) -> Result<()> {
        let snapshot = SnapshotCreateParams {
            snapshot_type: Some(kind),
            snapshot_path: STATE.into(),
            mem_file_path: memory_file.into(),
            version: None,
        };
        self.send(Method::PUT, "/snapshot/create", snapshot).await
    }

    async fn load(&self, drives: &[&str], known_drives: usize, limits: Limits) -> Result<()> {
        // The SDK's model of this request has deprecated fields.
        let load = json!({
            "snapshot_path": STATE,
            "mem_backend": MemoryBackend { backend_type: BackendType::File, backend_path: MEMORY.into() },
            "resume_vm": false,
        });
        self.send(Method::PUT, "/snapshot/load", load).await?;
        // A bucket of size 0 is none.
        let bucket =
            |rate: Option<NonZeroU64>| json!({ "size": rate.map_or(0, u64::from), "refill_time": 1000 });
        let rate_limiter =
            json!({ "bandwidth": bucket(limits.disk_bytes), "ops": bucket(limits.disk_operations) });
        for (position, &name) in drives.iter().enumerate() {
            // The load has already opened the real drive. Naming it again makes the guest look at its size.
            let path = (position >= known_drives).then_some(name);
            let drive = json!({ "drive_id": name, "path_on_host": path, "rate_limiter": rate_limiter });
            self.send(Method::PATCH, &format!("/drives/{name}"), drive).await?;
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
        self.send(Method::PATCH, "/vm", VM_STATE_PAUSED).await
    }

    async fn resume(&self) -> Result<()> {
        self.send(Method::PATCH, "/vm", VM_STATE_RESUMED).await
    }

    async fn save(&self) -> Result<Saved> {
        // So that an earlier state can never pass for this one.
        self.jail.remove_state()?;
        let pages = match self.regions.clone() {
            None => self.snapshot(SnapshotType::Diff, SINK).await.map(|()| Pages::WrittenToSink)?,
            Some(regions) => {
                match self.snapshot(SnapshotType::Full, NO_MEMORY_FILE).await {
                    Err(Error::Refused { reason, .. }) if reason.contains(NO_MEMORY_COMPLAINT) => {}
                    outcome => outcome?,
                }
                Pages::PrivateInProcess { pid: self.process.handle.pid, regions }
            }
        };
        Ok(Saved { state: self.jail.read_state().await?, pages })
    }

    fn memory_use(&self) -> u64 {
        self.process.memory_use()
    }

    async fn ping(&self) -> Result<()> {
        // It is answered by the thread that runs the devices.
        self.send(Method::GET, "/", ()).await
    }

    fn kill(&self) {
        self.process.kill();
    }

    async fn wait(&self) -> Exit {
        self.process.wait().await
    }
}
