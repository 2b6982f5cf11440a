//! Templates as E2B's clients see them. Every repository of names is one, and its ID is its name.
//!
//! An image or a checkpoint shows as a finished build whose ID has its snapshot's bytes.

use aenv_registry_cache::{Build, BuildId, BuildState, Name, Named, SnapshotId, TemplateRecord};
use futures::{StreamExt, TryStreamExt, future, stream};
use jiff::Timestamp;

use crate::Builder;
use crate::error::{Error, Result};
use crate::tags::{has_tag, name_of};

const CONCURRENT_READS: usize = 16;
/// How many of a repository's names are searched for a snapshot's ID.
const MAX_SEARCHED: usize = 10_000;

pub struct Summary {
    pub repository: String,
    pub is_public: bool,
    pub created_at: Timestamp,
    pub updated_at: Timestamp,
    pub build_count: usize,
    /// What its name alone starts.
    pub default: Option<Build>,
    /// The last to be tagged `default`, or else the last of all.
    pub latest: Option<Build>,
}

impl Builder {
    pub async fn summary(&self, template: &str) -> Result<Summary> {
        let name: Name = template.parse()?;
        let repository = name.repository();
        let record = self.catalogue.template(repository).await?;
        let tag = |tag: &str| record.as_ref().and_then(|record| record.tags.get(tag));
        let mut default = None;
        for name in repository.parse::<Name>()?.candidates() {
            if let Some(named) = self.catalogue.name(&name).await? {
                let built =
                    self.recorded_if(tag(name.version()).and_then(|tag| Some(tag.ready?.build))).await?;
                let made_it = |it: &Build| !matches!(it.state, BuildState::Ready { snapshot, .. } if snapshot != named.snapshot);
                default = Some(match built.filter(made_it) {
                    Some(build) => build,
                    None => self.as_build(&named).await?,
                });
                break;
            }
        }
        let coming = tag("default").filter(|tag| tag.ready != Some(tag.latest)).map(|tag| tag.latest.build);
        let mut latest = self.recorded_if(coming).await?.or(default.clone());
        if latest.is_none() {
            latest =
                self.recorded_if(record.as_ref().and_then(|record| record.builds.last().copied())).await?;
        }
        if latest.is_none()
            && let Some(named) = self.catalogue.versions(repository).boxed().try_next().await?
        {
            latest = Some(self.as_build(&named).await?);
        }
        let (is_public, created_at, updated_at, build_count) = match (record, &latest) {
            (Some(it), _) => (it.is_public, it.created_at, it.updated_at, it.builds.len()),
            (None, Some(build)) => (false, build.created_at, build.updated_at, 0),
            (None, None) => return Err(Error::UnknownTemplate(template.into())),
        };
        Ok(Summary {
            repository: repository.into(),
            is_public,
            created_at,
            updated_at,
            build_count,
            default,
            latest,
        })
    }

    /// The same, if it has the tag or the build that the reference may end in.
    pub async fn named(&self, reference: &str) -> Result<Summary> {
        let name: Name = reference.parse()?;
        if has_tag(&name) && self.host.find(reference).await?.is_none() {
            let record = self.catalogue.template(name.repository()).await?;
            record
                .filter(|it| it.tags.contains_key(name.version()))
                .ok_or_else(|| Error::UnknownTemplate(reference.into()))?;
        }
        self.summary(reference).await
    }

    /// Up to `limit`, by name, and the name after which the next page starts.
    pub async fn list(&self, after: Option<&str>, limit: usize) -> Result<(Vec<Summary>, Option<String>)> {
        let mut repositories = self.catalogue.repositories(after, limit + 1).await?;
        let next = (repositories.len() > limit).then(|| repositories[limit - 1].clone());
        repositories.truncate(limit);
        let summaries = stream::iter(repositories).map(|repository| async move {
            match self.summary(&repository).await {
                // It is only reserved, or has gone since it was listed. What is damaged is `fsck`'s to show.
                Err(Error::UnknownTemplate(_)) => Ok(None),
                Err(Error::Store(error)) if error.is_damage() => Ok(None),
                summary => summary.map(Some),
            }
        });
        Ok((summaries.buffered(CONCURRENT_READS).try_filter_map(future::ok).try_collect().await?, next))
    }

    pub async fn build(&self, template: &str, id: BuildId) -> Result<Build> {
        let name: Name = template.parse()?;
        if let Some(build) = self.recorded(id).await?.filter(|build| build.repository == name.repository()) {
            return Ok(build);
        }
        self.as_build(&self.unbuilt(name.repository(), id).await?.ok_or(Error::UnknownBuild(id))?).await
    }

    /// Up to `limit` of those that are wanted, the latest first, from after one of them. Each has its present tags.
    pub async fn builds(
        &self,
        template: &str,
        after: Option<BuildId>,
        limit: usize,
        is_wanted: impl Fn(&Build) -> bool,
    ) -> Result<Vec<Build>> {
        let (name, tags): (Name, _) = (template.parse()?, self.tags(template).await?);
        let record = self.catalogue.template(name.repository()).await?;
        let (mut ids, assigned) = record.map(|record| (record.builds, record.tags)).unwrap_or_default();
        ids.reverse();
        for tagged in &tags {
            if !ids.contains(&tagged.build) {
                ids.push(tagged.build);
            }
        }
        let skipped =
            after.map_or(0, |after| ids.iter().position(|&id| id == after).map_or(ids.len(), |at| at + 1));
        let mut builds = Vec::new();
        for &id in &ids[skipped..] {
            let own = || tags.iter().filter(|it| it.build == id).map(|it| &it.tag);
            let mut build = match (self.recorded(id).await?, own().next()) {
                (Some(build), _) => build,
                (None, Some(tag)) => {
                    let separator = if tag.contains(':') { '@' } else { ':' };
                    let name = format!("{}{separator}{tag}", name.repository()).parse()?;
                    let Some(named) = self.catalogue.name(&name).await? else { continue };
                    self.as_build(&named).await?
                }
                (None, None) => continue,
            };
            if build.state != BuildState::Requested {
                // A tag still starts this one until a later build that has it is ready.
                let still = assigned
                    .iter()
                    .filter(|(_, tag)| tag.ready.is_some_and(|it| it.build == id && it != tag.latest));
                build.tags = own().chain(still.map(|(name, _)| name)).cloned().collect();
                build.tags.sort();
                build.tags.dedup();
            }
            builds.extend(Some(build).filter(&is_wanted));
            if builds.len() == limit {
                break;
            }
        }
        Ok(builds)
    }

