"""What blockd does for its owners when storage fails, and how it counts their stalls. No VM is needed."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from support import MIB, eventually
from support.layers import entry, write_tar
from support.node import Node

CONFIG = {"env": {}, "user": None, "workdir": None}
# Touches a page of a private mapping, as a VMM does, and stays.
TOUCH = """
import mmap, sys
file = open(sys.argv[1], "rb")
print(mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE, mmap.PROT_READ)[int(sys.argv[2])], flush=True)
input()
"""


class RefusedError(Exception):
    pass


class Blockd:
    """A daemon that the test starts itself, and its socket."""

    def __init__(self, node):
        self.node, self.folder, self.process = node, node.home / "blockd", None
        self.folder.mkdir(parents=True, exist_ok=True, mode=0o700)

    def start(self):
        with (self.node.folder / "server.log").open("a") as log:
            self.process = subprocess.Popen([self.node.program("aenv-blockd")], env=self.node.env, stderr=log)

        def answers():
            assert self.process.poll() is None
            with contextlib.suppress(OSError):
                return self.call("status")["pid"] == self.process.pid

        eventually(answers, "blockd answers")

    def end(self, number):
        self.process.send_signal(number)
        return self.process.wait()

    def call(self, word, **fields):
        request = {"version": 2, "store": self.node.store, "request": {word: fields} if fields else word}
        folder = os.open(self.folder, os.O_PATH)
        try:
            with socket.socket(socket.AF_UNIX) as connection:
                connection.connect(f"/proc/self/fd/{folder}/socket")
                connection.sendall(json.dumps(request).encode() + b"\n")
                reply = json.loads(connection.makefile().readline())
        finally:
            os.close(folder)
        if "Err" in reply:
            raise RefusedError(reply["Err"]["kind"], reply["Err"]["message"])
        return reply["Ok"]

    def attach(self, owner, disks=None, memory=None):
        return self.call("attach", owner=owner, disks=disks, writable=True, memory=memory, on_fault="hold")

    def disk(self, owner, snapshot):
        return Path(self.attach(owner, snapshot)["disks"][0])

    def capture(self, owner, memory=None):
        snapshot = os.urandom(16).hex()
        self.call("capture", owner=owner, id=snapshot, config=CONFIG, memory=memory, is_clean=False)
        return snapshot

    def stalled(self, owner, process=None):
        reply = self.call("stalled", owner=owner, process=process)
        return reply["secs"] + reply["nanos"] / 1e9

    def stall_of(self, owner):
        return next(it["stall"] for it in self.call("status")["attachments"] if it["owner"] == owner)


@pytest.fixture(scope="module")
def images():
    """A store with two images, their IDs, and each one's disk as a file."""
    with Node() as node:
        node.ids = {}
        for name in ["one", "two"]:
            tar = write_tar(node.folder / "rootfs.tar", [entry(name, os.urandom(2 * MIB))])
            arguments = ["import", f"rootfs:{tar}", "--name", name, "--disk-size", "64MiB"]
            node.ids[name] = node.json("aenv-image", *arguments)["snapshot"]
            node.run("aenv-image", "export", name, f"raw:{node.folder / name}")
        yield node


@pytest.fixture(params=["fuse", pytest.param("ublk", marks=pytest.mark.lab)])
def node(request, host, images):
    if request.param == "ublk" and not host["disks"]:
        pytest.skip("this kernel has no ublk; `make test-lab` provides it")
    with Node(AENV_FRONT_END=request.param, AENV_STORE=images.store) as node:
        yield node


@pytest.fixture
def blockd(node):
    blockd = Blockd(node)
    blockd.start()
    return blockd


@pytest.fixture
def takeover(host):
    if not host["kernel"]:
        pytest.skip("this kernel cannot send FUSE requests again")


def compare(device, file):
    """In a process of its own: one that has a device open cannot start a program while no daemon serves."""
    return subprocess.Popen(["cmp", device, file])


