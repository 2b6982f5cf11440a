//! The files that differ between two disks. Where the kernel writes them, it also says what is on them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use aenv_importer::{Aspect, ChangeKind, Diff};
use aenv_registry_cache::{Disk, describe};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use tar::EntryType;

use crate::layers::{Item, dir, file, hard_link, node, noise, symlink, tar};
use crate::rig::{Mounted, Rig, run, system_tool};

const DISK_SIZE: u64 = 64 << 20;

fn image(rig: &Rig, items: impl IntoIterator<Item = Item>) -> Disk {
    rig.import_layers(&[tar(items)]).snapshot.disks.remove(0)
}

fn lines(diff: &Diff) -> Vec<String> {
    let line = |it: &aenv_importer::Change| {
        format!("{} {:?} {:?} {}", it.path.escape_ascii(), it.kind, it.file_type, it.size)
    };
    diff.changes.iter().map(line).collect()
}

fn changes(rig: &Rig, old: &Disk, new: &Disk) -> Vec<String> {
    lines(&rig.diff(old, new, "/", usize::MAX).unwrap().0)
}

/// The disk after a script of debugfs, which finds `data` as the file of that name.
fn edited(rig: &Rig, disk: &Disk, script: &str, data: &[u8]) -> Disk {
    let raw = rig.checked_top(disk);
    let before = fs::read(&raw).unwrap();
    fs::write(rig.dir.path().join("script"), script).unwrap();
    fs::write(rig.dir.path().join("data"), data).unwrap();
    run(system_tool("debugfs").current_dir(&rig.dir).args(["-wf", "script"]).arg(&raw));
    rig.store_changes(disk, &before, &fs::read(&raw).unwrap())
}

#[test]
fn every_kind_of_change_is_named_in_the_order_of_the_paths() {
    let rig = Rig::with_disk_size(DISK_SIZE);
    let device = |minor| node(EntryType::Char, "device").device(1, minor);
    #[rustfmt::skip]
    let old = image(&rig, [
        file("a/x", "1"), file("bytes", "old"), hard_link("bytes-too", "bytes"), device(3), file("gone/f", ""),
        symlink("link", "here"), file("mode", ""), file("owner", ""), file("same", noise(1, 9000)),
        file("time", ""), file("was-file", "f"), file("xattr", "").xattr("user.a", "1"),
    ]);
    #[rustfmt::skip]
    let new = image(&rig, [
        dir(".").mode(0o700), file(b"\xff\n", ""), file("a/x", "12"), file("a.txt", ""), file("a-b/c", ""),
        file("bytes", "new"), hard_link("bytes-too", "bytes"), device(5), symlink("link", "there"),
        file("mode", "").mode(0o4755), file("owner", "").owner(0, 70_000), file("same", noise(1, 9000)),
        file("time", "").pax("mtime", "5"), file("was-file/in", "i"), file("xattr", "").xattr("user.a", "2"),
    ]);
    let all = [
        "/ Modified([Mode]) Directory 0",
        "/a-b Added Directory 0",
        "/a-b/c Added File 0",
        "/a.txt Added File 0",
        "/a/x Modified([Content]) File 2",
        "/bytes Modified([Content]) File 3",
        "/bytes-too Modified([Content]) File 3",
        "/device Modified([Content]) Other 0",
        "/gone Removed Directory 0",
        "/gone/f Removed File 0",
        "/link Modified([Target]) Symlink 5",
        "/mode Modified([Mode]) File 0",
        "/owner Modified([Owner]) File 0",
        "/was-file Modified([Type]) Directory 0",
        "/was-file/in Added File 1",
        "/xattr Modified([Xattrs]) File 0",
        "/\\xff\\n Added File 0",
    ];
    for (path, limit, expected, truncated) in [
        ("/", all.len(), &all[..], false),
        ("", 4, &all[..4], true),
        ("/", 0, &[], true),
        ("/a", 9, &all[4..5], false),
        ("./gone//", 9, &all[8..10], false),
        ("/was-file/in", 9, &all[14..15], false),
        ("/link/x", 9, &[], false),
    ] {
        let (diff, _) = rig.diff(&old, &new, path, limit).unwrap();
        assert_eq!(lines(&diff), expected, "{path}");
        assert_eq!(diff.truncated, truncated, "{path}");
    }
    assert!(changes(&rig, &new, &new).is_empty());
    assert!(describe(&rig.diff(&old, &new, "/a/..", 9).unwrap_err()).contains("`..`"));
}

