"""Tests that cross processes: real daemons, real VMs, and E2B's own SDK. They need root; see `make test`."""

import json
import os

import pytest
from e2b import Sandbox

from support import PATHS, PATIENT, cluster
from support.node import Node


def pytest_addoption(parser):
    parser.addoption(
        "--through-gateway", action="store_true", help="let a cluster stand in for the shared node"
    )


def uses_shared_node(item):
    """Other tests have servers of their own, or none."""
    has_own_node = hasattr(item.module, "node")
    return "shared_node" in item.fixturenames or ("node" in item.fixturenames and not has_own_node)


def pytest_collection_modifyitems(config, items):
    if config.getoption("--through-gateway"):
        items[:] = filter(uses_shared_node, items)
    if os.geteuid() != 0:
        for item in items:
            item.add_marker(pytest.mark.skip(reason="running VMs and devices needs root"))


@pytest.fixture(scope="session")
def host():
    """What works here, as `doctor` sees it."""
    with Node() as node:
        report = node.run("aenv-server", "doctor", "--json", check=False).stdout
    return {check["name"]: check["verdict"] == "ok" for check in json.loads(report)}


def settings_for(path, host):
    """Nothing is forced where the server would choose the same by itself."""
    if path == "fallback":
        return ({"AENV_VMM": "qemu"} if host["kvm"] else {}) | (
            {"AENV_FRONT_END": "fuse"} if host["disks"] else {}
        )
    if not (host["kvm"] and host["disks"]):
        pytest.skip("the production path needs KVM and ublk; `make test-lab` provides them")
    if not host["vmm"]:
        pytest.skip("firecracker and jailer are not on PATH")
    return {}


@pytest.fixture(scope="session", params=PATHS)
def path(request, host):
    """Each of the two ways to run: QEMU on FUSE, and Firecracker on ublk. Gives its name and its settings."""
    return request.param, settings_for(request.param, host)


@pytest.fixture(scope="session")
def fallback(host):
    """The settings for QEMU on FUSE."""
    return settings_for("fallback", host)


def serving(settings):
    with Node(**settings) as node:
        node.run("aenv-server", "setup")
        node.start().await_blank()
        yield node


@pytest.fixture(scope="session")
def shared_node(fallback, request):
    if request.config.getoption("--through-gateway"):
        with cluster.running(nodes=2, apart=False, **fallback) as nodes:
            yield nodes
    else:
        yield from serving(fallback)


@pytest.fixture(scope="session")
def production_node(host):
    yield from serving(settings_for("production", host))


@pytest.fixture
def node(request):
    """A running server with the template `base`. Whatever the test leaves is killed, and must then be gone."""
    is_production = getattr(request, "param", None) == "production"
    shared_node = request.getfixturevalue("production_node" if is_production else "shared_node")
    yield shared_node.for_sdk()
    while leftovers := shared_node.http.get("/v2/sandboxes").json():
        for leftover in leftovers:
            shared_node.http.delete(f"/sandboxes/{leftover['sandboxID']}")
    while snapshots := shared_node.http.get("/snapshots").json():
        for snapshot in snapshots:
            shared_node.http.delete(f"/snapshots/{snapshot['snapshotID']}").raise_for_status()
    shared_node.assert_idle()


@pytest.fixture
def sandbox(node, request):
    return Sandbox.create(**(PATIENT if request.node.get_closest_marker("lab") else {}))