def write(device, source, *options):
    command = ["dd", f"if={source}", f"of={device}", "bs=256k", "oflag=direct", "conv=notrunc", "status=none"]
    return subprocess.Popen([*command, *options], stderr=subprocess.DEVNULL)


def random_file(path, size):
    path.write_bytes(os.urandom(size))
    return path


def test_only_waiting_counts_as_a_stall_and_only_once(blockd, images):
    began = time.monotonic()
    waiting, warm = blockd.disk("waiting", images.ids["one"]), blockd.disk("warm", images.ids["two"])
    assert blockd.stalled("waiting") == blockd.stalled("unknown") == 0
    assert compare(warm, images.folder / "two").wait() == 0
    misses = blockd.stalled("warm")
    assert misses > 0

    with images.store_away("packs"):
        command = ["dd", f"if={waiting}", "of=/dev/null", "iflag=direct", "bs=4k", "count=1", "status=none"]
        readers = [subprocess.Popen(command) for _ in range(8)]
        assert compare(warm, images.folder / "two").wait() == 0
        assert write(warm, images.folder / "one", "count=4").wait() == 0
        eventually(lambda: blockd.stalled("waiting") > 1, "the stall is counted while it lasts")
    assert [reader.wait() for reader in readers] == [0] * 8
    total = blockd.stalled("waiting")
    assert total < time.monotonic() - began
    assert (blockd.stalled("waiting"), blockd.stalled("warm")) == (total, misses)


def test_a_large_capture_whose_upload_fails_is_synced_before_its_caller_hears(blockd, images, node):
    sink = blockd.attach("large", memory={"zeros": {"size": 80 * MIB}})["memory"]["sink"]
    pages = random_file(node.folder / "pages", 80 * MIB)
    assert write(sink, pages).wait() == 0
    with images.store_away("packs"):
        snapshot = blockd.capture("large", {"machine": {"state": "00", "description": None}})
        with pytest.raises(RefusedError):
            blockd.call("await_durable", snapshot=snapshot, hurry=True)
        assert (blockd.folder / f"captures/{snapshot}.synced").exists()
    eventually(lambda: not blockd.call("status")["pending_snapshots"], "it is stored after all")
    blockd.call("evict_all")
    assert compare(blockd.attach("heir", memory={"snapshot": snapshot})["memory"]["file"], pages).wait() == 0


@pytest.mark.usefixtures("takeover")
def test_a_page_fault_counts_for_the_process_that_made_it(blockd, images, node):
    sink = blockd.attach("parent", memory={"zeros": {"size": 4 * MIB}})["memory"]["sink"]
    pages = random_file(node.folder / "pages", 4 * MIB)
    assert write(sink, pages).wait() == 0
    snapshot = blockd.capture("parent", {"machine": {"state": "00", "description": None}})
    blockd.call("await_durable", snapshot=snapshot, hurry=True)
    eventually(lambda: not blockd.call("status")["pending_snapshots"], "the capture is forgotten")
    blockd.call("evict_all")

    with images.store_away("packs"):
        [file] = {blockd.attach(it, memory={"snapshot": snapshot})["memory"]["file"] for it in ["a", "b"]}
        command = [sys.executable, "-c", TOUCH, file, str(MIB)]
        vmm = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        eventually(lambda: blockd.stalled("a") > 0.5, "the fault is counted")
    assert int(vmm.stdout.readline()) == pages.read_bytes()[MIB]
    vmm.communicate(b"\n")

    # Even if the process is named only afterwards, and to another daemon.
    assert blockd.end(signal.SIGTERM) == 0
    blockd.start()
    assert blockd.stalled("a", vmm.pid) > 0.5
    assert blockd.stalled("b", os.getpid()) == 0


