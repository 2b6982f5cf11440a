//! Computes and checks content digests.

use oci_spec::image::DigestAlgorithm;
use sha2::{Digest as _, Sha256, Sha512};

use crate::{Digest, Error, Result};

pub enum Hasher {
    Sha256(Sha256),
    Sha512(Sha512),
}

impl Hasher {
    pub fn sha256() -> Self {
        Self::Sha256(Sha256::new())
    }

    /// A hasher whose result can be compared with `digest`.
    pub fn like(digest: &Digest) -> Result<Self> {
        match digest.algorithm() {
            DigestAlgorithm::Sha256 => Ok(Self::sha256()),
            DigestAlgorithm::Sha512 => Ok(Self::Sha512(Sha512::new())),
            other => Err(Error::Algorithm(other.to_string())),
        }
    }

    /// The SHA-256 digest of `bytes`.
    pub fn digest(bytes: &[u8]) -> Digest {
        let mut hasher = Self::sha256();
        hasher.update(bytes);
        hasher.finish()
    }

    pub fn update(&mut self, bytes: &[u8]) {
        match self {
            Self::Sha256(hasher) => hasher.update(bytes),
            Self::Sha512(hasher) => hasher.update(bytes),
        }
    }

    pub fn finish(self) -> Digest {
        let text = match self {
            Self::Sha256(hasher) => format!("sha256:{}", hex::encode(hasher.finalize())),
            Self::Sha512(hasher) => format!("sha512:{}", hex::encode(hasher.finalize())),
        };
        text.parse().expect("a hash in hex is a valid digest")
    }

    /// `what` names the content in the error.
    pub fn verify(self, what: &'static str, expected: &Digest) -> Result<()> {
        let actual = self.finish();
        if actual == *expected {
            return Ok(());
        }
        Err(Error::Digest { what, expected: expected.to_string(), actual: actual.to_string() })
    }
}
