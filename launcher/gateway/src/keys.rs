//! API keys. Nodes check them; the gateway asks one first, so that a stranger cannot make it ask them all.

use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_cluster::wire::KeyRights;
use aenv_routing::offered_key;
use axum::http::{HeaderMap, StatusCode};

use crate::call::Call;
use crate::dispatch::to_any;
use crate::failure::{Answer, Failure};
use crate::gateway::Gateway;

const KEEP_ACCEPTED: Duration = Duration::from_secs(30);

/// It may let a key through that has just been revoked, for the node to refuse.
pub async fn require(gateway: &Gateway, headers: &HeaderMap) -> Result<(), Failure> {
    let accepted_at =
        offered_key(headers).and_then(|key| gateway.keys.lock().get(&blake3::hash(key)).copied());
    if accepted_at.is_some_and(|at| at.elapsed() < KEEP_ACCEPTED) {
        Ok(())
    } else {
        rights(gateway, headers).await.map(drop)
    }
}

/// As a node says now.
pub async fn rights(gateway: &Gateway, headers: &HeaderMap) -> Result<KeyRights, Failure> {
    let refusal = |message| Failure::new(StatusCode::UNAUTHORIZED, message);
    let key = offered_key(headers)
        .ok_or_else(|| refusal("the request has no API key; send it as the header X-API-Key"))?;
    let rights =
        gateway.ask_any(&[], |node| async move { gateway.nodes.check_key(&node, key).await }).await?;
    let rights = rights.ok_or_else(|| {
        refusal("the API key is wrong or revoked; the cluster's own is its nodes' AENV_API_KEY")
    })?;
    gateway.keys.lock().put(blake3::hash(key), Instant::now());
    Ok(rights)
}

/// Answers once every node that can be reached has heard of the change.
pub async fn change(gateway: Arc<Gateway>, call: Call) -> Answer {
    let change = async move {
        let response = to_any(&gateway, &call).await?;
        if response.status().is_success() {
            let nodes = &gateway.nodes;
            gateway.ask_all(|node| async move { nodes.reload_keys(&node).await }).await;
        }
        Ok(response)
    };
    tokio::spawn(change).await.expect("it does not panic")
}
