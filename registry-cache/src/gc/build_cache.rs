//! Expiring cached build steps and contexts. Both can be made again, so here clocks may decide.

use std::collections::HashSet;
use std::time::{Duration, SystemTime};

use futures::{StreamExt, TryStreamExt, stream};

use super::{Amount, CONCURRENT_REQUESTS};
use crate::store::{Listed, keys};
use crate::{Catalogue, Result, Store};

/// No upload takes this long, so older parts that no context has are left over.
const LONGEST_UPLOAD: Duration = Duration::from_secs(24 * 3600);

/// The objects that have not been used lately.
#[derive(Default)]
pub struct Expired {
    pub keys: HashSet<String>,
    pub amount: Amount,
}

impl Expired {
    pub async fn find(store: &Store, keep_for: Duration) -> Result<Self> {
        let (now, catalogue, mut expired) =
            (SystemTime::now(), Catalogue::new(store.clone()), Self::default());
        let is_older = |it: &Listed, age| now.duration_since(it.modified).unwrap_or_default() >= age;

        let mut steps = store.list(keys::STEPS);
        while let Some(step) = steps.try_next().await? {
            if keys::is_spread(keys::STEPS, &step.key) && is_older(&step, keep_for) {
                expired.add(step);
            }
        }

        // A context's record is listed just before its parts.
        let (mut objects, mut parts, mut is_kept) = (store.list(keys::CONTEXTS), HashSet::new(), false);
        while let Some(object) = objects.try_next().await? {
            let goes = if let Some(id) = keys::parse_id(keys::CONTEXTS, &object.key) {
                let context = catalogue.context(id).await;
                let context =
                    context.or_else(|error| if error.is_damage() { Ok(None) } else { Err(error) })?;
                is_kept = context.is_some() && !is_older(&object, keep_for);
                parts = context.iter().flat_map(|context| context.part_keys()).collect();
                !is_kept
            } else if parts.contains(&object.key) {
                !is_kept
            } else {
                keys::is_spread(keys::CONTEXTS, &object.key)
                    && is_older(&object, keep_for.min(LONGEST_UPLOAD))
            };
            if goes {
                expired.add(object);
            }
        }
        Ok(expired)
    }

    pub async fn delete(&self, store: &Store) -> Result<()> {
        // Parts last, so that a context which is found can be read.
        for of_parts in [false, true] {
            let keys: Vec<_> =
                self.keys.iter().filter(|key| key.contains('.') == of_parts).cloned().collect();
            let deleted = stream::iter(keys).map(|key| async move { store.delete(&key).await });
            deleted.buffer_unordered(CONCURRENT_REQUESTS).try_collect::<()>().await?;
        }
        Ok(())
    }

    fn add(&mut self, Listed { key, size, .. }: Listed) {
        self.keys.insert(key);
        self.amount += Amount { count: 1, bytes: size };
    }
}
