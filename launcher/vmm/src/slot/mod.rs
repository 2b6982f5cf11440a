//! The places that VMs run in.
//!
//! A slot is a number, and four things that follow from it: a folder, a cgroup, a user ID and a network
//! namespace with a TAP device. The cgroup is the record of what runs there. The namespace has no name and no
//! mount: it lasts while the server or the VMM holds it, and a new server finds it through the VMM. So aenv
//! adds nothing to the host's mount table, which the jailer copies at every start.
//!
//! A namespace is never used twice, so no packet or socket of one guest can meet the next.

pub mod cgroup;
mod network;
mod registry;

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

pub(crate) use aenv_network::{Namespace, TAP};
use parking_lot::Mutex;

use self::cgroup::Cgroup;
use crate::error::{Step, blocking, or_absent};
use crate::process::Process;
use crate::{Error, Guest, Limits, Result, Shape};

const SLOTS_PER_POOL: u32 = 1 << 16;

/// Above the IDs that accounts, subordinate ranges and systemd's containers are given.
const FIRST_UID: u32 = 0x7000_0000;

/// The slots of one node. Cheap to clone. Only one server at a time may use a folder.
#[derive(Clone)]
pub struct SlotPool(Arc<Pool>);

struct Pool {
    dir: PathBuf,
    /// Tells this pool's users and cgroups from those of others on the machine.
    number: u32,
    _in_use: fs::File,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Every slot that exists: taken or inherited.
    existing: BTreeSet<u32>,
    /// Left by an earlier server, and not yet adopted.
    inherited: BTreeSet<u32>,
}

/// Room for one VM. Give it back with [`SlotPool::release`]; dropping it leaves its VM running.
pub struct Slot {
    index: u32,
    pub(crate) dir: PathBuf,
    /// Also its group.
    pub(crate) uid: u32,
    cgroup: Cgroup,
    namespace: Arc<Namespace>,
    guest: Guest,
    /// A VMM that was started ahead of its VM.
    pub(crate) waiting: Mutex<Option<Process>>,
}

impl Slot {
    /// What [`SlotPool::adopt`] takes.
    pub fn index(&self) -> u32 {
        self.index
    }

    pub fn guest(&self) -> Guest {
        self.guest.clone()
    }

    pub fn namespace(&self) -> Arc<Namespace> {
        self.namespace.clone()
    }

    /// False if a VMM that was started ahead in it has died. A jail cannot be used twice.
    pub fn is_usable(&self) -> bool {
        self.waiting.lock().as_ref().is_none_or(|process| !process.has_ended())
    }

    /// What it returns blocks.
    pub(crate) fn limiter(&self, shape: Shape, limits: Limits) -> impl FnOnce() -> Result<()> + use<> {
        let cgroup = self.cgroup.clone();
        move || {
            cgroup.limit(limits.millicpus(shape), Limits::memory_bytes(shape)).step("limit the slot's cgroup")
        }
    }

    /// Makes `command` start in this slot's namespace and cgroup, and in a session of its own.
    pub(crate) fn confine(&self, command: &mut Command) -> Result<()> {
        let (namespace, door) = (self.namespace.clone(), self.cgroup.door().step("open the slot's cgroup")?);
        let enter = move || {
            nix::unistd::setsid()?;
            // Or a guest that touched one page of what it had given back would hold 512.
            nix::sys::prctl::set_thp_disable(true)?;
            // In this order, so that whatever is in the cgroup leads to the namespace.
            namespace.enter()?;
            door.enter()
        };
        // SAFETY: the closure makes only system calls: it neither allocates nor takes a lock.
        unsafe { command.pre_exec(enter) };
        Ok(())
    }
}

impl SlotPool {
    /// Opens the pool in `dir`, which it makes. VMs that an earlier server left there keep running.
    pub async fn open(dir: impl AsRef<Path>) -> Result<Self> {
        let dir = dir.as_ref().to_owned();
        blocking(move || Pool::open(&dir).map(|pool| Self(pool.into()))).await
    }

    /// Ends every VM of the pool in `dir`, and removes the pool. No server may be using it.
    ///
    /// In between, `retire` gets the pool's number, which no other pool can have yet.
    pub async fn reset(dir: impl AsRef<Path>, retire: impl FnOnce(u32) + Send + 'static) -> Result<()> {
        let dir = dir.as_ref().to_owned();
        blocking(move || {
            if !dir.exists() {
                return Ok(());
            }
            let pool = Pool::open(&dir)?;
            Cgroup::of_pool(pool.number).destroy().step("end the pool's VMs")?;
            retire(pool.number);
            registry::give_up(pool.number).step("give up the pool's number")?;
            fs::remove_dir_all(&pool.dir).step(format_args!("remove {}", pool.dir.display()))
        })
        .await
    }

