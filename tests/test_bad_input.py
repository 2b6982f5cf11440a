"""Mistakes get a message that names the cause, and leave nothing behind."""

import gzip
import os

import httpx
import pytest
from e2b import AuthenticationException, Sandbox, SandboxException

from support import MIB, eventually, free_port
from support.layers import entry, write_tar
from support.node import KEY, Node
from support.s3 import minio


def test_an_unknown_template(node):
    with pytest.raises(SandboxException, match=r'404.*"no/such:1" does not exist'):
        Sandbox.create("no/such:1")
    assert "does not exist" in node.refuses("aenv", "start", "--detach", "nothing")
    assert "does not exist" in node.refuses("aenv-image", "attach", "nothing")


def test_a_wrong_key(node):
    with pytest.raises(AuthenticationException, match="API key is wrong"):
        Sandbox.create(api_key="e2b_0000")
    assert "key" in node.refuses("aenv", "list", env={"AENV_API_KEY": "wrong"})
    without_key = httpx.get(f"{node.url}/v2/sandboxes", trust_env=False)
    assert without_key.json() == {"code": 401, "message": without_key.json()["message"]}
    assert httpx.get(f"{node.url}/health", trust_env=False).status_code == 200


@pytest.mark.parametrize(
    ("request_line", "body", "status", "cause"),
    [
        ("POST /v2/sandboxes", b"{", 400, "EOF"),
        ("POST /v2/sandboxes", b"{}", 400, "templateID"),
        ("POST /v2/sandboxes", b'{"templateID":"../x"}', 400, "not a valid name"),
        ("POST /v2/sandboxes", b'{"templateID":"base","timeout":-1}', 400, "timeout"),
        ("POST /v2/sandboxes", b'{"templateID":"base","cpuCount":0}', 400, "cpuCount"),
        ("POST /v2/sandboxes", b'{"templateID":"base","memoryMB":4000000000}', 400, "memoryMB"),
        ("POST /v2/sandboxes", b'{"templateID":"base","envVars":{"A=":"b"}}', 400, "envVars"),
        ("POST /v2/sandboxes", b'{"templateID":"base","metadata":{"a":1}}', 400, "metadata.a"),
        ("POST /v2/sandboxes", b'{"templateID":"base","mcp":{}}', 400, "mcp"),
        ("POST /v2/sandboxes", b'{"templateID":"base","iam":{"tokens":{"a":{}}}}', 400, "iam"),
        ("POST /v2/sandboxes", b'{"templateID":"base","volumeMounts":[{}]}', 400, "volumeMounts"),
        ("POST /v2/sandboxes", b'{"templateID":"base","network":{"rules":{"a.org":[]}}}', 400, "rules"),
        (
            "POST /v2/sandboxes",
            b'{"templateID":"base","network":{"egressProxy":{"a":1}}}',
            400,
            "egressProxy",
        ),
        ("POST /v2/sandboxes", b'{"templateID":"base","network":{"denyOut":["a.org"]}}', 400, "a.org"),
        ("POST /v2/sandboxes", b'{"templateID":"base","network":{"allowOut":["a.org"]}}', 400, "0.0.0.0/0"),
        ("POST /v2/sandboxes", b'{"templateID":"base","network":{"allowOut":[1]}}', 400, "network.allowOut"),
        ("POST /v2/sandboxes", b'{"templateID":"base","diskSizeMB":100000}', 400, "--disk-size"),
        ("POST /v2/sandboxes", b'{"templateID":"127.0.0.1:9/a:1"}', 404, "aenv pull"),
        ("POST /sandboxes-cold", b'{"templateID":"base"}', 400, "image"),
        ("PUT /sandboxes/none/paused-retention", b"{}", 400, "pausedRetentionSeconds"),
        ("GET /proxy/", b"", 400, "x-agentenv-target-port"),
        ("POST /secrets", b"{}", 501, "/secrets"),
        pytest.param("POST /v2/sandboxes", b" " * (MIB + 1), 413, "limit", id="too-large"),
        ("GET /v2/sandboxes?state=asleep", b"", 400, "asleep"),
        ("GET /v2/sandboxes?limit=many", b"", 400, "limit"),
        ("GET /v2/sandboxes?nextToken=x", b"", 400, "nextToken"),
        ("GET /sandboxes/%ff", b"", 400, "UTF-8"),
        ("POST /sandboxes/none/pause", b"", 404, "none was not found"),
        ("PUT /sandboxes/none", b"", 405, "Method"),
        ("POST /volumes", b"{}", 501, "/volumes"),
        ("GET /elsewhere", b"", 404, "/elsewhere"),
    ],
)
def test_a_bad_request_gets_e2bs_error_body(node, request_line, body, status, cause):
    response = node.http.request(*request_line.split(), content=body)
    assert (response.status_code, response.json()["code"]) == (status, status)
    assert cause in response.json()["message"]
    node.assert_idle()


