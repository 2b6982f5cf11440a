"""The whole job, on both paths and both stores: import, start lazily, pause, resume, fork and kill."""

import contextlib
import hashlib
import os
import stat
import subprocess
import time
from pathlib import Path

import pytest
from e2b import Sandbox, SandboxState

from main_job import COUNTER, ask_counter
from support import MIB, PATIENT, eventually
from support.layers import debian_python
from support.node import SPARES, Node
from support.s3 import minio

CACHE_BOUND = 64 * MIB
PAYLOAD_SIZE = 4 * MIB


@pytest.fixture(params=["folder", "s3"])
def store_settings(request):
    with minio() if request.param == "s3" else contextlib.nullcontext({}) as settings:
        yield settings


def ublk_devices():
    return set(Path("/dev").glob("ublk[bc][0-9]*"))


def occupied_namespaces():
    found = set()
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            found.add((process / "ns/net").readlink())
    return found


def assert_runs_on(path, node):
    [pid] = node.vmms()
    process = Path(f"/proc/{pid}")
    [disk] = node.status()["attachments"][0]["disks"]
    assert "Uid:\t0" not in (process / "status").read_text()
    assert (process / "ns/net").readlink() != Path("/proc/self/ns/net").readlink()
    if path == "fallback":
        assert node.processes()[pid].startswith("qemu")
        assert Path(disk).is_relative_to(node.home) and stat.S_ISREG(os.stat(disk).st_mode)
        return
    assert node.processes()[pid] == "firecracker"
    assert not (process / "root/etc").exists(), "it is not in a jail"
    [memory] = [line for line in (process / "mounts").read_text().splitlines() if " /memory " in line]
    assert memory.split()[3].startswith("ro,"), "it shares that file's pages with other guests"
    assert disk.startswith("/dev/ublkb")
    assert os.stat(disk).st_rdev in {fd.stat().st_rdev for fd in (process / "fd").iterdir()}


def pause_and_measure(node, sandbox):
    """Returns how many bytes the pause added to the store."""
    node.await_durable()
    before = node.status()["store"]["bytes_stored"]
    assert sandbox.pause()
    node.http.get(f"/sandboxes/{sandbox.sandbox_id}?wait=captured").raise_for_status()
    assert node.vmms() == [], "a pause ends the VMM"
    assert node.status()["attachments"] == []
    node.await_durable()
    return node.status()["store"]["bytes_stored"] - before


