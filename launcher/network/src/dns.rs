//! A guest's resolver. It passes on the questions that the policy allows, and refuses the others.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use simple_dns::rdata::RData;
use simple_dns::{CLASS, Name, OPCODE, Packet, PacketFlag, Question, RCODE, TYPE};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket};
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::Uplink;
use crate::link::Context;

pub const PORT: u16 = 53;
/// That one guest may have open at once.
pub const MAX_QUESTIONS: usize = 64;
const MAX_DATAGRAM: usize = 4096;
/// For each resolver. A guest's C library asks again after five seconds.
const PATIENCE: Duration = Duration::from_secs(2);
const IDLE_STREAM: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
enum Transport {
    Udp,
    Tcp,
}

pub async fn serve_datagrams(socket: UdpSocket, context: Context) {
    let (socket, mut open) = (Arc::new(socket), JoinSet::new());
    loop {
        tokio::select! {
            Ok(()) = socket.readable(), if open.len() < MAX_QUESTIONS => {
                let mut query = Vec::with_capacity(MAX_DATAGRAM);
                let Ok((_, guest)) = socket.try_recv_buf_from(&mut query) else { continue };
                let (socket, context) = (socket.clone(), context.clone());
                open.spawn(async move {
                    socket.send_to(&answer(&context, &query, Transport::Udp).await?, guest).await.ok()
                });
            }
            Some(_) = open.join_next() => {}
            else => return,
        }
    }
}

pub async fn serve_stream(mut stream: TcpStream, context: Context) -> io::Result<()> {
    loop {
        let query = timeout(IDLE_STREAM, read_message(&mut stream)).await??;
        let Some(reply) = answer(&context, &query, Transport::Tcp).await else { return Ok(()) };
        timeout(IDLE_STREAM, write_message(&mut stream, &reply)).await??;
    }
}

/// The IPv4 addresses of a name.
pub async fn look_up(uplink: &Uplink, name: &str) -> io::Result<Vec<Ipv4Addr>> {
    let mut query = Packet::new_query(rand::random());
    query.set_flags(PacketFlag::RECURSION_DESIRED);
    let name = Name::new(name).map_err(io::Error::other)?;
    query.questions.push(Question::new(name, TYPE::A.into(), CLASS::IN.into(), false));
    let query = query.build_bytes_vec().map_err(io::Error::other)?;
    for transport in [Transport::Udp, Transport::Tcp] {
        let reply = ask(uplink, &query, transport).await.ok_or(io::ErrorKind::TimedOut)?;
        if let Ok(reply) = Packet::parse(&reply)
            && !reply.has_flags(PacketFlag::TRUNCATION)
        {
            let address = |data: &RData| if let RData::A(a) = data { Some(a.address.into()) } else { None };
            return Ok(reply.answers.iter().filter_map(|record| address(&record.rdata)).collect());
        }
    }
    Err(io::ErrorKind::InvalidData.into())
}

/// `None` if it is no question.
async fn answer(context: &Context, query: &[u8], transport: Transport) -> Option<Vec<u8>> {
    let packet = Packet::parse(query).ok().filter(|packet| !packet.has_flags(PacketFlag::RESPONSE))?;
    let is_allowed = packet.opcode() == OPCODE::StandardQuery
        && matches!(&packet.questions[..], [one] if context.policy.borrow().may_look_up(&one.qname.to_string()));
    if is_allowed && let Some(reply) = ask(&context.uplink, query, transport).await {
        return Some(reply);
    }
    let mut reply = Packet::new_reply(packet.id());
    reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
    *reply.rcode_mut() = if is_allowed { RCODE::ServerFailure } else { RCODE::Refused };
    reply.questions = packet.questions;
    reply.build_bytes_vec().ok()
}

async fn ask(uplink: &Uplink, query: &[u8], transport: Transport) -> Option<Vec<u8>> {
    for &resolver in &uplink.resolvers {
        match timeout(PATIENCE, exchange(uplink, resolver, query, transport)).await {
            Ok(Ok(reply)) if reply.get(..2) == query.get(..2) => return Some(reply),
            _ => {}
        }
    }
    None
}

async fn exchange(
    uplink: &Uplink,
    resolver: SocketAddr,
    query: &[u8],
    over: Transport,
) -> io::Result<Vec<u8>> {
    match over {
        Transport::Udp => {
            let (socket, mut reply) = (uplink.udp(resolver).await?, Vec::with_capacity(MAX_DATAGRAM));
            socket.send(query).await?;
            socket.recv_buf(&mut reply).await.map(|_| reply)
        }
        Transport::Tcp => {
            let mut stream = uplink.tcp(resolver).await?;
            write_message(&mut stream, query).await?;
            read_message(&mut stream).await
        }
    }
}

async fn read_message(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut message = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut message).await.map(|_| message)
}

async fn write_message(stream: &mut TcpStream, message: &[u8]) -> io::Result<()> {
    let length = u16::try_from(message.len()).map_err(io::Error::other)?;
    stream.write_all(&[&length.to_be_bytes(), message].concat()).await
}
