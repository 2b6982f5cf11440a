//! Whole jobs: each node does its own part, and then one does the snapshots in the store.

use std::collections::BTreeMap;
use std::sync::Arc;

use aenv_cluster::wire::Scope;
use axum::Json;
use axum::http::{Method, StatusCode};
use axum::response::IntoResponse;
use futures::{StreamExt, stream};
use serde_json::{Value, json};

use crate::call::Call;
use crate::dispatch::to_any;
use crate::failure::Answer;
use crate::gateway::Gateway;
use crate::gather::{Part, scoped};
use crate::sandbox;

const CONCURRENT_RETRIES: usize = 32;
/// A node's own, if a job names no time.
const DEFAULT_TIMEOUT_SECONDS: u32 = 300;

/// By ID, each with its error or null.
type Items = BTreeMap<String, Value>;

/// It goes on if the client leaves.
pub async fn act(gateway: Arc<Gateway>, action: String, call: Call) -> Answer {
    tokio::spawn(async move { act_everywhere(&gateway, &action, &call).await })
        .await
        .expect("it does not panic")
}

async fn act_everywhere(gateway: &Gateway, action: &str, call: &Call) -> Answer {
    let (mut sandboxes, mut snapshots, mut silent) = (Items::new(), Items::new(), Vec::new());
    for _ in 0..gateway.rounds() {
        silent.clear();
        for (member, part) in gateway.gather(call).await? {
            match part {
                Ok(Part { body, .. }) => {
                    add(&mut sandboxes, &body["sandboxes"]);
                    add(&mut snapshots, &body["snapshots"]);
                }
                Err(failure) => silent.push(json!({ "id": member.id(), "error": failure.json() })),
            }
        }
    }

    // Its node is full or draining, or has passed it on, so another may do it.
    let is_worth_retrying =
        |error: &Value| error["code"] == 429 || error["code"] == 503 || error["reason"] == "moved";
    let retries: Vec<_> = sandboxes
        .iter_mut()
        .filter(|(_, error)| is_worth_retrying(error))
        .map(|(id, error)| async move {
            *error = act_alone(gateway, action, call, id).await;
        })
        .collect();
    stream::iter(retries).buffer_unordered(CONCURRENT_RETRIES).count().await;

    if ["extend", "delete"].contains(&action) {
        let mut stored = Part::of(to_any(gateway, &scoped(call, Scope::Store)).await?).await;
        if let Err(failure) = &mut stored {
            failure.message = format!("{} sandboxes were dealt with; {}", sandboxes.len(), failure.message);
        }
        add(&mut snapshots, &stored?.body["snapshots"]);
    }
    let failed =
        sandboxes.values().chain(snapshots.values()).filter(|error| !error.is_null()).count() + silent.len();
    let list = |items: Items| -> Vec<_> {
        let item = |(id, error): (_, Value)| {
            if error.is_null() { json!({ "id": id }) } else { json!({ "id": id, "error": error }) }
        };
        items.into_iter().map(item).collect()
    };
    let report = json!({ "sandboxes": list(sandboxes), "snapshots": list(snapshots), "nodes": silent, "failed": failed });
    Ok(Json(report).into_response())
}

/// One node's success outweighs the error of another that no longer had it.
fn add(items: &mut Items, reported: &Value) {
    for item in reported.as_array().into_iter().flatten() {
        let error = items
            .entry(item["id"].as_str().unwrap_or_default().into())
            .or_insert_with(|| item["error"].clone());
        if item["error"].is_null() {
            *error = Value::Null;
        }
    }
}

/// Returns its error, or null.
async fn act_alone(gateway: &Gateway, action: &str, job: &Call, id: &str) -> Value {
    let (wish, query) = (job.json(), job.uri.query().unwrap_or_default());
    let timeout = wish["timeout"].as_u64().unwrap_or(DEFAULT_TIMEOUT_SECONDS.into());
    let (method, end, body, as_good) = match action {
        "pause" => (Method::POST, "/pause", json!({ "memory": wish["memory"] }), Some(StatusCode::CONFLICT)),
        "resume" => (Method::POST, "/connect", json!({ "memory": wish["memory"], "timeout": timeout }), None),
        "extend" => (Method::POST, "/refreshes", json!({ "duration": timeout }), Some(StatusCode::CONFLICT)),
        _ => (Method::DELETE, "", json!({}), Some(StatusCode::NOT_FOUND)),
    };
    let uri = format!("/sandboxes/{id}{end}?{query}").parse().unwrap_or_default();
    match async { Part::of(sandbox::pass_on(gateway, id, job.with(method, uri, &body)).await?).await }.await {
        Err(failure) if Some(failure.status) != as_good => failure.json(),
        _ => Value::Null,
    }
}
