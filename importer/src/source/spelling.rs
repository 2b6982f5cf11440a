//! How a source is written, and what an image is called if the user does not say.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use super::Source;
use crate::{Error, Result};

const ARCHIVE_SUFFIXES: [&str; 6] = [".gz", ".zst", ".xz", ".bz2", ".tgz", ".tar"];

impl Source {
    /// Takes `REF` or `docker://REF` alone, so that text from afar can never name a file on this machine.
    pub fn parse_reference(text: &str) -> Result<Self> {
        Ok(Self::Registry(text.strip_prefix("docker://").unwrap_or(text).parse()?))
    }

    /// The reference; else the name of the folder or file, with the tag that was asked for.
    pub fn default_name(&self) -> Option<String> {
        let last = |path: &Path| Some(std::path::absolute(path).ok()?.file_name()?.to_str()?.to_lowercase());
        let stem = |path: &Path| {
            let name = last(path)?;
            Some(
                ARCHIVE_SUFFIXES.iter().fold(&*name, |name, suffix| name.trim_end_matches(suffix)).to_owned(),
            )
        };
        let tagged = |name: Option<String>, tag: &Option<String>| match tag {
            Some(reference) if reference.contains([':', '/']) => Some(reference.clone()),
            Some(tag) => Some(format!("{}:{tag}", name?)),
            None => name,
        };
        match self {
            Self::Registry(reference) => Some(reference.to_string()),
            Self::Layout { dir, tag } => tagged(last(dir), tag),
            Self::OciArchive { path, tag } => tagged(stem(path), tag),
            Self::DockerArchive { tag: Some(reference), .. } => Some(reference.clone()),
            Self::DockerArchive { path, tag: None } | Self::Rootfs(path) => stem(path),
            Self::Overlaybd(paths) => last(Path::new(paths.last()?.file_stem()?)),
        }
    }

    /// Whether a reference that the source has for its image goes before [`Self::default_name`].
    pub(crate) fn prefers_inner_name(&self) -> bool {
        matches!(self, Self::OciArchive { tag: None, .. } | Self::DockerArchive { tag: None, .. })
    }
}

impl FromStr for Source {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.split_once(':') {
            Some(("oci" | "oci-archive" | "docker-archive" | "rootfs" | "overlaybd", "")) => {
                Err(Error::Invalid(format!("the source {text:?} has no path")))
            }
            Some(("oci", rest)) => Ok(with_tag(rest, |dir, tag| Self::Layout { dir, tag })),
            Some(("oci-archive", rest)) => Ok(with_tag(rest, |path, tag| Self::OciArchive { path, tag })),
            Some(("docker-archive", rest)) => {
                Ok(with_tag(rest, |path, tag| Self::DockerArchive { path, tag }))
            }
            Some(("rootfs", path)) => Ok(Self::Rootfs(path.into())),
            Some(("overlaybd", paths)) if paths.split(',').any(str::is_empty) => {
                Err(Error::Invalid(format!("the source {text:?} has an empty path")))
            }
            Some(("overlaybd", paths)) => Ok(Self::Overlaybd(paths.split(',').map(Into::into).collect())),
            // `image.tar` is a valid reference too, but nobody means Docker Hub by it.
            None if text.starts_with(['/', '.', '~']) || is_local_image(text) => {
                Err(Error::Invalid(format!(
                    "{text:?} looks like a path; put oci:, oci-archive:, docker-archive: or rootfs: before it, \
                 or docker:// if it is a reference"
                )))
            }
            _ => Self::parse_reference(text),
        }
    }
}

fn is_local_image(text: &str) -> bool {
    ARCHIVE_SUFFIXES.iter().any(|suffix| text.ends_with(suffix))
        || Path::new(text).join("oci-layout").exists()
}

/// As in skopeo, the path ends at the first colon, since a tag may be a whole reference.
fn with_tag(text: &str, source: fn(PathBuf, Option<String>) -> Source) -> Source {
    let (path, tag) = text.split_once(':').filter(|_| !Path::new(text).exists()).unwrap_or((text, ""));
    source(path.into(), Some(tag.to_owned()).filter(|tag| !tag.is_empty()))
}

/// In full, so that it means the same from any directory.
impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let full = |path: &Path| std::path::absolute(path).as_deref().unwrap_or(path).display().to_string();
        let (kind, path, tag) = match self {
            Self::Overlaybd(paths) => {
                let paths: Vec<_> = paths.iter().map(|path| full(path)).collect();
                return write!(f, "overlaybd:{}", paths.join(","));
            }
            Self::Registry(reference) => return write!(f, "docker://{reference}"),
            Self::Layout { dir, tag } => ("oci", dir, tag),
            Self::OciArchive { path, tag } => ("oci-archive", path, tag),
            Self::DockerArchive { path, tag } => ("docker-archive", path, tag),
            Self::Rootfs(path) => ("rootfs", path, &None),
        };
        write!(f, "{kind}:{}", full(path))?;
        tag.iter().try_for_each(|tag| write!(f, ":{tag}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sources_have_default_names() {
        for (source, name) in [
            ("debian", "docker.io/library/debian:latest"),
            ("docker://example.com/app:1", "example.com/app:1"),
            ("oci:/images/Debian/", "debian"),
            ("oci:images/debian:12", "debian:12"),
            ("oci:images:example.com/app:1", "example.com/app:1"),
            ("oci-archive:app.tar.zst:v2", "app:v2"),
            ("docker-archive:all.tar:team/app:1", "team/app:1"),
            ("rootfs:/tmp/alpine-3.20.tar.gz", "alpine-3.20"),
        ] {
            assert_eq!(source.parse::<Source>().unwrap().default_name().as_deref(), Some(name));
        }
    }

    #[test]
    fn a_misspelled_source_is_explained() {
        for (source, cause) in [
            ("./image", "looks like a path"),
            ("image.tar", "looks like a path"),
            ("https://example.com/app", "leave out the scheme"),
            ("Debian", "lower-case"),
            ("oci:", "no path"),
        ] {
            let message = source.parse::<Source>().unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }
    }

    #[test]
    fn a_reference_is_never_a_file() {
        for text in ["oci:/etc", "oci:etc", "rootfs:/etc/a.tar", "rootfs:a.tar", "/etc", "overlaybd:a"] {
            assert!(matches!(Source::parse_reference(text), Ok(Source::Registry(_)) | Err(_)), "{text}");
        }
    }
}
