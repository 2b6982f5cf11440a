//! Acting on nodes that have gone.
//!
//! A node whose lease has run out, and that is silent too, first has its durable paused sandboxes given to others. If
//! it stays away it is given up: it is fenced in the store, and the rest of its sandboxes are recorded as lost. Each step
//! is safe to repeat, and to take at the wrong time or twice at once, since the store decides.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_cluster::proto::PlaceRequest;
use aenv_cluster::wire::{Casualty, Whereabouts};
use aenv_cluster::{CallError, Contact, Member, Roster, State, node_id, node_number};
use aenv_registry_cache::{Catalogue, Deed, MemberId, SnapshotId, describe, gc};
use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::task::JoinHandle;

use crate::directory::SandboxId;
use crate::fleet::Entry;
use crate::{Error, Scheduler};

const INTERVAL: Duration = Duration::from_millis(500);
const RETRY_DELAY: Duration = Duration::from_secs(2);
const CONCURRENT_CALLS: usize = 32;
const WITNESSES: usize = 5;

pub async fn run(scheduler: Arc<Scheduler>) {
    let mut watched = HashMap::<MemberId, JoinHandle<()>>::new();
    loop {
        tokio::time::sleep(INTERVAL).await;
        let (roster, doubles) = (scheduler.roster.borrow().clone(), scheduler.fleet.lock().take_doubles());
        let is_steward = roster.schedulers().next() == Some(&scheduler.id);
        let is_away = |id| is_steward && roster.member(id).is_some_and(|member| member.state == State::Away);
        watched.extract_if(|id, _| !is_away(*id)).for_each(|(_, task)| task.abort());
        for member in roster.members().filter(|member| is_away(member.id())) {
            watched
                .entry(member.id())
                .or_insert_with(|| tokio::spawn(watch(scheduler.clone(), member.clone())));
        }
        if is_steward && !doubles.is_empty() {
            let sides =
                doubles.into_iter().flat_map(|(id, nodes)| nodes.map(|node| (text(&id), node_id(node))));
            let sides = sides.filter_map(|(id, node)| Some((id, roster.member(node)?.contact()))).collect();
            tokio::spawn(recheck(scheduler.clone(), sides));
        }
    }
}

/// Of two nodes that list a sandbox, the store will tell one to let go.
async fn recheck(scheduler: Arc<Scheduler>, sides: Vec<(String, Contact)>) {
    let nodes = &scheduler.nodes;
    let ask = |(id, node): (String, Contact)| async move { drop(nodes.recheck(&node, &id).await) };
    stream::iter(sides).for_each_concurrent(CONCURRENT_CALLS, ask).await;
}

/// Ends when the node has been given up. It is aborted if the node returns.
async fn watch(scheduler: Arc<Scheduler>, member: Arc<Member>) {
    let (name, mut silent_since, mut last_problem) = (&member.registration.name, Instant::now(), None);
    tracing::warn!(name, id = %member.id(), "a node is away");
    let mut is_handed_over = false;
    loop {
        let step = async {
            // Being cut off from etcd is no reason to lose a sandbox.
            if scheduler.is_heard(&member).await {
                (silent_since, is_handed_over) = (Instant::now(), false);
            } else if silent_since.elapsed() >= scheduler.settings.give_up_after
                && scheduler.may_give_up(&member).await?
            {
                return scheduler.give_up(&member).await.map(|()| true);
            } else if !is_handed_over {
                scheduler.hand_over(&member).await?;
                is_handed_over = true;
            }
            Ok(false)
        };
        match step.await {
            Ok(true) => return tracing::error!(name, id = %member.id(), "a node has been given up"),
            Ok(false) => tokio::time::sleep(INTERVAL).await,
            Err(error) => {
                let problem = describe(&error);
                if last_problem.replace(problem.clone()).as_ref() != Some(&problem) {
                    tracing::warn!(name, error = problem, "what a node has left must wait");
                }
                tokio::time::sleep(RETRY_DELAY).await;
            }
        }
    }
}

impl Scheduler {
    async fn is_heard(&self, member: &Member) -> bool {
        let (number, lease) = (node_number(member.id()), self.settings.cluster.lease);
        let has_reported =
            self.fleet.lock().nodes.get(&number).is_some_and(|it| it.is_heard(Instant::now(), lease));
        has_reported || self.nodes.status(&member.contact()).await.is_ok()
    }

    /// If most nodes seem to be away, the fault is more likely here or in the network, unless an operator has drained it.
    async fn may_give_up(&self, member: &Member) -> Result<bool, Error> {
        let roster = self.roster.borrow().clone();
        let away = roster.members().filter(|it| it.state == State::Away).count();
        let are_few = away <= roster.members().filter(|it| it.is_alive()).count();
        Ok((are_few || self.etcd.is_draining(member.id()).await?) && !self.etcd.is_alive(member.id()).await?)
    }

