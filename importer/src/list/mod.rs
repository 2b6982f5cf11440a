//! Imports the entries of a list, so that a run which was cut short can be repeated at little cost.
//!
//! A finished entry leaves a note in the store: this source, with these options, gave that snapshot.
//! While the entry's name still leads to that snapshot, the source is not even asked. A name that merely exists
//! proves nothing, since the list may have been edited.

mod parse;

use aenv_registry_cache::{Name, SnapshotId};
pub use parse::{Entry, Line, list_words, parse_list};

use crate::{ImportOptions, Imported, Importer, OnProgress, Result, convert};

#[derive(Clone, Debug)]
pub enum Outcome {
    Imported(Box<Imported>),
    Skipped { name: Name, snapshot: SnapshotId },
}

/// What to do with an entry that an earlier run finished.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finished {
    Skip,
    /// Ask its source again, in case a tag has moved.
    Refresh,
}

impl Importer {
    pub async fn import_entry(
        &self,
        entry: &Entry,
        finished: Finished,
        report: OnProgress,
    ) -> Result<Outcome> {
        let catalogue = self.registry.catalogue();
        let ImportOptions { disk_size, user, workdir, .. } = &self.options;
        // Kept as a conversion, which is a hint that holds nothing alive. Its key says all that matters.
        let note = |snapshot: SnapshotId| {
            format!(
                "entry v{} {snapshot} {disk_size} {user:?} {workdir:?} {}",
                convert::VERSION,
                entry.source
            )
        };
        if let Some(name) = entry.known_name().filter(|_| finished == Finished::Skip)
            && let Some(named) = catalogue.name(&name).await?
            && catalogue.conversion(&note(named.snapshot)).await?.is_some()
        {
            return Ok(Outcome::Skipped { name, snapshot: named.snapshot });
        }
        let imported = self.import(&entry.source, entry.name.as_ref(), report).await?;
        if let Some(top) = imported.layers.last() {
            catalogue.put_conversion(&note(imported.snapshot.id), top.stored.id()).await?;
        }
        Ok(Outcome::Imported(imported.into()))
    }
}
