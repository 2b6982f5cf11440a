"""Three nodes behind a gateway, each part in a network namespace of its own."""

import base64
import contextlib
import dataclasses
import json
import os
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from e2b import Sandbox, SandboxQuery

from support import MIB, PATIENT, eventually
from support import cluster as clusters
from support.node import KEY

IMPATIENT = {"AENV_LEASE_SECONDS": "5", "AENV_GIVE_UP_AFTER": "6s", "AENV_DRAIN_SECONDS": "3"}


@pytest.fixture(scope="module")
def three(fallback):
    with clusters.running(nodes=3, **fallback, **IMPATIENT) as running:
        yield running


@pytest.fixture
def cluster(three):
    yield three.for_sdk()
    three.print_logs()
    for part in three.bed.parts:
        part.reconnect()
        if not part.process:
            part.start()
    for node in three.bed.nodes:
        eventually(
            lambda node=node: three.http.delete(f"/nodes/{node.name}/drain").is_success, "it is undrained"
        )
        three.bed.await_state(node, "ready")
    three.clear()


def on(member, note="a note", **fields):
    """A sandbox on this very node, as its gateway's client has it, with a note that is only in its memory."""
    made = member.http.post("/sandboxes", json={"templateID": "base", "timeout": 3600, **fields})
    sandbox = Sandbox.connect(made.raise_for_status().json()["sandboxID"], **PATIENT)
    sandbox.files.write("/dev/shm/note", note)
    return sandbox


def note_of(sandbox):
    return sandbox.files.read("/dev/shm/note")


def put_away(cluster, sandbox):
    cluster.http.post(f"/sandboxes/{sandbox.sandbox_id}/pause?wait=durable").raise_for_status()
    return sandbox


def pages(cluster, route, **params):
    while True:
        page = cluster.http.get(route, params=params).raise_for_status()
        yield page.json()
        if not (token := page.headers.get("x-next-token")):
            return
        params["nextToken"] = token


def ids(listed):
    return [it["sandboxID"] for it in listed]


def await_heard(cluster, sandbox):
    """Both schedulers know of it: a report follows any change within a second."""
    eventually(
        lambda: cluster.bed.described()[cluster.holder(sandbox).part.name].get("status"), "its node answers"
    )
    time.sleep(2)


def etcd_revision(cluster):
    asked = {"key": base64.b64encode(b"none").decode()}
    return int(
        httpx.post(f"{cluster.bed.etcd.url}/v3/kv/range", json=asked, trust_env=False).json()["header"][
            "revision"
        ]
    )


def test_forks_spread_and_lists_and_jobs_span_the_nodes(cluster):
    parent = on(cluster.members[0], metadata={"job": "wide"})
    children = parent.fork(count=5)
    assert [note_of(child) for child in children] == ["a note"] * 5
    assert len({cluster.holder(child).part.name for child in children}) > 1
    everyone = {it.sandbox_id for it in [parent, *children]}

    by_twos = list(pages(cluster, "/v2/sandboxes", limit=2))
    newest_first = [it for page in by_twos for it in page]
    assert [len(page) for page in by_twos] == [2, 2, 2] and set(ids(newest_first)) == everyone
    assert [it for page in pages(cluster, "/v2/sandboxes", limit=4, order="asc") for it in ids(page)] == ids(
        newest_first
    )[::-1]
    assert ids(newest_first)[-1] == parent.sandbox_id
    assert cluster.http.get("/v2/sandboxes?limit=0").status_code == 400

    far = next(child for child in children if cluster.holder(child) is not cluster.members[0])
    assert httpx.get(far.download_url("/dev/shm/note"), trust_env=False).text == "a note"
    taken = {sandbox.create_snapshot().snapshot_id for sandbox in [parent, far]}
    assert {it["snapshotID"] for page in pages(cluster, "/snapshots", limit=1) for it in page} == taken
    assert (
        set(cluster.run("aenv", "job", "pause", "job=wide").stdout.split()) == everyone and not cluster.vmms()
    )
    assert set(cluster.run("aenv", "job", "delete", "job=wide").stdout.split()) == everyone | taken
    ended = [it for page in pages(cluster, "/outcomes", limit=4, metadata="job=wide") for it in page]
    assert sorted(ids(ended)) == sorted(everyone) and {it["reason"] for it in ended} == {"killed"}
    assert Sandbox.list(SandboxQuery(metadata={"job": "wide"})).next_items() == []


