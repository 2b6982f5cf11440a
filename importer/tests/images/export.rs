//! Exports as plain OCI images. The kernel writes the disks and says what is on them; umoci unpacks.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Command;

use aenv_importer::{Exported, Source};
use aenv_registry_cache::describe;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use tempfile::TempPath;

use crate::layers::{acl, dir, file, hard_link, noise, symlink, tar};
use crate::rig::{Mounted, Rig, read_file, run, system_tool};
use crate::tree::assert_unpacks_to;

const DISK_SIZE: u64 = 128 << 20;

fn layers() -> Vec<Vec<u8>> {
    vec![
        tar([
            dir("d").xattr("system.posix_acl_default", acl(7)),
            file("d/a", noise(1, 700_000)).xattr("user.long", [7; 900]),
            hard_link("d/b", "d/a"),
            symlink("s", "t".repeat(200)),
            file("gone", "x"),
        ]),
        tar([file(".wh.gone", ""), file("n".repeat(200), "new")]),
    ]
}

fn imported_disk(rig: &Rig) -> TempPath {
    rig.checked_disk(&rig.import_layers(&layers()))
}

/// Leaves a hashed directory, a deep extent tree, and unwritten extents over blocks that held data.
fn work_in(root: &Path) {
    let durable = |path: &str, bytes: &[u8]| {
        let mut file = File::create(root.join(path)).unwrap();
        file.write_all(bytes).unwrap();
        file.sync_all().unwrap();
        file
    };
    fs::create_dir(root.join("many")).unwrap();
    (0..1500).for_each(|index| fs::write(root.join(format!("many/entry-{index}")), "").unwrap());
    (0..1500).step_by(7).for_each(|index| fs::remove_file(root.join(format!("many/entry-{index}"))).unwrap());

    // These directories' blocks are journalled, then freed, and then hold file data: that takes revokes.
    (0..300).for_each(|index| fs::create_dir_all(root.join(format!("brief/{index}"))).unwrap());
    durable("old", &noise(2, 8 << 20));
    fs::remove_dir_all(root.join("brief")).unwrap();
    fs::remove_file(root.join("old")).unwrap();
    durable("marker", b"1");

    let reserved = durable("reserved", b"head");
    // Not every kind of map can hold unwritten blocks; the file has its size either way.
    _ = Command::new("fallocate").args(["--keep-size", "--length=6M"]).arg(root.join("reserved")).output();
    reserved.set_len(6 << 20).unwrap();
    reserved.write_all_at(b"middle", 3 << 20).unwrap();
    reserved.sync_all().unwrap();

    let scattered = durable("scattered", b"");
    (0..1500).for_each(|index| scattered.write_all_at(&noise(index, 100), index * 8192).unwrap());
    scattered.write_all_at(b"far", 80 << 20).unwrap();
    scattered.sync_all().unwrap();

    fs::hard_link(root.join("scattered"), root.join("many/link")).unwrap();
    std::os::unix::fs::symlink("x".repeat(60), root.join("slow-link")).unwrap();
    std::os::unix::fs::chown(root.join("marker"), Some(3_000_000), Some(70_000)).unwrap();
    run(Command::new("mknod").arg(root.join("device")).args(["b", "300", "70000"]));
    xattr::set(root.join("marker"), "system.posix_acl_access", &acl(9)).unwrap();
    xattr::set(root.join("marker"), "trusted.big", &noise(3, 600)).unwrap();
    (0..100).for_each(|index| _ = durable(&format!("small-{index}"), &noise(index, 9000)));
}

/// Works in the disk, and exports it as it is while still mounted.
fn assert_capture_exports(rig: &Rig, disk: &Path) -> Exported {
    let running = Mounted::new(disk, "rw");
    work_in(running.path());
    let captured = rig.dir.path().join("captured");
    run(Command::new("cp").arg("--sparse=always").arg(disk).arg(&captured));
    drop(running);

    let layout = rig.dir.path().join("exported");
    let exported = rig.export(&rig.store_disk(&fs::read(&captured).unwrap()), &layout).unwrap();
    let recovered = Mounted::new(&captured, "rw");
    assert!(recovered.path().join("small-99").exists());
    assert_unpacks_to(&layout, recovered.path());
    exported
}

#[test]
#[ignore = "needs root"]
fn a_disk_that_was_captured_running_exports_as_the_kernel_recovers_it() {
    let rig = Rig::with_disk_size(DISK_SIZE);
    let exported = assert_capture_exports(&rig, &imported_disk(&rig));
    assert!(exported.tree.replayed_transactions > 0);
}

#[test]
#[ignore = "needs root"]
fn filesystems_from_mke2fs_export_too() {
    for options in ["-t ext4 -b 4096 -O 64bit,metadata_csum", "-t ext4 -b 1024 -O ^64bit", "-t ext3 -b 2048"]
    {
        let rig = Rig::new();
        let disk = rig.dir.path().join("disk");
        File::create(&disk).unwrap().set_len(DISK_SIZE).unwrap();
        run(system_tool("mke2fs").arg("-q").args(options.split(' ')).arg(&disk));
        assert!(assert_capture_exports(&rig, &disk).tree.replayed_transactions > 0, "{options}");
    }
}

