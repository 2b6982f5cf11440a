"""A cluster, seen through its gateway as if it were one node."""

import contextlib
import shutil

import httpx
import pytest

import testbed
from support.node import KEY, PROGRAMS, Node

from . import eventually


class Cluster(Node):
    """What a test can do only to a single server, it is skipped for."""

    def __init__(self, bed):
        gateway = bed.gateways[0]
        self.bed, self.folder, self.url = bed, bed.folder, gateway.url
        self.members = [Node(part.folder, **part.env) for part in bed.nodes]
        for member, part in zip(self.members, bed.nodes, strict=True):
            member.home, member.log, member.part = part.folder / "home", part.log, part
            member.http.base_url = part.url
        self.env = self.members[0].env | {"AENV_URL": gateway.url}
        self.http = httpx.Client(base_url=self.url, headers={"X-API-Key": KEY}, timeout=900, trust_env=False)

    def __getattr__(self, name):
        if name in {"home", "log", "server"}:
            pytest.skip("it looks inside one node, and this is a cluster")
        raise AttributeError(name)

    @property
    def store(self):
        return self.env["AENV_STORE"]

    def holder(self, sandbox):
        """The one node that has it."""
        [part] = eventually(
            lambda: len(found := self.bed.nodes_with(sandbox.sandbox_id)) == 1 and found, "one node has it"
        )
        return self.members[self.bed.nodes.index(part)]

    def processes(self):
        return {pid: name for member in self.members for pid, name in member.processes().items()}

    def vmm_of(self, sandbox_id):
        [part] = self.bed.nodes_with(sandbox_id)
        return self.members[self.bed.nodes.index(part)].vmm_of(sandbox_id)

    def assert_idle(self):
        for member in self.members:
            member.assert_idle()

    def clear(self):
        while leftovers := self.http.get("/v2/sandboxes").json():
            for leftover in leftovers:
                self.http.delete(f"/sandboxes/{leftover['sandboxID']}")
        self.assert_idle()

    def print_logs(self):
        for log in [part.log for part in self.bed.parts if part.name != "etcd"] + [
            it.home / "blockd/log" for it in self.members
        ]:
            if log.exists():
                print(f"--- {log.relative_to(self.folder)}\n{log.read_text()[-5000:]}")


@contextlib.contextmanager
def empty(apart, **settings):
    if not shutil.which("etcd"):
        pytest.skip("etcd is not installed")
    with testbed.testbed(PROGRAMS, apart, **settings) as bed:
        yield bed


@contextlib.contextmanager
def running(nodes, apart=True, s3=False, **settings):
    """With two schedulers and two gateways."""
    with empty(apart, **settings) as bed:
        bed.start_etcd()
        if s3:
            bed.start_s3()
        bed.start_schedulers(2)
        bed.start_gateway()
        bed.start_gateway()
        for _ in range(nodes):
            bed.start_node()
        cluster = Cluster(bed)
        try:
            yield cluster.for_sdk()
        finally:
            cluster.print_logs()
