//! A slot's network namespace.
//!
//! It starts with one TAP device and leads nowhere else. The host reaches the guest by making sockets inside
//! it, so all guests can have the same address and the host needs no route to any.

use std::io;

use aenv_envd_control::{GUEST_ADDRESS, GUEST_MAC, HOST_ADDRESS, HOST_MAC, NETMASK};
use aenv_link::Interface;
use aenv_network::{Namespace, TAP};
use nix::sched::{CloneFlags, unshare};

/// Makes a namespace whose TAP device the user `owner` may attach to. Blocks.
pub fn create(owner: u32) -> io::Result<Namespace> {
    let namespace = Namespace::create()?;
    namespace.within(|| {
        // Otherwise a child being spawned for another slot could inherit the descriptor that makes the
        // TAP device, and would keep the device busy until it was executed.
        unshare(CloneFlags::CLONE_FILES)?;
        // A new namespace has the host's setting, and nothing may pass before it has a firewall.
        std::fs::write("/proc/sys/net/ipv4/ip_forward", "0")?;
        let tap = Interface::create_tap(TAP, owner)?;
        tap.disable_ipv6()?;
        tap.set_mac(HOST_MAC)?;
        tap.set_address(HOST_ADDRESS, NETMASK)?;
        tap.bring_up()?;
        tap.add_neighbour(GUEST_ADDRESS, GUEST_MAC)
    })?;
    Ok(namespace)
}