def test_a_repeated_create_makes_one_sandbox_and_one_write_to_etcd(cluster):
    def create(gateway, key):
        headers = {"X-API-Key": KEY} | ({"Idempotency-Key": key} if key else {})
        made = httpx.post(
            f"{gateway.url}/sandboxes",
            json={"templateID": "base"},
            headers=headers,
            timeout=600,
            trust_env=False,
        )
        return made.raise_for_status().json()["sandboxID"]

    before = etcd_revision(cluster)
    create(cluster.bed.gateways[0], None)
    assert etcd_revision(cluster) == before
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(create, cluster.bed.gateways * 4, ["once"] * 8))) == 1
    assert (etcd_revision(cluster), len(cluster.vmms())) == (before + 1, 2)


def test_keys_hold_on_every_node_and_no_part_serves_a_stranger(cluster):
    added = cluster.json("aenv", "key", "add", "team")

    def statuses():
        servers = [*cluster.bed.nodes, *cluster.bed.gateways]
        return {
            cluster.http.get(f"{it.url}/v2/sandboxes", headers={"X-API-Key": added["key"]}).status_code
            for it in servers
        }

    assert statuses() == {200}
    assert "own key" in cluster.refuses("aenv", "node", "drain", "node-1", env={"AENV_API_KEY": added["key"]})
    cluster.run("aenv", "key", "revoke", added["id"])
    assert statuses() == {401}
    assert "no node is called" in cluster.refuses("aenv", "node", "drain", "node-9")

    node = cluster.bed.nodes[0]
    for path in ["/v2/sandboxes", "/cluster/v1/status"]:
        assert "secret" in cluster.http.post(f"http://{node.address}:8001{path}").text
    # Through a gateway, these headers say nothing.
    forged = cluster.http.post("/cluster/v1/status", headers={"x-aenv-cluster-call": "1"})
    assert forged.status_code == 404
    stranger = cluster.bed.add("stranger", 8080)
    cluster.bed.parts.remove(stranger)
    wrong = {"AENV_GATEWAY_ADDR": f"{stranger.address}:8080", "AENV_CLUSTER_SECRET": "x" * 32}
    cluster.bed.launch(stranger, "aenv-gateway", **wrong)
    assert "secret is missing or wrong" in cluster.http.get(f"{stranger.url}/v2/sandboxes").text
    cluster.bed.etcd.kill()
    stranger.kill()
    stranger.start()
    assert cluster.http.get(f"{stranger.url}/health").status_code == 503, "no scheduler tells it of the nodes"
    stranger.kill()


def test_a_drain_moves_everything_and_clients_notice_nothing(cluster):
    member = cluster.members[0]
    running, paused = on(member, "running", metadata={"a": "b"}), put_away(cluster, on(member, "paused"))
    sleeper = running.commands.run("sleep 3600", background=True, timeout=0)
    sleeper.disconnect()
    before, data = running.get_info(), os.urandom(MIB)

    with ThreadPoolExecutor(1) as pool:
        drained, writes = pool.submit(cluster.run, "aenv", "node", "drain", "node-1"), 0
        while not drained.done():
            # Too large for the gateway to keep, and with pauses in which the sandbox can leave.
            running.files.write(f"/tmp/{writes % 2}", data + bytes([writes % 256]))
            assert running.get_info().state == "running"
            writes += 1
            time.sleep(0.7)
        drained.result()
    assert running.files.read(f"/tmp/{(writes - 1) % 2}", format="bytes") == data + bytes(
        [(writes - 1) % 256]
    )
    member.assert_idle()
    assert "drained" in cluster.run("aenv", "node", "list").stdout.splitlines()[0]
    after = running.get_info()
    assert dataclasses.replace(after, end_at=before.end_at) == before and after.end_at > before.end_at
    assert [it.pid for it in running.commands.list()] == [sleeper.pid]
    assert (paused.get_info().state, note_of(paused.connect())) == ("paused", "paused")
    assert cluster.holder(Sandbox.create(**PATIENT)) is not member

    member.part.kill()
    member.part.start()
    eventually(
        lambda: cluster.bed.described()["node-1"].get("status", {}).get("drained"), "it is drained still"
    )
    running.kill()
    assert cluster.outcome(running.sandbox_id)["reason"] == "killed"


