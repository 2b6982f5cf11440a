"""The cache through its commands and its API, and under the faults that it must survive."""

import errno
import json
import os
import random
import resource
import shutil
import subprocess
import time
from pathlib import Path

import pytest
from e2b import Sandbox

from support import MIB, PATIENT, eventually
from support.layers import entry, write_tar
from support.node import Node

SIZES = {"task/a": 4 * MIB, "task/b": 4 * MIB, "large": 40 * MIB}


@pytest.fixture(scope="module")
def images():
    """A store with some small images, and each one's disk as a file."""
    with Node() as node:
        for name, size in SIZES.items():
            tar = write_tar(node.folder / "rootfs.tar", [entry("data", os.urandom(size))])
            node.run("aenv-image", "import", f"rootfs:{tar}", "--name", name, "--disk-size", "64MiB")
            node.run("aenv-image", "export", name, f"raw:{node.folder / name.replace('/', '-')}")
        yield node


@pytest.fixture
def node(images):
    with Node(AENV_STORE=images.store, AENV_CACHE_SIZE="16MiB", AENV_STALL_SECONDS="3") as node:
        node.disk = lambda name: (images.folder / name.replace("/", "-")).read_bytes()
        yield node


def attach(node, *arguments):
    return Path(node.run("aenv-image", "attach", *arguments).stdout.removesuffix("\n"))


def fetched_by_reading(node, name):
    device = attach(node, name)
    before = node.status()["store"]["bytes_fetched"]
    assert device.read_bytes() == node.disk(name)
    fetched = node.status()["store"]["bytes_fetched"] - before
    node.run("aenv-image", "detach", device)
    return fetched


def restart_blockd(node):
    """Any command but `status` starts one."""
    node.kill_blockd()
    assert "is not pinned" in node.refuses("aenv-cache", "unpin", "nothing")


