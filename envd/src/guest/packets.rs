//! Counts the packets on the guest's link that are not envd's own.
//!
//! The kernel's totals would include the very call that asks for them. So a packet socket listens with a
//! filter. Nobody reads it: once its tiny buffer is full, the kernel only counts.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use aenv_envd_control::{AGENT_PORT, CONTROL_PORT};
use libc::{BPF_ABS, BPF_B, BPF_H, BPF_IND, BPF_JEQ, BPF_JMP, BPF_LD, BPF_LDX, BPF_MSH, BPF_RET};
use nix::errno::Errno;
use nix::net::if_::if_nametoindex;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, setsockopt, socket, sockopt};

const fn instruction(code: u32, k: u32, jt: u8, jf: u8) -> libc::sock_filter {
    libc::sock_filter { code: code as u16, jt, jf, k }
}

/// Sees each packet from its IP header on. A jump gives the number of instructions to skip.
const FILTER: [libc::sock_filter; 11] = [
    instruction(BPF_LD | BPF_B | BPF_ABS, 9, 0, 0), // the protocol
    instruction(BPF_JMP | BPF_JEQ, libc::IPPROTO_TCP as u32, 0, 7),
    instruction(BPF_LDX | BPF_B | BPF_MSH, 0, 0, 0), // the header's length
    instruction(BPF_LD | BPF_H | BPF_IND, 0, 0, 0),  // the source port
    instruction(BPF_JMP | BPF_JEQ, AGENT_PORT as u32, 5, 0),
    instruction(BPF_JMP | BPF_JEQ, CONTROL_PORT as u32, 4, 0),
    instruction(BPF_LD | BPF_H | BPF_IND, 2, 0, 0), // the destination port
    instruction(BPF_JMP | BPF_JEQ, AGENT_PORT as u32, 2, 0),
    instruction(BPF_JMP | BPF_JEQ, CONTROL_PORT as u32, 1, 0),
    instruction(BPF_RET, 1, 0, 0), // counted
    instruction(BPF_RET, 0, 0, 0), // envd's
];

pub struct PacketCounter {
    socket: OwnedFd,
    total: u64,
}

impl PacketCounter {
    pub fn start(interface: &str) -> io::Result<Self> {
        // With no protocol it hears nothing until it is bound.
        let socket = socket(AddressFamily::Packet, SockType::Datagram, SockFlag::SOCK_CLOEXEC, None)?;
        setsockopt(&socket, sockopt::RcvBuf, &0)?;
        let mut filter = FILTER;
        let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
        let (fd, length) = (socket.as_raw_fd(), size_of_val(&program) as libc::socklen_t);
        // SAFETY: the kernel copies `program` and `filter`, which outlive the call.
        Errno::result(unsafe {
            libc::setsockopt(
                fd,
                libc::SOL_SOCKET,
                libc::SO_ATTACH_FILTER,
                (&raw const program).cast(),
                length,
            )
        })?;
        let address = libc::sockaddr_ll {
            sll_family: libc::AF_PACKET as u16,
            sll_protocol: (libc::ETH_P_ALL as u16).to_be(),
            sll_ifindex: if_nametoindex(interface)?.cast_signed(),
            sll_hatype: 0,
            sll_pkttype: 0,
            sll_halen: 0,
            sll_addr: [0; 8],
        };
        let length = size_of_val(&address) as libc::socklen_t;
        // SAFETY: `address` is `length` bytes long and outlives the call.
        Errno::result(unsafe { libc::bind(fd, (&raw const address).cast(), length) })?;
        Ok(Self { socket, total: 0 })
    }

    pub fn total(&mut self) -> io::Result<u64> {
        let mut since_last = libc::tpacket_stats { tp_packets: 0, tp_drops: 0 };
        let (fd, mut length) = (self.socket.as_raw_fd(), size_of_val(&since_last) as libc::socklen_t);
        let target = (&raw mut since_last).cast();
        // SAFETY: the kernel writes at most `length` bytes, which `since_last` has.
        Errno::result(unsafe {
            libc::getsockopt(fd, libc::SOL_PACKET, libc::PACKET_STATISTICS, target, &raw mut length)
        })?;
        // This includes the dropped ones.
        self.total += u64::from(since_last.tp_packets);
        Ok(self.total)
    }
}
