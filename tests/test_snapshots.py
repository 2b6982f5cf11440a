"""Snapshots that users take: by the SDK and the command, with and without memory, and going back to one."""

import json
import os
import shutil
import subprocess

import pytest
from e2b import Sandbox, SandboxState

from support import MIB, PATIENT, eventually, on_both_vmms
from support.node import Node

WHERE = ["/dev/shm/note", "/home/user/note"]


def write(sandbox, text):
    for path in WHERE:
        sandbox.files.write(path, text)


def notes(sandbox):
    """What it has in its memory and on its disk."""
    return [sandbox.files.read(path) if sandbox.files.exists(path) else None for path in WHERE]


def notes_of(template):
    with Sandbox.create(template, **PATIENT) as sandbox:
        return notes(sandbox)


def listed(node, **query):
    return node.http.get("/snapshots", params=query).raise_for_status().json()


def test_a_snapshot_is_a_template_at_once_and_outlives_its_sandbox_and_parent(node):
    sandbox = Sandbox.create(metadata={"job": "7"}, envs={"A": "kept"})
    stream = sandbox.commands.run("read line; echo $line", background=True, stdin=True)
    write(sandbox, "first")
    first = sandbox.create_snapshot(name="team/step")
    assert (first.names, notes_of("team/step")) == (["team/step:default"], ["first"] * 2)
    write(sandbox, "second")
    second = sandbox.create_snapshot(name="team/step")
    assert notes_of("team/step") == ["second"] * 2
    stream.send_stdin("unbroken\n")
    assert stream.wait().stdout == "unbroken\n"

    for snapshot in [first, second]:
        node.http.get(f"/snapshots/{snapshot.snapshot_id}?wait=durable").raise_for_status()
    template = sandbox.get_info().template_id
    sandbox.kill()
    found = listed(node, sandboxID=sandbox.sandbox_id)
    assert [(it["snapshotID"], it["parentID"], it["names"]) for it in found] == [
        (first.snapshot_id, template, []),
        (second.snapshot_id, first.snapshot_id, ["team/step:default"]),
    ]
    for it in found:
        assert (it["metadata"], it["durability"], it["memory"]) == ({"job": "7"}, "durable", True)
        assert 0 < it["exclusiveBytes"] < 8 * MIB
    pages = Sandbox.list_snapshots(sandbox.sandbox_id, limit=1)
    assert [pages.next_items()[0].snapshot_id for _ in found] == [first.snapshot_id, second.snapshot_id]
    assert not pages.has_next
    assert listed(node, name="team/step") == found[1:]
    assert notes_of(first.snapshot_id) == ["first"] * 2, "an ID never comes to mean another state"

    assert (Sandbox.delete_snapshot(first.snapshot_id), Sandbox.delete_snapshot(first.snapshot_id)) == (
        True,
        False,
    )
    with pytest.raises(Exception, match="does not exist"):
        Sandbox.create(first.snapshot_id)
    assert node.json("aenv-image", "gc")["snapshots"]["count"] >= 1
    node.run("aenv-cache", "evict", "--all")
    with Sandbox.create("team/step") as copy:
        assert (notes(copy), copy.commands.run("echo $A").stdout) == (["second"] * 2, "kept\n")
    assert Sandbox.delete_snapshot("team/step")
    assert listed(node) == []


