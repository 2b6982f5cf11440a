//! Lists that every node has a part of.
//!
//! A page's token is the place of its last item, and means the same to every node. So each is asked for a page from
//! there, and the first of them all make the page.

use std::collections::{HashMap, HashSet};

use aenv_cluster::wire::Scope;
use aenv_routing::PAGE_SIZE;
use axum::Json;
use axum::extract::Query;
use axum::response::{AppendHeaders, IntoResponse};
use serde_json::{Map, Value, json};

use crate::call::{Call, Places};
use crate::dispatch::to_any;
use crate::failure::Answer;
use crate::gateway::Gateway;
use crate::gather::{Part, scoped};

const NEXT_TOKEN: &str = "x-next-token";
/// How many nodes did not answer. What only they have is not in the list.
const MISSING_NODES: &str = "x-missing-nodes";

#[derive(Clone, Copy, PartialEq)]
pub enum Listing {
    Sandboxes,
    Outcomes,
    Snapshots,
}

pub async fn list(gateway: &Gateway, call: Call, listing: Listing) -> Answer {
    let (mut parts, mut missing) = (Vec::new(), 0);
    for _ in 0..if listing == Listing::Sandboxes { gateway.rounds() } else { 1 } {
        let answers = gateway.gather(&call).await?;
        missing = answers.iter().filter(|(_, part)| part.is_err()).count();
        parts.extend(answers.into_iter().filter_map(|(_, part)| part.ok()));
    }
    // Of two answers about one sandbox, the later counts.
    parts.reverse();
    if listing == Listing::Snapshots {
        // Last, so that one which becomes durable meanwhile is in one list or both.
        parts.push(Part::of(to_any(gateway, &scoped(&call, Scope::Store)).await?).await?);
    }
    let has_more = parts.iter().any(|part| part.head.headers.contains_key(NEXT_TOKEN));
    let is_descending = listing == Listing::Sandboxes && parameter(&call, "order").as_deref() != Some("asc");
    let limit = parameter(&call, "limit").and_then(|it| it.parse().ok()).unwrap_or(PAGE_SIZE as usize);
    let (items, token) =
        merge(parts.into_iter().flat_map(placed_items).collect(), has_more, is_descending, limit);
    let headers =
        [token.map(|it| (NEXT_TOKEN, it)), (missing > 0).then(|| (MISSING_NODES, missing.to_string()))];
    Ok((AppendHeaders(headers.into_iter().flatten()), Json(items)).into_response())
}

pub async fn metrics(gateway: &Gateway, call: Call) -> Answer {
    let mut all = Map::new();
    for mut part in gateway.gather(&call).await?.into_iter().filter_map(|(_, part)| part.ok()) {
        if let Some(own) = part.body["sandboxes"].as_object_mut() {
            all.append(own);
        }
    }
    Ok(Json(json!({ "sandboxes": all })).into_response())
}

/// An empty one counts as absent.
pub fn parameter(call: &Call, name: &str) -> Option<String> {
    Query::<HashMap<String, String>>::try_from_uri(&call.uri)
        .ok()?
        .remove(name)
        .filter(|value| !value.is_empty())
}

fn placed_items(Part { head, body }: Part) -> Vec<(String, Value)> {
    let places = head.extensions.get().and_then(|Places(places)| places.to_str().ok()).unwrap_or_default();
    let Value::Array(items) = body else { return Vec::new() };
    places.split(',').map(String::from).zip(items).collect()
}

/// Returns the page, and the token of the next.
fn merge(
    mut items: Vec<(String, Value)>,
    has_more: bool,
    is_descending: bool,
    limit: usize,
) -> (Vec<Value>, Option<String>) {
    // For a moment two nodes may show one thing. The one that has got further with it is right.
    let progress = |item: &Value| (item["state"] == "running", item["durability"] == "durable");
    items.sort_by(|(a, first), (b, second)| {
        (if is_descending { b.cmp(a) } else { a.cmp(b) }).then_with(|| progress(second).cmp(&progress(first)))
    });
    items.dedup_by(|(a, _), (b, _)| a == b);
    let has_more = has_more || items.len() > limit;
    items.truncate(limit);
    let token = items.last().filter(|_| has_more).map(|(place, _)| place.clone());
    // A node that was given up, and its heir, each know when they found a sandbox lost.
    let mut ended = HashSet::new();
    items.retain(|(_, item)| item["state"] != "ended" || ended.insert(item["sandboxID"].to_string()));
    (items.into_iter().map(|(_, item)| item).collect(), token)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pages_of_several_nodes_show_each_item_once_and_in_order() {
        let nodes: [&[u32]; 3] = [&[1, 2, 3, 4, 9], &[4, 5, 7], &[6, 8]];
        for (limit, is_descending) in (1..11).flat_map(|limit| [(limit, false), (limit, true)]) {
            let (mut seen, mut after) = (Vec::new(), None::<String>);
            loop {
                let (mut items, mut has_more) = (Vec::new(), false);
                for (node, own) in nodes.iter().enumerate() {
                    let mut places: Vec<_> = own.iter().map(u32::to_string).collect();
                    places.retain(|it| {
                        after.as_ref().is_none_or(|after| it != after && (it < after) == is_descending)
                    });
                    places.sort_by(|a, b| if is_descending { b.cmp(a) } else { a.cmp(b) });
                    has_more |= places.len() > limit;
                    let state = if node == 1 { "running" } else { "paused" };
                    items.extend(
                        places
                            .into_iter()
                            .take(limit)
                            .map(|it| (it.clone(), json!({ "id": it, "state": state }))),
                    );
                }
                let (page, token) = merge(items, has_more, is_descending, limit);
                seen.extend(page);
                after = token;
                if after.is_none() {
                    break;
                }
            }
            let ids: String = seen.iter().map(|it| it["id"].as_str().unwrap()).collect();
            assert_eq!(ids, if is_descending { "987654321" } else { "123456789" });
            assert!(seen.contains(&json!({ "id": "4", "state": "running" })));
        }
    }
}
