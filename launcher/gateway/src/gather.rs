//! Asking every node.

use std::sync::Arc;
use std::time::Duration;

use aenv_cluster::wire::{self, Scope};
use aenv_cluster::{CallError, Contact, Member, State};
use axum::body::to_bytes;
use axum::http::response::Parts;
use axum::http::{HeaderValue, StatusCode};
use axum::response::Response;
use futures::{StreamExt, stream};
use serde_json::Value;
use tokio::time::{Instant, sleep};

use crate::call::Call;
use crate::failure::Failure;
use crate::gateway::Gateway;

const CONCURRENT_NODES: usize = 256;
const RETRY_DELAY: Duration = Duration::from_millis(250);

/// A node's successful answer.
pub struct Part {
    pub head: Parts,
    pub body: Value,
}

impl Part {
    pub async fn of(response: Response) -> Result<Self, Failure> {
        let (head, body) = response.into_parts();
        let bytes = to_bytes(body, usize::MAX).await;
        let bytes =
            bytes.map_err(|error| Failure::unavailable(format!("a node's answer was cut short: {error}")))?;
        let body: Value = serde_json::from_slice(&bytes).unwrap_or_default();
        match head.status.is_success() {
            true => Ok(Self { head, body }),
            false => Err(Failure::new(head.status, body["message"].as_str().unwrap_or_default())),
        }
    }
}

impl Gateway {
    /// Each that has not been given up, in the order of their IDs.
    pub async fn ask_all<T, F: Future<Output = T>>(
        &self,
        ask: impl Fn(Contact) -> F,
    ) -> Vec<(Arc<Member>, T)> {
        let members: Vec<_> = self.roster().members().filter(|it| it.state != State::Lost).cloned().collect();
        let asked: Vec<_> = members.iter().map(|member| ask(member.contact())).collect();
        members
            .into_iter()
            .zip(stream::iter(asked).buffered(CONCURRENT_NODES).collect::<Vec<_>>().await)
            .collect()
    }

    /// How often to gather what all nodes have. A sandbox that is changing nodes can pass between two of their answers.
    pub fn rounds(&self) -> usize {
        1 + usize::from(self.roster().members().any(|it| matches!(it.state, State::Draining | State::Away)))
    }

    /// Has each node do its own part of a call that is safe to repeat. A refusal that is the client's fault is returned alone.
    pub async fn gather(&self, call: &Call) -> Result<Vec<(Arc<Member>, Result<Part, Failure>)>, Failure> {
        let call = &scoped(call, Scope::Node);
        let parts = self.ask_all(|node| async move { self.insist(&node, call).await }).await;
        let failures = || parts.iter().filter_map(|(_, part)| part.as_ref().err());
        match failures().find(|it| it.status.is_client_error() && it.status != StatusCode::TOO_MANY_REQUESTS)
        {
            Some(refusal) => Err(refusal.clone()),
            None if failures().count() == parts.len() => {
                Err(failures().next().cloned().unwrap_or_else(crate::gateway::no_node))
            }
            None => Ok(parts),
        }
    }

    /// A node that is in the roster as alive is either restarting, or about to be seen as away. Either is worth the wait.
    async fn insist(&self, node: &Contact, call: &Call) -> Result<Part, Failure> {
        let deadline = Instant::now() + self.lease * 3 / 2;
        loop {
            match self.forward(node, call).await {
                Ok(reply) => return Part::of(reply.response).await,
                Err(CallError::Unreached { .. } | CallError::Cut { .. })
                    if matches!(self.state_of(node.id), Some(State::Ready | State::Draining))
                        && Instant::now() < deadline =>
                {
                    sleep(RETRY_DELAY).await
                }
                Err(error) => return Err(error.into()),
            }
        }
    }
}

pub fn scoped(call: &Call, scope: Scope) -> Call {
    let mut call = call.clone();
    call.headers.insert(wire::SCOPE, HeaderValue::from_static(scope.name()));
    call
}
