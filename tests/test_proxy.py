"""Reaching a guest's ports through the server."""

import json
import socket
import subprocess
import sys
import time

import httpx
import pytest
from e2b import Sandbox
from websockets.sync.client import connect

from support import MIB, clients, eventually, free_port
from support.node import KEY, PROGRAMS, Node


def serving(**options):
    sandbox = Sandbox.create(timeout=3600, **options)
    sandbox.files.write("web.py", (clients.PROGRAMS / "web.py").read_text())
    sandbox.commands.run("python3 web.py >log 2>&1", background=True, timeout=0).disconnect()
    eventually(lambda: sandbox.files.exists("ready"), "the guest's servers listen")
    return sandbox


@pytest.fixture(scope="class")
def guest(shared_node):
    shared_node.for_sdk()
    with serving() as sandbox:
        yield sandbox


@pytest.fixture
def web(shared_node):
    """A client with no key."""
    with httpx.Client(base_url=shared_node.url, timeout=300, trust_env=False) as client:
        yield client


def to(sandbox, port):
    return {"Host": sandbox.get_host(port)}


class TestOneGuest:
    @pytest.mark.parametrize("port", [8001, 8002], ids=["any-address", "loopback"])
    def test_each_way_of_routing(self, web, guest, port):
        for prefix, headers in [
            ("", to(guest, port)),
            ("", {"E2b-Sandbox-Id": guest.sandbox_id, "E2b-Sandbox-Port": str(port)}),
            ("/proxy", {"x-agentenv-sandbox-id": guest.sandbox_id, "x-agentenv-target-port": str(port)}),
        ]:
            # The API has this path too.
            seen = web.post(f"{prefix}/sandboxes/a%2Fb?c=%20", headers=headers, content="é").json()
            assert (seen["path"], seen["body"]) == ("/sandboxes/a%2Fb?c=%20", "é")
            assert web.get(f"{prefix}/missing", headers=headers).status_code == 404

    def test_get_host_needs_no_dns(self, guest):
        curl = ["curl", "--silent", "--fail", "--noproxy", "*", f"http://{guest.get_host(8001)}/proxy"]
        assert json.loads(subprocess.check_output(curl))["path"] == "/proxy"

    def test_the_guest_sees_its_own_keys_and_never_ours(self, web, guest):
        def seen(key):
            headers = to(guest, 8001) | {"X-API-Key": key, "Authorization": f"Bearer {key}"}
            return web.get("/", headers=headers).text

        assert KEY not in seen(KEY)
        assert seen("its-own").count("its-own") == 2

    def test_a_closed_port_is_told_from_a_missing_sandbox(self, web, guest):
        for port in [8999, 49982]:
            closed = web.get("/", headers=to(guest, port))
            assert closed.status_code == closed.json()["code"] == 502
            assert "port is not open" in closed.text and "was not found" not in closed.text
        missing = web.get("/", headers={"Host": f"80-{'a' * 20}.localhost"})
        assert (missing.status_code, "was not found" in missing.text) == (502, True)

    def test_events_are_not_held_back(self, web, guest):
        with web.stream("GET", "/events", headers=to(guest, 8002)) as response:
            lines = filter(None, response.iter_lines())
            assert next(lines) == "data: first"
            web.get("/go-on", headers=to(guest, 8001))
            assert list(lines) == ["data: second"]

    @pytest.mark.parametrize("port", [8001, 8002], ids=["any-address", "loopback"])
    def test_web_sockets(self, web, guest, port):
        plain = socket.create_connection((web.base_url.host, web.base_url.port))
        with connect(f"ws://{guest.get_host(port)}/", sock=plain, open_timeout=300) as talk:
            for text in ["one", "two"]:
                talk.send(text)
                assert talk.recv() == text[::-1]

    def test_a_client_that_does_not_read_holds_the_guest_back(self, web, guest):
        def sent():
            time.sleep(1)
            return web.get("/", headers=to(guest, 8001)).json()["sent"]

        with web.stream("GET", "/flood", headers=to(guest, 8002)):
            # What the sockets' buffers on the way hold.
            assert 0 < eventually(lambda: (first := sent()) == sent() and first, "it stands still") < 64 * MIB

    def test_port_forward(self, shared_node, guest):
        command = [PROGRAMS / "aenv", "port-forward", guest.sandbox_id[:8], ":8007", "--json"]
        with subprocess.Popen(command, env=shared_node.env, stdout=subprocess.PIPE) as forward:
            try:
                host, port = json.loads(forward.stdout.readline())["address"].split(":")
                with socket.create_connection((host, int(port))) as client:
                    client.sendall(b"\0you")
                    client.shutdown(socket.SHUT_WR)
                    assert client.makefile("rb").read() == b"hello \0you"
            finally:
                forward.kill()


