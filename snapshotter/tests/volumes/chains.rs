//! Long chains stay short, and a clean filesystem's free blocks are left out.

use std::process::Command;

use aenv_snapshotter::Content;
use rand::RngExt;

use super::*;

#[tokio::test(flavor = "multi_thread")]
async fn merging_moves_no_data_and_leaves_every_earlier_step_and_the_image_alone() {
    const BLOCKS: usize = 512;
    let folder = tempfile::tempdir().unwrap();
    let node = Node::open(folder.path()).await;
    let (volume, mut model) = (node.zeros(BLOCKS * BLOCK).await, noise(0, BLOCKS * BLOCK));
    let (mut random, mut steps) = (StdRng::seed_from_u64(0), Vec::new());
    volume.write(0, &model).await.unwrap();
    for step in 1..=200 {
        let (stack, stats) = node.seal(&volume).await.store(&node.registry, &Content::Disk).await.unwrap();
        volume.rebase();
        assert!(
            stack.layers().len() <= 12 && (step == 1 || stats.bytes_written <= 4 * BLOCK as u64),
            "{stats:?}"
        );
        steps.push((stack.layer_ids(), model.clone()));

        let (at, length) = (random.random_range(0..BLOCKS - 4) * BLOCK, random.random_range(1..=4) * BLOCK);
        let data = if step % 5 == 0 { vec![0; length] } else { noise(step, length) };
        model[at..at + length].copy_from_slice(&data);
        volume.write(at as u64, &data).await.unwrap();
    }
    let other = Registry::new(node.registry.store().clone(), None);
    for (layers, expected) in &steps {
        let mut found = vec![1; expected.len()];
        other.open_stack(layers).await.unwrap().read(0, &mut found).await.unwrap();
        assert!(found == *expected && layers[0] == steps[0].0[0]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn only_a_clean_ext4_loses_its_free_blocks_and_stays_sound() {
    const FILE: usize = 1 << 20;
    for (options, trouble, is_trimmed) in [
        (["-b", "4096", "-O", "64bit"], "stats", true),
        (["-b", "4096", "-O", "^64bit"], "stats", true),
        (["-b", "4096", "-O", "64bit"], "feature needs_recovery", false),
        (["-b", "4096", "-O", "bigalloc"], "stats", false),
        (["-b", "1024", "-O", "64bit"], "stats", false),
    ] {
        let folder = tempfile::tempdir().unwrap();
        let run = |program: &str, arguments: &[&str]| {
            let mut command = Command::new(program);
            let path = format!("{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap());
            let output = command.args(arguments).env("PATH", path).current_dir(&folder).output().unwrap();
            assert!(output.status.success(), "{output:?}");
            output.stdout
        };
        std::fs::create_dir(folder.path().join("tree")).unwrap();
        for (seed, name) in [(1, "tree/kept"), (2, "tree/gone")] {
            std::fs::write(folder.path().join(name), noise(seed, FILE)).unwrap();
        }
        run("mke2fs", &[&options[..], &["-t", "ext4", "-d", "tree", "disk", "16M"]].concat());
        for request in ["rm gone", trouble] {
            run("debugfs", &["-w", "-R", request, "disk"]);
        }

        let (node, disk) =
            (Node::open(folder.path()).await, std::fs::read(folder.path().join("disk")).unwrap());
        let volume = node.zeros(disk.len()).await;
        volume.write(0, &disk).await.unwrap();
        let sealed = node.seal(&volume).await;
        sealed.deltas()[0].mark_clean();
        let (_, stats) = sealed.store(&node.registry, &Content::Disk).await.unwrap();
        volume.rebase();
        assert_eq!(
            stats.bytes_stored as usize / FILE,
            if is_trimmed { 1 } else { 2 },
            "{options:?} {trouble}"
        );
        if is_trimmed {
            std::fs::write(folder.path().join("disk"), contents(&volume).await).unwrap();
            run("e2fsck", &["-fn", "disk"]);
            assert!(run("debugfs", &["-R", "cat kept", "disk"]) == noise(1, FILE));
        } else {
            assert!(contents(&volume).await == disk);
        }
    }
}
