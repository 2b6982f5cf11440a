"""Disks as blockd serves them, with no VM, on both front ends."""

import json
import os
import subprocess
import time
from pathlib import Path

import pytest

from support import MIB, eventually
from support.layers import entry, write_tar
from support.node import Node

DISK_SIZE = 256 * MIB


@pytest.fixture(params=["fuse", pytest.param("ublk", marks=pytest.mark.lab)])
def node(request, host):
    """A home with two small images, `one` and `two`, and a cache that holds only a part of either."""
    if request.param == "ublk" and not host["disks"]:
        pytest.skip("this kernel has no ublk; `make test-lab` provides it")
    with Node(AENV_FRONT_END=request.param, AENV_CACHE_SIZE="8MiB", AENV_STALL_SECONDS="1") as node:
        for name in ["one", "two"]:
            tar = write_tar(node.folder / "rootfs.tar", [entry(name, os.urandom(12 * MIB))])
            node.run("aenv-image", "import", f"rootfs:{tar}", "--name", name, "--disk-size", f"{DISK_SIZE}B")
            node.run("aenv-image", "export", name, f"raw:{node.folder / name}")
        yield node


def attach(node, *arguments):
    path = Path(node.run("aenv-image", "attach", *arguments).stdout.removesuffix("\n"))
    assert path.is_block_device() == (node.env["AENV_FRONT_END"] == "ublk")
    return path


def start_fio(device, *options):
    command = ["fio", "--name=verify", f"--filename={device}", "--direct=1", "--rw=randwrite", "--size=96m"]
    command += ["--verify=crc32c", "--verify_fatal=1", "--verify_state_save=0", "--output-format=json"]
    command += ["--ioengine=io_uring", "--iodepth=32", *options]
    return subprocess.Popen(command, stdout=subprocess.PIPE)


def assert_verified(fio):
    [job] = json.loads(fio.communicate(timeout=600)[0])["jobs"]
    assert (fio.returncode, job["error"]) == (0, 0)
    assert job["read"]["io_bytes"] == job["write"]["io_bytes"] > 90 * MIB


def same_bytes(device, file):
    return subprocess.run(["cmp", device, file], check=False).returncode == 0


def test_a_device_holds_its_image_and_nothing_of_the_last_one(node):
    for name in ["one", "two"]:
        device = attach(node, name)
        assert same_bytes(device, node.folder / name)
        subprocess.run(["e2fsck", "-fn", device], check=True)
        with pytest.raises(OSError), device.open("r+b", buffering=0) as disk:
            disk.write(b"x" * 4096)
        node.run("aenv-image", "detach", device)
        eventually(lambda device=device: not device.exists(), "the device is gone")
    assert node.cache_disk_use() <= 8 * MIB
    assert "is not a disk" in node.refuses("aenv-image", "detach", device)


def test_fio_verifies_what_it_wrote(node):
    device = attach(node, "one", "--writable")
    assert_verified(start_fio(device, "--bsrange=4k-1m"))
    assert same_bytes(attach(node, "one"), node.folder / "one"), "the image itself is unchanged"


def test_writes_of_any_size_and_discards_land(node):
    device, model = attach(node, "one", "--writable"), node.folder / "one"
    for path in [device, model]:
        with path.open("r+b") as disk:
            for offset, length in [(1, 1), (4000, 200), (5 * MIB - 3, 2 * MIB), (DISK_SIZE - 5, 5)]:
                disk.seek(offset)
                disk.write(b"w" * length)
            os.fsync(disk.fileno())
        discard = ["blkdiscard", "--force"] if path.is_block_device() else ["fallocate", "--punch-hole"]
        subprocess.run([*discard, "--offset", str(6 * MIB), "--length", str(40 * MIB), path], check=True)
    assert same_bytes(device, model)


def test_what_was_written_can_be_committed_once_it_is_unmounted(node):
    device, folder = attach(node, "one", "--writable"), node.folder / "mounted"
    folder.mkdir()
    subprocess.run(["mount", device, folder], check=True)
    try:
        (folder / "added").write_text("by hand")
        assert "unmount it first" in node.refuses("aenv-image", "detach", device, "--commit", "three")
    finally:
        subprocess.run(["umount", folder], check=True)
    node.run("aenv-image", "detach", device, "--commit", "three")
    assert subprocess.check_output(["debugfs", "-R", "cat /added", attach(node, "three")]) == b"by hand"


def test_no_write_is_lost_when_blockd_is_killed_under_load(node, host):
    if not host["kernel"]:
        pytest.skip("this kernel cannot send FUSE requests again")
    device = attach(node, "one", "--writable")
    [delta] = (node.home / "blockd/deltas").glob("*.data")
    # Paced by pauses and not by a rate, which would let it catch up in one burst after a stall.
    fio = start_fio(device, "--bsrange=4k-64k", "--size=240m", "--thinktime=20ms", "--thinktime_blocks=32")
    for written in [10 * MIB, 50 * MIB, 90 * MIB]:
        eventually(lambda written=written: delta.stat().st_blocks * 512 > written, "fio writes")
        node.kill_blockd()
        time.sleep(0.2)
        assert fio.poll() is None, "its requests wait"
        # Attaching starts the next daemon.
        node.run("aenv-image", "detach", attach(node, "two"))
    assert_verified(fio)


def test_a_missing_pack_is_an_error_and_never_zeros(node):
    device, packs = attach(node, "one"), node.home / "store/packs"
    packs.rename(node.folder / "packs")
    with pytest.raises(OSError, match="Input/output error"), device.open("rb", buffering=0) as disk:
        disk.read(4096)
    (node.folder / "packs").rename(packs)
    assert same_bytes(device, node.folder / "one")


def test_reset_removes_devices_even_after_a_crash(node):
    device = attach(node, "one", "--writable")
    node.kill_blockd()
    node.reset()
    eventually(lambda: not device.exists(), "the device is gone")
    assert same_bytes(attach(node, "one"), node.folder / "one")
    assert len(node.status()["attachments"]) == 1
