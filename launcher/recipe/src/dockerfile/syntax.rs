//! Cutting a Dockerfile into instructions: directives, comments, continued lines, flags and here-documents.

use super::{DockerfileError, Problem};
use crate::words;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Keyword {
    Add,
    Arg,
    Cmd,
    Copy,
    Entrypoint,
    Env,
    From,
    Onbuild,
    Run,
    Shell,
    User,
    Workdir,
    /// It describes a container, and means nothing for a sandbox.
    Inert,
}

impl Keyword {
    fn parse(word: &str) -> Option<Self> {
        Some(match &*word.to_ascii_uppercase() {
            "ADD" => Self::Add,
            "ARG" => Self::Arg,
            "CMD" => Self::Cmd,
            "COPY" => Self::Copy,
            "ENTRYPOINT" => Self::Entrypoint,
            "ENV" => Self::Env,
            "FROM" => Self::From,
            "ONBUILD" => Self::Onbuild,
            "RUN" => Self::Run,
            "SHELL" => Self::Shell,
            "USER" => Self::User,
            "WORKDIR" => Self::Workdir,
            "EXPOSE" | "HEALTHCHECK" | "LABEL" | "MAINTAINER" | "STOPSIGNAL" | "VOLUME" => Self::Inert,
            _ => return None,
        })
    }
}

pub struct Instruction {
    pub line: usize,
    pub keyword: Keyword,
    /// All of it on one line, without here-documents.
    pub text: String,
    /// As written, without the dashes. One with no value has `true`.
    pub flags: Vec<(String, String)>,
    pub arguments: String,
    pub documents: Vec<HereDocument>,
}

pub struct HereDocument {
    pub name: String,
    pub is_quoted: bool,
    pub text: String,
}

impl Instruction {
    /// The arguments, if they are written as a JSON array.
    pub fn array(&self) -> Option<Vec<String>> {
        serde_json::from_str(&self.arguments).ok()
    }

    pub fn flag(&self, name: &str) -> Option<&str> {
        self.flags_named(name).last()
    }

    pub fn flags_named(&self, name: &str) -> impl Iterator<Item = &str> {
        self.flags.iter().filter(move |(its, _)| its == name).map(|(_, value)| &**value)
    }

    pub fn error(&self, problem: impl Into<Problem>) -> DockerfileError {
        DockerfileError { line: self.line, problem: problem.into() }
    }
}

/// Returns the escape character too.
pub fn parse(bytes: &[u8]) -> Result<(char, Vec<Instruction>), DockerfileError> {
    // Comments in another encoding do no harm.
    let (text, is_utf8) = (String::from_utf8_lossy(bytes), str::from_utf8(bytes).is_ok());
    let text = text.trim_start_matches('\u{feff}');
    if text.contains('\r') && !text.contains('\n') {
        return Err(DockerfileError {
            line: 1,
            problem: Problem::invalid("lines must end in LF or CRLF, not in CR"),
        });
    }
    let escape = escape_of(text)?;
    let (mut lines, mut instructions) = (text.lines().zip(1..), Vec::new());
    let is_code = |(line, _): &(&str, usize)| !line.trim().is_empty() && !line.trim_start().starts_with('#');
    while let Some((first, line)) = lines.find(is_code) {
        let (mut text, mut part) = (String::new(), first);
        while let Some(start) = part.trim_end().strip_suffix(escape) {
            text += start;
            part = lines.find(is_code).map_or("", |(next, _)| next);
        }
        text += part;
        let error = |problem| DockerfileError { line, problem };
        let is_garbled = |text: &str| text.contains('\0') || !is_utf8 && text.contains('\u{fffd}');
        if is_garbled(&text) {
            return Err(error(Problem::Encoding));
        }
        let mut instruction = instruction(text.trim(), line, escape).map_err(error)?;
        if matches!(instruction.keyword, Keyword::Run | Keyword::Copy | Keyword::Add | Keyword::Onbuild)
            && instruction.array().is_none()
        {
            let mut rest = lines.by_ref().map(|(text, _)| text);
            instruction.documents = here_documents(&instruction.arguments, &mut rest).map_err(error)?;
        }
        if instruction.documents.iter().any(|document| is_garbled(&document.text)) {
            return Err(error(Problem::Encoding));
        }
        instructions.push(instruction);
    }
    Ok((escape, instructions))
}

