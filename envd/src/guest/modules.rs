//! The kernel's modules, which no image has. Those that containers need are loaded when the kernel asks.

use std::fs::{self, File};
use std::io;

use nix::errno::Errno;
use nix::kmod::{ModuleInitFlags, finit_module};

use super::{Step, StepError, bind, make_read_only, own_file};

const BOOT_DIR: &str = "/modules/boot";
const SPARE_DIR: &str = "/modules/spare";
/// `MODULE_INIT_COMPRESSED_FILE`
const COMPRESSED: ModuleInitFlags = ModuleInitFlags::from_bits_retain(4);

pub(super) fn prepare() -> Result<(), StepError> {
    let mut paths = fs::read_dir(BOOT_DIR)
        .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>())
        .step("list the kernel's modules")?;
    paths.sort();
    paths.iter().try_for_each(|path| insert(&path.to_string_lossy()))?;
    // The initramfs is memory that the kernel can never reclaim by itself.
    fs::remove_dir_all(BOOT_DIR).step("free the kernel's modules")?;

    let (folder, helper) = (own_file("modules"), own_file("modprobe"));
    fs::create_dir_all(&folder).and_then(|()| fs::write(&helper, "")).step("make room for modules")?;
    bind(SPARE_DIR, &folder)?;
    make_read_only(&folder)?;
    bind("/init", &helper)?;
    match fs::write("/proc/sys/kernel/modprobe", helper) {
        // A kernel that was built without modules.
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        named => named.step("name the helper for modules"),
    }
}

/// Loads a module by its name or an alias. Each line of the index is one of those, and then the files that it needs.
pub fn load(name: &str) -> Result<(), StepError> {
    let index = fs::read_to_string(own_file("modules/index")).step("read the list of modules")?;
    let wanted = format!("{} ", name.replace('-', "_"));
    let mut lines = index.lines().filter_map(|line| line.strip_prefix(&wanted)).peekable();
    lines.peek().ok_or(io::ErrorKind::NotFound).step(format_args!("find the module {name}"))?;
    lines
        .flat_map(|files| files.split(' '))
        .try_for_each(|file| insert(&own_file(&format!("modules/{file}"))))
}

fn insert(path: &str) -> Result<(), StepError> {
    let flags = if path.ends_with(".ko") { ModuleInitFlags::empty() } else { COMPRESSED };
    let file = File::open(path).step(format_args!("open {path}"))?;
    match finit_module(&file, c"", flags) {
        Err(Errno::EEXIST) => Ok(()),
        outcome => outcome.step(format_args!("load {path}")),
    }
}
