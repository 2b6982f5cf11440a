//! The routes for templates: building them, uploading their files, and their catalogue.

mod builds;
mod catalogue;
mod files;
mod order;
mod views;

use std::sync::Arc;

use aenv_builder::{Error as BuilderError, HostError};
use aenv_registry_cache::describe;
use axum::http::StatusCode;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::Api;
use super::error::ApiError;
use crate::error::Error;

pub fn routes() -> OpenApiRouter<Arc<Api>> {
    OpenApiRouter::new()
        .routes(routes!(builds::request))
        .routes(routes!(builds::start))
        .routes(routes!(builds::status))
        .routes(routes!(builds::log))
        .routes(routes!(builds::list))
        .routes(routes!(files::link))
        .routes(routes!(catalogue::list_all))
        .routes(routes!(catalogue::list))
        .routes(routes!(catalogue::with_builds, catalogue::update_silently, catalogue::delete))
        .routes(routes!(catalogue::info, catalogue::update))
        .routes(routes!(catalogue::alias))
        .routes(routes!(catalogue::configuration))
        .routes(routes!(catalogue::tags))
        .routes(routes!(catalogue::add_tags, catalogue::remove_tags))
}

/// Those that authorise themselves.
pub fn open_routes() -> OpenApiRouter<Arc<Api>> {
    OpenApiRouter::new().routes(routes!(files::upload))
}

impl From<BuilderError> for ApiError {
    fn from(error: BuilderError) -> Self {
        let status = match error {
            BuilderError::Store(error) | BuilderError::Host(HostError::Store(error)) => {
                return Error::from(error).into();
            }
            BuilderError::Invalid(_) => StatusCode::BAD_REQUEST,
            BuilderError::UnknownTemplate(_) | BuilderError::UnknownBuild(_) => StatusCode::NOT_FOUND,
            BuilderError::Full => StatusCode::TOO_MANY_REQUESTS,
            BuilderError::Host(_) => StatusCode::SERVICE_UNAVAILABLE,
        };
        Self::new(status, describe(&error))
    }
}
