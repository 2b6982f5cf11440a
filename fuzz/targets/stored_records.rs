//! The records of the store and of the cache, through all that reads them.
//!
//! An input is a byte that picks one record of a small image, and a new body for it. The record is sealed again,
//! and those that name it follow its new ID, so that no checksum stands between the input and its reader.

#![no_main]

use std::fs;
use std::sync::{Arc, LazyLock};

use aenv_fuzz::{scratch, sow};
use aenv_registry_cache::audit::{Depth, fsck};
use aenv_registry_cache::format::Format;
use aenv_registry_cache::prefetch::{Extent, Pace};
use aenv_registry_cache::{Cache, Disk, Registry, RunConfig, Snapshot, Store};
use futures::TryStreamExt;
use object_store::memory::InMemory;
use object_store::{ObjectStore, ObjectStoreExt};
use tokio::runtime::Runtime;

const CACHE_SIZE: u64 = 2 << 20;

/// A key of the store or a file of the cache: a record, with whatever lies before and after it.
#[derive(Clone)]
struct Object {
    key: String,
    before: Vec<u8>,
    magic: [u8; 8],
    body: Vec<u8>,
    after: Vec<u8>,
}

impl Object {
    fn new(key: String, magic: &[u8; 8], body: Vec<u8>) -> Self {
        Self { key, before: Vec::new(), magic: *magic, body, after: Vec::new() }
    }

    fn parse(key: String, bytes: &[u8]) -> Self {
        let end = bytes.len();
        let (start, end) = match &bytes[..8] {
            b"AENVPACK" => (u32::from_le_bytes(*bytes.last_chunk().unwrap()) as usize, end - 4),
            _ => (0, end),
        };
        let (before, after) = (bytes[..start].into(), bytes[end..].into());
        Self {
            before,
            after,
            ..Self::new(key, bytes[start..].first_chunk().unwrap(), bytes[start + 12..end - 16].into())
        }
    }

    fn bytes(&self) -> Vec<u8> {
        let record = Format { name: "any", magic: self.magic, version: 1 }.seal(&self.body);
        [&self.before[..], &record, &self.after].concat()
    }
}

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_time().build().unwrap()
});

/// Two stores: one with a layer of chunks, and one with a stock layer. In each the layer's record comes first.
static STORES: LazyLock<[Vec<Object>; 2]> = LazyLock::new(|| {
    let chunked = RUNTIME.block_on(chunked_image());
    let mut stock = chunked.clone();
    let words = |words: &[u64]| words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>();
    let digest = format!("\0\0\0\0\x47\0\0\0sha256:{}", "a".repeat(64)).into_bytes();
    let table = b"\x02\x01\0\x10\0\0\0\x20\0\0\0\0\0\0\x02\0\0\0\x10\0\0\0\x20\0\0\0".to_vec();
    let layer = [digest, words(&[4096, 512, 2048, 1 << 20]), table, words(&[1 | 1 << 50, 8])].concat();
    replace(&mut stock, 0, Object::new(chunked[0].key.clone(), b"AENVOBDL", layer));
    let locator = stock.iter_mut().find(|it| it.magic == *b"AENVLOCR").unwrap();
    (locator.magic, locator.body) = (*b"AENVOBDC", [&locator.body[..32], &[1, 0, 0, 0], &[7; 8]].concat());
    [chunked, stock]
});

libfuzzer_sys::fuzz_target!(init: sow(seeds()), |input: &[u8]| {
    let [choice, body @ ..] = input else { return };
    let mut objects = STORES[usize::from(choice % 2)].clone();
    let at = usize::from(choice / 2) % objects.len();
    let new = Object { body: body.into(), ..objects[at].clone() };
    replace(&mut objects, at, new);
    let _ = RUNTIME.block_on(use_all(&objects, at));
});

fn seeds() -> impl Iterator<Item = Vec<u8>> {
    RUNTIME.block_on(use_all(&STORES[0], 0)).unwrap();
    let of = |store: u8| {
        (0..)
            .zip(&STORES[usize::from(store)])
            .map(move |(at, it): (u8, _)| [&[at * 2 + store], &it.body[..]].concat())
    };
    of(0).chain(of(1))
}