def test_warming_pinning_evicting_and_resizing(node):
    warmed = node.json("aenv-cache", "warm", "--prefix", "task/")
    assert (warmed["done"], warmed["bytes_fetched"] // MIB, warmed["warning"]) == (2, 8, None)
    assert fetched_by_reading(node, "task/a") == 0
    status = node.status()
    assert status["hit_rate"] == 1 and status["cache"]["used_bytes"] // MIB == 8
    assert sorted(user["name"] for user in status["largest_users"]) == ["task/a:default", "task/b:default"]

    node.run("aenv-cache", "evict", "task/a")
    assert fetched_by_reading(node, "task/b") < MIB < fetched_by_reading(node, "task/a")

    assert node.json("aenv-cache", "pin", "task/a")["bytes_fetched"] == 0
    assert "pins would take" in node.refuses("aenv-cache", "pin", "large")
    assert "unpin it first" in node.refuses("aenv-cache", "evict", "task/a")
    assert node.json("aenv-cache", "resize", "12MiB")["cache"]["bound_bytes"] == 12 * MIB
    restart_blockd(node)
    assert "more than the cache is sure to keep" in node.run("aenv-cache", "warm", "large").stderr
    assert node.cache_disk_use() <= 12 * MIB
    node.run("aenv-cache", "evict", "--all")
    assert fetched_by_reading(node, "task/a") == 0
    assert "task/a:default" in node.run("aenv-cache", "status").stdout

    node.run("aenv-cache", "unpin", "task/a")
    assert node.json("aenv-cache", "evict", "--all")["cache"]["used_bytes"] == 0
    assert 0 < node.json("aenv-cache", "warm", "--startup", "task/a")["bytes_fetched"] < MIB


def test_a_list_is_warmed_at_its_rate_with_progress_and_failures_are_named(node):
    listing = node.folder / "batch.txt"
    listing.write_text("# the next batch\r\n\r\ntask/a  # first\r\nmissing\r\ntask/b\r\n", encoding="utf-16")
    started = time.monotonic()
    flags = ["--from-file", listing, "--rate", "4MiB/s", "--progress", "json"]
    done = node.run("aenv-cache", "warm", *flags, check=False)
    assert time.monotonic() - started >= 2
    assert done.returncode == 1 and '"missing" does not exist' in done.stderr
    *progress, last = map(json.loads, done.stdout.splitlines())
    assert any(0 < line["bytes_fetched"] < line["bytes_planned"] for line in progress)
    assert (last["done"], last["failed"], last["failures"][0]["name"]) == (2, 1, "missing")

    for arguments, cause in [
        (["warm"], "required"),
        (["warm", "Task"], "not a valid name"),
        (["warm", "--prefix", "none/"], "no name starts with"),
        (["warm", "--from-file", node.folder / "none"], "cannot read"),
        (["warm", "task/a", "--rate", "0"], "not a rate"),
        (["evict", "--all", "task/a"], "cannot be used with"),
        (["resize", "lots"], "lots"),
        (["resize", "1MiB"], "8MiB"),
    ]:
        assert cause in node.refuses("aenv-cache", *arguments)


def test_reads_are_right_when_blockd_is_killed_while_it_fills_and_evicts(node, host):
    if not host["kernel"]:
        pytest.skip("this kernel cannot send FUSE requests again")
    device, disk, stop = attach(node, "large"), node.disk("large"), node.folder / "stop"
    # Processes, since a thread that waits for a dead blockd would hang this one's next fork.
    script = 'until [ -e "$3" ]; do cmp --ignore-initial="$4" "$1" "$2" || exit; done'
    (node.folder / "disk").write_bytes(disk)
    command = ["sh", "-c", script, "-", device, node.folder / "disk", stop]
    readers = [subprocess.Popen([*command, str(number * 5 * MIB)]) for number in range(8)]
    try:
        for _ in range(6):
            eventually(lambda: node.status()["cache"]["evictions"] > 4, "it evicts")
            time.sleep(random.random() / 10)
            restart_blockd(node)
    finally:
        stop.touch()
    assert [reader.wait(timeout=600) for reader in readers] == [0] * 8
    node.run("aenv-image", "detach", device)
    node.reset()
    assert node.cache_disk_use() <= 16 * MIB
    assert fetched_by_reading(node, "large") > 0


def test_the_cache_is_warm_after_a_crash_and_damage_to_it_is_only_a_miss(node):
    assert fetched_by_reading(node, "task/a") >= SIZES["task/a"]
    restart_blockd(node)
    assert fetched_by_reading(node, "task/a") == 0

    for path in (node.home / "blockd/cache").iterdir():
        path.write_bytes(os.urandom(path.stat().st_size))
    assert fetched_by_reading(node, "task/a") >= SIZES["task/a"]
    shutil.rmtree(node.home / "blockd/cache")
    fetched_by_reading(node, "large")
    assert fetched_by_reading(node, "task/a") > 0
    # Not exactly nothing: the cache is full now, and on a busy host a request may be sent twice and end late.
    assert fetched_by_reading(node, "task/a") < SIZES["task/a"] / 100


def test_blockd_restarts_without_the_store_after_a_layers_record_has_left_the_cache(node, images, host):
    if not host["kernel"]:
        pytest.skip("this kernel cannot send FUSE requests again")
    cold, warm, records = attach(node, "task/a"), attach(node, "task/b"), node.home / "blockd/records"
    eventually(lambda: len(list(records.glob("*"))) == 4, "both records and both locators are kept")
    node.run("aenv-cache", "evict", "--all")
    warm.read_bytes()
    with images.store_away():
        restart_blockd(node)
        assert warm.read_bytes() == node.disk("task/b")
        with pytest.raises(OSError, match="Input/output error"):
            cold.read_bytes()
        assert "cannot read the store" in node.refuses("aenv-cache", "warm", "task/a")
    assert cold.read_bytes() == node.disk("task/a")
    for device in [cold, warm]:
        node.run("aenv-image", "detach", device)
    eventually(lambda: not any(records.iterdir()), "nothing is kept for what is not in use")


@pytest.fixture
def small_disk(node):
    """Puts the cache and the deltas on a filesystem of 32 MiB, with a bound that it cannot hold."""
    node.env["AENV_CACHE_SIZE"] = "1GiB"
    folder = node.folder / "small"
    folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", folder], check=True)
    try:
        (node.home / "blockd").mkdir(parents=True, mode=0o700)
        for name in ["cache", "deltas"]:
            (folder / name).mkdir()
            (node.home / "blockd" / name).symlink_to(folder / name)
        yield folder
    finally:
        node.reset()
        subprocess.run(["umount", "--lazy", folder], check=True)


def test_on_a_full_disk_reads_go_on_and_the_cache_gives_way_to_writes(node, small_disk):
    device, model = attach(node, "large", "--writable"), bytearray(node.disk("large"))
    assert device.read_bytes() == model
    assert shutil.disk_usage(small_disk).free < 20 * MIB

    model[: 24 * MIB] = os.urandom(24 * MIB)
    with device.open("r+b") as disk:
        disk.write(model[: 24 * MIB])
        os.fsync(disk.fileno())
    assert device.read_bytes() == model

    # With nothing left to give, a write fails at the stall limit, and all that was written stays.
    with pytest.raises(OSError, match="Input/output error"), device.open("r+b") as disk:
        disk.seek(24 * MIB)
        disk.write(model[24 * MIB :])
        os.fsync(disk.fileno())
    assert device.read_bytes() == model
    log = (node.home / "blockd/log").read_text()
    assert "No space left" in log and len(log.splitlines()) < 40, log


def test_the_end_of_a_device_and_a_limit_on_devices_are_clear_refusals(node):
    device = attach(node, "task/a", "--writable")
    with device.open("r+b", buffering=0) as disk:
        assert os.pread(disk.fileno(), 4096, 64 * MIB) == b""
        with pytest.raises(OSError) as refusal:
            os.pwrite(disk.fileno(), b"x" * 4096, 64 * MIB)
        assert refusal.value.errno == errno.ENOSPC

    # Each writable device takes open files, so these are what limits them where ublk does not.
    pid = node.status()["pid"]
    limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (len(os.listdir(f"/proc/{pid}/fd")) + 12, limits[1]))
    attempts = (node.run("aenv-image", "attach", "task/a", "--writable", check=False) for _ in range(20))
    assert "Too many open files" in next(done for done in attempts if done.returncode).stderr
    resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)
    assert attach(node, "task/a", "--writable").read_bytes() == node.disk("task/a")
    assert len((node.home / "blockd/log").read_text().splitlines()) < 10


