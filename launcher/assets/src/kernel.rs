//! The guest kernel: Debian's 6.12 cloud kernel, its modules, and the static shells of the initramfs.

use std::fs;
use std::path::{Path, PathBuf};

use crate::bootstrap::mmdebstrap;
use crate::error::During;
use crate::shelf::{Item, Staging, digest_of, read, write};
use crate::{Assets, Error, Result};

// tests/lab/run boots from this folder too.
const ITEM: &str = "kernel-v1";

const OPTIONS: &[&str] =
    &["--variant=extract", "--include=linux-image-6.12-cloud-amd64,busybox-static,bash-static"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Kernel {
    /// As `uname -r` prints it.
    pub release: String,
    /// The compressed image, as Debian ships it.
    pub vmlinuz: PathBuf,
    /// The ELF image inside `vmlinuz`, which Firecracker needs.
    pub vmlinux: PathBuf,
    /// The folder that would be `/lib/modules/RELEASE`, unless all drivers are built in.
    pub modules: Option<PathBuf>,
    pub busybox: PathBuf,
    pub bash: PathBuf,
    /// BLAKE3, in hex, of the kernel and the two shells.
    pub digest: String,
}

impl Kernel {
    fn at(dir: &Path, release: String, digest: String) -> Self {
        Self {
            vmlinuz: dir.join("vmlinuz"),
            vmlinux: dir.join("vmlinux"),
            modules: Some(dir.join("lib/modules").join(&release)),
            busybox: dir.join("bin/busybox"),
            bash: dir.join("bin/bash"),
            release,
            digest,
        }
    }

    fn load(item: Item) -> Result<Self> {
        let path = item.dir.join("release");
        let release = fs::read_to_string(&path).during("read", &path)?;
        Ok(Self::at(&item.dir, release, item.digest))
    }
}

impl Assets {
    pub fn kernel(&self) -> Result<Kernel> {
        Kernel::load(self.shelf.get(ITEM, "the guest kernel")?)
    }

    /// Fetches [`Self::kernel`] if it is missing, which needs a Debian mirror.
    pub fn ensure_kernel(&self) -> Result<Kernel> {
        Kernel::load(self.shelf.ensure(ITEM, |staging| fetch(staging, &self.mirrors))?)
    }
}

fn fetch(staging: &Staging, mirrors: &[String]) -> Result<String> {
    tracing::info!("fetching the guest kernel from Debian's packages");
    let root = staging.scratch.join("root");
    mmdebstrap(OPTIONS, &root, mirrors, &staging.scratch)?;

    let release = installed_release(&root.join("boot"))?;
    let kernel = Kernel::at(&staging.output, release.clone(), String::new());
    take(&root, &format!("boot/vmlinuz-{release}"), &kernel.vmlinuz)?;
    kernel.modules.iter().try_for_each(|to| take(&root, &format!("lib/modules/{release}"), to))?;
    take(&root, "bin/busybox", &kernel.busybox)?;
    take(&root, "bin/bash-static", &kernel.bash)?;
    write(&kernel.vmlinux, &extract_elf(&read(&kernel.vmlinuz)?)?)?;
    write(&staging.output.join("release"), release.as_bytes())?;
    digest_of(&[&kernel.vmlinuz, &kernel.busybox, &kernel.bash])
}

fn installed_release(boot: &Path) -> Result<String> {
    fs::read_dir(boot)
        .during("list", boot)?
        .find_map(|entry| Some(entry.ok()?.file_name().to_str()?.strip_prefix("vmlinuz-")?.to_owned()))
        .ok_or_else(|| Error::Package("there is no /boot/vmlinuz-*".into()))
}

/// Moves a file out of the extracted packages, which may have it under `/usr`.
fn take(root: &Path, relative: &str, to: &Path) -> Result<()> {
    let from = [root.join(relative), root.join("usr").join(relative)]
        .into_iter()
        .find(|path| path.exists())
        .ok_or_else(|| Error::Package(format!("there is no /{relative}")))?;
    if let Some(parent) = to.parent() {
        fs::create_dir_all(parent).during("create", parent)?;
    }
    fs::rename(&from, to).during("move", &from)
}

fn extract_elf(vmlinuz: &[u8]) -> Result<Vec<u8>> {
    payload(vmlinuz)
        .and_then(|payload| zstd::decode_all(payload).ok())
        .filter(|elf| elf.starts_with(b"\x7fELF"))
        .ok_or_else(|| Error::Package("vmlinuz holds no zstd-compressed ELF image".into()))
}

/// The compressed kernel inside a bzImage, found through the setup header of the x86 boot protocol.
fn payload(vmlinuz: &[u8]) -> Option<&[u8]> {
    const SETUP_SECTORS: usize = 0x1f1;
    const PAYLOAD_OFFSET: usize = 0x248;
    const PAYLOAD_LENGTH: usize = 0x24c;
    let field = |at: usize| Some(u32::from_le_bytes(*vmlinuz.get(at..)?.first_chunk()?) as usize);

    let start = (usize::from(*vmlinuz.get(SETUP_SECTORS)?) + 1) * 512 + field(PAYLOAD_OFFSET)?;
    // The last four bytes are the uncompressed size, not part of the stream.
    vmlinuz.get(start..)?.get(..field(PAYLOAD_LENGTH)?.checked_sub(4)?)
}
