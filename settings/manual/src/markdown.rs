//! A program's reference page, and the cells that the page of settings shares with it.

use clap::{Arg, ArgAction, Command};

pub const NOTICE: &str = "<!-- `make docs` writes this page from the code. -->\n";

/// One flag or argument, as the cells of a table.
pub struct Entry {
    pub flag: String,
    pub variable: String,
    pub default: String,
    pub meaning: String,
}

impl Entry {
    /// The command that has `arg` must have been built.
    pub fn of(arg: &Arg) -> Self {
        let help = arg.get_long_help().or(arg.get_help()).map(ToString::to_string).unwrap_or_default();
        // A default that clap does not know, since a file may come first, ends the help.
        let (help, stated) = match help.strip_suffix(']').and_then(|it| it.rsplit_once("[default: ")) {
            Some((help, default)) => (help.trim_end(), Some(prose(default))),
            None => (&*help, None),
        };
        let takes_values = arg.get_action().takes_values();
        let known = arg.get_default_values().first().filter(|_| takes_values).map(|it| code(it.display()));
        let choices = arg.get_possible_values().into_iter().filter(|it| takes_values && !it.is_hide_set());
        let choices: Vec<_> = choices
            .map(|choice| match choice.get_help() {
                Some(help) => format!("{} ({})", code(choice.get_name()), prose(&help.to_string())),
                None => code(choice.get_name()),
            })
            .collect();
        let choices = (!choices.is_empty()).then(|| format!("One of {}", choices.join(", ")));
        let help = (!help.is_empty()).then(|| prose(help.trim_end_matches('.')));
        let short = arg.get_short().map(|letter| format!("-{letter}"));
        let aliases = arg.get_visible_aliases().into_iter().flatten().map(|alias| format!("--{alias}"));
        let spellings = short.into_iter().chain([arg.to_string()]).chain(aliases);
        Self {
            flag: spellings.map(code).collect::<Vec<_>>().join(", "),
            variable: arg.get_env().map(|name| code(name.display())).unwrap_or_default(),
            default: stated.or(known).unwrap_or_default(),
            meaning: help.into_iter().chain(choices).collect::<Vec<_>>().join(". "),
        }
    }
}

/// Columns that are empty throughout are left out.
pub fn table<const N: usize>(heading: [&str; N], rows: &[[String; N]]) -> String {
    let used: Vec<_> = (0..N).filter(|&column| rows.iter().any(|row| !row[column].is_empty())).collect();
    let line = |cells: [&str; N]| {
        format!("| {} |\n", used.iter().map(|&column| cells[column]).collect::<Vec<_>>().join(" | "))
    };
    let rows: String = rows.iter().map(|row| line(row.each_ref().map(String::as_str))).collect();
    format!("\n{}{}{rows}", line(heading), line(["---"; N]))
}

pub(crate) fn page(command: Command) -> String {
    let mut command = command.disable_help_subcommand(true);
    command.build();
    NOTICE.to_owned() + &section(&command, &[])
}

/// `inherited` are the flags that an earlier section has described.
fn section(command: &Command, inherited: &[&Arg]) -> String {
    let name = command.get_bin_name().unwrap_or(command.get_name());
    let mut text = format!("\n{} {name}\n", "#".repeat(name.split(' ').count()));
    if let Some(about) = command.get_long_about().or(command.get_about()) {
        text += &format!("\n{}.\n", escape(about.to_string().trim_end_matches('.')));
    }
    let usage = command.clone().render_usage().to_string();
    let usage: Vec<_> = usage.trim_start_matches("Usage:").lines().map(str::trim).collect();
    text += &format!("\n```text\n{}\n```\n", usage.join("\n"));
    for alias in command.get_visible_aliases() {
        text += &format!("\nIt is also called `{alias}`.\n");
    }

    let is_own = |arg: &&Arg| !inherited.iter().any(|it| it.get_id() == arg.get_id());
    let is_shown = |arg: &&Arg| !arg.is_hide_set() && !matches!(arg.get_action(), ArgAction::Help);
    let own: Vec<_> = command.get_arguments().filter(is_own).filter(is_shown).collect();
    let rows = own.iter().map(|arg| Entry::of(arg)).map(|it| [it.flag, it.variable, it.default, it.meaning]);
    if !own.is_empty() {
        text += &table(["Argument", "Variable", "Default", "Meaning"], &rows.collect::<Vec<_>>());
    }
    if let Some(after) = command.get_after_long_help().or(command.get_after_help()) {
        text += &format!("\n```text\n{after}\n```\n");
    }

    let global: Vec<_> = command.get_arguments().filter(|arg| arg.is_global_set()).collect();
    for subcommand in command.get_subcommands().filter(|it| !it.is_hide_set()) {
        text += &section(subcommand, &global);
    }
    text
}

fn code(text: impl std::fmt::Display) -> String {
    format!("`{text}`").replace('|', "\\|")
}

/// Help, as one cell.
fn prose(text: &str) -> String {
    escape(text).split_whitespace().collect::<Vec<_>>().join(" ").replace('|', "\\|")
}

/// Help is plain text, but for what it has in backticks.
fn escape(text: &str) -> String {
    let part = |(index, part): (usize, &str)| match index % 2 {
        0 => part.replace('*', "\\*").replace('<', "\\<"),
        _ => part.to_owned(),
    };
    text.split('`').enumerate().map(part).collect::<Vec<_>>().join("`")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_has_each_flag_once_and_no_value_of_a_variable() {
        let path = Arg::new("path").long("path").env("PATH").global(true).help("For *.a|b [default: none]");
        let mode = Arg::new("mode").short('m').long("mode").value_parser(["x", "y"]).default_value("x");
        let run =
            Command::new("run").about("Run it").arg(mode).arg(Arg::new("secret").long("secret").hide(true));
        let page = page(Command::new("tool").arg(path).subcommand(run));
        assert!(page.contains("| `--path <path>` | `PATH` | none | For \\*.a\\|b |\n"), "{page}");
        assert!(page.contains("## tool run\n\nRun it.\n\n```text\ntool run [OPTIONS]\n```\n"), "{page}");
        assert!(page.ends_with("| `-m`, `--mode <mode>` | `x` | One of `x`, `y` |\n"), "{page}");
        assert_eq!(page.matches("--path").count(), 1);
        assert!(!page.contains(&std::env::var("PATH").unwrap()));
    }
}
