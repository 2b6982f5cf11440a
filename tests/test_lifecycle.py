"""The rest of the control plane: metrics, logs, retention, repeats, AgentENV's routes and operators' choices."""

import contextlib
import subprocess
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta, timezone

import httpx
import pytest
from e2b import GuestUnresponsiveException, Sandbox, SandboxException

from support import MIB, eventually
from support.layers import debian_python
from support.node import Node
from support.registry import registry


def detail(node, sandbox_id):
    return node.http.get(f"/sandboxes/{sandbox_id}").json()


def seconds_until(text):
    return (datetime.fromisoformat(text) - datetime.now(timezone.utc)).total_seconds()


def test_metrics_follow_the_guest(node, sandbox):
    [first] = sandbox.get_metrics()[-1:]
    assert (first.cpu_count, first.mem_total > 900 * MIB, first.disk_total > 60_000 * MIB) == (2, True, True)
    sandbox.commands.run("fallocate -l 100M big; fallocate -l 100M /dev/shm/big")
    sandbox.commands.run("while :; do :; done", background=True, timeout=0).disconnect()

    def is_busy(metric):
        grew = min(metric.disk_used - first.disk_used, metric.mem_used - first.mem_used)
        return grew > 80 * MIB and 30 < metric.cpu_used_pct <= 100

    eventually(lambda: is_busy(sandbox.get_metrics()[-1]), "a sample shows it")
    assert sandbox.get_metrics(end=first.timestamp - timedelta(hours=1)) == []
    latest = node.http.get("/sandboxes/metrics", params={"sandbox_ids": f"{sandbox.sandbox_id},other"})
    assert list(latest.json()["sandboxes"]) == [sandbox.sandbox_id]
    sandbox.pause()
    assert sandbox.get_metrics()[0].timestamp <= first.timestamp


def test_the_log_has_states_and_commands_and_stays_text(node, sandbox):
    sandbox.commands.run(": one \x1b[2J")
    [child] = sandbox.fork()
    child.commands.run(": two")
    assert ": one" not in node.run("aenv", "logs", child.sandbox_id).stdout
    log = node.run("aenv", "logs", sandbox.sandbox_id).stdout
    assert ": one  [2J" in log and ": two" not in log
    sandbox.pause()
    route = f"/v2/sandboxes/{sandbox.sandbox_id}/logs?direction=backward&limit=1"
    eventually(lambda: node.http.get(route).json()["logs"][0]["message"] == "paused", "it is in the log")


def test_retention_can_change_and_every_node_goes_by_it(node, fallback):
    sandbox_id = Sandbox.create().sandbox_id
    route = f"/sandboxes/{sandbox_id}"
    assert (
        node.http.put(f"{route}/paused-retention", json={"pausedRetentionSeconds": 3600}).status_code == 204
    )
    assert node.http.post(f"{route}/pause?wait=durable").status_code == 204
    assert 3000 < seconds_until(detail(node, sandbox_id)["expiresAt"]) <= 3600
    with Node(**fallback, AENV_STORE=node.store) as other:
        assert (
            other.start()
            .http.put(f"{route}/paused-retention", json={"pausedRetentionSeconds": None})
            .is_success
        )
        assert other.http.get(f"{route}?wait=durable").json()["expiresAt"] is None
    assert detail(node, sandbox_id)["expiresAt"] is None
    assert Sandbox.connect(sandbox_id).commands.run("echo here").stdout == "here\n"


def test_agentenvs_routes(node):
    created = node.http.post(
        "/sandboxes-cold", json={"image": "base", "timeout": 1000, "allowInternetAccess": False}
    )
    sandbox_id = created.json()["sandboxID"]
    route, shown = f"/sandboxes/{sandbox_id}", detail(node, sandbox_id)
    assert (shown["lifecycle"]["onTimeout"], shown["allowInternetAccess"]) == ("pause", False)
    for duration, least in [(5, 900), (2000, 1900)]:
        assert node.http.post(f"{route}/refreshes", json={"duration": duration}).status_code == 204
        assert seconds_until(detail(node, sandbox_id)["endAt"]) > least
    assert node.http.post(f"{route}/resume").status_code == 409

    Sandbox.connect(sandbox_id).files.write("kept", "yes")
    node.http.post(f"{route}/pause")
    smaller = {"cpuCount": 1, "memoryMB": 256, "autoPause": False}
    assert "memory: false" in node.http.post(f"{route}/resume", json=smaller).json()["message"]
    node.http.post(f"{route}/resume")
    node.http.post(f"{route}/pause", json={"memory": False})
    assert node.http.post(f"{route}/resume", json=smaller).status_code == 201
    assert Sandbox.connect(sandbox_id).commands.run("nproc; cat kept").stdout == "1\nyes"
    assert detail(node, sandbox_id)["lifecycle"]["onTimeout"] == "kill"


