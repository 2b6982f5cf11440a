//! `aenv-server doctor`: what works on this host, why the rest does not, and the command that mends it.
//!
//! It mends nothing itself, and writes only a few small objects to the store, which it deletes again.

mod devices;
mod limits;
mod network;
mod store;
mod system;

use std::io::{self, Write};

use aenv_registry_cache::describe;
use aenv_settings::{ServerSettings, Settings};
use anyhow::ensure;
use serde::Serialize;

const SETUP: &str = "aenv-server setup";

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    Ok,
    /// aenv runs, but not at its best.
    Limited,
    Failed,
}

#[derive(Debug, Serialize)]
struct Finding {
    verdict: Verdict,
    detail: String,
    /// Shell commands, for root. There are none where no command could help.
    remedy: Vec<String>,
}

#[derive(Serialize)]
struct Check {
    name: &'static str,
    #[serde(flatten)]
    finding: Finding,
}

impl Finding {
    fn ok(detail: impl Into<String>) -> Self {
        Self { verdict: Verdict::Ok, detail: detail.into(), remedy: Vec::new() }
    }

    fn limited(detail: impl Into<String>) -> Self {
        Self { verdict: Verdict::Limited, ..Self::ok(detail) }
    }

    fn failed(detail: impl Into<String>) -> Self {
        Self { verdict: Verdict::Failed, ..Self::ok(detail) }
    }

    fn of_error(error: impl Into<anyhow::Error>) -> Self {
        Self::failed(describe(&*error.into()))
    }

    fn mend(mut self, command: impl Into<String>) -> Self {
        self.remedy.push(command.into());
        self
    }
}

pub async fn run(settings: &Settings, server: &ServerSettings, json: bool) -> anyhow::Result<()> {
    let (store, seconds_ahead) = store::check(settings).await;
    let (uplink, firewall) = network::check(&server.serving);
    let checks = [
        ("root", system::root()),
        ("kernel", system::kernel()),
        ("kvm", devices::kvm(server)),
        ("vmm", devices::vmm(server)),
        ("guest", devices::guest(server)),
        ("fuse", devices::opens("/dev/fuse", "fuse")),
        ("disks", devices::front_end(settings)),
        ("cgroups", system::cgroups()),
        ("limits", limits::check()),
        ("space", system::space(settings)),
        ("network", devices::opens("/dev/net/tun", "tun")),
        ("uplink", uplink),
        ("firewall", firewall),
        ("store", store),
        ("clock", system::clock(seconds_ahead)),
    ]
    .map(|(name, finding)| Check { name, finding });
    let report = if json { serde_json::to_string_pretty(&checks)? + "\n" } else { as_text(&checks) };
    match io::stdout().write_all(report.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => return Err(error.into()),
        _ => {}
    }
    let failed = checks.iter().filter(|check| check.finding.verdict == Verdict::Failed);
    let failed: Vec<_> = failed.map(|check| check.name).collect();
    ensure!(failed.is_empty(), "sandboxes cannot run here until these are mended: {}", failed.join(", "));
    Ok(())
}

fn as_text(checks: &[Check]) -> String {
    let mut text = String::new();
    for Check { name, finding: Finding { verdict, detail, remedy } } in checks {
        text += &format!("{name:<9} {:<8} {detail}\n", ["ok", "limited", "FAILED"][*verdict as usize]);
        text.extend(remedy.iter().map(|command| format!("{:19}$ {command}\n", "")));
    }
    if checks.iter().any(|check| !check.finding.remedy.is_empty()) {
        text += "\nRun the commands after `$` as root, with the same settings.\n";
    }
    text
}

/// A file of the kernel's, or nothing.
fn read(path: &str) -> String {
    std::fs::read_to_string(path).unwrap_or_default().trim().into()
}

/// As one word of a shell's.
fn quoted(word: impl std::fmt::Display) -> String {
    let word = word.to_string();
    let is_plain = word.chars().all(|it| it.is_ascii_alphanumeric() || "/._-:=".contains(it));
    if is_plain { word } else { format!("'{}'", word.replace('\'', r"'\''")) }
}
