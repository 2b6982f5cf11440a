//! The checks of the host itself.

use aenv_settings::Settings;
use bytesize::ByteSize;

use super::{Finding, quoted, read};

/// The first Linux that sends FUSE requests again after their server has died.
const FUSE_RESEND: (u32, u32) = (6, 9);
/// Timeouts and retentions are times of day, which go with a sandbox from node to node.
const TOLERATED_SKEW_SECONDS: u64 = 5;
const LEAST_FREE_BYTES: u64 = 1 << 30;

/// The family of Linux, as far as it decides how to install something.
#[derive(Clone, PartialEq)]
pub enum Distribution {
    Debian(String),
    Ubuntu(String),
    Other,
}

impl Distribution {
    pub fn of_host() -> Self {
        Self::of(&read("/etc/os-release"))
    }

    fn of(release: &str) -> Self {
        let field = |name| {
            release.lines().find_map(|line| line.strip_prefix(name)).unwrap_or_default().trim_matches('"')
        };
        match (field("ID="), field("ID_LIKE=")) {
            ("ubuntu", _) => Self::Ubuntu(field("VERSION_ID=").into()),
            ("debian", _) => Self::Debian(field("VERSION_ID=").into()),
            (_, like) if like.contains("debian") || like.contains("ubuntu") => Self::Debian(String::new()),
            _ => Self::Other,
        }
    }

    /// The packages are named as Debian does, and as Fedora does.
    pub fn install(&self, debian: &str, fedora: &str) -> String {
        if *self == Self::Other {
            format!("dnf install {fedora}")
        } else {
            format!("apt-get install {debian}")
        }
    }

    pub fn newer_kernel(&self) -> String {
        let command = match self {
            Self::Debian(version) if version == "12" => "apt-get install linux-image-6.12-amd64".into(),
            Self::Debian(_) => "apt-get install linux-image-amd64".into(),
            // Its newest is 6.8.
            Self::Ubuntu(version) if version.as_str() < "24.04" => "do-release-upgrade".into(),
            Self::Ubuntu(version) => format!("apt-get install linux-generic-hwe-{version}"),
            Self::Other => "dnf upgrade kernel".to_owned(),
        };
        command + "  # then reboot"
    }
}

pub fn root() -> Finding {
    match crate::host::require_root("running VMs") {
        Ok(()) => Finding::ok("this is root"),
        Err(error) => Finding::of_error(error).mend("sudo aenv-server doctor"),
    }
}

pub fn kernel() -> Finding {
    judge_kernel(&read("/proc/sys/kernel/osrelease"), &Distribution::of_host())
}

fn judge_kernel(release: &str, distribution: &Distribution) -> Finding {
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().unwrap_or(0));
    if (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0)) >= FUSE_RESEND {
        return Finding::ok(format!("Linux {release}"));
    }
    Finding::limited(format!("Linux {release}; before 6.9, running sandboxes end if aenv-blockd dies"))
        .mend(distribution.newer_kernel())
}

