//! Errors as E2B's clients need them: `{"code": <the status>, "message": …}`, always.

use aenv_blockd_client::{Refusal, RefusalKind};
use aenv_cluster::wire::Hint;
use aenv_registry_cache::describe;
use aenv_vmm::{FailureKind, GuestError};
use axum::http::StatusCode;
use axum::http::header::{ALLOW, CONTENT_TYPE, HeaderValue, RETRY_AFTER};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use serde::Serialize;

use crate::error::Error;
use crate::sandbox::EndReason;

#[derive(Debug, Serialize, utoipa::ToSchema)]
#[schema(as = Error)]
pub struct ApiError {
    code: u16,
    message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    error_code: Option<&'static str>,
    /// Why the sandbox ended, as in its outcome.
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<&'static str>,
    #[serde(rename = "platformFault", skip_serializing_if = "Option::is_none")]
    platform_fault: Option<bool>,
    /// For a gateway.
    #[serde(skip)]
    hint: Option<Hint>,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self {
            code: status.as_u16(),
            message: message.into(),
            error_code: None,
            reason: None,
            platform_fault: None,
            hint: None,
        }
    }

    pub fn with_status(self, status: StatusCode) -> Self {
        Self { code: status.as_u16(), ..self }
    }

    pub fn with_hint(self, hint: Hint) -> Self {
        Self { hint: Some(hint), ..self }
    }

    pub fn without_hint(self) -> Self {
        Self { hint: None, ..self }
    }

    /// Says first what did happen.
    pub fn because(self, what: &str) -> Self {
        let message = format!("{what}: {}", self.message);
        Self { message, ..self.without_hint() }
    }

    /// Only for a snapshot, since a 409 on a pause means "paused already".
    pub fn of_snapshot(error: Error) -> Self {
        match error {
            Error::Unresponsive(_) => Self {
                error_code: Some("sandbox_snapshot_guest_agent_unresponsive"),
                ..Self::new(StatusCode::CONFLICT, describe(&error))
            },
            _ => error.into(),
        }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        use aenv_blockd_client::Error::Refused;
        use aenv_registry_cache::Error::{Fenced, Name, NoCheckpoint, Unavailable, UnknownName};
        let mut message = describe(&error);
        let status = match &error {
            Error::NotFound { .. } => StatusCode::NOT_FOUND,
            Error::Catalogue(UnknownName(_)) => {
                message += "; `aenv template list` shows those that do, and `aenv pull` imports an image";
                StatusCode::NOT_FOUND
            }
            // Clients take any 409 on a pause for "already paused", so nothing else may have it.
            Error::Paused(_) => StatusCode::CONFLICT,
            Error::Forbidden(_) => StatusCode::FORBIDDEN,
            Error::Invalid(_)
            | Error::Import(_)
            | Error::Resumed(_)
            | Error::Incompatible { .. }
            | Error::Catalogue(Name(_) | NoCheckpoint(_)) => StatusCode::BAD_REQUEST,
            Error::Guest(GuestError::Failed(failure)) if failure.kind == FailureKind::RootUnmountable => {
                StatusCode::BAD_REQUEST
            }
            Error::Vmm(aenv_vmm::Error::NoFreeSlot(_)) | Error::NoMemory { .. } => {
                message = format!("the node has its maximum number of concurrent sandboxes: {message}");
                StatusCode::TOO_MANY_REQUESTS
            }
            Error::Blockd(Refused(Refusal { kind: RefusalKind::DiskFull, .. })) => {
                StatusCode::INSUFFICIENT_STORAGE
            }
            Error::Record(cause) | Error::Vmm(aenv_vmm::Error::Host { cause, .. })
                if cause.kind() == std::io::ErrorKind::StorageFull =>
            {
                StatusCode::INSUFFICIENT_STORAGE
            }
            Error::Unresponsive(_)
            | Error::ShuttingDown
            | Error::Draining
            | Error::Cluster(_)
            | Error::OtherNode(_)
            | Error::Interrupted
            | Error::StorageFault(_)
            | Error::Catalogue(Unavailable { .. } | Fenced(_))
            | Error::Blockd(Refused(Refusal { kind: RefusalKind::StoreUnavailable, .. })) => {
                StatusCode::SERVICE_UNAVAILABLE
            }
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        let hint = match &error {
            Error::Vmm(aenv_vmm::Error::NoFreeSlot(_)) | Error::NoMemory { .. } => Some(Hint::Refused),
            Error::ShuttingDown | Error::Draining | Error::Catalogue(Fenced(_)) => Some(Hint::Refused),
            Error::Incompatible { .. } => Some(Hint::Incompatible),
            Error::NotFound { ended: Some(EndReason::Moved(_)), .. } => Some(Hint::Left),
            _ => error.is_missing().then_some(Hint::Missing),
        };
        if status.is_server_error() && hint.is_none() {
            tracing::error!(error = message, "a request failed");
        }
        let ended = if let Error::NotFound { ended, .. } = &error { ended.as_ref() } else { None };
        let (reason, platform_fault) = ended.map(|why| (why.code(), why.is_platform_fault())).unzip();
        Self { reason, platform_fault, hint, ..Self::new(status, message) }
    }
}

impl From<aenv_routing::BadRoute> for ApiError {
    fn from(error: aenv_routing::BadRoute) -> Self {
        Self::invalid(error.to_string())
    }
}

impl IntoResponse for ApiError {
    fn into_response(mut self) -> Response {
        let status = StatusCode::from_u16(self.code).expect("it came from a status");
        let mut response = (status, self.hint.take().map(Extension), Json(self)).into_response();
        match status {
            StatusCode::TOO_MANY_REQUESTS => response.headers_mut().insert(RETRY_AFTER, 1.into()),
            // The server has retried already. Three more rounds would only keep the cause from the user.
            StatusCode::SERVICE_UNAVAILABLE => {
                response.headers_mut().insert("should-retry", HeaderValue::from_static("false"))
            }
            _ => None,
        };
        response
    }
}

/// Gives the framework's own refusals, which are text or empty, the same body as ours.
pub async fn ensure_json(response: Response) -> Response {
    let status = response.status();
    let is_json = response.headers().get(CONTENT_TYPE).is_some_and(|kind| kind == "application/json");
    if is_json || status.as_u16() < 400 {
        return response;
    }
    let allowed = response.headers().get(ALLOW).map(|methods| [(ALLOW, methods.clone())]);
    let text = axum::body::to_bytes(response.into_body(), 4096).await.unwrap_or_default();
    let message =
        if text.is_empty() { status.to_string() } else { String::from_utf8_lossy(&text).into_owned() };
    (allowed, ApiError::new(status, message)).into_response()
}
