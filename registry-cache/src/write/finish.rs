//! The last step of writing a layer: giving it an ID that is free to use, and storing its two records.

use std::sync::Arc;

use crate::gc::{Generation, Object};
use crate::layer::locator;
use crate::layer::record::LayerRecord;
use crate::pack::Location;
use crate::store::{Versioned, keys};
use crate::{Error, Layer, LayerId, Registry, Result};

impl Registry {
    /// The packs of `locations` must be held. Returns the layer, and the size of its records.
    pub(super) async fn put_layer(
        &self,
        record: LayerRecord,
        locations: Vec<Location>,
    ) -> Result<(Arc<Layer>, u64)> {
        let mut salt = 0;
        let (id, record_bytes, hold) = loop {
            let (id, bytes) = record.encode(salt);
            match self.admit(Object::Layer(id)).await? {
                Some(hold) => break (id, bytes, hold),
                None => salt += 1,
            }
        };
        // The locator goes first, so that a layer that exists can always be read.
        let (locations, generation) = self.put_locator(id, locations).await?;
        self.store().put(&keys::layer(id), record_bytes.clone()).await?;

        let locator_bytes = locator::encode(id, &locations);
        if let Some(cache) = self.cache() {
            cache.put_record(&keys::locator(id), &locator_bytes);
            cache.put_record(&keys::layer(id), &record_bytes);
        }
        let layer = self.remember(Layer::new(id, hold, record, locations, generation)?);
        layer.set_whole_in(generation);
        Ok((layer, (locator_bytes.len() + record_bytes.len()) as u64))
    }

    /// Returns the locations that count. A locator that works is never replaced, since this process may have
    /// been fenced, and its own packs deleted.
    async fn put_locator(&self, id: LayerId, own: Vec<Location>) -> Result<(Vec<Location>, Generation)> {
        let (key, mut broken) = (keys::locator(id), None);
        loop {
            let generation = self.shared.holds.generation();
            if self.store().swap(&key, broken.as_ref(), locator::encode(id, &own)).await? {
                return Ok((own, generation));
            }
            broken = match self.store().get_versioned(&key, |bytes| locator::decode(id, bytes)).await? {
                Some(Versioned { value: Ok(found), .. })
                    if found.len() == own.len() && self.has_packs(found.iter().copied()).await? =>
                {
                    return Ok((found, generation));
                }
                Some(Versioned { value: Err(error @ Error::Format { .. }), .. }) if !error.is_damage() => {
                    return Err(error);
                }
                found => found.map(|found| found.version),
            };
            if broken.is_some() {
                self.confirm_membership().await?;
            }
        }
    }
}
