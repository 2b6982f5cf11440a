//! One run of a VM: its devices, its slot and its process, which come and go together.
//!
//! Nothing here is released by a drop, since VMs outlive the server. Each way to start either returns a
//! whole [`Machine`] or leaves nothing, and [`Machine::stop`] undoes it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_blockd_client::protocol::GIVEN_UP;
use aenv_blockd_client::{Capture, GuestProcess, MachineState, MemoryCapture, MemorySource, Subject};
use aenv_network::{Link, Policy};
use aenv_registry_cache::{Checkpoint, RunConfig, SnapshotId, describe};
use aenv_routing::ids::new_snapshot_id;
use aenv_vmm::{BootSpec, Guest, GuestError, Init, Pages, RestoreSpec, Shape, Slot, Vm};
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio_util::task::AbortOnDropHandle;
use tracing::{Instrument, debug_span};

use super::origin::{Description, Origin};
use super::record::{Placement, Spec};
use super::site::{Site, clear};
use super::watchdog::Watched;
use super::{Allowance, Content, EndReason};
use crate::error::{Error, Result};
use crate::node::{Node, Pass};

/// A boot under emulation, on a busy host.
const BOOT_PATIENCE: Duration = Duration::from_secs(180);
/// For the guest to write out all that it has cached. E2B's clients wait 60 seconds.
const SYNC_PATIENCE: Duration = Duration::from_secs(45);
const THAW_PATIENCE: Duration = Duration::from_secs(10);
/// A snapshot of a guest that takes longer is made without.
const FLUSH_PATIENCE: Duration = Duration::from_secs(30);

/// Whether a VM may be refused for want of memory.
#[derive(Clone, Copy)]
pub enum Entry {
    IfThereIsRoom,
    Always,
}

/// What a capture's record will say besides its layers.
#[derive(Default)]
pub struct Label {
    pub parent: Option<SnapshotId>,
    pub config: RunConfig,
    pub checkpoint: Option<Checkpoint>,
}