#[test]
fn a_replay_honours_revokes_escapes_and_missing_commits() {
    let rig = Rig::with_disk_size(DISK_SIZE);
    let names = ["replayed", "escaped", "revoked", "uncommitted"];
    let disk = rig.checked_disk(&rig.import_layers(&[tar(names.map(|name| file(name, "stored")))]));
    let debugfs = |script: &str| {
        let path = rig.dir.path().join("script");
        fs::write(&path, script).unwrap();
        run(system_tool("debugfs").current_dir(&rig.dir).arg("-wf").arg(path).arg(&disk))
    };
    let [replayed, escaped, revoked, uncommitted] =
        names.map(|name| debugfs(&format!("bmap {name} 0")).lines().last().unwrap().to_owned());
    let escaped_bytes = b"\xc0\x3b\x39\x98!!";
    for (name, bytes) in [("plain", b"newer!"), ("magic", escaped_bytes)] {
        fs::write(rig.dir.path().join(name), [&bytes[..], &[0; 4090]].concat()).unwrap();
    }
    debugfs(&format!(
        "jo\njw -b {replayed} plain\njw -b {escaped} magic\njw -b {revoked} plain\njw -r {revoked}\n\
         jw -b {uncommitted} -c plain\njc\n"
    ));

    let layout = rig.dir.path().join("exported");
    rig.export(&rig.store_disk(&fs::read(&disk).unwrap()), &layout).unwrap();
    let again = rig.checked_disk(&rig.import(&Source::Layout { dir: layout, tag: None }));
    let expected = ["newer!", &String::from_utf8_lossy(escaped_bytes), "stored", "stored"];
    assert_eq!(names.map(|name| read_file(&again, name)), expected);
}

#[test]
fn an_export_imports_again_and_then_exports_the_same() {
    let rig = Rig::new();
    let lastlog =
        file("lastlog", "ab").pax("GNU.sparse.size", "1099511627776").pax("GNU.sparse.map", "5000000000,2");
    let image = rig.import_layers(&[layers(), vec![tar([lastlog])]].concat());
    let layout = rig.dir.path().join("exported");
    let first = rig.export(&image.snapshot.disks[0], &layout).unwrap();
    assert!(first.layer_size < 1 << 20, "the holes were written out");

    let again = rig.import(&Source::Layout { dir: layout.clone(), tag: None });
    assert_eq!(rig.export(&again.snapshot.disks[0], &layout).unwrap().manifest, first.manifest);
}

#[test]
fn a_hostile_disk_is_named_and_sets_no_tag() {
    let rig = Rig::with_disk_size(64 << 20);
    for (commands, cause) in [
        (&["link d d/loop"][..], "directory, which has two names"),
        (&["sif d/a mode 0"], "bad inode"),
        (&["sif d/a block[0] 0"], "map of a file's blocks"),
        (&["sif d/a block[5] 4000000000"], "map of a file's blocks"),
        (&["sif s size 9000"], "bad symlink"),
        (&["sif d/a flags 0x80800"], "uses encryption"),
        (&["ssv blocks_count 99999999"], "bad superblock"),
        (&["ssv feature_incompat 0x246", "sif <8> block[5] 300"], "bad journal"),
    ] {
        let (disk, script) = (imported_disk(&rig), rig.dir.path().join("script"));
        fs::write(&script, commands.join("\n")).unwrap();
        run(system_tool("debugfs").arg("-wf").arg(script).arg(&disk));
        let layout = rig.dir.path().join("exported");
        let message =
            describe(&rig.export(&rig.store_disk(&fs::read(&disk).unwrap()), &layout).expect_err(cause));
        assert!(message.contains(cause), "{message}");
        assert!(!layout.join("index.json").exists());
    }
    let other = rig.export(&rig.store_disk(&noise(1, 8192)), &rig.dir.path().join("exported"));
    assert!(describe(&other.unwrap_err()).contains("does not hold an ext4 filesystem"));
}

/// `AENV_TEST_SEEDS` asks for a longer run.
#[test]
fn random_damage_to_metadata_gives_an_error_or_a_tar_and_never_a_panic() {
    let rig = Rig::with_disk_size(64 << 20);
    let entries = [dir("d").xattr("system.posix_acl_access", acl(1)), symlink("d/s", "t".repeat(70))];
    let image = rig.import_layers(&[tar(entries), tar([file("f", "x").xattr("user.a", [1; 200])])]);
    let bytes = fs::read(rig.checked_disk(&image)).unwrap();
    let targets: Vec<_> =
        (0..bytes.len()).filter(|&offset| bytes[offset] != 0 && bytes[offset] != 0xff).collect();
    let seeds = std::env::var("AENV_TEST_SEEDS").map_or(80, |count| count.parse().unwrap());
    let mut refused = 0;
    for seed in 0..seeds {
        let mut random = Xoshiro256PlusPlus::seed_from_u64(seed);
        let mut disk = image.snapshot.disks[0].clone();
        for _ in 0..4 {
            let offset = targets[random.random_range(0..targets.len())] + random.random_range(0..2);
            let start = offset - offset % 4096;
            let mut block = bytes[start..][..4096].to_vec();
            block[offset - start] = random.random();
            disk.layers.push(rig.store_layer(disk.size, start as u64, &block));
        }
        refused += u64::from(rig.export(&disk, &rig.dir.path().join("exported")).is_err());
    }
    assert!(0 < refused && refused < seeds, "{refused}");
}
