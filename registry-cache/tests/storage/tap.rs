//! A real folder store, wrapped so that a test sees each read and may spoil it.

use std::fmt;
use std::sync::Arc;

use futures::stream::{self, BoxStream, StreamExt};
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::*;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::{Cache, Registry, Site, Store};

pub enum Answer {
    True,
    /// With the status of a good one.
    Spoiled(fn(&mut Vec<u8>)),
    Other(Vec<u8>),
    Refused,
    /// True, once the gate has a permit or is closed.
    After(Arc<Semaphore>),
}

type Rule = Box<dyn FnMut(&str) -> Answer + Send>;

pub struct Tap {
    real: LocalFileSystem,
    rule: Mutex<Rule>,
    reads: Mutex<Vec<String>>,
}

impl Tap {
    /// A node with a cache of its own, in the folder `cache`.
    pub fn node(site: &Site, cache: &str, bound: usize) -> (Registry, Arc<Self>) {
        let real = LocalFileSystem::new_with_prefix(site.path("store")).unwrap();
        let tap =
            Arc::new(Self { real, rule: Mutex::new(Box::new(|_| Answer::True)), reads: Mutex::default() });
        let cache = Cache::open(&site.path(cache), bound as u64).unwrap();
        (Registry::new(Store::over(tap.clone(), "tap"), Some(cache)), tap)
    }

    pub fn answer(&self, rule: impl FnMut(&str) -> Answer + Send + 'static) {
        *self.rule.lock() = Box::new(rule);
    }

    /// How many keys that start so have been asked for.
    pub fn reads(&self, prefix: &str) -> usize {
        self.reads.lock().iter().filter(|key| key.starts_with(prefix)).count()
    }
}

/// The limit only keeps a broken test from hanging.
pub async fn eventually(mut probe: impl FnMut() -> bool) {
    for _ in 0..6000 {
        if probe() {
            return;
        }
        tokio::time::sleep(std::time::Duration::from_millis(10)).await;
    }
    panic!("gave up waiting");
}

impl fmt::Debug for Tap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.real.fmt(f)
    }
}

impl fmt::Display for Tap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.real.fmt(f)
    }
}

#[async_trait::async_trait]
impl ObjectStore for Tap {
    async fn get_opts(&self, location: &Path, options: GetOptions) -> Result<GetResult> {
        self.reads.lock().push(location.to_string());
        let (answer, real) =
            (self.rule.lock()(location.as_ref()), || self.real.get_opts(location, options.clone()));
        let body = match answer {
            Answer::True => return real().await,
            Answer::Refused => return Err(Error::Generic { store: "tap", source: "it is down".into() }),
            Answer::After(gate) => {
                let _ = gate.acquire().await;
                return real().await;
            }
            Answer::Other(body) => body,
            Answer::Spoiled(spoil) => {
                let mut body = real().await?.bytes().await?.to_vec();
                spoil(&mut body);
                body
            }
        };
        let mut result = real().await?;
        result.payload = GetResultPayload::Stream(stream::iter([Ok(body.into())]).boxed());
        Ok(result)
    }

    async fn put_opts(&self, location: &Path, payload: PutPayload, options: PutOptions) -> Result<PutResult> {
        self.real.put_opts(location, payload, options).await
    }

    async fn put_multipart_opts(
        &self,
        at: &Path,
        options: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        self.real.put_multipart_opts(at, options).await
    }

    fn delete_stream(&self, locations: BoxStream<'static, Result<Path>>) -> BoxStream<'static, Result<Path>> {
        self.real.delete_stream(locations)
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        self.real.list(prefix)
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.real.list_with_delimiter(prefix).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.real.copy_opts(from, to, options).await
    }
}
