//! Taking a request to a sandbox's node.
//!
//! That is nearly always the one that its ID names, or where it was last found. Failing that, the gateway asks a
//! scheduler, then the sandbox's deed, then every node. A paused sandbox whose node is away, full or draining is given
//! to another on the way.

use std::time::Duration;

use aenv_cluster::proto::PlaceRequest;
use aenv_cluster::wire::{Hint, Pause, Whereabouts};
use aenv_cluster::{CallError, Contact, State, node_number};
use aenv_registry_cache::MemberId;
use aenv_routing::Signed;
use aenv_routing::ids::Tag;
use axum::Json;
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use serde_json::json;

use crate::call::{Call, Reply};
use crate::dispatch::to_any;
use crate::failure::{Answer, Failure};
use crate::gateway::{Chosen, Gateway, no_node};

const SIGNER_PATIENCE: Duration = Duration::from_secs(10);
const MOST_HOPS: usize = 12;
const MOST_MOVES: usize = 3;
/// How many of the nodes that could have been told of a lost node's sandboxes are asked before all are.
const HEIRS: usize = 2;

pub async fn pass_on(gateway: &Gateway, id: &str, call: Call) -> Answer {
    let roster = gateway.roster();
    let makers = Tag::of_sandbox(id).map_or(&[][..], |tag| roster.tagged(tag));
    let home = gateway.homes.lock().get(id).cloned();
    let mut search = Search {
        gateway,
        id,
        call: &call,
        suspects: Vec::new(),
        stage: 0,
        has_moved: false,
        is_unplaced: false,
        asked: Vec::new(),
        unreached: Vec::new(),
        refused: Vec::new(),
    };
    let home = home.map(|home| roster.member(home.id).map_or(home, |member| member.contact()));
    let first = home
        .or_else(|| Some(makers.first()?.contact()))
        .filter(|it| gateway.state_of(it.id) != Some(State::Lost));
    search.suspects.extend(makers.iter().map(|maker| maker.id()).chain(first.as_ref().map(|node| node.id)));

    let (mut next, mut last_answer) = (first, None);
    for _ in 0..MOST_HOPS {
        let Some(node) = (if next.is_some() { next.take() } else { search.next().await? }) else { break };
        match gateway.forward(&node, &call).await {
            Ok(Reply { response, hint: Some(hint @ (Hint::Missing | Hint::Left)) }) => {
                search.has_moved |= hint == Hint::Left;
                last_answer = Some(response);
                search.asked.push(node.id);
            }
            Ok(Reply { response, hint: Some(hint) }) if would_resume_elsewhere(&call, &hint) => {
                let Some(other) = search.move_from(node).await else { return Ok(response) };
                (next, last_answer) = (Some(other), Some(response));
            }
            Ok(reply) => {
                match makers.first().is_some_and(|maker| maker.id() == node.id) {
                    true => drop(gateway.homes.lock().pop(id)),
                    false => drop(gateway.homes.lock().put(id.into(), node)),
                }
                return Ok(reply.response);
            }
            Err(CallError::Unreached { node, cause }) => search.unreached.push((node, cause)),
            Err(CallError::Cut { node, cause }) if is_safe_to_repeat(&call) => {
                search.unreached.push((node, cause))
            }
            Err(error) => return Err(error.into()),
        }
    }
    search.verdict(last_answer).await
}

/// Which sandbox a file URL is for, if it does not say.
pub async fn signer(gateway: &Gateway, signed: &Signed) -> Result<String, Failure> {
    let busy = |_| {
        Failure::new(
            StatusCode::TOO_MANY_REQUESTS,
            "too many URLs that name no sandbox are being looked into",
        )
    };
    let _turn =
        tokio::time::timeout(SIGNER_PATIENCE, gateway.signer_searches.acquire()).await.map_err(busy)?;
    let living: Vec<_> =
        gateway.roster().members().filter(|it| it.state != State::Lost).map(|it| it.contact()).collect();
    let mut answers: FuturesUnordered<_> =
        living.iter().map(|node| gateway.nodes.signer(node, signed)).collect();
    let mut failure = Failure::new(StatusCode::UNAUTHORIZED, "the signature is not that of any sandbox");
    while let Some(answer) = answers.next().await {
        match answer {
            Ok(Some(id)) => return Ok(id),
            Ok(None) => {}
            Err(error) => failure = error.into(),
        }
    }
    Err(failure)
}

