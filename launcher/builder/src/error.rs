//! Why a request was refused, and why a build failed.

use std::time::Duration;

use aenv_recipe::words::WordError;
use aenv_registry_cache::{BuildId, NameError};

use crate::HostError;
use crate::agent::AgentError;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Invalid(String),
    #[error("the template {0:?} does not exist")]
    UnknownTemplate(String),
    /// Harbor looks for the words "not found".
    #[error("build {0} not found")]
    UnknownBuild(BuildId),
    #[error("the node has its maximum number of concurrent builds")]
    Full,
    #[error(transparent)]
    Host(#[from] HostError),
    #[error(transparent)]
    Store(#[from] aenv_registry_cache::Error),
}

impl From<NameError> for Error {
    fn from(error: NameError) -> Self {
        Self::Invalid(error.to_string())
    }
}

/// It ends up in the build's log and record.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Failure {
    /// `output` is its last lines, each after a line break.
    #[error("{status}{output}")]
    Exit { code: i32, status: String, output: String },
    #[error("the start command ended before the template was ready: {0}")]
    Start(Box<Self>),
    #[error("the ready command did not succeed within {} seconds{}", .0.as_secs(), .1)]
    NotReady(Duration, String),
    #[error("it took longer than {} minutes", .0.as_secs() / 60)]
    Overdue(Duration),
    #[error("the build was deleted, or given up for lost")]
    Cancelled,
    #[error("its files are not in the store; build again, which uploads them")]
    NoContext,
    #[error("{0}")]
    Refused(String),
    #[error(transparent)]
    Word(#[from] WordError),
    #[error(transparent)]
    Agent(#[from] AgentError),
    #[error(transparent)]
    Request(#[from] Error),
}

impl From<HostError> for Failure {
    fn from(error: HostError) -> Self {
        Self::Request(error.into())
    }
}

impl From<aenv_registry_cache::Error> for Failure {
    fn from(error: aenv_registry_cache::Error) -> Self {
        Self::Request(error.into())
    }
}
