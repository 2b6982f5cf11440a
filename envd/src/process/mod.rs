//! The `process.Process` service: commands and terminals.
//!
//! `launch` turns a request into a child, the `reaper` learns of its exit, and `running` carries its output
//! to whichever clients follow it. A command belongs to no connection: only a signal or its own deadline
//! ends it. Its `family` is all that it started, `ending` says how it ended, and the `history` keeps that and its
//! latest output for `replay`.

mod brake;
mod disks;
mod ending;
mod family;
mod followers;
mod history;
mod launch;
mod messages;
mod pipe;
mod reaper;
mod replay;
mod running;
mod shell;
mod tail;

use axum::body::Body;
use axum::extract::State;
use axum::response::Response;
use axum::routing::{get, post};
use axum::{Json, Router};
use http::HeaderMap;
use serde_json::{Value, json};

use self::messages::{InputEvent, Selected, SendInput, SendSignal, Update};
pub use self::reaper::Reaper;
pub use self::running::Processes;
use crate::agent::{Agent, Caller};
use crate::error::{Error, Result};
use crate::rpc::{self, Empty, Frame, Messages, Unary};

const KEEPALIVE: &str = r#"{"event":{"keepalive":{}}}"#;

pub fn routes() -> Router<Agent> {
    Router::new()
        .route("/process.Process/Start", post(start))
        .route("/process.Process/Connect", post(connect))
        .route("/process.Process/List", post(list))
        .route("/process.Process/SendInput", post(send_input))
        .route("/process.Process/StreamInput", post(stream_input))
        .route("/process.Process/CloseStdin", post(close_stdin))
        .route("/process.Process/SendSignal", post(send_signal))
        .route("/process.Process/Update", post(update))
        .route("/commands", get(replay::list))
        .route("/commands/output", get(replay::output))
}

async fn start(State(agent): State<Agent>, caller: Caller, headers: HeaderMap, body: Body) -> Response {
    let deadline = rpc::deadline(&headers);
    let frames = async {
        let request = Messages::only(body).await?;
        caller.run(move |context| agent.processes.start(&context, request, deadline)).await
    };
    rpc::stream_or_say(ending::TIMED_OUT, &headers, KEEPALIVE, frames.await)
}

async fn connect(State(agent): State<Agent>, headers: HeaderMap, body: Body) -> Response {
    let request = Messages::only::<Selected>(body).await;
    rpc::stream(&headers, KEEPALIVE, request.and_then(|request| agent.processes.follow(&request.process)))
}

async fn list(State(agent): State<Agent>, _: Unary<Empty>) -> Json<Value> {
    Json(json!({ "processes": agent.processes.list() }))
}

async fn send_input(State(agent): State<Agent>, Unary(request): Unary<SendInput>) -> Result<Json<Empty>> {
    agent.processes.find(&request.process)?.write(request.input).await?;
    Ok(Json(Empty {}))
}

async fn stream_input(State(agent): State<Agent>, body: Body) -> Response {
    let forward = async {
        let mut messages = Messages::new(body);
        let mut process = None;
        while let Some(InputEvent { start, data }) = messages.next().await? {
            if let Some(start) = start {
                process = Some(agent.processes.find(&start.process)?);
            }
            if let Some(data) = data {
                let process = process.as_ref().ok_or_else(|| Error::invalid("data came before start"))?;
                process.write(data.input).await?;
            }
        }
        Ok(())
    };
    match forward.await {
        Ok(()) => rpc::reply([Frame::message(&Empty {}), Frame::end(Ok(()))]),
        failed => rpc::reply([Frame::end(failed)]),
    }
}

async fn close_stdin(State(agent): State<Agent>, Unary(request): Unary<Selected>) -> Result<Json<Empty>> {
    agent.processes.find(&request.process)?.close_stdin().await?;
    Ok(Json(Empty {}))
}

async fn send_signal(State(agent): State<Agent>, Unary(request): Unary<SendSignal>) -> Result<Json<Empty>> {
    agent.processes.signal(&request.process, request.signal()?, request.reach())?;
    Ok(Json(Empty {}))
}

async fn update(State(agent): State<Agent>, Unary(request): Unary<Update>) -> Result<Json<Empty>> {
    let process = agent.processes.find(&request.process)?;
    if let Some(pty) = request.pty {
        process.resize(pty.size)?;
    }
    Ok(Json(Empty {}))
}
