//! Turning a Dockerfile into a [`Recipe`], as BuildKit reads it.
//!
//! All variables are substituted here, which takes each base image's environment. Stages that the target does
//! not need are left out. Whatever cannot be done is refused by name.

mod stage;
mod syntax;

use std::collections::{BTreeMap, BTreeSet};

use crate::context::Choice;
use crate::words::{self, Syntax, WordError};
use crate::{Action, Base, Recipe, Stage, Step};
use stage::{Scope, Translator};
use syntax::{Instruction, Keyword};

pub type Variables = BTreeMap<String, String>;
pub type Cause = Box<dyn std::error::Error + Send + Sync>;

const PLATFORM: [(&str, &str); 4] =
    [("PLATFORM", "linux/amd64"), ("OS", "linux"), ("ARCH", "amd64"), ("VARIANT", "")];

#[derive(Debug, thiserror::Error)]
#[error("line {line}: {problem}")]
pub struct DockerfileError {
    pub line: usize,
    pub problem: Problem,
}

#[derive(Debug, thiserror::Error)]
pub enum Problem {
    #[error("{0}")]
    Invalid(String),
    #[error("aenv does not support {0}")]
    Unsupported(String),
    #[error("this is not UTF-8 text; save the file as that")]
    Encoding,
    #[error(transparent)]
    Word(#[from] WordError),
    #[error("{}", with_causes(&**.0))]
    Surroundings(Cause),
}

fn with_causes(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |it| it.source())
        .map(ToString::to_string)
        .collect::<Vec<_>>()
        .join(": ")
}

impl Problem {
    fn invalid(message: impl Into<String>) -> Self {
        Self::Invalid(message.into())
    }
}

/// What a Dockerfile refers to.
#[expect(async_fn_in_trait, reason = "no caller needs these futures to be Send")]
pub trait Surroundings {
    async fn image(&mut self, reference: &str) -> Result<Image, Cause>;
    /// Makes these available to the builder as one archive's items, and returns its hash.
    async fn provide(&mut self, items: Vec<Item>) -> Result<String, Cause>;
}

pub struct Image {
    /// What means this very image to the builder.
    pub id: String,
    pub env: Variables,
    pub has_workdir: bool,
}

#[derive(Debug, PartialEq)]
pub enum Item {
    Files(Choice),
    Text { name: String, text: String, mode: u32 },
    Download { url: String, checksum: Option<String>, unpack: bool },
}

#[derive(Default)]
pub struct Options {
    pub arguments: Variables,
    /// The last stage, if there is none.
    pub target: Option<String>,
    /// Whether the template gets E2B's account and tools.
    pub provision: bool,
}

/// A `FROM`, and what follows it.
struct Written<'a> {
    from: &'a Instruction,
    name: Option<String>,
    base: String,
    body: &'a [Instruction],
}

/// The whole file, as each stage sees it.
struct File<'a> {
    escape: char,
    given: &'a Variables,
    globals: Variables,
    stages: Vec<Written<'a>>,
}

pub async fn translate(
    text: &[u8],
    options: &Options,
    surroundings: &mut impl Surroundings,
) -> Result<Recipe, DockerfileError> {
    let (escape, instructions) = syntax::parse(text)?;
    let file = File::new(escape, &instructions, &options.arguments)?;
    let target = match &options.target {
        None => file.stages.len() - 1,
        Some(name) => file.named(name, file.stages.len()).ok_or_else(|| DockerfileError {
            line: 1,
            problem: Problem::invalid(format!("no stage is called {name}")),
        })?,
    };

    let (mut stages, mut done) = (Vec::<Stage>::new(), BTreeMap::<usize, (usize, Scope)>::new());
    for index in file.needed_by(target)? {
        let Written { from, base, body, .. } = &file.stages[index];
        let (base, scope, has_workdir) = match file.named(base, index).map(|earlier| &done[&earlier]) {
            Some((place, scope)) => (Base::Stage(*place), scope.inherited(), true),
            None if base == "scratch" => (Base::Empty, Scope::new(Variables::new()), false),
            None => {
                let image =
                    surroundings.image(base).await.map_err(|it| from.error(Problem::Surroundings(it)))?;
                (Base::Template(image.id), Scope::new(image.env), image.has_workdir)
            }
        };
        let step =
            |action| Step { label: from.line.to_string(), title: from.text.clone(), force: false, action };
        let mut steps = Vec::from_iter((!has_workdir).then(|| step(Action::Workdir("/".into()))));
        let places = done.iter().map(|(index, (place, _))| (*index, *place)).collect();
        let mut translator =
            Translator { file: &file, index, places, stages: &mut stages, scope, surroundings };
        for instruction in *body {
            if instruction.keyword == Keyword::Onbuild && index != target {
                return Err(instruction.error(Problem::Unsupported("ONBUILD in an earlier stage".into())));
            }
            if let Some(action) =
                translator.translate(instruction).await.map_err(|it| instruction.error(it))?
            {
                let step = Step {
                    label: instruction.line.to_string(),
                    title: instruction.text.clone(),
                    ..step(action)
                };
                if let Some(problem) = step.action.problem(usize::MAX) {
                    return Err(instruction.error(Problem::Invalid(problem)));
                }
                steps.push(step);
            }
        }
        let scope = translator.scope;
        done.insert(index, (stages.len(), scope));
        stages.push(Stage { base, steps });
    }
    if options.provision {
        provision(&mut stages);
    }
    Ok(Recipe { stages, start_command: None, ready_command: None })
}

