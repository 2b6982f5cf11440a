//! Listing, showing, tagging and deleting templates. Images and named snapshots are templates too.

use std::collections::BTreeMap;
use std::sync::Arc;

use aenv_builder::Error::UnknownTemplate;
use aenv_builder::Tagged;
use aenv_registry_cache::{Name, Snapshot};
use axum::Json;
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use axum::response::IntoResponse;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::builds::{BuildFilter, NextToken, next_token};
use super::views::{TemplateBuild, TemplateInfo};
use crate::api::Api;
use crate::api::error::ApiError;
use crate::api::requests::{Body, PAGE_SIZE, within};
use crate::api::responses::whole_milliseconds;

/// For the clients that ask for no second page.
const LONG_PAGE: u32 = 1000;

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase")]
pub struct Paging {
    limit: Option<u32>,
    next_token: Option<String>,
}

impl Paging {
    async fn page(self, api: &Api, longest: u32) -> Result<(NextToken, Json<Vec<TemplateInfo>>), ApiError> {
        let limit = within("limit", self.limit, 1..=longest)?.unwrap_or(longest) as usize;
        let after = self.next_token.filter(|token| !token.is_empty());
        if after.as_ref().is_some_and(|token| !token.parse::<Name>().is_ok_and(|it| it.repository() == token))
        {
            return Err(ApiError::invalid("nextToken is not one that this server gave"));
        }
        let (page, token) = api.builder.list(after.as_deref(), limit).await?;
        Ok((next_token(token), Json(page.into_iter().map(Into::into).collect())))
    }
}

/// List templates
#[utoipa::path(get, path = "/v2/templates", params(Paging),
    responses((status = 200, description = "By name; X-Next-Token leads on", body = [TemplateInfo])))]
pub async fn list(
    State(api): State<Arc<Api>>,
    Query(paging): Query<Paging>,
) -> Result<impl IntoResponse, ApiError> {
    paging.page(&api, PAGE_SIZE).await
}

/// List templates, a thousand at a time
#[utoipa::path(get, path = "/templates", params(Paging),
    responses((status = 200, description = "By name; X-Next-Token leads on", body = [TemplateInfo])))]
pub async fn list_all(
    State(api): State<Arc<Api>>,
    Query(paging): Query<Paging>,
) -> Result<impl IntoResponse, ApiError> {
    paging.page(&api, LONG_PAGE).await
}

/// Show a template
#[utoipa::path(get, path = "/v2/templates/{templateID}", params(("templateID" = String, Path)),
    responses((status = 200, description = "The template", body = TemplateInfo)))]
pub async fn info(
    State(api): State<Arc<Api>>,
    Path(template): Path<String>,
) -> Result<Json<TemplateInfo>, ApiError> {
    Ok(Json(api.builder.summary(&template).await?.into()))
}

#[derive(Serialize, ToSchema)]
pub struct TemplateWithBuilds {
    #[serde(flatten)]
    template: TemplateInfo,
    builds: Vec<TemplateBuild>,
}

/// Show a template with a page of its builds
#[utoipa::path(get, path = "/templates/{templateID}", params(("templateID" = String, Path), BuildFilter),
    responses((status = 200, description = "The template", body = TemplateWithBuilds)))]
pub async fn with_builds(
    State(api): State<Arc<Api>>,
    Path(template): Path<String>,
    Query(filter): Query<BuildFilter>,
) -> Result<impl IntoResponse, ApiError> {
    let (builds, token) = filter.page(&api, &template).await?;
    Ok((token, Json(TemplateWithBuilds { template: api.builder.summary(&template).await?.into(), builds })))
}

#[derive(Serialize, ToSchema)]
pub struct TemplateAlias {
    #[serde(rename = "templateID")]
    template_id: String,
    public: bool,
}

/// Whether a template exists, and has the tag if one is given
#[utoipa::path(get, path = "/templates/aliases/{alias}", params(("alias" = String, Path)),
    responses((status = 200, description = "It does", body = TemplateAlias)))]
pub async fn alias(
    State(api): State<Arc<Api>>,
    Path(alias): Path<String>,
) -> Result<Json<TemplateAlias>, ApiError> {
    let summary = api.builder.named(&alias).await?;
    Ok(Json(TemplateAlias { template_id: summary.repository, public: summary.is_public }))
}

#[derive(Serialize, ToSchema)]
pub struct BaseConfiguration {
    #[serde(rename = "snapshotID")]
    snapshot_id: String,
    env: BTreeMap<String, String>,
    user: Option<String>,
    workdir: Option<String>,
}

/// What a build that starts from an image or a template gets
#[utoipa::path(get, path = "/templates/{templateID}/configuration", params(("templateID" = String, Path)),
    responses((status = 200, description = "Its run configuration", body = BaseConfiguration)))]
