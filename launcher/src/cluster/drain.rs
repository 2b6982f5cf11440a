//! Passing every sandbox on to other nodes.

use std::convert::Infallible;
use std::time::Duration;

use aenv_cluster::proto::PlaceRequest;
use aenv_cluster::{Contact, node_number};
use aenv_registry_cache::describe;
use futures::{StreamExt, stream};
use tokio::time::{Instant, sleep};

use super::Ties;
use crate::error::Result;
use crate::sandbox::{Content, Sandbox, Sandboxes};

/// Few, since a guest stands still from its pause until its upload has ended.
const CONCURRENT_MOVES: usize = 4;
const INTERVAL: Duration = Duration::from_millis(500);
/// After a move has failed, since each attempt stops the guest.
const RETRY_DELAY: Duration = Duration::from_secs(10);

pub async fn when_asked(all: &Sandboxes, ties: &Ties) -> Infallible {
    let mut is_draining = ties.is_draining.subscribe();
    loop {
        _ = is_draining.wait_for(|it| *it).await;
        tracing::info!("this node is being drained");
        let (began, mut last_problem) = (Instant::now(), None);
        while all.node().is_draining() {
            let is_forced = began.elapsed() >= ties.settings.drain_patience;
            let sandboxes: Vec<_> =
                all.list().iter().filter_map(|view| all.get(&view.record.id).ok()).collect();
            let moves: Vec<_> =
                sandboxes.into_iter().map(|sandbox| pass_on(all, ties, sandbox, is_forced)).collect();
            let outcomes: Vec<_> = stream::iter(moves).buffer_unordered(CONCURRENT_MOVES).collect().await;
            let mut errors = outcomes.into_iter().filter_map(Result::err);
            let problem =
                errors.find(|it| !matches!(it, crate::error::Error::NotFound { .. })).map(|it| describe(&it));
            if let Some(error) = problem.as_ref().filter(|_| problem != last_problem) {
                tracing::warn!(error, "a sandbox cannot move yet");
            }
            last_problem = problem;
            let rest = sleep(if last_problem.is_some() { RETRY_DELAY } else { INTERVAL });
            tokio::select! {
                () = rest => {}
                _ = is_draining.wait_for(|it| !*it) => {}
            }
        }
        // One that an earlier server paused to move would otherwise wait for its next call.
        for view in all.list().iter().filter(|view| view.record.is_moving) {
            _ = async { all.get(&view.record.id)?.stay().await }.await;
        }
    }
}

async fn pass_on(all: &Sandboxes, ties: &Ties, sandbox: Sandbox, is_forced: bool) -> Result<()> {
    let (record, me) = (sandbox.view().record, node_number(all.node().deeds.node()));
    if !all.node().is_draining() || !(record.state.is_paused() || is_forced || sandbox.is_quiet()) {
        return Ok(());
    }
    let wish = PlaceRequest {
        template: record.spec.template_id.to_string(),
        ignores_memory: record.is_paused() && record.content == Content::DiskOnly,
        holder: Some(me),
        memory_mib: record.spec.shape.memory_mib,
        avoid: vec![me],
        is_idle: record.is_paused(),
        ..Default::default()
    };
    // Asked first, so that a guest is not stopped with nowhere to go.
    let choice = ties.schedulers.place(wish).await?.swap_remove(0);
    if choice.is_last_resort {
        return Err(aenv_cluster::Error::NoNode.into());
    }
    if !sandbox.leave(is_forced).await? {
        return Ok(());
    }
    let handed = async {
        sandbox.await_durable().await?;
        Ok(ties.nodes.adopt(&Contact::from(choice), &record.id).await?)
    };
    let handed = handed.await;
    match all.unless_taken(sandbox).await {
        Ok(sandbox) if handed.is_err() => sandbox.stay().await.and(handed),
        _ => Ok(()),
    }
}