fn would_resume_elsewhere(call: &Call, hint: &Hint) -> bool {
    *hint == Hint::Refused || (*hint == Hint::Incompatible && !call.uri.path().ends_with("/rollback"))
}

fn is_safe_to_repeat(call: &Call) -> bool {
    let sets_a_time = ["/connect", "/timeout", "/refreshes"].iter().any(|end| call.uri.path().ends_with(end));
    call.is_for_api && (sets_a_time || [Method::GET, Method::DELETE].contains(&call.method))
}

struct Search<'a> {
    gateway: &'a Gateway,
    id: &'a str,
    call: &'a Call,
    /// Nodes that have had it, or may have.
    suspects: Vec<MemberId>,
    /// 1 once a scheduler has been asked, and 2 once all nodes have.
    stage: u8,
    has_moved: bool,
    /// A scheduler has said that it knows nothing of it.
    is_unplaced: bool,
    /// Each that has said that it does not have it, as often as it has.
    asked: Vec<MemberId>,
    unreached: Vec<(MemberId, String)>,
    /// Those that have it and will not resume it.
    refused: Vec<MemberId>,
}

impl Search<'_> {
    async fn next(&mut self) -> Result<Option<Contact>, Failure> {
        let (gateway, id, roster) = (self.gateway, self.id, self.gateway.roster());
        if Tag::of_sandbox(id).is_none() {
            return Ok(None);
        }
        if self.stage == 0 {
            self.stage = 1;
            let located = gateway.schedulers.locate(id).await;
            self.is_unplaced = matches!(located, Ok(None)) && roster.members().next().is_some();
            self.suspects.extend(located.ok().flatten());
        }
        if let Some(node) = self.suspects.iter().rev().find_map(|node| self.worth_asking(*node, 1)) {
            return Ok(Some(node));
        }
        // A stranger who makes up IDs is not to cost the store anything.
        if self.is_unplaced && self.suspects.is_empty() && !self.call.is_for_api {
            return Ok(None);
        }
        let away: Vec<_> = self.unreached.iter().map(|(node, _)| *node).collect();
        match gateway.ask_any(&away, |node| async move { gateway.nodes.whereabouts(&node, id).await }).await?
        {
            Whereabouts::HeldBy(holder) => {
                self.suspects = vec![holder];
                Ok(self.worth_asking(holder, 2))
            }
            Whereabouts::Offered { keeper, pause } => {
                match keeper.and_then(|node| self.worth_asking(node, 2)) {
                    Some(keeper) => Ok(Some(keeper)),
                    None => self.find_keeper(pause).await.map(Some),
                }
            }
            Whereabouts::NoDeed => {
                let lost = self.suspects.iter().filter(|node| gateway.state_of(**node) == Some(State::Lost));
                let mut heirs = lost.flat_map(|node| roster.ranked(&node.0).into_iter().take(HEIRS));
                if let Some(heir) = heirs.find_map(|heir| self.worth_asking(heir.id, 1)) {
                    return Ok(Some(heir));
                }
                if !self.call.is_for_api || self.stage == 2 || self.silent_suspect().is_some() {
                    return Ok(None);
                }
                self.stage = 2;
                let answers =
                    gateway.ask_all(|node| async move { gateway.nodes.knows(&node, id).await }).await;
                if let Some((member, _)) = answers.iter().find(|(_, knows)| matches!(knows, Ok(true))) {
                    return Ok(Some(member.contact()));
                }
                // It ended on a node that cannot say why, so that may well have been the node's doing.
                if self.has_moved {
                    let silent =
                        answers.into_iter().filter_map(|(it, knows)| Some((it.id(), knows.err()?.cause())));
                    self.unreached.extend(silent);
                    self.suspects.extend(self.unreached.iter().map(|(node, _)| *node));
                    self.suspects
                        .extend(roster.members().filter(|it| it.state == State::Lost).map(|it| it.id()));
                }
                Ok(None)
            }
        }
    }

    /// One that the deed names is asked twice, since the sandbox may have come back to it.
    fn worth_asking(&self, node: MemberId, times: usize) -> Option<Contact> {
        let is_spent = self.asked.iter().filter(|it| **it == node).count() >= times
            || self.unreached.iter().any(|(it, _)| *it == node);
        self.gateway
            .roster()
            .member(node)
            .filter(|it| !is_spent && it.state != State::Lost)
            .map(|it| it.contact())
    }

    /// Gives a paused sandbox to a node that has room, if there is one. Returns where to try next.
    async fn move_from(&mut self, keeper: Contact) -> Option<Contact> {
        let (nodes, id) = (&self.gateway.nodes, self.id);
        self.refused.push(keeper.id);
        if self.refused.len() > MOST_MOVES {
            return None;
        }
        let pause = match nodes.await_offer(&keeper, id).await {
            Ok(pause) => pause,
            // It has been resumed or moved meanwhile, and the keeper will say which.
            Err(CallError::Refused { status, .. }) if status.is_client_error() => return Some(keeper),
            Err(_) => return None,
        };
        let chosen = self.gateway.choose(&self.wish(pause)).await;
        let is_draining = self.gateway.state_of(keeper.id) == Some(State::Draining);
        let Chosen { node, .. } = chosen.filter(|it| is_draining || !it.is_last_resort)?;
        let adopted = nodes.adopt(&node, id).await;
        _ = nodes.recheck(&keeper, id).await;
        Some(if adopted.is_ok() { node } else { keeper })
    }

    /// For one whose keeper is away. Any node is better than none.
    async fn find_keeper(&mut self, pause: Pause) -> Result<Contact, Failure> {
        let mut failure = no_node();
        for _ in 0..MOST_MOVES {
            let wish = self.wish(pause);
            let chosen = self.gateway.choose(&wish).await.or_else(|| self.gateway.choose_blindly(&wish));
            let Some(Chosen { node, .. }) = chosen else { break };
            match self.gateway.nodes.adopt(&node, self.id).await {
                // If another has taken it, this one will say so, and the search goes on.
                Ok(()) | Err(CallError::Refused { status: StatusCode::NOT_FOUND, .. }) => return Ok(node),
                Err(error) => {
                    self.refused.push(node.id);
                    failure = error.into();
                }
            }
        }
        Err(failure)
    }

    fn wish(&self, pause: Pause) -> PlaceRequest {
        let avoided = self.refused.iter().chain(self.unreached.iter().map(|(node, _)| node));
        PlaceRequest {
            ignores_memory: self.call.is_for_api && self.call.json()["memory"] == false,
            is_idle: self.call.is_for_api && self.call.method != Method::POST,
            avoid: avoided.copied().map(node_number).collect(),
            ..pause.wish()
        }
    }

    fn silent_suspect(&self) -> Option<&(MemberId, String)> {
        let is_hoped_for =
            |node| self.suspects.contains(node) && self.gateway.state_of(*node) != Some(State::Lost);
        self.unreached.iter().find(|(node, _)| is_hoped_for(node))
    }

    /// What to say when no node has taken the request.
    async fn verdict(self, last_answer: Option<Response>) -> Answer {
        let Self { gateway, id, call, .. } = self;
        if let Some((node, cause)) = self.silent_suspect() {
            let node = gateway.name_of(*node);
            return Err(Failure::unavailable(format!(
                "the sandbox's node, {node}, does not answer: {cause}"
            )));
        }
        let status = if call.is_for_api { StatusCode::NOT_FOUND } else { StatusCode::BAD_GATEWAY };
        let Some(lost) = self.suspects.iter().find(|node| gateway.state_of(**node) == Some(State::Lost))
        else {
            return match last_answer {
                Some(response) => Ok(response),
                None if call.is_for_api => to_any(gateway, call).await,
                None => Err(Failure::new(status, format!("the sandbox {id:.64} was not found"))),
            };
        };
        // No scheduler had heard of it, so nothing more is known.
        let why = format!(
            "its node, {}, was lost, and with it the reason if it had ended before",
            gateway.name_of(*lost)
        );
        if call.is_for_api && call.method == Method::GET && call.uri.path().ends_with("/outcome") {
            let outcome = json!({
                "sandboxID": id, "state": "ended", "reason": "node_lost", "platformFault": true, "message": why,
                "startedAt": null, "endedAt": null, "storageStallMs": 0, "pausedByNode": false, "vmmUnresponsive": false,
                "metadata": {},
            });
            return Ok(Json(outcome).into_response());
        }
        let mut error = Failure::new(status, format!("the sandbox {id} was not found: {why}")).json();
        (error["reason"], error["platformFault"]) = ("node_lost".into(), true.into());
        Ok((status, Json(error)).into_response())
    }
}
