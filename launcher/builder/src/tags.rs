//! Tags. Each is an ordinary name, which an import or a snapshot may also set, so names have the last word on
//! what starts. The template's record adds which build a tag means, and which one is on its way.

use std::collections::{BTreeMap, HashMap};

use aenv_registry_cache::{Assignment, Build, BuildId, BuildState, Name, Named, Tag, TemplateRecord};
use futures::{StreamExt, TryStreamExt};
use jiff::Timestamp;

use crate::Builder;
use crate::error::{Error, Result};

const MAX_TAGS: usize = 100;
/// One repository may hold a million images.
const MAX_LISTED: usize = 10_000;

pub struct Tagged {
    pub tag: String,
    /// For what no build made, its snapshot's ID.
    pub build: BuildId,
    pub at: Timestamp,
}

pub(crate) fn name_of(repository: &str, tag: impl std::fmt::Display) -> Name {
    format!("{repository}:{tag}").parse().expect("both parts have been checked")
}

pub(crate) fn has_tag(name: &Name) -> bool {
    name.candidates().len() == 1
}

/// The repository, and the name's own tag with the others. These may be written `NAME:TAG` too.
pub(crate) fn checked_tags(name: &str, others: Vec<String>) -> Result<(String, Vec<String>)> {
    let name: Name = name.parse()?;
    let (repository, mut tags) = (name.repository(), Vec::new());
    if others.len() > MAX_TAGS {
        return Err(Error::Invalid(format!("at most {MAX_TAGS} tags can be given at once")));
    }
    for tag in has_tag(&name).then(|| name.version().to_owned()).into_iter().chain(others) {
        let tag = tag.strip_prefix(repository).and_then(|rest| rest.strip_prefix(':')).unwrap_or(&tag);
        let is_fit = format!("{repository}:{tag}").parse::<Name>().is_ok_and(|name| name.version() == tag);
        if !is_fit || tag.contains(':') || tag.parse::<BuildId>().is_ok() {
            return Err(Error::Invalid(format!(
                "{tag:.200?} is not a tag: use 1 to 128 letters, digits, '.', '_' and '-', and no UUID"
            )));
        }
        if !tags.iter().any(|it| it == tag) {
            tags.push(tag.to_owned());
        }
    }
    Ok((repository.into(), tags))
}

impl Builder {
    /// The latest first.
    pub async fn tags(&self, template: &str) -> Result<Vec<Tagged>> {
        let name: Name = template.parse()?;
        let record = self.catalogue.template(name.repository()).await?;
        let names: Vec<Named> =
            self.catalogue.versions(name.repository()).take(MAX_LISTED).try_collect().await?;
        if record.is_none() && names.is_empty() {
            return Err(Error::UnknownTemplate(template.into()));
        }
        let (mut made, mut all) = (HashMap::new(), BTreeMap::new());
        for named in names {
            match named.name.version().parse::<BuildId>() {
                Ok(build) => drop(made.insert(build, named.snapshot)),
                Err(_) => drop(
                    all.insert(named.name.version().to_owned(), (BuildId(named.snapshot.0), named.set_at)),
                ),
            }
        }
        for (tag, Tag { latest, ready }) in record.into_iter().flat_map(|record| record.tags) {
            let (named, promoted) = (all.get(&tag), ready.and_then(|ready| made.get(&ready.build)));
            let is_as_promoted =
                named.zip(promoted).is_some_and(|((named, _), promoted)| named.0 == promoted.0);
            let is_coming = ready != Some(latest) && named.is_none_or(|&(_, set_at)| set_at <= latest.at);
            // A build that is about to end has changed the record, and will change the name next.
            let is_running = |build: Build| matches!(build.state, BuildState::Running { .. });
            if is_as_promoted || is_coming || self.recorded(latest.build).await?.is_some_and(is_running) {
                all.insert(tag, (latest.build, latest.at));
            }
        }
        let mut all: Vec<_> = all.into_iter().map(|(tag, (build, at))| Tagged { tag, build, at }).collect();
        all.sort_by_key(|tagged| std::cmp::Reverse(tagged.at));
        Ok(all)
    }

