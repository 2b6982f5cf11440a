//! The cache or the caches that a command is for. Answers stay JSON, so that `--json` has all that a gateway said.

use std::num::NonZeroU32;

use aenv_blockd_client::Client;
use aenv_blockd_client::cache::{Job, Progress};
use aenv_settings::Settings;
use anyhow::Result;
use serde_json::{Value, json};

use crate::remote::Remote;

pub enum Caches {
    Local(Settings),
    Remote(Remote),
}

impl Caches {
    pub async fn status(&self) -> Result<Value> {
        match self {
            // Looking must not leave a daemon behind.
            Self::Local(settings) => Ok(json!(Client::without_starting(settings).cache_status().await?)),
            Self::Remote(remote) => remote.status().await,
        }
    }

    /// Returns the status.
    pub async fn evict_all(&self) -> Result<Value> {
        match self {
            Self::Local(settings) => Client::new(settings).evict_all().await?,
            Self::Remote(remote) => return remote.evict_all().await,
        }
        self.status().await
    }

    /// Returns the status.
    pub async fn resize(&self, bytes: u64) -> Result<Value> {
        match self {
            Self::Local(settings) => Client::new(settings).resize_cache(bytes).await?,
            Self::Remote(remote) => return remote.resize(bytes).await,
        }
        self.status().await
    }

    /// Returns the outcome, and what went wrong if anything did.
    pub async fn run_job(
        &self,
        job: Job,
        copies: Option<NonZeroU32>,
        report: impl FnMut(Progress),
    ) -> Result<(Value, Option<String>)> {
        match self {
            Self::Local(settings) => {
                let outcome = Client::new(settings).run_job(job, report).await?;
                Ok((json!(outcome), outcome.problem()))
            }
            Self::Remote(remote) => {
                let outcome = remote.run_job(job, copies, report).await?;
                let problem = outcome["message"].as_str().map(Into::into);
                Ok((outcome, problem))
            }
        }
    }
}
