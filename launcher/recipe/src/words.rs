//! Quotes, escapes and `$NAME` in a Dockerfile's words. No command is ever run.

use std::iter::Peekable;
use std::str::Chars;

use crate::pattern::{Pattern, PatternError};

const MAX_DEPTH: usize = 16;
/// The most that the kernel passes in one variable.
const MAX_LENGTH: usize = 128 << 10;
/// A replacement tries every range of the value.
const MAX_SEARCHED: usize = 512;

#[derive(Debug, thiserror::Error)]
pub enum WordError {
    #[error("a closing {0} is missing")]
    Unclosed(char),
    #[error("${{{0}…}} is not a substitution that Docker has")]
    Substitution(String),
    #[error("{name}: {message}")]
    Required { name: String, message: String },
    #[error("a substitution is too long or too deep")]
    TooLarge,
    #[error(transparent)]
    Pattern(#[from] PatternError),
}

#[derive(Clone, Copy)]
pub struct Syntax {
    pub escape: Option<char>,
    pub has_quotes: bool,
}

impl Syntax {
    /// Only `$` is special.
    pub const PLAIN: Self = Self { escape: None, has_quotes: false };
    pub const HERE_DOCUMENT: Self = Self { escape: Some('\\'), has_quotes: false };
}

pub type Lookup<'a> = &'a dyn Fn(&str) -> Option<String>;

pub fn expand(text: &str, syntax: Syntax, lookup: Lookup) -> Result<String, WordError> {
    Expander { chars: text.chars().peekable(), syntax, lookup, depth: 0 }.until(&[]).map(|(text, _)| text)
}

/// Cuts at the blanks that are not quoted or escaped. The words stay as they were written.
pub fn split(text: &str, escape: char) -> Vec<&str> {
    let (mut words, mut start, mut quote, mut is_escaped) = (Vec::new(), None, None, false);
    for (at, c) in text.char_indices() {
        match c {
            _ if is_escaped => is_escaped = false,
            _ if c == escape && quote != Some('\'') => is_escaped = true,
            _ if quote == Some(c) => quote = None,
            '"' | '\'' if quote.is_none() => quote = Some(c),
            _ if c.is_whitespace() && quote.is_none() => {
                words.extend(start.take().map(|start| &text[start..at]));
                continue;
            }
            _ => {}
        }
        start.get_or_insert(at);
    }
    words.extend(start.map(|start| &text[start..]));
    words
}

struct Expander<'a> {
    chars: Peekable<Chars<'a>>,
    syntax: Syntax,
    lookup: Lookup<'a>,
    depth: usize,
}

impl Expander<'_> {
    /// Reads through the first of `stops`, and says which that was. With none, it reads all.
    fn until(&mut self, stops: &[char]) -> Result<(String, Option<char>), WordError> {
        let (mut text, mut quote) = (String::new(), None);
        while let Some(c) = self.chars.next() {
            match c {
                _ if quote == Some(c) => quote = None,
                _ if quote == Some('\'') => text.push(c),
                '$' => text += &self.variable()?,
                _ if Some(c) == self.syntax.escape => {
                    let escapes = |&next: &char| quote.is_none() || [c, '"', '$'].contains(&next);
                    text.push(self.chars.next_if(escapes).unwrap_or(c));
                }
                _ if quote.is_some() => text.push(c),
                '"' | '\'' if self.syntax.has_quotes => quote = Some(c),
                _ if stops.contains(&c) => return Ok((text, Some(c))),
                _ => text.push(c),
            }
            if self.depth > 0 && text.len() > MAX_LENGTH || text.len() > 64 * MAX_LENGTH {
                return Err(WordError::TooLarge);
            }
        }
        quote.or(stops.last().copied()).map_or(Ok((text, None)), |open| Err(WordError::Unclosed(open)))
    }

    /// What follows a `$`.
    fn variable(&mut self) -> Result<String, WordError> {
        if self.chars.next_if_eq(&'$').is_some() {
            return Ok("$$".into());
        }
        let has_braces = self.chars.next_if_eq(&'{').is_some();
        let name: String =
            std::iter::from_fn(|| self.chars.next_if(|&c| c.is_ascii_alphanumeric() || c == '_')).collect();
        match (has_braces, name.is_empty()) {
            (false, true) => return Ok("$".into()),
            (false, false) => return Ok((self.lookup)(&name).unwrap_or_default()),
            (true, true) => return Err(WordError::Substitution(name)),
            (true, false) if self.depth == MAX_DEPTH => return Err(WordError::TooLarge),
            (true, false) => {}
        }
        self.depth += 1;
        let value = self.substitute(name);
        self.depth -= 1;
        value
    }

    /// What follows `${NAME`.
    fn substitute(&mut self, name: String) -> Result<String, WordError> {
        let has_colon = self.chars.next_if_eq(&':').is_some();
        let value = (self.lookup)(&name).filter(|value| !has_colon || !value.is_empty());
        match self.chars.next().ok_or(WordError::Unclosed('}'))? {
            '}' if !has_colon => Ok(value.unwrap_or_default()),
            '-' => Ok(value.unwrap_or(self.until(&['}'])?.0)),
            '+' => Ok(value.and(Some(self.until(&['}'])?.0)).unwrap_or_default()),
            '?' => {
                let message = Some(self.until(&['}'])?.0).filter(|message| !message.is_empty());
                value.ok_or(WordError::Required { name, message: message.unwrap_or("it must be set".into()) })
            }
            end @ ('#' | '%') if !has_colon => {
                let is_greedy = self.chars.next_if_eq(&end).is_some();
                let pattern = Pattern::text(&self.until(&['}'])?.0)?;
                trim(&value.unwrap_or_default(), &pattern, end == '#', is_greedy)
            }
            '/' if !has_colon => {
                let is_global = self.chars.next_if_eq(&'/').is_some();
                let (pattern, stop) = self.until(&['/', '}'])?;
                let with = if stop == Some('/') { self.until(&['}'])?.0 } else { String::new() };
                replace(&value.unwrap_or_default(), &Pattern::text(&pattern)?, &with, is_global)
            }
            _ => Err(WordError::Substitution(name)),
        }
    }
}