@on_both_vmms
def test_a_disk_only_snapshot_is_clean_and_whole_and_leaves_out_free_blocks(node, sandbox):
    sandbox.commands.run(
        "head -c 24M /dev/urandom >gone; sync; rm gone; head -c 1M /dev/urandom >unsynced", **PATIENT
    )
    write(sandbox, "kept")
    digest = sandbox.commands.run("sha256sum unsynced", **PATIENT).stdout
    create = ["snapshot", "create", sandbox.sandbox_id, "--name", "disk", "--disk-only", "--wait", "durable"]
    taken = node.json("aenv", *create)
    assert (taken["memory"], taken["durability"]) == (False, "durable")
    assert MIB < taken["exclusiveBytes"] < 2 * MIB

    node.run("aenv-image", "export", "disk", f"raw:{node.folder}/disk")
    features = subprocess.run(
        ["dumpe2fs", "-h", node.folder / "disk"], check=True, capture_output=True
    ).stdout
    assert b"needs_recovery" not in features
    subprocess.run(["e2fsck", "-fn", node.folder / "disk"], check=True)
    with Sandbox.create("disk", **PATIENT) as copy:
        assert notes(copy) == [None, "kept"]
        assert copy.commands.run("sha256sum unsynced", **PATIENT).stdout == digest
    again = "head -c 2M /dev/urandom >more; sync; echo 3 | sudo tee /proc/sys/vm/drop_caches >/dev/null"
    assert sandbox.commands.run(f"{again}; sha256sum unsynced", **PATIENT).stdout == digest

    [row] = node.run("aenv", "snapshot", "list").stdout.splitlines()
    assert row.split("\t")[:3] == [taken["snapshotID"], "disk:default", sandbox.sandbox_id]
    assert "does not exist" in node.refuses("aenv", "snapshot", "delete", "no/such", "disk")
    assert listed(node) == []

    write(sandbox, "later")
    assert sandbox.pause(mode="filesystem")
    assert node.http.get(f"/sandboxes/{sandbox.sandbox_id}").json()["pauseMode"] == "filesystem"
    assert notes(sandbox.connect()) == [None, "later"]


def test_a_rollback_keeps_the_id_and_a_failed_one_loses_nothing(node, sandbox):
    write(sandbox, "then")
    then = sandbox.create_snapshot().snapshot_id
    [child] = node.json("aenv", "fork", sandbox.sandbox_id)
    child = Sandbox.connect(child["sandboxID"])
    of_child = child.create_snapshot().snapshot_id
    for member in [sandbox, child]:
        write(member, "now")

    for wrong, cause in [(of_child, "is not a snapshot of"), ("nothing", "does not exist")]:
        assert cause in node.refuses("aenv", "rollback", sandbox.sandbox_id, wrong)
    assert notes(sandbox) == ["now"] * 2
    child.pause()
    for member in [sandbox, child]:
        node.run("aenv", "rollback", member.sandbox_id, then)
        assert (notes(member), member.commands.run("hostname").stdout) == (
            ["then"] * 2,
            f"{member.sandbox_id}\n",
        )
    assert len(node.vmms()) == 2
    node.run("aenv", "rollback", sandbox.sandbox_id, "base")
    assert notes(sandbox) == [None, None]
    node.run("aenv", "snapshot", "delete", then, of_child)


@on_both_vmms
def test_a_pause_whose_capture_fails_is_really_paused_and_can_really_run_again(node, sandbox):
    route, captures = f"/sandboxes/{sandbox.sandbox_id}", node.home / "blockd/captures"
    ticks = "cat /dev/shm/ticks | wc -l"
    sandbox.commands.run(
        "while sleep 0.2; do echo; done >/dev/shm/ticks", background=True, timeout=0
    ).disconnect()
    eventually(lambda: not any(captures.iterdir()), "nothing else is being uploaded")
    captures.rmdir()
    try:
        write(sandbox, "first")
        assert sandbox.pause()
        assert "captures" in node.refuses("aenv", "pause", sandbox.sandbox_id)
        detail = node.http.get(route).json()
        assert (detail["state"], detail["durability"], sandbox.is_running()) == ("paused", "frozen", False)
        before = sandbox.connect().commands.run(ticks).stdout
        eventually(lambda: sandbox.commands.run(ticks).stdout != before, "it runs")

        write(sandbox, "second")
        assert sandbox.pause()
        node.kill_server()
    finally:
        captures.mkdir()
    node.start()
    eventually(
        lambda: node.http.get(route).json()["durability"] == "durable", "the next server has finished it"
    )
    assert (node.vmms(), notes(sandbox.connect())) == ([], ["second"] * 2)