pub fn cgroups() -> Finding {
    let (version, missing) = (aenv_vmm::cgroup_version(), aenv_vmm::missing_controllers());
    let root = if version == 2 { "/sys/fs/cgroup" } else { "/sys/fs/cgroup/cpu" };
    match nix::sys::statvfs::statvfs(root) {
        Err(_) => Finding::failed("no cgroups are mounted").mend("mount -t cgroup2 none /sys/fs/cgroup"),
        Ok(mount) if mount.flags().contains(nix::sys::statvfs::FsFlags::ST_RDONLY) => {
            Finding::failed(format!("{root} is read-only; a container needs --privileged"))
                .mend(format!("mount -o remount,rw {root}"))
        }
        Ok(_) if missing.is_empty() => {
            Finding::ok(format!("cgroup v{version} limits each VM's CPU and memory"))
        }
        Ok(_) => {
            let lacks = missing.join(" and ");
            let flags = "systemd.unified_cgroup_hierarchy=1 cgroup_enable=memory";
            let command = match Distribution::of_host() {
                Distribution::Other => format!("grubby --update-kernel=ALL --args='{flags}'"),
                _ => {
                    format!(r#"sed -i 's/^GRUB_CMDLINE_LINUX="/&{flags} /' /etc/default/grub && update-grub"#)
                }
            };
            Finding::limited(format!("cgroup v{version} lacks {lacks}, so only a VM's size limits that"))
                .mend(command + "  # then reboot")
        }
    }
}

/// The cache gives way on a full disk, so only what guests write must fit.
pub fn space(settings: &Settings) -> Finding {
    let home = settings.home.root();
    let Some(disk) = home.ancestors().find_map(|folder| nix::sys::statvfs::statvfs(folder).ok()) else {
        return Finding::failed(format!("cannot reach {}", home.display()));
    };
    let [size, free] = [disk.blocks(), disk.blocks_available()].map(|blocks| blocks * disk.fragment_size());
    let show = |bytes| ByteSize(bytes).display().iec();
    let detail = format!("the home's disk has {} of {} free", show(free), show(size));
    if free < LEAST_FREE_BYTES {
        Finding::limited(format!("{detail}, and guests' writes wait when it is full"))
            .mend(format!("aenv-cache --home {} evict --all", quoted(home.display())))
    } else if settings.cache_size > size {
        Finding::limited(format!("{detail}, and the cache may grow to {}", show(settings.cache_size)))
            .mend(format!("export AENV_CACHE_SIZE={}MiB  # or cache_size in the file", size >> 21))
    } else {
        Finding::ok(detail)
    }
}

/// `seconds_ahead` is of the store's clock, if that has one of its own and could be asked.
pub fn clock(seconds_ahead: Option<i64>) -> Finding {
    // SAFETY: `timex` is plain numbers, and with no mode set the call only writes to it.
    let state = unsafe { nix::libc::adjtimex(&mut std::mem::zeroed()) };
    judge_clock(state != nix::libc::TIME_ERROR && state >= 0, seconds_ahead, &Distribution::of_host())
}

fn judge_clock(is_synchronised: bool, seconds_ahead: Option<i64>, distribution: &Distribution) -> Finding {
    let detail = match seconds_ahead {
        Some(ahead) if ahead.unsigned_abs() > TOLERATED_SKEW_SECONDS => {
            let way = if ahead > 0 { "ahead of" } else { "behind" };
            format!(
                "it is {} seconds {way} the store's; S3 refuses requests at 15 minutes",
                ahead.unsigned_abs()
            )
        }
        Some(_) => return Finding::ok("it agrees with the store's"),
        None if is_synchronised => return Finding::ok("a time service keeps it"),
        None => "no time service keeps it, and guests, timeouts and S3's signatures all go by it".into(),
    };
    Finding::limited(detail).mend(set_clock(distribution))
}

pub fn set_clock(distribution: &Distribution) -> String {
    format!("timedatectl set-ntp true || {}", distribution.install("chrony", "chrony"))
}

#[cfg(test)]
mod tests {
    use super::super::Verdict;
    use super::*;

    #[test]
    fn an_old_kernel_gets_its_distributions_command() {
        for (release, command) in [
            ("ID=ubuntu\nID_LIKE=debian\nVERSION_ID=\"24.04\"", "apt-get install linux-generic-hwe-24.04 "),
            ("VERSION_ID=\"12\"\nID=debian", "apt-get install linux-image-6.12-amd64 "),
            ("ID=\"rocky\"\nID_LIKE=\"rhel fedora\"", "dnf upgrade kernel "),
        ] {
            let distribution = Distribution::of(release);
            assert!(judge_kernel("6.8.0-45-generic", &distribution).remedy[0].starts_with(command));
            assert_eq!(judge_kernel("6.12.3", &distribution).verdict, Verdict::Ok);
        }
    }

    #[test]
    fn the_stores_clock_counts_for_more_than_a_time_service() {
        let judge = |is_synchronised, ahead| judge_clock(is_synchronised, ahead, &Distribution::Other);
        assert!(judge(true, Some(-90)).detail.contains("90 seconds behind"));
        assert_eq!(judge(false, Some(1)).verdict, Verdict::Ok);
        assert_eq!(judge(false, None).verdict, Verdict::Limited);
        assert_eq!(judge(true, None).verdict, Verdict::Ok);
    }
}
