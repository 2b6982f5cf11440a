//! Real VMs, on whichever VMM this host can run.

mod client;
mod control;
mod rig;

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;
use std::time::{SystemTime, UNIX_EPOCH};

use aenv_assets::Assets;
use aenv_vmm::{AGENT_PORT, Error, FailureKind, GuestError, Init, SlotPool, VmHandle};
use http_body_util::BodyExt;

use crate::client::Client;
use crate::rig::{DISK_BYTES, PATIENCE, Rig, loop_device, named, succeed};

fn is_running(handle: VmHandle) -> bool {
    Path::new(&format!("/proc/{}", handle.pid)).exists()
}

#[tokio::test]
#[ignore = "needs root and a guest kernel; make test runs it"]
async fn a_guest_lives_through_generations_and_forks() {
    let rig = Rig::new().await;
    let blank = rig.blank().await;
    // No shell, no accounts and no mount points; a hosts file that leads nowhere.
    let image = rig.disk(|root| {
        fs::create_dir(root.join("etc")).unwrap();
        symlink("/missing/hosts", root.join("etc/hosts")).unwrap();
        fs::write(root.join("greeting"), "hello").unwrap();
    });
    let (parent, client) = rig.start(&blank, Some(&image), named("parent")).await;
    assert_eq!(client.run("cat /greeting").await, "hello");
    let status = fs::read_to_string(format!("/proc/{}/status", parent.vm.handle().pid)).unwrap();
    assert!(!status.contains("Uid:\t0\t") && status.contains("CapEff:\t0000000000000000"), "{status}");

    client.run("echo 1 >/disk; echo 1 >/dev/shm/memory; echo 10.0.0.1 added >>/etc/hosts; sync").await;
    // This client never reads, so the command soon stalls. A restore must set it free.
    let stalled = client.start("head -c 30000000 /dev/zero; touch /dev/shm/flooded").await;
    let first = rig.capture(&parent).await;
    parent.vm.resume().await.unwrap();
    client.guest.set_clock(PATIENCE).await.unwrap();
    client.run("echo 2 >>/disk; echo 2 >>/dev/shm/memory; sync; date -s 2001-01-01").await;
    let second = rig.capture(&parent).await;
    let handle = parent.vm.handle();
    rig.end(parent).await;
    assert!(!is_running(handle));
    assert!(stalled.collect().await.is_err(), "a stream from a VM that has ended must not end cleanly");
    assert_eq!(client.guest.connect(AGENT_PORT).await.err().unwrap().kind(), ErrorKind::NotConnected);

    let read = "echo 3 >/proc/sys/vm/drop_caches; echo $(cat /disk /dev/shm/memory)";
    let (early, client) = rig.start(&first, None, named("early")).await;
    assert_eq!(client.run(read).await, "1 1");
    client.run("until [ -e /dev/shm/flooded ]; do sleep 0.1; done").await;
    rig.end(early).await;

    let before = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs();
    let mut children = Vec::new();
    for name in ["left", "right"] {
        let (child, client) = rig.start(&second, None, named(name)).await;
        let random = client.run("head -c 16 /dev/urandom | md5sum").await;
        let boot_id = client.run("cat /proc/sys/kernel/random/boot_id").await;
        assert!(client.run("date +%s").await.parse::<u64>().unwrap() >= before);
        assert_eq!(client.run(read).await, "1 2 1 2");
        assert_eq!(client.run("echo $HOSTNAME $E2B_SANDBOX_ID $(</etc/hostname)").await, [name; 3].join(" "));
        let hosts = client.run("cat /etc/hosts").await;
        assert!(hosts.contains(name) && hosts.contains("added") && !hosts.contains("parent"), "{hosts}");
        for token in ["token-of-parent", ""] {
            assert_eq!(
                Client { guest: client.guest.clone(), token: token.into() }.start("true").await.status(),
                401
            );
        }
        children.push((child, client, random, boot_id));
    }
    let [(left, client, random, boot_id), right] = children.try_into().ok().unwrap();
    assert!(random != right.2 && boot_id != right.3);

    client.run("echo 3 >>/disk; echo 3 >>/dev/shm/memory").await;
    let third = rig.capture(&left).await;
    let (_resumed, client) = rig.start(&third, None, named("left")).await;
    assert_eq!(client.run(read).await, "1 2 3 1 2 3");
    assert_eq!(client.run("cat /proc/sys/kernel/random/boot_id").await, boot_id);
}