/// The places at which a value can be cut, in order.
fn cuts(value: &str) -> Result<Vec<usize>, WordError> {
    let cuts = value.char_indices().map(|(at, _)| at).chain([value.len()]);
    if value.len() > MAX_SEARCHED { Err(WordError::TooLarge) } else { Ok(cuts.collect()) }
}

fn trim(value: &str, pattern: &Pattern, is_prefix: bool, is_greedy: bool) -> Result<String, WordError> {
    let mut cuts = cuts(value)?;
    if is_prefix == is_greedy {
        cuts.reverse();
    }
    let halves = cuts.into_iter().map(|at| value.split_at(at));
    let mut choices = halves.map(|(start, end)| if is_prefix { (start, end) } else { (end, start) });
    Ok(choices.find(|(gone, _)| pattern.matches(gone)).map_or(value, |(_, kept)| kept).into())
}

fn replace(value: &str, pattern: &Pattern, with: &str, is_global: bool) -> Result<String, WordError> {
    let (cuts, mut text, mut done) = (cuts(value)?, String::new(), 0);
    for &start in &cuts {
        let mut ends = cuts.iter().rev().take_while(|&&end| start >= done && end > start);
        if let Some(&end) = ends.find(|&&end| pattern.matches(&value[start..end])) {
            text = text + &value[done..start] + with;
            done = end;
            if !is_global {
                break;
            }
        }
    }
    Ok(text + &value[done..])
}

#[cfg(test)]
mod tests {
    use super::*;

    const WORD: Syntax = Syntax { escape: Some('\\'), has_quotes: true };

    fn lookup(name: &str) -> Option<String> {
        [("A", "a b"), ("EMPTY", ""), ("V", "3.12.1")].iter().find(|it| it.0 == name).map(|it| it.1.into())
    }

    #[test]
    fn words_mean_what_they_do_to_docker() {
        for (text, meaning) in [
            (r#"$A/${A}x$NONE"#, "a b/a bx"),
            (r#"'$A' "$A" \$A "\$\n\"" a\ b"#, r#"$A a b $A $\n" a b"#),
            ("${EMPTY:-d} ${EMPTY-d} ${NONE-${A}} ${A:+y} ${EMPTY:+y} ${EMPTY+y}", "d  a b y  y"),
            ("${V%.*} ${V%%.*} ${V#*.} ${V##*.} ${V%x}", "3.12 3 12.1 1 3.12.1"),
            ("${V/./-} ${V//./} ${V/1*/x}", "3-12.1 3121 3.x"),
            ("$ 5$ $(date) pa$$word", "$ 5$ $(date) pa$$word"),
        ] {
            assert_eq!(expand(text, WORD, &lookup).unwrap(), meaning, "{text}");
        }
        assert_eq!(expand(r#"'$A' "\n""#, Syntax::PLAIN, &lookup).unwrap(), r#"'a b' "\n""#);
        for text in ["'a", "${A", "${}", "${A:1}", "${NONE:?}", &"${A:-".repeat(10_000)] {
            assert!(expand(text, WORD, &lookup).is_err(), "{text}");
        }
    }

    #[test]
    fn quoted_blanks_do_not_split() {
        assert_eq!(split(r#" a="b c"  d='\' e\ f "#, '\\'), [r#"a="b c""#, r"d='\'", r"e\ f"]);
    }
}
