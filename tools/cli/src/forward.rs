//! `aenv port-forward`: local ports that lead to a sandbox's.

use std::io::{self, Write};
use std::net::IpAddr;

use anyhow::{Context, Result};
use futures::StreamExt;
use serde_json::json;
use tokio::net::{TcpListener, TcpStream};

use crate::api::Api;

#[derive(Clone, Copy)]
pub struct Ports {
    local: u16,
    remote: u16,
}

impl std::str::FromStr for Ports {
    type Err = std::num::ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (local, remote) = text.split_once(':').unwrap_or((text, text));
        Ok(Self { local: if local.is_empty() { 0 } else { local.parse()? }, remote: remote.parse()? })
    }
}

/// Goes on until it is interrupted.
pub async fn run(api: &Api, id: &str, address: IpAddr, ports: &[Ports], json: bool) -> Result<()> {
    api.running(id).await?;
    let mut clients = Vec::new();
    for &Ports { local, remote } in ports {
        let listener = TcpListener::bind((address, local)).await;
        let listener =
            listener.with_context(|| format!("cannot listen on port {local}; `:{remote}` takes any"))?;
        let here = listener.local_addr()?;
        let line = if json {
            json!({ "address": here, "port": remote }).to_string()
        } else {
            format!("{here} -> {id}:{remote}")
        };
        writeln!(io::stdout(), "{line}")?;
        clients.push(futures::stream::poll_fn(move |context| {
            listener.poll_accept(context).map(|it| Some((it, remote)))
        }));
    }
    let serve = async |(client, port): (io::Result<(TcpStream, _)>, u16)| {
        if let Err(error) = async { carry(api, id, port, client?.0).await }.await {
            eprintln!("aenv: {error:#}");
        }
    };
    futures::stream::select_all(clients).for_each_concurrent(None, serve).await;
    Ok(())
}

async fn carry(api: &Api, id: &str, port: u16, mut client: TcpStream) -> Result<()> {
    client.set_nodelay(true)?;
    let mut server = api.tunnel(id, port).await?;
    // A reset is passed on as one, since a clean end could pass for the end of a body.
    if tokio::io::copy_bidirectional(&mut client, &mut server).await.is_err() {
        _ = client.set_zero_linger();
    }
    Ok(())
}