    /// No other pool on this machine has it.
    pub fn number(&self) -> u32 {
        self.0.number
    }

    pub async fn take(&self) -> Result<Slot> {
        let index = {
            let mut state = self.0.state.lock();
            let free = (0..SLOTS_PER_POOL).find(|index| !state.existing.contains(index));
            let index = free.ok_or(Error::NoFreeSlot(SLOTS_PER_POOL))?;
            state.existing.insert(index);
            index
        };
        let pool = self.0.clone();
        blocking(move || pool.make(index).inspect_err(|_| _ = pool.destroy(index))).await
    }

    /// Resets every connection to the guest, kills the VM if there is one, waits until it has closed its files
    /// and removes its jail. A slot that cannot be emptied is never used again.
    pub async fn release(&self, slot: Slot) -> Result<()> {
        slot.guest.close();
        let pool = self.0.clone();
        blocking(move || pool.destroy(slot.index)).await
    }

    /// Takes back a slot that an earlier server left. Fails with [`Error::Gone`] if nothing runs in it.
    pub async fn adopt(&self, index: u32) -> Result<Slot> {
        if !self.0.state.lock().inherited.remove(&index) {
            return Err(Error::Gone);
        }
        let pool = self.0.clone();
        blocking(move || {
            let members = pool.cgroup(index).members().step("read the slot's cgroup")?;
            match members.first().map(|&pid| Namespace::of_process(pid)) {
                Some(Ok(namespace)) => Ok(pool.slot(index, namespace)),
                Some(Err(error)) if error.kind() != io::ErrorKind::NotFound => {
                    pool.state.lock().inherited.insert(index);
                    Err(error).step("open the VM's network namespace")
                }
                _ => pool.destroy(index).and(Err(Error::Gone)),
            }
        })
        .await
    }

    /// Ends whatever an earlier server left that has not been adopted. Call it once adoption is over.
    pub async fn release_unadopted(&self) -> Result<()> {
        let inherited = std::mem::take(&mut self.0.state.lock().inherited);
        let pool = self.0.clone();
        blocking(move || inherited.into_iter().map(|index| pool.destroy(index)).fold(Ok(()), Result::and))
            .await
    }
}

impl Pool {
    fn open(dir: &Path) -> Result<Self> {
        let made = DirBuilder::new().recursive(true).mode(0o700).create(dir);
        let dir = made.and_then(|()| dir.canonicalize()).step(format_args!("make {}", dir.display()))?;
        let (number, _in_use) =
            registry::number_of(&dir).step("register the pool of slots, which needs root")?;
        let cgroup = Cgroup::of_pool(number);
        cgroup.create_for_children().step("make the pool's cgroup")?;
        let mut inherited = BTreeSet::new();
        for folder in [&dir, cgroup.path()] {
            let entries = fs::read_dir(folder).step(format_args!("list {}", folder.display()))?.flatten();
            inherited.extend(entries.filter_map(|entry| entry.file_name().to_str()?.parse::<u32>().ok()));
        }
        let state = State { existing: inherited.clone(), inherited };
        Ok(Self { dir, number, _in_use, state: state.into() })
    }

    fn cgroup(&self, index: u32) -> Cgroup {
        Cgroup::of_pool(self.number).child(index)
    }

    fn slot_dir(&self, index: u32) -> PathBuf {
        self.dir.join(index.to_string())
    }

    fn uid(&self, index: u32) -> u32 {
        FIRST_UID + self.number * SLOTS_PER_POOL + index
    }

    fn slot(&self, index: u32, namespace: Namespace) -> Slot {
        let namespace = Arc::new(namespace);
        let guest = Guest::new(namespace.clone());
        Slot {
            index,
            dir: self.slot_dir(index),
            uid: self.uid(index),
            cgroup: self.cgroup(index),
            namespace,
            guest,
            waiting: Mutex::default(),
        }
    }

    fn make(&self, index: u32) -> Result<Slot> {
        DirBuilder::new().mode(0o700).create(self.slot_dir(index)).step("make the slot's folder")?;
        self.cgroup(index).create().step("make the slot's cgroup")?;
        Ok(self.slot(index, network::create(self.uid(index)).step("make the slot's network")?))
    }

    /// Removing the cgroup also stops a VMM that is only now being spawned from entering the slot.
    fn destroy(&self, index: u32) -> Result<()> {
        self.cgroup(index).destroy().step("end the slot's VM")?;
        or_absent(fs::remove_dir_all(self.slot_dir(index))).step("remove the slot's folder")?;
        self.state.lock().existing.remove(&index);
        Ok(())
    }
}
