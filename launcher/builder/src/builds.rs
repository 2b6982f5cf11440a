//! A build's life: requested, started, kept alive, and ended.
//!
//! Its record and log are in the store, so any node can tell how it is going. The node that runs it renews the
//! record. Whoever reads one that its node has stopped renewing marks it failed, by a conditional write.

use std::sync::Arc;
use std::time::Duration;

use aenv_recipe::{Recipe, Source};
use aenv_registry_cache::{Build, BuildId, BuildState, LogEntry, LogLevel, Name, TemplateRecord, describe};
use aenv_vmm::Shape;
use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use crate::error::{Error, Failure, Result};
use crate::log::{Log, printable};
use crate::run::Run;
use crate::tags::{checked_tags, name_of};
use crate::{Builder, Login, actions};

/// Those that run and those that wait their turn.
const MAX_BUILDS: usize = 1000;
const LOG_INTERVAL: Duration = Duration::from_secs(2);
const RENEWAL_INTERVAL: Duration = Duration::from_secs(15);
const LONGEST_SILENCE: SignedDuration = SignedDuration::from_secs(120);
/// E2B's clients allow an upload an hour.
const LONGEST_UPLOADS: SignedDuration = SignedDuration::from_hours(2);

pub struct Request {
    /// It may have a tag.
    pub name: String,
    pub tags: Vec<String>,
    pub shape: Shape,
    pub is_resizable: bool,
    pub min_free_disk_mib: Option<u64>,
}

pub struct Order {
    pub recipe: Recipe,
    pub login: Option<Login>,
    /// Nothing is taken from the cache.
    pub force: bool,
}

#[derive(Default)]
pub(crate) struct Running {
    pub log: Log,
    /// Of the step that is under way.
    pub title: Mutex<Option<String>>,
    pub cancelled: CancellationToken,
}

impl Builder {
    /// Returns the template too.
    pub async fn request(&self, request: Request) -> Result<(Build, TemplateRecord)> {
        let (repository, tags) = checked_tags(&request.name, request.tags)?;
        let now = Timestamp::now();
        let build = Build {
            id: BuildId::random(),
            repository,
            cpus: request.shape.cpus,
            memory_mib: request.shape.memory_mib,
            min_free_disk_mib: request.min_free_disk_mib,
            is_resizable: request.is_resizable,
            tags: if tags.is_empty() { vec!["default".into()] } else { tags },
            created_at: now,
            updated_at: now,
            state: BuildState::Requested,
        };
        self.catalogue.put_build(&build).await?;
        let add = |record: Option<TemplateRecord>| {
            let mut record = record.unwrap_or_else(|| TemplateRecord::new(&build.repository));
            record.builds.retain(|&id| id != build.id);
            record.builds.push(build.id);
            Some(record)
        };
        let record = self.catalogue.change_template(&build.repository, add).await?;
        Ok((build, record.expect("the change always gives one")))
    }

    /// Returns once it has its tags. Asking again, as a client that lost the answer does, changes nothing.
    pub async fn start(self: &Arc<Self>, template: &str, id: BuildId, order: Order) -> Result<()> {
        order.recipe.check().map_err(|error| Error::Invalid(error.to_string()))?;
        let (this, template) = (self.clone(), template.to_owned());
        // A task of its own, so that a client that goes away cannot stop it half done.
        tokio::spawn(async move { this.begin(&template, id, order).await }).await.expect("it does not panic")
    }

    async fn begin(self: Arc<Self>, template: &str, id: BuildId, order: Order) -> Result<()> {
        let repository = template.parse::<Name>()?.repository().to_owned();
        let found = self.catalogue.build(id).await?.filter(|(build, _)| build.repository == repository);
        let (build, version) = found.ok_or(Error::UnknownBuild(id))?;
        match build.state {
            BuildState::Requested => self.check_contexts(&order.recipe).await?,
            BuildState::Running { .. } => return Ok(()),
            _ => return Err(Error::Invalid(format!("the build {id} has ended; ask for a new one"))),
        }
        let running = Arc::new(Running::default());
        match &mut *self.running.lock() {
            all if all.contains_key(&id) => return Ok(()),
            all if all.len() >= MAX_BUILDS => return Err(Error::Full),
            all => drop(all.insert(id, running.clone())),
        }
        let build =
            Build { state: BuildState::Running { node: self.node }, updated_at: Timestamp::now(), ..build };
        let claimed = async {
            let is_ours = self.catalogue.replace_build(&build, &version).await?;
            if is_ours {
                self.assign(&build.repository, &build.tags, id, build.updated_at).await?;
            }
            Ok(is_ours)
        };
        match claimed.await {
            Ok(true) => {
                tokio::spawn(self.see_through(build, order, running));
                Ok(())
            }
            outcome => {
                self.running.lock().remove(&id);
                outcome.map(drop)
            }
        }
    }

    async fn check_contexts(&self, recipe: &Recipe) -> Result<()> {
        for step in recipe.stages.iter().flat_map(|stage| &stage.steps) {
            for source in step.action.sources() {
                if let Source::Context { hash, .. } = source
                    && self.catalogue.use_context(actions::context_id(hash)).await?.is_none()
                {
                    return Err(Error::Invalid(format!(
                        "the files of step {} have not been uploaded",
                        step.label
                    )));
                }
            }
        }
        Ok(())
    }

