//! The instructions inside one stage.

use std::collections::BTreeMap;

use super::syntax::{self, Instruction, Keyword};
use super::{File, Item, Problem, Surroundings, Variables, only_flags};
use crate::context::Choice;
use crate::words::{self, Syntax};
use crate::{Action, Base, Mount, Owner, Source, Stage};

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// Commands get these from `--build-arg` with no `ARG`.
const PROXIES: [&str; 5] = ["HTTP_PROXY", "HTTPS_PROXY", "FTP_PROXY", "NO_PROXY", "ALL_PROXY"];

/// What earlier instructions have set.
#[derive(Clone)]
pub struct Scope {
    env: Variables,
    arguments: Variables,
    shell: Vec<String>,
    has_own_cmd: bool,
}

impl Scope {
    pub fn new(mut env: Variables) -> Self {
        env.entry("PATH".into()).or_insert(DEFAULT_PATH.into());
        Self {
            env,
            arguments: Variables::new(),
            shell: vec!["/bin/sh".into(), "-c".into()],
            has_own_cmd: false,
        }
    }

    pub fn inherited(&self) -> Self {
        Self { has_own_cmd: false, ..self.clone() }
    }

    fn visible(&self) -> Variables {
        self.arguments.clone().into_iter().chain(self.env.clone()).collect()
    }

    fn in_shell(&self, script: String) -> Vec<String> {
        self.shell.iter().cloned().chain([script]).collect()
    }
}

pub struct Translator<'a, S> {
    pub file: &'a File<'a>,
    /// Of this stage in the file.
    pub index: usize,
    /// Where the file's earlier stages are in the recipe.
    pub places: BTreeMap<usize, usize>,
    /// The recipe's so far. An image that is copied from becomes one more.
    pub stages: &'a mut Vec<Stage>,
    pub scope: Scope,
    pub surroundings: &'a mut S,
}

