//! Disks that overlaybd's own tools wrote, through the store. They are read where they lie: in
//! `../shared/overlaybd` from the repository's root, or in `AENV_OVERLAYBD_FIXTURES`. Without them, these
//! tests are reported as ignored.

#[allow(dead_code, reason = "shared with the other overlaybd tests")]
#[path = "overlaybd/origin.rs"]
mod origin;
#[allow(dead_code, reason = "shared with the other overlaybd tests")]
#[path = "overlaybd/rig.rs"]
mod rig;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use aenv_importer::overlaybd::{export_folder, import_files};
use aenv_oci::Hasher;
use aenv_registry_cache::Disk;
use libtest_mimic::{Arguments, Completion, Trial};
use serde_json::Value;

use origin::Server;
use rig::{Site, read, register};

fn main() -> ExitCode {
    let beside = || Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared/overlaybd");
    let folder = std::env::var_os("AENV_OVERLAYBD_FIXTURES").map_or_else(beside, PathBuf::from);
    let trials = if folder.is_dir() {
        let expected: Value =
            serde_json::from_slice(&fs::read(folder.join("expected.json")).unwrap()).unwrap();
        expected["disks"].as_array().unwrap().iter().map(|case| trial(&folder, case.clone())).collect()
    } else {
        let reason = format!("{} is absent; set AENV_OVERLAYBD_FIXTURES", folder.display());
        vec![Trial::ignorable_test("reference_disks", || Ok(Completion::ignored_with(reason)))]
    };
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}

fn trial(folder: &Path, case: Value) -> Trial {
    let paths: Vec<_> =
        case["layers"].as_array().unwrap().iter().map(|name| folder.join(name.as_str().unwrap())).collect();
    Trial::test(case["name"].as_str().unwrap().to_owned(), move || {
        tokio::runtime::Runtime::new()?.block_on(reads_back_by_every_route(&paths, &case));
        Ok(())
    })
}

async fn reads_back_by_every_route(paths: &[PathBuf], case: &Value) {
    let (site, server, size) = (Site::new(), Server::start().await, case["virtual_size"].as_u64().unwrap());
    let node = site.node("cache").await;
    let check = async |route: &str, disk: &Disk| {
        assert_eq!(disk.size, size.next_multiple_of(4096), "{route}");
        assert_eq!(
            Hasher::digest(&read(&node, disk, 0, size as usize).await).digest(),
            case["sha256"],
            "{route}"
        );
    };
    check("from files", &import_files(&node, paths).await.unwrap().disk()).await;

    let mut layers = Vec::new();
    for path in paths {
        layers.push(server.push("app", &fs::read(path).unwrap()).await);
    }
    let disk = register(&node, &server.origin("app"), &layers).await.unwrap();
    check("from the registry", &disk).await;
    node.verify(&node.open_stack(&disk.layers).await.unwrap()).await.unwrap();
    drop(server);
    check("from the store's copy", &disk).await;

    let exported = export_folder(&node, &disk, &site.path("out")).await.unwrap();
    let exported: Vec<_> = exported.into_iter().map(|layer| layer.path).collect();
    check("exported", &import_files(&node, &exported).await.unwrap().disk()).await;
}