    async fn see_through(self: Arc<Self>, build: Build, order: Order, running: Arc<Running>) {
        let (id, log, began) = (build.id, &running.log, Instant::now());
        let over = CancellationToken::new();
        let work = async {
            let _over = over.drop_guard_ref();
            self.run(&build, &order, &running).await
        };
        let (outcome, ()) = tokio::join!(work, self.keep_alive(id, &running, &over));
        let state = outcome.unwrap_or_else(|failure| {
            let step = log.step();
            let what = match (running.title.lock().take(), step.as_deref()) {
                (Some(title), Some(label)) => format!("step {label} ({title}) failed"),
                (_, Some("base")) => "the base cannot be used".into(),
                _ => "the template cannot be finished".into(),
            };
            BuildState::Failed { step, message: printable(&format!("{what}: {}", describe(&failure))) }
        });
        match &state {
            BuildState::Failed { message, .. } => log.add(LogLevel::Error, message.clone()),
            _ => log.info(format!("Built in {:.1} seconds", began.elapsed().as_secs_f32())),
        }
        while let Err(error) = self.conclude(&build, &state, log).await {
            tracing::warn!(build = %id, error = describe(&error), "the end of a build is not recorded yet");
            sleep(RENEWAL_INTERVAL).await;
        }
        let is_ready = matches!(state, BuildState::Ready { .. });
        tracing::info!(build = %id, template = build.repository, is_ready, "a build has ended");
        self.running.lock().remove(&id);
    }

    async fn run(
        self: &Arc<Self>,
        build: &Build,
        order: &Order,
        running: &Running,
    ) -> Result<BuildState, Failure> {
        if self.turns.available_permits() == 0 {
            running.log.info("Waiting for other builds on this node");
        }
        let _turn =
            running.cancelled.run_until_cancelled(self.turns.acquire()).await.ok_or(Failure::Cancelled)?;
        let (snapshot, disk_size) =
            Run::all(self, running, build, order, &name_of(&build.repository, build.id)).await?;
        Ok(BuildState::Ready { snapshot, disk_size })
    }

    /// Stores the log and renews the record. No write of its own is under way when it returns.
    async fn keep_alive(&self, id: BuildId, running: &Running, over: &CancellationToken) {
        let (mut stored, mut renewed) = (0, Instant::now());
        while over.run_until_cancelled(sleep(LOG_INTERVAL)).await.is_some() {
            let news = running.log.read(|entries| (entries.len() > stored).then(|| entries.to_vec()));
            if let Some(entries) = news
                && self.catalogue.put_build_log(id, &entries).await.is_ok()
            {
                stored = entries.len();
            }
            if renewed.elapsed() >= RENEWAL_INTERVAL {
                renewed = Instant::now();
                if let Ok(false) = self.set_state(id, BuildState::Running { node: self.node }).await {
                    running.cancelled.cancel();
                }
            }
        }
    }

    /// The log and the tags come first, since a client acts on them once it sees the end. Safe to repeat.
    async fn conclude(&self, build: &Build, state: &BuildState, log: &Log) -> Result<()> {
        self.catalogue.put_build_log(build.id, &log.read(<[_]>::to_vec)).await?;
        if matches!(state, BuildState::Ready { .. }) && self.set_state(build.id, build.state.clone()).await? {
            self.promote(&build.repository, build.id, &build.tags, build.updated_at).await?;
        }
        if !self.set_state(build.id, state.clone()).await? && self.catalogue.build(build.id).await?.is_none()
        {
            self.delete_build(&build.repository, build.id).await?;
        }
        Ok(())
    }

    /// Returns false if the build is no longer this node's to run.
    async fn set_state(&self, id: BuildId, state: BuildState) -> Result<bool> {
        while let Some((build, version)) = self.catalogue.build(id).await?
            && build.state == (BuildState::Running { node: self.node })
        {
            let build = Build { state: state.clone(), updated_at: Timestamp::now(), ..build };
            if self.catalogue.replace_build(&build, &version).await? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// A build as it is now.
    pub(crate) async fn recorded(&self, id: BuildId) -> Result<Option<Build>> {
        while let Some((build, version)) = self.catalogue.build(id).await? {
            let silence = Timestamp::now().duration_since(build.updated_at);
            let why = match build.state {
                _ if self.running.lock().contains_key(&id) => return Ok(Some(build)),
                BuildState::Running { node } if node == self.node => {
                    "its server was restarted, or lost the store"
                }
                BuildState::Running { .. } if silence > LONGEST_SILENCE => "its node has stopped",
                BuildState::Requested if silence > LONGEST_UPLOADS => "its client never started it",
                _ => return Ok(Some(build)),
            };
            let message =
                format!("the build did not finish, because {why}; finished steps are cached, so build again");
            let build = Build {
                state: BuildState::Failed { step: None, message },
                updated_at: Timestamp::now(),
                ..build
            };
            if self.catalogue.replace_build(&build, &version).await? {
                return Ok(Some(build));
            }
        }
        Ok(None)
    }

    /// Read it after the build's state, and it is whole if that says that the build has ended.
    pub async fn read_log<T>(&self, id: BuildId, read: impl FnOnce(&[LogEntry]) -> T) -> Result<T> {
        let running = self.running.lock().get(&id).cloned();
        match running {
            Some(running) => Ok(running.log.read(read)),
            None => Ok(read(&self.catalogue.build_log(id).await?)),
        }
    }

    /// Another node notices when it next renews the record.
    pub(crate) async fn delete_build(&self, repository: &str, id: BuildId) -> Result<()> {
        self.catalogue.delete_build(id).await?;
        if let Some(running) = self.running.lock().get(&id) {
            running.cancelled.cancel();
        }
        Ok(self.catalogue.unset_name(&name_of(repository, id)).await?)
    }
}
