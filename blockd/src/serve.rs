//! The control socket.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use aenv_blockd_client::Refusal;
use aenv_blockd_client::protocol::{self, Envelope, Reply, Request};
use aenv_settings::SocketPath;
use serde::Serialize;
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};

use crate::daemon::Daemon;
use crate::error::{Error, Result};

pub async fn run(daemon: Arc<Daemon>) -> io::Result<()> {
    let path = SocketPath::new(daemon.folder.path(), protocol::SOCKET)?;
    path.clear()?;
    let listener = UnixListener::bind(&path)?;
    loop {
        match listener.accept().await {
            Ok((stream, _)) => drop(tokio::spawn(answer(daemon.clone(), stream))),
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection");
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        }
    }
}

async fn answer(daemon: Arc<Daemon>, mut stream: UnixStream) -> io::Result<()> {
    let (reader, mut writer) = stream.split();
    let (mut reader, mut line) = (BufReader::new(reader.take(protocol::MAX_MESSAGE)), Vec::new());
    reader.read_until(b'\n', &mut line).await?;
    let request = parse(&daemon, &line);
    let exit = matches!(request, Ok(Request::Exit));
    let reply = match request {
        Err(error) => Err(error.into()),
        // Only waiting stops when its client goes. Work that changes something always runs to its end.
        Ok(request @ (Request::AwaitFaults { .. } | Request::AwaitDurable { .. })) => tokio::select! {
            reply = perform(&daemon, request) => reply,
            _ = reader.read_u8() => return Ok(()),
        },
        Ok(request) => perform(&daemon, request).await,
    };
    let mut bytes = serde_json::to_vec(&reply)?;
    bytes.push(b'\n');
    let sent = writer.write_all(&bytes).await;
    if exit {
        std::process::exit(0);
    }
    sent
}

fn parse(daemon: &Daemon, line: &[u8]) -> Result<Request> {
    let malformed = |error| Error::BadRequest(format!("the request is malformed: {error}"));
    let Envelope::<Value> { version, store, request } = serde_json::from_slice(line).map_err(malformed)?;
    if version > protocol::VERSION {
        let known = protocol::VERSION;
        return Err(Error::BadRequest(format!(
            "aenv-blockd speaks protocol {known}, not {version}; restart it"
        )));
    }
    let request = serde_json::from_value(request).map_err(malformed)?;
    if store != daemon.settings.store && matches!(request, Request::Attach(_)) {
        let (home, own) = (daemon.settings.home.root().display(), &daemon.settings.store);
        return Err(Error::BadRequest(format!(
            "the aenv-blockd of {home} serves the store {own}, not {store}; `aenv-server reset` ends it"
        )));
    }
    Ok(request)
}

async fn perform(daemon: &Arc<Daemon>, request: Request) -> Reply<Value> {
    match request {
        Request::Attach(attach) => reply(daemon.attach(attach).await?),
        Request::Detach { owner } => reply(daemon.detach(&owner).await?),
        Request::Capture(capture) => reply(daemon.capture(capture).await?),
        Request::AwaitDurable { snapshot } => reply(daemon.await_durable(snapshot).await?),
        Request::Release { snapshot } => reply(daemon.release(snapshot)?),
        Request::AwaitFaults { known } => reply(daemon.await_faults(&known).await),
        Request::Status => reply(daemon.status()),
        Request::Exit => reply(()),
    }
}

fn reply(value: impl Serialize) -> Reply<Value> {
    serde_json::to_value(value).map_err(|error| Refusal::from(Error::BadRequest(error.to_string())))
}
