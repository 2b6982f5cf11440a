//! Acting on a whole job: all sandboxes and snapshots that have some metadata.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use aenv_cluster::wire::Scope;
use aenv_registry_cache::Error::UnknownName;
use axum::extract::{Path, Query, State};
use axum::{Extension, Json};
use futures::{StreamExt, stream};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Api;
use super::error::ApiError;
use super::requests::{Body, DEFAULT_TIMEOUT_SECONDS, Wait, content, expiry};
use super::sandboxes::await_pause;
use crate::error::Error;
use crate::sandbox::{Amendment, Connect, Content, EndReason, Pause, Selection, Shown, Size};

const CONCURRENT_ACTIONS: usize = 32;
const PAGE: usize = 1000;
/// A fork that was under way adds sandboxes, so the job is looked at again. A client that keeps adding cannot make that endless.
const MOST_ROUNDS: usize = 4;

#[derive(Clone, Copy, PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Pause,
    Resume,
    Extend,
    Delete,
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Job {
    /// All of these pairs must match. There must be one.
    metadata: BTreeMap<String, String>,
    /// For `resume` and `extend`: sandboxes live at least this many seconds more.
    timeout: Option<u32>,
    /// For `extend`: so do snapshots that expire.
    expires_in_seconds: Option<u32>,
    /// For `pause` and `resume`, as for one sandbox.
    memory: Option<bool>,
    /// For `delete`: false leaves the sandboxes.
    sandboxes: Option<bool>,
    /// For `delete`: false leaves the snapshots.
    snapshots: Option<bool>,
}

#[derive(Default, Serialize, ToSchema)]
#[schema(as = JobReport)]
pub struct Report {
    sandboxes: Vec<Item>,
    snapshots: Vec<Item>,
    /// How many of them have an error.
    failed: usize,
}

#[derive(Serialize, ToSchema)]
#[schema(as = JobItem)]
struct Item {
    id: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<ApiError>,
}

struct Order {
    api: Arc<Api>,
    action: Action,
    metadata: Vec<(String, String)>,
    timeout: Option<u32>,
    expires_at: Option<Timestamp>,
    content: Content,
    wait: Wait,
}

/// Pause, resume, extend or delete all that has some metadata
///
/// It goes on if the client leaves, and is safe to repeat.
#[utoipa::path(post, path = "/jobs/{action}", params(("action" = inline(Action), Path), Wait), request_body = Job,
    responses((status = 200, description = "One item for each that was acted on", body = Report)))]
pub async fn act(
    State(api): State<Arc<Api>>,
    Path(action): Path<Action>,
    Query(wait): Query<Wait>,
    scope: Option<Extension<Scope>>,
    Body(job): Body<Job>,
) -> Result<Json<Report>, ApiError> {
    if job.metadata.is_empty() {
        return Err(ApiError::invalid(
            "metadata needs at least one pair, so that a mistake cannot mean everything",
        ));
    }
    let (on_sandboxes, on_snapshots) = match action {
        Action::Pause | Action::Resume => (true, false),
        Action::Extend => (job.timeout.is_some(), job.expires_in_seconds.is_some()),
        Action::Delete => (job.sandboxes != Some(false), job.snapshots != Some(false)),
    };
    if action == Action::Extend && !on_sandboxes && !on_snapshots {
        return Err(ApiError::invalid("extending needs timeout, expiresInSeconds or both"));
    }
    let (metadata, expires_at) = (job.metadata.into_iter().collect(), expiry(job.expires_in_seconds)?);
    let order =
        Order { api, action, metadata, timeout: job.timeout, expires_at, content: content(job.memory), wait };
    let scope = scope.map(|it| *it);
    let work = tokio::spawn(async move {
        let mut report = Report::default();
        // Sandboxes first, so that those which are deleted take no further snapshot.
        if on_sandboxes && scope != Some(Scope::Store) {
            report.sandboxes = order.on_sandboxes().await;
        }
        if on_snapshots {
            let done = format!("{} sandboxes were dealt with, but not all snapshots", report.sandboxes.len());
            report.snapshots = order
                .on_snapshots(scope == Some(Scope::Node))
                .await
                .map_err(|error| ApiError::from(error).because(&done))?;
        }
        report.failed =
            report.sandboxes.iter().chain(&report.snapshots).filter(|it| it.error.is_some()).count();
        Ok(Json(report))
    });
    work.await.expect("it does not panic")
}

