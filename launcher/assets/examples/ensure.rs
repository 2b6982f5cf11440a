//! Makes the kernel, the base root filesystem and, given a static envd, the initramfs; prints their paths.
//!
//! Usage, as root: `ensure [ENVD]`

use std::error::Error;

use aenv_assets::Assets;

fn main() -> Result<(), Box<dyn Error>> {
    let assets = Assets::default();
    println!("kernel     {}", assets.ensure_kernel()?.vmlinux.display());
    if let Some(envd) = std::env::args_os().nth(1) {
        println!("initramfs  {}", assets.ensure_initramfs(envd.as_ref())?.path.display());
    }
    println!("base       {}", assets.ensure_base_rootfs()?.path.display());
    Ok(())
}
