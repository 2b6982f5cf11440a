//! `/cache` on many nodes: all that are ready, those in `?nodes=`, or with `?copies=` a few for each name.
//!
//! The answer is a node's, with numbers summed and lists joined, and with each node's own under `nodes`.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;

use aenv_cluster::wire::Scope;
use aenv_cluster::{Member, State, rank};
use axum::Json;
use axum::body::Body;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use futures::future::join_all;
use futures::{StreamExt, stream};
use serde_json::{Value, json};
use tokio::sync::watch;

use crate::call::Call;
use crate::failure::{Answer, Failure};
use crate::gateway::{Gateway, no_node};
use crate::gather::{Part, scoped};
use crate::lists::parameter;
use crate::nodes::named;

/// Numbers that are not amounts.
const NOT_SUMMED: [&str; 2] = ["pid", "life"];

pub async fn act(gateway: Arc<Gateway>, call: Call) -> Answer {
    let (members, calls): (Vec<_>, Vec<_>) =
        share_out(&gateway, &scoped(&call, Scope::Node))?.into_iter().unzip();
    let send = async |(member, call): (&Arc<Member>, &Call)| {
        Ok::<_, Failure>(gateway.forward(&member.contact(), call).await?.response)
    };
    let responses = join_all(members.iter().zip(&calls).map(send)).await;
    let is_stream =
        |response: &Result<Response, _>| response.as_ref().is_ok_and(|it| it.status().is_success());
    if call.uri.path() == "/cache/warm" && responses.iter().any(is_stream) {
        return Ok(follow_warming(members, responses));
    }
    let mut results =
        join_all(responses.into_iter().map(async |response| Ok(Part::of(response?).await?.body))).await;
    if call.uri.path() == "/cache/unpin" {
        excuse_unpinned(&mut results);
    }
    match problem(&members, &results) {
        Some(failure) => Err(failure),
        None => Ok(Json(total(&members, &results)).into_response()),
    }
}

fn share_out(gateway: &Gateway, call: &Call) -> Result<Vec<(Arc<Member>, Call)>, Failure> {
    let (roster, fetches) = (gateway.roster(), ["/cache/warm", "/cache/pin"].contains(&call.uri.path()));
    let mut members: Vec<_> = match parameter(call, "nodes") {
        Some(names) => names.split(',').map(|name| named(&roster, name)).collect::<Result<_, _>>()?,
        None => roster
            .members()
            .filter(|it| it.state == State::Ready || (it.is_alive() && !fetches))
            .cloned()
            .collect(),
    };
    members.sort_by_cached_key(|member| (member.registration.name.clone(), member.id()));
    members.dedup_by_key(|member| member.id());
    if members.is_empty() {
        return Err(no_node());
    }
    let Some(copies) = parameter(call, "copies") else {
        return Ok(members.into_iter().map(|member| (member, call.clone())).collect());
    };
    let copies = copies.parse::<usize>().ok().filter(|&it| it > 0 && fetches);
    let copies =
        copies.ok_or_else(|| Failure::invalid("copies is a number from 1, for warming and pinning"))?;
    let body = call.json();
    let names = body["names"]
        .as_array()
        .filter(|it| !it.is_empty() && body["prefixes"].as_array().is_none_or(Vec::is_empty));
    let mut shares = HashMap::<_, Vec<_>>::new();
    for name in names.ok_or_else(|| Failure::invalid("copies goes with names, and not with prefixes"))? {
        let mut ids: Vec<_> = members.iter().map(|member| member.id()).collect();
        ids.sort_by_cached_key(|id| rank(name.as_str().unwrap_or_default().as_bytes(), &id.0));
        ids.into_iter().take(copies).for_each(|id| shares.entry(id).or_default().push(name));
    }
    let share = |member: Arc<Member>| {
        let mut body = body.clone();
        body["names"] = json!(shares.get(&member.id())?);
        Some((member, call.with(call.method.clone(), call.uri.clone(), &body)))
    };
    Ok(members.into_iter().filter_map(share).collect())
}

/// The nodes go on warming if the client leaves.
fn follow_warming(members: Vec<Arc<Member>>, responses: Vec<Result<Response, Failure>>) -> Response {
    let (latest, lines) = watch::channel(Value::Null);
    tokio::spawn(async move {
        let progress = parking_lot::Mutex::new(vec![Value::Null; members.len()]);
        let report = |at: usize, line: Value| {
            let mut all = progress.lock();
            all[at] = line;
            let mut sum = all.iter().fold(Value::Null, |sum, own| add("", sum, own));
            sum["event"] = "progress".into();
            latest.send_replace(sum);
        };
        let follow = async |(at, response)| last_line(response, |line| report(at, line)).await;
        let results = join_all(responses.into_iter().enumerate().map(follow)).await;
        let mut last = total(&members, &results);
        last["event"] = "done".into();
        if let Some(failure) = problem(&members, &results) {
            (last["event"], last["message"]) = ("error".into(), failure.message.into());
        }
        latest.send_replace(last);
    });
    let lines = stream::unfold(lines, async |mut lines| {
        lines.changed().await.ok()?;
        let line = format!("{}\n", *lines.borrow_and_update());
        Some((Ok::<_, Infallible>(line), lines))
    });
    ([(CONTENT_TYPE, "application/x-ndjson")], Body::from_stream(lines)).into_response()
}

