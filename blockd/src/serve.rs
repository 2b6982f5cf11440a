//! The control socket.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use aenv_blockd_client::cache::{Action, Job, Outcome};
use aenv_blockd_client::protocol::{self, Envelope, Interim, Reply, Request};
use aenv_blockd_client::{Refusal, RefusalKind};
use aenv_settings::SocketPath;
use futures::FutureExt;
use serde::Serialize;
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::unix::WriteHalf;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::oneshot;

use crate::cache::Tally;
use crate::daemon::Daemon;
use crate::error::{Error, Result, blocking};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(200);
const GIVE_WAY_ATTEMPTS: usize = 3;

pub async fn run(daemon: Arc<Daemon>) -> io::Result<()> {
    let path = SocketPath::new(daemon.folder.path(), protocol::SOCKET)?;
    path.clear()?;
    let listener = UnixListener::bind(&path)?;
    aenv_settings::announce_ready();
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
    let (mut reader, mut line) =
        (BufReader::with_capacity(protocol::BUFFER_SIZE, reader.take(protocol::MAX_MESSAGE)), Vec::new());
    reader.read_until(b'\n', &mut line).await?;
    let request = parse(&daemon, &line);
    let exit = matches!(request, Ok(Request::Exit));
    // Only waiting and warming stop when their client goes. Other work always runs to its end.
    let needs_client = matches!(
        request,
        Ok(Request::AwaitFaults { .. }
            | Request::AwaitDurable { .. }
            | Request::AwaitLife { .. }
            | Request::Job(Job { action: Action::Warm(_), .. }))
    );
    let work = async { perform_with_room(&daemon, request?, &mut writer).await };
    let reply = tokio::select! {
        reply = work => reply,
        _ = reader.read_u8(), if needs_client => return Ok(()),
    };
    let sent = send(&mut writer, &reply).await;
    if exit {
        daemon.ending.cancel();
    }
    sent
}

async fn send(writer: &mut WriteHalf<'_>, message: &impl Serialize) -> io::Result<()> {
    let mut bytes = serde_json::to_vec(message)?;
    bytes.push(b'\n');
    writer.write_all(&bytes).await
}

async fn run_job(daemon: &Daemon, job: Job, writer: &mut WriteHalf<'_>) -> Outcome {
    let (tally, (running, mut ended)) = (Tally::new(&job), oneshot::channel::<()>());
    let work = daemon.run_job(job, &tally).inspect(|_| drop(running));
    // It is not cancelled, which could leave half a line before the reply.
    let report = async {
        while tokio::time::timeout(PROGRESS_INTERVAL, &mut ended).await.is_err() {
            let _ = send(writer, &Interim::Progress(tally.progress())).await;
        }
    };
    tokio::join!(work, report).0
}

/// A full disk is no reason to refuse while the cache has something to give up.
async fn perform_with_room(
    daemon: &Arc<Daemon>,
    request: Request,
    writer: &mut WriteHalf<'_>,
) -> Reply<Value> {
    for _ in 0..GIVE_WAY_ATTEMPTS {
        match perform(daemon, request.clone(), writer).await {
            Err(Refusal { kind: RefusalKind::DiskFull, .. }) if daemon.give_way().await => {}
            reply => return reply,
        }
    }
    perform(daemon, request, writer).await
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
    if store != daemon.settings.store && matches!(request, Request::Attach(_) | Request::Job(_)) {
        let (home, own) = (daemon.settings.home.root().display(), &daemon.settings.store);
        return Err(Error::BadRequest(format!(
            "the aenv-blockd of {home} serves the store {own}, not {store}; `aenv-server reset` ends it"
        )));
    }
    Ok(request)
}

async fn perform(daemon: &Arc<Daemon>, request: Request, writer: &mut WriteHalf<'_>) -> Reply<Value> {
    match request {
        Request::Attach(attach) => reply(daemon.attach(attach).await?),
        Request::Detach { owner } => reply(daemon.detach(&owner).await?),
        Request::Capture(capture) => reply(daemon.capture(*capture).await?),
        Request::AwaitDurable { snapshot, hurry } => reply(daemon.await_durable(snapshot, hurry).await?),
        Request::AwaitRoom => reply(daemon.await_room().await?),
        Request::Release { snapshot } => reply(daemon.release(snapshot)?),
        Request::AwaitFaults { known } => reply(daemon.await_faults(&known).await),
        Request::Stalled { owner, process } => reply(daemon.stalled(&owner, process)),
        Request::Status => reply(daemon.status()),
        Request::Metrics => {
            let daemon = daemon.clone();
            reply(blocking(move || Ok(daemon.metrics())).await?)
        }
        Request::Confirm => reply(daemon.confirm().await?),
        Request::AwaitLife { known } if known == daemon.life => std::future::pending().await,
        Request::AwaitLife { .. } => reply(()),
        Request::Share(sharing) => reply(daemon.share(sharing).await?),
        Request::CacheStatus => reply(daemon.cache_status().await?),
        Request::Job(job) => reply(run_job(daemon, job, writer).await),
        Request::EvictAll => reply(daemon.evict_all().await?),
        Request::Resize { bytes } => reply(daemon.resize_cache(bytes).await?),
        Request::Label { snapshot, name } => {
            daemon.labels.lock().put(snapshot, name);
            reply(())
        }
        Request::Exit => reply(()),
    }
}

fn reply(value: impl Serialize) -> Reply<Value> {
    serde_json::to_value(value).map_err(|error| Refusal::from(Error::BadRequest(error.to_string())))
}
