//! What gateways, schedulers and other nodes ask of this one. [`aenv_cluster::Nodes`] says what each means.

use std::sync::Arc;

use aenv_cluster::wire::{Casualty, KeyRights, NodeStatus, Pause, Whereabouts};
use aenv_registry_cache::SnapshotId;
use aenv_routing::{Signed, offered_key};
use axum::extract::{DefaultBodyLimit, State};
use axum::http::HeaderMap;
use axum::routing::post;
use axum::{Json, Router};

use crate::api::Api;
use crate::api::error::ApiError;
use crate::error::Error;
use crate::sandbox::{Child, EndReason, Record, is_id};

type Here = State<Arc<Api>>;
type Answer<T> = Result<Json<T>, ApiError>;

pub fn routes() -> Router<Arc<Api>> {
    Router::new()
        .route("/status", post(status))
        .route("/key", post(check_key))
        .route("/reload-keys", post(reload_keys))
        .route("/reload-drain", post(reload_drain))
        .route("/knows", post(knows))
        .route("/signer", post(signer))
        .route("/whereabouts", post(whereabouts))
        .route("/await-offer", post(await_offer))
        .route("/adopt", post(adopt))
        .route("/recheck", post(recheck))
        .route("/end", post(end))
        .route("/publish", post(publish))
        .route("/casualties", post(record_casualties))
        .route("/child", post(start_child))
        .layer(DefaultBodyLimit::disable())
}

async fn status(State(api): Here) -> Json<NodeStatus> {
    Json(super::status(&api))
}

async fn check_key(State(api): Here, headers: HeaderMap) -> Json<Option<KeyRights>> {
    let key = offered_key(&headers).filter(|key| api.keys.accepts(key));
    Json(key.map(|key| KeyRights { may_manage: api.keys.may_manage(key) }))
}

async fn reload_keys(State(api): Here) -> Answer<()> {
    Ok(Json(api.keys.reload().await.map_err(Error::from)?))
}

async fn reload_drain(State(api): Here) -> Answer<()> {
    let node = api.sandboxes.node();
    let ties = node.cluster.as_ref().expect("only a member has these routes");
    Ok(Json(ties.reload_drain(node.deeds.node()).await.map_err(Error::from)?))
}

async fn knows(State(api): Here, Json(id): Json<String>) -> Json<bool> {
    Json(!api.sandboxes.get(&id).is_err_and(|error| error.is_missing()))
}

async fn signer(State(api): Here, Json(signed): Json<Signed>) -> Json<Option<String>> {
    let found = api.sandboxes.list().into_iter().find(|view| signed.is_by(&view.record.token));
    Json(found.map(|view| view.record.id.clone()))
}

async fn whereabouts(State(api): Here, Json(id): Json<String>) -> Answer<Whereabouts> {
    Ok(Json(if is_id(&id) {
        api.sandboxes.node().deeds.whereabouts(&id).await?
    } else {
        Whereabouts::NoDeed
    }))
}

async fn await_offer(State(api): Here, Json(id): Json<String>) -> Answer<Pause> {
    let sandbox = api.sandboxes.get(&id)?;
    sandbox.await_durable().await?;
    Ok(Json(sandbox.view().record.pause()))
}

async fn adopt(State(api): Here, Json(id): Json<String>) -> Answer<()> {
    // A task of its own, so that a caller that goes away cannot stop it between the deed and the list.
    Ok(Json(tokio::spawn(async move { api.sandboxes.adopt(&id).await }).await.expect("it does not panic")?))
}

async fn recheck(State(api): Here, Json(id): Json<String>) -> Json<()> {
    if let Ok(sandbox) = api.sandboxes.get(&id) {
        _ = api.sandboxes.unless_taken(sandbox).await;
    }
    Json(())
}

async fn end(State(api): Here, Json(id): Json<String>) -> Answer<()> {
    Ok(Json(api.sandboxes.get(&id)?.end(EndReason::Killed).await?))
}

async fn publish(State(api): Here, Json(id): Json<SnapshotId>) -> Answer<()> {
    Ok(Json(api.sandboxes.checkpoints.await_durable(id).await?))
}

async fn record_casualties(State(api): Here, Json(casualties): Json<Vec<Casualty>>) -> Json<()> {
    let record = move || {
        casualties.into_iter().for_each(|casualty| api.sandboxes.record_casualty(casualty));
        api.sandboxes.outcomes.sync();
    };
    tokio::task::spawn_blocking(record).await.map(Json).expect("it does not panic")
}

async fn start_child(State(api): Here, Json(child): Json<Child>) -> Answer<Arc<Record>> {
    Ok(Json(api.sandboxes.start_child(child).await?.view().record))
}