def test_a_snapshot_that_the_store_refuses_at_first_gets_there_after_a_restart(node, sandbox):
    obstacle = node.home / "store/checkpoints" / sandbox.sandbox_id
    obstacle.parent.mkdir(exist_ok=True)
    obstacle.touch()
    write(sandbox, "kept")
    said = node.refuses(
        "aenv", "snapshot", "create", sandbox.sandbox_id, "--name", "late", "--wait", "durable"
    )
    assert "is captured, but not durable yet" in said
    sandbox.kill()
    node.kill_server()
    node.kill_blockd()
    node.start()
    assert [it["durability"] for it in listed(node, name="late")] == ["captured"]
    node.run("aenv-image", "gc")
    assert notes_of("late") == ["kept"] * 2

    obstacle.unlink()
    eventually(lambda: node.json("aenv-image", "list", "late"), "it has its name in the store")
    node.run("aenv-image", "fsck")
    node.run("aenv-image", "delete", "late")
    eventually(lambda: listed(node) == [], "its entry has gone with its name")


@pytest.mark.long
def test_what_another_vmm_cannot_restore_says_so_and_starts_from_its_disk(node, fallback, sandbox):
    write(sandbox, "kept")
    sandbox.commands.run("sync")
    taken = node.run("aenv", "snapshot", "create", sandbox.sandbox_id, "--wait", "durable").stdout.strip()
    node.run("aenv", "pause", sandbox.sandbox_id, "--wait", "durable")

    # The real QEMU, which claims to be a later one.
    with Node(AENV_STORE=node.store, **fallback) as upgraded:
        wrapper = upgraded.folder / "qemu-system-x86_64"
        real = shutil.which(wrapper.name)
        claim = rf'[ "$1" != --version ] || {{ {real} --version | sed -E "s/\.[0-9]+ /.99 /"; exit; }}'
        wrapper.write_text(f'#!/bin/sh\n{claim}\nexec {real} "$@"\n')
        wrapper.chmod(0o755)
        upgraded.env["PATH"] = f"{upgraded.folder}:{os.environ['PATH']}"
        upgraded.start().for_sdk()
        for attempt in [lambda: Sandbox.create(taken), lambda: Sandbox.connect(sandbox.sandbox_id)]:
            with pytest.raises(Exception, match=r"this node runs QEMU \S+\.99 .*memory: false"):
                attempt()
        assert Sandbox.get_info(sandbox.sandbox_id).state == SandboxState.PAUSED

        started = json.loads(upgraded.run("aenv", "start", taken, "--from-disk", "-d", "--json").stdout)
        for copy in [
            Sandbox.connect(started["sandboxID"]),
            Sandbox.connect(sandbox.sandbox_id, on_resume="reboot"),
        ]:
            assert notes(copy) == [None, "kept"]
            copy.kill()
    node.run("aenv", "snapshot", "delete", taken)
    assert node.http.get(f"/sandboxes/{sandbox.sandbox_id}").status_code == 404


def test_snapshots_wait_and_are_then_refused_while_too_much_waits_for_the_store(node, fallback):
    with Node(AENV_STORE=node.store, AENV_BACKLOG_SIZE="1KiB", **fallback) as small:
        small.start().for_sdk()
        sandbox = Sandbox.create(**PATIENT)
        # Most new locators then have nowhere to go, so an upload soon fails.
        locators = node.home / "store/locators"
        obstacles = [path for number in range(256) if not (path := locators / f"{number:02x}").exists()]
        for path in obstacles:
            path.symlink_to("nowhere")
        try:
            taken = [sandbox.create_snapshot().snapshot_id]
            with pytest.raises(Exception, match="waiting for the store"):
                for _ in range(20):
                    taken.append(sandbox.create_snapshot().snapshot_id)
        finally:
            for path in obstacles:
                path.unlink()
        assert sandbox.commands.run("echo unharmed").stdout == "unharmed\n"
        small.await_durable()
        small.run("aenv", "snapshot", "delete", sandbox.create_snapshot().snapshot_id, *taken)
        sandbox.kill()
