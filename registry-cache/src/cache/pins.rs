//! Pins: named lists of entries that are never evicted.
//!
//! A pinned entry lies in a pinned segment, so eviction never has to ask. Entries are moved there when they
//! are pinned or fetched, and out again when their last pin goes. Each pin's list is a file in the cache:
//!
//! ```text
//! "AENVCPIN" record:  snapshot ID (16), count (4), the name's bytes, count (4), count × { tag (8), blocks (4) }
//! ```

use std::collections::{BTreeMap, BTreeSet, HashMap, hash_map};
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::log::Log;
use super::segment::{Class, FILE_OVERHEAD, SLOT_SIZE, Segment};
use super::{Cache, ControlError, Key, Tag, tag_of};
use crate::SnapshotId;
use crate::format::{Cursor, Format, FormatError, put_list};

const PIN: Format = Format { name: "pin", magic: *b"AENVCPIN", version: 1 };

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pin {
    pub name: String,
    /// What the name meant when it was pinned.
    pub snapshot: SnapshotId,
    /// Whether or not other pins share them.
    pub bytes: u64,
}

/// Entries and their lengths in blocks.
type Entries = Arc<[(Tag, u32)]>;

#[derive(Debug, Default)]
pub struct Pins {
    lists: BTreeMap<String, (Pin, Entries)>,
    /// How many lists have each entry, those that are still being filled included, and its blocks.
    counts: HashMap<Tag, (u32, u32)>,
    blocks: u64,
    file_cost: u64,
}

impl Pins {
    /// Takes in a file of the cache's folder, if it is a pin's.
    pub fn load(&mut self, path: &Path) -> io::Result<()> {
        match path.extension().and_then(|extension| extension.to_str()) {
            Some("pin") => match decode(&fs::read(path)?) {
                Ok((pin, entries)) => {
                    self.add(&entries);
                    self.lists.insert(pin.name.clone(), (pin, entries));
                    Ok(())
                }
                Err(error) => {
                    tracing::warn!(path = %path.display(), %error, "a pin is lost");
                    super::remove_file(path)
                }
            },
            Some("pinning") => super::remove_file(path),
            _ => Ok(()),
        }
    }

    pub fn covers(&self, tag: Tag) -> bool {
        self.counts.contains_key(&tag)
    }

    pub fn list(&self) -> Vec<Pin> {
        self.lists.values().map(|(pin, _)| pin.clone()).collect()
    }

    pub fn file_cost(&self) -> u64 {
        self.file_cost
    }

    /// With a share for the overhead of the smallest segments.
    pub fn cost(&self) -> u64 {
        self.blocks * (SLOT_SIZE as u64 + 192) + self.file_cost
    }

    fn add(&mut self, entries: &Entries) {
        self.file_cost += file_cost(entries);
        for &(tag, blocks) in entries.iter() {
            let (count, _) = self.counts.entry(tag).or_insert_with(|| {
                self.blocks += u64::from(blocks);
                (0, blocks)
            });
            *count += 1;
        }
    }

    /// Returns the entries that no pin has any more.
    fn subtract(&mut self, entries: &Entries) -> Vec<Tag> {
        self.file_cost -= file_cost(entries);
        let mut freed = Vec::new();
        for &(tag, _) in entries.iter() {
            if let hash_map::Entry::Occupied(mut entry) = self.counts.entry(tag) {
                entry.get_mut().0 -= 1;
                if entry.get().0 == 0 {
                    self.blocks -= u64::from(entry.remove().1);
                    freed.push(tag);
                }
            }
        }
        freed
    }
}

/// Room for a pin whose entries are being brought in. Dropped unfinished, it is undone; that blocks.
pub struct Reservation {
    cache: Arc<Cache>,
    entries: Option<Entries>,
}

impl Reservation {
    pub fn new(cache: Arc<Cache>, entries: &[(Key, u32)]) -> Result<Self, ControlError> {
        let entries: Entries = entries.iter().map(|(key, blocks)| (tag_of(key), *blocks)).collect();
        cache.with_log(|log| {
            log.pins.add(&entries);
            let (needed, limit) = (log.pins.cost(), log.geometry.pin_limit());
            let admitted = match needed <= limit {
                true => log.make_room(&cache, 0).map_err(ControlError::from),
                false => Err(ControlError::PastBound { needed, limit, bound: cache.bound() }),
            };
            admitted.inspect_err(|_| drop(log.pins.subtract(&entries)))
        })?;
        Ok(Self { cache, entries: Some(entries) })
    }

    /// Makes the pin last, in place of any other of this name.
    pub fn finish(mut self, name: &str, snapshot: SnapshotId) -> io::Result<Pin> {
        let entries = self.entries.clone().expect("it is finished only once");
        let (cache, pin) = (self.cache.clone(), describe(name.into(), snapshot, &entries));
        cache.with_log(|log| {
            let path = cache.pin_path(name);
            let staged = path.with_extension("pinning");
            let write = || {
                let mut file = File::create(&staged)?;
                file.write_all(&encode(&pin, &entries))?;
                file.sync_data().and_then(|()| fs::rename(&staged, &path))
            };
            write().inspect_err(|_| drop(fs::remove_file(&staged)))?;
            self.entries = None;
            let replaced = log.pins.lists.insert(name.into(), (pin.clone(), entries));
            replaced.map_or(Ok(()), |(_, old)| cache.release(log, &old)).map(|()| pin)
        })
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if let Some(entries) = self.entries.take() {
            let _ = self.cache.with_log(|log| self.cache.release(log, &entries));
        }
    }
}

