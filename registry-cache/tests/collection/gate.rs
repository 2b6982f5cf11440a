//! One process's way to the store, at which a test can delay, stop or kill it.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use futures::stream::{self, BoxStream, StreamExt};
use object_store::path::Path;
use object_store::*;
use parking_lot::Mutex;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio::sync::watch;

/// Steps are counted from 0. Each write is two: the moments before and after it takes effect.
#[derive(Clone, Copy, Debug)]
pub enum Plan {
    /// The work waits at this step, and the process still answers collectors.
    Dawdle(usize),
    /// The whole process stops at this step.
    Freeze(usize),
    /// Each request is delayed at random, now and then for long.
    Jitter(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Before,
    Stopped,
    After,
    /// Only the write at which it stopped arrives.
    Killed,
}

#[derive(Clone, Debug)]
pub struct Gate(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    real: Arc<dyn ObjectStore>,
    plan: Plan,
    steps: AtomicUsize,
    phase: watch::Sender<Phase>,
    random: Mutex<StdRng>,
}

impl Gate {
    pub fn new(real: Arc<dyn ObjectStore>, plan: Plan) -> Self {
        let random = StdRng::seed_from_u64(if let Plan::Jitter(seed) = plan { seed } else { 0 }).into();
        Self(Arc::new(Inner {
            real,
            plan,
            steps: 0.into(),
            phase: watch::Sender::new(Phase::Before),
            random,
        }))
    }

    pub async fn stopped(&self) {
        self.0.phase.subscribe().wait_for(|phase| *phase == Phase::Stopped).await.unwrap();
    }

    pub fn release(&self) {
        self.0.phase.send_replace(Phase::After);
    }

    pub fn kill(&self) {
        self.0.phase.send_replace(Phase::Killed);
    }

    async fn pass(&self) -> Result<()> {
        match self.0.plan {
            Plan::Dawdle(_) => {}
            Plan::Freeze(_) => self.unstopped().await,
            Plan::Jitter(_) => {
                let longest = if self.0.random.lock().random_ratio(1, 100) { 150 } else { 2 };
                let delay = self.0.random.lock().random_range(0..longest);
                if delay > 0 {
                    tokio::time::sleep(Duration::from_millis(delay)).await;
                }
            }
        }
        match *self.0.phase.borrow() {
            Phase::Killed => Err(Error::Generic { store: "gate", source: "killed".into() }),
            _ => Ok(()),
        }
    }

    async fn unstopped(&self) {
        self.0.phase.subscribe().wait_for(|phase| *phase != Phase::Stopped).await.unwrap();
    }

    async fn step(&self, location: &Path) {
        // Beats come with time, and would make one step's number mean something else in each run.
        let (uncounted, at) = match self.0.plan {
            Plan::Dawdle(at) => ("gc/", at),
            Plan::Freeze(at) => ("gc/state", at),
            Plan::Jitter(_) => return,
        };
        let is_counted = ![uncounted, "gc/probes"].iter().any(|start| location.as_ref().starts_with(start));
        if is_counted && self.0.steps.fetch_add(1, SeqCst) == at {
            self.0.phase.send_replace(Phase::Stopped);
            self.unstopped().await;
        }
    }

    async fn write<T>(&self, location: &Path, write: impl Future<Output = Result<T>>) -> Result<T> {
        self.pass().await?;
        self.step(location).await;
        let outcome = write.await;
        self.step(location).await;
        self.pass().await.and(outcome)
    }
}

impl fmt::Display for Gate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.real.fmt(f)
    }
}

#[async_trait::async_trait]
impl ObjectStore for Gate {
    async fn get_opts(&self, location: &Path, options: GetOptions) -> Result<GetResult> {
        self.pass().await?;
        let outcome = self.0.real.get_opts(location, options).await;
        self.pass().await.and(outcome)
    }

    async fn put_opts(&self, location: &Path, payload: PutPayload, options: PutOptions) -> Result<PutResult> {
        self.write(location, self.0.real.put_opts(location, payload, options)).await
    }

    async fn put_multipart_opts(
        &self,
        at: &Path,
        options: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        self.0.real.put_multipart_opts(at, options).await
    }

    fn delete_stream(&self, locations: BoxStream<'static, Result<Path>>) -> BoxStream<'static, Result<Path>> {
        let gate = self.clone();
        let delete = move |location: Result<Path>| {
            let gate = gate.clone();
            async move {
                let location = location?;
                gate.write(&location, gate.0.real.delete(&location)).await.map(|()| location)
            }
        };
        locations.then(delete).boxed()
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        let (gate, prefix) = (self.clone(), prefix.cloned());
        let listing = async move { gate.pass().await.map(|()| gate.0.real.list(prefix.as_ref())) };
        futures::TryStreamExt::try_flatten(stream::once(listing)).boxed()
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.0.real.list_with_delimiter(prefix).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.0.real.copy_opts(from, to, options).await
    }
}