#[tokio::test]
#[ignore = "needs root and a guest kernel; make test runs it"]
async fn failures_name_their_cause_and_vms_outlive_their_pool() {
    let rig = Rig::new().await;
    let mut blank = rig.blank().await;

    let unformatted = rig.restore(&blank, Some(&rig.zeros(DISK_BYTES))).await.unwrap();
    unformatted.vm.resume().await.unwrap();
    match unformatted.slot.guest().init(&named("a"), PATIENCE).await {
        Err(GuestError::Failed(failure)) => assert_eq!(failure.kind, FailureKind::RootUnmountable),
        other => panic!("{other:?}"),
    }

    let (device, _keeps_it) = loop_device(&rig.disk(|_| {}));
    let (running, client) = rig.start(&blank, Some(&device), named("a")).await;
    client.run("echo kept >/note; sync").await;
    let pool = SlotPool::open(rig.slots_dir()).await.unwrap();
    let slot = pool.adopt(running.slot.index()).await.unwrap();
    let stranger = VmHandle { start_time: 1, ..running.vm.handle() };
    assert!(matches!(rig.vmm.adopt(&slot, stranger).await, Err(Error::Gone)));
    let adopted = rig.vmm.adopt(&slot, running.vm.handle()).await.unwrap();
    pool.release_unadopted().await.unwrap();
    assert!(!unformatted.vm.wait().await.status.unwrap().success());
    adopted.pause().await.unwrap();
    adopted.resume().await.unwrap();
    assert_eq!(Client { guest: slot.guest(), ..client }.run("cat /note").await, "kept");
    adopted.kill();
    adopted.wait().await;

    let (crashing, client) = rig.start(&blank, Some(&rig.disk(|_| {})), named("b")).await;
    client.run("(sleep 1; echo c >/proc/sysrq-trigger) &>/dev/null &").await;
    let exit = tokio::time::timeout(PATIENCE, crashing.vm.wait()).await.unwrap();
    assert!(exit.log_tail.contains("Kernel panic"), "{exit}");

    blank.state.truncate(100);
    let error = rig.restore(&blank, Some(&rig.zeros(DISK_BYTES))).await.err().unwrap();
    assert!(error.to_string().contains("state"), "{error}");
    // This gets as far as QEMU too, whose states are compressed.
    blank.state = lz4_flex::compress_prepend_size(&blank.state);
    let error = rig.restore(&blank, Some(&rig.zeros(DISK_BYTES))).await.err().unwrap();
    assert!(matches!(error, Error::Exited(_) | Error::Refused { .. }), "{error}");
    assert!(!fs::read_to_string("/proc/mounts").unwrap().contains(rig.dir.path().to_str().unwrap()));
}

#[tokio::test]
#[ignore = "needs root and a guest kernel; make test runs it"]
async fn debian_finds_what_a_container_has() {
    let rig = Rig::new().await;
    let blank = rig.blank().await;
    let rootfs = Assets::default().base_rootfs().unwrap().path;
    let image = rig.disk(|root| succeed(Command::new("tar").arg("-xf").arg(rootfs).arg("-C").arg(root)));
    let init = Init {
        image_env: [("PATH".into(), "/opt/conda/bin:/usr/bin:/bin".into())].into(),
        default_user: Some("user".into()),
        default_workdir: Some("/testbed".into()),
        ..named("debian")
    };
    let (_running, client) = rig.start(&blank, Some(&image), init).await;
    for (script, expected) in [
        ("echo $(whoami) $PWD $HOME ${BASH_ENV-unset}", "user /testbed /home/user unset"),
        ("echo $PATH", "/opt/conda/bin:/usr/bin:/bin:/usr/local/bin:/usr/local/games:/usr/games"),
        ("sudo whoami", "root"),
        ("getent hosts debian localhost | wc -l", "2"),
        ("cat <(echo fd) >/dev/stdout", "fd"),
        (
            "stat -f -c %T /sys/fs/cgroup /dev/pts /dev/shm /dev/mqueue | xargs",
            "cgroup2fs devpts tmpfs mqueue",
        ),
        ("ulimit -n; ls /proc/self/fd | xargs", "1048576\n0 1 2 3"),
        ("python3 -c 'import multiprocessing as m; print(m.Pool(2).map(abs, [-1, -2]))'", "[1, 2]"),
        ("pid=$(sleep 0.1 >/dev/null & echo $!); while [ -e /proc/$pid ]; do sleep 0.1; done", ""),
    ] {
        assert_eq!(client.run(script).await, expected, "{script}");
    }
    // envd outlives all else.
    client.start("sudo kill -9 -1 1").await.collect().await.unwrap();
    assert_eq!(client.run("echo alive").await, "alive");
}
