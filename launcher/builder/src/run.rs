//! Going through a recipe: finding each base, and taking each step from the cache or from a VM.

use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_recipe::{Action, Base, Recipe, Source, Stage, Step};
use aenv_registry_cache::{Build, Built, Name, RunConfig, Snapshot, SnapshotId, describe};
use aenv_vmm::Shape;
use futures::FutureExt;
use parking_lot::Mutex;
use serde::Serialize;
use tokio::sync::OwnedMutexGuard;
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::actions::{self, Bench};
use crate::agent::Agent;
use crate::builds::{Order, Running};
use crate::error::{Error, Failure};
use crate::log::Log;
use crate::{Builder, HostError, Origin, Workshop};

/// Part of every step's key. Change it when a step comes to leave something else.
const KEY_CONTEXT: &str = "aenv build step 1";
/// E2B's `base` template is built from this image, and its clients' builds start from it by default.
const E2B_BASE: &str = "e2bdev/base";
const LONGEST_BUILD: Duration = Duration::from_secs(4 * 3600);
const RETRY_DELAY: Duration = Duration::from_secs(2);
const UPLOAD_ATTEMPTS: usize = 5;
const PROGRESS_INTERVAL: Duration = Duration::from_secs(2);
/// How long a failure to add the tools is taken to last.
const TOOLS_REST: Duration = Duration::from_secs(600);
const MAX_TITLE: usize = 300;

/// Where a stage has got to.
#[derive(Clone)]
struct State {
    origin: Origin,
    /// Of the template that it started from.
    inherited: Option<Built>,
}

/// What is done in one VM.
#[derive(Clone, Copy, Serialize)]
enum Job<'a> {
    Step(&'a Action),
    /// Has a snapshot with memory write out its disk.
    Settle,
    /// Makes an empty filesystem fit to be a root.
    Prepare,
    Finish(&'a Built, Option<u64>),
}

impl Job<'_> {
    /// Doing one of aenv's own first steps again would cost every template of that base its cache.
    fn can_be_forced(self) -> bool {
        !matches!(
            self,
            Self::Settle | Self::Prepare | Self::Step(Action::AddAccount { .. } | Action::AddTools)
        )
    }

    fn starts_services(self) -> bool {
        matches!(self, Self::Finish(built, _) if built.start_command.is_some() || built.ready_command.is_some())
    }

    fn keeps_memory(self) -> bool {
        matches!(self, Self::Finish(Built { start_command: Some(_), .. }, _))
    }
}

pub struct Run<'a> {
    builder: &'a Arc<Builder>,
    running: &'a Running,
    build: &'a Build,
    order: &'a Order,
    log: &'a Log,
    deadline: tokio::time::Instant,
    is_forced: bool,
    stages: Vec<State>,
    /// This node keeps them until the build ends.
    captured: Vec<SnapshotId>,
    uploads: JoinSet<()>,
}

impl<'a> Run<'a> {
    /// Builds the snapshot and gives it this name. Returns it, and the size of its disk.
    pub async fn all(
        builder: &'a Arc<Builder>,
        running: &'a Running,
        build: &'a Build,
        order: &'a Order,
        name: &Name,
    ) -> Result<(SnapshotId, u64), Failure> {
        let mut run = Self {
            builder,
            running,
            build,
            order,
            log: &running.log,
            deadline: tokio::time::Instant::now() + LONGEST_BUILD,
            is_forced: order.force,
            stages: Vec::new(),
            captured: Vec::new(),
            uploads: JoinSet::new(),
        };
        let outcome = run.recipe(&order.recipe, name).await;
        // Also after a failure, so that the next try starts where this one stopped.
        while run.uploads.join_next().await.is_some() {}
        for id in run.captured {
            builder.host.release(id).await;
        }
        outcome
    }