@pytest.mark.usefixtures("takeover")
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_stall_times_outlast_blockd_and_include_its_absence(blockd, images, number):
    began = time.monotonic()
    device, _ = blockd.disk("waiting", images.ids["one"]), blockd.disk("idle", images.ids["two"])
    with images.store_away("packs"):
        reader = compare(device, images.folder / "one")
        eventually(lambda: blockd.stall_of("waiting"), "a read is stalled")
        before = blockd.stalled("waiting")

        def is_saved():
            with contextlib.suppress(FileNotFoundError):
                owners = json.loads((blockd.folder / "stalls").read_bytes()[12:-16])["owners"]
                return max(it["total"] for it in owners.values()) / 1e6 >= before

        eventually(is_saved, "the time so far is on record")
        blockd.end(number)
        time.sleep(1)
    blockd.start()
    assert reader.wait() == 0
    assert before + 1 <= blockd.stalled("waiting") < time.monotonic() - began
    assert blockd.stalled("idle") == 0


@pytest.mark.usefixtures("takeover")
def test_sigterm_under_load_is_a_clean_exit_that_loses_no_write(blockd, images):
    device = blockd.disk("busy", images.ids["one"])
    command = ["fio", "--name=load", f"--filename={device}", "--direct=1", "--rw=randwrite", "--size=16m"]
    command += ["--bs=16k", "--ioengine=io_uring", "--iodepth=16", "--verify=crc32c", "--verify_fatal=1"]
    command += ["--verify_state_save=0", "--verify_backlog=64", "--loops=100000", "--output-format=json"]
    fio = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)

    def await_writes():
        def written():
            counts = Path(f"/proc/{blockd.process.pid}/io").read_text().split()
            return int(counts[counts.index("write_bytes:") + 1]) + int(counts[counts.index("wchar:") + 1])

        eventually(lambda: fio.poll() is not None or written() > 8 * MIB, "this daemon has served writes")
        assert fio.poll() is None, fio.communicate()

    for _ in range(3):
        await_writes()
        assert blockd.end(signal.SIGTERM) == 0
        blockd.start()
    await_writes()
    fio.send_signal(signal.SIGINT)
    report = fio.communicate()[0]
    [job] = json.loads(report[report.index(b"{") :])["jobs"]
    assert job["error"] == 0 and job["read"]["io_bytes"] > 0


@pytest.mark.usefixtures("takeover")
def test_a_restart_with_no_store_and_a_lost_record_stalls_only_its_owner(blockd, images, node):
    unlucky, data = blockd.disk("unlucky", images.ids["one"]), random_file(node.folder / "data", MIB)
    eventually(lambda: len(list((blockd.folder / "records").glob("*"))) == 2, "its records are kept")
    lost = list((blockd.folder / "records").iterdir())
    blockd.call("evict_all")
    lucky = blockd.disk("lucky", images.ids["two"])
    assert compare(lucky, images.folder / "two").wait() == 0
    expected = shutil.copy(images.folder / "one", node.folder / "expected")

    with images.store_away("layers", "locators", "packs", "gc"):
        blockd.end(signal.SIGKILL)
        for path in lost:
            path.unlink()
        blockd.start()
        assert compare(lucky, images.folder / "two").wait() == 0
        # It can still write and be captured, and that outlasts another restart.
        assert write(unlucky, data).wait() == 0
        snapshot = blockd.capture("unlucky")
        blockd.end(signal.SIGKILL)
        blockd.start()
        Path(expected).write_bytes(data.read_bytes() + (images.folder / "one").read_bytes()[MIB:])
        reader = compare(unlucky, expected)
        assert "cannot read the store" in eventually(lambda: blockd.stall_of("unlucky"), "its read waits")
        assert (reader.poll(), blockd.stall_of("lucky")) == (None, None)
    assert reader.wait() == 0
    blockd.call("await_durable", snapshot=snapshot, hurry=True)
    node.run("aenv-image", "export", snapshot, f"raw:{node.folder / 'stored'}")
    assert compare(node.folder / "stored", expected).wait() == 0


