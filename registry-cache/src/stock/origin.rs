//! Where an unverified layer's blob is: an "AENVORIG" record, in JSON, which each import may replace.

use std::fmt;

use aenv_oci::{Client, Digest, Reference, Repository, Settings};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::format::{Format, FormatError};
use crate::store::keys;
use crate::{Error, LayerId, Result, Store, describe};

const ORIGIN: Format = Format { name: "origin", magic: *b"AENVORIG", version: 1 };

/// An image in a registry, and how that is reached. It holds no credentials.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Origin {
    pub reference: Reference,
    pub settings: Settings,
}

#[derive(Serialize, Deserialize)]
struct Record {
    layer: LayerId,
    origin: Origin,
}

#[derive(Clone, Debug)]
pub(super) struct Connection {
    pub origin: Origin,
    pub repository: Repository,
}

/// One client for each of the settings in use, so that layers share connections and tokens.
#[derive(Default)]
pub struct Origins(Mutex<Vec<Client>>);

impl Origin {
    pub(crate) async fn load(store: &Store, layer: LayerId) -> Result<Option<Self>> {
        let decode = |bytes: bytes::Bytes| match ORIGIN.open_json::<Record>(&bytes)? {
            record if record.layer == layer => Ok(record.origin),
            _ => Err(FormatError::damaged("the origin of another layer")),
        };
        store.get(&keys::origin(layer), decode).await
    }

    pub(super) fn encode(&self, layer: LayerId) -> Vec<u8> {
        ORIGIN.seal_json(&Record { layer, origin: self.clone() })
    }

    pub(super) fn failed(&self, digest: &Digest, error: &dyn std::error::Error) -> Error {
        Error::Origin { origin: self.to_string(), digest: digest.to_string(), cause: describe(error) }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.reference.registry(), self.reference.repository())
    }
}

impl Origins {
    /// The origin that the store now has for a layer.
    pub(super) async fn load(&self, store: &Store, layer: LayerId) -> Result<Connection> {
        let origin = Origin::load(store, layer).await?;
        origin.map(|origin| self.connect(origin)).ok_or_else(|| Error::Missing { key: keys::origin(layer) })
    }

    /// This sends nothing.
    pub(super) fn connect(&self, origin: Origin) -> Connection {
        let mut settings = origin.settings.clone();
        // The import may have run on another machine. Then this one's logins are the only ones to be had.
        if settings.docker_config.as_ref().is_some_and(|folder| !folder.is_dir()) {
            settings.docker_config = Settings::from_env().ok().and_then(|own| own.docker_config);
        }
        let mut clients = self.0.lock();
        let known = clients.iter().position(|client| *client.settings() == settings).unwrap_or_else(|| {
            clients.push(Client::new(settings));
            clients.len() - 1
        });
        Connection { repository: clients[known].repository(&origin.reference), origin }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_are_pinned() {
        let layer = LayerId([1; 32]);
        let origin = Origin { reference: "a.example/b:c".parse().unwrap(), settings: Settings::default() };
        let bytes = origin.encode(layer);
        assert_eq!(bytes[..12], *b"AENVORIG\x01\0\0\0");
        assert_eq!(
            str::from_utf8(ORIGIN.open(&bytes).unwrap()).unwrap().replace(&layer.to_string(), "L"),
            concat!(
                r#"{"layer":"L","origin":{"reference":"a.example/b:c","#,
                r#""settings":{"insecure":[],"mirrors":[],"mirrors_only":false,"docker_config":null}}}"#
            )
        );
    }
}
