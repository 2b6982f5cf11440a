"""Idle sandboxes give up their memory, and a node that is short of it makes room before it refuses."""

import time

from e2b import RateLimitException, Sandbox, SandboxState

from support import PATIENT, eventually, on_both_vmms
from support.node import Node


def is_parked(node, sandbox):
    return node.http.get(f"/sandboxes/{sandbox.sandbox_id}").json()["parked"]


def create(node, **fields):
    created = node.http.post("/v2/sandboxes", json={"templateID": "base", **fields}).raise_for_status()
    return Sandbox.connect(created.json()["sandboxID"], **PATIENT)


@on_both_vmms
def test_an_idle_sandbox_is_parked_unnoticed_and_one_with_a_detached_job_is_not(node):
    idle, busy = create(node, parkSeconds=1), create(node, parkSeconds=1)
    busy.commands.run("setsid sh -c 'until [ -e stop ]; do sleep 1; done' >/dev/null 2>&1 &")
    for turn in range(2):
        idle.commands.run(f"echo {turn} >>/dev/shm/log", **PATIENT)
        eventually(lambda: is_parked(node, idle) and len(node.vmms()) == 1, "it has given up its VM")
        assert idle.is_running() and idle.get_info().state == SandboxState.RUNNING
        idle.set_timeout(600)
        assert is_parked(node, idle), "looking at it does not wake it"
    stranger = {"E2b-Sandbox-Id": idle.sandbox_id, "X-Access-Token": "wrong"}
    assert node.http.get("/files?path=/etc/hosts", headers=stranger).status_code == 401

    node.kill_server()
    node.start()
    [child] = idle.fork()
    assert idle.pause() and idle.connect(**PATIENT).files.read("/dev/shm/log") == "0\n1\n"
    eventually(lambda: is_parked(node, child), "the child has inherited the parking")
    log, clock = child.commands.run("cat /dev/shm/log | wc -l; date +%s", **PATIENT).stdout.split()
    assert log == "2" and abs(int(clock) - time.time()) < 30

    assert not is_parked(node, busy)
    busy.files.write("stop", "")
    eventually(lambda: is_parked(node, busy), "the job has ended")
    busy.set_timeout(1)
    eventually(
        lambda: "timeout" in node.http.get(f"/sandboxes/{busy.sandbox_id}").json().get("message", ""),
        "it has ended",
    )


def test_a_full_node_reclaims_then_parks_then_refuses(node, fallback):
    with Node(AENV_STORE=node.store, AENV_MEMORY_LIMIT="400MiB", **fallback) as small:
        small.start().for_sdk()
        # Far more than the limit is configured.
        hog, other = Sandbox.create(**PATIENT), Sandbox.create(**PATIENT)
        other.commands.run("sleep 3600", background=True, timeout=0).disconnect()
        job = hog.commands.run("sleep 3600", background=True, timeout=0)
        job.disconnect()
        hog.commands.run(
            "python3 -c \"open('/dev/shm/big', 'wb').writelines([b'x' * 2**20] * 350)\"", **PATIENT
        )
        eventually(lambda: "reclaiming" in small.log.read_text(), "it has tried reclaiming")
        refused = small.http.post("/v2/sandboxes", json={"templateID": "base"})
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
        assert "maximum number of concurrent" in refused.json()["message"]
        [error] = other.fork()
        assert isinstance(error, RateLimitException), error
        assert len(small.vmms()) == 2

        hog.commands.kill(job.pid)
        eventually(lambda: is_parked(small, hog), "the one that is idle has made room")
        assert not is_parked(small, other)
        Sandbox.create(**PATIENT).kill()
        assert hog.commands.run("stat -c %s /dev/shm/big", **PATIENT).stdout == f"{350 << 20}\n"