pub async fn configuration(
    State(api): State<Arc<Api>>,
    Path(reference): Path<String>,
) -> Result<Json<BaseConfiguration>, ApiError> {
    let Snapshot { id, config, .. } =
        api.builder.find_image(&reference).await?.ok_or(UnknownTemplate(reference))?;
    Ok(Json(BaseConfiguration {
        snapshot_id: id.to_string(),
        env: config.env,
        user: config.user,
        workdir: config.workdir,
    }))
}

#[derive(Deserialize, ToSchema)]
pub struct UpdateTemplate {
    /// Only a label: all who have the key see all templates.
    public: Option<bool>,
}

#[derive(Serialize, ToSchema)]
pub struct UpdatedTemplate {
    names: Vec<String>,
}

/// Publish a template, or take that back
#[utoipa::path(patch, path = "/v2/templates/{templateID}", params(("templateID" = String, Path)),
    request_body = UpdateTemplate, responses((status = 200, description = "Done", body = UpdatedTemplate)))]
pub async fn update(
    State(api): State<Arc<Api>>,
    Path(template): Path<String>,
    Body(UpdateTemplate { public }): Body<UpdateTemplate>,
) -> Result<Json<UpdatedTemplate>, ApiError> {
    let summary = api.builder.summary(&template).await?;
    if let Some(public) = public.filter(|&public| public != summary.is_public) {
        api.builder.set_public(&summary, public).await?;
    }
    Ok(Json(UpdatedTemplate { names: vec![summary.repository] }))
}

/// The same, for older clients
#[utoipa::path(patch, path = "/templates/{templateID}", params(("templateID" = String, Path)),
    request_body = UpdateTemplate, responses((status = 200, description = "Done")))]
pub async fn update_silently(
    api: State<Arc<Api>>,
    template: Path<String>,
    body: Body<UpdateTemplate>,
) -> Result<(), ApiError> {
    update(api, template, body).await.map(drop)
}

/// Delete a template
///
/// With a tag, only that goes; with a build's ID for a tag, that build, which stops if it is running. It also
/// takes a snapshot's ID. What was started from it goes on.
#[utoipa::path(delete, path = "/templates/{templateID}", params(("templateID" = String, Path)),
    responses((status = 204, description = "It is gone")))]
pub async fn delete(
    State(api): State<Arc<Api>>,
    Path(reference): Path<String>,
) -> Result<StatusCode, ApiError> {
    // A task of its own, so that a client that goes away cannot stop it half done.
    tokio::spawn(async move { api.builder.delete(&reference).await }).await.expect("it does not panic")?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct TemplateTag {
    tag: String,
    #[serde(rename = "buildID")]
    build_id: String,
    #[schema(value_type = String)]
    created_at: Timestamp,
}

/// List a template's tags
#[utoipa::path(get, path = "/templates/{templateID}/tags", params(("templateID" = String, Path)),
    responses((status = 200, description = "Each with the last build that was given it", body = [TemplateTag])))]
pub async fn tags(
    State(api): State<Arc<Api>>,
    Path(template): Path<String>,
) -> Result<Json<Vec<TemplateTag>>, ApiError> {
    let show = |Tagged { tag, build, at }| TemplateTag {
        tag,
        build_id: build.to_string(),
        created_at: whole_milliseconds(at),
    };
    Ok(Json(api.builder.tags(&template).await?.into_iter().map(show).collect()))
}

#[derive(Deserialize, ToSchema)]
pub struct AddTags {
    /// `NAME`, `NAME:TAG` or `NAME:BUILD-ID`.
    target: String,
    tags: Vec<String>,
}

#[derive(Serialize, ToSchema)]
pub struct AddedTags {
    tags: Vec<String>,
    #[serde(rename = "buildID")]
    build_id: String,
}

/// Give tags to a build
#[utoipa::path(post, path = "/templates/tags", request_body = AddTags,
    responses((status = 201, description = "They mean that build now", body = AddedTags)))]
pub async fn add_tags(
    State(api): State<Arc<Api>>,
    Body(AddTags { target, tags }): Body<AddTags>,
) -> Result<(StatusCode, Json<AddedTags>), ApiError> {
    let added = tokio::spawn(async move { api.builder.add_tags(&target, tags).await });
    let (build, tags) = added.await.expect("it does not panic")?;
    Ok((StatusCode::CREATED, Json(AddedTags { tags, build_id: build.to_string() })))
}

#[derive(Deserialize, ToSchema)]
pub struct RemoveTags {
    name: String,
    tags: Vec<String>,
}

/// Remove tags
#[utoipa::path(delete, path = "/templates/tags", request_body = RemoveTags,
    responses((status = 204, description = "Their builds stay, under their IDs")))]
pub async fn remove_tags(
    State(api): State<Arc<Api>>,
    Body(RemoveTags { name, tags }): Body<RemoveTags>,
) -> Result<StatusCode, ApiError> {
    api.builder.remove_tags(&name, tags).await?;
    Ok(StatusCode::NO_CONTENT)
}
