//! What the fuzz targets share. Each makes its own seeds, and mends the checksums of its inputs.

pub mod tars;

use std::fs;
use std::path::PathBuf;

/// Writes seeds to the folder that `AENV_FUZZ_CORPUS` names, which libFuzzer reads next.
pub fn sow(seeds: impl IntoIterator<Item = impl AsRef<[u8]>>) {
    let Some(folder) = std::env::var_os("AENV_FUZZ_CORPUS").map(PathBuf::from) else { return };
    fs::create_dir_all(&folder).unwrap();
    for (number, seed) in seeds.into_iter().enumerate() {
        fs::write(folder.join(format!("seed-{number}")), seed).unwrap();
    }
}

/// In memory, where there is such a place.
pub fn scratch() -> tempfile::TempDir {
    tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap()
}
