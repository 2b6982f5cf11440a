//! `/nodes`: showing the cluster's nodes, and draining them.

use std::sync::Arc;
use std::time::Duration;

use aenv_cluster::{Member, Roster, State};
use axum::Json;
use axum::http::{Method, StatusCode};
use axum::response::IntoResponse;
use futures::{StreamExt, stream};
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use crate::call::Call;
use crate::failure::{Answer, Failure};
use crate::gateway::Gateway;
use crate::keys;

const CONCURRENT_NODES: usize = 256;
const ROSTER_PATIENCE: Duration = Duration::from_secs(2);

/// `path` is what follows `/nodes`.
pub async fn serve(gateway: &Gateway, call: Call, path: &[&str]) -> Answer {
    let (rights, roster) = (keys::rights(gateway, &call.headers).await?, gateway.roster());
    let find = |part| named(&roster, &percent_decode_str(part).decode_utf8_lossy());
    match (&call.method, path) {
        (&Method::GET, []) => {
            let mut members: Vec<_> = roster.members().collect();
            members.sort_by_key(|member| &member.registration.name);
            let described: Vec<_> = members.into_iter().map(|member| describe(gateway, member)).collect();
            Ok(Json(stream::iter(described).buffered(CONCURRENT_NODES).collect::<Vec<_>>().await)
                .into_response())
        }
        (&Method::GET, [node]) => Ok(Json(describe(gateway, &*find(node)?).await).into_response()),
        (&Method::POST | &Method::DELETE, [node, "drain"]) => {
            if !rights.may_manage {
                return Err(Failure::new(
                    StatusCode::FORBIDDEN,
                    "only the cluster's own key can drain nodes",
                ));
            }
            let node = find(node)?.contact();
            let (id, drains, mut roster) = (node.id, call.method == Method::POST, gateway.roster.subscribe());
            gateway.etcd.set_draining(id, drains).await?;
            let stale = if drains { State::Ready } else { State::Draining };
            let shown =
                roster.wait_for(|roster| roster.member(id).is_none_or(|member| member.state != stale));
            // A node that does not hear it now does with its next report.
            _ = tokio::join!(
                tokio::time::timeout(ROSTER_PATIENCE, async { drop(shown.await) }),
                gateway.nodes.reload_drain(&node)
            );
            Ok(StatusCode::NO_CONTENT.into_response())
        }
        (method, _) => Err(Failure::new(
            StatusCode::NOT_IMPLEMENTED,
            format!("aenv does not serve {method} {}", call.uri.path()),
        )),
    }
}

/// By its ID or its name. A node that has been given up yields its name to one that has taken its place.
pub fn named(roster: &Roster, name: &str) -> Result<Arc<Member>, Failure> {
    let has_it = |member: &&Arc<Member>| member.registration.name == name || member.id().to_string() == name;
    let mut found: Vec<_> = roster.members().filter(has_it).collect();
    if found.iter().any(|member| member.state != State::Lost) {
        found.retain(|member| member.state != State::Lost);
    }
    match found[..] {
        [member] => Ok(member.clone()),
        [] => Err(Failure::new(
            StatusCode::NOT_FOUND,
            format!("no node is called {name:.100?}; `aenv node list` shows them"),
        )),
        _ => Err(Failure::invalid(format!("{} nodes are called {name:?}; give the ID of one", found.len()))),
    }
}

async fn describe(gateway: &Gateway, member: &Member) -> Value {
    let Member { registration: node, state } = member;
    let mut described = json!({ "nodeID": node.id, "name": node.name, "state": state, "address": node.address, "version": node.version });
    if *state != State::Lost {
        match gateway.nodes.status(&member.contact()).await {
            Ok(status) => described["status"] = json!(status),
            Err(error) => described["error"] = error.cause().into(),
        }
    }
    described
}
