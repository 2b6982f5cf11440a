"""One trainer, with sandboxes and snapshots of its own, and a model of what each must hold."""

import collections
import hashlib
import random
from dataclasses import dataclass, field

from .client import Client, Ended

ON_DISK, IN_MEMORY = ["/chaos0", "/chaos1"], ["/dev/shm/0", "/dev/shm/1"]
MOST_SANDBOXES, MOST_SNAPSHOTS = 2, 4
LIFETIME = {"timeout": 86400}


@dataclass
class Member:
    id: str
    token: str
    files: dict
    # The snapshots that it may go back to.
    past: list = field(default_factory=list)
    paused: bool = False
    # Its pause was said to be safe enough, so no fault here may end it.
    safe: bool = False


def on_disk(files):
    return {path: content for path, content in files.items() if path in ON_DISK}


class Worker:
    # The pauses that no fault may lose, and how snapshots are asked for.
    safe_waits = ("captured", "durable")
    snapshot_waits = ("", "", "?wait=durable")

    def __init__(self, url, seed, patience):
        self.client, self.random, self.name = Client(url, patience), random.Random(seed), seed
        self.members, self.snapshots = [], {}
        self.done, self.ends = collections.Counter(), []

    def step(self):
        actions = {self.write: 8, self.patch: 3, self.check: 3, self.snapshot: 3, self.pause: 4}
        actions |= {self.rollback: 1, self.fork: 1, self.start: 1, self.delete: 1}
        [action] = (
            self.random.choices(list(actions), list(actions.values())) if self.members else [self.start]
        )
        self.attend(action, self.random.choice(self.members or [None]))

    def attend(self, action, member):
        self.done[action.__name__] += 1
        try:
            action(member)
        except Ended:
            self.bury(member)

    def bury(self, member):
        outcome = self.client.api("GET", f"/sandboxes/{member.id}/outcome").json()
        assert outcome["platformFault"] and not member.safe, outcome
        self.ends.append(outcome)
        self.members.remove(member)

    def post(self, member, action, body=None, also=()):
        return self.client.api("POST", f"/sandboxes/{member.id}/{action}", body, also)

    def wake(self, member):
        if member.paused:
            member.safe = False
            self.done["resume"] += 1
            self.post(member, "connect", LIFETIME)
            member.paused = False
            self.check(member)

    def check(self, member):
        self.wake(member)
        # From the disk itself, and not from the guest's cache of it.
        reads = [
            f"[ ! -e {path} ] || dd if={path} iflag=direct bs=1M status=none | md5sum" for path in ON_DISK
        ]
        reads += [f"[ ! -e {path} ] || md5sum <{path}" for path in IN_MEMORY]
        found = self.client.run(member, "; ".join(reads)).split()[::2]
        held = [member.files[path] for path in ON_DISK + IN_MEMORY if path in member.files]
        assert found == [hashlib.md5(content).hexdigest() for content in held], f"{member.id} has wrong bytes"

    def write(self, member):
        self.wake(member)
        path, content = (
            self.random.choice(ON_DISK + IN_MEMORY),
            self.random.randbytes(self.random.randrange(1, 300_000)),
        )
        self.client.write(member, path, content)
        member.files[path] = content

    def patch(self, member):
        """A direct write, which the guest sees complete only when blockd has it."""
        self.wake(member)
        source, target = (self.random.choice(paths) for paths in [IN_MEMORY, ON_DISK])
        block, old = member.files.get(source, b"")[:8192], member.files.get(target, b"")
        if len(block) < 8192:
            return self.write(member)
        at = self.random.randrange(len(old) // 8192 + 1)
        flags = "bs=8k count=1 oflag=direct conv=notrunc status=none"
        self.client.run(member, f"dd if={source} of={target} seek={at} {flags}")
        member.files[target] = old[: at * 8192] + block + old[(at + 1) * 8192 :]
        return None

    def snapshot(self, member):
        self.wake(member)
        memory, query = self.random.random() < 0.7, self.random.choice(self.snapshot_waits)
        taken = self.post(member, f"snapshots{query}", {"memory": memory}).json()["snapshotID"]
        self.snapshots[taken] = dict(member.files) if memory else on_disk(member.files)
        member.past.append(taken)
        if len(self.snapshots) > MOST_SNAPSHOTS:
            self.delete(member)

    def pause(self, member):
        self.wake(member)
        memory, wait = self.random.random() < 0.85, self.random.choice(["frozen", "captured", "durable"])
        self.post(member, f"pause?wait={wait}", {"memory": memory}, also=[409])
        member.files = member.files if memory else on_disk(member.files)
        member.paused, member.safe = True, wait in self.safe_waits

    def rollback(self, member):
        if not (past := [snapshot for snapshot in member.past if snapshot in self.snapshots]):
            return self.snapshot(member)
        snapshot, member.safe = self.random.choice(past), False
        self.post(member, "rollback", {"snapshotID": snapshot})
        member.files, member.paused = dict(self.snapshots[snapshot]), False
        return self.check(member)

    def fork(self, member):
        for child in self.post(member, "fork", {"count": 1}).json():
            if "sandbox" in child:
                self.add(child["sandbox"], member.files, member.past)

    def start(self, _, template=None):
        template = template or self.random.choice([*self.snapshots, "base"])
        body = {"templateID": template, "metadata": {"worker": self.name}, **LIFETIME}
        self.add(self.client.api("POST", "/sandboxes", body).json(), self.snapshots.get(template, {}), [])

    def add(self, described, files, past):
        self.members.append(
            Member(described["sandboxID"], described["envdAccessToken"], dict(files), list(past))
        )
        self.attend(self.check, self.members[-1])
        if len(self.members) > MOST_SANDBOXES:
            self.attend(self.kill, self.random.choice(self.members))

    def kill(self, member):
        self.client.api("DELETE", f"/sandboxes/{member.id}", also=[404])
        if self.client.api("GET", f"/sandboxes/{member.id}/outcome").json()["reason"] != "killed":
            raise Ended
        self.members.remove(member)

    def delete(self, member):
        if not self.snapshots:
            return self.snapshot(member)
        snapshot = self.random.choice(list(self.snapshots))
        self.client.api("DELETE", f"/snapshots/{snapshot}", also=[404])
        del self.snapshots[snapshot]
        return None

    def audit(self):
        """Once the faults are over: the node has just what this worker was told of, and it is all right."""

        def listed(route):
            return self.client.api("GET", f"{route}?metadata=worker%3D{self.name}").json()

        for member in list(self.members):
            self.attend(self.check, member)
        assert {it["sandboxID"] for it in listed("/sandboxes")} == {it.id for it in self.members}
        # A sandbox can end between its snapshot and the answer.
        ended, snapshots = {end["sandboxID"] for end in self.ends}, listed("/snapshots")
        assert {it["snapshotID"] for it in snapshots} >= set(self.snapshots)
        assert [
            it for it in snapshots if it["snapshotID"] not in self.snapshots and it["sandboxID"] not in ended
        ] == []
        for snapshot in self.snapshots:
            self.start(None, snapshot)
        assert len(ended) == len(self.ends), "a sandbox ended with no fault"
