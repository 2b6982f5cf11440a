//! The initramfs: envd as `/init`, two static shells, and kernel modules.
//!
//! What a boot needs is not compressed, because a guest under emulation would spend seconds undoing that.

use std::path::Path;

use crate::cpio::Archive;
use crate::shelf::{Item, digest_of, read, write};
use crate::{Asset, Assets, Error, Kernel, Result, modules};

/// Part of the key: change it with the layout below.
const RECIPE: &str = "aenv initramfs v2";
const FILE: &str = "initramfs.cpio";
const BOOT_MODULES: &[&str] = &["virtio_mmio", "virtio_blk", "virtio_net", "virtio_balloon", "virtio_rng"];
/// Loaded when the guest first uses them: what containers, firewalls, tunnels and `ss` need.
const SPARE_MODULES: &[&str] = &[
    "net/netfilter/nf",
    "net/netfilter/x",
    "net/ipv4/netfilter/",
    "net/ipv6/netfilter/",
    "net/bridge/br",
    "p_diag",
    "unix_diag",
    "net/veth",
    "net/tun",
    "net/dummy",
    "net/macvlan",
    "block/loop",
    "fs/overlayfs/",
    "fs/squashfs/",
    "fs/binfmt_misc",
];

impl Assets {
    /// The initramfs that was made from this `envd` program and the current kernel.
    pub fn initramfs(&self, envd: &Path) -> Result<Asset> {
        let name = item_name(&self.kernel()?, &read(envd)?);
        self.shelf.get(&name, "an initramfs for this build of envd").map(asset)
    }

    /// Writes [`Self::initramfs`] if it is missing. The kernel must be there; the network is never used.
    pub fn ensure_initramfs(&self, envd: &Path) -> Result<Asset> {
        self.ensure_initramfs_for(&self.kernel()?, envd)
    }

    /// The same, for any kernel.
    pub fn ensure_initramfs_for(&self, kernel: &Kernel, envd: &Path) -> Result<Asset> {
        let init = read(envd)?;
        check_static(&init).map_err(|reason| Error::UnfitInit { path: envd.to_owned(), reason })?;
        let item = self.shelf.ensure(&item_name(kernel, &init), |staging| {
            tracing::info!("writing the initramfs for {}", envd.display());
            let path = staging.output.join(FILE);
            write(&path, &archive(kernel, &init)?)?;
            digest_of(&[&path])
        });
        item.map(asset)
    }
}

fn asset(item: Item) -> Asset {
    Asset { path: item.dir.join(FILE), digest: item.digest }
}

fn item_name(kernel: &Kernel, init: &[u8]) -> String {
    let key = blake3::Hasher::new_derive_key(RECIPE).update(kernel.digest.as_bytes()).update(init).finalize();
    format!("initramfs-{}", &key.to_hex()[..32])
}

fn archive(kernel: &Kernel, init: &[u8]) -> Result<Vec<u8>> {
    let mut archive = Archive::default();
    for path in ["bin", "dev", "modules", "modules/boot", "modules/spare", "proc", "run", "sys"] {
        archive.directory(path, 0o755);
    }
    archive.directory("tmp", 0o1777);
    archive.character_device("dev/console", 0o600, 5, 1);
    archive.file("init", 0o755, init);
    archive.file("bin/bash", 0o755, &read(&kernel.bash)?);
    archive.file("bin/busybox", 0o755, &read(&kernel.busybox)?);
    let Some(tree) = &kernel.modules else { return Ok(archive.finish()) };
    for (position, module) in modules::in_load_order(tree, BOOT_MODULES)?.iter().enumerate() {
        archive.file(&format!("modules/boot/{position:02}-{}.ko", module.name), 0o644, &module.image);
    }
    for (name, content) in modules::spare(tree, SPARE_MODULES)? {
        archive.file(&format!("modules/spare/{name}"), 0o644, &content);
    }
    Ok(archive.finish())
}

/// There is no dynamic loader in the initramfs, and a kernel that cannot run its init only panics.
fn check_static(program: &[u8]) -> std::result::Result<(), &'static str> {
    const PT_INTERP: u32 = 3;
    match segment_types(program) {
        None => Err("it is not a 64-bit ELF program"),
        Some(types) if types.contains(&PT_INTERP) => Err("it is dynamically linked"),
        Some(_) => Ok(()),
    }
}

/// The `p_type` of each program header.
fn segment_types(elf: &[u8]) -> Option<Vec<u32>> {
    let header = elf.get(..64).filter(|header| header.starts_with(b"\x7fELF\x02\x01"))?;
    let offset = u64::from_le_bytes(*header[32..].first_chunk()?);
    let size = usize::from(u16::from_le_bytes(*header[54..].first_chunk()?));
    let count = usize::from(u16::from_le_bytes(*header[56..].first_chunk()?));
    let table = elf.get(usize::try_from(offset).ok()?..)?;
    (0..count).map(|index| Some(u32::from_le_bytes(*table.get(index * size..)?.first_chunk()?))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn elf(segment_type: u8) -> Vec<u8> {
        let mut elf = vec![0; 64 + 56];
        elf[..6].copy_from_slice(b"\x7fELF\x02\x01");
        (elf[32], elf[54], elf[56], elf[64]) = (64, 56, 1, segment_type);
        elf
    }

    #[test]
    fn only_a_static_program_can_be_init() {
        assert_eq!(check_static(&elf(1)), Ok(()));
        assert_eq!(check_static(&elf(3)), Err("it is dynamically linked"));
        assert!(check_static(&elf(1)[..66]).is_err());
        assert!(check_static(b"#!/bin/sh\n").is_err());
    }
}
