"""Every sandbox that ends says why, and whose fault that was."""

import os
import signal

import pytest
from e2b import Sandbox

from support import PATIENT
from support.node import Node


@pytest.fixture(scope="module")
def node(path):
    with Node(**path[1], AENV_HANG_SECONDS="8" if path[0] == "fallback" else "60") as node:
        node.run("aenv-server", "setup")
        yield node.start()


def test_each_end_has_its_reason_and_outlasts_the_server(node):
    node.for_sdk()
    parent = Sandbox.create(metadata={"run": "a&b=c"}, **PATIENT)
    sysrq = "echo 1 >/proc/sys/kernel/sysrq; echo {} >/proc/sysrq-trigger".format
    # A guest that only says that it has panicked is not to blame for what happens to its VMM.
    lie = "echo '[ 1.0] Kernel panic - not syncing: no' >/dev/console"
    expected, children = {}, iter(parent.fork(count=8, **PATIENT))

    def ends_as(reason, script="true"):
        child = next(children)
        expected[child.sandbox_id] = reason
        child.commands.run(f"sleep 1; {script}", user="root", background=True, **PATIENT)
        return child

    hung = ends_as("vmm_crash").sandbox_id
    os.kill(node.vmm_of(hung), signal.SIGSTOP)
    assert node.outcome(hung)["vmmUnresponsive"]
    ends_as("guest_panic", sysrq("c"))
    ends_as(
        "guest_out_of_memory", "echo 2 >/proc/sys/vm/panic_on_oom; python3 -c 'bytearray(1) * (950 << 20)'"
    )
    for halt_or_power_off in [0xCDEF0123, 0x4321FEDC]:
        ends_as(
            "guest_shutdown", f"python3 -c 'import ctypes; ctypes.CDLL(None).reboot({halt_or_power_off})'"
        )
    ends_as("guest_shutdown", f"echo qemu: terminating on signal 15 >/dev/console; sleep 1; {sysrq('b')}")
    ends_as("timeout").set_timeout(1)
    liar = ends_as("vmm_crash")
    liar.commands.run(lie, user="root", **PATIENT)
    snapshots = [liar.create_snapshot(request_timeout=900).snapshot_id for _ in range(2)]
    os.kill(node.vmm_of(liar.sandbox_id), signal.SIGTERM)
    for sandbox_id, reason in expected.items():
        outcome = node.await_end(sandbox_id)
        assert outcome["reason"] == reason, outcome["message"]

    running = node.outcome(parent.sandbox_id)
    assert (running["state"], running["reason"], running["platformFault"]) == ("running", None, False)
    os.kill(node.vmm_of(parent.sandbox_id), signal.SIGSTOP)
    parent.kill()
    assert node.outcome(parent.sandbox_id)["vmmUnresponsive"]
    expected[parent.sandbox_id] = "killed"
    node.kill_server()
    node.start()
    outcomes = node.json("aenv", "outcome", "--metadata", "run=a&b=c")
    assert {it["sandboxID"]: it["reason"] for it in outcomes} == expected
    assert all(it["platformFault"] == (it["reason"] == "vmm_crash") for it in outcomes)
    assert node.run("aenv", "outcome", "--faults").stdout.count("vmm_crash\tyes") == 2
    assert node.json("aenv", "outcome", liar.sandbox_id)["lastSnapshotID"] == snapshots[1]
    gone = node.http.get(f"/sandboxes/{liar.sandbox_id}")
    assert (gone.status_code, gone.json()["reason"], gone.json()["platformFault"]) == (404, "vmm_crash", True)

    first = node.http.get("/outcomes?limit=5")
    rest = node.http.get("/outcomes", params={"nextToken": first.headers["X-Next-Token"]})
    assert first.json() + rest.json() == outcomes
    node.kill_server()
    node.start("--keep-outcomes", "1s")
    assert node.http.get(f"/sandboxes/{liar.sandbox_id}/outcome").status_code == 404
    node.assert_idle()
