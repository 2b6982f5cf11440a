//! Reads a list of names, by the same rules for text, quotes and comments as a list of imports.

use std::io::{self, Read};
use std::path::Path;

use aenv_registry_cache::Name;
use anyhow::{Context, Result, anyhow, bail, ensure};

/// A bad line stops everything, since it more likely means the wrong file than one wrong name.
pub fn read(path: &Path) -> Result<Vec<String>> {
    let mut bytes = Vec::new();
    let read = match path.to_str() {
        Some("-") => io::stdin().read_to_end(&mut bytes),
        _ => std::fs::File::open(path).and_then(|mut file| file.read_to_end(&mut bytes)),
    };
    read.with_context(|| format!("cannot read {}", path.display()))?;
    parse(&bytes).with_context(|| format!("cannot use {}", path.display()))
}

fn parse(bytes: &[u8]) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for (number, words) in (1..).zip(aenv_importer::list_words(bytes)) {
        match words.ok_or_else(|| anyhow!("line {number}: a quote is not closed"))?.as_slice() {
            [] => {}
            [name] => {
                name.parse::<Name>().with_context(|| format!("line {number}"))?;
                names.push(name.clone());
            }
            _ => bail!("line {number} has several words; write one name a line"),
        }
    }
    ensure!(!names.is_empty(), "it has no names");
    Ok(names)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_reads_the_same_however_it_was_saved_and_a_bad_line_is_named() {
        let windows = "\u{feff}# café\r\n\r\n  py:3\t# first\r\n\"team/task\"";
        let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [b"py:3\nteam/task\n", windows.as_bytes(), &utf16] {
            assert_eq!(parse(bytes).unwrap(), ["py:3", "team/task"]);
        }
        for (text, cause) in
            [("a\nb c", "line 2 has several"), ("\n\nA", "line 3: \"A\""), ("# a", "no names")]
        {
            let message = format!("{:#}", parse(text.as_bytes()).unwrap_err());
            assert!(message.contains(cause), "{message}");
        }
    }
}
