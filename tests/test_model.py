"""Real VMs through seeded sequences of writes, snapshots, forks, rollbacks, pauses and deletions, against a model.

AENV_TEST_SEEDS and AENV_TEST_STEPS make it longer.
"""

import copy
import hashlib
import os
import random
import threading
from dataclasses import dataclass, field

import pytest
from e2b import Sandbox

from support import PATIENT
from support.node import Node

DISK, MEMORY = "/var/tmp/model", "/dev/shm"
MOST_SANDBOXES = 3
FILE_SIZE = 300_000


@dataclass
class State:
    files: dict = field(default_factory=dict)

    def without_memory(self):
        return State({path: content for path, content in self.files.items() if path.startswith(DISK)})


@dataclass
class Member:
    sandbox: Sandbox
    state: State
    # The snapshots that it may go back to.
    past: list = field(default_factory=list)
    paused: bool = False


class World:
    def __init__(self, node, seed):
        self.node, self.random = node, random.Random(seed)
        self.members, self.snapshots = [], {}

    def running(self):
        member = self.random.choice(self.members)
        if member.paused:
            member.sandbox.connect(**PATIENT)
            member.paused = False
            self.check(member)
        return member

    def check(self, member):
        # From the disk itself, and not from the guest's cache of it.
        script = f"sync; echo 3 >/proc/sys/vm/drop_caches; mkdir -p {DISK}; find {DISK} {MEMORY} -type f | xargs -r md5sum"
        lines = member.sandbox.commands.run(script, user="root", **PATIENT).stdout.splitlines()
        expected = {path: hashlib.md5(content).hexdigest() for path, content in member.state.files.items()}
        assert {path: digest for digest, path in map(str.split, lines)} == expected

    def write(self):
        member = self.running()
        path = f"{self.random.choice([DISK, MEMORY])}/{self.random.randrange(3)}"
        files, kind = (
            member.state.files,
            self.random.choice(["new", "new", "patch", "zero", "copy", "remove"]),
        )
        if path not in files or kind == "new":
            files[path] = self.random.randbytes(self.random.randrange(1, FILE_SIZE))
            member.sandbox.files.write(path, files[path], user="root", request_timeout=900)
            return
        start = self.random.randrange(len(files[path]))
        length = min(self.random.randrange(1, 20_000), len(files[path]) - start)
        if kind == "copy":
            target = f"{MEMORY if path.startswith(DISK) else DISK}/copy"
            files[target], command = files[path], f"cp {path} {target}"
        elif kind == "remove":
            del files[path]
            command = f"rm {path}"
        else:
            byte = 0 if kind == "zero" else self.random.randrange(1, 256)
            files[path] = files[path][:start] + bytes([byte]) * length + files[path][start + length :]
            source = f"head -c {length} /dev/zero | tr '\\0' '\\{byte:03o}'"
            command = f"{source} | dd of={path} seek={start} oflag=seek_bytes conv=notrunc status=none"
        member.sandbox.commands.run(f"mkdir -p {DISK}; {command}", user="root", **PATIENT)

    def snapshot(self):
        member, memory = self.running(), self.random.random() < 0.7
        query = self.random.choice(["", "?wait=durable"])
        taken = self.node.http.post(
            f"/sandboxes/{member.sandbox.sandbox_id}/snapshots{query}", json={"memory": memory}
        )
        snapshot = taken.raise_for_status().json()["snapshotID"]
        self.snapshots[snapshot] = copy.deepcopy(member.state if memory else member.state.without_memory())
        member.past.append(snapshot)

    def fork(self):
        member = self.random.choice(self.members)
        [child] = member.sandbox.fork(request_timeout=900)
        self.add(Member(child, copy.deepcopy(member.state), list(member.past)))

    def start(self):
        template = self.random.choice(list(self.snapshots) or ["base"])
        self.add(
            Member(Sandbox.create(template, **PATIENT), copy.deepcopy(self.snapshots.get(template, State())))
        )

    def add(self, member):
        self.check(member)
        self.members.append(member)
        if len(self.members) > MOST_SANDBOXES:
            assert self.members.pop(self.random.randrange(len(self.members))).sandbox.kill()

    def rollback(self):
        member = self.random.choice(self.members)
        if past := [snapshot for snapshot in member.past if snapshot in self.snapshots]:
            snapshot = self.random.choice(past)
            self.node.run("aenv", "rollback", member.sandbox.sandbox_id, snapshot)
            member.state, member.paused = copy.deepcopy(self.snapshots[snapshot]), False
            self.check(member)

    def pause(self):
        member, memory = self.running(), self.random.random() < 0.85
        query = self.random.choice(["", "?wait=captured", "?wait=durable"])
        self.node.http.post(
            f"/sandboxes/{member.sandbox.sandbox_id}/pause{query}", json={"memory": memory}
        ).raise_for_status()
        member.state, member.paused = member.state if memory else member.state.without_memory(), True

    def delete(self):
        if self.snapshots:
            snapshot = self.random.choice(list(self.snapshots))
            assert Sandbox.delete_snapshot(snapshot)
            del self.snapshots[snapshot]

    def evict(self):
        self.node.run("aenv-cache", "evict", "--all")

    def play(self, steps):
        actions = {
            self.write: 8,
            self.snapshot: 4,
            self.pause: 3,
            self.rollback: 2,
            self.fork: 1,
            self.start: 1,
            self.delete: 1,
            self.evict: 1,
        }
        self.start()
        for action in self.random.choices(list(actions), list(actions.values()), k=steps):
            print(action.__name__)
            action()

    def check_survivors(self):
        self.evict()
        for member in self.members:
            member.sandbox.connect(**PATIENT)
            self.check(member)
            member.sandbox.kill()
        for snapshot, state in self.snapshots.items():
            with Sandbox.create(snapshot, **PATIENT) as sandbox:
                self.check(Member(sandbox, state))
            Sandbox.delete_snapshot(snapshot)


@pytest.mark.parametrize("seed", range(int(os.environ.get("AENV_TEST_SEEDS", "1"))))
def test_every_survivor_holds_what_the_model_says(path, seed):
    name, settings = path
    with Node(**settings) as node:
        node.run("aenv-server", "setup")
        node.start().for_sdk()
        world, done, collections = World(node, seed), threading.Event(), []

        def collect():
            while not done.is_set():
                collections.append(node.run("aenv-image", "gc", check=False))

        collector = threading.Thread(target=collect)
        collector.start()
        try:
            world.play(int(os.environ.get("AENV_TEST_STEPS", "24" if name == "fallback" else "12")))
        finally:
            done.set()
            collector.join()
        assert [it.stderr for it in collections if it.returncode] == []
        node.run("aenv-image", "fsck", "--deep")
        world.check_survivors()
        node.assert_idle()
