"""Real daemons that share chunks, with a stand-in for the scheduler; and `aenv-cache` over HTTP."""

import contextlib
import json
import os
import signal
import socket
import socketserver
import subprocess
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import pytest

from support import MIB, eventually, free_port
from support.layers import entry, write_tar
from support.node import KEY, Node

SIZE = 6 * MIB


@contextlib.contextmanager
def running(server):
    threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
    with server:
        try:
            yield server
        finally:
            server.shutdown()


class Peer(Node):
    """A blockd without a server."""

    def __init__(self, **settings):
        super().__init__(**settings)
        self.address = f"127.0.0.1:{free_port()}"

    def reset(self):
        self.run("aenv-blockd", "reset")

    def share(self, secret="secret", tls=None, **changes):
        credentials = {"secrets": [secret], "tls": tls}
        sharing = {"address": self.address, "credentials": credentials, "directory": str(self.folder)}
        envelope = {"version": 2, "store": self.store, "request": {"share": sharing | changes}}
        with tempfile.TemporaryDirectory() as short, socket.socket(socket.AF_UNIX) as connection:
            Path(short, "blockd").symlink_to(self.home / "blockd")
            connection.connect(f"{short}/blockd/socket")
            connection.sendall(json.dumps(envelope).encode() + b"\n")
            return json.loads(connection.makefile().readline())

    def read_disk(self):
        device = Path(self.run("aenv-image", "attach", "image").stdout.removesuffix("\n"))
        data = device.read_bytes()
        self.run("aenv-image", "detach", device)
        return data


@pytest.fixture(scope="module")
def origin():
    with Peer() as node:
        tar = write_tar(node.folder / "rootfs.tar", [entry("data", os.urandom(SIZE))])
        node.run("aenv-image", "import", f"rootfs:{tar}", "--name", "image", "--disk-size", "64MiB")
        node.run("aenv-image", "export", "image", f"raw:{node.folder / 'disk'}")
        node.disk = (node.folder / "disk").read_bytes()
        yield node


@pytest.fixture
def peers(origin):
    holders, lock = {}, threading.Lock()

    class Sources(socketserver.StreamRequestHandler):
        def handle(self):
            me, layers = self.server.asker, json.loads(self.rfile.readline())
            with lock:
                lists = [holders.setdefault(layer, []) for layer in layers]
                for it in lists:
                    it.append(me)
                self.wfile.write(json.dumps([it[: it.index(me)][:3] for it in lists]).encode() + b"\n")

    with contextlib.ExitStack() as stack:
        nodes = [stack.enter_context(Peer(AENV_STORE=origin.store)) for _ in range(3)]
        for node in nodes:
            server = socketserver.UnixStreamServer(str(node.folder / "sources"), Sources)
            server.asker = node.address
            stack.enter_context(running(server))
            node.run("aenv-cache", "evict", "--all")
            assert node.share() == {"Ok": []}
        yield nodes


# A daemon's patience with its peers is fixed, and a machine that is busy enough outlasts it.
@pytest.mark.long
@pytest.mark.parametrize("how", ["read in turn", "read together", "warm together"])
def test_three_cold_nodes_read_the_store_once(origin, peers, how):
    def fetch(node):
        if how == "warm together":
            node.run("aenv-cache", "warm", "image")
        assert node.read_disk() == origin.disk

    with ThreadPoolExecutor(1 if how == "read in turn" else 3) as pool:
        list(pool.map(fetch, peers))
    statuses = [node.status() for node in peers]
    from_store = sum(it["store"]["bytes_fetched"] for it in statuses)
    print(f"{how}: {from_store / SIZE:.3f}")
    assert SIZE <= from_store <= 1.3 * SIZE
    assert sum(it["peers"]["bytes_fetched"] for it in statuses) >= 1.7 * SIZE
    assert sum(it["peers"]["bytes_served"] for it in statuses) >= 1.7 * SIZE


@pytest.mark.long
def test_with_tls_only_nodes_that_have_a_certificate_get_chunks(origin, peers, tmp_path):
    new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    own = "-addext subjectAltName=DNS:aenv.internal -addext basicConstraints=CA:FALSE -CA ca -CAkey ca.key"
    for rest in ["-subj /CN=ca -out ca -keyout ca.key", f"-subj /CN=node -out node -keyout node.key {own}"]:
        subprocess.run(f"{new} {rest}".split(), cwd=tmp_path, check=True, capture_output=True)
    tls = [str(tmp_path / "ca"), {"certificate": str(tmp_path / "node"), "key": str(tmp_path / "node.key")}]
    for node in peers[:2]:
        assert "Ok" in node.share(tls=tls)
    assert all(node.read_disk() == origin.disk for node in peers)
    assert [node.status()["peers"]["bytes_fetched"] >= SIZE for node in peers] == [False, True, False]
    assert peers[2].status()["peers"]["failures"] > 0


def test_a_frozen_a_dead_or_a_strange_peer_changes_no_read(origin, peers):
    first, second, third = peers
    assert first.read_disk() == origin.disk
    pid = first.status()["pid"]
    os.kill(pid, signal.SIGSTOP)
    try:
        assert second.read_disk() == origin.disk
    finally:
        os.kill(pid, signal.SIGKILL)
    third.share(secret="another")
    assert third.read_disk() == origin.disk
    for node in [second, third]:
        assert node.status()["peers"]["bytes_fetched"] == 0
    assert second.status()["peers"]["bytes_served"] == 0


