//! Who has a layer: asking that once for many layers and many readers, and remembering the answer.

use std::io;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use lru::LruCache;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, timeout, timeout_at};

use super::{Link, Rank, Route};
use crate::LayerId;

const ANSWER_LIFE: Duration = Duration::from_secs(30);
/// For so long after its last question about a layer, a node counts as fetching it.
const FETCHING: Duration = Duration::from_secs(60);
/// An answer that comes too late for one read still serves the next.
const LATE_ANSWER: Duration = Duration::from_secs(2);
/// For so long after a question has failed, none is asked.
const RESPITE: Duration = Duration::from_secs(5);
const REMEMBERED_LAYERS: NonZeroUsize = NonZeroUsize::new(16 << 10).unwrap();
const MAX_SOURCES: usize = 3;

pub struct Sources(Mutex<State>);

struct State {
    questions: LruCache<LayerId, Question>,
    failed: Option<Instant>,
}

#[derive(Clone)]
struct Question {
    /// When the layer was first asked about, in Unix microseconds.
    since: u64,
    asked: Instant,
    /// Closed while `None` if it failed.
    answer: watch::Receiver<Option<Arc<[String]>>>,
}

impl Question {
    fn stands(&self) -> bool {
        let has_failed = self.answer.has_changed().is_err() && self.answer.borrow().is_none();
        !has_failed && self.asked.elapsed() < ANSWER_LIFE
    }

    /// A node with fewer sources came earlier, whatever the clocks say.
    fn rank(&self, sources: usize) -> Rank {
        (sources as u64) << 56 | self.since
    }
}

impl Default for Sources {
    fn default() -> Self {
        Self(Mutex::new(State { questions: LruCache::sparse(REMEMBERED_LAYERS), failed: None }))
    }
}

impl Sources {
    pub fn knows(&self, layers: &[LayerId]) -> bool {
        let state = self.0.lock();
        layers.iter().all(|layer| state.questions.peek(layer).is_some_and(Question::stands))
    }

    pub fn is_fetching(&self, layer: LayerId) -> bool {
        self.0.lock().questions.peek(&layer).is_some_and(|question| question.asked.elapsed() < FETCHING)
    }

    pub fn forget(&self) {
        self.0.lock().questions.clear();
    }
}

impl Link {
    /// Asks, in the background, about those of the layers for which no answer stands or is on its way.
    pub(super) fn look_up(self: &Arc<Self>, layers: &[LayerId]) {
        let mut state = self.sources.0.lock();
        if state.failed.is_some_and(|at| at.elapsed() < RESPITE) {
            return;
        }
        let now = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_micros() as u64);
        let (mut unknown, mut senders) = (Vec::new(), Vec::new());
        for &layer in layers {
            let since = match state.questions.get(&layer) {
                Some(question) if question.stands() => continue,
                earlier => earlier.map_or(now, |question| question.since),
            };
            let (sender, answer) = watch::channel(None);
            state.questions.put(layer, Question { since, asked: Instant::now(), answer });
            unknown.push(layer);
            senders.push(sender);
        }
        if !unknown.is_empty() {
            tokio::spawn(self.clone().put_question(unknown, senders));
        }
    }

    async fn put_question(
        self: Arc<Self>,
        layers: Vec<LayerId>,
        senders: Vec<watch::Sender<Option<Arc<[String]>>>>,
    ) {
        let answers = timeout(self.patience.sources + LATE_ANSWER, self.cluster.sources(&layers)).await;
        match answers.map_err(io::Error::from).flatten() {
            Ok(answers) if answers.len() == layers.len() => {
                for (sender, addresses) in senders.iter().zip(answers) {
                    sender.send_replace(Some(addresses.into_iter().take(MAX_SOURCES).collect()));
                }
            }
            failed => {
                let error =
                    failed.map_or_else(|error| error.to_string(), |_| "a list of another length".into());
                tracing::debug!(error, "cannot learn who has layers; reading the store");
                self.sources.0.lock().failed = Some(Instant::now());
            }
        }
    }

    /// From what has been asked already. It waits a little for answers that are on their way.
    pub(super) async fn route(&self, layers: &[LayerId]) -> Route {
        let mut route = Route::default();
        for &layer in layers {
            let Some(mut question) = self.sources.0.lock().questions.peek(&layer).cloned() else { continue };
            let _ =
                timeout_at(question.asked + self.patience.sources, question.answer.wait_for(Option::is_some))
                    .await;
            if let Some(sources) = question.answer.borrow().clone().filter(|sources| !sources.is_empty()) {
                route.rank = route.rank.max(question.rank(sources.len()));
                route.sources.insert(layer, sources);
            }
        }
        route
    }
}
