//! The two forms of a store's address.

use std::path::PathBuf;
use std::str::FromStr;

use crate::Error;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum StoreUrl {
    /// The path is taken as written, with no percent-decoding, so that any folder's name works.
    Folder(PathBuf),
    S3 {
        bucket: String,
        prefix: String,
    },
}

impl FromStr for StoreUrl {
    type Err = Error;

    fn from_str(url: &str) -> Result<Self, Error> {
        let invalid = |reason: &str| Error::StoreUrl { url: url.into(), reason: reason.into() };
        match url.split_once("://") {
            Some(("file", path)) if path.starts_with('/') => Ok(Self::Folder(path.into())),
            None if url.starts_with('/') => Ok(Self::Folder(url.into())),
            Some(("file", _)) | None => Err(invalid("a folder's path must be absolute")),
            Some(("s3", rest)) => match rest.split_once('/').unwrap_or((rest, "")) {
                ("", _) => Err(invalid("it names no bucket")),
                (bucket, _) if bucket.contains([':', '@']) => {
                    Err(invalid("a server's address goes in AWS_ENDPOINT_URL, not in the bucket's name"))
                }
                (bucket, prefix) => {
                    Ok(Self::S3 { bucket: bucket.into(), prefix: prefix.trim_matches('/').into() })
                }
            },
            Some(_) => Err(invalid("its scheme is not known")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_forms_parse_and_mistakes_are_named() {
        assert_eq!("file:///a b".parse::<StoreUrl>().unwrap(), StoreUrl::Folder("/a b".into()));
        let s3 = StoreUrl::S3 { bucket: "b".into(), prefix: "x/y".into() };
        assert_eq!("s3://b/x/y/".parse::<StoreUrl>().unwrap(), s3);
        for (url, cause) in [
            ("file://a", "absolute"),
            ("s3://", "bucket"),
            ("gs://b", "scheme"),
            ("s3://host:9000/b", "ENDPOINT"),
        ] {
            assert!(url.parse::<StoreUrl>().unwrap_err().to_string().contains(cause), "{url}");
        }
    }
}