@pytest.fixture
def small_home(node):
    """The whole home on a filesystem of 32 MiB."""
    node.home.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", node.home], check=True)
    try:
        yield node.home
    finally:
        node.reset()
        subprocess.run(["umount", "--lazy", node.home], check=True)


def test_a_full_disk_stalls_writes_keeps_a_reserve_and_then_ends_only_the_writer(node, images, small_home):
    blockd, data = Blockd(node), random_file(node.folder / "data", 40 * MIB)
    blockd.start()
    ballast = random_file(small_home / "ballast", 20 * MIB)
    patient = blockd.disk("patient", images.ids["one"])

    writer = write(patient, data, "count=64")
    cause = eventually(lambda: blockd.stall_of("patient"), "a write waits")
    assert "the node's disk is full" in cause and "2.0 MiB that are kept for records" in cause
    assert shutil.disk_usage(small_home).free > 1.5 * MIB
    # Records can be written, and so can blocks that have their room already.
    assert write(patient, data, "count=4").wait() == 0
    other = blockd.disk("other", images.ids["two"])
    blockd.call("await_durable", snapshot=blockd.capture("other"), hurry=True)
    assert compare(other, images.folder / "two").wait() == 0
    ballast.unlink()
    assert writer.wait() == 0 and blockd.stalled("patient") > 0

    node.env["AENV_STALL_SECONDS"] = "1"
    node.reset()
    blockd.start()
    patient, greedy = blockd.disk("patient", images.ids["one"]), blockd.disk("greedy", images.ids["one"])
    assert write(patient, data, "count=16").wait() == 0
    writer = write(greedy, data)
    [fault] = blockd.call("await_faults", known=[])
    assert fault["subject"] == {"owner": "greedy"} and "the node's disk is full" in fault["cause"]
    assert writer.poll() is None, "a guest never sees the error"
    with pytest.raises(RefusedError, match="storage fault"):
        blockd.capture("greedy")
    blockd.call("detach", owner="greedy")
    writer.wait()
    eventually(lambda: shutil.disk_usage(small_home).free > 20 * MIB, "its space is given back")
    assert write(patient, data, "skip=16", "seek=16", "count=16").wait() == 0
    assert subprocess.run(["cmp", "--bytes", str(8 * MIB), patient, data], check=False).returncode == 0


def test_on_a_disk_with_no_byte_left_a_refusal_says_so_and_leaves_nothing(node, images, small_home):
    blockd = Blockd(node)
    blockd.start()
    device, data = blockd.disk("guest", images.ids["one"]), random_file(node.folder / "data", MIB)
    assert write(device, data).wait() == 0
    eventually(lambda: len(list((blockd.folder / "records").glob("*"))) == 2, "its records are kept")
    blockd.call("evict_all")
    assert subprocess.run(
        ["cp", "--sparse=never", "/dev/zero", small_home / "ballast"], check=False
    ).returncode

    # A page more each time, so that each of a capture's writes is the one that fails.
    refusals, snapshot = 0, None
    while not snapshot:
        try:
            snapshot = blockd.capture("guest")
        except RefusedError as refusal:
            assert refusal.args[0] == "disk_full" and "No space left" in refusal.args[1]
            assert not [*blockd.folder.glob("*/*.new"), *blockd.folder.glob("captures/*")]
            os.truncate(small_home / "ballast", (small_home / "ballast").stat().st_size - 4096)
            refusals += 1
    assert refusals > 2
    (small_home / "ballast").unlink()
    blockd.call("await_durable", snapshot=snapshot, hurry=True)
    node.run("aenv-image", "export", snapshot, f"raw:{node.folder / 'stored'}")
    assert (node.folder / "stored").read_bytes()[:MIB] == data.read_bytes()
    blockd.call("detach", owner="guest")
    eventually(lambda: not any((blockd.folder / "deltas").iterdir()), "no delta is left")
