//! A slot's network namespace.
//!
//! It holds one TAP device and leads nowhere else. The host reaches the guest by making sockets inside it,
//! so all guests can have the same address and the host needs no routes or firewall rules.

use std::fs::File;
use std::io;

use aenv_envd_control::{GUEST_ADDRESS, GUEST_MAC, HOST_ADDRESS, HOST_MAC, NETMASK};
use aenv_link::Interface;
use nix::sched::{CloneFlags, setns, unshare};
use tokio::net::TcpSocket;

pub const TAP: &str = "tap0";

const OWN_NAMESPACE: &str = "/proc/thread-self/ns/net";

pub struct Namespace(File);

impl Namespace {
    /// Makes a namespace whose TAP device the user `owner` may attach to. Blocks.
    pub fn create(owner: u32) -> io::Result<Self> {
        let namespace = on_own_thread(|| {
            unshare(CloneFlags::CLONE_NEWNET)?;
            File::open(OWN_NAMESPACE).map(Self)
        })?;
        on_own_thread(|| {
            namespace.enter()?;
            // Otherwise a child being spawned for another slot could inherit the descriptor that makes the
            // TAP device, and would keep the device busy until it was executed.
            unshare(CloneFlags::CLONE_FILES)?;
            let tap = Interface::create_tap(TAP, owner)?;
            tap.disable_ipv6()?;
            tap.set_mac(HOST_MAC)?;
            tap.set_address(HOST_ADDRESS, NETMASK)?;
            tap.bring_up()?;
            tap.add_neighbour(GUEST_ADDRESS, GUEST_MAC)
        })?;
        Ok(namespace)
    }

    pub fn of_process(pid: u32) -> io::Result<Self> {
        File::open(format!("/proc/{pid}/ns/net")).map(Self)
    }

    /// Moves the calling thread in.
    pub fn enter(&self) -> io::Result<()> {
        Ok(setns(&self.0, CloneFlags::CLONE_NEWNET)?)
    }

    /// A socket stays in the namespace that it was made in, so the thread visits for one system call.
    pub fn socket(&self) -> io::Result<TcpSocket> {
        let home = Self(File::open(OWN_NAMESPACE)?);
        self.enter()?;
        let socket = TcpSocket::new_v4();
        if let Err(error) = home.enter() {
            // Any task that ran on this thread from now on would talk to the guest unawares.
            tracing::error!(%error, "cannot leave a guest's network namespace");
            std::process::abort();
        }
        socket
    }
}

/// For work that changes its thread for good.
fn on_own_thread<T: Send>(work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, work)?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}