impl Order {
    async fn on_sandboxes(&self) -> Vec<Item> {
        let (mut seen, mut items) = (HashSet::new(), Vec::new());
        for _ in 0..MOST_ROUNDS {
            let mut actions = Vec::new();
            for record in self.api.sandboxes.list().into_iter().map(|view| view.record) {
                let has =
                    |(key, value): &(String, String)| record.spec.terms.metadata.get(key) == Some(value);
                let is_passed_over = self.action == Action::Extend && record.is_paused();
                if self.metadata.iter().all(has) && !is_passed_over && seen.insert(record.id.clone()) {
                    actions.push(self.on_sandbox(record.id.clone()));
                }
            }
            items
                .extend(stream::iter(actions).buffer_unordered(CONCURRENT_ACTIONS).collect::<Vec<_>>().await);
        }
        if self.action == Action::Pause {
            // Only now, so that no guest runs on while another's upload is waited for.
            let waits: Vec<_> =
                items.iter_mut().filter(|item| item.error.is_none()).map(|it| self.wait_for(it)).collect();
            stream::iter(waits).buffer_unordered(CONCURRENT_ACTIONS).count().await;
        }
        items
    }

    async fn on_sandbox(&self, id: String) -> Item {
        let (content, timeout_seconds) = (self.content, self.timeout.unwrap_or(DEFAULT_TIMEOUT_SECONDS));
        let act = async {
            let sandbox = self.api.sandboxes.get(&id)?;
            match self.action {
                Action::Pause => sandbox.pause(Pause { content, require_healthy: false }).await,
                Action::Resume => {
                    let connect =
                        Connect { timeout_seconds, content, size: Size::default(), on_timeout: None };
                    sandbox.connect(connect).await.map(drop)
                }
                Action::Extend => sandbox.amend(Amendment::Extension(timeout_seconds)).await,
                Action::Delete => sandbox.end(EndReason::Killed).await,
            }
        };
        let error = act.await.err().filter(|error| match error {
            Error::Paused(_) => false,
            Error::NotFound { ended: Some(EndReason::Moved(Some(_))), .. } => true,
            Error::NotFound { .. } => self.action != Action::Delete,
            _ => true,
        });
        Item { id, error: error.map(Into::into) }
    }

    async fn wait_for(&self, item: &mut Item) {
        let wait = async { await_pause(&self.api.sandboxes.get(&item.id)?, self.wait).await };
        item.error = wait.await.err();
    }

    async fn on_snapshots(&self, only_pending: bool) -> Result<Vec<Item>, Error> {
        let (wanted, mut after, mut items) =
            (Selection { sandbox: None, metadata: &self.metadata, only_pending }, None, Vec::new());
        loop {
            let page = self.api.sandboxes.checkpoints.list(wanted, after.as_deref(), PAGE).await?;
            let affected = page.iter().filter(|it| self.action == Action::Delete || it.expires_at.is_some());
            let actions: Vec<_> = affected.map(|it| self.on_snapshot(it)).collect();
            items.extend(stream::iter(actions).buffered(CONCURRENT_ACTIONS).collect::<Vec<_>>().await);
            match page.get(PAGE - 1) {
                Some(last) => after = last.place(),
                None => return Ok(items),
            }
        }
    }

    async fn on_snapshot(&self, shown: &Shown) -> Item {
        let (checkpoints, id) = (&self.api.sandboxes.checkpoints, shown.template.id.to_string());
        let outcome = match self.expires_at.filter(|_| self.action == Action::Extend) {
            Some(until) => checkpoints.postpone_expiry(shown, until).await,
            None => match checkpoints.delete(&id).await {
                Err(Error::Catalogue(UnknownName(_))) => Ok(()),
                outcome => outcome,
            },
        };
        Item { id, error: outcome.err().map(Into::into) }
    }
}
