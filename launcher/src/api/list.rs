//! Listing sandboxes: filters and paging.

use std::sync::Arc;

use aenv_registry_cache::Name;
use axum::extract::{Query, State};
use axum::response::{AppendHeaders, IntoResponse, Response};
use axum::{Extension, Json};
use jiff::Timestamp;
use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::Api;
use super::error::ApiError;
use super::requests::{PAGE_SIZE, within};
use super::responses::{Listed, state_name, whole_milliseconds};
use crate::sandbox::Record;

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase")]
pub struct Filter {
    metadata: Option<String>,
    /// States, joined by commas.
    state: Option<String>,
    template: Option<String>,
    #[param(value_type = Option<String>, format = DateTime)]
    started_after: Option<Timestamp>,
    #[serde(default)]
    #[param(inline, required = false)]
    order: Order,
    limit: Option<u32>,
    next_token: Option<String>,
}

#[derive(Default, Deserialize, PartialEq, ToSchema)]
#[serde(rename_all = "lowercase")]
enum Order {
    Asc,
    #[default]
    Desc,
}

/// A sandbox's place in the order. A page's token is its last place, so none is skipped or repeated when
/// others come and go.
type Place = (i128, String);

/// List sandboxes
#[utoipa::path(get, path = "/sandboxes", params(Filter), 
    responses((status = 200, description = "The header `X-Next-Token` leads to the next page", body = Vec<Listed>)))]
pub async fn list(
    State(api): State<Arc<Api>>,
    Query(filter): Query<Filter>,
) -> Result<impl IntoResponse, ApiError> {
    let limit = within("limit", filter.limit, 1..=PAGE_SIZE)?.unwrap_or(PAGE_SIZE) as usize;
    let states: Vec<_> =
        filter.state.iter().flat_map(|states| states.split(',')).filter(|it| !it.is_empty()).collect();
    if let Some(state) = states.iter().find(|state| !["running", "paused"].contains(state)) {
        return Err(ApiError::invalid(format!("the state {state:?} is neither running nor paused")));
    }
    let metadata = filter.metadata.as_deref().map_or(Ok(Vec::new()), parse_metadata)?;
    let after =
        filter.next_token.as_deref().filter(|token| !token.is_empty()).map(parse_token).transpose()?;

    let place = |record: &Record| (record.started_at.as_nanosecond(), record.id.clone());
    let in_order = |a: &Place, b: &Place| if filter.order == Order::Asc { a.cmp(b) } else { b.cmp(a) };
    let wanted = |record: &Record| {
        (states.is_empty() || states.contains(&state_name(record)))
            && metadata.iter().all(|(key, value)| record.spec.terms.metadata.get(key) == Some(value))
            && filter.template.as_deref().is_none_or(|template| is_from(record, template))
            && filter.started_after.is_none_or(|time| whole_milliseconds(record.started_at) >= time)
    };
    let records = api.sandboxes.list().into_iter().map(|view| view.record).filter(|record| wanted(record));
    let mut rest: Vec<_> = records.map(|record| (place(&record), record)).collect();
    rest.retain(|(place, _)| after.as_ref().is_none_or(|after| in_order(after, place).is_lt()));
    rest.sort_unstable_by(|(a, _), (b, _)| in_order(a, b));

    let items = rest.iter().take(limit).map(|((time, id), record)| (token(*time, id), Listed::new(record)));
    Ok(page(items, rest.len() > limit))
}

/// The places of a page's items, by which a gateway merges the pages of several nodes.
#[derive(Clone)]
pub struct Places(pub Vec<String>);

/// Each item comes with its place, as a token.
pub fn page<T: Serialize>(items: impl IntoIterator<Item = (String, T)>, has_more: bool) -> Response {
    let (places, items): (Vec<_>, Vec<_>) = items.into_iter().unzip();
    let token = places.last().filter(|_| has_more).map(|token| ("x-next-token", token.clone()));
    (AppendHeaders(token), Extension(Places(places)), Json(items)).into_response()
}

/// Tokens sort as their places do.
pub fn token(nanoseconds: i128, id: &str) -> String {
    format!("{nanoseconds:019}.{id}")
}

/// A filter with no tag matches every tag of that name.
fn is_from(record: &Record, template: &str) -> bool {
    let names = template.parse::<Name>().ok().zip(record.spec.template.parse::<Name>().ok());
    let has_tag = template.rsplit('/').next().is_some_and(|last| last.contains([':', '@']));
    record.spec.template_id.to_string() == template
        || names.is_some_and(|(a, b)| {
            a.repository() == b.repository() && (!has_tag || a.version() == b.version())
        })
}

/// Clients encode each key and value twice, join them as a query, and encode that once more as a parameter.
pub fn parse_metadata(query: &str) -> Result<Vec<(String, String)>, ApiError> {
    let decode = |text: &str| {
        let once = percent_decode_str(&text.replace('+', " ")).decode_utf8().ok()?.into_owned();
        Some(percent_decode_str(&once).decode_utf8().ok()?.into_owned())
    };
    let pair = |pair: &str| {
        let decoded = pair.split_once('=').and_then(|(key, value)| decode(key).zip(decode(value)));
        decoded.ok_or_else(|| {
            ApiError::invalid(format!("the metadata filter {pair:?} is not KEY=VALUE in UTF-8"))
        })
    };
    query.split('&').filter(|pair| !pair.is_empty()).map(pair).collect()
}

pub fn parse_token(token: &str) -> Result<Place, ApiError> {
    let place = token.split_once('.').and_then(|(time, id)| Some((time.parse().ok()?, id.to_owned())));
    place.ok_or_else(|| ApiError::invalid("nextToken is not one that this server gave"))
}
