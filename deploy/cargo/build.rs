//! Links `aenv-envd` statically, since it is the guest's init, while the other programs stay dynamic.
//!
//! `cargo install` takes no flag for one program alone, and `crt-static` changes only which libraries are linked. So
//! the linker is shown a folder first in which each shared library of Rust's is a script that names the static one.

use std::path::PathBuf;
use std::{env, fs, io};

/// These refer to each other.
const RUNTIME: &str = "GROUP(-l:libc.a -l:libgcc_eh.a -l:libgcc.a)";

fn main() -> io::Result<()> {
    let folder = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it"));
    for name in ["c", "gcc_s"] {
        fs::write(folder.join(format!("lib{name}.so")), RUNTIME)?;
    }
    for name in ["dl", "m", "pthread", "rt", "util"] {
        fs::write(folder.join(format!("lib{name}.so")), format!("INPUT(-l:lib{name}.a)"))?;
    }
    // Stripped, because its size is part of every blank's memory.
    for argument in ["-static-pie", "-s", &format!("-L{}", folder.display())] {
        println!("cargo::rustc-link-arg-bin=aenv-envd={argument}");
    }
    println!("cargo::rerun-if-changed=build.rs");
    Ok(())
}