def test_a_repeated_create_makes_one_sandbox(node):
    def create(template="base", **options):
        headers = {"Idempotency-Key": "the-same"}
        return node.http.post("/v2/sandboxes", json={"templateID": template}, headers=headers, **options)

    with pytest.raises(httpx.TimeoutException):
        create(timeout=httpx.Timeout(60, read=0.02))
    with ThreadPoolExecutor(3) as pool:
        [sandbox_id] = set(pool.map(lambda _: create().json()["sandboxID"], range(3)))
    assert [it["sandboxID"] for it in node.http.get("/v2/sandboxes").json()] == [sandbox_id]
    assert "different request" in create("other").json()["message"]


def test_images_are_imported_on_first_use_and_chosen_by_metadata(shared_node, fallback, tmp_path):
    with registry(tmp_path) as address:
        push = ["skopeo", "--insecure-policy", "copy", "--dest-tls-verify=false"]
        subprocess.run(
            [*push, f"oci:{debian_python()}:latest", f"docker://{address}/allowed/task:1"], check=True
        )
        settings = {"AENV_REGISTRIES": f"{address}/allowed", "AENV_ON_TIMEOUT": "pause"}
        settings |= {"AENV_IMAGE_KEY": "job/image", "AENV_SIZE_KEY": "size", "AENV_SIZES": "sm=1:256MiB:2GiB"}
        with Node(**fallback, **settings, AENV_STORE=shared_node.store) as node:
            node.start().for_sdk()
            # A size of its own, so that this is no repeat of another test's import.
            body = {"templateID": f"{address}/allowed/task:1", "diskSizeMB": 70_000}
            with contextlib.suppress(httpx.TimeoutException):
                node.http.post("/v2/sandboxes", json=body, timeout=httpx.Timeout(60, read=0.5))
            most_at_once = 0
            with ThreadPoolExecutor(2) as pool:
                retries = [pool.submit(node.http.post, "/v2/sandboxes", json=body) for _ in range(2)]
                while not all(retry.done() for retry in retries):
                    most_at_once = max(most_at_once, len(importers(body["templateID"])))
            assert ([retry.result().status_code for retry in retries], most_at_once) == ([201, 201], 1)
            assert [it["diskSizeMB"] for it in node.http.get("/v2/sandboxes").json()] == [70_000] * 2

            sandbox = Sandbox.create(metadata={"job/image": body["templateID"], "size": "sm"})
            assert sandbox.commands.run("echo $GREETING $(nproc)").stdout == "hello 1\n"
            shown = detail(node, sandbox.sandbox_id)
            assert (shown["diskSizeMB"], shown["lifecycle"]["onTimeout"]) == (2048, "pause")
            with pytest.raises(SandboxException, match="none of this server's: sm"):
                Sandbox.create(metadata={"size": "xl"})
            with pytest.raises(SandboxException, match="not from a registry that this server imports from"):
                Sandbox.create(f"{address}/other/task:1")
            with pytest.raises(SandboxException, match="has no image allowed/task:2"):
                Sandbox.create(f"{address}/allowed/task:2")


def importers(reference):
    pattern = f"aenv-image import .*{reference}"
    return subprocess.run(["pgrep", "-f", pattern], capture_output=True, check=False).stdout.split()


@pytest.mark.long
def test_a_guest_whose_agent_is_silent(node, sandbox):
    # Without its link, envd hears nothing.
    sandbox.commands.run(
        "read; sudo ip link set eth0 down", background=True, stdin=True, timeout=0
    ).disconnect()
    with contextlib.suppress(Exception):
        sandbox.commands.send_stdin(sandbox.commands.list()[0].pid, "\n", request_timeout=20)
    route = f"/sandboxes/{sandbox.sandbox_id}"

    def is_silent():
        with contextlib.suppress(httpx.TimeoutException):
            return not node.http.get("/health", headers={"E2b-Sandbox-Id": sandbox.sandbox_id}, timeout=10)
        return True

    eventually(is_silent, "its link is down")
    refused = node.http.post(f"{route}/pause", json={"requireHealthyGuest": True})
    assert (refused.status_code, refused.headers["Should-Retry"]) == (503, "false")
    with pytest.raises(GuestUnresponsiveException):
        sandbox.create_snapshot(mode="filesystem", request_timeout=900)
    assert detail(node, sandbox.sandbox_id)["state"] == "running"