fn replace(objects: &mut [Object], at: usize, new: Object) {
    let old = blake3::hash(&objects[0].bytes());
    objects[at] = new;
    let new = blake3::hash(&objects[0].bytes());
    let spread = |id: blake3::Hash| format!("{:.2}/{id}", id.to_hex().as_str());
    for object in objects.iter_mut().filter(|_| old != new) {
        object.key = object.key.replace(&spread(old), &spread(new));
        if object.body.starts_with(old.as_bytes()) {
            object.body[..32].copy_from_slice(new.as_bytes());
        } else if object.magic == *b"AENVSNAP" {
            object.body = String::from_utf8_lossy(&object.body).replace(&*old.to_hex(), &new.to_hex()).into();
        }
    }
}

/// The slow readers run only where they have something to do with the record that `changed`.
async fn use_all(objects: &[Object], changed: usize) -> Result<(), Box<dyn std::error::Error>> {
    let (memory, folder) = (Arc::new(InMemory::new()), scratch());
    for object in objects {
        match object.key.strip_prefix("cache/") {
            Some(name) => fs::write(folder.path().join(name), object.bytes())?,
            None => drop(memory.put(&object.key.as_str().into(), object.bytes().into()).await?),
        }
    }
    let kind = &objects[changed].magic;
    let needs_cache = matches!(kind, b"AENVCIDX" | b"AENVCPIN" | b"AENVSTRT");
    let cache = needs_cache.then(|| Cache::open(folder.path(), CACHE_SIZE)).transpose()?;
    let registry = Registry::new(Store::over(memory, "memory"), cache);
    let target = registry.find_target("image").await?;
    if needs_cache {
        let _ = registry.warm(&target, Extent::Startup, &Pace::default()).await;
        return Ok(registry.unpin("image").await?);
    }
    for disk in &target.snapshot.disks {
        let stack = registry.open_stack(&disk.layers).await?;
        for range in stack.data_ranges().into_iter().take(4) {
            let mut bytes = vec![0; (range.end - range.start).min(16 << 10) as usize];
            let _ = stack.read(range.start, &mut bytes).await;
        }
    }
    Ok(fsck(registry.store(), Depth::Bytes).await.map(drop)?)
}

async fn chunked_image() -> Vec<Object> {
    let (memory, folder) = (Arc::new(InMemory::new()), scratch());
    let cache = Cache::open(folder.path(), CACHE_SIZE).unwrap();
    let registry = Registry::new(Store::over(memory.clone(), "memory"), Some(cache));
    let mut writer = registry.layer_writer(1 << 20, None);
    let write = move || {
        writer.write(0, &[1; 8192])?;
        writer.cut();
        writer.write(16384, &[2; 4096]).and_then(|()| writer.zero(32768, 4096))?;
        writer.finish()
    };
    let id = tokio::task::spawn_blocking(write).await.unwrap().unwrap().0.id();
    let image = Snapshot::image(Disk { size: 1 << 20, layers: vec![id] }, RunConfig::default());
    registry.publish(&"image".parse().unwrap(), image).await.unwrap();
    registry.pin(&registry.find_target("image").await.unwrap(), &Pace::default()).await.unwrap();

    // Both chunks; the first has a frame in a copy, which the record brings along.
    let entries =
        b"\x02\0\0\0\0\0\0\0\x04\0\0\0\0\x01\0\0\0\0\0\0\0\0\x10\0\0\0AENVSCPY\x01\0\0\0zstd\0\0\0\0";
    let startup = [&id.0[..], &[0; 12], entries].concat();
    let mut objects = vec![Object::new(format!("startup/{id:.2}/{id}"), b"AENVSTRT", startup)];
    for found in memory.list(None).try_collect::<Vec<_>>().await.unwrap() {
        let bytes = memory.get(&found.location).await.unwrap().bytes().await.unwrap();
        objects.push(Object::parse(found.location.into(), &bytes));
    }
    for entry in fs::read_dir(folder.path()).unwrap().map(Result::unwrap) {
        let (name, bytes) = (entry.file_name().into_string().unwrap(), fs::read(entry.path()).unwrap());
        match name.rsplit('.').next() {
            Some("index") => objects.push(Object::parse("cache/index".into(), &bytes[..44])),
            Some("pin") => objects.push(Object::parse(format!("cache/{name}"), &bytes)),
            _ => {}
        }
    }
    objects.sort_by_key(|object| (object.magic != *b"AENVLAYR", object.magic));
    objects
}
