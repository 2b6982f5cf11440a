"""The control plane, through E2B's SDK and as its other clients speak it."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta, timezone

import httpx
import pytest
from e2b import AsyncSandbox, Sandbox, SandboxNotFoundException, SandboxQuery, SandboxState

from support import PATIENT, eventually, on_both_vmms


def seconds_left(sandbox):
    return (sandbox.get_info().end_at - datetime.now(timezone.utc)).total_seconds()


def listed(**query):
    pages, found = Sandbox.list(SandboxQuery(**query), limit=2), []
    while pages.has_next:
        found += [info.sandbox_id for info in pages.next_items()]
    return found


def test_info_and_size(node):
    sandbox = Sandbox.create(metadata={"job": "7"}, envs={"A": "b c"}, cpu_count=1, memory_mb=256)
    info = sandbox.get_info()
    assert (info.name, info.state, info.metadata) == ("base", SandboxState.RUNNING, {"job": "7"})
    assert (info.cpu_count, info.memory_mb, info.end_at - info.started_at) == (1, 256, timedelta(seconds=300))
    script = "echo $A; nproc; awk '/MemTotal/ {print int($2 / 1024)}' /proc/meminfo; echo $E2B_SANDBOX_ID"
    value, cpus, memory, own_id = sandbox.commands.run(script).stdout.splitlines()
    assert (value, cpus, own_id) == ("b c", "1", sandbox.sandbox_id)
    assert 180 < int(memory) <= 256
    assert "localhost" in sandbox.get_host(80), "no host name may lead to E2B's cloud"
    assert Sandbox.create(info.template_id).get_info().template_id == info.template_id


def test_list_filters_and_pages(node):
    awkward = {"a b&c=d": "100% + %41 é/?#"}
    first = Sandbox.create(metadata=awkward)
    children = first.fork(count=3)
    last = Sandbox.create(metadata={"other": "x"})
    children[0].pause()

    everything = listed()
    assert len(set(everything)) == 5
    assert (everything[0], everything[-1]) == (last.sandbox_id, first.sandbox_id)
    assert listed(metadata=awkward) == everything[1:]
    assert listed(metadata={"other": "y"}) == []
    assert listed(state=[SandboxState.PAUSED]) == [children[0].sandbox_id]
    assert listed(state=[SandboxState.PAUSED, SandboxState.RUNNING], template="base") == everything
    assert listed(template="other") == []
    assert listed(started_after=last.get_info().started_at) == [last.sandbox_id]
    ascending = node.http.get("/v2/sandboxes", params={"order": "asc"}).json()
    assert [item["sandboxID"] for item in ascending] == everything[::-1]


def test_a_timeout_can_be_set_and_connect_only_extends_it(sandbox):
    sandbox.set_timeout(1000)
    sandbox.connect(timeout=200)
    assert 900 < seconds_left(sandbox) <= 1000
    sandbox.connect(timeout=2000)
    assert 1900 < seconds_left(sandbox) <= 2000
    [child] = sandbox.fork()
    assert 900 < seconds_left(child) <= 1000, "a child gets its source's timeout"

    sandbox.set_timeout(1)
    eventually(lambda: not sandbox.is_running(), "it has timed out")
    with pytest.raises(SandboxNotFoundException):
        sandbox.get_info()
    with pytest.raises(Exception, match="reached its timeout"):
        sandbox.commands.run("true")
    assert sandbox.kill() is False


def test_a_refusal_that_leaves_a_body_unread_says_that_the_connection_ends(node, request):
    if request.config.getoption("--through-gateway"):
        pytest.skip("a gateway reads a small body itself")
    headers = {"E2b-Sandbox-Id": "a" * 20, "E2b-Sandbox-Port": "49983"}
    refused = node.http.post("/process.Process/Start", headers=headers, content=b"unread")
    assert (refused.status_code, refused.headers.get("connection")) == (502, "close")
    assert "connection" not in node.http.get("/health", headers=headers).headers


@on_both_vmms
def test_every_write_survives_pauses_also_those_at_the_timeout(node):
    sandbox = Sandbox.create(lifecycle={"on_timeout": "pause", "auto_resume": True}, **PATIENT)
    for turn in range(3):
        sandbox.commands.run(f"echo {turn} >>log; echo {turn} >>/dev/shm/log", **PATIENT)
        if turn == 1:
            assert (sandbox.pause(), sandbox.pause()) == (True, False)
            sandbox.connect()
        else:
            sandbox.set_timeout(0)
            eventually(lambda: sandbox.get_info().state == SandboxState.PAUSED, "it is paused")
            stranger = {"E2b-Sandbox-Id": sandbox.sandbox_id, "X-Access-Token": "wrong"}
            assert node.http.get("/health", headers=stranger).status_code == 502, "only its token wakes it"
    script = "sync; echo 3 | sudo tee /proc/sys/vm/drop_caches >/dev/null; cat log /dev/shm/log"
    assert sandbox.commands.run(script, **PATIENT).stdout == "0\n1\n2\n" * 2


def test_a_paused_sandbox_can_be_forked_and_killed(node, sandbox):
    sandbox.files.write("past", "shared")
    sandbox.pause()
    assert not sandbox.is_running()
    [child] = sandbox.fork()
    assert sandbox.get_info().state == SandboxState.PAUSED
    assert sandbox.kill()
    assert child.files.read("past") == "shared"


@on_both_vmms
def test_racing_calls_leave_the_state_that_the_api_reports(node, sandbox):
    sandbox.files.write("kept", "yes")
    routes = [f"/sandboxes/{sandbox.sandbox_id}/{verb}" for verb in ["pause", "connect"] * 6]
    with ThreadPoolExecutor(6) as pool:
        statuses = {response.status_code for response in pool.map(node.http.post, routes)}
    assert statuses <= {200, 201, 204, 409}
    assert len(node.vmms()) == (sandbox.get_info().state == SandboxState.RUNNING)
    assert sandbox.connect().files.read("kept") == "yes"


def test_a_stream_carries_on_through_a_fork_and_is_cut_by_a_kill(sandbox):
    reader = sandbox.commands.run("read line; echo $line", background=True, stdin=True)
    sandbox.fork()
    reader.send_stdin("still here\n")
    assert reader.wait().stdout == "still here\n"

    sleeper = sandbox.commands.run("sleep 1000", background=True, timeout=0)
    sandbox.kill()
    with pytest.raises(Exception, match=r"killed|not running"):
        sleeper.wait()


def test_a_token_opens_only_its_own_sandbox(node, sandbox):
    [child] = sandbox.fork()
    tokens = [node.http.get(f"/sandboxes/{s.sandbox_id}").json()["envdAccessToken"] for s in [sandbox, child]]

    def hostname(**headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        return httpx.get(f"{node.url}/files?path=/etc/hostname", headers=headers, trust_env=False)

    assert hostname(E2b_Sandbox_Id=child.sandbox_id, X_Access_Token=tokens[0]).status_code == 401
    assert hostname(E2b_Sandbox_Id=child.sandbox_id).status_code == 401
    # Older SDKs send the token alone.
    assert hostname(X_Access_Token=tokens[1]).text.strip() == child.sandbox_id
    assert "was not found" in hostname(X_Access_Token="unknown").json()["message"]


def test_a_signed_url_finds_its_sandbox(node, sandbox):
    [child] = sandbox.fork()
    with httpx.Client(trust_env=False, timeout=60) as plain:
        url = child.upload_url("/tmp/a b+c", use_signature_expiration=600)
        assert plain.post(url, files={"file": b"signed"}).status_code == 200
        assert plain.get(child.download_url("/tmp/a b+c")).text == "signed"
        assert plain.get(sandbox.download_url("/tmp/a b+c")).status_code == 404
        assert plain.get(child.download_url("/tmp/a b+c").replace("tmp", "etc")).status_code == 401


def test_the_older_routes_and_bodies(node):
    body = b'{"templateID":"base","timeout":300,"secure":true,"autoPause":false,"allow_internet_access":true}'
    created = node.http.post("/sandboxes", content=iter([body[:9], body[9:]]))
    assert created.status_code == 201
    sandbox_id, token = created.json()["sandboxID"], created.json()["envdAccessToken"]
    route = f"/sandboxes/{sandbox_id}"

    assert node.http.post(f"{route}/pause").status_code == 204
    detail = node.http.get(route).json()
    assert (detail["state"], detail["pausedRetentionSeconds"], detail["expiresAt"]) == ("paused", None, None)
    assert detail["network"] is not None

    routing = {"E2b-Sandbox-Id": sandbox_id, "E2b-Sandbox-Port": "49983"}
    answers = [node.http.post(f"{route}/connect", json={"timeout": 300}, headers=routing) for _ in range(2)]
    assert [(a.status_code, a.json()["envdAccessToken"]) for a in answers] == [(201, token), (200, token)]
    assert [node.http.delete(route).status_code for _ in range(2)] == [204, 404]


def test_the_async_sdk(node):
    async def job():
        sandbox = await AsyncSandbox.create()
        await sandbox.files.write("n", "42")
        await sandbox.pause()
        sandbox = await AsyncSandbox.connect(sandbox.sandbox_id)
        return (await sandbox.commands.run("cat n")).stdout, await sandbox.kill()

    assert asyncio.run(job()) == ("42", True)
