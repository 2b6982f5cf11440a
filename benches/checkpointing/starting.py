"""One function for each figure of starts."""

import gzip
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path

import slow_store
from report import Samples, Times, figure

from . import bare
from .kernel import await_idle_cpus
from .node import ASSETS, Log, Node
from .rows import Bench

STORE_BYTES_PER_SECOND = 100e6
PEER = "download, unpack, mke2fs and boot"
ON_NEW_PAGES = "bare restore of a new memory file"
SECONDS = {"ns": 1e-9, "µs": 1e-6, "ms": 1e-3, "s": 1}


@contextmanager
def alone(times: Times, name: str) -> Iterator[None]:
    await_idle_cpus()
    with times.of(name):
        yield


@contextmanager
def on_new_pages(bench: Bench) -> Iterator[bare.Vm]:
    """A bare VM whose memory is cached, but in pages that no VM has run in. An emulated host must translate its code anew."""
    with bench.bare_vm() as like, tempfile.TemporaryDirectory(dir=like.files.folder) as folder:
        files = replace(like.files, folder=Path(folder))
        files.disk.symlink_to(like.files.disk)
        files.state.symlink_to(like.files.state)
        subprocess.run(["cp", "--reflink=never", like.files.memory, files.memory], check=True)
        with closing(type(like)(files)) as vm:
            yield vm


def starts(bench: Bench) -> None:
    """Create and resume with a warm cache, each until a command has answered"""
    node, times = bench.node, Times()
    with node.create() as sandbox:
        sandbox.run("true")
        snapshot = sandbox.post("snapshots?wait=durable")["snapshotID"]
        sandbox.post("pause?wait=durable")
        # The first round warms the caches.
        for kept in [Times(), *[times] * bench.counts.rounds]:
            with bench.bare_vm() as vm, alone(kept, "bare restore"):
                vm.restore()
            with on_new_pages(bench) as vm, alone(kept, ON_NEW_PAGES):
                vm.restore()
            with ExitStack() as created, alone(kept, "create from an image"):
                created.enter_context(node.create("base")).run("true")
            with ExitStack() as created:
                with alone(kept, "create from a snapshot"):
                    young = created.enter_context(node.create(snapshot))
                    young.run("true")
                # Until now it has shared its template's memory file, so it needs a new one.
                young.post("pause?wait=durable")
                with alone(kept, "first resume"):
                    young.resume()
                    young.run("true")
            with alone(kept, "resume"):
                sandbox.resume()
                sandbox.run("true")
            sandbox.post("pause?wait=durable")
    times.show()
    for name in ["create from a snapshot", "resume", "first resume"]:
        times.compare(name, "bare restore", 1.25)
    figure(f"first resume / {ON_NEW_PAGES}", times.ratio("first resume", ON_NEW_PAGES))
    times.compare("create from an image", "create from a snapshot", 2)


def stages_in(log: Log) -> dict[str, float]:
    """The seconds of each stage that the server has ended since."""
    ends = re.findall(r"(\w+): close time.busy=([\d.]+)(\S+) time.idle=([\d.]+)(\S+)", log.text())
    return {
        name: float(busy) * SECONDS[unit] + float(idle) * SECONDS[idle_unit]
        for name, busy, unit, idle, idle_unit in ends
    }


def share(bench: Bench) -> None:
    """aenv's own part of a start: all from the request to its answer, but the VMM's load and the guest"""
    node, times = bench.node, Times()

    def add(name: str, log: Log) -> None:
        stages = stages_in(log)
        times.add(name, stages | {"aenv's own": times.samples[name][-1] - stages["load"] - stages["guest"]})

    with node.create() as sandbox:
        snapshot = sandbox.post("snapshots?wait=durable")["snapshotID"]
        for _ in range(bench.counts.rounds):
            sandbox.post("pause?wait=durable")
            with bench.bare_vm() as vm, alone(times, "bare spawn and load"):
                vm.load()
            with alone(times, "create"):
                log = Log(node.log)
                created = node.create(snapshot)
            with created:
                add("create", log)
            with alone(times, "resume"):
                log = Log(node.log)
                sandbox.resume()
            add("resume", log)
    times.show()
    for name in ["create", "resume"]:
        times.compare(f"{name}: aenv's own", "bare spawn and load", 0.2)