    async fn recipe(&mut self, recipe: &Recipe, name: &Name) -> Result<(SnapshotId, u64), Failure> {
        for Stage { base, steps } in &recipe.stages {
            self.log.enter("base");
            let mut state = self.base(base).await?;
            for step in steps {
                state.origin = self.step(&state, step).await?;
            }
            self.stages.push(state);
        }
        self.log.enter("finalize");
        let State { origin, inherited } = self.stages.pop().expect("the recipe has been checked");
        let (start_command, ready_command) = match (recipe.start_command.clone(), inherited) {
            (None, Some(it)) => (it.start_command, recipe.ready_command.clone().or(it.ready_command)),
            (start, _) => (start, recipe.ready_command.clone()),
        };
        if self.build.is_resizable && start_command.is_some() {
            let why = "aenv does not support `maxCpuCount` or `maxMemoryMB` with a start command";
            return Err(Failure::Refused(why.into()));
        }
        let built =
            Built { cpus: self.build.cpus, memory_mib: self.build.memory_mib, start_command, ready_command };
        let job = Job::Finish(&built, self.build.min_free_disk_mib);
        let (catalogue, key) = (&self.builder.catalogue, self.key(&origin, job));
        let result = if built.start_command.is_some() || built.ready_command.is_some() {
            self.in_vm(&origin, job).await?
        } else {
            self.cached(&origin, job, "Save the template").await?
        };
        if self.captured.contains(&result.snapshot) {
            await_durable(self.builder, result.snapshot).await?;
            catalogue.set_name(name, result.snapshot).await?;
        } else if !catalogue.name_step(&key, result.snapshot, name).await? {
            return Err(Failure::Refused("the cached result was replaced meanwhile; build again".into()));
        }
        Ok((result.snapshot, result.disk_size))
    }

    async fn base(&mut self, base: &Base) -> Result<State, Failure> {
        let (host, catalogue) = (&self.builder.host, &self.builder.catalogue);
        let snapshot = match base {
            Base::Stage(index) => return Ok(self.stages[*index].clone()),
            Base::Image(reference) => self.unless_stopped(self.image(reference)).await?,
            Base::Empty => catalogue.snapshot(host.empty().await?).await?,
            Base::Template(name) => {
                self.log.info(format!("FROM {name:.MAX_TITLE$}"));
                host.find(name).await?.ok_or_else(|| Error::UnknownTemplate(name.clone()))?
            }
        };
        let Snapshot { id, disks, mut config, memory, .. } = snapshot;
        let [disk] = &disks[..] else {
            return Err(Failure::Refused(
                "aenv does not support a base with extra drives, or with no disk".into(),
            ));
        };
        let inherited = config.built.take();
        let origin = Origin { snapshot: id, disk_size: disk.size, config };
        let origin = match (base, memory) {
            (Base::Empty, _) => self.cached(&origin, Job::Prepare, "FROM scratch").await?,
            (_, None) => origin,
            (_, Some(_)) => match self.cached(&origin, Job::Settle, "Write out its disk").await {
                Err(Failure::Request(Error::Host(HostError::Incompatible(why)))) => {
                    self.log.warn(format!("Its disk is used as after a power cut: {why}"));
                    origin
                }
                settled => settled?,
            },
        };
        Ok(State { origin, inherited })
    }

    async fn image(&self, reference: &str) -> Result<Snapshot, Failure> {
        self.log.info(format!("FROM {reference:.MAX_TITLE$}"));
        let stored = self.builder.find_image(reference).await?;
        // A name with no host may be an image of the operator's own, which Docker Hub's must not replace.
        let has_host = reference.parse::<Name>().is_ok_and(|name| {
            name.repository()
                .split_once('/')
                .is_some_and(|(it, _)| it.contains(['.', ':']) || it == "localhost")
        });
        if let Some(stored) = stored.clone().filter(|_| !(self.is_forced && has_host)) {
            return Ok(stored);
        }
        self.log.info("Importing it");
        let reported = Mutex::new(Instant::now());
        let report = |done: u64, total: u64| {
            if reported.lock().elapsed() >= PROGRESS_INTERVAL {
                *reported.lock() = Instant::now();
                self.log.info(format!("{} of {} MB", done / 1_000_000, total / 1_000_000));
            }
        };
        match (self.builder.host.import(reference, self.order.login.clone(), &report).await, stored) {
            (Ok(id), _) => Ok(self.builder.catalogue.snapshot(id).await?),
            (Err(error), None) => Err(error.into()),
            (Err(error), Some(stored)) => {
                self.log.warn(format!("The image that is in the store is used, since {error}"));
                Ok(stored)
            }
        }
    }

