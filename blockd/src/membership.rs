//! This node as garbage collection knows it, and the snapshots that it keeps.
//!
//! Layers that are open hold themselves. A snapshot that was captured here is *kept* until it is released, by
//! a record that outlasts restarts, since until then nothing in the store leads to it.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use aenv_registry_cache::format::Format;
use aenv_registry_cache::gc::{Hold, Membership, Object};
use aenv_registry_cache::{MemberId, SnapshotId, Store};
use aenv_settings::Settings;
use serde::{Deserialize, Serialize};

use crate::capture::{CAPTURE, CaptureRecord};
use crate::daemon::Daemon;
use crate::error::{Error, Result};
use crate::folder::{self, Folder};

const IDENTITY: Format = Format { name: "node identity", magic: *b"AENVNODE", version: 1 };
const LIFE: Format = Format { name: "node life", magic: *b"AENVLIFE", version: 1 };
const KEPT: Format = Format { name: "kept snapshot", magic: *b"AENVKEPT", version: 1 };
/// A reset must end also when the store is away.
const REST_PATIENCE: Duration = Duration::from_secs(15);
const RETRY_DELAY: Duration = Duration::from_secs(5);

#[derive(Serialize, Deserialize)]
struct KeptRecord {
    /// If not, a person is committing an attached disk.
    is_guests: bool,
}

pub struct Kept {
    pub is_guests: bool,
    _hold: Hold,
}

/// This home's ID, which is made when first asked for.
pub fn identity(folder: &Folder) -> Result<MemberId> {
    let path = folder.identity();
    match IDENTITY.read_file(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            write_for_good(folder, IDENTITY, &path, MemberId::random())
        }
        found => found.map_err(Error::file(path)),
    }
}

/// 0 until the node is first fenced, and another number after each time.
pub fn life(folder: &Folder) -> Result<u64> {
    let path = folder.life();
    if folder.fenced().exists() {
        return write_for_good(folder, LIFE, &path, rand::random());
    }
    match LIFE.read_file(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(0),
        found => found.map_err(Error::file(path)),
    }
}

fn write_for_good<T: Serialize>(folder: &Folder, format: Format, path: &Path, value: T) -> Result<T> {
    let staged = path.with_extension("staged");
    format.write_file(&staged, &value).map_err(Error::file(&staged))?;
    folder::sync(&staged)?;
    std::fs::rename(&staged, path).map_err(Error::file(path))?;
    folder::sync(folder.path()).map(|()| value)
}

/// Tells the collectors that this node has stopped, and what it still needs.
pub async fn rest(settings: &Settings, folder: &Folder) -> anyhow::Result<()> {
    let mut roots: Vec<_> = kept_ids(folder)?.into_iter().map(Object::Snapshot).collect();
    for path in folder::list(&folder.captures())?.into_iter().filter(|path| path.extension().is_none()) {
        let CaptureRecord { disks, memory, .. } = match CAPTURE.read_file(&path) {
            Err(error) if error.kind() == ErrorKind::InvalidData => continue,
            record => record.map_err(Error::file(path))?,
        };
        let volumes = disks.into_iter().chain(memory.map(|(layers, _)| layers));
        roots.extend(volumes.flat_map(|layers| layers.stored).map(Object::Layer));
    }
    let who = Membership::node(identity(folder)?, settings.home.root());
    let rest = async { who.rest(&Store::open(&settings.store).await?, roots).await };
    Ok(tokio::time::timeout(REST_PATIENCE, rest).await??)
}

fn kept_ids(folder: &Folder) -> Result<Vec<SnapshotId>> {
    Ok(folder::list(&folder.kept())?
        .iter()
        .filter_map(|path| path.file_name()?.to_str()?.parse().ok())
        .collect())
}

impl Daemon {
    /// Call it once all that this node needs is open, since its first answer must be whole.
    pub fn join(self: &Arc<Self>) -> Result<()> {
        for id in kept_ids(&self.folder)? {
            // A power cut may have emptied it. The server then decides.
            let is_guests = KEPT.read_file(&self.kept_path(id)).map_or(true, |it: KeptRecord| it.is_guests);
            self.kept.lock().insert(id, Kept { is_guests, _hold: self.registry.hold_own(id) });
        }
        let is_starting_anew = self.was_fenced();
        let who = Membership { is_starting_anew, ..Membership::node(self.id, self.settings.home.root()) };
        let daemon = Arc::downgrade(self);
        self.registry.enrol_shedding(who, move || {
            daemon.upgrade().inspect(|daemon| daemon.lingering.give_way_to_collector());
        });
        let (registry, mark) = (self.registry.clone(), self.folder.fenced());
        tokio::spawn(async move {
            if is_starting_anew {
                while registry.join().await.is_err() || folder::remove(&mark).is_err() {
                    tokio::time::sleep(RETRY_DELAY).await;
                }
            }
            registry.fenced().await;
            tracing::error!("this node was given up, so what it knows of the store is void; it starts anew");
            while let Err(error) = std::fs::write(&mark, "") {
                tracing::warn!(%error, "that cannot be written down yet");
                tokio::time::sleep(RETRY_DELAY).await;
            }
            std::process::exit(1);
        });
        Ok(())
    }

    /// A daemon that finds itself fenced gives no answer: it ends, and its client asks the next one.
    pub async fn confirm(&self) -> Result<u64> {
        match self.registry.confirm_membership().await {
            Err(aenv_registry_cache::Error::Fenced(_)) => std::future::pending().await,
            outcome => Ok(outcome.map(|()| self.life)?),
        }
    }

    /// If so, no capture or device from before may ever become durable: a collector has ignored their layers.
    pub fn was_fenced(&self) -> bool {
        self.folder.fenced().exists()
    }

    pub fn kept_path(&self, id: SnapshotId) -> PathBuf {
        self.folder.kept().join(id.to_string())
    }

    pub fn keep(&self, id: SnapshotId, is_guests: bool) -> Result<()> {
        let path = self.kept_path(id);
        KEPT.write_file(&path, &KeptRecord { is_guests }).map_err(Error::file(path))?;
        self.kept.lock().insert(id, Kept { is_guests, _hold: self.registry.hold_own(id) });
        Ok(())
    }

    pub fn stop_keeping(&self, id: SnapshotId) -> Result<()> {
        folder::remove(&self.kept_path(id))?;
        self.kept.lock().remove(&id);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_are_pinned() {
        let bytes = IDENTITY.seal_json(&MemberId([1; 8]));
        assert_eq!(bytes[..bytes.len() - 16], *b"AENVNODE\x01\0\0\0\"0101010101010101\"");
        let bytes = LIFE.seal_json(&7);
        assert_eq!(bytes[..bytes.len() - 16], *b"AENVLIFE\x01\0\0\x007");
        let bytes = KEPT.seal_json(&KeptRecord { is_guests: true });
        assert_eq!(bytes[..bytes.len() - 16], *b"AENVKEPT\x01\0\0\0{\"is_guests\":true}");
    }
}
