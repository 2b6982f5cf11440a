"""The promises of docs/guarantees.md under faults. `make chaos` makes it long, by the AENV_CHAOS_* variables."""

import collections
import os
import time
from pathlib import Path

from chaos.faults import Injector
from chaos.play import SEED, play
from chaos.store import breakable
from chaos.worker import Worker
from support import eventually
from support.disk import small_disk
from support.node import SPARES, Node
from support.s3 import minio

WORKERS = 2


def assert_nothing_leaked(node):
    node.assert_idle()
    [pool] = (
        link.name for link in Path("/run/aenv/pools").iterdir() if link.resolve().is_relative_to(node.home)
    )
    eventually(lambda: len(node.slots()) == SPARES, "there are only spares")
    for hierarchy in [
        *Path("/sys/fs/cgroup").glob(f"aenv-{pool}"),
        *Path("/sys/fs/cgroup").glob(f"*/aenv-{pool}"),
    ]:
        eventually(
            lambda at=hierarchy: {path.name for path in at.iterdir() if path.is_dir()} == node.slots(),
            "each cgroup has a slot",
        )
    held = {os.path.realpath(fd) for fd in Path(f"/proc/{node.server.pid}/fd").iterdir()}
    assert len([it for it in held if "net:[" in it]) <= SPARES


def test_no_fault_breaks_a_promise(path):
    name, settings = path
    # Everything is slow on a host that is itself emulated.
    stall, hang, patience = (20, 20, 300) if name == "fallback" else (90, 120, 1200)
    devices = set(Path("/dev").glob("ublk[bc]*"))
    with minio() as s3, breakable(s3["AWS_ENDPOINT_URL"], SEED) as store, small_disk(4) as disk:
        (disk / "node").mkdir(0o700)
        limits = {
            "AENV_STALL_SECONDS": str(stall),
            "AENV_HANG_SECONDS": str(hang),
            "AENV_CACHE_SIZE": "128MiB",
        }
        with Node(disk / "node", **settings, **limits, **s3 | {"AWS_ENDPOINT_URL": store.url}) as node:
            node.env["AENV_START_SECONDS"] = str(patience // 3)
            node.run("aenv-server", "setup", env=s3)
            node.start().await_blank()
            workers = [Worker(node.url, f"{SEED}-{number}", patience) for number in range(WORKERS)]
            injector, started = Injector(node, disk, store, SEED, stall), time.monotonic()
            try:
                play(workers, injector)
            finally:
                store.mode = None
                injector.finish()
                done = sum((worker.done for worker in workers), collections.Counter())
                ends = collections.Counter(end["reason"] for worker in workers for end in worker.ends)
                print(f"{name}, seed {SEED}, {time.monotonic() - started:.0f} s")
                for counts, what in [
                    (done, "operations"),
                    (injector.done, "faults"),
                    (ends, "sandboxes ended"),
                ]:
                    print(f"{counts.total()} {what}: {dict(counts)}")

            assert node.cache_disk_use() <= 128 << 20
            node.await_durable()
            node.run("aenv-image", "gc")
            node.run("aenv-cache", "evict", "--all")
            for worker in workers:
                worker.audit()
            ends = collections.Counter(end["reason"] for worker in workers for end in worker.ends)
            assert ends.pop("vmm_crash", 0) + ends.pop("node_lost", 0) <= injector.vmms_hit
            assert set(ends) <= ({"storage_fault"} if injector.done["long_outage"] else set())

            node.run("aenv-image", "fsck", "--deep", env=s3)
            for worker in workers:
                node.run("aenv", "job", "delete", f"worker={worker.name}")
            assert_nothing_leaked(node)
    assert set(Path("/dev").glob("ublk[bc]*")) <= devices or name == "fallback"
