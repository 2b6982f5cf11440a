//! What the host can ask of a running guest.

use std::process::Command;
use std::time::Duration;

use aenv_vmm::{Activity, Guest};

use crate::rig::{PATIENCE, Rig, named, succeed};

/// Waits until the guest's activity is as wanted.
async fn activity_when(guest: &Guest, is_wanted: impl Fn(&Activity) -> bool) -> Activity {
    let poll = async {
        loop {
            match guest.activity(PATIENCE).await.unwrap() {
                activity if is_wanted(&activity) => return activity,
                _ => tokio::time::sleep(Duration::from_millis(50)).await,
            }
        }
    };
    tokio::time::timeout(PATIENCE, poll).await.unwrap()
}

#[tokio::test]
#[ignore = "needs root and a guest kernel; make test runs it"]
async fn a_guest_holds_its_disk_still_and_tells_what_it_does() {
    let rig = Rig::new().await;
    let blank = rig.blank().await;
    let (running, client) = rig.start(&blank, Some(&rig.disk(|_| {})), named("a")).await;
    let guest = &client.guest;

    client.run("echo unsynced >/note").await;
    for _ in 0..2 {
        guest.freeze_disk(PATIENCE).await.unwrap();
    }
    let writer = client.start("echo late >/late").await;
    assert_eq!(client.run("sleep 0.3; cat /note; ! test -e /late").await, "unsynced");
    let busy = activity_when(guest, |now| now.streams == 1).await;
    assert_eq!((busy.commands, busy.processes), (1, 1));
    let disk = rig.capture(&running).await.disk.unwrap();
    succeed(Command::new("e2fsck").arg("-fn").arg(&disk));
    let debugfs = |request| Command::new("debugfs").args(["-R", request]).arg(&disk).output().unwrap().stdout;
    assert_eq!(debugfs("cat /note"), b"unsynced\n");
    assert!(!String::from_utf8(debugfs("features")).unwrap().contains("needs_recovery"));

    running.vm.resume().await.unwrap();
    guest.set_clock(PATIENCE).await.unwrap();
    client.run("until test -s /late; do sleep 0.1; done").await;
    drop(writer);
    guest.freeze_disk(PATIENCE).await.unwrap();
    for _ in 0..2 {
        guest.thaw_disk(PATIENCE).await.unwrap();
    }
    client.run("rm /late").await;
    guest.reclaim(PATIENCE).await.unwrap();

    let idle = activity_when(guest, |now| (now.commands, now.streams, now.processes) == (0, 0, 0)).await;
    assert_eq!(guest.activity(PATIENCE).await.unwrap(), idle);
    assert_eq!(idle.network_packets, 0);
    client.run("cat /note; for ((i = 0; i < 9999; i++)); do :; done; setsid sleep 999 &>/dev/null &").await;
    assert!(guest.connect(80).await.is_err());
    let after = activity_when(guest, |now| (now.commands, now.streams) == (0, 0)).await;
    assert_eq!((after.processes, after.network_packets), (1, 2));
    assert!(after.cpu_time > idle.cpu_time && after.disk_requests > idle.disk_requests, "{idle:?} {after:?}");

    let before = running.vm.memory_use();
    client.run("head -c 60000000 /dev/zero >/dev/shm/large").await;
    assert!(running.vm.memory_use() > before + (10 << 20));
    let vm = running.vm.clone();
    rig.end(running).await;
    assert_eq!(vm.memory_use(), 0);
}
