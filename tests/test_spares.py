"""What a node keeps ready for the next start."""

import os
import signal
from pathlib import Path

import pytest
from e2b import Sandbox

from support import PATIENT, eventually, on_both_vmms
from support.node import SPARES, Node


def memory_file(node):
    """The name of the one guest's, which starts with its inode number."""
    [vmm] = node.vmms()
    maps = Path(f"/proc/{vmm}/maps").read_text().splitlines()
    [inode] = {line.split()[4] for line in maps if line.endswith("memory")}
    return f"{int(inode):016x}.memory"


@on_both_vmms
def test_a_templates_memory_stays_for_its_next_start_and_a_pauses_does_not(node, request):
    if request.config.getoption("--through-gateway"):
        pytest.skip("it looks inside one node")
    with Sandbox.create(**PATIENT) as parent:
        parent.files.write("/dev/shm/kept", "as it was")
        template = parent.create_snapshot(**PATIENT).snapshot_id
    node.await_durable()

    with Sandbox.create(template, **PATIENT) as first:
        first.files.write("/dev/shm/kept", "changed")
        shared = memory_file(node)
    with Sandbox.create(template, **PATIENT) as second:
        assert (memory_file(node), second.files.read("/dev/shm/kept")) == (shared, "as it was")
        second.pause(**PATIENT)
        node.await_durable()
        second.connect(**PATIENT)
        own = memory_file(node)
    node.assert_idle()
    served = {path.name for path in (node.home / "blockd/devices").iterdir()}
    assert shared in served and own not in served
    Sandbox.delete_snapshot(template)


@pytest.mark.lab
@pytest.mark.parametrize("node", ["production"], indirect=True)
def test_a_start_takes_a_waiting_firecracker_and_a_spare_disk_and_passes_over_the_dead(node):
    def spares():
        found = {pid for pid, name in node.processes().items() if name == "spare"}
        return len(found) == SPARES and found

    Sandbox.create(**PATIENT).kill()
    waiting = eventually(spares, "the spares are ready")
    disks = {str(path) for path in Path("/dev").glob("ublkb*")}
    with Sandbox.create(**PATIENT) as sandbox:
        assert set(node.vmms()) < waiting and node.status()["attachments"][0]["disks"][0] in disks
        assert sandbox.commands.run("echo whole", **PATIENT).stdout == "whole\n"

    for pid in eventually(spares, "the spares are ready again"):
        os.kill(pid, signal.SIGKILL)
    eventually(lambda: "spare" not in node.processes().values(), "they have died")
    assert Sandbox.create(**PATIENT).commands.run("echo whole", **PATIENT).stdout == "whole\n"


def test_a_node_whose_home_others_cannot_see_keeps_its_spares(fallback):
    with Node(**fallback) as hidden, Node(**fallback) as other:
        hidden.run("aenv-server", "setup")
        hidden.start().await_blank()
        slots = hidden.home / "server/slots"
        eventually(lambda: len(hidden.slots()) == SPARES, "the spares are there")
        # As from another mount namespace.
        slots.rename(slots.with_name("elsewhere"))
        other.start()
        slots.with_name("elsewhere").rename(slots)
        assert hidden.for_sdk().create().commands.run("echo whole", **PATIENT).stdout == "whole\n"