impl Cache {
    /// It blocks.
    pub fn pins(&self) -> Result<Vec<Pin>, ControlError> {
        self.with_log(|log| Ok(log.pins.list()))
    }

    /// Moves an entry that a pin covers to a pinned segment. False if the cache has no good copy there.
    pub(super) fn secure(&self, key: &Key) -> bool {
        self.get(key).is_some_and(|(read, blocks)| {
            read.segment.class() == Class::Pinned || self.put(*key, &blocks).is_some()
        })
    }

    pub(super) fn is_secured(&self, key: &Key) -> bool {
        self.find(key).is_some_and(|read| read.segment.class() == Class::Pinned)
    }

    pub(super) fn remove_pin(&self, log: &mut Log, name: &str) -> io::Result<()> {
        super::remove_file(&self.pin_path(name))?;
        log.pins.lists.remove(name).map_or(Ok(()), |(_, entries)| self.release(log, &entries))
    }

    /// A crash, or a damaged entry's replacement, leaves waste in pinned segments. This frees one segment's.
    pub(super) fn tidy_pins(&self, log: &mut Log) {
        let allowed =
            if log.pins.counts.is_empty() { 0 } else { log.pins.cost() + log.geometry.segment_cost() };
        if log.cost(Class::Pinned) <= allowed {
            return;
        }
        // What an unfinished pin left is whole segments, and those need no copying.
        let is_waste =
            |segment: &Arc<Segment>| segment.label(0).is_none_or(|it| !log.pins.covers(tag_of(&it.key)));
        let victim =
            log.segments(Class::Pinned).find(is_waste).or_else(|| log.segments(Class::Pinned).next());
        let _ = victim.map(|segment| self.release_segment(log, &segment));
    }

    /// Puts a pinned segment's entries on trial, except those that a pin still covers.
    pub(super) fn release_segment(&self, log: &mut Log, segment: &Arc<Segment>) -> io::Result<()> {
        let entries = self.current_entries(segment, 0..segment.slots(), |_| true);
        if !entries.iter().any(|(key, _)| log.pins.covers(tag_of(key))) {
            return log.reclassify(segment, Class::Trial).or_else(|_| log.destroy(self, segment));
        }
        while segment.slots() > 0 {
            for (key, slots) in log.take_tail(self, segment, |_| true)? {
                log.append(self, &key, &slots)?;
            }
        }
        Ok(())
    }

    fn release(&self, log: &mut Log, entries: &Entries) -> io::Result<()> {
        let freed = log.pins.subtract(entries).into_iter();
        let touched: BTreeSet<_> =
            freed.filter_map(|tag| Some(self.index.read().get(tag)?.segment)).collect();
        let mut segments: Vec<_> = log.segments(Class::Pinned).collect();
        segments.retain(|segment| touched.contains(&segment.number) || log.pins.counts.is_empty());
        // Newest first, so that what is moved does not land in a segment that is about to be moved.
        segments.iter().rev().try_for_each(|segment| self.release_segment(log, segment))
    }

    fn pin_path(&self, name: &str) -> PathBuf {
        self.common.folder.join(format!("{}.pin", &blake3::hash(name.as_bytes()).to_hex()[..32]))
    }
}

fn file_cost(entries: &Entries) -> u64 {
    entries.len() as u64 * 12 + FILE_OVERHEAD / 2
}

fn describe(name: String, snapshot: SnapshotId, entries: &Entries) -> Pin {
    let blocks: u64 = entries.iter().map(|(_, blocks)| u64::from(*blocks)).sum();
    Pin { name, snapshot, bytes: blocks * SLOT_SIZE as u64 }
}

fn encode(pin: &Pin, entries: &Entries) -> Vec<u8> {
    let mut body = pin.snapshot.0.to_vec();
    put_list(&mut body, pin.name.as_bytes(), |out, byte| out.push(*byte));
    put_list(&mut body, entries, |out, (tag, blocks)| {
        out.extend(tag.to_le_bytes());
        out.extend(blocks.to_le_bytes());
    });
    PIN.seal(&body)
}

fn decode(bytes: &[u8]) -> Result<(Pin, Entries), FormatError> {
    let mut cursor = Cursor(PIN.open(bytes)?);
    let (snapshot, length) = (SnapshotId(cursor.array()?), cursor.u32()?);
    let name = String::from_utf8_lossy(cursor.bytes(length as usize)?).into();
    let entries = cursor.list(|c| Ok((c.u64()?, c.u32()?)))?.into();
    Ok((describe(name, snapshot, &entries), entries))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_are_pinned() {
        let entries: Entries = [(5, 2)].into();
        let pin = describe("a:b".into(), SnapshotId([1; 16]), &entries);
        let bytes = encode(&pin, &entries);
        let body = b"\x03\0\0\0a:b\x01\0\0\0\x05\0\0\0\0\0\0\0\x02\0\0\0";
        assert_eq!(bytes[..bytes.len() - 16], [&b"AENVCPIN\x01\0\0\0"[..], &[1; 16], body].concat());
        assert_eq!(decode(&bytes), Ok((pin, entries)));
    }
}