    async fn hand_over(&self, member: &Member) -> Result<(), Error> {
        let (roster, sandboxes) =
            (self.roster.borrow().clone(), self.fleet.lock().sandboxes_of(node_number(member.id())));
        let offered: Vec<_> =
            sandboxes.iter().filter(|(_, it)| it.is_offered).map(|(id, _)| text(id)).collect();
        let roster = &roster;
        let hand_over = |id: String| async move {
            let witness =
                roster.ranked(id.as_bytes()).into_iter().next().ok_or(aenv_cluster::Error::NoNode)?;
            match self.nodes.whereabouts(&witness, &id).await? {
                Whereabouts::Offered { keeper, pause } if keeper == Some(member.id()) => {
                    self.rehome(&id, pause.snapshot).await
                }
                _ => Ok(()),
            }
        };
        stream::iter(offered).map(Ok).try_for_each_concurrent(CONCURRENT_CALLS, hand_over).await
    }

    async fn give_up(&self, member: &Member) -> Result<(), Error> {
        let (id, roster) = (member.id(), self.roster.borrow().clone());
        self.check_store(&roster).await?;
        // One that was on offer is no casualty: it still has its deed, or was ended by whoever took it.
        let known =
            self.fleet.lock().sandboxes_of(node_number(id)).into_iter().filter(|(_, it)| !it.is_offered);
        let casualty = |(id, entry): (SandboxId, Entry)| {
            let started_at = Timestamp::from_millisecond(entry.started_at_ms).unwrap_or_default();
            let metadata = serde_json::from_str(&entry.metadata).unwrap_or_default();
            (text(&id), Casualty { id: text(&id), started_at, metadata })
        };
        let (casualties, kept) =
            (Mutex::new(known.map(casualty).collect::<HashMap<_, _>>()), Mutex::new(Vec::new()));
        let sort_out = |deed: Deed, is_void: bool| {
            if is_void {
                casualties.lock().entry(deed.sandbox.clone()).or_insert_with(|| Casualty::of(&deed));
            } else {
                casualties.lock().remove(&deed.sandbox);
                kept.lock().extend((deed.keeper == Some(id)).then_some((deed.sandbox, deed.snapshot)));
            }
        };
        gc::fence_node(&self.store, id, &sort_out).await?;

        let casualties: Vec<_> = casualties.into_inner().into_values().collect();
        let mut recorded = Err(Error::from(aenv_cluster::Error::NoNode));
        for heir in roster.ranked(&id.0).into_iter().take(WITNESSES) {
            recorded = self.nodes.record_casualties(&heir, &casualties).await.map_err(Error::from);
            if recorded.is_ok() {
                break;
            }
        }
        recorded?;

        let rehome =
            |(sandbox, snapshot): (String, SnapshotId)| async move { self.rehome(&sandbox, snapshot).await };
        stream::iter(kept.into_inner()).map(Ok).try_for_each_concurrent(CONCURRENT_CALLS, rehome).await?;
        Ok(self.etcd.mark_lost(&member.registration).await?)
    }

    /// Or the node would be taken for fenced, and would not be.
    async fn check_store(&self, roster: &Roster) -> Result<(), Error> {
        let catalogue = Catalogue::new(self.store.clone());
        for witness in roster.ranked(b"").into_iter().take(WITNESSES) {
            match catalogue.check_presence(witness.id).await {
                Err(aenv_registry_cache::Error::Missing { .. }) => {}
                found => return Ok(found?),
            }
        }
        Err(Error::OtherStore)
    }

    /// A node that cannot resume it will do if no other will, so that it is still listed.
    async fn rehome(&self, sandbox: &str, snapshot: SnapshotId) -> Result<(), Error> {
        let (mut avoid, mut outcome) = (HashSet::new(), Err(aenv_cluster::Error::NoNode.into()));
        for ignores_memory in [false, false, true, true] {
            let (template, avoided) = (snapshot.to_string(), avoid.iter().copied().collect());
            let wish = PlaceRequest {
                template,
                ignores_memory,
                avoid: avoided,
                is_idle: true,
                ..Default::default()
            };
            let Some(choice) = self.choose(wish).await.pop() else { continue };
            avoid.insert(choice.node);
            outcome = match self.nodes.adopt(&choice.into(), sandbox).await {
                // Someone else has taken it.
                Err(CallError::Refused { status, .. }) if status == 404 => return Ok(()),
                Err(error) => Err(error.into()),
                Ok(()) => return Ok(()),
            };
        }
        outcome
    }
}

fn text(id: &[u8]) -> String {
    String::from_utf8_lossy(id).into_owned()
}
