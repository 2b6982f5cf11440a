//! One run of a VM: its devices, its slot and its process, which come and go together.
//!
//! Nothing here is released by a drop, since VMs outlive the server. Each way to start either returns a
//! whole [`Machine`] or leaves nothing, and [`Machine::stop`] undoes it.

use std::sync::Arc;
use std::time::Duration;

use aenv_blockd_client::{
    Attach, Attached, Capture, MachineState, MemoryCapture, MemorySource, OnFault, Subject,
};
use aenv_registry_cache::{RunConfig, SnapshotId, describe};
use aenv_vmm::{BootSpec, Guest, GuestError, Identity, Init, Pages, RestoreSpec, Shape, Slot, Vm};
use serde::{Deserialize, Serialize};

use super::record::{Placement, new_id};
use crate::error::{Error, Result};
use crate::node::Node;

/// A boot under emulation, on a busy host.
const BOOT_PATIENCE: Duration = Duration::from_secs(180);
const THAW_PATIENCE: Duration = Duration::from_secs(10);
/// A killed VMM that takes longer than this to end is waiting for storage.
const EXIT_PATIENCE: Duration = Duration::from_secs(1);

/// Kept with each memory snapshot: what it takes to restore it.
#[derive(Serialize, Deserialize)]
pub struct Description {
    pub vmm: Identity,
    pub shape: Shape,
}

impl Description {
    /// Reads a snapshot's description, and checks that this node's VMM can restore it.
    pub fn restorable(node: &Node, description: &serde_json::Value) -> Result<Self> {
        let here = node.vmm.identity();
        let incompatible = |made_by| Error::Incompatible { made_by, here: here.to_string() };
        match Self::deserialize(description) {
            Ok(description) if description.vmm == *here => Ok(description),
            Ok(description) => Err(incompatible(description.vmm.to_string())),
            Err(_) => Err(incompatible("a VMM that this aenv does not know".into())),
        }
    }
}

/// The snapshots that a VM starts from. They differ only for an image, which borrows a blank's memory.
#[derive(Clone, Copy)]
pub struct Origin {
    pub disks: SnapshotId,
    pub memory: SnapshotId,
}

pub struct Machine {
    node: Arc<Node>,
    owner: String,
    slot: Slot,
    vm: Arc<dyn Vm>,
    description: Description,
}

impl Machine {
    /// Boots the kernel with no disk, and returns when envd answers.
    pub async fn boot(node: &Arc<Node>, shape: Shape) -> Result<Self> {
        let memory = MemorySource::Zeros { size: shape.memory_bytes() };
        let site = Site::prepare(node, "blank", None, memory).await?;
        let launch = async {
            let memory = site.devices.memory.clone().expect("memory was asked for");
            let spec = BootSpec {
                kernel: node.guest_image.kernel.vmlinux.clone(),
                initramfs: node.guest_image.initramfs.path.clone(),
                shape,
                memory_file: memory.file,
                memory_sink: memory.sink,
            };
            let vm = node.vmm.boot(&site.slot, spec).await?;
            unless_ended(node, &*vm, site.slot.guest().wait_ready(BOOT_PATIENCE)).await?;
            Ok((vm, shape))
        };
        let launched = unless_faulted(node, &site.owner, launch).await;
        site.into_machine(node, launched).await
    }

    /// Restores a VM, and returns when the guest has its clock, randomness and identity.
    pub async fn restore(node: &Arc<Node>, origin: Origin, init: &Init) -> Result<Self> {
        let _turn = node.starts.acquire().await;
        let site =
            Site::prepare(node, &init.sandbox_id, Some(origin.disks), MemorySource::Snapshot(origin.memory))
                .await?;
        let launch = async {
            let memory = site.devices.memory.clone().expect("memory was asked for");
            let MachineState { state, description } =
                memory.machine.expect("a snapshot's memory has a state");
            let shape = Description::restorable(node, &description)?.shape;
            let spec = RestoreSpec {
                shape,
                state,
                memory_file: memory.file,
                memory_sink: memory.sink,
                root_drive: site.devices.disks[0].clone(),
                from_blank: init.mount_root.is_some(),
            };
            let vm = node.vmm.restore(&site.slot, spec).await?;
            vm.resume().await?;
            unless_ended(node, &*vm, site.slot.guest().init(init, node.start_limit)).await?;
            Ok((vm, shape))
        };
        // The limit is on the whole, since the VMM too may be the one that waits for a page.
        let late = |_| Err(GuestError::TimedOut(node.start_limit).into());
        let launch = async { tokio::time::timeout(node.start_limit, launch).await.unwrap_or_else(late) };
        let launched = unless_faulted(node, &site.owner, launch).await;
        site.into_machine(node, launched).await
    }

    /// Takes back a VM that an earlier server left, frozen or running.
    pub async fn adopt(node: &Arc<Node>, placement: &Placement, shape: Shape) -> Result<Self> {
        let slot = node.slots.adopt(placement.slot).await?;
        let (owner, description) =
            (placement.owner.clone(), Description { vmm: placement.vmm.clone(), shape });
        match node.vmm.adopt(&slot, placement.process).await {
            Ok(vm) => Ok(Self { node: node.clone(), owner, slot, vm, description }),
            Err(error) => {
                clear(node, &owner, Some(slot)).await;
                Err(error.into())
            }
        }
    }

    pub fn guest(&self) -> Guest {
        self.slot.guest()
    }

    pub fn placement(&self) -> Placement {
        let (owner, vmm) = (self.owner.clone(), self.description.vmm.clone());
        Placement { owner, slot: self.slot.index(), process: self.vm.handle(), vmm }
    }

