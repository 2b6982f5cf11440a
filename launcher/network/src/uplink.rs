//! The namespace through which all of a node's guests reach the outside: the host's own, or one that is named.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::Relaxed;

use ipnet::Ipv4Net;
use tokio::net::{TcpSocket, TcpStream, UdpSocket};
use tokio::sync::Semaphore;

use crate::policy::CLOSED;
use crate::{Namespace, Opening, Result, blocking, during, rules};

/// Links are numbered from here. No network uses 240.0.0.0/4, and Linux routes it like any other.
const FIRST_LINK_ADDRESS: u32 = 0xf000_0000;
const RESOLV_CONF: &str = "/etc/resolv.conf";
/// Runs of `ip` and `nft` at once.
const CONCURRENT_CHANGES: usize = 8;

/// How the operator wants guests to get out.
pub struct Route {
    /// `None` is the server's own.
    pub namespace: Option<PathBuf>,
    pub openings: Vec<Opening>,
    /// If there are none, those of `/etc/resolv.conf`.
    pub resolvers: Vec<SocketAddr>,
}

pub struct Uplink {
    pub(crate) namespace: Namespace,
    pub(crate) openings: Vec<Opening>,
    pub(crate) resolvers: Vec<SocketAddr>,
    pub(crate) changes: Semaphore,
    /// Tells this node's links and rules from those of others on the machine. Below 4095.
    node: u32,
    /// It goes round, so that an address is used again only long after its last packet.
    next_link: AtomicU16,
}

impl Uplink {
    /// Puts the node's rules in place, and turns on the forwarding of packets.
    pub async fn open(node: u32, route: Route) -> Result<Arc<Self>> {
        blocking(move || {
            let namespace = route.open()?;
            let range = Ipv4Net::new_assert(address(node, 0), 16);
            namespace.run("nft", &["-f", "-"], &rules::of_node(&prefix(node), range, &route.openings))?;
            pass_iptables(&namespace, node, Passage::Open)?;
            namespace.forward_packets()?;
            let resolvers = if route.resolvers.is_empty() { host_resolvers() } else { route.resolvers };
            let (changes, next_link) = (Semaphore::new(CONCURRENT_CHANGES), rand::random::<u16>().into());
            Ok(Arc::new(Self { namespace, openings: route.openings, resolvers, changes, node, next_link }))
        })
        .await
    }

    /// Removes the node's rules from this namespace, or the caller's. Its guests must have ended. Blocks.
    pub fn close(node: u32, namespace: Option<PathBuf>) -> Result<()> {
        let namespace = Route { namespace, openings: Vec::new(), resolvers: Vec::new() }.open()?;
        pass_iptables(&namespace, node, Passage::Closed)?;
        namespace.run("nft", &["-f", "-"], &rules::removal(&prefix(node))).map(drop)
    }

    /// Checks what can be checked without a change. Blocks.
    pub fn probe(route: &Route) -> Result<()> {
        let (namespace, range) = (route.open()?, Ipv4Net::new_assert(address(0, 0), 16));
        namespace.run("ip", &["-Version"], "")?;
        namespace
            .run("nft", &["--check", "-f", "-"], &rules::of_node(&prefix(0), range, &route.openings))
            .map(drop)
    }

    /// A name and an address for a link. One that an earlier server made may still have them.
    pub(crate) fn next_link(&self) -> (String, Ipv4Addr) {
        let number = self.next_link.fetch_add(1, Relaxed);
        (format!("{}{number:04x}", prefix(self.node)), address(self.node, number))
    }

    /// For connections that the server makes in a guest's place, and that so meet no firewall.
    pub(crate) async fn is_open(&self, address: Ipv4Addr, port: u16) -> io::Result<bool> {
        if self.openings.iter().any(|opening| opening.admits(address, port)) {
            return Ok(true);
        }
        if CLOSED.iter().any(|range| range.contains(&address)) {
            return Ok(false);
        }
        // The node speaks to one of its own addresses from that same address. This sends nothing.
        Ok(self.udp((address, port).into()).await?.local_addr()?.ip() != address)
    }

    pub(crate) async fn udp(&self, peer: SocketAddr) -> io::Result<UdpSocket> {
        let any: IpAddr = if peer.is_ipv4() { [0; 4].into() } else { [0u8; 16].into() };
        let socket = self.namespace.visit(|| std::net::UdpSocket::bind((any, 0)))?;
        socket.set_nonblocking(true)?;
        let socket = UdpSocket::from_std(socket)?;
        socket.connect(peer).await.map(|()| socket)
    }

    pub(crate) async fn tcp(&self, peer: SocketAddr) -> io::Result<TcpStream> {
        let socket =
            self.namespace.visit(if peer.is_ipv4() { TcpSocket::new_v4 } else { TcpSocket::new_v6 })?;
        socket.set_nodelay(true)?;
        socket.connect(peer).await
    }
}

impl Route {
    pub(crate) fn open(&self) -> Result<Namespace> {
        match &self.namespace {
            Some(path) => {
                Namespace::open(path).map_err(during(format!("open the namespace {}", path.display())))
            }
            None => Namespace::current().map_err(during("open the server's network namespace")),
        }
    }
}

fn prefix(node: u32) -> String {
    format!("aenv{node:03x}x")
}

fn address(node: u32, link: u16) -> Ipv4Addr {
    (FIRST_LINK_ADDRESS | node << 16 | u32::from(link)).into()
}

#[derive(PartialEq)]
enum Passage {
    Open,
    Closed,
}

/// Docker and ufw drop all forwarded packets in a table of their own, which nothing in ours can overrule.
fn pass_iptables(namespace: &Namespace, node: u32, wanted: Passage) -> Result<()> {
    let iptables = |arguments: &[&str]| namespace.run("iptables", &[&["--wait"], arguments].concat(), "");
    let Ok(chain) = iptables(&["--list-rules", "FORWARD"]) else { return Ok(()) };
    let links = format!("{}+", prefix(node));
    for direction in ["-i", "-o"] {
        let action = match (&wanted, chain.contains(&format!("{direction} {links} "))) {
            (Passage::Open, false) if chain.contains("-P FORWARD DROP") => "--append",
            (Passage::Closed, true) => "--delete",
            _ => continue,
        };
        iptables(&[action, "FORWARD", direction, &links, "-j", "ACCEPT"])?;
    }
    Ok(())
}

fn host_resolvers() -> Vec<SocketAddr> {
    let text = std::fs::read(RESOLV_CONF).unwrap_or_default();
    let server = |line: &str| line.trim().strip_prefix("nameserver")?.split_whitespace().next()?.parse().ok();
    let mut found: Vec<IpAddr> = String::from_utf8_lossy(&text).lines().filter_map(server).collect();
    if found.is_empty() {
        // As the C library would.
        found.push(Ipv4Addr::LOCALHOST.into());
    }
    found.into_iter().map(|address| (address, 53).into()).collect()
}