/// The tools come first, where they stay cached. The account comes last, so that it takes no name or number that
/// the Dockerfile wants.
fn provision(stages: &mut [Stage]) {
    let step = |label: &str, title: &str, action| Step {
        label: label.into(),
        title: title.into(),
        force: false,
        action,
    };
    let mut first = stages.len() - 1;
    stages[first].steps.push(step(
        "finalize",
        "Add the account `user`",
        Action::AddAccount { as_default: false },
    ));
    while let Base::Stage(base) = stages[first].base {
        first = base;
    }
    if stages[first].base != Base::Empty {
        stages[first].steps.insert(0, step("base", "Add the usual tools", Action::AddTools));
    }
}

impl<'a> File<'a> {
    fn new(escape: char, all: &'a [Instruction], given: &'a Variables) -> Result<Self, DockerfileError> {
        let sides = ["BUILD", "TARGET"].into_iter();
        let globals =
            sides.flat_map(|side| PLATFORM.map(|(name, value)| (format!("{side}{name}"), value.into())));
        let mut file = Self { escape, given, globals: globals.collect(), stages: Vec::new() };
        for part in all.chunk_by(|_, next| next.keyword != Keyword::From) {
            if part[0].keyword == Keyword::From {
                let stage = file.stage(&part[0], &part[1..]).map_err(|problem| part[0].error(problem))?;
                file.stages.push(stage);
                continue;
            }
            for instruction in part {
                if instruction.keyword != Keyword::Arg {
                    return Err(instruction.error(Problem::invalid("only ARG may come before FROM")));
                }
                let declared =
                    file.declare(instruction, &file.globals).map_err(|it| instruction.error(it))?;
                file.globals.extend(declared);
            }
        }
        if file.stages.is_empty() {
            return Err(DockerfileError { line: 1, problem: Problem::invalid("the Dockerfile has no FROM") });
        }
        Ok(file)
    }

    fn stage(&self, from: &'a Instruction, body: &'a [Instruction]) -> Result<Written<'a>, Problem> {
        only_flags(from, &["platform"])?;
        let platform = self.word(from.flag("platform").unwrap_or_default(), &self.globals)?;
        if !["", "linux", "amd64", "linux/x86_64"].contains(&&*platform)
            && !platform.starts_with("linux/amd64")
        {
            return Err(Problem::Unsupported(format!("the platform {platform}")));
        }
        let (base, name) = match from.arguments.split_whitespace().collect::<Vec<_>>()[..] {
            [base] => (base, None),
            [base, word, name] if word.eq_ignore_ascii_case("as") => (base, Some(name.to_ascii_lowercase())),
            _ => return Err(Problem::invalid("write FROM IMAGE, or FROM IMAGE AS NAME")),
        };
        if let Some(name) = name.as_ref().filter(|name| self.named(name, self.stages.len()).is_some()) {
            return Err(Problem::invalid(format!("two stages are called {name}")));
        }
        match self.word(base, &self.globals)? {
            empty if empty.is_empty() => {
                Err(Problem::invalid(format!("{base} is empty; set it with --build-arg")))
            }
            base => Ok(Written { from, name, base, body }),
        }
    }

    /// The values that an `ARG` gives.
    fn declare(&self, instruction: &Instruction, visible: &Variables) -> Result<Variables, Problem> {
        only_flags(instruction, &[])?;
        let (mut declared, mut visible) = (Variables::new(), visible.clone());
        for word in words::split(&instruction.arguments, self.escape) {
            let (name, default) = word.split_once('=').map_or((word, None), |(name, it)| (name, Some(it)));
            let value = match (self.given.get(name), default) {
                (None, Some(default)) => Some(self.word(default, &visible)?),
                (given, _) => given.or(self.globals.get(name)).cloned(),
            };
            declared.extend(value.map(|value| (name.to_owned(), value)));
            visible.extend(declared.clone());
        }
        Ok(declared)
    }

    fn word(&self, text: &str, visible: &Variables) -> Result<String, WordError> {
        words::expand(text, Syntax { escape: Some(self.escape), has_quotes: true }, &|it| {
            visible.get(it).cloned()
        })
    }

    /// A stage before the one at `index`.
    fn named(&self, name: &str, index: usize) -> Option<usize> {
        self.stages[..index]
            .iter()
            .position(|it| it.name.as_ref().is_some_and(|it| it.eq_ignore_ascii_case(name)))
    }

    /// What a `--from` in the stage at `index` means: a stage, or else an image.
    fn origin(&self, written: &str, index: usize) -> Result<Result<usize, String>, Problem> {
        let name = self.word(written, &self.globals)?;
        match self.named(&name, self.stages.len()).or(name.parse().ok()) {
            Some(stage) if stage >= index => Err(Problem::invalid(format!("{name} is not an earlier stage"))),
            stage => Ok(stage.ok_or(name)),
        }
    }

    fn needed_by(&self, target: usize) -> Result<BTreeSet<usize>, DockerfileError> {
        let mut needed = BTreeSet::from([target]);
        for (index, stage) in self.stages.iter().enumerate().rev() {
            if !needed.contains(&index) {
                continue;
            }
            needed.extend(self.named(&stage.base, index));
            for instruction in stage.body {
                let options =
                    instruction.flags_named("mount").flat_map(|mount| mount.trim_matches('"').split(','));
                for from in
                    instruction.flags_named("from").chain(options.filter_map(|it| it.strip_prefix("from=")))
                {
                    needed.extend(self.origin(from, index).map_err(|problem| instruction.error(problem))?);
                }
            }
        }
        Ok(needed)
    }
}

fn only_flags(instruction: &Instruction, known: &[&str]) -> Result<(), Problem> {
    match instruction.flags.iter().find(|(name, _)| !known.contains(&&**name)) {
        Some((name, _)) => Err(Problem::Unsupported(format!("the flag --{name} here"))),
        None => Ok(()),
    }
}
