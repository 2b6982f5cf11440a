//! What is known of a built template besides its names: `templates/REPOSITORY/!record`, an "AENVTMPL" record
//! in JSON.
//!
//! It keeps nothing alive. A finished build is an ordinary name, `REPOSITORY:BUILD-ID`, and so is each tag.

use std::collections::BTreeMap;

use futures::{Stream, TryStreamExt, future};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{BuildId, Catalogue, Name, Named};
use crate::Result;
use crate::format::{Format, FormatError};
use crate::gc::CONCURRENT_REQUESTS;
use crate::store::keys;

const TEMPLATE: Format = Format { name: "template", magic: *b"AENVTMPL", version: 1 };
/// After this many tags of one repository, a new listing is cheaper than reading on through the rest.
const TAGS_BEFORE_SKIP: usize = 1000;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TemplateRecord {
    pub repository: String,
    pub created_at: Timestamp,
    /// Also makes each version differ from all before it.
    pub updated_at: Timestamp,
    pub is_public: bool,
    /// Oldest first.
    pub builds: Vec<BuildId>,
    pub tags: BTreeMap<String, Tag>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tag {
    /// A build has its tags from when it starts, however it ends.
    pub latest: Assignment,
    /// The one that the tag's name was last pointed at.
    pub ready: Option<Assignment>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Assignment {
    pub build: BuildId,
    pub at: Timestamp,
}

impl TemplateRecord {
    pub fn new(repository: &str) -> Self {
        let (now, (builds, tags)) = (Timestamp::now(), Default::default());
        Self {
            repository: repository.into(),
            created_at: now,
            updated_at: now,
            is_public: false,
            builds,
            tags,
        }
    }
}

impl Catalogue {
    pub async fn template(&self, repository: &str) -> Result<Option<TemplateRecord>> {
        self.store.get(&keys::template(repository), |bytes| decode(repository, &bytes)).await
    }

    /// Replaces a record by what `change` makes of it, which may be called again if another writer was
    /// quicker. If that gives `None`, nothing is written. A damaged record counts as none.
    pub async fn change_template(
        &self,
        repository: &str,
        mut change: impl FnMut(Option<TemplateRecord>) -> Option<TemplateRecord>,
    ) -> Result<Option<TemplateRecord>> {
        let key = keys::template(repository);
        loop {
            let (record, version) = match self.store.get_versioned(&key, |it| decode(repository, it)).await? {
                Some(found) if found.value.as_ref().is_err_and(|it| it.is_damage()) => {
                    (None, Some(found.version))
                }
                Some(found) => (Some(found.value?), Some(found.version)),
                None => (None, None),
            };
            let Some(mut record) = change(record) else { return Ok(None) };
            record.updated_at = Timestamp::now();
            if self.store.swap(&key, version.as_ref(), TEMPLATE.seal_json(&record)).await? {
                return Ok(Some(record));
            }
        }
    }

    pub async fn delete_template(&self, repository: &str) -> Result<()> {
        self.store.delete(&keys::template(repository)).await
    }

    /// The names of exactly one repository.
    pub fn versions<'a>(&'a self, repository: &str) -> impl Stream<Item = Result<Named>> + use<'a> {
        let folder = keys::repository(keys::NAMES, repository);
        let start = format!("{folder}!");
        self.store
            .list(&folder)
            .try_take_while(move |it| future::ok(it.key.starts_with(&start)))
            .try_filter_map(|it| future::ok(keys::parse_name(&it.key)))
            .map_ok(move |name| async move { self.name(&name).await })
            .try_buffered(CONCURRENT_REQUESTS)
            .try_filter_map(future::ok)
    }

    /// Up to `limit` of the repositories that have a name or a record, from after one of them.
    pub async fn repositories(&self, after: Option<&str>, limit: usize) -> Result<Vec<String>> {
        let (mut all, built) = futures::try_join!(
            self.repositories_in(keys::NAMES, after, limit),
            self.repositories_in(keys::TEMPLATES, after, limit)
        )?;
        all.extend(built);
        all.sort_by_cached_key(|repository| keys::repository(keys::NAMES, repository) + "!");
        all.dedup();
        all.truncate(limit);
        Ok(all)
    }

    async fn repositories_in(&self, kind: &str, after: Option<&str>, limit: usize) -> Result<Vec<String>> {
        // No tag is this long, and no character of one comes later.
        let past = |repository: &str| format!("{}!{}", keys::repository(kind, repository), "z".repeat(129));
        let (mut found, mut repeats) = (Vec::<String>::new(), 0);
        let mut listing = self.store.list_after(kind, after.map(past).as_deref());
        while found.len() < limit
            && let Some(listed) = listing.try_next().await?
        {
            let Some(name) = keys::parse_name_in(kind, &listed.key) else { continue };
            if found.last().is_none_or(|last| last != name.repository()) {
                found.push(name.repository().into());
                repeats = 0;
            }
            repeats += 1;
            if repeats == TAGS_BEFORE_SKIP {
                listing = self.store.list_after(kind, Some(&past(name.repository())));
            }
        }
        Ok(found)
    }

    /// Gives a further name to what `source` means. Returns false, and sets nothing, if that has changed.
    ///
    /// No member need hold the snapshot: the old root outlasts the writing of the new one, so of a collector's
    /// two markings, one sees either.
    pub async fn name_again(&self, source: &Named, name: &Name) -> Result<bool> {
        self.name_from_root(&keys::name(&source.name), source.snapshot, name).await
    }

    pub(super) async fn name_from_root(
        &self,
        root: &str,
        snapshot: crate::SnapshotId,
        name: &Name,
    ) -> Result<bool> {
        self.set_name(name, snapshot).await?;
        let is_kept = self.root_target(root).await? == Some(snapshot);
        if !is_kept {
            self.unset_name(name).await?;
        }
        Ok(is_kept)
    }
}

fn decode(repository: &str, bytes: &[u8]) -> Result<TemplateRecord, FormatError> {
    match TEMPLATE.open_json::<TemplateRecord>(bytes)? {
        record if record.repository == repository => Ok(record),
        _ => Err(FormatError::damaged("the record of another template")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_are_pinned() {
        let body = concat!(
            r#"{"repository":"a:1/b","created_at":"1970-01-01T00:00:01Z","updated_at":"1970-01-01T00:00:02Z","#,
            r#""is_public":false,"builds":["01010101-0101-0101-0101-010101010101"],"tags":{"v1":{"latest":"#,
            r#"{"build":"01010101-0101-0101-0101-010101010101","at":"1970-01-01T00:00:01Z"},"ready":null}}}"#
        );
        let bytes = TEMPLATE.seal_json(&serde_json::from_str::<TemplateRecord>(body).unwrap());
        assert_eq!(bytes[..bytes.len() - 16], [b"AENVTMPL\x01\0\0\0", body.as_bytes()].concat());
        assert_eq!(keys::template("a:1/b"), "templates/a!1/b/!record");
        assert!(decode("a:1/b", &bytes).is_ok() && decode("b", &bytes).is_err());
    }
}
