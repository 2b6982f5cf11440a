//! Deleting: the garbage of a final verdict, and then the hints that led to it.

use futures::{StreamExt, TryStreamExt, future, stream};

use super::census::Census;
use super::turn::Turn;
use super::{Amount, BATCH, CONCURRENT_REQUESTS, CollectError, Object};
use crate::store::{Listed, keys};
use crate::write::read_hook;
use crate::{Catalogue, Error, Result, Store};

/// Deletes one kind after another, so that at any moment what is left is whole.
pub async fn delete_garbage(store: &Store, turn: &Turn, census: &Census) -> Result<(), CollectError> {
    let mut garbage = census.garbage().map(|(object, _)| object).peekable();
    while let Some(kind) = garbage.peek().map(std::mem::discriminant) {
        let same_kind = std::iter::from_fn(|| garbage.next_if(|it| std::mem::discriminant(it) == kind));
        let batch: Vec<_> = same_kind.take(BATCH).collect();
        turn.change(|state| state.deleting = batch.iter().map(|object| object.tag()).collect()).await?;
        let delete = |object| async move {
            for key in keys_of(object, census) {
                store.delete(&key).await?;
            }
            Ok::<_, Error>(())
        };
        stream::iter(batch).map(delete).buffer_unordered(CONCURRENT_REQUESTS).try_collect::<()>().await?;
    }
    Ok(())
}

/// A layer's record goes first, so that a layer that exists can always be read.
fn keys_of(object: Object, census: &Census) -> Vec<String> {
    match object {
        Object::Snapshot(id) => vec![keys::snapshot(id)],
        Object::Layer(id) if census.layers.get(id).is_some_and(|layer| layer.is_stock) => {
            vec![keys::layer(id), keys::locator(id), keys::blob(id), keys::origin(id)]
        }
        Object::Layer(id) => vec![keys::layer(id), keys::locator(id)],
        Object::Pack(id) => vec![keys::pack(id)],
    }
}

/// Hints that lead nowhere. Deleting one too many costs only time or space, so this needs no agreement.
pub struct Hints<'a> {
    pub store: &'a Store,
    pub census: &'a Census,
    pub dry_run: bool,
}

impl Hints<'_> {
    pub async fn sweep(&self) -> Result<Amount> {
        let mut amount = Amount::default();
        for kind in [keys::HOOKS, keys::CONVERSIONS, keys::STARTUP] {
            let ours = self.store.list(kind).try_filter(|it| future::ready(keys::is_spread(kind, &it.key)));
            let mut swept =
                ours.map_ok(|hint| self.visit(kind, hint)).try_buffer_unordered(CONCURRENT_REQUESTS);
            while let Some(gone) = swept.try_next().await? {
                amount += gone;
            }
        }
        Ok(amount)
    }

    async fn visit(&self, kind: &str, Listed { key, size, .. }: Listed) -> Result<Amount> {
        let target = match kind {
            keys::HOOKS => {
                read_hook(self.store, &key).await.map(|it| it.map(|index| Object::Pack(index.pack)))
            }
            keys::STARTUP => Ok(keys::parse_startup_owner(&key)),
            _ => Catalogue::new(self.store.clone()).target_at(&key).await.map(|it| it.map(Object::Layer)),
        };
        let leads_nowhere = match target {
            Ok(Some(object)) => !self.exists(object).await?,
            Err(error) if error.is_damage() => true,
            found => found.map(|_| false)?,
        };
        if leads_nowhere && !self.dry_run {
            self.store.delete(&key).await?;
        }
        Ok(if leads_nowhere { Amount { count: 1, bytes: size } } else { Amount::default() })
    }

    async fn exists(&self, object: Object) -> Result<bool> {
        match self.census.is_live(object) {
            Some(live) => Ok(live),
            None => self.store.has(&keys_of(object, self.census)[0]).await,
        }
    }
}
