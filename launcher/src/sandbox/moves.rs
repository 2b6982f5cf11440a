//! Sandboxes that come from other nodes of a cluster, or go to them.

use std::sync::Arc;

use aenv_cluster::proto::PlaceRequest;
use aenv_cluster::wire::{Casualty, Whereabouts};
use aenv_cluster::{CallError, Contact, node_number};
use aenv_registry_cache::{SnapshotId, describe};
use futures::FutureExt;
use futures::future::join_all;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::lifecycle::Lifecycle;
use super::origin::Origin;
use super::record::Spec;
use super::{Content, DEED_RETRY_DELAY, EndReason, Outcome, Publication, Record, Sandbox, Sandboxes, is_id};
use crate::error::{Error, Result};
use crate::records;

/// What another node needs to start a child of a fork.
#[derive(Clone, Serialize, Deserialize)]
pub struct Child {
    pub(super) spec: Spec,
    pub(super) snapshot: SnapshotId,
    pub(super) content: Content,
}

/// A child of a fork.
pub enum Born {
    Here(Sandbox),
    Elsewhere(Contact, Arc<Record>),
}

impl Born {
    pub fn record(&self) -> Arc<Record> {
        match self {
            Self::Here(sandbox) => sandbox.view().record,
            Self::Elsewhere(_, record) => record.clone(),
        }
    }
}

impl Sandboxes {
    /// Makes this node the keeper of a sandbox that is on offer.
    pub async fn adopt(self: &Arc<Self>, id: &str) -> Result<()> {
        if let Ok(sandbox) = self.get(id)
            && self.unless_taken(sandbox).await.is_ok()
        {
            return Ok(());
        }
        let _only_one = self.adopting.lock().await;
        if self.has(id) || !is_id(id) {
            return self.get(id).map(drop);
        }
        // On the disk before the deed names this node, or after a power cut no node would list it.
        let noted = &Mutex::new(None);
        let note = |mut record: Record| async move {
            self.save(&mut record)?;
            self.sync(id).await?;
            Ok(noted.lock().insert(record).clone())
        };
        let (kept, noted) = (self.node.deeds.keep(id, note).await, noted.lock().take());
        match (kept, noted) {
            (Ok(Some(record)), _) => Lifecycle::adopt(self, record).await,
            // The write may have been made all the same. Its task looks at the deed at once, and lets go if not.
            (Err(error), Some(record)) => {
                Lifecycle::adopt(self, Record { publication: Publication::Offering, ..record }).await;
                return Err(error);
            }
            (failed, _) => {
                _ = records::remove(&self.records.join(id));
                return Err(failed.err().unwrap_or(Error::NotFound { id: id.into(), ended: None }));
            }
        }
        Ok(())
    }

    /// For a sandbox that this node was offering when it was given up. If the offer was not made, the deed is left over.
    pub(super) async fn settle_void_offer(self: Arc<Self>, record: Record) {
        loop {
            match self.node.deeds.whereabouts(&record.id).await {
                Ok(Whereabouts::HeldBy(node)) if node == self.node.deeds.node() && !self.has(&record.id) => {
                    break;
                }
                Ok(_) => return,
                Err(_) => tokio::time::sleep(DEED_RETRY_DELAY).await,
            }
        }
        crate::metrics::count_end(&EndReason::Lost);
        self.outcomes.put(&record.id, Outcome::new(&record, EndReason::Lost));
        self.give_up_deed(record.id).await;
    }

    pub fn record_casualty(&self, Casualty { id, started_at, metadata }: Casualty) {
        if !self.outcomes.get(&id).is_some_and(|it| it.is_final()) && !self.has(&id) {
            crate::metrics::count_end(&EndReason::Lost);
            self.outcomes
                .put(&id, Outcome { started_at: Some(started_at), metadata, ..Outcome::without_record(&id) });
        }
    }

    pub async fn start_child(self: &Arc<Self>, Child { spec, snapshot, content }: Child) -> Result<Sandbox> {
        let node = self.node.clone();
        let plan = async move {
            Origin::of(&node, snapshot, content, spec.shape).await.map(|origin| (spec, origin))
        };
        self.start_apart(plan).await
    }

    /// Starts each where the scheduler says. Those that another node does not take start here.
    pub(super) async fn start_children(
        self: &Arc<Self>,
        child: Child,
        places: Vec<Option<Contact>>,
    ) -> Result<Vec<Result<Born>>> {
        let (node, Child { spec, snapshot, content }) = (&self.node, &child);
        let origin = Origin::of(node, *snapshot, *content, spec.shape).await;
        let (origin, durable) = (origin?, node.blockd.await_durable(*snapshot).map(|it| it.is_ok()).shared());
        let start = |place: Option<Contact>| {
            let (durable, origin, child) = (durable.clone(), origin.clone(), &child);
            async move {
                if let Some((other, ties)) = place.zip(node.cluster.as_ref())
                    && durable.await
                {
                    match ties.nodes.start_child(&other, child).await {
                        Ok(record) => return Ok(Born::Elsewhere(other, record)),
                        // It may have started all the same.
                        Err(error @ CallError::Cut { .. }) => return Err(error.into()),
                        Err(error) => tracing::info!(error = describe(&error), "a child starts here instead"),
                    }
                }
                self.start(child.spec.clone(), origin).await.map(Born::Here)
            }
        };
        Ok(join_all(places.into_iter().map(start)).await)
    }

    /// Kills a new child whose ID nobody stayed to hear.
    pub(super) fn abandon(&self, child: Born) {
        match (child, &self.node.cluster) {
            (Born::Here(sandbox), _) => sandbox.abandon(),
            (Born::Elsewhere(other, record), ties) => {
                let nodes = ties.as_ref().map(|ties| ties.nodes.clone());
                tokio::spawn(async move { nodes?.end(&other, &record.id).await.ok() });
            }
        }
    }

    /// `None` is this node.
    pub(super) async fn places_for(
        &self,
        Child { spec, content, .. }: &Child,
        count: usize,
    ) -> Vec<Option<Contact>> {
        let me = node_number(self.node.deeds.node());
        let wish = PlaceRequest {
            template: spec.template_id.to_string(),
            ignores_memory: *content == Content::DiskOnly,
            holder: Some(me),
            count: count as u32,
            memory_mib: spec.shape.memory_mib,
            ..Default::default()
        };
        let choices = match &self.node.cluster {
            Some(ties) => ties.schedulers.place(wish).await.unwrap_or_default(),
            None => Vec::new(),
        };
        let others = choices.into_iter().map(|it| (it.node != me && !it.is_last_resort).then(|| it.into()));
        others.chain(std::iter::repeat(None)).take(count).collect()
    }
}

/// What becomes of a record from before the node was given up. `None` if it is still good.
pub(super) fn void_reason(record: &Record) -> Option<EndReason> {
    match record.publication {
        Publication::Offered => None,
        // Its offer was either made, and the cluster has it, or it was lost with its deed.
        Publication::Offering => Some(EndReason::Moved(None)),
        _ => Some(EndReason::Lost),
    }
}
