//! Stock Firecracker, in its jailer.
//!
//! A restore opens each drive at the path that it had when it was saved, so every file has a fixed name in the
//! jail. Memory is saved as a diff, which Firecracker writes straight into the sink.

mod api;
mod jailer;

use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use firecracker_rs_sdk::models::{
    ActionType, BackendType, BootSource, Drive, InstanceActionInfo, MachineConfiguration, MemoryBackend,
    NetworkInterface, PartialDrive, SnapshotCreateParams, SnapshotType, VM_STATE_PAUSED, VM_STATE_RESUMED,
};
use http::Method;
use serde::Serialize;
use serde_json::json;

use self::jailer::{Contents, Jailer};
use crate::error::blocking;
use crate::jail::{Jail, STATE};
use crate::machine::{self, DRIVES, KERNEL_ARGUMENTS};
use crate::process::Process;
use crate::slot::TAP;
use crate::{Accelerator, BootSpec, Exit, Identity, Kind, Pages, RestoreSpec, Result, Saved, Shape, Slot};
use crate::{Vm, VmHandle, Vmm};

const KERNEL: &str = "kernel";
const INITRAMFS: &str = "initramfs";
const MEMORY: &str = "memory";
const SINK: &str = "sink";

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

    async fn spawn(&self, slot: &Slot, contents: Contents) -> Result<Instance> {
        let (jailer, jail, base) = (self.jailer.clone(), self.jailer.jail(slot), slot.dir.clone());
        let command = blocking(move || jailer.prepare(&base, &jail, contents)).await?;
        Ok(Instance { process: Process::spawn(slot, command).await?, jail: self.jailer.jail(slot) })
    }
}

#[async_trait]
impl Vmm for Firecracker {
    fn identity(&self) -> &Identity {
        &self.identity
    }

    /// A booted guest's memory is anonymous, and so as zero as the memory file, which is not needed.
    async fn boot(&self, slot: &Slot, spec: BootSpec) -> Result<Arc<dyn Vm>> {
        let contents = Contents {
            placeholders: &DRIVES,
            state: None,
            copied: vec![(KERNEL, spec.kernel), (INITRAMFS, spec.initramfs)],
            shared: vec![(SINK, spec.memory_sink)],
        };
        let vm = self.spawn(slot, contents).await?;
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
            shared: [(MEMORY, spec.memory_file), (SINK, spec.memory_sink)]
                .into_iter()
                .chain(drives)
                .collect(),
        };
        let vm = self.spawn(slot, contents).await?;
        vm.process.set_up(vm.load(&real[spec.known_drives..])).await?;
        Ok(Arc::new(vm))
    }

    async fn adopt(&self, slot: &Slot, handle: VmHandle) -> Result<Arc<dyn Vm>> {
        Ok(Arc::new(Instance { process: Process::adopt(slot, handle)?, jail: self.jailer.jail(slot) }))
    }
}

struct Instance {
    process: Process,
    jail: Jail,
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
            boot_args: Some(format!("{KERNEL_ARGUMENTS} reboot=k")),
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
        self.send(Method::PUT, "/actions", InstanceActionInfo { action_type: ActionType::InstanceStart })
            .await
    }

    async fn load(&self, new_drives: &[&str]) -> Result<()> {
        // The SDK's model of this request has only the deprecated name of `track_dirty_pages`.
        let load = json!({
            "snapshot_path": STATE,
            "mem_backend": MemoryBackend { backend_type: BackendType::File, backend_path: MEMORY.into() },
            "track_dirty_pages": true,
            "resume_vm": false,
        });
        self.send(Method::PUT, "/snapshot/load", load).await?;
        for &name in new_drives {
            // The load has already opened the real drive. This makes the guest look at its size.
            let drive =
                PartialDrive { drive_id: name.into(), path_on_host: Some(name.into()), rate_limiter: None };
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
        let snapshot = SnapshotCreateParams {
            snapshot_type: Some(SnapshotType::Diff),
            snapshot_path: STATE.into(),
            mem_file_path: SINK.into(),
            version: None,
        };
        self.send(Method::PUT, "/snapshot/create", snapshot).await?;
        Ok(Saved { state: self.jail.read_state().await?, pages: Pages::WrittenToSink })
    }

    fn memory_use(&self) -> u64 {
        self.process.memory_use()
    }

    fn kill(&self) {
        self.process.kill();
    }

    async fn wait(&self) -> Exit {
        self.process.wait().await
    }
}
