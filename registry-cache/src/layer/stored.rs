//! The two kinds of layer as the store has them. They share their keys, and are told apart by their magic.

use super::locator;
use super::record::LayerRecord;
use crate::format::FormatError;
use crate::pack::Location;
use crate::store::keys;
use crate::{LayerId, RemoteBlob, Result, Store, stock};

pub enum AnyRecord {
    Chunked(LayerRecord),
    Stock(RemoteBlob),
}

pub enum AnyLocator {
    Chunked(Vec<Location>),
    Stock(Vec<u64>),
}

impl AnyRecord {
    pub fn decode(id: LayerId, bytes: &[u8]) -> Result<Self, FormatError> {
        if bytes.starts_with(&stock::record::LAYER.magic) {
            return stock::record::decode(id, bytes).map(Self::Stock);
        }
        LayerRecord::decode(id, bytes).map(Self::Chunked)
    }

    pub async fn read(store: &Store, id: LayerId) -> Result<Option<Self>> {
        store.get(&keys::layer(id), |bytes| Self::decode(id, &bytes)).await
    }
}

impl AnyLocator {
    pub fn decode(id: LayerId, bytes: &[u8]) -> Result<Self, FormatError> {
        if bytes.starts_with(&stock::record::LOCATOR.magic) {
            return stock::record::decode_locator(id, bytes).map(Self::Stock);
        }
        locator::decode(id, bytes).map(Self::Chunked)
    }

    pub async fn read(store: &Store, id: LayerId) -> Result<Option<Self>> {
        store.get(&keys::locator(id), |bytes| Self::decode(id, &bytes)).await
    }
}