def test_sharing_follows_its_settings_and_tells_what_is_held(origin):
    def listens(address):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", int(address.split(":")[1]))) == 0

    with Peer(AENV_STORE=origin.store) as node, socket.create_server(("127.0.0.1", 0)) as taken:
        node.run("aenv-cache", "warm", "image")
        [holding] = node.share(address=None)["Ok"]
        assert 0.6 * SIZE < holding["cached_bytes"] < 1.5 * SIZE and not listens(node.address)
        busy = f"127.0.0.1:{taken.getsockname()[1]}"
        assert f"cannot listen on {busy}" in node.share(address=busy)["Err"]["message"]
        for secret in ["one", "one", "two"]:
            assert node.share(secret) == {"Ok": [holding]} and listens(node.address)
        assert "Ok" in node.share(address=None) and not listens(node.address)

        node.kill_blockd()
        eventually(lambda: "aenv-blockd" not in node.processes().values(), "blockd has ended")
        node.run("aenv-cache", "resize", "1GiB")
        assert node.share() == {"Ok": [holding]}
        node.run("aenv-cache", "evict", "--all")
        assert node.share() == {"Ok": []}
        # Nothing listens on the socket for sources.
        assert node.read_disk() == origin.disk


@pytest.fixture
def gateway(origin):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            server.asked = (self.command, unquote(self.path), json.loads(body or "null"))
            status, *lines = server.answer if self.headers["X-API-Key"] == KEY else [401]
            self.send_response(status)
            self.end_headers()
            self.wfile.write("".join(json.dumps(line) + "\n" for line in lines).encode())

        do_GET = do_POST

    def ask(answer, *arguments, **options):
        server.answer = answer
        url = f"http://127.0.0.1:{server.server_port}"
        # It must need nothing of this node's.
        env = {"AENV_CONFIG": "/nonexistent", "AENV_HOME": "/nonexistent"} | options
        return origin.run("aenv-cache", *arguments, "--url", url, check=False, env=env)

    with running(ThreadingHTTPServer(("127.0.0.1", 0), Handler)) as server:
        server.ask = ask
        yield server


def test_status_over_http_has_a_row_for_each_node(origin, gateway):
    one = origin.json("aenv-cache", "evict", "--all")
    one["peers"]["bytes_fetched"] = 3 * MIB
    both = one | {"nodes": [{"nodeID": f"0{name}", "name": name, "result": one} for name in "ab"]}
    assert "3.0 MiB fetched" in gateway.ask([200, one], "status").stdout
    assert gateway.asked == ("GET", "/cache", None)
    table = gateway.ask([200, both], "--node", "a", "--node", "b", "status").stdout
    assert [row.split("\t")[::5] for row in table.splitlines()] == [["a", "3.0 MiB"], ["b", "3.0 MiB"]]
    assert gateway.asked == ("GET", "/cache?nodes=a,b", None)
    assert json.loads(gateway.ask([200, both], "resize", "1GiB", "--json").stdout) == both
    assert gateway.asked == ("POST", "/cache/resize", {"size": 1 << 30})
    assert gateway.ask([200, both], "evict", "--all").stdout == table
    assert gateway.asked == ("POST", "/cache/evict", {"all": True})


def test_jobs_over_http_report_progress_and_failures(origin, gateway):
    counts = {"found": 2, "done": 2, "failed": 0, "bytes_planned": MIB, "bytes_fetched": MIB}
    outcome = counts | {"failures": [], "warning": None, "nodes": [{}, {}]}
    events = [counts | {"event": "progress"}, outcome | {"event": "done"}]
    warmed = gateway.ask([200, *events], "warm", "a", "--startup", "--copies", 2, "--progress", "json")
    assert [json.loads(line) for line in warmed.stdout.splitlines()] == events
    assert gateway.asked == (
        "POST",
        "/cache/warm?copies=2",
        {"names": ["a"], "prefixes": [], "startup": True},
    )
    pinned = gateway.ask([200, outcome], "pin", "--prefix", "t/", "--rate", "1MiB")
    assert pinned.stdout == "pinned 2 images in all on 2 nodes; fetched 1.0 MiB\n"
    assert gateway.asked == ("POST", "/cache/pin", {"names": [], "prefixes": ["t/"], "rate": MIB})

    for answer, command, cause in [
        ([200, events[0], {"event": "error", "message": "b: no room"}], "warm", "b: no room"),
        ([200, events[0]], "warm", "ended early"),
        ([409, {"code": 409, "message": "a: it is pinned"}], "evict", "a: it is pinned"),
        ([502], "unpin", "answered 502"),
        ([200, "hello"], "unpin", "did not answer as aenv does"),
    ]:
        failed = gateway.ask(answer, command, "a")
        assert failed.returncode == 1 and cause in failed.stderr
    assert "AENV_API_KEY" in gateway.ask([200], "status", AENV_API_KEY=None).stderr
    assert "--url" in origin.refuses("aenv-cache", "warm", "a", "--copies", 1)
    assert "--url" in origin.refuses("aenv-cache", "status", "--node", "a")
    assert "cannot reach" in origin.refuses(
        "aenv-cache", "status", "--url", f"http://127.0.0.1:{free_port()}"
    )