async fn last_line(response: Result<Response, Failure>, report: impl Fn(Value)) -> Result<Value, Failure> {
    let response = response?;
    if !response.status().is_success() {
        return Part::of(response).await.map(|part| part.body);
    }
    let (mut chunks, mut text) = (response.into_body().into_data_stream(), Vec::new());
    while let Some(Ok(chunk)) = chunks.next().await {
        text.extend(chunk);
        while let Some(end) = text.iter().position(|byte| *byte == b'\n') {
            let line: Value = serde_json::from_slice(text.drain(..=end).as_slice()).unwrap_or_default();
            match line["event"].as_str() {
                Some("progress") => report(line),
                Some("done") => return Ok(line),
                _ => return Err(Failure::unavailable(line["message"].as_str().unwrap_or_default())),
            }
        }
    }
    Err(Failure::unavailable("its answer was cut short"))
}

/// A name need not be pinned on every node, only on one.
fn excuse_unpinned(results: &mut [Result<Value, Failure>]) {
    let failures_of = |own: &Value| own["failures"].as_array().cloned().unwrap_or_default();
    let all: Vec<_> = results.iter().flatten().map(failures_of).collect();
    let counts =
        |failure: &Value| failure["kind"] != "not_found" || all.iter().all(|own| own.contains(failure));
    for result in results {
        let Ok(own) = result else { continue };
        match failures_of(own).into_iter().find(counts) {
            Some(failure) => {
                let status = if failure["kind"] == "not_found" {
                    StatusCode::NOT_FOUND
                } else {
                    StatusCode::INTERNAL_SERVER_ERROR
                };
                *result = Err(Failure::new(status, failure["message"].as_str().unwrap_or_default()));
            }
            None => (own["failures"], own["failed"]) = (json!([]), json!(0)),
        }
    }
}

/// With the status of the first. What all nodes say alike is said once.
fn problem(members: &[Arc<Member>], results: &[Result<Value, Failure>]) -> Option<Failure> {
    let failures =
        members.iter().zip(results).filter_map(|(member, result)| Some((member, result.as_ref().err()?)));
    let failures: Vec<_> = failures.collect();
    let (_, first) = *failures.first()?;
    if failures.len() == members.len() && failures.iter().all(|(_, it)| it.message == first.message) {
        return Some(first.clone());
    }
    let lines = failures
        .iter()
        .take(10)
        .map(|(member, it)| format!("\n  {}: {}", member.registration.name, it.message));
    Some(Failure::new(
        first.status,
        format!("{} of {} nodes failed:{}", failures.len(), members.len(), lines.collect::<String>()),
    ))
}

fn total(members: &[Arc<Member>], results: &[Result<Value, Failure>]) -> Value {
    let mut total = results.iter().flatten().fold(json!({}), |sum, own| add("", sum, own));
    let rates: Vec<_> = results.iter().flatten().filter_map(|own| own["hit_rate"].as_f64()).collect();
    if !rates.is_empty() {
        total["hit_rate"] = (rates.iter().sum::<f64>() / rates.len() as f64).into();
    }
    let own = |(member, result): (&Arc<Member>, &Result<Value, Failure>)| match result {
        Ok(result) => json!({ "nodeID": member.id(), "name": member.registration.name, "result": result }),
        Err(failure) => {
            json!({ "nodeID": member.id(), "name": member.registration.name, "error": failure.message })
        }
    };
    total["nodes"] = members.iter().zip(results).map(own).collect();
    total
}

fn add(key: &str, sum: Value, own: &Value) -> Value {
    match (sum, own) {
        (Value::Null, _) => own.clone(),
        (Value::Object(mut sum), Value::Object(own)) => {
            for (key, value) in own {
                let before = sum.remove(key).unwrap_or_default();
                sum.insert(key.clone(), add(key, before, value));
            }
            sum.into()
        }
        (Value::Array(sum), Value::Array(own)) => sum.into_iter().chain(own.iter().cloned()).collect(),
        (sum, _) => match sum.as_u64().zip(own.as_u64()).filter(|_| !NOT_SUMMED.contains(&key)) {
            Some((sum, own)) => sum.saturating_add(own).into(),
            None => sum,
        },
    }
}