    /// Gives tags to what `target` means. Returns that build, and the tags in their plain form.
    pub async fn add_tags(&self, target: &str, tags: Vec<String>) -> Result<(BuildId, Vec<String>)> {
        let name: Name = target.parse()?;
        let (repository, tags) = checked_tags(name.repository(), tags)?;
        if tags.is_empty() {
            return Err(Error::Invalid("no tag was given".into()));
        }
        // A checkpoint has its name only once it is durable.
        self.host.find(target).await?;
        let unknown = || Error::UnknownTemplate(target.into());
        let build = match name.version().parse::<BuildId>() {
            Ok(build) => build,
            Err(_) => {
                let (all, meant) = (self.tags(&repository).await?, name.candidates());
                meant
                    .iter()
                    .find_map(|it| all.iter().find(|tag| tag.tag == it.version()))
                    .ok_or_else(unknown)?
                    .build
            }
        };
        match self.recorded(build).await?.filter(|build| build.repository == repository).map(|it| it.state) {
            Some(BuildState::Failed { .. }) => {
                return Err(Error::Invalid(format!("the build of {target} failed")));
            }
            Some(_) => {
                let now = Timestamp::now();
                self.assign(&repository, &tags, build, now).await?;
                // If it has none yet, its own node promotes these when it ends.
                if self.catalogue.name(&name_of(&repository, build)).await?.is_some() {
                    self.promote(&repository, build, &tags, now).await?;
                }
            }
            None => {
                let source = self.unbuilt(&repository, build).await?.ok_or_else(unknown)?;
                self.forget_tags(&repository, &tags).await?;
                for tag in &tags {
                    if !self.catalogue.name_again(&source, &name_of(&repository, tag)).await? {
                        return Err(unknown());
                    }
                }
            }
        }
        Ok((build, tags))
    }

    /// Their builds stay, under their IDs.
    pub async fn remove_tags(&self, template: &str, tags: Vec<String>) -> Result<()> {
        let (repository, tags) = checked_tags(template, tags)?;
        if tags.is_empty() {
            return Err(Error::Invalid("no tag was given".into()));
        }
        self.summary(&repository).await?;
        self.forget_tags(&repository, &tags).await?;
        for tag in &tags {
            self.catalogue.unset_name(&name_of(&repository, tag)).await?;
        }
        Ok(())
    }

    /// Returns whether the record had any of them.
    pub(crate) async fn forget_tags(&self, repository: &str, tags: &[String]) -> Result<bool> {
        let forget = |record: Option<TemplateRecord>| {
            let mut record = record.filter(|record| tags.iter().any(|tag| record.tags.contains_key(tag)))?;
            record.tags.retain(|tag, _| !tags.contains(tag));
            Some(record)
        };
        Ok(self.catalogue.change_template(repository, forget).await?.is_some())
    }

    pub(crate) async fn assign(
        &self,
        repository: &str,
        tags: &[String],
        build: BuildId,
        at: Timestamp,
    ) -> Result<()> {
        let latest = Assignment { build, at };
        let assign = |record: Option<TemplateRecord>| {
            let mut record = record?;
            for tag in tags {
                record.tags.entry(tag.clone()).or_insert(Tag { latest, ready: None }).latest = latest;
            }
            Some(record)
        };
        let changed = self.catalogue.change_template(repository, assign).await?;
        changed.map(drop).ok_or_else(|| Error::UnknownTemplate(repository.into()))
    }

    /// Points a finished build's tags at it: those that it has, and those that it was given `at` and that no later
    /// build has finished with.
    pub(crate) async fn promote(
        &self,
        repository: &str,
        build: BuildId,
        given: &[String],
        at: Timestamp,
    ) -> Result<()> {
        let promote = |record: Option<TemplateRecord>| {
            let mut record = record?;
            for (name, tag) in &mut record.tags {
                if tag.latest.build == build {
                    tag.ready = Some(tag.latest);
                } else if given.contains(name) && tag.ready.is_none_or(|ready| ready.at < at) {
                    tag.ready = Some(Assignment { build, at });
                }
            }
            Some(record)
        };
        let tags =
            self.catalogue.change_template(repository, promote).await?.into_iter().flat_map(|it| it.tags);
        for (tag, _) in tags.filter(|(_, tag)| tag.ready.is_some_and(|ready| ready.build == build)) {
            self.point(repository, &tag, build).await?;
        }
        Ok(())
    }

    /// Whoever writes a name reads the record again afterwards, so racing writers end in agreement with it.
    async fn point(&self, repository: &str, tag: &str, mut build: BuildId) -> Result<()> {
        let name = name_of(repository, tag);
        while let Some(source) = self.catalogue.name(&name_of(repository, build)).await? {
            self.catalogue.name_again(&source, &name).await?;
            match self.catalogue.template(repository).await?.and_then(|record| record.tags.get(tag)?.ready) {
                Some(ready) if ready.build == build => break,
                Some(ready) => build = ready.build,
                None => return Ok(self.catalogue.unset_name(&name).await?),
            }
        }
        Ok(())
    }
}
