//! Compares the tree on an imported disk with the one that umoci unpacks from the same image.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, SystemTime};

use crate::layout::Layout;
use crate::rig::{Mounted, Rig, run};

type Tree = BTreeMap<PathBuf, Node>;

#[derive(Debug, PartialEq)]
struct Node {
    mode: u32,
    owner: (u32, u32),
    modified: Option<SystemTime>,
    device: u64,
    /// A file's hash, or a symlink's target.
    content: String,
    xattrs: BTreeMap<String, Vec<u8>>,
    links: u64,
    /// The first of the names that the inode has.
    first_name: PathBuf,
}

/// Imports the layers, has e2fsck check each, and compares the trees; then the same for an export of the
/// result. Returns the import, mounted.
pub fn assert_same_as_umoci(tars: &[Vec<u8>]) -> Mounted {
    let rig = Rig::with_disk_size(4 << 30);
    let layout = Layout::of(tars);
    let image = rig.import(&layout.source());
    let mounted = Mounted::new(&rig.checked_disk(&image), "ro");

    let started = SystemTime::now() - Duration::from_secs(60);
    let mut unpacked = unpack(layout.dir.path());
    let mut ours = read_tree(mounted.path());
    for (path, node) in &mut unpacked {
        // umoci leaves the time of the unpacking on directories that no entry describes, and on their parents.
        if node.modified.is_some_and(|time| (started..=SystemTime::now()).contains(&time)) {
            node.modified = None;
            ours.entry(path.clone()).and_modify(|node| node.modified = None);
        }
    }
    assert_same(ours, unpacked);

    let exported = rig.dir.path().join("exported");
    rig.export(&image.snapshot.disks[0], &exported).unwrap();
    assert_unpacks_to(&exported, mounted.path());
    mounted
}

pub fn assert_unpacks_to(layout: &Path, root: &Path) {
    assert_same(read_tree(root), unpack(layout));
}

fn assert_same(mut mounted: Tree, unpacked: Tree) {
    for (path, node) in unpacked {
        assert_eq!(mounted.remove(&path), Some(node), "{path:?}");
    }
    assert!(mounted.is_empty(), "umoci has none of {:?}", mounted.keys());
}

fn unpack(layout: &Path) -> Tree {
    let dir = tempfile::tempdir().unwrap();
    let root = dir.path().join("root");
    // The umask decides the mode of the directories that no entry describes.
    let unpack = r#"umask 022 && umoci raw unpack --image "$0:latest" "$1""#;
    run(Command::new("sh").args(["-c", unpack]).arg(layout).arg(&root));
    read_tree(&root)
}

fn read_tree(root: &Path) -> Tree {
    let mut tree = BTreeMap::new();
    let mut first_names = HashMap::new();
    let mut pending = vec![PathBuf::new()];
    while let Some(name) = pending.pop() {
        let path = root.join(&name);
        let metadata = path.symlink_metadata().unwrap();
        let mut content = String::new();
        if metadata.is_dir() {
            let children = fs::read_dir(&path).unwrap().map(|entry| name.join(entry.unwrap().file_name()));
            let mut children: Vec<_> = children.filter(|child| child != Path::new("lost+found")).collect();
            children.sort();
            pending.extend(children);
        } else if metadata.is_symlink() {
            content = format!("{:?}", path.read_link().unwrap());
        } else if metadata.is_file() {
            let file = fs::File::open(&path).unwrap();
            content = blake3::Hasher::new().update_reader(file).unwrap().finalize().to_string();
        }
        let xattrs = xattr::list(&path).unwrap().map(|name| name.into_string().unwrap());
        let node = Node {
            mode: metadata.mode(),
            owner: (metadata.uid(), metadata.gid()),
            modified: metadata.modified().ok(),
            device: metadata.rdev(),
            content,
            xattrs: (xattrs.filter(|name| name != "security.selinux"))
                .map(|name| (name.clone(), xattr::get(&path, name).unwrap().unwrap()))
                .collect(),
            // Filesystems differ in how they count a directory's links; e2fsck has checked ours.
            links: if metadata.is_dir() { 0 } else { metadata.nlink() },
            first_name: first_names.entry(metadata.ino()).or_insert(name.clone()).clone(),
        };
        tree.insert(name, node);
    }
    tree
}
