//! The errors that clients see. They choose an exception by the code, so each mapping here is contract.

use std::fmt::Display;
use std::io;

use axum::Json;
use axum::response::{IntoResponse, Response};
use http::StatusCode;
use serde::Serialize;
use serde_json::json;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Connect's error codes, as far as envd uses them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Code {
    InvalidArgument,
    Unauthenticated,
    PermissionDenied,
    NotFound,
    AlreadyExists,
    FailedPrecondition,
    DeadlineExceeded,
    Unimplemented,
    Internal,
    /// Not `resource_exhausted`, which clients take for a rate limit.
    #[serde(rename = "internal")]
    DiskFull,
}

impl Code {
    fn status(self) -> StatusCode {
        match self {
            Self::InvalidArgument | Self::FailedPrecondition => StatusCode::BAD_REQUEST,
            Self::Unauthenticated => StatusCode::UNAUTHORIZED,
            Self::PermissionDenied => StatusCode::FORBIDDEN,
            Self::NotFound => StatusCode::NOT_FOUND,
            Self::AlreadyExists => StatusCode::CONFLICT,
            Self::DeadlineExceeded => StatusCode::GATEWAY_TIMEOUT,
            Self::Unimplemented => StatusCode::NOT_IMPLEMENTED,
            Self::Internal => StatusCode::INTERNAL_SERVER_ERROR,
            Self::DiskFull => StatusCode::INSUFFICIENT_STORAGE,
        }
    }
}

/// As a response, this is the error of a unary RPC.
#[derive(Debug, Serialize, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub code: Code,
    pub message: String,
}

impl Error {
    pub fn new(code: Code, message: impl Display) -> Self {
        Self { code, message: message.to_string() }
    }

    pub fn invalid(message: impl Display) -> Self {
        Self::new(Code::InvalidArgument, message)
    }

    /// `action` completes "cannot …".
    pub fn io(action: impl Display, cause: impl Into<io::Error>) -> Self {
        use io::ErrorKind::*;
        let cause = cause.into();
        let code = match cause.kind() {
            NotFound => Code::NotFound,
            PermissionDenied | ReadOnlyFilesystem => Code::PermissionDenied,
            StorageFull | QuotaExceeded => Code::DiskFull,
            InvalidInput | InvalidData | InvalidFilename | IsADirectory | NotADirectory
            | DirectoryNotEmpty | ArgumentListTooLong => Code::InvalidArgument,
            _ => Code::Internal,
        };
        Self::new(code, format_args!("cannot {action}: {cause}"))
    }
}

impl From<tokio::task::JoinError> for Error {
    fn from(error: tokio::task::JoinError) -> Self {
        Self::new(Code::Internal, error)
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        (self.code.status(), Json(self)).into_response()
    }
}

/// The same error on a plain HTTP route, where the code is the status as a number.
pub struct HttpError(pub Error);

impl From<Error> for HttpError {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl IntoResponse for HttpError {
    fn into_response(self) -> Response {
        let status = self.0.code.status();
        (status, Json(json!({ "code": status.as_u16(), "message": self.0.message }))).into_response()
    }
}
