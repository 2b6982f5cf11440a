//! Deeds, which say who may run a sandbox: `sandboxes/xx/ID`, an "AENVDEED" record in JSON.
//!
//! A deed is only ever replaced by a conditional write, so of two nodes that want a paused sandbox, one gets it.

use futures::TryStreamExt;
use serde::{Deserialize, Serialize};

use super::Catalogue;
use crate::format::{Format, FormatError};
use crate::gc::{CONCURRENT_REQUESTS, Card, Standing};
use crate::store::{Version, Versioned, keys};
use crate::{Error, MemberId, Result, SnapshotId};

const DEED: Format = Format { name: "deed", magic: *b"AENVDEED", version: 1 };

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Deed {
    /// Lower-case letters and digits.
    pub sandbox: String,
    /// Its latest durable pause, which the deed keeps from being collected.
    pub snapshot: SnapshotId,
    /// `None` while it is paused, when any node may take it.
    pub holder: Option<Holder>,
    /// While it has no holder: the node that lists it, and ends it when its time is over.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub keeper: Option<MemberId>,
    /// All else that a node needs in order to resume it. Storage keeps this without reading it.
    pub description: serde_json::Value,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holder {
    pub node: MemberId,
    /// The node's boot, since what it wrote down in an earlier one may not have reached its disk.
    pub boot: String,
    /// For people.
    pub place: String,
}

/// One state of a deed, against which it can be replaced.
#[derive(Clone, Debug)]
pub struct DeedVersion(Version);

#[derive(Serialize, Deserialize)]
struct Stamped {
    deed: Deed,
    /// Makes each version differ from all before it.
    stamp: u64,
}

impl Catalogue {
    pub async fn deed(&self, sandbox: &str) -> Result<Option<(Deed, DeedVersion)>> {
        let found = self.store.get_versioned(&keys::deed(sandbox), |bytes| decode(sandbox, bytes)).await?;
        found.map(|Versioned { value, version }| Ok((value?, DeedVersion(version)))).transpose()
    }

    /// Writes a deed if it is still at `read`, or with `None` still absent. Returns whether it did.
    pub async fn replace_deed(&self, deed: Deed, read: Option<&DeedVersion>) -> Result<bool> {
        let (key, stamped) = (keys::deed(&deed.sandbox), Stamped { deed, stamp: rand::random() });
        self.store.swap(&key, read.map(|version| &version.0), DEED.seal_json(&stamped)).await
    }

    /// A store that is away may look empty. One that has this node's card does not.
    pub async fn check_presence(&self, node: MemberId) -> Result<()> {
        let key = keys::member(node);
        if self.store.has(&key).await? { Ok(()) } else { Err(Error::Missing { key }) }
    }

    /// Whether a node has been given up, and has not joined again.
    pub async fn is_fenced(&self, node: MemberId) -> Result<bool> {
        Ok(Card::read(&self.store, node).await?.is_some_and(|(card, _)| card.standing == Standing::Fenced))
    }

    /// Deletes the deeds that a fenced node holds. It reads every deed, and shows each to `see`, with whether it was one of those.
    pub(crate) async fn void_deeds_of(
        &self,
        node: MemberId,
        see: &(dyn Fn(Deed, bool) + Sync),
    ) -> Result<()> {
        let visit = |key: String| async move {
            let Some(sandbox) = keys::parse_deed(&key) else { return Ok(()) };
            loop {
                let (deed, version) = match self.deed(sandbox).await {
                    Ok(Some(found)) => found,
                    Err(error) if !error.is_damage() => return Err(error),
                    _ => return Ok(()),
                };
                // Asked after the deed was read: a node that has joined again holds its deeds by right.
                let has_joined = async || {
                    let card = Card::read(&self.store, node).await?;
                    Ok::<_, Error>(card.is_some_and(|(card, _)| card.standing != Standing::Fenced))
                };
                if deed.holder.as_ref().is_none_or(|it| it.node != node) || has_joined().await? {
                    see(deed, false);
                    return Ok(());
                }
                // The node may be alive, with an offer on its way. That must fail, or be seen here.
                if self.replace_deed(deed.clone(), Some(&version)).await? {
                    see(deed, true);
                    return self.delete_deed(sandbox).await;
                }
            }
        };
        self.store
            .list(keys::SANDBOXES)
            .try_for_each_concurrent(CONCURRENT_REQUESTS, |it| visit(it.key))
            .await
    }

    /// Only its holder may.
    pub async fn delete_deed(&self, sandbox: &str) -> Result<()> {
        self.store.delete(&keys::deed(sandbox)).await
    }
}

fn decode(sandbox: &str, bytes: &[u8]) -> Result<Deed, FormatError> {
    match DEED.open_json::<Stamped>(bytes)?.deed {
        deed if deed.sandbox == sandbox => Ok(deed),
        _ => Err(FormatError::damaged("the deed of another sandbox")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_are_pinned() {
        let body = concat!(
            r#"{"deed":{"sandbox":"abc","snapshot":"01010101010101010101010101010101","#,
            r#""holder":{"node":"0202020202020202","boot":"b","place":"p"},"keeper":"0303030303030303","#,
            r#""description":{}},"stamp":2}"#
        );
        let bytes = DEED.seal_json(&serde_json::from_str::<Stamped>(body).unwrap());
        assert_eq!(bytes[..bytes.len() - 16], [b"AENVDEED\x01\0\0\0", body.as_bytes()].concat());
        assert_eq!(keys::deed("abc"), "sandboxes/ab/abc");
        assert!(decode("abc", &bytes).is_ok() && decode("abd", &bytes).is_err());
    }
}
