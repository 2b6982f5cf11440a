//! Connections that are allowed by name: HTTP by its `Host`, and TLS by its server name.
//!
//! The address that the guest dialled counts for nothing. The gate looks the name up itself, so a guest cannot
//! take an allowed name to a server of its choice.

use std::io;
use std::time::Duration;

use rustls::server::Acceptor;
use tokio::io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::link::Context;
use crate::{Uplink, dns};

const HTTP: u16 = 80;
pub const PORTS: [u16; 2] = [HTTP, 443];
/// For each guest and port.
pub const MAX_CONNECTIONS: usize = 256;
const MAX_OPENING_BYTES: usize = 64 << 10;
const MAX_HEADERS: usize = 128;
const OPENING_PATIENCE: Duration = Duration::from_secs(30);
const DIAL_PATIENCE: Duration = Duration::from_secs(10);
const FORBIDDEN: &[u8] = b"HTTP/1.1 403 Forbidden\r\nConnection: close\r\nContent-Type: text/plain\r\n\r\n\
    The sandbox's network policy does not allow this host.\n";

/// What the first bytes of a connection say.
#[derive(Debug, PartialEq, Eq)]
enum Opening {
    Partial,
    To(String),
    Nameless,
}

pub async fn serve(mut guest: TcpStream, Context { uplink, mut policy }: Context) -> io::Result<()> {
    let (port, mut opening) = (guest.local_addr()?.port(), Vec::new());
    let name = timeout(OPENING_PATIENCE, read_name(&mut guest, port, &mut opening)).await??;
    let name = name.filter(|name| policy.borrow().allows_name(name));
    let server = match &name {
        Some(name) => dial(&uplink, name, port).await?,
        None => None,
    };
    let (Some(name), Some(mut server)) = (name, server) else {
        return if port == HTTP { guest.write_all(FORBIDDEN).await } else { Ok(()) };
    };
    let address = server.peer_addr()?.ip();
    guest.set_nodelay(true)?;
    server.write_all(&opening).await?;
    drop(opening);
    let is_cut = tokio::select! {
        copied = copy_bidirectional(&mut guest, &mut server) => copied.is_err(),
        _ = policy.wait_for(|policy| !policy.allows_name(&name) && !policy.allows_address(address)) => true,
    };
    // With a reset, since a clean end could pass for the end of a body.
    if is_cut { guest.set_zero_linger() } else { Ok(()) }
}

async fn read_name(guest: &mut TcpStream, port: u16, opening: &mut Vec<u8>) -> io::Result<Option<String>> {
    while opening.len() < MAX_OPENING_BYTES {
        opening.reserve(4096);
        if guest.read_buf(opening).await? == 0 {
            break;
        }
        match if port == HTTP { http_opening(opening) } else { tls_opening(opening) } {
            Opening::Partial => {}
            Opening::To(name) => return Ok(Some(name)),
            Opening::Nameless => break,
        }
    }
    Ok(None)
}

/// `None` if the name leads only to where no guest may go.
async fn dial(uplink: &Uplink, name: &str, port: u16) -> io::Result<Option<TcpStream>> {
    let mut outcome = Ok(None);
    for address in dns::look_up(uplink, name).await? {
        if uplink.is_open(address, port).await? {
            match timeout(DIAL_PATIENCE, uplink.tcp((address, port).into())).await {
                Ok(Ok(stream)) => return Ok(Some(stream)),
                Ok(Err(error)) => outcome = Err(error),
                Err(late) => outcome = Err(late.into()),
            }
        }
    }
    outcome
}

fn http_opening(bytes: &[u8]) -> Opening {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut request = httparse::Request::new(&mut headers);
    match request.parse(bytes) {
        Ok(httparse::Status::Partial) => return Opening::Partial,
        // A whole URL there would overrule the header.
        Ok(_) if request.path.is_some_and(|path| path.starts_with('/')) => {}
        _ => return Opening::Nameless,
    }
    let hosts = request.headers.iter().filter(|header| header.name.eq_ignore_ascii_case("host"));
    match hosts.map(|header| String::from_utf8_lossy(header.value)).collect::<Vec<_>>().as_slice() {
        [host] => Opening::To(host.strip_suffix(":80").unwrap_or(host).into()),
        _ => Opening::Nameless,
    }
}

fn tls_opening(mut bytes: &[u8]) -> Opening {
    let mut acceptor = Acceptor::default();
    while !bytes.is_empty() {
        match acceptor.read_tls(&mut bytes).ok().and_then(|_| acceptor.accept().ok()) {
            Some(Some(hello)) => {
                return hello
                    .client_hello()
                    .server_name()
                    .map_or(Opening::Nameless, |it| Opening::To(it.into()));
            }
            Some(None) => {}
            None => return Opening::Nameless,
        }
    }
    Opening::Partial
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_names_its_host_once_or_not_at_all() {
        assert_eq!(http_opening(b"GET / HTTP/1.1\r\nhost: a.org:80\r\n\r\n"), Opening::To("a.org".into()));
        assert_eq!(http_opening(b"GET / HTTP/1.1\r\nHost: a.org\r\n"), Opening::Partial);
        for request in [
            "GET / HTTP/1.0\r\n\r\n",
            "GET / HTTP/1.1\r\nHost: a.org\r\nHost: b.org\r\n\r\n",
            "GET http://b.org/ HTTP/1.1\r\nHost: a.org\r\n\r\n",
            "SSH-2.0-x\r\n",
        ] {
            assert_eq!(http_opening(request.as_bytes()), Opening::Nameless, "{request}");
        }
        assert_eq!(tls_opening(b"GET / HTTP/1.1\r\n\r\n"), Opening::Nameless);
    }
}
