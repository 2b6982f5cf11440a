//! The one namespace: E2B template names and OCI references.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

const DEFAULT_TAG: &str = "default";
const DOCKER_HUB: [&str; 3] = ["docker.io", "index.docker.io", "registry-1.docker.io"];
const MAX_REPOSITORY: usize = 255;
const MAX_TAG: usize = 128;

#[derive(Clone, Debug, thiserror::Error, PartialEq, Eq)]
#[error("{name:?} is not a valid name: {reason}")]
pub struct NameError {
    name: String,
    reason: &'static str,
}

/// `[host/]path[:tag]` or `[host/]path@sha256:…`. Docker Hub's spellings of one image are one name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Name {
    repository: String,
    /// A tag or a digest, if one was written.
    version: Option<String>,
}

impl Name {
    pub fn repository(&self) -> &str {
        &self.repository
    }

    /// The tag or digest; `default` if none was written.
    pub fn version(&self) -> &str {
        self.version.as_deref().unwrap_or(DEFAULT_TAG)
    }

    /// The full names that this one may mean, best first.
    pub fn candidates(&self) -> Vec<Self> {
        let with = |tag: &str| Self { repository: self.repository.clone(), version: Some(tag.into()) };
        match self.version {
            Some(_) => vec![self.clone()],
            None => vec![with(DEFAULT_TAG), with("latest")],
        }
    }
}

impl FromStr for Name {
    type Err = NameError;

    fn from_str(text: &str) -> Result<Self, NameError> {
        let invalid = |reason| NameError { name: text.chars().take(300).collect(), reason };
        let (rest, digest) = text.split_once('@').map_or((text, None), |(rest, digest)| (rest, Some(digest)));
        let (repository, tag) = match rest.rsplit_once(':') {
            Some((repository, tag)) if !tag.contains('/') => (repository, Some(tag)),
            _ => (rest, None),
        };
        let (host, path) = match repository.split_once('/') {
            Some((host, path)) if is_host(host) => (Some(host.to_ascii_lowercase()), path),
            _ => (None, repository),
        };

        if repository.len() > MAX_REPOSITORY {
            return Err(invalid("it is longer than 255 characters"));
        }
        let lower_case = |part: &str| is_word(part) && !part.bytes().any(|byte| byte.is_ascii_uppercase());
        if !path.split('/').all(lower_case) || !host.as_deref().is_none_or(is_valid_host) {
            return Err(invalid("use lower-case letters, digits, '.', '_' and '-', with '/' between parts"));
        }
        if !tag.is_none_or(|tag| is_word(tag) && tag.len() <= MAX_TAG) {
            return Err(invalid("a tag is 1 to 128 letters, digits, '.', '_' and '-'"));
        }
        let is_hex =
            |hex: &str| hex.len() == 64 && hex.bytes().all(|b| matches!(b, b'0'..=b'9' | b'a'..=b'f'));
        if !digest.is_none_or(|digest| digest.strip_prefix("sha256:").is_some_and(is_hex)) {
            return Err(invalid("a digest is sha256: and 64 hex digits"));
        }

        let repository = match host {
            Some(host) if !DOCKER_HUB.contains(&host.as_str()) => format!("{host}/{path}"),
            // Without its host, this path's first part would be taken for one.
            _ if path.split_once('/').is_some_and(|(first, _)| is_host(first)) => format!("docker.io/{path}"),
            _ => path.strip_prefix("library/").filter(|rest| !rest.contains('/')).unwrap_or(path).to_owned(),
        };
        Ok(Self { repository, version: digest.or(tag).map(Into::into) })
    }
}

fn is_host(part: &str) -> bool {
    part.contains(['.', ':']) || part == "localhost"
}

fn is_valid_host(host: &str) -> bool {
    let is_port = |port: &str| is_word(port) && port.parse::<u16>().is_ok();
    host.split_once(':').map_or_else(|| is_word(host), |(name, port)| is_word(name) && is_port(port))
}

fn is_word(text: &str) -> bool {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    !text.is_empty() && !text.starts_with('.') && text.chars().all(allowed)
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let separator = if self.version().contains(':') { '@' } else { ':' };
        write!(f, "{}{separator}{}", self.repository, self.version())
    }
}

impl TryFrom<String> for Name {
    type Error = NameError;

    fn try_from(text: String) -> Result<Self, NameError> {
        text.parse()
    }
}

impl From<Name> for String {
    fn from(name: Name) -> Self {
        name.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_one_image_are_one_name() {
        for (text, canonical) in [
            ("debian:12", "debian:12"),
            ("library/debian:12", "debian:12"),
            ("docker.io/library/debian:12", "debian:12"),
            ("index.docker.io/debian:12", "debian:12"),
            ("docker.io/team/app", "team/app:default"),
            ("docker.io/a.b/app", "docker.io/a.b/app:default"),
            ("Registry.Example:5000/library/app:V1", "registry.example:5000/library/app:V1"),
        ] {
            assert_eq!(text.parse::<Name>().unwrap().to_string(), canonical);
            assert_eq!(canonical.parse::<Name>().unwrap().to_string(), canonical);
        }
    }

    #[test]
    fn nothing_that_could_leave_its_key_is_a_name() {
        let long = "a".repeat(256);
        for text in [
            "",
            "..",
            "a/../b",
            "../a",
            "/a",
            "a/",
            "a:",
            "a:..",
            "a!b",
            "oci:/dir",
            "oci:dir/sub",
            "a b",
            "App",
            "é",
            "a@sha256:0",
            &long,
        ] {
            assert!(text.parse::<Name>().is_err(), "{text}");
        }
    }
}
