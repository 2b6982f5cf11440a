//! Lets the host's proxy reach a server that listens only on the guest's loopback.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use tokio::net::TcpStream;

use crate::agent::Agent;

pub async fn dial(port: u16) -> io::Result<TcpStream> {
    let addresses: [SocketAddr; 2] = [(Ipv4Addr::LOCALHOST, port).into(), (Ipv6Addr::LOCALHOST, port).into()];
    let server = TcpStream::connect(&addresses[..]).await?;
    server.set_nodelay(true).map(|()| server)
}

pub async fn carry(mut host: TcpStream, mut server: TcpStream, agent: &Agent) -> io::Result<()> {
    let copied = tokio::select! {
        copied = tokio::io::copy_bidirectional(&mut host, &mut server) => copied.map(drop),
        () = agent.restored() => Err(io::ErrorKind::ConnectionReset.into()),
    };
    // A reset is passed on as one, since a clean end could pass for the end of a body.
    copied.or_else(|_| host.set_zero_linger().and(server.set_zero_linger()))
}
