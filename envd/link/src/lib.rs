//! Configures either end of the link between a guest and its host, without running `ip`.
//!
//! Each end needs one address, one neighbour and a flag, which the classic ioctls of netdevice(7) and
//! arp(7) set in one call each. They act in the network namespace of the thread that opened the
//! [`Interface`].

use std::fs::{self, File};
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

/// A network interface, by name.
pub struct Interface {
    name: &'static str,
    socket: OwnedFd,
}

impl Interface {
    /// Refers to an interface that exists.
    pub fn open(name: &'static str) -> io::Result<Self> {
        assert!(name.len() < libc::IFNAMSIZ, "interface name {name} is too long");
        // SAFETY: `socket` takes no pointers.
        let fd = unsafe { libc::socket(libc::AF_INET, libc::SOCK_DGRAM | libc::SOCK_CLOEXEC, 0) };
        if fd < 0 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the descriptor is new, so nothing else owns it.
        Ok(Self { name, socket: unsafe { OwnedFd::from_raw_fd(fd) } })
    }

    /// Makes a TAP device that lasts as long as its namespace, and that the user `owner` may attach to.
    pub fn create_tap(name: &'static str, owner: u32) -> io::Result<Self> {
        let interface = Self::open(name)?;
        let tun = File::options().read(true).write(true).open("/dev/net/tun")?;
        let mut request = interface.request();
        request.ifr_ifru.ifru_flags = (libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR) as libc::c_short;
        // SAFETY: TUNSETIFF takes an `ifreq`, which outlives the call.
        check(unsafe { libc::ioctl(tun.as_raw_fd(), libc::TUNSETIFF, &raw mut request) })?;
        for (command, value) in [(libc::TUNSETOWNER, owner), (libc::TUNSETPERSIST, 1)] {
            // SAFETY: both commands take an integer.
            check(unsafe { libc::ioctl(tun.as_raw_fd(), command, libc::c_ulong::from(value)) })?;
        }
        Ok(interface)
    }

    /// Sets the hardware address. The interface must be down.
    pub fn set_mac(&self, mac: [u8; 6]) -> io::Result<()> {
        let mut request = self.request();
        request.ifr_ifru.ifru_hwaddr = ethernet(mac);
        self.apply(libc::SIOCSIFHWADDR, request)
    }

    /// Sets the only IPv4 address.
    pub fn set_address(&self, address: Ipv4Addr, netmask: Ipv4Addr) -> io::Result<()> {
        for (command, value) in [(libc::SIOCSIFADDR, address), (libc::SIOCSIFNETMASK, netmask)] {
            let mut request = self.request();
            request.ifr_ifru.ifru_addr = internet(value);
            self.apply(command, request)?;
        }
        Ok(())
    }

    /// Turns IPv6 off, and with it the solicitations that would wake an idle guest.
    pub fn disable_ipv6(&self) -> io::Result<()> {
        match fs::write(format!("/proc/sys/net/ipv6/conf/{}/disable_ipv6", self.name), "1") {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            result => result,
        }
    }

    /// Brings the interface up.
    pub fn bring_up(&self) -> io::Result<()> {
        let mut request = self.request();
        request.ifr_ifru.ifru_flags = (libc::IFF_UP | libc::IFF_MULTICAST) as libc::c_short;
        self.apply(libc::SIOCSIFFLAGS, request)
    }

    /// Adds a neighbour that never expires, so that no packet ever waits for ARP.
    pub fn add_neighbour(&self, address: Ipv4Addr, mac: [u8; 6]) -> io::Result<()> {
        let request = libc::arpreq {
            arp_pa: internet(address),
            arp_ha: ethernet(mac),
            arp_flags: libc::ATF_PERM | libc::ATF_COM,
            arp_netmask: socket_address(0, &[]),
            arp_dev: c_chars(self.name.as_bytes()),
        };
        // SAFETY: SIOCSARP reads an `arpreq`, which outlives the call.
        check(unsafe { libc::ioctl(self.socket.as_raw_fd(), libc::SIOCSARP, &raw const request) })
    }

    /// Sends all that has no other route to a neighbour.
    pub fn add_default_route(&self, gateway: Ipv4Addr) -> io::Result<()> {
        // SAFETY: `rtentry` is plain data, for which all zeros are valid.
        let mut route: libc::rtentry = unsafe { std::mem::zeroed() };
        (route.rt_dst, route.rt_genmask) = (internet(Ipv4Addr::UNSPECIFIED), internet(Ipv4Addr::UNSPECIFIED));
        (route.rt_gateway, route.rt_flags) = (internet(gateway), libc::RTF_UP | libc::RTF_GATEWAY);
        // SAFETY: SIOCADDRT reads an `rtentry`, which outlives the call and points to nothing.
        check(unsafe { libc::ioctl(self.socket.as_raw_fd(), libc::SIOCADDRT, &raw const route) })
    }

    fn request(&self) -> libc::ifreq {
        // SAFETY: `ifreq` is plain data, for which all zeros are valid.
        let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
        request.ifr_name = c_chars(self.name.as_bytes());
        request
    }

    fn apply(&self, command: libc::c_ulong, request: libc::ifreq) -> io::Result<()> {
        // SAFETY: every command used in this file only reads an `ifreq`, which outlives the call.
        check(unsafe { libc::ioctl(self.socket.as_raw_fd(), command, &raw const request) })
    }
}

fn check(result: libc::c_int) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

fn c_chars<const N: usize>(bytes: &[u8]) -> [libc::c_char; N] {
    std::array::from_fn(|index| bytes.get(index).map_or(0, |&byte| byte as libc::c_char))
}

fn socket_address(family: libc::sa_family_t, data: &[u8]) -> libc::sockaddr {
    libc::sockaddr { sa_family: family, sa_data: c_chars(data) }
}

fn ethernet(mac: [u8; 6]) -> libc::sockaddr {
    socket_address(libc::ARPHRD_ETHER, &mac)
}

/// A `sockaddr_in` with no port.
fn internet(address: Ipv4Addr) -> libc::sockaddr {
    let [a, b, c, d] = address.octets();
    socket_address(libc::AF_INET as libc::sa_family_t, &[0, 0, a, b, c, d])
}