#[test]
fn a_block_that_changed_behind_its_inodes_back_is_found_without_reading_the_rest() {
    let rig = Rig::with_disk_size(DISK_SIZE);
    let old = image(&rig, [file("large", noise(1, 12 << 20)), file("other", noise(2, 12 << 20))]);
    let new = edited(&rig, &old, "zap_block -f large -o 77 -l 1 -p 0 2000", &[]);
    let (diff, fetched) = rig.diff(&old, &new, "/", 9).unwrap();
    assert_eq!(lines(&diff), ["/large Modified([Content]) File 12582912"]);
    assert!(fetched < 2 << 20, "{fetched}");

    // The same through the journal, where no index shows it.
    let raw = rig.checked_top(&old);
    let block = run(system_tool("debugfs").args(["-R", "bmap other 9"]).arg(&raw));
    let script = format!("jo\njw -b {} data\njc\n", block.trim().parse::<u32>().unwrap());
    let same = edited(&rig, &old, &script, &noise(2, 12 << 20)[9 * 4096..][..4096]);
    assert!(changes(&rig, &old, &same).is_empty());
    let new = edited(&rig, &old, &script, &[7; 4096]);
    assert_eq!(changes(&rig, &old, &new), ["/other Modified([Content]) File 12582912"]);
}

#[test]
fn holes_of_a_terabyte_cost_nothing_and_equal_written_zeros() {
    let rig = Rig::with_disk_size(DISK_SIZE);
    let sparse = |name, size: u64, at: u64| {
        file(name, "ab").pax("GNU.sparse.size", size.to_string()).pax("GNU.sparse.map", format!("{at},2"))
    };
    let old =
        image(&rig, [sparse("huge", 1 << 40, 5), sparse("moved", 1 << 40, 1 << 39), sparse("z", 90_000, 0)]);
    let dense = file("z", [&b"ab"[..], &[0; 89_998]].concat());
    let new = image(&rig, [sparse("huge", 1 << 40, 5), sparse("moved", 1 << 40, (1 << 39) + 1), dense]);
    assert_eq!(changes(&rig, &old, &new), ["/moved Modified([Content]) File 1099511627776"]);
}