pub struct Machine {
    node: Arc<Node>,
    owner: String,
    slot: Slot,
    vm: Arc<dyn Vm>,
    watched: Arc<Watched>,
    watchdog: AbortOnDropHandle<()>,
    /// A blank has none, nor has a VM whose link a new server could not take over.
    link: Option<Link>,
    description: Description,
    /// When it was last asked to freeze.
    frozen_at: Mutex<Instant>,
    /// Goes on telling a guest that was too busy to hear that it has been thawed.
    reminder: Mutex<Option<AbortOnDropHandle<()>>>,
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
            Ok((vm, None, shape))
        };
        let launched = unless_faulted(node, &site.owner, launch).await;
        Self::on_site(node, site, launched).await
    }

    /// Restores a VM, and returns when the guest has its clock, randomness and identity.
    /// If there is a `permission`, the guest runs no instruction until that comes.
    pub async fn restore(
        node: &Arc<Node>,
        origin: &Origin,
        init: &Init,
        egress: &Policy,
        allowance: Allowance,
        entry: Entry,
        permission: Option<oneshot::Receiver<()>>,
    ) -> Result<(Self, Pass)> {
        let _under_way = node.under_way.clone();
        let _turn_and_room = match entry {
            Entry::IfThereIsRoom => (node.starts.acquire().await, node.memory.admit().await?),
            Entry::Always => (node.wakes.acquire().await, node.memory.take()),
        };
        let (pass, allowance) = (node.pass_door().await?, allowance.on(&node.containment));
        let mut site =
            Site::prepare(node, &init.sandbox_id, Some(origin), MemorySource::Snapshot(origin.memory))
                .instrument(debug_span!(target: "stage", "site"))
                .await?;
        let spare_link = site.link.take();
        let launch = async {
            let memory = site.devices.memory.clone().expect("memory was asked for");
            let MachineState { state, description } =
                memory.machine.expect("a snapshot's memory has a state");
            let shape = Description::restorable(node, &description)?.shape;
            let drives = &site.devices.disks;
            let spec = RestoreSpec {
                shape,
                state,
                memory_file: memory.file,
                drives: drives.clone(),
                known_drives: if init.mount_root.is_some() { 0 } else { drives.len() - origin.added.len() },
                limits: allowance.of_vm(),
            };
            let (rate, uplink) = (allowance.network_bytes, node.uplink.clone());
            let link = async {
                match spare_link {
                    Some(link) => link.adapted(egress, rate).await,
                    None => Link::open(site.slot.namespace(), uplink, egress.clone(), rate).await,
                }
            };
            let (vm, link) = tokio::join!(
                node.vmm.restore(&site.slot, spec).instrument(debug_span!(target: "stage", "vmm")),
                link.instrument(debug_span!(target: "stage", "network"))
            );
            let (vm, link) = (vm?, link?);
            if let Some(permission) = permission {
                permission.await.map_err(|_| Error::NotFound { id: init.sandbox_id.clone(), ended: None })?;
            }
            let run = async {
                vm.resume().await?;
                unless_ended(node, &*vm, site.slot.guest().init(init, node.start_limit)).await
            };
            run.instrument(debug_span!(target: "stage", "guest")).await?;
            Ok((vm, Some(link), shape))
        };
        // The limit is on the whole, since the VMM too may be the one that waits for a page.
        let late = |_| Err(GuestError::TimedOut(node.start_limit).into());
        let launch = async { tokio::time::timeout(node.start_limit, launch).await.unwrap_or_else(late) };
        let launched = unless_faulted(node, &site.owner, launch).await;
        Ok((Self::on_site(node, site, launched).await?, pass))
    }

    /// Takes back a VM that an earlier server left, frozen or running.
    pub async fn adopt(node: &Arc<Node>, placement: &Placement, spec: &Spec) -> Result<Self> {
        let slot = match node.slots.adopt(placement.slot).await {
            Ok(slot) => slot,
            Err(error) => {
                clear(node, &placement.owner, None).await;
                return Err(error.into());
            }
        };
        let (owner, description) =
            (placement.owner.clone(), Description { vmm: placement.vmm.clone(), shape: spec.shape });
        // Its last rules stay in force, so this is no reason to end it.
        let rate = spec.terms.allowance.on(&node.containment).network_bytes;
        let link =
            Link::open(slot.namespace(), node.uplink.clone(), spec.terms.network.egress.clone(), rate).await;
        let link =
            link.inspect_err(|error| tracing::error!(owner, error = describe(error), "a guest has no DNS"));
        match node.vmm.adopt(&slot, placement.process).await {
            Ok(vm) => Ok(Self::new(node, owner, slot, vm, link.ok(), description)),
            Err(error) => {
                clear(node, &owner, Some(slot)).await;
                Err(error.into())
            }
        }
    }

    async fn on_site(
        node: &Arc<Node>,
        Site { owner, slot, .. }: Site,
        launched: Result<(Arc<dyn Vm>, Option<Link>, Shape)>,
    ) -> Result<Self> {
        match launched {
            Ok((vm, link, shape)) => Ok(Self::new(
                node,
                owner,
                slot,
                vm,
                link,
                Description { vmm: node.vmm.identity().clone(), shape },
            )),
            Err(error) => {
                clear(node, &owner, Some(slot)).await;
                Err(error)
            }
        }
    }

    fn new(
        node: &Arc<Node>,
        owner: String,
        slot: Slot,
        vm: Arc<dyn Vm>,
        link: Option<Link>,
        description: Description,
    ) -> Self {
        let watched = Watched::new(vm.clone());
        let watchdog =
            AbortOnDropHandle::new(tokio::spawn(watched.clone().watch(node.clone(), owner.clone())));
        let (frozen_at, reminder) = (Instant::now().into(), None.into());
        Self {
            node: node.clone(),
            owner,
            slot,
            vm,
            watched,
            watchdog,
            link,
            description,
            frozen_at,
            reminder,
        }
    }

    pub fn guest(&self) -> Guest {
        self.slot.guest()
    }

    pub async fn enforce(&self, policy: Policy) -> Result<()> {
        let lost = || {
            Error::Invalid("the sandbox's network can be changed again once it has paused and resumed".into())
        };
        Ok(self.link.as_ref().ok_or_else(lost)?.enforce(policy).await?)
    }

    pub fn placement(&self) -> Placement {
        let (owner, vmm) = (self.owner.clone(), self.description.vmm.clone());
        Placement { owner, slot: self.slot.index(), process: self.vm.handle(), vmm }
    }

    pub fn watched(&self) -> Arc<Watched> {
        self.watched.clone()
    }

    pub fn description(&self) -> serde_json::Value {
        serde_json::to_value(&self.description).expect("it is plain data")
    }

    /// Has the running guest write out what it has cached. Returns whether it says that it did.
    pub async fn flush(&self) -> Result<bool> {
        let guest = self.guest();
        let flush = unless_ended(&self.node, &*self.vm, guest.sync_disk(FLUSH_PATIENCE));
        match unless_faulted(&self.node, &self.owner, flush).await {
            Err(Error::Guest(error)) => {
                tracing::warn!(owner = self.owner, %error, "the guest has not written out its disks");
                Ok(false)
            }
            outcome => outcome.map(|()| true),
        }
    }

    /// Stops the guest, ready for a capture of this content. Call [`Self::thaw`] after an error too.
    pub async fn freeze(&self, content: Content) -> Result<()> {
        self.reminder.lock().take();
        let freeze = async {
            if content == Content::DiskOnly {
                let synced =
                    unless_ended(&self.node, &*self.vm, self.guest().freeze_disk(SYNC_PATIENCE)).await;
                synced.map_err(|error| {
                    if let Error::Guest(cause) = error { Error::Unresponsive(cause) } else { error }
                })?;
            }
            *self.frozen_at.lock() = Instant::now();
            Ok(self.vm.pause().instrument(debug_span!(target: "stage", "freeze")).await?)
        };
        unless_faulted(&self.node, &self.owner, freeze).await
    }

    /// Captures a guest that was frozen for this content. It stays frozen. The result must be released.
    pub async fn capture(&self, content: Content, label: Label) -> Result<SnapshotId> {
        let (id, Label { parent, config, checkpoint }) = (new_snapshot_id(self.node.deeds.node()), label);
        let capture = async {
            let (owner, is_clean) = (self.owner.clone(), content == Content::DiskOnly);
            let memory = if is_clean { None } else { Some(self.save_memory().await?) };
            Ok(self
                .node
                .blockd
                .capture(Capture { owner, id, parent, config, memory, is_clean, checkpoint })
                .instrument(debug_span!(target: "stage", "capture"))
                .await?)
        };
        unless_faulted(&self.node, &self.owner, capture).await?;
        crate::metrics::time_capture(self.frozen_at.lock().elapsed());
        let frozen_ms = self.frozen_at.lock().elapsed().as_micros() as f64 / 1000.0;
        tracing::info!(owner = self.owner, snapshot = %id, frozen_ms, "captured");
        Ok(id)
    }

    async fn save_memory(&self) -> Result<MemoryCapture> {
        let saved = self.vm.save().instrument(debug_span!(target: "stage", "state")).await?;
        Ok(MemoryCapture {
            machine: MachineState { state: saved.state, description: self.description() },
            from_process: match saved.pages {
                Pages::PrivateInProcess { pid, regions } => {
                    Some(GuestProcess { pid, regions, layout: self.guest().layout() })
                }
                Pages::WrittenToSink => None,
            },
        })
    }

    /// Lets a guest that may be frozen run again.
    pub async fn thaw(&self) -> Result<()> {
        unless_faulted(&self.node, &self.owner, async { Ok(self.vm.resume().await?) }).await?;
        // Its clock stood still meanwhile, and its disk may be frozen. Being too busy to be told does not end it.
        if let Err(error) = unless_ended(&self.node, &*self.vm, self.guest().set_clock(THAW_PATIENCE)).await {
            tracing::warn!(owner = self.owner, %error, "the guest has not heard yet that it was thawed");
            let guest = self.guest();
            let remind = async move {
                while guest.set_clock(THAW_PATIENCE).await.is_err() {
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
            };
            *self.reminder.lock() = Some(AbortOnDropHandle::new(tokio::spawn(remind)));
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

    /// Why a VM has ended that could not go on for this.
    pub async fn reason_for(&self, failure: Error) -> EndReason {
        if let Some(verdict) = self.watched.verdict() {
            return verdict;
        }
        // The fault may be heard before the news that the node was given up.
        let of_fault =
            |cause| if cause == GIVEN_UP { EndReason::Lost } else { EndReason::StorageFault(cause) };
        if let Error::StorageFault(cause) = failure {
            return of_fault(cause);
        }
        // A VMM can fall over a file that is gone, and even end with success, before the fault is reported.
        match (self.node.fault_now(&self.placement()).await, &failure) {
            (Some(cause), _) => of_fault(cause),
            (None, Error::Vmm(aenv_vmm::Error::Exited(exit))) => exit.into(),
            (None, _) => EndReason::VmmCrash(describe(&failure)),
        }
    }

    /// Ends the process, and gives back the slot and the devices.
    pub async fn stop(self) {
        self.reminder.lock().take();
        self.watchdog.abort();
        self.vm.kill();
        clear(&self.node, &self.owner, Some(self.slot)).await;
    }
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