impl<S: Surroundings> Translator<'_, S> {
    pub async fn translate(&mut self, instruction: &Instruction) -> Result<Option<Action>, Problem> {
        let arguments = &instruction.arguments;
        if !matches!(instruction.keyword, Keyword::Run | Keyword::Copy | Keyword::Add | Keyword::Inert) {
            only_flags(instruction, &[])?;
        }
        Ok(Some(match instruction.keyword {
            Keyword::Run => self.run(instruction).await?,
            Keyword::Copy | Keyword::Add => self.copy(instruction).await?,
            Keyword::Env => self.env(arguments)?,
            Keyword::Workdir => Action::Workdir(self.word(arguments)?),
            Keyword::User => Action::User { name: self.word(arguments)?, create: false },
            Keyword::Cmd => {
                self.scope.has_own_cmd = true;
                Action::Command { entrypoint: None, cmd: Some(self.command(instruction)) }
            }
            Keyword::Entrypoint => {
                let cmd = (!self.scope.has_own_cmd).then(Vec::new);
                Action::Command { entrypoint: Some(self.command(instruction)), cmd }
            }
            Keyword::Arg => {
                let declared = self.file.declare(instruction, &self.scope.visible())?;
                self.scope.arguments.extend(declared);
                return Ok(None);
            }
            Keyword::Shell => {
                let shell = instruction.array().filter(|words| !words.is_empty());
                self.scope.shell = shell.ok_or_else(|| Problem::invalid("SHELL takes a JSON array"))?;
                return Ok(None);
            }
            Keyword::From | Keyword::Onbuild | Keyword::Inert => return Ok(None),
        }))
    }

    fn word(&self, text: &str) -> Result<String, Problem> {
        Ok(self.file.word(text, &self.scope.visible())?)
    }

    fn flag(&self, instruction: &Instruction, name: &str) -> Result<Option<String>, Problem> {
        instruction.flag(name).map(|value| self.word(value)).transpose()
    }

    fn command(&self, instruction: &Instruction) -> Vec<String> {
        match instruction.array() {
            Some(words) => words,
            None if instruction.arguments.is_empty() => Vec::new(),
            None => self.scope.in_shell(instruction.arguments.clone()),
        }
    }

    fn env(&mut self, arguments: &str) -> Result<Action, Problem> {
        let words = words::split(arguments, self.file.escape);
        let pairs = match words[..] {
            [name, _, ..] if !name.contains('=') => vec![Some((name, arguments[name.len()..].trim_start()))],
            _ => words.iter().map(|word| word.split_once('=')).collect(),
        };
        let mut values = Variables::new();
        for pair in pairs {
            let (name, value) =
                pair.ok_or_else(|| Problem::invalid("write ENV NAME=VALUE, and quote blanks"))?;
            values.insert(self.word(name)?, self.word(value)?);
        }
        self.scope.env.extend(values.clone());
        Ok(Action::Env { values, expand: false })
    }

    async fn run(&mut self, instruction: &Instruction) -> Result<Action, Problem> {
        // Every command is root's equal in a VM of its own, so `--security` has nothing to add.
        only_flags(instruction, &["mount", "network", "security"])?;
        if instruction.flag("network").is_some_and(|network| !["default", "host"].contains(&network)) {
            return Err(Problem::Unsupported("RUN --network, other than default and host".into()));
        }
        let mut mounts = Vec::new();
        for mount in instruction.flags_named("mount") {
            mounts.push(self.mount(mount).await?);
        }
        let is_alone = instruction.arguments.starts_with("<<")
            && words::split(instruction.arguments.trim_start_matches(['<', '-']), '\\').len() == 1;
        let command = match &instruction.documents[..] {
            [] => self.command(instruction),
            [script] if is_alone && script.text.starts_with("#!") => {
                let item = Item::Text { name: "script".into(), text: script.text.clone(), mode: 0o755 };
                let target = format!("/dev/pipes/{}", script.name);
                mounts.push(Mount { target: target.clone(), source: Some(self.provide(vec![item]).await?) });
                vec![target]
            }
            [script] if is_alone => self.scope.in_shell(script.text.clone()),
            documents => {
                let documents = documents.iter().map(|it| format!("\n{}{}", it.text, it.name));
                self.scope.in_shell(instruction.arguments.clone() + &documents.collect::<String>())
            }
        };
        let proxies =
            self.file.given.iter().filter(|(name, _)| PROXIES.contains(&&*name.to_ascii_uppercase()));
        let env =
            proxies.chain(&self.scope.arguments).filter(|(name, _)| !self.scope.env.contains_key(*name));
        let env = env.map(|(name, value)| (name.clone(), value.clone())).collect();
        Ok(Action::Run { command, user: None, env, mounts })
    }

    async fn mount(&mut self, written: &str) -> Result<Mount, Problem> {
        let (text, mut options) = (self.word(written)?, BTreeMap::new());
        for option in text.split(',') {
            let (name, value) = option.split_once('=').unwrap_or((option, "true"));
            let name = match name {
                "dst" | "destination" => "target",
                "src" => "source",
                _ => name,
            };
            options.insert(name, value);
        }
        let pattern = options.get("source").unwrap_or(&".").to_string();
        let from = written.trim_matches('"').split(',').find_map(|option| option.strip_prefix("from="));
        let source = match (options.get("type").copied().unwrap_or("bind"), from) {
            ("bind" | "cache", Some(from)) => Some(Source::Stage {
                index: self.origin(from).await?,
                patterns: vec![pattern],
                parents: false,
            }),
            ("bind", None) => {
                Some(self.provide(vec![Item::Files(Choice { pattern, ..Choice::default() })]).await?)
            }
            ("cache" | "tmpfs", None) => None,
            (kind, _) => return Err(Problem::Unsupported(format!("RUN --mount=type={kind}"))),
        };
        let target = options.get("target").filter(|target| !target.is_empty());
        Ok(Mount {
            target: target.ok_or_else(|| Problem::invalid("a mount needs a target"))?.to_string(),
            source,
        })
    }

    async fn copy(&mut self, instruction: &Instruction) -> Result<Action, Problem> {
        let is_add = instruction.keyword == Keyword::Add;
        let own_flags = if is_add { ["checksum", "unpack"] } else { ["from", "parents"] };
        only_flags(instruction, &[&own_flags[..], &["chown", "chmod", "link", "exclude"]].concat())?;
        let split =
            || words::split(&instruction.arguments, self.file.escape).into_iter().map(Into::into).collect();
        let mut sources = instruction.array().unwrap_or_else(split);
        let destination = sources.pop().filter(|last| !sources.is_empty() && syntax::opener(last).is_none());
        let destination =
            destination.ok_or_else(|| Problem::invalid("it needs a source and a destination"))?;
        let parents = self.flag(instruction, "parents")?.is_some_and(|value| value != "false");
        let unpack = self.flag(instruction, "unpack")?.map(|value| value != "false");
        let excludes =
            instruction.flags_named("exclude").map(|it| self.word(it)).collect::<Result<Vec<_>, _>>()?;

        let source = if let Some(from) = instruction.flag("from") {
            if !excludes.is_empty() || !instruction.documents.is_empty() {
                return Err(Problem::Unsupported("--exclude or a here-document with --from".into()));
            }
            let patterns = sources.iter().map(|source| self.word(source)).collect::<Result<_, _>>()?;
            Source::Stage { index: self.origin(from).await?, patterns, parents }
        } else {
            let (mut items, mut documents, visible) =
                (Vec::new(), instruction.documents.iter(), self.scope.visible());
            for source in &sources {
                if let Some(document) = syntax::opener(source).and_then(|_| documents.next()) {
                    let text = match document.is_quoted {
                        true => document.text.clone(),
                        false => words::expand(&document.text, Syntax::HERE_DOCUMENT, &|it| {
                            visible.get(it).cloned()
                        })?,
                    };
                    items.push(Item::Text { name: document.name.replace('/', "_"), text, mode: 0o644 });
                    continue;
                }
                items.push(match self.word(source)? {
                    url if is_add && is_git(&url) => {
                        return Err(Problem::Unsupported("ADD of a Git repository".into()));
                    }
                    url if url.starts_with("http://") || url.starts_with("https://") => {
                        if !is_add {
                            return Err(Problem::invalid("COPY takes no URL; ADD does"));
                        }
                        Item::Download {
                            url,
                            checksum: self.flag(instruction, "checksum")?,
                            unpack: unpack == Some(true),
                        }
                    }
                    _ if instruction.flag("checksum").is_some() => {
                        return Err(Problem::invalid("--checksum is only for a URL"));
                    }
                    pattern => Item::Files(Choice {
                        pattern,
                        excludes: excludes.clone(),
                        parents,
                        unpack: unpack.unwrap_or(is_add),
                    }),
                });
            }
            self.provide(items).await?
        };
        Ok(Action::Copy {
            source,
            destination: self.word(&destination)?,
            owner: self.flag(instruction, "chown")?.map_or(Owner::Kept, Owner::Named),
            mode: self.flag(instruction, "chmod")?,
        })
    }

    async fn provide(&mut self, items: Vec<Item>) -> Result<Source, Problem> {
        let hash = self.surroundings.provide(items).await.map_err(Problem::Surroundings)?;
        Ok(Source::Context { hash, path: None })
    }

    /// The place in the recipe of what a `--from` names.
    async fn origin(&mut self, written: &str) -> Result<usize, Problem> {
        match self.file.origin(written, self.index)? {
            Ok(stage) => Ok(self.places[&stage]),
            Err(reference) => {
                let image = self.surroundings.image(&reference).await.map_err(Problem::Surroundings)?;
                self.stages.push(Stage { base: Base::Template(image.id), steps: Vec::new() });
                Ok(self.stages.len() - 1)
            }
        }
    }
}

fn is_git(source: &str) -> bool {
    let place = source.split(['#', '?']).next().unwrap_or(source);
    ["git@", "git://", "ssh://"].iter().any(|start| source.starts_with(start))
        || source.contains("://") && place.ends_with(".git")
}