#[test]
fn a_hostile_disk_is_an_error_that_names_its_side_and_path() {
    let rig = Rig::with_disk_size(DISK_SIZE);
    let old = image(&rig, [file("d/a", "x")]);
    for (script, cause) in [
        ("link d d/loop", r#""/d/loop/" on the new disk: the filesystem is damaged: bad directory"#),
        ("sif d/a block[5] 4000000000", r#""/d/a" on the new disk: the filesystem is damaged: bad map"#),
        ("sif d size 0x10000000000", "512 MiB of directories"),
        ("sif <2> mode 0100644", "bad root directory"),
        ("zap_block 0", "does not hold an ext4 filesystem"),
    ] {
        let message = describe(&rig.diff(&old, &edited(&rig, &old, script, &[]), "/", 9).expect_err(script));
        assert!(message.contains(cause), "{message}");
    }
}

/// The type, and then what each other [`Aspect`] is about.
type Seen = (u32, Vec<u8>, u32, u32, Option<Vec<u8>>);

fn survey(root: &Path, at: &Path, seen: &mut BTreeMap<Vec<u8>, Seen>) {
    let status = fs::symlink_metadata(at).unwrap();
    let bytes = match () {
        () if status.is_file() => fs::read(at).unwrap(),
        () if status.is_symlink() => fs::read_link(at).unwrap().as_os_str().as_bytes().into(),
        () => Vec::new(),
    };
    let path = [b"/", at.strip_prefix(root).unwrap().as_os_str().as_bytes()].concat();
    let xattr = xattr::get(at, "trusted.a").unwrap();
    seen.insert(path, (status.mode() & 0o170_000, bytes, status.mode() & 0o7777, status.uid(), xattr));
    if status.is_dir() {
        fs::read_dir(at).unwrap().for_each(|entry| survey(root, &entry.unwrap().path(), seen));
    }
}

fn expected_change(old: Option<&Seen>, new: Option<&Seen>) -> Option<ChangeKind> {
    let (Some(old), Some(new)) = (old, new) else {
        return Some(if old.is_none() { ChangeKind::Added } else { ChangeKind::Removed });
    };
    let (has_other_bytes, is_link) = (old.0 == new.0 && old.1 != new.1, old.0 == 0o120_000);
    let aspects = [
        (Aspect::Content, has_other_bytes && !is_link),
        (Aspect::Mode, old.2 != new.2),
        (Aspect::Owner, old.3 != new.3),
        (Aspect::Type, old.0 != new.0),
        (Aspect::Target, has_other_bytes && is_link),
        (Aspect::Xattrs, old.4 != new.4),
    ];
    let aspects: Vec<_> = aspects.into_iter().filter(|it| it.1).map(|it| it.0).collect();
    (!aspects.is_empty()).then_some(ChangeKind::Modified(aspects))
}

/// Many of these fail, on a path that is missing or of the wrong type.
fn do_something(root: &Path, random: &mut Xoshiro256PlusPlus) -> std::io::Result<()> {
    let [path, other] = [(); 2].map(|()| {
        let names =
            (0..random.random_range(1..3)).map(|_| ["a", "a.b", "a-", "b", "c"][random.random_range(0..5)]);
        root.join(names.collect::<PathBuf>())
    });
    let bytes = noise(random.random_range(0..2), [10, 5000, 300_000][random.random_range(0..3)]);
    match random.random_range(0..12) {
        0 | 1 => fs::write(&path, bytes),
        2 => fs::create_dir(&path),
        3 => fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path)),
        4 => fs::rename(&path, other),
        5 => fs::hard_link(&path, other),
        6 => std::os::unix::fs::symlink(format!("none/{}", "t".repeat(random.random_range(55..58))), &path),
        7 => fs::set_permissions(&path, PermissionsExt::from_mode(random.random_range(0o700..0o702))),
        8 => std::os::unix::fs::lchown(&path, Some(random.random_range(0..2)), None),
        9 => xattr::set(&path, "trusted.a", &bytes[..bytes.len().min(900)]),
        10 => fs::read(&path).and_then(|same| fs::remove_file(&path).and_then(|()| fs::write(&path, same))),
        _ => {
            let file = File::options().write(true).open(&path)?;
            let status = file.metadata()?;
            file.write_all_at(&[random.random()], random.random_range(0..status.len().max(1)))?;
            file.set_modified(status.modified()?)
        }
    }
}

/// `AENV_TEST_SEEDS` asks for a longer run.
#[test]
#[ignore = "needs root"]
fn random_work_on_a_mounted_disk_differs_as_the_kernel_says() {
    let mut seen_kinds = BTreeSet::new();
    for seed in 0..std::env::var("AENV_TEST_SEEDS").map_or(1, |count| count.parse().unwrap()) {
        let (rig, mut random) = (Rig::with_disk_size(DISK_SIZE), Xoshiro256PlusPlus::seed_from_u64(seed));
        let mut disk = image(&rig, [file("a/a", noise(0, 300_000)), file("b/c", "x"), file("c", "y")]);
        let raw = rig.checked_top(&disk);
        let (mut bytes, mut tree) = (fs::read(&raw).unwrap(), BTreeMap::new());
        let running = Mounted::new(&raw, "rw,noatime");
        survey(running.path(), running.path(), &mut tree);
        for step in 0..8 {
            (0..40).for_each(|_| drop(do_something(running.path(), &mut random)));
            run(system_tool("sync").arg("--file-system").arg(running.path()));
            let (new_bytes, mut new_tree) = (fs::read(&raw).unwrap(), BTreeMap::new());
            survey(running.path(), running.path(), &mut new_tree);
            let new_disk = rig.store_changes(&disk, &bytes, &new_bytes);

            let paths: BTreeSet<_> = tree.keys().chain(new_tree.keys()).collect();
            let change =
                |path: &Vec<u8>| Some((path.clone(), expected_change(tree.get(path), new_tree.get(path))?));
            let expected: Vec<_> = paths.into_iter().filter_map(change).collect();
            let (diff, _) = rig.diff(&disk, &new_disk, "/", usize::MAX).unwrap();
            let found: Vec<_> = diff.changes.into_iter().map(|it| (it.path, it.kind)).collect();
            assert_eq!(found, expected, "seed {seed}, step {step}");
            seen_kinds.extend(found.iter().map(|(_, kind)| format!("{kind:?}")));
            (disk, bytes, tree) = (new_disk, new_bytes, new_tree);
        }
    }
    assert!(seen_kinds.len() > 4, "{seen_kinds:?}");
}
