"""One function for each figure of captures. Contenders take turns, so that a noisy host treats them alike."""

import time
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass

from report import MB, Times, at_least, at_most, percentile

from . import bare
from .node import Node, Sandbox

# Every page differs from every other, without waiting for 500 MB from an emulated random generator.
TOUCH_AND_FREE = """python3 -c 'import os
pages = bytearray(os.urandom(1 << 20)) * 477
for at in range(8): pages[at::4096] = os.urandom(len(pages) // 4096)'"""


def random_file(path: str, mib: int) -> str:
    return f"head -c {mib}M /dev/urandom >{path}"


@dataclass
class Bench:
    node: Node
    bare_vm: Callable[[], closing[bare.Vm]]
    counts: Namespace


def pause(bench: Bench) -> None:
    """Pause with 64 MiB dirty"""
    times, dirty = Times(), random_file("/dev/shm/dirty", 64)
    for _ in range(bench.counts.rounds):
        with bench.bare_vm() as vm:
            vm.restore()
            vm.run(dirty)
            with times.of("bare save"):
                vm.save_changes()
        with bench.node.create() as sandbox:
            sandbox.run(dirty)
            times.add("pause", sandbox.capture("pause"))
    times.show()
    times.compare("pause: reply", "bare save", 0.5)
    times.compare("pause: captured", "bare save", 1.25)


def freed(bench: Bench) -> None:
    """The first snapshot of a guest, the moment that it has touched and freed 500 MB"""
    times = Times()
    for _ in range(bench.counts.rounds):
        for name, script in [("idle", "true"), ("freed", TOUCH_AND_FREE)]:
            with bench.node.create() as sandbox:
                sandbox.run(script)
                times.add(name, sandbox.capture("snapshots"))
    times.show()
    times.compare("freed: frozen", "idle: frozen", 2)


def writes(bench: Bench) -> None:
    """A snapshot after writes to the disk"""
    times, large = Times(), bench.counts.written_mib
    for _ in range(bench.counts.heavy_rounds):
        for kind, flag in [("direct", "oflag=direct"), ("buffered", "")]:
            for mib in [1, large]:
                with bench.node.create() as sandbox:
                    sandbox.run(f"dd if=/dev/urandom of=/written bs=1M count={mib} iflag=fullblock {flag}")
                    times.add(f"{mib} MiB {kind}", sandbox.capture("snapshots"))
    times.show()
    times.compare(f"{large} MiB direct: frozen", "1 MiB direct: frozen", 1.25)


def steps(bench: Bench) -> None:
    """A snapshot after each step that edits a file and runs Python"""
    node, times, count = bench.node, Times(), bench.counts.steps
    edit = "echo \"values.append('$(head -c 600 /dev/urandom | base64 -w0)')\" >>/work.py"
    with node.create() as sandbox:
        sandbox.run("echo 'import json; values = []' >/work.py")
        before = node.stored_bytes()
        for _ in range(count):
            sandbox.run(f"{edit}; python3 /work.py")
            times.add("step", sandbox.capture("snapshots"))
        growth = node.stored_bytes() - before
    times.show()
    at_most(f"mean growth of the store in MB, over {count} steps", growth / count / MB, 2)


def file(bench: Bench) -> None:
    """A snapshot after writing a random file of 256 MiB through the page cache, and syncing it"""
    node, times = bench.node, Times()
    with node.create() as sandbox:
        before = node.stored_bytes()
        sandbox.run(random_file("/file", 256) + "; sync")
        times.add("file", sandbox.capture("snapshots"))
        growth = node.stored_bytes() - before
    times.show()
    at_most("growth of the store / the file", growth / (256 << 20), 1.3)


def cycles(bench: Bench) -> None:
    """Pauses and resumes, with new data in memory and on disk before each"""
    node, times, count = bench.node, Times(), bench.counts.cycles
    window = max(1, min(20, count // 4))
    memory: dict[str, list[dict[str, int]]] = {"first": [], "last": []}
    with node.create() as sandbox:
        # The files are all there from the start, so that the guest holds as much at the end.
        churn = [f"{random_file(f'/dev/shm/{n}', 1)}; {random_file(f'/churn{n}', 1)}; sync" for n in range(4)]
        sandbox.run("; ".join(churn))
        for cycle in range(count):
            part = "first" if cycle < window else "last" if cycle >= count - window else "between"
            sandbox.run(churn[cycle % len(churn)])
            sandbox.post("pause?wait=captured")
            with times.of(f"{part}: resume"):
                sandbox.resume()
                sandbox.run("true")
            with times.of(f"{part}: command"):
                sandbox.run("cat /dev/shm/? /churn? | md5sum")
            if part != "between":
                memory[part].append(node.memory_use())
    times.show()
    times.compare("last: resume", "first: resume", 1.2)
    times.compare("last: command", "first: command", 1.2)
    for part, uses in memory.items():
        sizes = {kind: percentile([use[kind] for use in uses], 50) / MB for kind in uses[0]}
        print(f"  {part}, MB:", ", ".join(f"{kind} {size:.0f}" for kind, size in sizes.items()))
    first, last = (percentile([sum(use.values()) for use in uses], 50) / MB for uses in memory.values())
    at_most(f"host memory after {count} cycles, {last:.0f} MB / {first:.0f} MB", last / first, 1.2)


def forks(bench: Bench) -> None:
    """Forks from one running guest, until a command has answered in each"""
    times, count = Times(), bench.counts.forks
    for _ in range(bench.counts.heavy_rounds):
        with ExitStack() as vms, ThreadPoolExecutor(count) as pool:
            parent, *children = (vms.enter_context(bench.bare_vm()) for _ in range(count + 1))
            parent.restore()
            with times.of(f"bare snapshot and {count} restores"):
                parent.save_changes()
                list(pool.map(lambda vm: vm.restore(), children))
        with ExitStack() as vms, ThreadPoolExecutor(count) as pool:
            sandbox = vms.enter_context(bench.node.create())
            sandbox.run("true")
            with times.of(f"{count} forks"):
                list(pool.map(lambda child: child.run("true"), map(vms.enter_context, sandbox.fork(count))))
    times.show()
    times.compare(f"{count} forks", f"bare snapshot and {count} restores", 1.25)


def density(bench: Bench) -> None:
    """Running guests of 1 GiB that have each touched and freed 500 MB"""
    node, sandboxes = bench.node, list[Sandbox]()

    def measure(name: str, target: float) -> None:
        time.sleep(bench.counts.settle_seconds)
        use = node.memory_use()
        print(
            f"  {name}, MB a guest:",
            ", ".join(f"{kind} {size / count / MB:.1f}" for kind, size in use.items()),
        )
        used = sum(use.values()) - use["emulator"]
        at_least(
            f"configured / used, {count} guests at {used / count / MB:.1f} MB",
            count * (1 << 30) / used,
            target,
        )

    with ExitStack() as running:
        count = bench.counts.guests or (30 if node.vmm() == "QEMU" else 8)
        for _ in range(count):
            sandboxes.append(running.enter_context(node.create()))
            sandboxes[-1].run(TOUCH_AND_FREE)
        measure("running", 20)
        for sandbox in sandboxes:
            sandbox.post("pause?wait=captured")
            sandbox.resume()
            sandbox.run("true")
        node.stored_bytes()
        measure("after a pause and a resume", 12)


CAPTURES = [density, cycles, freed, steps, file, writes, pause, forks]
