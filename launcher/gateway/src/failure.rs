//! The gateway's own refusals, in the same form as a node's.

use aenv_cluster::CallError;
use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

pub type Answer = Result<Response, Failure>;

#[derive(Clone, Debug)]
pub struct Failure {
    pub status: StatusCode,
    pub message: String,
}

impl Failure {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into() }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    /// E2B's clients take a sandbox for dead if they read "was not found", so no such message may say that.
    pub fn unavailable(message: impl Into<String>) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, message)
    }

    pub fn json(&self) -> Value {
        json!({ "code": self.status.as_u16(), "message": self.message })
    }
}

impl From<CallError> for Failure {
    fn from(error: CallError) -> Self {
        match error {
            CallError::Refused { status, message } => Self { status, message },
            other => Self::unavailable(other.to_string()),
        }
    }
}

impl From<aenv_cluster::Error> for Failure {
    fn from(error: aenv_cluster::Error) -> Self {
        Self::unavailable(error.to_string())
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        // The request may have had its effect, and only its sender knows whether a second would do harm.
        (self.status, [("should-retry", "false")], Json(self.json())).into_response()
    }
}
