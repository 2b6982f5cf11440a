//! A real folder store, wrapped so that it lies.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use aenv_registry_cache::Error;
use futures::stream::{self, BoxStream, StreamExt};
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::*;

use super::*;

#[derive(Debug)]
struct Liar {
    real: LocalFileSystem,
    lie: fn(&mut Vec<u8>),
    lies_left: AtomicUsize,
}

impl fmt::Display for Liar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.real.fmt(f)
    }
}

#[async_trait::async_trait]
impl ObjectStore for Liar {
    async fn get_opts(&self, location: &Path, options: GetOptions) -> Result<GetResult> {
        let mut result = self.real.get_opts(location, options.clone()).await?;
        if self.lies_left.fetch_update(SeqCst, SeqCst, |left| left.checked_sub(1)).is_ok() {
            let mut body = self.real.get_opts(location, options).await?.bytes().await?.to_vec();
            (self.lie)(&mut body);
            result.payload = GetResultPayload::Stream(stream::iter([Ok(body.into())]).boxed());
        }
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

#[tokio::test(flavor = "multi_thread")]
async fn a_short_or_wrong_body_is_read_again_and_never_served_or_cached() {
    let lies: [fn(&mut Vec<u8>); 3] = [|body| body.truncate(100), |body| body[100] ^= 1, |body| body.fill(0)];
    for lie in lies {
        let (site, data) = (Site::new(), noise(1, MIB));
        let (layer, _) = site.write(0, &data).await;
        let real = LocalFileSystem::new_with_prefix(site.path("store")).unwrap();
        let liar = Arc::new(Liar { real, lie, lies_left: 2.into() });
        let cache = Cache::open(&site.path("cache"), 16 << 20).unwrap();
        let node = Registry::new(Store::over(liar.clone(), "liar"), Some(cache));
        let stack = node.open_stack(&[layer]).await.unwrap();

        liar.lies_left.store(usize::MAX, SeqCst);
        assert!(matches!(stack.read(0, &mut [0; 4096]).await, Err(Error::Format { .. })));
        assert!(!stack.read_cached(0, &mut [0; 4096]));

        liar.lies_left.store(2, SeqCst);
        assert!(read(&node, &[layer], 0, MIB).await == data);
        assert_eq!(liar.lies_left.load(SeqCst), 0);
    }
}
