//! `aenv-server doctor`: what works on this host, and why the rest does not. It changes nothing.

use std::fs::File;

use aenv_assets::Assets;
use aenv_registry_cache::{Catalogue, Store, StoreUrl, describe};
use aenv_settings::{ServerSettings, Settings};
use aenv_vmm::Kvm;
use anyhow::{Context, bail, ensure};
use serde::Serialize;

use crate::host;

/// The first Linux that sends FUSE requests again after their server has died.
const FUSE_RESEND: (u32, u32) = (6, 9);

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    Ok,
    /// aenv runs, but not at its best.
    Limited,
    Failed,
}

#[derive(Serialize)]
struct Check {
    name: &'static str,
    verdict: Verdict,
    detail: String,
}

type Finding = anyhow::Result<(Verdict, String)>;

pub async fn run(settings: &Settings, server: &ServerSettings, json: bool) -> anyhow::Result<()> {
    let findings = [
        ("root", host::require_root("running VMs").map(|()| (Verdict::Ok, "this is root".into()))),
        ("kernel", kernel()),
        ("kvm", Ok(kvm(server))),
        ("vmm", vmm(server)),
        ("limits", Ok(limits())),
        ("fuse", device("/dev/fuse", "fuse")),
        ("disks", front_end(settings)),
        ("network", device("/dev/net/tun", "tun")),
        ("uplink", uplink(server)),
        ("guest", guest(server)),
        ("store", store(settings).await),
    ];
    let checks = findings.map(|(name, finding)| {
        let (verdict, detail) = finding.unwrap_or_else(|error| (Verdict::Failed, describe(&*error)));
        Check { name, verdict, detail }
    });
    if json {
        println!("{}", serde_json::to_string_pretty(&checks)?);
    } else {
        for Check { name, verdict, detail } in &checks {
            println!("{name:<8} {:<8} {detail}", ["ok", "limited", "FAILED"][*verdict as usize]);
        }
    }
    let failed: Vec<_> =
        checks.iter().filter(|check| check.verdict == Verdict::Failed).map(|check| check.name).collect();
    ensure!(failed.is_empty(), "sandboxes cannot run here until these are mended: {}", failed.join(", "));
    Ok(())
}

fn kernel() -> Finding {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease")?.trim().to_owned();
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().unwrap_or(0));
    if (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0)) >= FUSE_RESEND {
        return Ok((Verdict::Ok, format!("Linux {release}")));
    }
    Ok((Verdict::Limited, format!("Linux {release}; before 6.9, running sandboxes end if aenv-blockd dies")))
}

fn kvm(server: &ServerSettings) -> (Verdict, String) {
    match host::probe_kvm(server) {
        Kvm::Works => (Verdict::Ok, "a guest runs on it".into()),
        Kvm::Unusable { reason } => (Verdict::Limited, format!("{reason}; guests are emulated, and slow")),
    }
}

fn vmm(server: &ServerSettings) -> Finding {
    let (vmm, reason) = host::choose_vmm(server)?;
    let verdict =
        if vmm.identity().kind == aenv_vmm::Kind::Firecracker { Verdict::Ok } else { Verdict::Limited };
    Ok((verdict, format!("{}, because {reason}", vmm.identity())))
}

fn limits() -> (Verdict, String) {
    let version = aenv_vmm::cgroup_version();
    match aenv_vmm::missing_controllers().join(" and ") {
        missing if missing.is_empty() => {
            (Verdict::Ok, format!("cgroup v{version} limits each VM's CPU and memory"))
        }
        missing => {
            (Verdict::Limited, format!("cgroup v{version} lacks {missing}, so only a VM's size limits that"))
        }
    }
}

fn device(path: &str, module: &str) -> Finding {
    let opened = File::options().read(true).write(true).open(path);
    opened.with_context(|| format!("cannot open {path} (try `modprobe {module}`)"))?;
    Ok((Verdict::Ok, format!("{path} opens")))
}

fn uplink(server: &ServerSettings) -> Finding {
    Ok(match crate::uplink::choose(&server.serving)? {
        Ok(route) => (Verdict::Ok, crate::uplink::describe_route(&route)),
        Err(reason) => (Verdict::Limited, format!("guests reach nothing, because {reason}")),
    })
}

fn front_end(settings: &Settings) -> Finding {
    let output = settings.command("aenv-blockd")?.arg("probe").output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    let answer = String::from_utf8_lossy(&output.stdout).trim().replacen(": ", ", because ", 1);
    Ok((if answer.starts_with("ublk") { Verdict::Ok } else { Verdict::Limited }, answer))
}

fn guest(server: &ServerSettings) -> Finding {
    let kernel = Assets::new(&server.assets).kernel()?;
    Ok((Verdict::Ok, format!("Linux {}, with {}", kernel.release, host::envd()?.display())))
}

async fn store(settings: &Settings) -> Finding {
    if let StoreUrl::Folder(path) = settings.store.parse()?
        && !path.exists()
    {
        bail!("there is no {}; run `aenv-server setup`", path.display());
    }
    let store = Store::open(&settings.store).await?;
    store.check().await?;
    Ok(match Catalogue::new(store).name(&"base".parse()?).await? {
        Some(_) => (Verdict::Ok, format!("{} answers, and has the template `base`", settings.store)),
        None => {
            (Verdict::Limited, format!("{} has no template `base`; run `aenv-server setup`", settings.store))
        }
    })
}
