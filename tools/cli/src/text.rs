//! Names, metadata and guests' words, made safe for a terminal.

/// On one line, with all that a terminal would act on spelled out.
pub fn printable(text: &str) -> String {
    let acts = |it: char| it.is_control() || matches!(it, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars().map(|it| if acts(it) { it.escape_default().to_string() } else { it.into() }).collect()
}

pub fn printable_lines(text: &str) -> String {
    text.lines().map(printable).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_text_can_steer_a_terminal_or_split_a_row() {
        assert_eq!(super::printable("é\x1b[2J\t\n\u{9b}\u{202e}\\"), r"é\u{1b}[2J\t\n\u{9b}\u{202e}\");
    }
}
