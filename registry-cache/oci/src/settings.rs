//! How registries are reached.

use std::env;
use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use reqwest::Url;
use serde::{Deserialize, Serialize};

use crate::reference::{DOCKER_HUB, canonical_host};
use crate::{Error, Result};

/// Holds no secret, so it may be stored.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Settings {
    /// Each a `HOST` or `HOST:PORT` that may use plain HTTP or any certificate. Loopback always may.
    pub insecure: Vec<String>,
    /// Asked in this order before the registry itself. Pushes never go to a mirror.
    pub mirrors: Vec<Mirror>,
    /// Never pull from a registry itself.
    pub mirrors_only: bool,
    /// The folder of Docker's `config.json`. With none, every request is anonymous.
    pub docker_config: Option<PathBuf>,
}

/// `[REGISTRY=]URL`, of Docker Hub if no registry is named. A path in the URL goes before each repository,
/// which is how proxy projects in Harbor and the like are addressed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Mirror {
    pub(crate) registry: String,
    pub(crate) url: Url,
}

impl Settings {
    /// From `AENV_INSECURE_REGISTRIES` and `AENV_REGISTRY_MIRRORS` (lists with commas),
    /// `AENV_REGISTRY_MIRRORS_ONLY`, and `DOCKER_CONFIG` or else `HOME`.
    pub fn from_env() -> Result<Self> {
        let list = |name| -> Vec<String> {
            let value = env::var(name).unwrap_or_default();
            value.split([',', ' ']).filter(|item| !item.is_empty()).map(Into::into).collect()
        };
        // Absolute, because stored settings are used by other processes.
        let docker_config = env::var_os("DOCKER_CONFIG").and_then(|dir| std::path::absolute(dir).ok());
        Ok(Self {
            insecure: list("AENV_INSECURE_REGISTRIES"),
            mirrors: list("AENV_REGISTRY_MIRRORS").iter().map(|text| text.parse()).collect::<Result<_>>()?,
            mirrors_only: env::var("AENV_REGISTRY_MIRRORS_ONLY")
                .is_ok_and(|value| !matches!(value.to_lowercase().as_str(), "" | "0" | "false" | "no")),
            docker_config: docker_config.or_else(|| Some(env::home_dir()?.join(".docker"))),
        })
    }

    /// Writing `http://` before a mirror says as much as listing it.
    pub(crate) fn is_insecure(&self, url: &Url) -> bool {
        let host = url.host_str().unwrap_or_default();
        let with_port = format!("{host}:{}", url.port_or_known_default().unwrap_or_default());
        self.insecure.iter().map(|text| canonical_host(text)).any(|known| known == host || known == with_port)
            || url.scheme() == "http" && self.mirrors.iter().any(|mirror| mirror.url.origin() == url.origin())
    }
}

impl FromStr for Mirror {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (registry, url) = text.split_once('=').unwrap_or((DOCKER_HUB, text));
        let url = if url.contains("://") { url.parse() } else { format!("https://{url}").parse::<Url>() };
        match url {
            Ok(url) if matches!(url.scheme(), "http" | "https") && url.username().is_empty() => {
                Ok(Self { registry: canonical_host(registry), url })
            }
            // Anything before an `@` may be a password.
            _ => {
                Err(Error::Mirror(text.rsplit_once('@').map_or(text.into(), |(_, rest)| format!("…@{rest}"))))
            }
        }
    }
}

impl fmt::Display for Mirror {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", self.registry, self.url)
    }
}

impl TryFrom<String> for Mirror {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<Mirror> for String {
    fn from(mirror: Mirror) -> Self {
        mirror.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_listed_hosts_and_plain_mirrors_are_insecure() {
        let settings = Settings {
            insecure: vec!["a.example".into(), "http://b.example:5000/".into()],
            mirrors: vec!["http://m.example".parse().unwrap(), "x.example=n.example".parse().unwrap()],
            ..Settings::default()
        };
        let insecure = |url: &str| settings.is_insecure(&url.parse().unwrap());
        assert!(
            ["http://a.example:1", "https://b.example:5000", "http://m.example"].into_iter().all(insecure)
        );
        assert!(!["http://b.example", "http://n.example", "http://x.example"].into_iter().any(insecure));
        let stored = serde_json::to_string(&settings).unwrap();
        assert_eq!(serde_json::from_str::<Settings>(&stored).unwrap(), settings);
    }
}