@pytest.mark.long
def test_a_trainer_controls_the_cache_over_http_and_a_second_node_starts_from_its_record(path):
    with Node(**path[1]) as first:
        first.run("aenv-server", "setup")
        first.start().for_sdk().await_blank()

        def post(action, **body):
            return first.http.post(f"/cache/{action}", json=body)

        def start(node):
            before = node.status()["store"]["requests"]
            sandbox = Sandbox.create(**PATIENT)
            sandbox.commands.run("python3 -c 'import json'", **PATIENT)
            requests = node.status()["store"]["requests"] - before
            return sandbox, requests

        assert post("evict", all=True).json()["cache"]["used_bytes"] == 0
        sandbox, unaided = start(first)
        sandbox.kill()
        [user] = first.http.get("/cache").json()["largest_users"]
        assert user["name"] == "base" and 0 < user["cached_bytes"] < user["total_bytes"] / 2
        copies = (first.home / "store/startup").glob
        eventually(lambda: len(list(copies("*/*.copy"))) == 2, "disk and memory are recorded")

        def has_settled():
            before = first.status()["startup_bytes_stored"]
            time.sleep(6)
            return first.status()["startup_bytes_stored"] == before

        eventually(has_settled, "the records have all that was read")

        with Node(AENV_STORE=first.store, **path[1]) as second:
            second.start().for_sdk().await_blank()
            assert start(second)[1] < unaided / 4

        post("evict", names=["base"])
        answers = [post("warm", names=["base"], startup=startup) for startup in [True, False]]
        part, rest = [json.loads(answer.text.splitlines()[-1]) for answer in answers]
        assert (part["event"], rest["event"]) == ("done", "done")
        assert MIB < part["bytes_fetched"] < rest["bytes_fetched"] / 4
        assert post("pin", prefixes=["ba"]).json()["bytes_fetched"] == 0
        assert [pin["name"] for pin in first.http.get("/cache").json()["pins"]] == ["base:default"]
        for answer, status, cause in [
            (post("resize", size="64MiB"), 409, "pins would take"),
            (post("evict", names=["base"]), 409, "unpin it first"),
            (post("pin", names=["missing"]), 404, "does not exist"),
            (post("warm", names=["Base"]), 400, "not a valid name"),
            (post("warm", name="base"), 400, "unknown field"),
            (post("evict"), 400, "give names or prefixes"),
            (post("resize", size=-1), 400, "-1"),
            (first.http.get("/cache", headers={"X-API-Key": "wrong"}), 401, "key is wrong"),
        ]:
            assert (answer.status_code, cause in answer.json()["message"]) == (status, True), answer.text
        assert post("unpin", names=["base"]).json()["done"] == 1
        assert post("resize", size=64 * MIB).json()["cache"]["bound_bytes"] == 64 * MIB
        assert first.cache_disk_use() <= 64 * MIB