def test_main_job(path, store_settings):
    path, settings = path
    devices_before = ublk_devices()
    with Node(AENV_CACHE_SIZE=f"{CACHE_BOUND}B", **settings, **store_settings) as node:
        node.run("aenv-server", "setup")
        image = node.json("aenv-image", "import", f"oci:{debian_python()}:latest", "--name", "team/py:1")
        assert [layer["reused"] for layer in image["layers"]] == [False] * 3
        # The same files are in `base`, though no layer is.
        assert image["bytes_deduplicated"] > image["bytes_written"] / 2

        node.start().await_blank()
        node.empty_cache()
        node.start().for_sdk().await_blank()
        assert "made a blank" not in node.log.read_text(), "the stored blank is used, and nothing boots"
        assert node.status()["cache"]["used_bytes"] == 0

        sandbox = Sandbox.create("team/py:1", **PATIENT)
        assert_runs_on(path, node)
        # Held open, or another test's VM could get a namespace with the same number.
        held = os.open(f"/proc/{node.vmms()[0]}/ns/net", os.O_RDONLY)
        namespace = Path(f"/proc/self/fd/{held}").readlink()

        # The second line is printed only once the first has been received.
        script = "import sys; print('first', flush=True); print(input())"
        talker = sandbox.commands.run(f'python3 -c "{script}"', background=True, stdin=True, **PATIENT)
        heard = []

        def answer(text):
            heard.append(text)
            if "".join(heard) == "first\n":
                talker.send_stdin("second\n")

        assert talker.wait(on_stdout=answer).stdout == "first\nsecond\n"
        assert sandbox.commands.run("python3 hello.py", **PATIENT).stdout.startswith("hello from Python 3")
        assert not sandbox.files.exists("/etc/motd"), "the top layer deletes it"
        cold_bytes = node.status()["store"]["bytes_fetched"]
        assert 0 < cold_bytes < 30 * MIB, "the image alone is stored in over 100 MiB"

        sandbox.files.write("/data/counter.py", COUNTER)
        make_payload = f"dd if=/dev/urandom of=/data/payload bs=64k count={PAYLOAD_SIZE >> 16}"
        digest = sandbox.commands.run(f"{make_payload}; sha256sum </data/payload", **PATIENT).stdout.strip()
        counter = sandbox.commands.run("sync; exec python3 /data/counter.py", background=True, timeout=0)
        counter.disconnect()
        secret, count = ask_counter(sandbox)

        # Of a 64 GiB disk and 1 GiB of memory: the payload, and the pages that the commands changed.
        first_pause = pause_and_measure(node, sandbox)
        assert PAYLOAD_SIZE < first_pause < PAYLOAD_SIZE + 8 * MIB
        assert sandbox.get_info().state == SandboxState.PAUSED
        sandbox = Sandbox.connect(sandbox.sandbox_id, **PATIENT)
        second_pause = pause_and_measure(node, sandbox)
        assert 0 < second_pause < 2 * MIB

        # Nothing but the store and the sandbox's record is needed to bring it back.
        node.empty_cache()
        node.start()
        sandbox = Sandbox.connect(sandbox.sandbox_id, **PATIENT)
        asked = time.time()
        assert asked - 10 < int(sandbox.commands.run("date +%s", **PATIENT).stdout) < time.time() + 1
        payload = sandbox.files.read("/data/payload", format="bytes")
        assert digest.startswith(hashlib.sha256(payload).hexdigest())
        assert counter.pid in [process.pid for process in sandbox.commands.list()]
        eventually(lambda: ask_counter(sandbox)[1] > count, "the counter goes on")
        assert ask_counter(sandbox)[0] == secret

        children = sandbox.fork(count=3)
        assert [type(child) for child in children] == [Sandbox] * 3
        family = [sandbox, *children]
        assert len(node.vmms()) == 4
        for number, member in enumerate(family):
            member.files.write("/data/mine", str(number))
        identities = set()
        for number, member in enumerate(family):
            report = "cat /data/mine; echo; hostname; sha256sum </data/payload; od -An -N16 -tx8 /dev/urandom"
            *seen, random = member.commands.run(report, **PATIENT).stdout.splitlines()
            assert seen == [str(number), member.sandbox_id, digest]
            assert ask_counter(member)[0] == secret
            identities.add(random)
        assert len(identities) == 4

        # A child outlives its parent, also through a pause.
        assert sandbox.kill()
        assert children[0].pause()
        assert Sandbox.connect(children[0].sandbox_id, **PATIENT).files.read("/data/mine") == "1"

        # More than the cache holds passes through it, while the children run.
        device = node.run("aenv-image", "attach", "team/py:1").stdout.removesuffix("\n")
        subprocess.run(["debugfs", "-R", f"rdump /usr/bin {node.folder}", device], check=True)
        node.run("aenv-image", "detach", device)
        from_disk = "dd if=/data/payload bs=1M iflag=direct | sha256sum"
        assert children[0].commands.run(from_disk, **PATIENT).stdout.strip() == digest
        assert node.status()["cache"]["evictions"] > 0
        assert node.cache_disk_use() <= CACHE_BOUND

        assert all(child.kill() for child in children)
        node.assert_idle()
        eventually(lambda: len(ublk_devices() - devices_before) <= 2 * SPARES, "only spare devices are left")
        assert namespace not in occupied_namespaces()
        os.close(held)
        print(
            f"{path}: cold start fetched {cold_bytes} bytes; pauses stored {first_pause} and {second_pause}"
        )
    eventually(lambda: ublk_devices() == devices_before, "the ublk devices are gone")
