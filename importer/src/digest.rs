//! OCI content digests, and a reader that computes one of all that passes through it.

use std::io::{self, Read};

use oci_spec::image::{Digest, DigestAlgorithm};
use sha2::{Digest as _, Sha256, Sha512};

use crate::{Error, Result};

pub(crate) enum Hasher {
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
            other => Err(Error::Unsupported(format!("the digest algorithm {other}"))),
        }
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

    pub fn verify(self, what: &'static str, expected: &Digest) -> Result<()> {
        let actual = self.finish();
        if actual == *expected {
            return Ok(());
        }
        Err(Error::Digest { what, expected: expected.to_string(), actual: actual.to_string() })
    }
}

pub(crate) struct Hashing<R> {
    input: R,
    pub hasher: Hasher,
    pub length: u64,
}

impl<R> Hashing<R> {
    pub fn new(input: R, hasher: Hasher) -> Self {
        Self { input, hasher, length: 0 }
    }
}

impl<R: Read> Read for Hashing<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.input.read(buffer)?;
        self.hasher.update(&buffer[..count]);
        self.length += count as u64;
        Ok(count)
    }
}