def crowd(bench: Bench) -> None:
    """Many creates from one snapshot at once, until a command has answered in each"""
    node, times, count = bench.node, Times(), bench.counts.crowd
    with node.create() as sandbox:
        sandbox.run("true")
        snapshot = sandbox.post("snapshots?wait=durable")["snapshotID"]
    for _ in range(bench.counts.heavy_rounds):
        with ExitStack() as stack, ThreadPoolExecutor(count) as pool:
            vms = [stack.enter_context(bench.bare_vm()) for _ in range(count)]
            with times.of(f"{count} bare restores"):
                list(pool.map(lambda vm: vm.restore(), vms))
        with ExitStack() as stack, ThreadPoolExecutor(count) as pool, times.of(f"{count} creates"):
            list(
                pool.map(lambda into: into.enter_context(node.create(snapshot)).run("true"), [stack] * count)
            )
    times.show()
    times.compare(f"{count} creates", f"{count} bare restores", 1.25)


def cold(bench: Bench) -> None:
    """An image that never ran, on a store that is 20 ms away and gives 100 MB a second, until a command has answered"""
    times = Times()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="aenv-bench-", dir="/var/tmp")))
        store = stack.enter_context(slow_store.start(folder / "minio", rate=STORE_BYTES_PER_SECOND))
        with (ASSETS / "base-v1/rootfs.tar").open("rb") as tar, gzip.open(folder / "layer", "wb", 6) as layer:
            shutil.copyfileobj(tar, layer)
        store.curl("--upload-file", folder / "layer", f"{store.direct_url}/bench/layer")
        node = Node(bench.node.programs, folder)
        node.env |= store.settings()
        stack.enter_context(node.serving())

        for _ in range(bench.counts.heavy_rounds):
            with bench.bare_vm() as like, tempfile.TemporaryDirectory(dir=folder) as work:
                # As the shared files are, but for a disk and a memory of its own.
                files, tree = replace(like.files, folder=Path(work)), Path(work, "tree")
                tree.mkdir()
                with closing(type(like)(files)) as vm, times.of(PEER):
                    store.curl("--output", f"{work}/layer", f"{store.slow_url}/bench/layer")
                    subprocess.run(["tar", "-xzf", f"{work}/layer", "-C", tree], check=True)
                    subprocess.run(
                        ["mke2fs", "-q", "-t", "ext4", "-d", tree, files.disk, "2G"],
                        check=True,
                        capture_output=True,
                    )
                    vm.boot()
                    vm.init()
                    vm.run("true")
            os.sync()
            # The node keeps its blank, as the peer has its kernel. Nothing says what a start of the image reads.
            shutil.rmtree(folder / "minio/data/bench/aenv/startup", ignore_errors=True)
            node.run("aenv-cache", "evict", "base")
            with ExitStack() as created, times.of("create"):
                created.enter_context(node.create()).run("true")
    times.show()
    times.compare("create", PEER, 0.2)


def requests(bench: Bench) -> None:
    """What each step of a sandbox's life asks of S3, on a node that has run its image before"""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="aenv-bench-", dir="/var/tmp")))
        store, node = (
            stack.enter_context(slow_store.start(folder / "minio", delay=0)),
            Node(bench.node.programs, folder),
        )
        node.env |= store.settings()
        stack.enter_context(node.serving())
        counts = Samples("requests")

        def count(step: str) -> None:
            methods = [request.method for request in store.take().log]
            reads = sum(method in {"GET", "HEAD"} for method in methods)
            counts.samples[f"{step}: reads"].append(reads)
            counts.samples[f"{step}: writes and deletions"].append(len(methods) - reads)

        for _ in range(bench.counts.heavy_rounds + 2):
            store.take()
            with node.create() as sandbox:
                sandbox.run("python3 -c 'import json'")
                count("create")
                for step in ["snapshots", "pause"]:
                    sandbox.run("python3 -c 'import json'; head -c 600 /dev/urandom >>/work")
                    sandbox.post(f"{step}?wait=durable")
                    count(step)
                sandbox.resume()
                sandbox.run("true")
                count("resume")
            count("kill")
    counts.show()
