//! Names, metadata and guests' words, made safe for a terminal.

/// On one line, with all that a terminal would act on spelled out.
pub fn printable(text: &str) -> String {
    let acts = |it: char| it.is_control() || matches!(it, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars().map(|it| if acts(it) { it.escape_default().to_string() } else { it.into() }).collect()
}

pub fn printable_lines(text: &str) -> String {
    text.lines().map(printable).collect::<Vec<_>>().join("\n")
}
