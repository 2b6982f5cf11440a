//! What a collection is asked, and what it answers.

use std::collections::HashSet;
use std::ops::AddAssign;
use std::time::Duration;

use serde::Serialize;

use super::census::Census;
use super::{Object, Pace};
use crate::{Error, MemberId};

pub const DEFAULT_GRACE: Duration = Duration::from_secs(120);
pub const DEFAULT_KEEP_BUILD_CACHE: Duration = Duration::from_secs(7 * 24 * 3600);

pub struct Options {
    /// Only find out what would go.
    pub dry_run: bool,
    /// How long an import may be silent before it is fenced.
    pub grace: Duration,
    /// Do nothing if a collection finished less than this long ago.
    pub unless_within: Option<Duration>,
    /// How long a cached build step or an uploaded context stays after its last use.
    pub keep_build_cache: Duration,
    pub pace: Pace,
    pub on_stage: Box<dyn Fn(Stage) + Send + Sync>,
}

impl Default for Options {
    fn default() -> Self {
        let (pace, on_stage) = (Pace::default(), Box::new(drop));
        Self {
            dry_run: false,
            grace: DEFAULT_GRACE,
            unless_within: None,
            keep_build_cache: DEFAULT_KEEP_BUILD_CACHE,
            pace,
            on_stage,
        }
    }
}

impl Options {
    pub(super) fn report(&self, stage: Stage) {
        (self.on_stage)(stage);
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Stage {
    /// For another collector, which runs at this place.
    AwaitingCollector(String),
    /// For these members, who are slow to answer.
    AwaitingMembers(Vec<String>),
    Marking,
    MarkingAgain,
    Repacking,
    Deleting,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Amount {
    pub count: u64,
    pub bytes: u64,
}

impl AddAssign for Amount {
    fn add_assign(&mut self, other: Self) {
        self.count += other.count;
        self.bytes += other.bytes;
    }
}

/// What went, or in a dry run would go.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Report {
    pub snapshots: Amount,
    pub layers: Amount,
    /// Those that were rewritten included.
    pub packs: Amount,
    /// Hooks, kept conversions and start-up records.
    pub hints: Amount,
    /// Contexts, and the records of cached steps.
    pub build_cache: Amount,
    pub abandoned_uploads: Amount,
    pub packs_rewritten: u64,
    /// The size of the packs that took their place. In a dry run it is an estimate.
    pub bytes_rewritten: u64,
    /// The imports that were fenced.
    pub fenced: Vec<String>,
    /// The members that did not answer a dry run, and that a real one would wait for.
    pub silent: Vec<String>,
    /// The keys to which a member may be uploading in parts.
    #[serde(skip)]
    pub busy_keys: HashSet<String>,
}

impl Report {
    pub fn bytes_freed(&self) -> u64 {
        let amounts =
            [self.snapshots, self.layers, self.packs, self.hints, self.build_cache, self.abandoned_uploads];
        amounts.iter().map(|amount| amount.bytes).sum::<u64>().saturating_sub(self.bytes_rewritten)
    }

    pub(super) fn count(&mut self, census: &Census) {
        for (object, bytes) in census.garbage() {
            *match object {
                Object::Snapshot(_) => &mut self.snapshots,
                Object::Layer(_) => &mut self.layers,
                Object::Pack(_) => &mut self.packs,
            } += Amount { count: 1, bytes };
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum CollectError {
    #[error(transparent)]
    Store(#[from] Error),
    #[error(
        "{node} does not answer, so nothing can be deleted; start it, or run `aenv-server reset` there, or if it \
         is gone for good, give it up with `aenv-image gc --fence {id}`"
    )]
    SilentNode { node: String, id: MemberId },
    #[error("another collection took over while this one was stalled")]
    Displaced,
    #[error(
        "what {root} needs cannot be known ({cause}), so nothing can be deleted; `aenv-image fsck` lists what to \
         import again or delete"
    )]
    Unknowable { root: String, cause: String },
}

impl CollectError {
    pub(super) fn following(root: String, error: Error) -> Self {
        match error {
            _ if error.is_damage() => Self::Unknowable { root, cause: crate::describe(&error) },
            _ => error.into(),
        }
    }
}
