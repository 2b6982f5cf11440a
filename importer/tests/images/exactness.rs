//! Hand-made images, each around one thing that converters get wrong.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::process::Command;

use tar::EntryType;

use crate::layers::{acl, dir, file, hard_link, node, noise, symlink, tar};
use crate::rig::{Mounted, Rig, assert_clean, read_file, run};
use crate::tree::assert_same_as_umoci;

#[test]
#[ignore = "needs root"]
fn every_type_and_attribute_survives() {
    assert_same_as_umoci(&[tar([
        dir("./").mode(0o751).owner(1, 2),
        dir("tmp/").mode(0o1777),
        file("empty", ""),
        file("setuid", noise(1, 3_000_001)).mode(0o6755).owner(4_000_000_000, 70_000),
        file("precise", "x").pax("mtime", "1500000000.123456789"),
        file("before-1970", "x").pax("mtime", "-86400.25"),
        file("after-2038", "x").pax("mtime", "5000000000"),
        file(b"latin-1 caf\xe9\n", "x"),
        file(format!("tmp/{}", "n".repeat(255)), "x"),
        symlink("inline", "t".repeat(59)),
        symlink("in-a-block", "t".repeat(60)),
        symlink("longest", "t/".repeat(2047) + "t"),
        hard_link("second-name-of-a-symlink", "inline"),
        node(EntryType::Char, "null").device(1, 3),
        node(EntryType::Block, "wide").device(259, 70_000),
        node(EntryType::Fifo, "fifo"),
    ])]);
}