def test_a_dead_nodes_paused_sandboxes_live_on_and_the_rest_are_lost(cluster):
    member = cluster.members[1]
    running = on(member, metadata={"job": "doomed"})
    wanted, forgotten = (put_away(cluster, on(member, note)) for note in ["wanted", "forgotten"])
    await_heard(cluster, forgotten)
    member.part.power_off()

    assert note_of(wanted.connect()) == "wanted"
    waiting = cluster.http.get(f"/sandboxes/{running.sandbox_id}")
    assert (waiting.status_code, "was not found" in waiting.text) == (503, False) or waiting.json()[
        "reason"
    ] == "node_lost"
    cluster.bed.await_state(member.part, "lost")
    outcome = cluster.outcome(running.sandbox_id)
    assert (outcome["reason"], outcome["platformFault"], outcome["metadata"]) == (
        "node_lost",
        True,
        {"job": "doomed"},
    )
    assert ids(cluster.http.get("/outcomes?metadata=job%3Ddoomed").json()) == [running.sandbox_id]
    assert not running.is_running()
    assert ids(cluster.http.get("/v2/sandboxes").json()) == [forgotten.sandbox_id, wanted.sandbox_id]

    wanted.kill()
    member.part.start()
    cluster.bed.await_state(member.part, "ready")
    eventually(lambda: member.http.get("/v2/sandboxes").json() == [], "it has let go of what has moved")
    assert ids(cluster.http.get("/v2/sandboxes").json()) == [forgotten.sandbox_id]
    assert (note_of(forgotten.connect()), cluster.outcome(wanted.sandbox_id)["reason"]) == (
        "forgotten",
        "killed",
    )


def test_a_node_that_was_given_up_ends_its_copies_and_publishes_nothing(cluster):
    member = cluster.members[2]
    resumed, moved = put_away(cluster, on(member)).connect(**PATIENT), put_away(cluster, on(member, "old"))
    await_heard(cluster, moved)
    stream = resumed.commands.run("sleep 3600", background=True, timeout=0)
    frozen = [member.part.process.pid, member.status()["pid"]]
    for pid in frozen:
        os.kill(pid, signal.SIGSTOP)
    try:
        # These wait for it in its sockets, and are read when it wakes.
        calls = [f"{moved.sandbox_id}/connect", f"{resumed.sandbox_id}/pause?wait=durable"]
        sockets = [socket.create_connection((member.part.address, 8000)) for _ in calls]
        for call, waiting in zip(calls, sockets, strict=True):
            waiting.sendall(
                f"POST /sandboxes/{call} HTTP/1.1\r\nHost: a\r\nX-API-Key: {KEY}\r\n\r\n".encode()
            )
        with pytest.raises(Exception, match=r"\w"):
            stream.wait()
        moved.connect(**PATIENT).files.write("/dev/shm/note", "new")
        put_away(cluster, moved)
        cluster.bed.await_state(member.part, "lost")
        assert len(member.vmms()) == 1
    finally:
        for pid in frozen:
            os.kill(pid, signal.SIGCONT)
    for waiting in sockets:
        with waiting, contextlib.suppress(ConnectionResetError):
            assert not waiting.recv(100).startswith(b"HTTP/1.1 2")
    cluster.bed.await_state(member.part, "ready")
    eventually(lambda: not member.vmms(), "it has ended its copies")
    assert cluster.outcome(resumed.sandbox_id)["reason"] == "node_lost"
    assert note_of(moved.connect()) == "new"
    assert note_of(on(member, "anew")) == "anew"


