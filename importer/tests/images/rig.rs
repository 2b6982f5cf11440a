//! A store to import into, and the judges of what comes out.

use std::path::{Path, PathBuf};
use std::process::Command;

use aenv_importer::{
    Destination, Diff, DiffOptions, Exported, ImportOptions, Imported, Source, export_oci, export_raw, import,
};
use aenv_registry_cache::{Disk, LayerId, Registry, RunConfig, Store, describe};
use futures::TryStreamExt;
use tempfile::{TempDir, TempPath};
use tokio::runtime::Runtime;

use crate::layout::Layout;

pub struct Rig {
    pub options: ImportOptions,
    pub dir: TempDir,
    runtime: Runtime,
}

impl Rig {
    pub fn new() -> Self {
        Self {
            options: ImportOptions::default(),
            dir: tempfile::tempdir().unwrap(),
            runtime: Runtime::new().unwrap(),
        }
    }

    pub fn with_disk_size(disk_size: u64) -> Self {
        Self { options: ImportOptions { disk_size, ..ImportOptions::default() }, ..Self::new() }
    }

    pub fn store(&self) -> PathBuf {
        self.dir.path().join("store")
    }

    /// Imports as a new process would, with nothing but the store to go on.
    pub fn import(&self, source: &Source) -> Imported {
        self.try_import(source).unwrap_or_else(|error| panic!("{}", describe(&error)))
    }

    pub fn import_layers(&self, tars: &[Vec<u8>]) -> Imported {
        self.import(&Layout::of(tars).source())
    }

    /// Checks that the import fails with a message that has `cause` in it, and that it sets no name.
    #[track_caller]
    pub fn assert_refused(&self, source: &Source, cause: &str) {
        let message = describe(&self.try_import(source).expect_err(cause));
        assert!(message.contains(cause), "{message}");
        let names = async { self.registry().await.catalogue().names("").try_collect::<Vec<_>>().await };
        assert!(self.runtime.block_on(names).unwrap().is_empty());
    }

    pub fn rootfs(&self, bytes: &[u8]) -> Source {
        let path = self.dir.path().join("rootfs");
        std::fs::write(&path, bytes).unwrap();
        Source::Rootfs(path)
    }

    /// The image's disk, after e2fsck has passed it as it was after each layer.
    pub fn checked_disk(&self, image: &Imported) -> TempPath {
        let Disk { size, layers } = &image.snapshot.disks[0];
        let check = |count| self.checked_top(&Disk { size: *size, layers: layers[..count].into() });
        (1..layers.len()).for_each(|count| drop(check(count)));
        check(layers.len())
    }

    /// The disk, after e2fsck has passed it.
    pub fn checked_top(&self, disk: &Disk) -> TempPath {
        let path = tempfile::NamedTempFile::new_in(&self.dir).unwrap().into_temp_path();
        self.runtime.block_on(async { export_raw(&self.registry().await, disk, &path).await }).unwrap();
        assert_clean(&path);
        path
    }

    /// To a layout, as `latest`.
    pub fn export(&self, disk: &Disk, dir: &Path) -> aenv_importer::Result<Exported> {
        let to = Destination::Layout { dir: dir.into(), tag: "latest".into() };
        self.runtime
            .block_on(async { export_oci(&self.registry().await, disk, &RunConfig::default(), &to).await })
    }

    /// Also returns the bytes that it fetched.
    pub fn diff(
        &self,
        old: &Disk,
        new: &Disk,
        path: &str,
        limit: usize,
    ) -> aenv_importer::Result<(Diff, u64)> {
        self.runtime.block_on(async {
            let (registry, options) = (self.registry().await, DiffOptions { path: path.into(), limit });
            let diff = aenv_importer::diff(&registry, old, new, options).await?;
            Ok((diff, registry.store().stats().bytes_fetched))
        })
    }

    /// The disk with one more layer, as if a guest had made it into `bytes` from `before`.
    pub fn store_changes(&self, disk: &Disk, before: &[u8], bytes: &[u8]) -> Disk {
        let mut writer = self.runtime.block_on(self.registry()).layer_writer(disk.size, None);
        for (number, (old, new)) in (0..).zip(before.chunks(4096).zip(bytes.chunks(4096))) {
            if old != new {
                writer.write(number * 4096, new).unwrap();
            }
        }
        Disk { size: disk.size, layers: [&disk.layers[..], &[writer.finish().unwrap().0.id()]].concat() }
    }

    pub fn store_disk(&self, bytes: &[u8]) -> Disk {
        let size = bytes.len() as u64;
        Disk { size, layers: vec![self.store_layer(size, 0, bytes)] }
    }

    pub fn store_layer(&self, disk_size: u64, offset: u64, bytes: &[u8]) -> LayerId {
        let mut writer = self.runtime.block_on(self.registry()).layer_writer(disk_size, None);
        writer.write(offset, bytes).unwrap();
        writer.finish().unwrap().0.id()
    }

    fn try_import(&self, source: &Source) -> aenv_importer::Result<Imported> {
        let name = "test".parse().unwrap();
        self.runtime.block_on(async { import(&self.registry().await, source, &name, &self.options).await })
    }

    async fn registry(&self) -> Registry {
        Registry::new(Store::open(&format!("file://{}", self.store().display())).await.unwrap(), None)
    }
}

/// e2fsck exits with 0 after some complaints, such as wrong totals, so it must also have asked nothing.
pub fn assert_clean(disk: &Path) {
    let report = run(system_tool("e2fsck").arg("-fn").arg(disk));
    assert!(!report.contains("? no"), "{report}");
}

/// A file's content, read with debugfs.
pub fn read_file(disk: &Path, path: &str) -> String {
    run(system_tool("debugfs").args(["-R", &format!("cat {path}")]).arg(disk))
}

/// Debian leaves `sbin` out of a user's PATH.
pub fn system_tool(program: &str) -> Command {
    let mut command = Command::new(program);
    command.env("PATH", format!("{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap())).env("LC_ALL", "C");
    command
}

/// Runs a command that must succeed, and returns its output.
pub fn run(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    let stdout = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success(), "{command:?}\n{stdout}\n{}", String::from_utf8_lossy(&output.stderr));
    stdout.into_owned()
}

/// One of the test's own disks, mounted until this is dropped.
pub struct Mounted(TempDir);

impl Mounted {
    pub fn new(disk: &Path, options: &str) -> Self {
        let dir = tempfile::tempdir().unwrap();
        run(Command::new("mount")
            .args(["-t", "ext4", "-o", &format!("loop,{options}")])
            .arg(disk)
            .arg(dir.path()));
        Self(dir)
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }
}

impl Drop for Mounted {
    fn drop(&mut self) {
        // Another test's child holds copies of this process's open files until it has started its program.
        let unmounted = (0..50).any(|attempt| {
            std::thread::sleep(std::time::Duration::from_millis(10 * attempt));
            Command::new("umount").arg(self.path()).status().is_ok_and(|status| status.success())
        });
        assert!(unmounted || std::thread::panicking());
    }
}
