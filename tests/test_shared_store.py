"""Two nodes and a collector that share nothing but a real S3 server."""

import concurrent.futures
import contextlib
import random
import subprocess

import httpx
import pytest
from e2b import Sandbox

from support import MIB, PATIENT, eventually
from support.layers import entry, write_tar
from support.node import Node
from support.s3 import minio, request


@pytest.fixture(scope="module")
def settings(fallback):
    with minio() as store, Node(**store, **fallback) as first:
        first.run("aenv-server", "setup")
        first.start().await_blank()
        first.reset()
        yield store | fallback


@pytest.fixture
def nodes(settings):
    with Node(**settings) as one, Node(**settings) as two:
        yield one.start(), two.start()


def import_noise(node, name):
    """Returns what its one file holds."""
    content = random.Random(name).randbytes(4 * MIB)
    node.run(
        "aenv-image",
        "import",
        f"rootfs:{write_tar(node.folder / 't', [entry('noise', content)])}",
        "--name",
        name,
    )
    return content


def stored(node):
    return node.json("aenv-image", "du", "--summary")["store"]


def test_a_paused_sandbox_resumes_on_any_node_and_never_on_two(nodes):
    nodes[0].for_sdk()
    sandbox = Sandbox.create(**PATIENT)
    route, owner = f"/sandboxes/{sandbox.sandbox_id}", nodes[0]
    assert nodes[1].http.get(route).status_code == 404

    for turn in range(4):
        owner.for_sdk()
        Sandbox.connect(sandbox.sandbox_id).commands.run(f"echo {turn} | tee -a /dev/shm/log >>log")
        assert owner.http.post(f"{route}/pause?wait=durable").status_code == 204
        assert owner.http.get(route).json()["durability"] == "durable"
        # First the other node alone, which leaves the first with an old record; then both at once.
        rivals = [node for node in nodes if turn > 1 or node is not owner]
        with concurrent.futures.ThreadPoolExecutor() as pool:
            answers = list(pool.map(lambda node: node.http.post(f"{route}/connect"), rivals))
        [owner] = [node for node, answer in zip(rivals, answers, strict=True) if answer.status_code == 201]
        assert all("runs on another node" in it.text for it in answers if it.status_code != 201)
        assert [len(node.vmms()) for node in nodes] == [int(node is owner) for node in nodes]

    [other] = [node for node in nodes if node is not owner]
    assert str(owner.home) in other.http.get(route).json()["message"]
    assert other.http.delete(route).status_code == 404
    owner.for_sdk()
    assert (
        Sandbox.connect(sandbox.sandbox_id).commands.run("cat log /dev/shm/log").stdout == "0\n1\n2\n3\n" * 2
    )

    owner.run("aenv", "pause", sandbox.sandbox_id, "--wait", "durable")
    assert other.http.delete(route).status_code == 204
    assert owner.http.post(f"{route}/connect").status_code == 404
    assert stored(owner)["kinds"]["sandboxes"]["count"] == 0
    for node in nodes:
        node.assert_idle()


def test_a_collection_spares_running_and_paused_sandboxes_of_a_deleted_image(nodes):
    node, collector = nodes
    collector.reset()
    collector.run("aenv-image", "gc")
    before = stored(node)["total"]["bytes"]
    contents = {name: import_noise(node, name) for name in ["running", "paused", "unused"]}
    node.for_sdk()
    running, paused = (Sandbox.create(name, **PATIENT) for name in ["running", "paused"])
    paused.files.write("/dev/shm/note", "kept")
    node.run("aenv", "pause", paused.sandbox_id, "--wait", "durable")
    collector.run("aenv-image", "delete", *contents)

    assert 4 * MIB < collector.json("aenv-image", "gc")["bytes_freed"] < 5 * MIB
    assert running.files.read("/noise", format="bytes") == contents["running"]
    node.reset()
    assert 4 * MIB < collector.json("aenv-image", "gc")["bytes_freed"] < 5 * MIB
    collector.run("aenv-image", "fsck", "--deep")

    collector.start("--gc-interval", "1s").for_sdk()
    paused = Sandbox.connect(paused.sandbox_id, **PATIENT)
    assert (paused.files.read("/dev/shm/note"), paused.files.read("/noise", format="bytes")) == (
        "kept",
        contents["paused"],
    )
    before += stored(node)["kinds"]["startup"]["bytes"]
    paused.kill()
    eventually(lambda: stored(node)["total"]["bytes"] < before + MIB, "the server has collected the rest")
    collector.kill_server()
    eventually(lambda: "aenv-image" not in collector.processes().values(), "its last collection has ended")


def test_a_node_that_was_given_up_starts_anew(nodes):
    node, _ = nodes
    status = node.status()
    members = eventually(
        lambda: [it for it in node.json("aenv-image", "gc", "--members") if it["id"] == status["node"]],
        "it has joined",
    )
    assert str(node.home) in members[0]["place"]
    nodes[1].reset()
    node.for_sdk()
    doomed = Sandbox.create(**PATIENT)
    assert "Fenced the node" in node.run("aenv-image", "gc", "--fence", status["node"]).stderr

    def reason():
        # The server starts anew too, and does not listen for a moment.
        with contextlib.suppress(httpx.TransportError):
            return node.outcome(doomed.sandbox_id).get("reason")

    assert eventually(reason, "what it ran has ended") == "node_lost"
    with Sandbox.create(**PATIENT) as sandbox:
        node.run("aenv", "pause", sandbox.sandbox_id, "--wait", "durable")
    assert node.status()["pid"] != status["pid"]


@pytest.mark.long
def test_abandoned_uploads_go_and_names_are_listed_in_pages(settings):
    with Node(**settings | {"AENV_STORE": "s3://sandboxes/other"}) as node:
        ours = f"other/blobs/ab/{'ab' * 32}"
        for key in [ours, "stranger/blobs/x"]:
            request(settings, "POST", f"/sandboxes/{key}?uploads=")
        assert node.json("aenv-image", "gc")["abandoned_uploads"]["count"] == 0, "it may be under way"
        for flags in [["--dry-run"], []]:
            assert node.json("aenv-image", "gc", "--grace", "0s", *flags)["abandoned_uploads"]["count"] == 1
        left = request(settings, "GET", "/sandboxes?uploads=")
        assert "stranger" in left and ours not in left

        # More than S3 gives in one page.
        names = [f"task-{number:04}:default" for number in range(1010)]
        source = write_tar(node.folder / "t", [entry("x")])
        lines = "".join(f"rootfs:{source} {name}\n" for name in ["a", *names, "z"])
        node.run("aenv-image", "import", "--from-file", "-", "--jobs", "64", "--progress=none", input=lines)
        assert [it["name"] for it in node.json("aenv-image", "list", "task-")] == names
        page = node.json("aenv-image", "list", "task-1", "--after", names[1001], "--limit", "3")
        assert [it["name"] for it in page] == names[1002:1005]
        head = subprocess.run(
            f"{node.program('aenv-image')} list | head -1",
            shell=True,
            env=node.env,
            capture_output=True,
            check=True,
        )
        assert (head.stdout.split()[0], head.stderr) == (b"a:default", b"")
