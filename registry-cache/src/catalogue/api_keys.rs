//! `cluster/keys`: the API keys that a cluster's nodes share. Storage keeps them without reading them.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Catalogue;
use crate::Result;
use crate::format::Format;
use crate::store::{Versioned, keys};

impl Catalogue {
    /// `None` if none was ever added.
    pub async fn api_keys<T: DeserializeOwned>(&self, format: Format) -> Result<Option<T>> {
        let found = self.store.get_versioned(keys::API_KEYS, |bytes| format.open_json(bytes)).await?;
        found.map(|it| it.value).transpose()
    }

    /// Returns them as they are afterwards. `change` is called again if another node was quicker.
    pub async fn change_api_keys<T: Default + Serialize + DeserializeOwned>(
        &self,
        format: Format,
        mut change: impl FnMut(&mut T),
    ) -> Result<T> {
        loop {
            let found = self.store.get_versioned(keys::API_KEYS, |bytes| format.open_json(bytes)).await?;
            let (mut keys, version) = match found {
                Some(Versioned { value, version }) => (value?, Some(version)),
                None => (T::default(), None),
            };
            change(&mut keys);
            if self.store.swap(keys::API_KEYS, version.as_ref(), format.seal_json(&keys)).await? {
                return Ok(keys);
            }
        }
    }
}