    /// Freezes the guest and captures its disks and memory. It stays frozen, also after an error.
    pub async fn capture(&self, parent: Option<SnapshotId>, config: RunConfig) -> Result<SnapshotId> {
        let id = SnapshotId::random();
        let capture = async {
            self.vm.pause().await?;
            let saved = self.vm.save().await?;
            let description = serde_json::to_value(&self.description).expect("it is plain data");
            let memory = MemoryCapture {
                machine: MachineState { state: saved.state, description },
                from_process: if let Pages::PrivateInProcess { pid } = saved.pages {
                    Some(pid)
                } else {
                    None
                },
            };
            let capture = Capture { owner: self.owner.clone(), id, parent, config, memory: Some(memory) };
            Ok(self.node.blockd.capture(capture).await?)
        };
        unless_faulted(&self.node, &self.owner, capture).await.map(|()| id)
    }

    /// Lets a guest that may be frozen run again.
    pub async fn thaw(&self) -> Result<()> {
        unless_faulted(&self.node, &self.owner, async { Ok(self.vm.resume().await?) }).await?;
        // Its clock stood still meanwhile. A guest that is too busy to be told is no reason to end it.
        if let Err(error) = unless_ended(&self.node, &*self.vm, self.guest().set_clock(THAW_PATIENCE)).await {
            tracing::warn!(owner = self.owner, %error, "the guest's clock is behind by the time that it was frozen");
        }
        Ok(())
    }

    /// Waits until the VM cannot go on: its process has ended, or its storage has failed.
    pub async fn failure(&self) -> Error {
        tokio::select! {
            biased;
            cause = self.node.fault_of(Subject::Owner(self.owner.clone())) => Error::StorageFault(cause),
            failure = process_failure(&self.node, &*self.vm) => failure,
        }
    }

    /// Ends the process, and gives back the slot and the devices.
    pub async fn stop(self) {
        self.vm.kill();
        clear(&self.node, &self.owner, Some(self.slot)).await;
    }
}

/// A slot and devices, with no VM yet.
struct Site {
    owner: String,
    slot: Slot,
    devices: Attached,
}

impl Site {
    async fn prepare(
        node: &Node,
        name: &str,
        disks: Option<SnapshotId>,
        memory: MemorySource,
    ) -> Result<Self> {
        let owner = format!("{name}-{}", &new_id()[..8]);
        let attach = Attach {
            owner: owner.clone(),
            disks,
            writable: true,
            memory: Some(memory),
            on_fault: OnFault::Hold,
        };
        let (error, slot) = match tokio::join!(node.blockd.attach(attach), node.slots.take()) {
            (Ok(devices), Ok(slot)) => return Ok(Self { owner, slot, devices }),
            (Err(error), slot) => (error.into(), slot.ok()),
            (Ok(_), Err(error)) => (error.into(), None),
        };
        clear(node, &owner, slot).await;
        Err(error)
    }

    async fn into_machine(self, node: &Arc<Node>, launched: Result<(Arc<dyn Vm>, Shape)>) -> Result<Machine> {
        let Self { owner, slot, .. } = self;
        match launched {
            Ok((vm, shape)) => {
                let description = Description { vmm: node.vmm.identity().clone(), shape };
                Ok(Machine { node: node.clone(), owner, slot, vm, description })
            }
            Err(error) => {
                clear(node, &owner, Some(slot)).await;
                Err(error)
            }
        }
    }
}

/// Releases a slot, which kills what runs in it, and an owner's devices.
///
/// The devices should go last, but a VMM that is waiting on one cannot end until it has gone.
async fn clear(node: &Node, owner: &str, slot: Option<Slot>) {
    let (released, wait_for_release) = tokio::sync::oneshot::channel::<()>();
    let release = async {
        if let Some(slot) = slot
            && let Err(error) = node.slots.release(slot).await
        {
            tracing::error!(owner, %error, "a slot could not be emptied");
        }
        drop(released);
    };
    let detach = async {
        let _ = tokio::time::timeout(EXIT_PATIENCE, wait_for_release).await;
        if let Err(error) = node.blockd.detach(owner).await {
            tracing::error!(owner, error = describe(&error), "devices stay until the server next starts");
        }
    };
    tokio::join!(release, detach);
}

async fn unless_faulted<T>(node: &Node, owner: &str, work: impl Future<Output = Result<T>>) -> Result<T> {
    let outcome = tokio::select! {
        biased;
        cause = node.fault_of(Subject::Owner(owner.into())) => Err(Error::StorageFault(cause)),
        outcome = work => outcome,
    };
    match outcome {
        // Our patience may run out before blockd's, and then the guest or the VMM is not to blame.
        Err(
            late @ (Error::Guest(GuestError::TimedOut(_)) | Error::Vmm(aenv_vmm::Error::TimedOut { .. })),
        ) => Err(node.stall_of(owner).await.map_or(late, Error::StorageFault)),
        outcome => outcome,
    }
}

async fn unless_ended(
    node: &Node,
    vm: &dyn Vm,
    call: impl Future<Output = Result<(), GuestError>>,
) -> Result<()> {
    tokio::select! {
        outcome = call => Ok(outcome?),
        failure = process_failure(node, vm) => Err(failure),
    }
}

async fn process_failure(node: &Node, vm: &dyn Vm) -> Error {
    tokio::select! {
        cause = node.fault_of(Subject::Process(vm.handle().pid)) => Error::StorageFault(cause),
        exit = vm.wait() => aenv_vmm::Error::Exited(exit).into(),
    }
}
