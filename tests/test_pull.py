"""Images that come from a registry through the API, and go back to one."""

import json
import shutil
import subprocess

import pytest
from e2b import Sandbox

from support import MIB, free_port
from support.layers import debian_python, entry, write_tar
from support.node import Node
from support.registry import registry


@pytest.fixture
def address(tmp_path):
    with registry(tmp_path) as address:
        yield address


def pull(node, **body):
    response = node.http.post("/images/pull", json=body)
    assert response.status_code == 200, response.text
    return [json.loads(line) for line in response.text.splitlines()]


def test_a_pulled_image_starts(node, address):
    reference = f"{address}/team/task:1"
    push = ["skopeo", "--insecure-policy", "copy", "--dest-tls-verify=false"]
    subprocess.run([*push, f"oci:{debian_python()}:latest", f"docker://{reference}"], check=True)

    *progress, done = pull(node, reference=reference)
    assert {event["event"] for event in progress} == {"progress"}
    assert (done["event"], done["name"]) == ("done", reference)
    assert node.run("aenv", "pull", reference, "--name", "task").stdout == "task:default\n"
    for name in [reference, "task"]:
        assert Sandbox.create(name).commands.run("python3 hello.py").stdout.startswith("hello from Python")


def test_a_failed_pull_says_why(node, address):
    assert "has no image no/such:1" in node.refuses("aenv", "pull", f"{address}/no/such:1")
    assert "Connection refused" in node.refuses("aenv", "pull", f"127.0.0.1:{free_port()}/app:1")
    assert "not a valid name" in node.refuses("aenv", "pull", f"{address}/app", "--name", "../x")


def test_the_api_never_reads_the_servers_files(node, tmp_path):
    tar = write_tar(tmp_path / "tar", [entry("secret")])
    for source in [
        f"rootfs:{tar}",
        f"oci:{debian_python()}",
        f"docker-archive:{tar}",
        f"overlaybd:{tar}",
        str(tar),
    ]:
        assert node.http.post("/images/pull", json={"reference": source, "name": "leak"}).status_code == 400
    assert "leak" not in node.run("aenv-image", "list").stdout


def test_an_overlaybd_image_starts_in_place_and_is_copied_before_a_pause_is_durable(node, address, tmp_path):
    reference = f"{address}/stock/base:1"
    node.run("aenv-image", "export", "base", f"docker://{reference}", "--overlaybd")

    with Node(AENV_VMM=node.env.get("AENV_VMM", "auto")) as other:
        other.start().for_sdk().await_blank()
        assert pull(other, reference=reference)[-1]["bytes_stored"] < MIB
        sandbox = Sandbox.create(reference)
        assert sandbox.commands.run("whoami | tee note; python3 -c 'print(6 * 7)'").stdout == "user\n42\n"
        assert not (other.home / "store/blobs").exists()

        sandbox.pause()
        other.await_durable()
        shutil.rmtree(tmp_path / "registry")
        other.empty_cache()
        other.start()
        assert (
            sandbox.connect().commands.run("cat note; git --version").stdout.startswith("user\ngit version")
        )
