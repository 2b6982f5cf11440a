//! Recipes: all that the builder is told about a template.
//!
//! The server makes one from the steps that E2B's clients send, and `aenv build` makes one from a
//! [`dockerfile`]. Where E2B and Docker differ, the recipe says which is meant, so the builder knows neither.
//!
//! Files travel as tar archives. One that [`context`] packs has *items*: `NUMBER/NAME` is one source of a copy,
//! a file or a folder, and `NUMBER.unpack/NAME` is one that is unpacked if it is an archive itself.

pub mod context;
pub mod dockerfile;
mod pattern;
pub mod words;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

const MAX_STEPS: usize = 1000;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Recipe {
    /// The last is the template. Each may use those before it.
    pub stages: Vec<Stage>,
    /// Runs at the end, and is captured running.
    pub start_command: Option<String>,
    /// Is tried until it succeeds, before the capture.
    pub ready_command: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Stage {
    pub base: Base,
    pub steps: Vec<Step>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Base {
    /// It is imported if the store lacks it.
    Image(String),
    /// A name or a snapshot's ID.
    Template(String),
    Stage(usize),
    Empty,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Step {
    /// What a failure and the log's entries call it, such as `3`.
    pub label: String,
    /// How its author wrote it.
    pub title: String,
    /// Neither this step nor a later one is taken from the cache.
    pub force: bool,
    pub action: Action,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase", deny_unknown_fields)]
pub enum Action {
    /// The user, the variables and the mounts are for this command alone.
    Run {
        command: Vec<String>,
        user: Option<String>,
        env: BTreeMap<String, String>,
        mounts: Vec<Mount>,
    },
    /// Folders merge, and those that were there keep their owner and mode.
    Copy {
        source: Source,
        destination: String,
        owner: Owner,
        mode: Option<String>,
    },
    /// With `expand`, `$NAME` in a value is what it is in the guest before this step.
    Env {
        values: BTreeMap<String, String>,
        expand: bool,
    },
    /// The folder is made if it is missing.
    Workdir(String),
    User {
        name: String,
        create: bool,
    },
    /// What an export says that the image runs. `None` keeps what the base has.
    Command {
        entrypoint: Option<Vec<String>>,
        cmd: Option<Vec<String>>,
    },
    /// The account `user`, with passwordless sudo. As the default, it starts in its home.
    AddAccount {
        as_default: bool,
    },
    /// What E2B's clients take for granted, from the image's package manager. A failure is only a warning.
    AddTools,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub enum Source {
    /// An archive that was uploaded under this hash: one path in it, or else its items.
    Context { hash: String, path: Option<String> },
    /// What matches in an earlier stage. With `parents`, each keeps its folders.
    Stage { index: usize, patterns: Vec<String>, parents: bool },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Owner {
    /// As in the source.
    Kept,
    CurrentUser,
    /// `USER[:GROUP]`, by names or numbers.
    Named(String),
}

/// What a command writes there is thrown away.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Mount {
    pub target: String,
    /// One item. Without it, the folder is empty.
    pub source: Option<Source>,
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct InvalidRecipe(String);

impl Recipe {
    pub fn check(&self) -> Result<(), InvalidRecipe> {
        let count = self.stages.iter().map(|stage| stage.steps.len() + 1).sum::<usize>();
        if !(1..=MAX_STEPS).contains(&count) {
            return Err(InvalidRecipe(format!("a build has a base and fewer than {MAX_STEPS} steps")));
        }
        if self.start_command.iter().chain(&self.ready_command).any(|command| command.contains('\0')) {
            return Err(InvalidRecipe("the start or ready command has a NUL".into()));
        }
        for (index, stage) in self.stages.iter().enumerate() {
            if matches!(stage.base, Base::Stage(base) if base >= index) {
                return Err(InvalidRecipe(format!("stage {index} starts from one that is not before it")));
            }
            for Step { label, action, .. } in &stage.steps {
                let problem = if label.len() > 64 { Some("its label is too long".into()) } else { None };
                if let Some(problem) = problem.or_else(|| action.problem(index)) {
                    return Err(InvalidRecipe(format!("step {label:.64}: {problem}")));
                }
            }
        }
        Ok(())
    }
}

impl Action {
    pub fn sources(&self) -> Vec<&Source> {
        match self {
            Self::Run { mounts, .. } => mounts.iter().filter_map(|mount| mount.source.as_ref()).collect(),
            Self::Copy { source, .. } => vec![source],
            _ => Vec::new(),
        }
    }

    fn problem(&self, stage: usize) -> Option<String> {
        if has_nul(&serde_json::to_value(self).expect("it is plain data")) {
            return Some("it has a NUL".into());
        }
        let of_source = |source: &Source| match source {
            Source::Context { hash, .. } if !is_hash(hash) => Some("its files' hash is not 64 hex digits"),
            Source::Context { path: Some(path), .. } if path.split('/').any(|part| part == "..") => {
                Some("its source is outside the context")
            }
            Source::Stage { index, .. } if *index >= stage => Some("its source is not an earlier stage"),
            _ => None,
        };
        if let Some(problem) = self.sources().into_iter().find_map(of_source) {
            return Some(problem.into());
        }
        match self {
            Self::Run { command, .. } if command.is_empty() => Some("it has no command".into()),
            Self::Run { env: values, .. } | Self::Env { values, .. } => {
                let name = values.keys().find(|name| name.is_empty() || name.contains('='))?;
                Some(format!("{name:?} cannot be a variable's name"))
            }
            Self::Copy { destination: text, .. } | Self::Workdir(text) | Self::User { name: text, .. }
                if text.is_empty() =>
            {
                Some("an argument is empty".into())
            }
            Self::Copy { mode: Some(mode), .. } if !is_mode(mode) => {
                Some(format!("{mode:?} is not a mode, such as 0755 or u+x"))
            }
            _ => None,
        }
    }
}

fn has_nul(value: &serde_json::Value) -> bool {
    use serde_json::Value;
    match value {
        Value::String(text) => text.contains('\0'),
        Value::Array(items) => items.iter().any(has_nul),
        Value::Object(fields) => fields.iter().any(|(name, value)| name.contains('\0') || has_nul(value)),
        _ => false,
    }
}

fn is_hash(text: &str) -> bool {
    text.len() == 64 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn is_mode(text: &str) -> bool {
    let is_clause =
        |it: &str| it.contains(['+', '-', '=']) && it.chars().all(|c| "ugoa+-=rwxXst".contains(c));
    u32::from_str_radix(text, 8).is_ok_and(|mode| mode <= 0o7777 && !text.starts_with('+'))
        || text.split(',').all(is_clause)
}