@pytest.mark.parametrize("what", ["etcd", "schedulers"])
def test_sandboxes_stay_reachable_without(cluster, what):
    bed, sandbox = cluster.bed, on(cluster.members[0])
    cluster.run("aenv", "node", "drain", "node-1")
    for part in [bed.etcd] if what == "etcd" else bed.schedulers:
        part.kill()
    # It remembers nothing, and the sandbox is no longer on the node that its ID names.
    bed.gateways[0].kill()
    bed.gateways[0].start()
    time.sleep(6)
    assert sandbox.commands.run("cat /dev/shm/note").stdout == "a note"
    made = Sandbox.create(**PATIENT)
    assert ids(cluster.http.get("/v2/sandboxes").json()) == [made.sandbox_id, sandbox.sandbox_id]
    keyed = cluster.http.post("/sandboxes", json={"templateID": "base"}, headers={"Idempotency-Key": what})
    assert keyed.status_code == (503 if what == "etcd" else 201), keyed.text


@pytest.mark.long
def test_a_frozen_node_holds_nothing_up_for_good_while_etcd_is_down(cluster):
    parent, frozen = on(cluster.members[0]), cluster.members[1].part.process.pid
    cluster.bed.etcd.kill()
    os.kill(frozen, signal.SIGSTOP)
    try:
        children = parent.fork(count=6, request_timeout=900)
        listed = cluster.http.get("/v2/sandboxes")
    finally:
        os.kill(frozen, signal.SIGCONT)
    born = {it.sandbox_id for it in [parent, *children] if isinstance(it, Sandbox)}
    assert (set(ids(listed.json())), listed.headers["x-missing-nodes"]) == (born, "1") and len(born) > 1


@pytest.mark.long
def test_a_sandbox_that_moved_to_a_node_which_dies_is_lost_though_no_scheduler_knew(cluster):
    sandbox = on(cluster.members[0], metadata={"job": "moved"})
    cluster.run("aenv", "node", "drain", "node-1")
    assert note_of(sandbox) == "a note"
    doomed = cluster.holder(sandbox).part
    for part in [*cluster.bed.schedulers, *cluster.bed.gateways]:
        part.kill()
    doomed.power_off()
    for part in [*cluster.bed.schedulers, *cluster.bed.gateways]:
        part.start()
    cluster.bed.await_state(doomed, "lost")
    outcome = cluster.outcome(sandbox.sandbox_id)
    assert (outcome["reason"], outcome["metadata"]) == ("node_lost", {"job": "moved"})


@pytest.mark.long
def test_a_node_that_only_etcd_cannot_hear_keeps_its_sandboxes(cluster):
    member = cluster.members[0]
    sandbox = on(member)
    member.part.cut_off(cluster.bed.etcd)
    cluster.bed.await_state(member.part, "away")
    time.sleep(12)
    assert (note_of(sandbox), cluster.bed.described()["node-1"]["state"]) == ("a note", "away")
    assert ids(cluster.http.get("/v2/sandboxes").json()) == [sandbox.sandbox_id]


def test_a_snapshot_starts_on_any_node_at_once(cluster):
    source, other = on(cluster.members[0], "first"), cluster.members[1]
    for note in ["first", "second"]:
        source.files.write("/dev/shm/note", note)
        source.create_snapshot(name="moving-name")
        made = other.http.post("/sandboxes", json={"templateID": "moving-name"}).raise_for_status().json()
        assert note_of(Sandbox.connect(made["sandboxID"])) == note

    # Its upload cannot end while this is in the way of its entry.
    obstacle = cluster.folder / "store/checkpoints" / made["sandboxID"]
    obstacle.touch()
    taken = cluster.http.post(f"/sandboxes/{made['sandboxID']}/snapshots").json()["snapshotID"]
    assert cluster.http.get(f"/snapshots/{taken}").json()["durability"] == "captured"
    assert cluster.holder(Sandbox.create(taken, **PATIENT)) is other
    obstacle.unlink()
    cluster.run("aenv", "node", "drain", "node-2", "--detach")
    started = Sandbox.create(taken, **PATIENT)
    assert (note_of(started), cluster.holder(started) is other) == ("second", False)


@pytest.mark.long
def test_a_full_node_passes_a_resume_on_and_a_full_cluster_refuses(cluster):
    def restart(members, **settings):
        for member in members:
            member.part.kill()
            member.part.env = {
                k: v for k, v in member.part.env.items() if k != "AENV_MEMORY_LIMIT"
            } | settings
            member.part.start()

    full = cluster.members[0]
    busy, paused = [on(member) for member in cluster.members], on(full, "paused")
    for sandbox in busy:
        sandbox.commands.run("sleep 3600", background=True, timeout=0).disconnect()
    paused.pause()
    try:
        restart([full], AENV_MEMORY_LIMIT="64MiB")
        assert (note_of(paused.connect(**PATIENT)), cluster.holder(paused) is full) == ("paused", False)
        paused.kill()
        restart(cluster.members[1:], AENV_MEMORY_LIMIT="64MiB")
        refused = cluster.http.post("/sandboxes", json={"templateID": "base"})
        assert (refused.status_code, "maximum number of concurrent" in refused.text) == (429, True)
    finally:
        restart(cluster.members)