    async fn step(&mut self, State { origin, inherited }: &State, step: &Step) -> Result<Origin, Failure> {
        let (action, title) = (&step.action, format!("{:.MAX_TITLE$}", step.title));
        self.is_forced |= step.force;
        // A template has had them, and its author may have taken them away on purpose.
        if inherited.is_some() && matches!(action, Action::AddAccount { .. } | Action::AddTools) {
            return Ok(origin.clone());
        }
        self.log.enter(&step.label);
        *self.running.title.lock() = Some(title.clone());
        let result = if let Some(config) = actions::without_guest(action, &origin.config)? {
            self.log.info(format!("[{}] {title}", step.label));
            Origin { config, ..origin.clone() }
        } else if *action == Action::AddTools {
            self.add_tools(origin, &title).await?
        } else {
            self.cached(origin, Job::Step(action), &title).await?
        };
        *self.running.title.lock() = None;
        Ok(result)
    }

    /// A failure leaves nothing, not even in the cache, so a node that has a network still adds them.
    async fn add_tools(&mut self, origin: &Origin, title: &str) -> Result<Origin, Failure> {
        let job = Job::Step(&Action::AddTools);
        let key = self.key(origin, job);
        let recent =
            self.builder.toolless.lock().get(&key).cloned().filter(|(at, _)| at.elapsed() < TOOLS_REST);
        let why = match recent.filter(|_| !self.is_forced) {
            Some((_, why)) => why,
            None => match self.cached(origin, job, title).await {
                Err(failure @ (Failure::Exit { .. } | Failure::Overdue(_))) => {
                    self.builder.toolless.lock().put(key, (Instant::now(), describe(&failure)));
                    describe(&failure)
                }
                outcome => return outcome,
            },
        };
        self.log.warn(format!("The build goes on without the tools that the image lacks: {why}"));
        Ok(origin.clone())
    }

    fn key(&self, origin: &Origin, job: Job) -> String {
        let sources = if let Job::Step(action) = job { action.sources() } else { Vec::new() };
        let stage = |source: &Source| match source {
            Source::Stage { index, .. } => Some(self.stages[*index].origin.snapshot),
            Source::Context { .. } => None,
        };
        let stages: Vec<_> = sources.into_iter().filter_map(stage).collect();
        let all =
            serde_json::to_vec(&(origin.snapshot, &origin.config, job, stages)).expect("it is plain data");
        blake3::Hasher::new_derive_key(KEY_CONTEXT).update(&all).finalize().to_string()
    }

    async fn cached(&mut self, origin: &Origin, job: Job<'_>, title: &str) -> Result<Origin, Failure> {
        let (key, label) = (self.key(origin, job), self.log.step().unwrap_or_default());
        let turn = self.unless_stopped(async { Ok(self.builder.lock_step(&key).await) }).await?;
        if !(self.is_forced && job.can_be_forced())
            && let Some(Snapshot { id, config, .. }) = self.builder.catalogue.use_step(&key).await?
        {
            self.log.info(format!("CACHED [{label}] {title}"));
            return Ok(Origin { snapshot: id, config, ..*origin });
        }
        self.log.info(format!("[{label}] {title}"));
        let result = self.in_vm(origin, job).await?;
        let (builder, id) = (self.builder.clone(), result.snapshot);
        self.uploads.spawn(async move {
            let put = async {
                Ok::<_, Error>(builder.catalogue.put_step(&key, await_durable(&builder, id).await?).await?)
            };
            if let Err(error) = put.await {
                tracing::warn!(%id, error = describe(&error), "a build's step is not cached");
            }
            drop(turn);
        });
        Ok(result)
    }

    async fn in_vm(&mut self, origin: &Origin, job: Job<'_>) -> Result<Origin, Failure> {
        let from = if job.starts_services() { origin.clone() } else { without_services(origin) };
        let vm = self.start(&from, matches!(job, Job::Settle)).await?;
        let captured = async {
            let config = self.work(&*vm, &origin.config, job).await?;
            let snapshot = vm.capture(job.keeps_memory(), config.clone()).await?;
            Ok(Origin { snapshot, config, ..*origin })
        };
        let captured: Result<_, Failure> = captured.await;
        vm.stop().await;
        captured.inspect(|result| self.captured.push(result.snapshot))
    }

