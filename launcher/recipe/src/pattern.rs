//! Wildcards as Docker has them: `*`, `?`, `[a-z]`, `[^a-z]`, `\` and, in paths, `**`.

use regex_lite::{Regex, escape};

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a valid pattern")]
pub struct PatternError(String);

pub struct Pattern(Regex);

impl Pattern {
    /// Only `**` matches a slash.
    pub fn path(text: &str) -> Result<Self, PatternError> {
        Self::new(text, "[^/]")
    }

    /// A slash is like any other character.
    pub fn text(text: &str) -> Result<Self, PatternError> {
        Self::new(text, ".")
    }

    pub fn matches(&self, text: &str) -> bool {
        self.0.is_match(text)
    }

    fn new(text: &str, any: &str) -> Result<Self, PatternError> {
        let invalid = || PatternError(text.into());
        let literal = |c: char| escape(c.encode_utf8(&mut [0; 4]));
        let (mut regex, mut chars) = (String::new(), text.chars().peekable());
        while let Some(c) = chars.next() {
            match c {
                '*' if any != "." && chars.next_if_eq(&'*').is_some() => {
                    regex += if chars.next_if_eq(&'/').is_some() { "(?:.*/)?" } else { ".*" };
                }
                '*' => regex += &format!("{any}*"),
                '?' => regex += any,
                '[' => {
                    regex += if chars.next_if(|&c| c == '^' || c == '!').is_some() { "[^" } else { "[" };
                    loop {
                        match chars.next().ok_or_else(invalid)? {
                            ']' => break regex.push(']'),
                            '-' => regex.push('-'),
                            '\\' => regex += &literal(chars.next().ok_or_else(invalid)?),
                            c => regex += &literal(c),
                        }
                    }
                }
                '\\' => regex += &literal(chars.next().ok_or_else(invalid)?),
                c => regex += &literal(c),
            }
        }
        Regex::new(&format!("(?s)^{regex}$")).map(Self).map_err(|_| invalid())
    }
}

pub fn has_wildcard(text: &str) -> bool {
    text.contains(['*', '?', '[', '\\'])
}
