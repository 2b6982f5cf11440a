"""Seeded kills, freezes and partitions of every part of a cluster. `make chaos-cluster` makes it long."""

import collections
import contextlib
import os
import random
import re
import signal
import threading
import time
from pathlib import Path

import pytest

from chaos.play import SEED, play
from chaos.worker import Worker
from support import cluster as clusters
from support import eventually

LEASE, GIVE_UP = 5, 10


class Careful(Worker):
    """In a cluster, only what is durable is safe."""

    safe_waits = ("durable",)
    snapshot_waits = ("?wait=durable",)


class Injector:
    def __init__(self, cluster):
        self.cluster, self.bed, self.random = cluster, cluster.bed, random.Random(SEED)
        self.done, self.deck = collections.Counter(), []

    def step(self):
        if not self.deck:
            self.deck = [self.kill_helper, self.kill_server, self.power_off, self.isolate, self.freeze]
            self.deck += [self.partition, self.partition, self.kill_all_helpers, self.drain]
            self.random.shuffle(self.deck)
        fault = self.deck.pop()
        print(time.strftime("%T"), fault.__name__, flush=True)
        self.done[fault.__name__] += 1
        fault()

    def victim(self):
        """Most often one that has sandboxes."""
        busy = [
            member for member in self.cluster.members if any((member.home / "server/sandboxes").iterdir())
        ]
        return self.random.choice(busy or self.cluster.members)

    def wait(self):
        """Too short to be noticed, or long enough to be away, or to be given up."""
        time.sleep(self.random.choice([1, LEASE + 3, LEASE + GIVE_UP + 10]))

    def restart(self, *parts):
        for part in parts:
            part.kill()
        self.wait()
        for part in parts:
            part.start()

    def kill_helper(self):
        self.restart(self.random.choice([self.bed.etcd, *self.bed.schedulers, *self.bed.gateways]))

    def kill_all_helpers(self):
        self.restart(*self.random.choice([self.bed.schedulers, [self.bed.etcd, *self.bed.schedulers]]))

    def kill_server(self):
        self.restart(self.victim().part)

    def power_off(self):
        part = self.victim().part
        part.power_off()
        self.restart(part)

    def isolate(self):
        part = self.victim().part
        part.cut_off()
        self.wait()
        part.reconnect()

    def partition(self):
        """One part from some others. A node may well keep the store, and go on writing to it."""
        part = self.random.choice([self.victim().part] * 3 + [*self.bed.schedulers, *self.bed.gateways])
        others = [it for it in self.bed.parts if it is not part]
        part.cut_off(*self.random.sample(others, self.random.randrange(len(others) // 2, len(others))))
        self.wait()
        part.reconnect()

    def freeze(self):
        member = self.victim()
        daemons = [pid for pid, name in member.processes().items() if name in {"aenv-server", "aenv-blockd"}]
        frozen = self.random.choice([daemons, daemons, [self.bed.schedulers[0].process.pid]])
        for sign in [signal.SIGSTOP, signal.SIGCONT]:
            for pid in frozen:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, sign)
            if sign == signal.SIGSTOP:
                self.wait()

    def drain(self):
        route = f"/nodes/{self.victim().part.name}/drain"
        for method in ["POST", "DELETE"]:
            eventually(
                lambda method=method: self.cluster.http.request(method, route).is_success, f"{method} {route}"
            )
            if method == "POST":
                self.wait()


def runners(cluster):
    """For each sandbox, the nodes whose record says that it runs, in a process that lives."""
    found = collections.defaultdict(dict)
    for member in cluster.members:
        for path in (member.home / "server/sandboxes").iterdir():
            with contextlib.suppress(OSError):
                pid = re.search(rb'"state":\{"running":.*?"pid":(\d+)', path.read_bytes())
                if pid and not path.suffix and Path(f"/proc/{int(pid[1])}/exe").readlink():
                    found[path.name][member.part.name] = int(pid[1])
    return found


@pytest.mark.long
def test_no_sandbox_has_two_owners_and_none_that_is_durable_is_lost(fallback):
    timing = {
        "AENV_LEASE_SECONDS": str(LEASE),
        "AENV_GIVE_UP_AFTER": f"{GIVE_UP}s",
        "AENV_DRAIN_SECONDS": "3",
    }
    with clusters.running(nodes=3, s3=True, **fallback, **timing) as cluster:
        urls = [gateway.url for gateway in cluster.bed.gateways]
        workers = [Careful(url, f"{SEED}-{number}", 300) for number, url in enumerate(urls)]
        injector, over, doubles, places = (
            Injector(cluster),
            threading.Event(),
            [],
            collections.defaultdict(set),
        )

        def watch():
            while not over.wait(0.2):
                found = runners(cluster)
                for sandbox, nodes in found.items():
                    places[sandbox] |= set(nodes)
                    # Looked at again, since it may have moved between the looks at two nodes.
                    if len(nodes) > 1 and runners(cluster).get(sandbox) == nodes:
                        doubles.append((sandbox, nodes))

        watcher, started = threading.Thread(target=watch), time.monotonic()
        watcher.start()
        try:
            play(workers, injector)
            for node in cluster.bed.nodes:
                cluster.bed.await_state(node, "ready")
            # A node that was given up just as it returned finds that out within three leases.
            time.sleep(3 * LEASE + 2)
            for worker in workers:
                worker.audit()
        finally:
            over.set()
            watcher.join()
            done = sum((worker.done for worker in workers), collections.Counter())
            ends = collections.Counter(end["reason"] for worker in workers for end in worker.ends)
            moved = sum(len(nodes) > 1 for nodes in places.values())
            print(f"seed {SEED}, {time.monotonic() - started:.0f} s; {moved} sandboxes ran on several nodes")
            for counts, what in [(done, "operations"), (injector.done, "faults"), (ends, "sandboxes ended")]:
                print(f"{counts.total()} {what}: {dict(counts)}")
        assert doubles == []
        assert set(ends) <= {"node_lost"}
        cluster.run("aenv-image", "gc")
        for worker in workers:
            for member in list(worker.members):
                worker.check(member)
        cluster.run("aenv-image", "fsck", "--deep")
        cluster.clear()
