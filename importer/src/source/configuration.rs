//! An image's configuration. Only the fields that are used are read, because builders old and new fill the
//! others in ways that the specification does not allow and Docker does not mind.

use aenv_oci::{Digest, from_loose_json};
use aenv_registry_cache::RunConfig;
use serde::Deserialize;

use crate::{Error, Result};

pub(super) const WHAT: &str = "the image's configuration";
/// What overlaybd can stack, and twice what Docker can.
const MAX_LAYERS: usize = 255;

#[derive(Deserialize)]
pub(crate) struct Configuration {
    os: Option<String>,
    architecture: Option<String>,
    config: Option<Run>,
    rootfs: Option<Rootfs>,
}

#[derive(Default, Deserialize)]
struct Run {
    env: Option<Vec<String>>,
    user: Option<String>,
    workingdir: Option<String>,
    entrypoint: Option<Words>,
    cmd: Option<Words>,
}

/// Docker takes a string for a list of one.
#[derive(Deserialize)]
#[serde(untagged)]
enum Words {
    One(String),
    Many(Vec<String>),
}

fn words(field: Option<Words>) -> Vec<String> {
    match field {
        Some(Words::One(word)) => vec![word],
        Some(Words::Many(words)) => words,
        None => Vec::new(),
    }
}

#[derive(Deserialize)]
struct Rootfs {
    diff_ids: Option<Vec<Digest>>,
}

impl Configuration {
    pub fn parse(document: &[u8]) -> Result<Self> {
        let configuration: Self =
            from_loose_json(document).map_err(|source| Error::Document { what: WHAT, source })?;
        if configuration.rootfs.is_none() {
            let problem = "this is an artifact, such as a chart or a signature, and not a container image";
            return Err(Error::Invalid(problem.into()));
        }
        // Docker takes an image that does not say for one of its own platform.
        let os = stated(&configuration.os).unwrap_or("linux");
        let architecture = stated(&configuration.architecture).unwrap_or("amd64");
        if !runs_here(os, architecture) {
            return Err(Error::Platform(format!("{os}/{architecture}")));
        }
        Ok(configuration)
    }

    /// The digests of the uncompressed layers, of which the manifest has `listed`.
    pub fn diff_ids(&self, listed: usize) -> Result<Vec<Digest>> {
        let diff_ids = self.rootfs.as_ref().and_then(|rootfs| rootfs.diff_ids.clone()).unwrap_or_default();
        let problem = match diff_ids.len() {
            _ if listed > MAX_LAYERS => {
                format!("the image has {listed} layers, and the limit is {MAX_LAYERS}")
            }
            described if described == listed => return Ok(diff_ids),
            described => format!("the manifest has {listed} layers, but the configuration {described}"),
        };
        Err(Error::Invalid(problem))
    }

    pub fn run_config(self) -> RunConfig {
        let Run { env, user, workingdir, entrypoint, cmd } = self.config.unwrap_or_default();
        let variables = env.iter().flatten().filter_map(|variable| variable.split_once('='));
        RunConfig {
            env: variables.map(|(name, value)| (name.into(), value.into())).collect(),
            user: stated(&user).map(Into::into),
            workdir: stated(&workingdir).map(Into::into),
            entrypoint: words(entrypoint),
            cmd: words(cmd),
            ..RunConfig::default()
        }
    }
}

pub(super) fn runs_here(os: &str, architecture: &str) -> bool {
    os == "linux" && matches!(architecture, "amd64" | "x86_64")
}

/// Docker writes an empty string for "not set".
fn stated(field: &Option<String>) -> Option<&str> {
    field.as_deref().filter(|text| !text.is_empty())
}
