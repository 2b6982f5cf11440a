//! Layers that overlaybd's own tools wrote, read where they lie: in `../shared/overlaybd` from the
//! repository's root, or in `AENV_OVERLAYBD_FIXTURES`. Without them, these tests are reported as ignored.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use aenv_overlaybd::{FileStack, LayerError, LayerFile, ReadError, stacked_size};
use libtest_mimic::{Arguments, Completion, Trial};
use serde_json::Value;
use sha2::{Digest, Sha256};

fn main() -> ExitCode {
    let beside = || Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared/overlaybd");
    let folder = std::env::var_os("AENV_OVERLAYBD_FIXTURES").map_or_else(beside, PathBuf::from);
    let trials = if folder.is_dir() {
        trials(&folder)
    } else {
        let reason = format!("{} is absent; set AENV_OVERLAYBD_FIXTURES", folder.display());
        vec![Trial::ignorable_test("reference_layers", || Ok(Completion::ignored_with(reason)))]
    };
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}

fn trials(folder: &Path) -> Vec<Trial> {
    let expected: Value = serde_json::from_slice(&fs::read(folder.join("expected.json")).unwrap()).unwrap();
    let mut trials = Vec::new();
    for (kind, check) in
        [("disks", reads_back as fn(&_, &_)), ("partial", reads_back), ("refuse", is_refused)]
    {
        for case in expected[kind].as_array().unwrap().clone() {
            let folder = folder.to_owned();
            trials.push(Trial::test(format!("{kind}::{}", case["name"].as_str().unwrap()), move || {
                check(&folder, &case);
                Ok(())
            }));
        }
    }
    trials
}

fn open(folder: &Path, case: &Value) -> Result<Vec<LayerFile>, ReadError> {
    let open = |name: &str| {
        let file = File::open(folder.join(name))?;
        if !name.ends_with(".gz") {
            return LayerFile::open(file);
        }
        let mut plain = tempfile::tempfile()?;
        io::copy(&mut flate2::read::GzDecoder::new(file), &mut plain)?;
        LayerFile::open(plain)
    };
    case["layers"].as_array().unwrap().iter().map(|name| open(name.as_str().unwrap())).collect()
}

fn reads_back(folder: &Path, case: &Value) {
    let files = open(folder, case).unwrap();
    let size = stacked_size(&files.iter().map(LayerFile::layer).collect::<Vec<_>>()).unwrap();
    assert_eq!(size, case["virtual_size"]);

    let (length, hash) = match case["prefix_bytes"].as_u64() {
        Some(length) => (length, &case["prefix_sha256"]),
        None => (size, &case["sha256"]),
    };
    // An odd size, so that reads start and end inside sectors and compressed blocks.
    let (stack, mut buffer, mut hasher) = (FileStack::new(&files), vec![0; 100_003], Sha256::new());
    for offset in (0..length).step_by(buffer.len()) {
        buffer.truncate((length - offset) as usize);
        stack.read(offset, &mut buffer).unwrap();
        hasher.update(&buffer);
    }
    assert_eq!(hex::encode(hasher.finalize()), *hash);
}

fn is_refused(folder: &Path, case: &Value) {
    let error = open(folder, case).unwrap_err();
    assert!(matches!(error, ReadError::Layer(LayerError::NotSealed)), "{error}");
}
