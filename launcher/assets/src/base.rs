//! The root filesystem of the `base` template.

use crate::bootstrap::mmdebstrap;
use crate::shelf::{Item, digest_of, set_mode};
use crate::{Asset, Assets, Result};

const ITEM: &str = "base-v1";
const FILE: &str = "rootfs.tar";

const OPTIONS: &[&str] = &[
    "--variant=minbase",
    "--include=bash,ca-certificates,curl,git,iproute2,procps,python-is-python3,python3,python3-pip,sudo",
    r#"--customize-hook=chroot "$1" useradd --uid 1000 --user-group --create-home --shell /bin/bash user"#,
    r#"--customize-hook=echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' > "$1/etc/sudoers.d/user""#,
    r#"--customize-hook=chmod 0440 "$1/etc/sudoers.d/user""#,
    // Debian's pip refuses to install outside a virtual environment. A sandbox already is one, in effect.
    r#"--customize-hook=printf '[global]\nbreak-system-packages = true\n' > "$1/etc/pip.conf""#,
    // mmdebstrap copies these from the host; the guest's init writes its own.
    r#"--customize-hook=rm -f "$1/etc/resolv.conf" "$1/etc/hostname""#,
];

impl Assets {
    /// A tar of Debian 12 with Python, git, curl and the account `user`.
    pub fn base_rootfs(&self) -> Result<Asset> {
        self.shelf.get(ITEM, "the root filesystem of `base`").map(asset)
    }

    /// Builds [`Self::base_rootfs`] if it is missing, which needs root and a Debian mirror.
    pub fn ensure_base_rootfs(&self) -> Result<Asset> {
        let item = self.shelf.ensure(ITEM, |staging| {
            tracing::info!("building the root filesystem of `base` from Debian's packages (about a minute)");
            let tar = staging.output.join(FILE);
            mmdebstrap(OPTIONS, &tar, &self.mirrors, &staging.scratch)?;
            set_mode(&tar, 0o644)?;
            digest_of(&[&tar])
        });
        item.map(asset)
    }
}

fn asset(item: Item) -> Asset {
    Asset { path: item.dir.join(FILE), digest: item.digest }
}