@pytest.mark.long
def test_the_cache_of_every_node_is_steered_through_the_gateway(cluster):
    def cache(*arguments):
        return json.loads(cluster.run("aenv-cache", "--url", cluster.url, *arguments, "--json").stdout)

    def fetched():
        return [member.status()["store"]["bytes_fetched"] for member in cluster.members]

    cache("evict", "--all")
    before = fetched()
    assert len(cache("warm", "base", "--copies", "1")["nodes"]) == 1
    one = sum(fetched()) - sum(before)
    cache("evict", "--all")
    before = fetched()
    assert len(cache("warm", "base")["nodes"]) == 3
    assert 10 * MIB < sum(fetched()) - sum(before) <= 1.3 * one
    status = cache("status")
    assert [it["name"] for it in status["nodes"]] == ["node-1", "node-2", "node-3"]
    assert status["cache"]["bound_bytes"] == 3 * status["nodes"][0]["result"]["cache"]["bound_bytes"]
    cache("pin", "base", "--node", "node-2")
    assert [len(it["result"]["pins"]) for it in cache("status")["nodes"]] == [0, 1, 0]
    cache("unpin", "base")
    assert "is not pinned" in cluster.refuses("aenv-cache", "--url", cluster.url, "unpin", "base")
    assert "no-such" in cluster.refuses("aenv-cache", "--url", cluster.url, "warm", "no-such")


@pytest.mark.long
def test_with_tls_every_link_needs_a_certificate(fallback, tmp_path):
    def make(name, *flags):
        new = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
        files = ["-subj", f"/CN={name}", "-keyout", f"{name}.key", "-out", f"{name}.pem"]
        subprocess.run([*new, *files, *flags], cwd=tmp_path, check=True, capture_output=True)
        return f"{tmp_path}/{name}.pem", f"{tmp_path}/{name}.key"

    with clusters.empty(apart=True, **fallback) as bed:
        names = f"subjectAltName=DNS:aenv.internal,IP:{bed.network}.2"
        leaf, (ca, _) = ["-addext", names, "-addext", "basicConstraints=CA:false"], make("ca")
        cert, key = make("own", "-CA", "ca.pem", "-CAkey", "ca.key", *leaf)
        forged, forged_key = make("forged", *leaf)
        for link in ["CLUSTER", "ETCD"]:
            bed.env |= {f"AENV_{link}_CA": ca, f"AENV_{link}_CERT": cert, f"AENV_{link}_KEY": key}
        bed.start_etcd(
            "--cert-file",
            cert,
            "--key-file",
            key,
            "--trusted-ca-file",
            ca,
            "--client-cert-auth",
            scheme="https",
        )
        bed.start_schedulers(1)
        bed.start_gateway()
        first, second = bed.start_node(), bed.start_node()
        cluster = clusters.Cluster(bed).for_sdk()
        sandbox = on(cluster.members[0])
        cluster.run("aenv", "node", "drain", first.name)
        assert (note_of(sandbox), cluster.holder(sandbox).part) == ("a note", second)
        assert cluster.members[1].status()["peers"]["bytes_fetched"] > 0

        stranger = bed.start_gateway(AENV_CLUSTER_CERT=forged, AENV_CLUSTER_KEY=forged_key)
        assert cluster.http.get(f"{stranger.url}/v2/sandboxes").status_code == 503
        for address in [
            f"{first.address}:8001",
            f"{first.address}:8002",
            f"{bed.schedulers[0].address}:9090",
        ]:
            with pytest.raises(httpx.TransportError):
                cluster.http.get(f"http://{address}/health")
        with pytest.raises(RuntimeError, match="another store"):
            bed.start_node(AENV_STORE=f"file://{bed.folder}/another")
