//! Every setting, as the daemons' flags declare them: the file's keys, and the manual's page of them.

use aenv_manual::markdown::{Entry, NOTICE, table};
use clap::{Arg, ArgAction, Args, Command};

use crate::{GatewayArgs, SchedulerArgs, ServerArgs, SettingsArgs};

/// The one flag that the file has no key for.
const CONFIG: &str = "config";

const INTRODUCTION: &str = "
# Settings

A flag wins over its variable, and that over the TOML file. In the file a list is an array, and a relative path starts
at the file's folder. One file can serve every program: each takes the keys that it knows, and refuses a key that none has.

`AENV_LOG` [filters the logs](../monitoring.md#logs), and the usual `AWS_*` variables reach an S3 store. Neither has a key.
";

fn programs() -> [(&'static str, Command); 4] {
    let built = |augment: fn(Command) -> Command| {
        let mut command = augment(Command::new("aenv").disable_help_flag(true));
        command.build();
        command
    };
    [
        ("`aenv-server`, `aenv-blockd`, `aenv-image` and `aenv-cache`", built(SettingsArgs::augment_args)),
        ("`aenv-server` alone", built(ServerArgs::augment_args)),
        ("`aenv-gateway`", built(GatewayArgs::augment_args)),
        ("`aenv-scheduler`", built(SchedulerArgs::augment_args)),
    ]
}

fn key_of(arg: &Arg) -> Option<String> {
    arg.get_long().filter(|flag| *flag != CONFIG).map(|flag| flag.replace('-', "_"))
}

pub(crate) fn keys() -> Vec<String> {
    programs().iter().flat_map(|(_, command)| command.get_arguments().filter_map(key_of)).collect()
}

/// `docs/reference/settings.md`.
pub fn reference_page() -> String {
    let row = |arg: &Arg| {
        let Entry { flag, variable, default, meaning } = Entry::of(arg);
        let kind = if matches!(arg.get_action(), ArgAction::Append) { " (list)" } else { "" };
        [
            flag,
            variable,
            key_of(arg).map(|key| format!("`{key}`{kind}")).unwrap_or_default(),
            default,
            meaning,
        ]
    };
    let sections = programs().map(|(heading, command)| {
        let rows: Vec<_> = command.get_arguments().map(row).collect();
        format!("\n## {heading}\n{}", table(["Flag", "Variable", "Key", "Default", "Meaning"], &rows))
    });
    format!("{NOTICE}{INTRODUCTION}{}", sections.concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_page_of_settings_is_current() {
        let kept = include_str!("../../docs/reference/settings.md");
        assert!(kept == reference_page(), "docs/reference/settings.md is stale; run `make docs`");
    }

    #[test]
    fn the_flags_and_the_file_have_the_same_keys() {
        // Serde's refusal lists the fields that it knows.
        let refusal = toml::from_str::<crate::file::Values>("none = 1").err().unwrap().message().to_owned();
        let (mut fields, mut keys): (Vec<_>, _) = (refusal.split('`').skip(3).step_by(2).collect(), keys());
        fields.sort_unstable();
        keys.sort_unstable();
        keys.dedup();
        assert_eq!(fields, keys);
    }
}
