//! Which snapshots take the most of the cache.
//!
//! Chunks are shared and come and go one by one, so nothing is counted as they do. Each snapshot that is used
//! leaves an even sample of its bytes, and its use is estimated by looking that up. The file has a fixed
//! number of places, and a newcomer takes that of the smallest user among a few.
//!
//! ```text
//! places of 2048 bytes, each an "AENVCUSR" record:
//!   snapshot ID (16), its bytes (8), count (4), the name's bytes, count (4), count × tag (8), zeros
//! ```

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};

use serde::{Deserialize, Serialize};

use super::{Cache, Tag, tag_of};
use crate::SnapshotId;
use crate::format::{Cursor, Format, FormatError, put_list};
use crate::layer::record::Chunk;

const USER: Format = Format { name: "cache user", magic: *b"AENVCUSR", version: 1 };
const PLACES: u64 = 64;
const WAYS: u64 = 8;
const PLACE_SIZE: usize = 2048;
const BODY_SIZE: usize = PLACE_SIZE - 28;
const SAMPLES: u64 = 200;
const MAX_NAME: usize = BODY_SIZE - 32 - 8 * SAMPLES as usize;
pub const FILE_SIZE: u64 = PLACES * PLACE_SIZE as u64;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct User {
    /// The name under which it was last used, if that is known.
    pub name: Option<String>,
    pub snapshot: SnapshotId,
    /// An estimate. Shared chunks count for each of their users.
    pub cached_bytes: u64,
    /// What the whole of it would take.
    pub total_bytes: u64,
}

#[derive(Debug, PartialEq)]
struct Sample {
    snapshot: SnapshotId,
    name: String,
    total_bytes: u64,
    tags: Vec<Tag>,
}

impl Sample {
    fn new(snapshot: SnapshotId, chunks: &[Chunk]) -> Self {
        let total_bytes: u64 = chunks.iter().map(|chunk| u64::from(chunk.size)).sum();
        let (mut tags, mut end) = (Vec::new(), 0);
        for chunk in chunks {
            end += u64::from(chunk.size);
            tags.resize((end * SAMPLES / total_bytes) as usize, tag_of(&chunk.hash.0));
        }
        Self { snapshot, name: String::new(), total_bytes, tags }
    }

    fn encode(&self) -> Vec<u8> {
        let mut body = [&self.snapshot.0[..], &self.total_bytes.to_le_bytes()].concat();
        put_list(&mut body, &self.name.as_bytes()[..self.name.len().min(MAX_NAME)], |out, byte| {
            out.push(*byte)
        });
        put_list(&mut body, &self.tags, |out, tag| out.extend(tag.to_le_bytes()));
        body.resize(BODY_SIZE, 0);
        USER.seal(&body)
    }

    fn decode(bytes: &[u8]) -> Result<Self, FormatError> {
        let mut cursor = Cursor(USER.open(bytes)?);
        let (snapshot, total_bytes, length) = (SnapshotId(cursor.array()?), cursor.u64()?, cursor.u32()?);
        let name = String::from_utf8_lossy(cursor.bytes(length as usize)?).into();
        Ok(Self { snapshot, name, total_bytes, tags: cursor.list(Cursor::u64)? })
    }
}

impl Cache {
    /// Largest first. It blocks.
    pub fn largest_users(&self, count: usize) -> Vec<User> {
        let Ok(file) = self.users_file() else { return Vec::new() };
        let describe = |sample: Sample| User {
            cached_bytes: self.estimate(&sample),
            name: Some(sample.name).filter(|name| !name.is_empty()),
            snapshot: sample.snapshot,
            total_bytes: sample.total_bytes,
        };
        let mut users: Vec<_> =
            samples(&file, 0..PLACES).filter_map(|(_, sample)| sample).map(describe).collect();
        users.retain(|user| user.cached_bytes > 0);
        users.sort_by_key(|user| std::cmp::Reverse(user.cached_bytes));
        users.truncate(count);
        users
    }

    /// Two calls at once may choose one place, which loses one of them until its next use.
    pub(super) fn note_user(
        &self,
        snapshot: SnapshotId,
        name: Option<&str>,
        chunks: impl FnOnce() -> Vec<Chunk>,
    ) -> io::Result<()> {
        let (file, first) = (self.users_file()?, u64::from(snapshot.0[0]) * WAYS % PLACES);
        let mut places: Vec<_> = samples(&file, first..first + WAYS).collect();
        let known =
            places.iter_mut().find_map(|(at, it)| Some((*at, it.take_if(|it| it.snapshot == snapshot)?)));
        let (place, mut sample) = match known {
            Some((_, sample)) if name.is_none_or(|name| name == sample.name) => return Ok(()),
            Some(known) => known,
            None => {
                let smallest = places.iter().min_by_key(|(_, it)| it.as_ref().map(|it| self.estimate(it)));
                (smallest.expect("there are places").0, Sample::new(snapshot, &chunks()))
            }
        };
        sample.name = name.unwrap_or_default().into();
        file.write_all_at(&sample.encode(), place * PLACE_SIZE as u64)
    }

    fn estimate(&self, sample: &Sample) -> u64 {
        let index = self.index.read();
        let cached = sample.tags.iter().filter_map(|&tag| self.segment_at(index.get(tag)?)).count();
        sample.total_bytes * cached as u64 / SAMPLES
    }

    fn users_file(&self) -> io::Result<File> {
        let path = self.common.folder.join("users");
        File::options().read(true).write(true).create(true).truncate(false).mode(0o600).open(path)
    }
}

fn samples(file: &File, places: Range<u64>) -> impl Iterator<Item = (u64, Option<Sample>)> {
    places.map(|place| {
        let mut bytes = [0; PLACE_SIZE];
        let _ = file.read_exact_at(&mut bytes, place * PLACE_SIZE as u64);
        (place, Sample::decode(&bytes).ok())
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ChunkHash;

    #[test]
    fn bytes_are_pinned_and_chunks_are_sampled_by_their_size() {
        let chunks = [(1, 4096), (2, 3 * 4096)].map(|(n, size)| Chunk { hash: ChunkHash([n; 32]), size });
        let sample = Sample { name: "a".into(), ..Sample::new(SnapshotId([9; 16]), &chunks) };
        let bytes = sample.encode();
        let fields = b"\0\x40\0\0\0\0\0\0\x01\0\0\0a\xc8\0\0\0";
        let start =
            [&b"AENVCUSR\x01\0\0\0"[..], &[9; 16], fields, &[1; 50 * 8], &[2; 150 * 8], &[0]].concat();
        assert_eq!((bytes.len(), &bytes[..start.len()]), (PLACE_SIZE, &start[..]));
        assert_eq!(Sample::decode(&bytes), Ok(sample));
    }
}
