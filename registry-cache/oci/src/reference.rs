//! Image references, read as Docker reads them: `[HOST[:PORT]/]PATH[:TAG][@DIGEST]`.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{Digest, Error, Hasher, Result};

pub(crate) const DOCKER_HUB: &str = "docker.io";
const MAX_NAME: usize = 255;
const MAX_TAG: usize = 128;

/// Holds only characters that need no escaping in a URL.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Reference {
    registry: String,
    repository: String,
    version: Version,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Version {
    Tag(String),
    Digest(Digest),
}

impl Reference {
    /// The host and port; `docker.io` for all of Docker Hub's spellings.
    pub fn registry(&self) -> &str {
        &self.registry
    }

    /// The path in the registry, such as `library/debian`.
    pub fn repository(&self) -> &str {
        &self.repository
    }

    /// The digest if one was written, else the tag, else `latest`.
    pub fn version(&self) -> &Version {
        &self.version
    }
}

impl FromStr for Reference {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let invalid = |reason| Error::Reference { text: text.chars().take(400).collect(), reason };
        if text.contains("://") {
            return Err(invalid("leave out the scheme"));
        }
        let (rest, digest) = text.split_once('@').map_or((text, None), |(rest, digest)| (rest, Some(digest)));
        let (name, tag) = match rest.rsplit_once(':') {
            Some((name, tag)) if !tag.contains('/') => (name, tag),
            _ => (rest, "latest"),
        };
        let (host, path) = match name.split_once('/') {
            Some((host, path)) if host.contains(['.', ':']) || host == "localhost" => (host, path),
            _ => (DOCKER_HUB, name),
        };

        if name.len() > MAX_NAME {
            return Err(invalid("its name is longer than 255 characters"));
        }
        if !is_host(host) {
            return Err(invalid("its first part is not a host name or address, with an optional port"));
        }
        if !path.split('/').all(is_path_part) {
            return Err(invalid("use lower-case letters and digits, joined by '.', '_', '-' or '/'"));
        }
        if !is_tag(tag) {
            return Err(invalid("a tag is 1 to 128 letters, digits, '.', '_' and '-'"));
        }
        let version = match digest.map(str::parse) {
            None => Version::Tag(tag.into()),
            Some(Ok(digest)) if Hasher::like(&digest).is_ok() => Version::Digest(digest),
            Some(_) => return Err(invalid("a digest is sha256: and 64 hex digits")),
        };

        let registry = canonical_host(host);
        let official = registry == DOCKER_HUB && !path.contains('/');
        let repository = if official { format!("library/{path}") } else { path.into() };
        Ok(Self { registry, repository, version })
    }
}

/// The registry that a host or a URL stands for, as settings and Docker's configuration may give either.
pub(crate) fn canonical_host(text: &str) -> String {
    let rest = text.split_once("://").map_or(text, |(_, rest)| rest);
    let host = rest.split_once('/').map_or(rest, |(host, _)| host).to_ascii_lowercase();
    match host.as_str() {
        "index.docker.io" | "registry-1.docker.io" => DOCKER_HUB.into(),
        _ => host,
    }
}

fn is_host(host: &str) -> bool {
    host.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '[')
        && !host.ends_with(':')
        && host.chars().all(|c| c.is_ascii_alphanumeric() || ".-:[]".contains(c))
        && reqwest::Url::parse(&format!("https://{host}")).is_ok()
}

fn is_path_part(part: &str) -> bool {
    let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let separator = |run: &str| matches!(run, "." | "_" | "__") || run.chars().all(|c| c == '-');
    part.starts_with(plain) && part.ends_with(plain) && part.split(plain).all(separator)
}

fn is_tag(tag: &str) -> bool {
    let word = |c: char| c.is_ascii_alphanumeric() || c == '_';
    tag.starts_with(word) && tag.len() <= MAX_TAG && tag.chars().all(|c| word(c) || c == '.' || c == '-')
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tag(tag) => f.write_str(tag),
            Self::Digest(digest) => digest.fmt(f),
        }
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let separator = if matches!(self.version, Version::Tag(_)) { ':' } else { '@' };
        write!(f, "{}/{}{separator}{}", self.registry, self.repository, self.version)
    }
}

impl TryFrom<String> for Reference {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<Reference> for String {
    fn from(reference: Reference) -> Self {
        reference.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_names_are_filled_in_as_docker_does() {
        let digest = format!("sha256:{}", "a".repeat(64));
        for (text, full) in [
            ("debian", "docker.io/library/debian:latest"),
            ("debian:12", "docker.io/library/debian:12"),
            ("team/app__x--y.z:V1.0", "docker.io/team/app__x--y.z:V1.0"),
            ("index.docker.io/debian", "docker.io/library/debian:latest"),
            ("localhost/app", "localhost/app:latest"),
            ("localhost:5000", "docker.io/library/localhost:5000"),
            ("Registry.Example:5000/a/b/c", "registry.example:5000/a/b/c:latest"),
            ("[::1]:5000/app:1", "[::1]:5000/app:1"),
            (&format!("debian:12@{digest}"), &format!("docker.io/library/debian@{digest}")),
        ] {
            let reference: Reference = text.parse().unwrap();
            assert_eq!(reference.to_string(), full);
            assert_eq!(full.parse::<Reference>().unwrap(), reference);
        }
    }

    #[test]
    fn nothing_that_could_change_a_url_is_a_reference() {
        let texts = "|App|a b|a/../b|../a|./a|/a|a/|a:|a:..|a?b|a#b|a..b|a@sha256:0|a@md5:00|oci:/a|u@h.x/a|h.x:y/a|http://h.x/a";
        for text in texts.split('|') {
            assert!(text.parse::<Reference>().is_err(), "{text}");
        }
    }
}
