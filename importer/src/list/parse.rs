//! Reads a list of images, however an editor, a shell or a spreadsheet saved it.

use std::collections::HashMap;
use std::collections::hash_map::Entry as Slot;

use aenv_registry_cache::Name;

use crate::{Error, Result, Source};

/// A line that is not blank or a comment.
#[derive(Debug)]
pub struct Line {
    /// Counts from 1.
    pub number: usize,
    pub text: String,
    pub entry: Result<Entry>,
}

#[derive(Clone, Debug)]
pub struct Entry {
    pub source: Source,
    pub name: Option<Name>,
}

impl Entry {
    /// The name, unless it is inside the source.
    pub(super) fn known_name(&self) -> Option<Name> {
        let default =
            || self.source.default_name().filter(|_| !self.source.prefers_inner_name())?.parse().ok();
        self.name.clone().or_else(default)
    }
}

/// One `SOURCE [NAME]` a line. A repeated line is dropped, and a bad one is kept with its error, so that
/// the rest can still be imported.
pub fn parse_list(bytes: &[u8], parse_source: fn(&str) -> Result<Source>) -> Vec<Line> {
    let mut lines = Vec::new();
    let mut names: HashMap<String, (usize, Source)> = HashMap::new();
    for (number, text) in (1..).zip(decode(bytes).replace("\r\n", "\n").split(['\n', '\r'])) {
        let mut entry = match words(text).as_deref() {
            Some([]) => continue,
            Some([source]) => parse_source(source).map(|source| Entry { source, name: None }),
            Some([source, name]) => parse_source(source).and_then(|source| {
                Ok(Entry { source, name: Some(name.parse().map_err(aenv_registry_cache::Error::from)?) })
            }),
            Some(_) => {
                Err(Error::Invalid("write SOURCE [NAME], with quotes around a path that has spaces".into()))
            }
            None => Err(Error::Invalid("a quote is not closed".into())),
        };
        if let Ok(valid) = &entry
            && let Some(name) = valid.known_name()
        {
            match names.entry(name.to_string()) {
                Slot::Vacant(slot) => _ = slot.insert((number, valid.source.clone())),
                Slot::Occupied(first) if first.get().1 == valid.source => continue,
                Slot::Occupied(first) => {
                    let problem = format!("line {} gives the name {name} to another image", first.get().0);
                    entry = Err(Error::Invalid(problem));
                }
            }
        }
        lines.push(Line { number, text: text.trim().into(), entry });
    }
    lines
}

/// The words of each line of any list; `None` for a line that leaves a quote open.
pub fn list_words(bytes: &[u8]) -> Vec<Option<Vec<String>>> {
    decode(bytes).replace("\r\n", "\n").split(['\n', '\r']).map(words).collect()
}

/// UTF-8, or UTF-16 as PowerShell writes it. Stray bytes matter only if they are outside a comment.
fn decode(bytes: &[u8]) -> String {
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&bytes.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
    };
    let text = match bytes {
        [0xff, 0xfe, ..] | [1..=255, 0, ..] => utf16(u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, 1..=255, ..] => utf16(u16::from_be_bytes),
        _ => String::from_utf8_lossy(bytes).into_owned(),
    };
    // Joined files have byte-order marks in the middle, web pages zero-width spaces, and DOS an end mark.
    text.replace(['\u{feff}', '\u{200b}', '\u{1a}'], "")
}

/// Splits at spaces, up to a word that starts with `#`. `None` if a quote is left open.
fn words(line: &str) -> Option<Vec<String>> {
    let mut words = Vec::new();
    let mut rest = line.trim_start();
    while !rest.is_empty() && !rest.starts_with('#') {
        let mut word = String::new();
        while let Some(first) = rest.chars().next().filter(|first| !first.is_whitespace()) {
            let (part, after) = match first {
                '"' | '\'' => rest[1..].split_once(first)?,
                _ => rest.split_at(first.len_utf8()),
            };
            word += part;
            rest = after;
        }
        words.extend(Some(word).filter(|word| !word.is_empty()));
        rest = rest.trim_start();
    }
    Some(words)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(bytes: &[u8]) -> Vec<String> {
        let show = |line: Line| match line.entry {
            Ok(entry) => format!("{} {}", entry.source, entry.known_name().unwrap()),
            Err(error) => format!("{}: {error}", line.number),
        };
        parse_list(bytes, str::parse).into_iter().map(show).collect()
    }

    #[test]
    fn a_list_reads_the_same_however_it_was_saved() {
        let list = "# café\n\n  debian:12\t# the base\n\"oci:/my images:a\"\u{a0} task-1 \nlibrary/debian:12";
        let utf16 = |text: &str, unit: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(unit).collect();
        let windows = format!("\u{feff}{}\r\n", list.replace('\n', "\r\n"));
        for bytes in [
            list.as_bytes().to_vec(),
            list.replace('\n', "\r").into_bytes(),
            windows.clone().into_bytes(),
            utf16(&windows, u16::to_le_bytes),
            utf16(&windows, u16::to_be_bytes),
            utf16(list, u16::to_le_bytes),
            [b"# caf\xe9\n", list.as_bytes()].concat(),
        ] {
            let expected =
                ["docker://docker.io/library/debian:12 debian:12", "oci:/my images:a task-1:default"];
            assert_eq!(read(&bytes), expected);
        }
    }

    #[test]
    fn a_bad_line_is_kept_with_its_number() {
        let lines = read(b"a x\r\nb x\r\n\r\nc d e\r\n\"f\r\ng H\r\n");
        let causes =
            ["docker://", "2: line 1 gives the name", "4: write SOURCE", "5: a quote", "6: \"H\" is not"];
        assert_eq!(lines.len(), causes.len());
        for (line, cause) in lines.iter().zip(causes) {
            assert!(line.starts_with(cause), "{line}");
        }
    }
}