    /// Only a label, since an installation is one trust domain.
    pub async fn set_public(&self, template: &Summary, is_public: bool) -> Result<()> {
        let Summary { repository, created_at, .. } = template;
        let new = || TemplateRecord { created_at: *created_at, ..TemplateRecord::new(repository) };
        let change =
            |record: Option<TemplateRecord>| Some(TemplateRecord { is_public, ..record.unwrap_or_else(new) });
        Ok(self.catalogue.change_template(repository, change).await.map(drop)?)
    }

    /// Deletes a checkpoint by its ID, one tag, one build with its tags, or a whole template.
    pub async fn delete(&self, reference: &str) -> Result<()> {
        let name: Name = reference.parse()?;
        let repository = name.repository();
        let has_deleted = if reference.parse::<SnapshotId>().is_ok() && self.host.delete(reference).await? {
            true
        } else if let Ok(id) = name.version().parse() {
            self.delete_with_tags(repository, id).await?
        } else if has_tag(&name) {
            self.forget_tags(repository, &[name.version().into()]).await?
                | self.host.delete(reference).await?
        } else {
            self.delete_all(repository).await?
        };
        has_deleted.then_some(()).ok_or_else(|| Error::UnknownTemplate(reference.into()))
    }

    async fn delete_with_tags(&self, repository: &str, id: BuildId) -> Result<bool> {
        let Some(build) = self.recorded(id).await?.filter(|build| build.repository == repository) else {
            return Ok(self.host.delete(&name_of(repository, id).to_string()).await?);
        };
        let mut orphans = Vec::new();
        let forget = |record: Option<TemplateRecord>| {
            let mut record = record?;
            record.builds.retain(|&it| it != id);
            orphans.clear();
            record.tags.retain(|name, tag| {
                orphans
                    .extend(tag.ready.take_if(|ready| ready.build == id).map(|_| name_of(repository, name)));
                tag.latest = tag.ready.filter(|_| tag.latest.build == id).unwrap_or(tag.latest);
                tag.latest.build != id
            });
            Some(record)
        };
        let record = self.catalogue.change_template(repository, forget).await?;
        for name in orphans {
            let named = self.catalogue.name(&name).await?.map(|named| named.snapshot);
            if matches!(build.state, BuildState::Ready { snapshot, .. } if named == Some(snapshot)) {
                self.catalogue.unset_name(&name).await?;
            }
        }
        self.delete_build(repository, id).await?;
        if record.is_some_and(|record| record.builds.is_empty()) {
            self.catalogue.delete_template(repository).await?;
        }
        Ok(true)
    }

    /// The record goes last, so that a deletion that fails can be repeated.
    async fn delete_all(&self, repository: &str) -> Result<bool> {
        let record = self.catalogue.template(repository).await.or_else(|error| match error.is_damage() {
            true => Ok(Some(TemplateRecord::new(repository))),
            false => Err(error),
        })?;
        for &id in record.iter().flat_map(|record| &record.builds) {
            self.delete_build(repository, id).await?;
        }
        // This also finds a checkpoint that is not durable yet.
        let mut has_deleted = self.host.delete(repository).await?;
        let mut names = self.catalogue.versions(repository).boxed();
        while let Some(named) = names.try_next().await? {
            has_deleted |= self.host.delete(&named.name.to_string()).await?;
        }
        if record.is_some() {
            self.catalogue.delete_template(repository).await?;
        }
        Ok(has_deleted || record.is_some())
    }

    /// A name of the snapshot whose ID is shown as this build's.
    pub(crate) async fn unbuilt(&self, repository: &str, id: BuildId) -> Result<Option<Named>> {
        let names = self.catalogue.versions(repository).take(MAX_SEARCHED);
        Ok(names.try_filter(|named| future::ready(named.snapshot.0 == id.0)).boxed().try_next().await?)
    }

    async fn recorded_if(&self, id: Option<BuildId>) -> Result<Option<Build>> {
        match id {
            Some(id) => self.recorded(id).await,
            None => Ok(None),
        }
    }

    async fn as_build(&self, named: &Named) -> Result<Build> {
        let snapshot = self.catalogue.snapshot(named.snapshot).await?;
        let (shape, disk_size) =
            (self.host.shape_of(&snapshot), snapshot.disks.first().map_or(0, |disk| disk.size));
        Ok(Build {
            id: BuildId(snapshot.id.0),
            repository: named.name.repository().into(),
            cpus: shape.cpus,
            memory_mib: shape.memory_mib,
            min_free_disk_mib: None,
            is_resizable: snapshot.memory.is_none(),
            tags: vec![named.name.version().into()],
            created_at: named.set_at,
            updated_at: named.set_at,
            state: BuildState::Ready { snapshot: snapshot.id, disk_size },
        })
    }
}