#[test]
#[ignore = "needs root"]
fn capabilities_acls_and_other_xattrs_survive() {
    // Its permitted set, 10, is also a newline.
    let capability = [1, 0, 0, 2, 10, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
    let mounted = assert_same_as_umoci(&[
        tar([
            file("ping", "x").xattr("security.capability", capability),
            file("shared", "x").xattr("system.posix_acl_access", acl(10)),
            dir("inherits")
                .xattr("system.posix_acl_access", acl(1))
                .xattr("system.posix_acl_default", acl(70_000)),
            file("many", "x")
                .xattr("user.b", noise(1, 3001))
                .xattr("user.aa", noise(2, 99))
                .xattr("trusted.c", "c"),
            symlink("link", "ping").xattr("trusted.big", noise(3, 200)),
            dir("replaced").xattr("user.old", noise(4, 500)),
        ]),
        tar([dir("replaced").xattr("user.new", "1")]),
    ]);
    assert_eq!(xattr::get(mounted.path().join("ping"), "security.capability").unwrap().unwrap(), capability);
}

#[test]
#[ignore = "needs root"]
fn attributes_come_out_as_the_kernel_would_have_set_them() {
    let mut only_the_mode = acl(1);
    only_the_mode.drain(28..36);
    only_the_mode.drain(12..20);
    let mounted = assert_same_as_umoci(&[tar([
        file("wider", "x").mode(0o4600).xattr("system.posix_acl_access", acl(1)),
        file("plain", "x").mode(0o600).xattr("system.posix_acl_access", only_the_mode),
        file("labelled", "x").xattr("security.selinux", "built_on_t"),
        dir("merged").xattr("trusted.overlay.opaque", "y"),
        dir("staff").mode(0o2775).owner(1, 50),
        file("staff/implied/deeper/file", "x"),
    ])]);
    let label = xattr::get(mounted.path().join("labelled"), "security.selinux").unwrap();
    assert_ne!(label.as_deref(), Some(&b"built_on_t"[..]));
}

#[test]
fn layers_from_old_dockers_are_read() {
    let gnu = |name: &str, where_the_times_are: &[u8]| {
        let mut header = tar::Header::new_gnu();
        header.set_path(name).unwrap();
        header.set_size(1);
        header.as_mut_bytes()[345..][..where_the_times_are.len()].copy_from_slice(where_the_times_are);
        header.set_cksum();
        [&header.as_bytes()[..], b"x", &[0; 511]].concat()
    };
    let aufs = tar([
        dir(".wh..wh.plnk"),
        file(".wh..wh.plnk/7.1", "linked"),
        file(".wh..wh.orph/1", ""),
        hard_link("a", ".wh..wh.plnk/7.1"),
    ]);
    let layer = [gnu("prefixed", b"usr/lib"), gnu("timed", b"13727410000\x0013727410000"), aufs].concat();
    let rig = Rig::new();
    let disk = rig.checked_disk(&rig.import_layers(&[layer]));
    let paths = ["/usr/lib/prefixed", "/timed", "/a", "/.wh..wh.plnk/7.1"];
    assert_eq!(paths.map(|path| read_file(&disk, path)), ["x", "x", "linked", ""]);
}

#[test]
#[ignore = "needs root"]
fn whiteouts_hide_only_lower_layers() {
    let lower = ["d/old", "d/sub/old", "gone/deep/file", "kept/old", "again", "becomes-dir"];
    let mounted = assert_same_as_umoci(&[
        tar(lower.map(|path| file(path, "lower"))),
        tar([
            file("d/new", "upper"),
            file("d/sub/new", "upper"),
            file("d/.wh..wh..opq", ""),
            file(".wh.gone", ""),
            file("kept/new", "upper"),
            file(".wh.kept", ""),
            file(".wh.again", ""),
            file("again", "upper"),
            file(".wh.never-was", ""),
            dir("becomes-dir"),
        ]),
    ]);
    let exists = |path| mounted.path().join(path).exists();
    assert_eq!(["d/new", "d/sub/new", "d/old", "d/sub/old"].map(exists), [true, true, false, false]);
}

#[test]
#[ignore = "needs root"]
fn hard_links_cross_layers() {
    let mounted = assert_same_as_umoci(&[
        tar([file("a", "old"), hard_link("b", "a")]),
        tar([file("a", "new")]),
        tar([hard_link("c", "./b")]),
    ]);
    let state = |name| {
        let path = mounted.path().join(name);
        (fs::read_to_string(&path).unwrap(), path.metadata().unwrap().nlink())
    };
    assert_eq!(["a", "b", "c"].map(state), [("new".into(), 1), ("old".into(), 2), ("old".into(), 2)]);
}

#[test]
#[ignore = "needs root"]
fn symlinked_parents_resolve_inside_the_image() {
    let mounted = assert_same_as_umoci(&[
        tar([
            dir("usr/bin"),
            symlink("bin", "usr/bin"),
            symlink("usr/absolute", "/usr/bin"),
            symlink("usr/above", "../../../../usr"),
            symlink("dangling", "made/on/demand"),
        ]),
        tar(["bin/tool", "usr/absolute/a", "usr/above/b", "dangling/c", "/rooted"]
            .map(|path| file(path, path))),
    ]);
    assert!(mounted.path().join("usr/bin/tool").is_file() && mounted.path().join("bin").is_symlink());
}

#[test]
#[ignore = "needs root"]
fn gnu_tars_long_names_and_sparse_formats_are_read() {
    let source = tempfile::tempdir().unwrap();
    let long = "long".repeat(50);
    // Enough ranges for a sparse map that continues past its header, and an extent tree two levels deep.
    let sparse = File::create(source.path().join(&long)).unwrap();
    (0..1500).for_each(|index| sparse.write_all_at(&noise(index, 700), index * 3 * 4096 + 5000).unwrap());
    sparse.set_len(20 << 20).unwrap();
    std::os::unix::fs::symlink(&long, source.path().join("link")).unwrap();

    for format in ["--format=gnu", "--sparse-version=0.0", "--sparse-version=0.1", "--sparse-version=1.0"] {
        let rig = Rig::new();
        let archive = rig.dir.path().join("archive.tar");
        let mut command = Command::new("tar");
        command.args(["--format=posix", format, "--sparse", "-cf"]).arg(&archive);
        run(command.arg("-C").arg(source.path()).arg("."));
        let mounted =
            Mounted::new(&rig.checked_disk(&rig.import_layers(&[fs::read(archive).unwrap()])), "ro");
        let through_link = mounted.path().join("link");
        assert!(fs::read(&through_link).unwrap() == fs::read(source.path().join(&long)).unwrap(), "{format}");
        assert!(through_link.metadata().unwrap().blocks() * 512 < 10 << 20, "{format} lost its holes");
    }
}

#[test]
#[ignore = "needs root"]
fn the_kernel_finds_and_adds_names_in_a_huge_directory() {
    // Every length of name, since the hash works on 32 bytes at a time.
    let name = |index: usize| format!("big/é{index:x<width$}", width = if index < 254 { index } else { 20 });
    let rig = Rig::new();
    let disk = rig.checked_disk(&rig.import_layers(&[
        tar((0..100_000).map(|index| file(name(index), ""))),
        tar([file(name(7).replace('/', "/.wh."), "")]),
    ]));
    let mounted = Mounted::new(&disk, "rw");
    let missing: Vec<_> = (0..100_000).filter(|&index| !mounted.path().join(name(index)).exists()).collect();
    assert_eq!(missing, [7]);
    (100_000..102_000).for_each(|index| fs::write(mounted.path().join(name(index)), "").unwrap());
    assert_eq!(fs::read_dir(mounted.path().join("big")).unwrap().count(), 101_999);
    drop(mounted);
    assert_clean(&disk);
}

#[test]
#[ignore = "needs root"]
fn a_mounted_disk_has_its_space_and_stays_clean() {
    let rig = Rig::new();
    let disk = rig.checked_disk(&rig.import_layers(&[tar([file("etc/hostname", "x")])]));
    let mounted = Mounted::new(&disk, "rw");
    let free = run(Command::new("stat").args(["--file-system", "--format=%a %d"]).arg(mounted.path()));
    let free: Vec<u64> = free.split_whitespace().map(|number| number.parse().unwrap()).collect();
    assert!(free[0] * 4096 > 62 << 30 && free[1] > 4_000_000, "{free:?}");

    // Reaches into groups that were never initialised, for blocks and for inodes.
    run(Command::new("fallocate").arg("--length=60G").arg(mounted.path().join("reserved")));
    fs::write(mounted.path().join("large"), noise(1, 40 << 20)).unwrap();
    (0..9000).for_each(|index| fs::create_dir(mounted.path().join(format!("etc/{index}"))).unwrap());
    drop(mounted);
    assert_clean(&disk);
}

#[test]
fn what_docker_takes_and_umoci_refuses_is_taken() {
    let mut unterminated = tar([file("was-a-file/child", "child"), file("../../above", "above")]);
    unterminated.truncate(unterminated.len() - 1024 - (512 - "above".len()));
    let rig = Rig::new();
    let disk = rig.checked_disk(&rig.import_layers(&[
        tar([
            file("was-a-file", "x").xattr("com.apple.quarantine", "1"),
            symlink("s", "t").xattr("user.a", "1"),
        ]),
        Vec::new(),
        unterminated,
    ]));
    assert_eq!([read_file(&disk, "/was-a-file/child"), read_file(&disk, "/above")], ["child", "above"]);
}

#[test]
fn a_file_may_be_larger_than_the_disk_if_it_is_mostly_holes() {
    let size = (1u64 << 40).to_string();
    let sparse = file("lastlog", "abcd")
        .pax("GNU.sparse.size", &size)
        .pax("GNU.sparse.map", "1,1,4095,2,5000000000,1");
    let rig = Rig::new();
    let image = rig.import_layers(&[tar([sparse])]);
    rig.checked_disk(&image);
    assert!(image.stats().bytes_written < 1 << 20);
}

#[test]
fn directories_grow_shrink_and_outnumber_their_link_count() {
    let rig = Rig::new();
    let disk = rig.checked_disk(&rig.import_layers(&[
        tar([file("d/first", "1")]),
        tar((0..65_001).map(|index| dir(format!("d/{index}")))),
        tar([file("d/.wh..wh..opq", ""), file("d/last", "2")]),
        tar([file("d/top", "3"), file(".wh..wh..opq", "")]),
    ]));
    assert_eq!(["/d/first", "/d/last", "/d/top"].map(|path| read_file(&disk, path)), ["", "", "3"]);
}

#[test]
fn disks_of_odd_sizes_are_clean() {
    for size in
        [aenv_importer::MIN_DISK_SIZE, (128 << 20) + 4096, 10_000_003_072, aenv_importer::MAX_DISK_SIZE]
    {
        let rig = Rig::with_disk_size(size);
        let disk = rig.checked_disk(&rig.import_layers(&[tar([file("a", "1")]), tar([file("b", "2")])]));
        assert_eq!((disk.metadata().unwrap().len(), read_file(&disk, "/b")), (size, "2".into()));
    }
}