    async fn work(&self, vm: &dyn Workshop, config: &RunConfig, job: Job<'_>) -> Result<RunConfig, Failure> {
        let bench = Bench { agent: Agent::of(vm), config, log: self.log };
        let action = match job {
            Job::Step(action) => action,
            Job::Settle => return Ok(config.clone()),
            Job::Prepare => {
                return self.watch(vm, bench.script(&["chmod", "755", "/"])).await.map(|()| config.clone());
            }
            Job::Finish(built, min_free_mib) => {
                self.watch(vm, bench.finish(built, min_free_mib)).await?;
                return Ok(RunConfig { built: Some(built.clone()), ..config.clone() });
            }
        };
        let catalogue = &self.builder.catalogue;
        for (number, source) in actions::numbered_sources(action) {
            match source {
                Source::Context { hash, .. } => {
                    self.watch(vm, bench.receive_context(number, catalogue, actions::context_id(hash)))
                        .await?;
                }
                Source::Stage { index, patterns, parents } => {
                    let stage = &self.stages[*index].origin;
                    let other = self.start(&without_services(stage), false).await?;
                    let from = Bench { agent: Agent::of(&*other), config: &stage.config, log: self.log };
                    let received = self.watch(&*other, bench.receive_from(number, &from, patterns, *parents));
                    let received = self.watch(vm, received).await;
                    other.stop().await;
                    received?;
                }
            }
        }
        let outcome = self.watch(vm, bench.perform(action)).await;
        if let (Err(failure), [Source::Context { hash, .. }]) = (&outcome, &action.sources()[..])
            && actions::is_bad_archive(action, failure)
        {
            catalogue.forget_context(actions::context_id(hash)).await?;
        }
        outcome
    }

    /// Waits for room if need be.
    async fn start(&self, origin: &Origin, with_memory: bool) -> Result<Box<dyn Workshop>, Failure> {
        let shape = Shape { cpus: self.build.cpus, memory_mib: self.build.memory_mib };
        let mut has_said = false;
        loop {
            match self.builder.host.start(origin, (!with_memory).then_some(shape)).await {
                Err(full @ HostError::Full(_)) if !has_said => {
                    self.log.info(format!("Waiting, since {full}"))
                }
                Err(HostError::Full(_)) => {}
                started => return Ok(started?),
            }
            has_said = true;
            self.unless_stopped(sleep(RETRY_DELAY).map(Ok)).await?;
        }
    }

    /// Gives work up when its VM ends. It must hold no VM of its own.
    async fn watch<T>(
        &self,
        vm: &dyn Workshop,
        work: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        tokio::select! {
            biased;
            failure = vm.failure() => Err(failure.into()),
            outcome = self.unless_stopped(work) => outcome,
        }
    }

    async fn unless_stopped<T>(&self, work: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
        tokio::select! {
            biased;
            () = self.running.cancelled.cancelled() => Err(Failure::Cancelled),
            () = tokio::time::sleep_until(self.deadline) => Err(Failure::Overdue(LONGEST_BUILD)),
            outcome = work => outcome,
        }
    }
}

async fn await_durable(builder: &Builder, id: SnapshotId) -> Result<SnapshotId, HostError> {
    for _ in 1..UPLOAD_ATTEMPTS {
        if builder.host.await_durable(id).await.is_ok() {
            return Ok(id);
        }
        sleep(RETRY_DELAY).await;
    }
    builder.host.await_durable(id).await.map(|()| id)
}

/// As in Docker, a step runs alone: systemd may not be installed yet, and would empty `/tmp` under it.
fn without_services(origin: &Origin) -> Origin {
    let mut origin = origin.clone();
    origin.config.env.remove("AENV_INIT");
    origin
}

impl Builder {
    /// What `FROM reference` means, if that is in the store.
    pub async fn find_image(&self, reference: &str) -> Result<Option<Snapshot>, Error> {
        let name: Name = reference.parse()?;
        // The other way round from a create, or a template named after its image would build on itself.
        if let [_default, latest] = &name.candidates()[..]
            && let Some(image) = self.host.find(&latest.to_string()).await?
        {
            return Ok(Some(image));
        }
        match self.host.find(reference).await? {
            None if name.repository() == E2B_BASE && ["default", "latest"].contains(&name.version()) => {
                Ok(self.host.find("base").await?)
            }
            found => Ok(found),
        }
    }

    async fn lock_step(&self, key: &str) -> OwnedMutexGuard<()> {
        let lock = {
            let mut steps = self.steps.lock();
            steps.retain(|_, lock| lock.strong_count() > 0);
            let lock = steps.get(key).and_then(|lock| lock.upgrade()).unwrap_or_default();
            steps.insert(key.into(), Arc::downgrade(&lock));
            lock
        };
        lock.lock_owned().await
    }
}