@pytest.mark.parametrize("damage", ["cut", "flipped", "text"])
def test_a_damaged_archive(node, tmp_path, damage):
    whole = gzip.compress(write_tar(tmp_path / "tar", [entry("file", os.urandom(MIB))]).read_bytes())
    broken = {"cut": whole[:-5000], "flipped": whole[:5000] + b"?!" + whole[5002:], "text": b"no tar\n" * 200}
    (tmp_path / "broken.tar.gz").write_bytes(broken[damage])
    said = node.refuses("aenv-image", "import", f"rootfs:{tmp_path}/broken.tar.gz", "--name", "broken")
    assert any(cause in said for cause in ["damaged", "cut short", "not a tar"]), said
    assert "broken" not in node.run("aenv-image", "list").stdout


def test_a_disk_with_no_filesystem(node):
    device = node.run("aenv-image", "attach", "base", "--writable").stdout.removesuffix("\n")
    with open(device, "r+b") as disk:
        disk.write(bytes(4096))
    node.run("aenv-image", "detach", device, "--commit", "wrecked")
    with pytest.raises(SandboxException, match=r"400.*mount"):
        Sandbox.create("wrecked")
    node.assert_idle()


def test_a_create_whose_client_has_gone_leaves_nothing(node):
    started = node.log.read_text().count("reason=Killed")
    with pytest.raises(httpx.ReadTimeout):
        node.http.post("/v2/sandboxes", json={"templateID": "base"}, timeout=httpx.Timeout(10, read=0.05))
    eventually(lambda: node.log.read_text().count("reason=Killed") > started, "it is killed")
    node.assert_idle()


def test_an_unreachable_store(shared_node, tmp_path):
    address = f"127.0.0.1:{free_port()}"
    store = {"AENV_STORE": "s3://bucket", "AWS_ENDPOINT_URL": f"http://{address}", "AWS_REGION": "us-east-1"}
    vmm = shared_node.env.get("AENV_VMM", "auto")
    with Node(AWS_ACCESS_KEY_ID="a", AWS_SECRET_ACCESS_KEY="b", AENV_VMM=vmm, **store) as node:
        tar = write_tar(tmp_path / "tar", [entry("file")])
        for command in [
            ["aenv-server", "setup"],
            ["aenv-image", "list"],
            ["aenv-image", "import", f"rootfs:{tar}", "--name", "x"],
        ]:
            said = node.refuses(*command)
            assert address in said and "Connection refused" in said, said
        node.start().for_sdk()
        with pytest.raises(Exception, match=r"s3://bucket.*Connection refused"):
            Sandbox.create()
        node.assert_idle()


def test_a_store_that_refuses_us_or_has_no_bucket():
    with minio() as settings, Node(**settings) as node:
        assert "NoSuchBucket" in node.refuses("aenv-image", "list")
        assert "NoSuchBucket" in node.refuses("aenv-image", "export", "base", "raw:/nonexistent/disk")
        assert "credentials" in node.refuses("aenv-server", "setup", env={"AWS_SECRET_ACCESS_KEY": "wrong"})


def test_only_loopback_takes_any_key(shared_node):
    with Node(AENV_STORE=shared_node.store, AENV_VMM=shared_node.env.get("AENV_VMM", "auto")) as node:
        del node.env["AENV_API_KEY"]
        assert "only on loopback" in node.refuses("aenv-server", "--dev", "--api-addr", "0.0.0.0:0")

        node.start("--dev")
        assert node.http.get("/v2/sandboxes").status_code == 200
        assert "already serves" in node.refuses("aenv-server", "--api-addr", "127.0.0.1:0")
        node.kill_server()

        node.start()
        key_file = node.home / "api-key"
        assert str(key_file) in node.log.read_text()
        assert key_file.read_text().strip() not in node.log.read_text()
        for key, status in [(KEY, 401), (key_file.read_text().strip(), 200)]:
            assert node.http.get("/v2/sandboxes", headers={"X-API-Key": key}).status_code == status