def test_the_terms_of_a_private_sandbox(node, web):
    network = {"allow_public_traffic": False, "mask_request_host": "inside:${PORT}", "https_ports": [8443]}
    network["expose_localhost_ports"] = False
    sandbox = serving(network=network, lifecycle={"on_timeout": "pause", "auto_resume": True})
    [child] = sandbox.fork()

    def get(port, holder):
        token = {"E2B-Traffic-Access-Token": holder.traffic_access_token} if holder else {}
        return web.get("/", headers=to(sandbox, port) | token)

    assert get(8443, sandbox).json()["headers"]["host"] == "inside:8443"
    assert "port is not open" in get(8002, sandbox).text
    sandbox.pause()
    assert [get(8001, holder).status_code for holder in [None, child]] == [403, 403]
    assert sandbox.get_info().state == "paused"
    answer = get(8001, sandbox)
    assert answer.status_code == 200, "a request with its token resumes it"
    assert sandbox.traffic_access_token not in answer.text

    headers = to(child, 8001) | {"E2B-Traffic-Access-Token": child.traffic_access_token}
    with web.stream("GET", "/events", headers=headers) as cut:
        child.kill()
        with pytest.raises(httpx.TransportError):
            cut.read()


CREATE = "import e2b; print(e2b.Sandbox.create().sandbox_id)"
USE = """
import e2b, sys, urllib.request
sandbox = e2b.Sandbox.connect(sys.argv[1])
sandbox.files.write("note", "over TLS")
print(sandbox.commands.run("cat note").stdout, urllib.request.urlopen(sandbox.download_url("note")).read())
"""
BUILD = """
from e2b import Template
Template.build(Template(file_context_path=".").from_template("base").copy("ca.pem", "ca.pem"), "over-tls")
print(Template.delete("over-tls"))
"""


@pytest.mark.long
def test_the_sdk_with_only_a_domain(shared_node, fallback, tmp_path):
    def openssl(subject, name, *flags):
        new = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
        files = ["-keyout", f"{name}.key", "-out", f"{name}.pem"]
        subprocess.run([*new, "-subj", subject, *files, *flags], cwd=tmp_path, check=True)

    openssl("/CN=authority", "ca")
    extensions = ["-addext", "subjectAltName=DNS:*.aenv.test", "-addext", "basicConstraints=CA:false"]
    openssl("/CN=aenv", "own", "-CA", "ca.pem", "-CAkey", "ca.key", *extensions)
    port = free_port()
    tls = {"AENV_TLS_CERT": f"{tmp_path}/own.pem", "AENV_TLS_KEY": f"{tmp_path}/own.key"}
    tls |= {"AENV_TLS_ADDR": f"127.0.0.1:{port}", "AENV_DOMAIN": f"aenv.test:{port}"}
    with Node(**fallback, **tls, AENV_STORE=shared_node.store) as node:
        assert "cannot be used with" in node.refuses("aenv-server", "--tls-key", tmp_path / "ca.key")
        node.start()
        env = {"E2B_DOMAIN": tls["AENV_DOMAIN"], "E2B_API_KEY": KEY, "SSL_CERT_FILE": f"{tmp_path}/ca.pem"}
        (tmp_path / "resolv.conf").write_text("nameserver 127.0.0.1\n")

        def python(known_name, *arguments):
            """A private hosts file stands in for wildcard DNS."""
            (tmp_path / "hosts").write_text(f"127.0.0.1 api.aenv.test {known_name}\n")
            script = 'for f in hosts resolv.conf; do mount --bind $f /etc/$f || exit; done; exec "$@"'
            command = ["unshare", "--mount", "sh", "-c", script, "-", sys.executable, "-c", *arguments]
            return clients.run(
                node, *command, env=env | {"PATH": "/usr/bin:/bin"}, cwd=tmp_path
            ).stdout.strip()

        with socket.create_connection(("127.0.0.1", port)):  # A silent client holds nobody up.
            sandbox_id = python("", CREATE)
        assert python(f"49983-{sandbox_id}.aenv.test", USE, sandbox_id) == "over TLS b'over TLS'"
        assert python("", BUILD) == "True"
