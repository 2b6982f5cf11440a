"""A node before and after a power cut. Arguments: `before` or `after`, its disk, and a folder to mount that on.

On the lab host the whole machine is cut off. Elsewhere only the disk is, and the caller gives it a mount namespace.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import uuid
from pathlib import Path

from e2b import Sandbox

from support import PATIENT
from support.disk import cut_off
from support.node import Node

phase, disk, mounted = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
is_lab = disk.is_block_device()


def mount(*arguments):
    subprocess.run(["mount", *arguments], check=True)


def before(node):
    node.run("aenv-server", "setup")
    node.start().for_sdk()
    running = Sandbox.create(**PATIENT)
    running.files.write("/dev/shm/kept", "in memory")
    durable, synced, resumed = running.fork(count=3, **PATIENT)
    snapshot = node.run("aenv", "snapshot", "create", running.sandbox_id, "--wait=durable").stdout.strip()
    node.run("aenv", "pause", durable.sandbox_id, "--wait=durable")
    mount("--bind", "-o", "ro", node.home / "store", node.home / "store")
    node.refuses("aenv", "pause", synced.sandbox_id, resumed.sandbox_id, "--wait=durable")
    ids = [it.sandbox_id for it in [running, durable, synced, resumed]]
    (mounted / "ids").write_text(json.dumps([*ids, snapshot]))
    os.sync()

    # Its pause is safe on the disk, and must not come back in place of this.
    resumed.connect(**PATIENT).files.write("/dev/shm/kept", "later")
    print("cutting", flush=True)
    running.pause(request_timeout=900)
    if is_lab:
        Path("/proc/sysrq-trigger").write_text("b")
    cut_off(mounted)
    for pid in node.processes():
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def after(node):
    if not is_lab:
        (mounted / "boot").write_text(f"{uuid.uuid4()}\n")
        mount("--bind", mounted / "boot", "/proc/sys/kernel/random/boot_id")
    running, durable, synced, resumed, snapshot = json.loads((mounted / "ids").read_text())
    with node:
        node.start().for_sdk()
        assert node.outcome(resumed)["reason"] == "node_lost"
        node.await_durable()
        # It was being paused, and that may just have been synced.
        outcome = node.outcome(running)
        assert (outcome["reason"] or outcome["state"], outcome["lastSnapshotID"]) in [
            ("node_lost", snapshot),
            ("paused", snapshot),
        ]
        survivors = [durable, synced] + [running] * (outcome["state"] == "paused")
        for sandbox in [Sandbox.create(snapshot, **PATIENT)] + [
            Sandbox.connect(it, **PATIENT) for it in survivors
        ]:
            assert sandbox.files.read("/dev/shm/kept") == "in memory"
            sandbox.kill()
        node.run("aenv-image", "fsck", "--deep")
        print("all is as promised; the one that was being paused is", outcome["reason"] or "paused")


mounted.mkdir(parents=True, exist_ok=True)
mount(disk, mounted)
(mounted / "node").mkdir(0o700, exist_ok=True)
{"before": before, "after": after}[phase](Node(mounted / "node"))