/// Directives count only before all else.
fn escape_of(text: &str) -> Result<char, DockerfileError> {
    for (text, line) in text.lines().zip(1..) {
        let Some((name, value)) = text.trim().strip_prefix('#').and_then(|it| it.split_once('=')) else {
            break;
        };
        match (&*name.trim().to_ascii_lowercase(), value.trim()) {
            ("escape", "`") => return Ok('`'),
            ("escape", "\\") | ("syntax" | "check", _) => {}
            ("escape", _) => {
                return Err(DockerfileError { line, problem: Problem::invalid("the escape is \\ or `") });
            }
            _ => break,
        }
    }
    Ok('\\')
}

fn instruction(text: &str, line: usize, escape: char) -> Result<Instruction, Problem> {
    let (word, mut rest) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
    let keyword =
        Keyword::parse(word).ok_or_else(|| Problem::invalid(format!("{word:.40} is no instruction")))?;
    let mut flags = Vec::new();
    rest = rest.trim_start();
    while rest.starts_with("--") {
        let flag = words::split(rest, escape)[0];
        let (name, value) = flag[2..].split_once('=').unwrap_or((&flag[2..], "true"));
        rest = rest[flag.len()..].trim_start();
        if name.is_empty() {
            break;
        }
        flags.push((name.into(), value.into()));
    }
    if rest.is_empty() && !matches!(keyword, Keyword::Cmd | Keyword::Entrypoint) {
        return Err(Problem::invalid(format!("{word} needs an argument")));
    }
    Ok(Instruction { line, keyword, text: text.into(), flags, arguments: rest.into(), documents: Vec::new() })
}

/// The delimiter that a word such as `<<EOF` or `3<<-"EOF"` has, as written, and whether tabs are stripped.
pub fn opener(word: &str) -> Option<(&str, bool)> {
    let rest = word.trim_start_matches(|c: char| c.is_ascii_digit()).strip_prefix("<<")?;
    let name = rest.strip_prefix('-').unwrap_or(rest);
    (!name.is_empty() && !name.contains('<')).then_some((name, name.len() < rest.len()))
}

fn here_documents<'a>(
    arguments: &str,
    lines: &mut impl Iterator<Item = &'a str>,
) -> Result<Vec<HereDocument>, Problem> {
    let (words, mut documents) = (words::split(arguments, '\\'), Vec::new());
    for (index, word) in words.iter().enumerate() {
        // `<< EOF` opens one too, but not the `<<` of `$(( 1 << 2 ))`.
        let next =
            words.get(index + 1).filter(|next| next.starts_with(|c: char| !c.is_ascii_digit() && c != '$'));
        let is_apart = ["<<", "<<-"].contains(word) && !words[..index].iter().any(|it| it.contains("(("));
        let word = next.filter(|_| is_apart).map_or_else(|| word.to_string(), |next| format!("{word}{next}"));
        let Some((written, strips_tabs)) = opener(&word) else { continue };
        let name = written.replace(['"', '\'', '\\'], "");
        let mut text = String::new();
        loop {
            let unclosed = || {
                Problem::invalid(format!(
                    "the here-document {name} has no end: a line with that word alone, and no blanks"
                ))
            };
            let line = lines.next().ok_or_else(unclosed)?;
            match if strips_tabs { line.trim_start_matches('\t') } else { line } {
                line if line == name => break,
                line => text = text + line + "\n",
            }
        }
        documents.push(HereDocument { is_quoted: name != written, name, text });
    }
    Ok(documents)
}
