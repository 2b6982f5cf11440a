"""Whole jobs, snapshots that expire, safe retries, and grading."""

import shutil
from datetime import datetime

import pytest
from e2b import CommandExitException, Sandbox

from support import PATIENT, eventually
from support.node import Node

JOB = {"job": "run 7 & co", "../\x1b[2J": "%2F é"}
MEMBERS = [f"{key}={value}" for key, value in JOB.items()]


def take(node, sandbox, **fields):
    return node.http.post(f"/sandboxes/{sandbox.sandbox_id}/snapshots", json=fields).raise_for_status().json()


def test_a_job_is_paused_resumed_extended_and_deleted_as_one(node):
    member, other = Sandbox.create(metadata=JOB, timeout=600), Sandbox.create(metadata={"job": JOB["job"]})
    ids = {member.sandbox_id, member.fork(**PATIENT | {"timeout": 600})[0].sandbox_id}
    kept, expiring = take(node, member), take(node, member, expiresInSeconds=600)
    brief, others = take(node, member, expiresInSeconds=1, name="brief"), take(node, other)

    def job(action, *flags):
        return set(node.run("aenv", "job", action, *MEMBERS, *flags).stdout.split())

    def states():
        return {it["sandboxID"]: it["durability"] or it["state"] for it in node.json("aenv", "list")}

    assert job("pause", "--wait", "durable") == job("pause") == ids
    assert states() == dict.fromkeys(ids, "durable") | {other.sandbox_id: "running"}
    assert job("resume") == ids and set(states().values()) == {"running"}

    for reference in [brief["snapshotID"], "brief"]:
        eventually(
            lambda it=reference: node.http.get(f"/snapshots/{it}").status_code == 404, "it has expired"
        )
    before = member.get_info().end_at
    assert job("extend", "--timeout", "2h", "--expires", "1d") == ids | {expiring["snapshotID"]}
    assert (member.get_info().end_at - before).total_seconds() > 6000
    listed = node.json("aenv", "snapshot", "list", *(f"--metadata={pair}" for pair in MEMBERS))
    assert [(it["snapshotID"], it["metadata"]) for it in listed] == [
        (it["snapshotID"], JOB) for it in [kept, expiring]
    ]
    first, later = (datetime.fromisoformat(it["expiresAt"][:-1]) for it in [expiring, listed[1]])
    assert listed[0]["expiresAt"] is None and (later - first).total_seconds() > 80_000

    for body in [{}, {"metadata": {}}, {"metadata": JOB, "snapshot": False}]:
        assert node.http.post("/jobs/delete", json=body).status_code == 400
    assert job("delete", "--keep-snapshots") == ids
    assert job("delete") == {kept["snapshotID"], expiring["snapshotID"]} and job("delete") == set()
    assert list(states()) == [other.sandbox_id] and Sandbox.delete_snapshot(others["snapshotID"])


def test_a_grader_sees_unflushed_writes_and_runs_nothing_of_the_agents(node, sandbox):
    def sh(script, where=sandbox):
        return where.commands.run(script, user="root", **PATIENT).stdout

    # Nothing is written out by itself from here on.
    sh("echo 0 >/proc/sys/vm/dirty_writeback_centisecs; mkdir /w; cd /w; echo 1 | tee same edited gone mode")
    before = take(node, sandbox)["snapshotID"]
    sh("""cd /w; touch -r edited /time; echo 2 >edited; touch -r /time edited; echo 1 >same; rm gone
        chmod +x mode; echo answer >$'new\\e[2J'; ln -s /etc/shadow link""")
    unflushed = take(node, sandbox, flush=False)
    after = sandbox.create_snapshot(request_timeout=900).snapshot_id
    sandbox.kill()

    def changes(snapshot, **query):
        found = (
            node.http.get(f"/snapshots/{snapshot}/diff", params={"path": "/w", **query})
            .raise_for_status()
            .json()
        )
        return [(it["path"], it["change"], *it.get("what", [])) for it in found["changes"]], found[
            "truncated"
        ]

    expected = [
        ("/w/edited", "modified", "content"),
        ("/w/gone", "removed"),
        ("/w/link", "added"),
        ("/w/mode", "modified", "mode"),
        ("/w/new\x1b[2J", "added"),
    ]
    assert changes(after, **{"from": before}) == (expected, False) and node.vmms() == []
    assert changes(after, limit=2, **{"from": before}) == (expected[:2], True)
    assert changes(before)[0][:2] == [("/w", "added"), ("/w/edited", "added")], "its parent is the image"
    printed = node.run("aenv", "snapshot", "diff", after, "--from", before).stdout
    assert "added\tfile\t-\t/w/new\\u{1b}[2J\n" in printed

    grader = node.create(attachedDrives=[{"driveID": "work", "source": {"image": after}}])
    assert sh("cat /mnt/work/w/{edited,new*}; ls /w 2>/dev/null | wc -l", grader) == "2\nanswer\n0\n"
    with pytest.raises(CommandExitException, match="Read-only"):
        sh("touch /mnt/work/w/edited", grader)

    assert not unflushed["flushed"]
    drive = f"path=/work,from={unflushed['snapshotID']}"
    assert "not flushed" in node.refuses("aenv", "start", "base", "-d", "--drive", drive)
    assert "not flushed" in node.refuses("aenv", "snapshot", "diff", after)
    node.run("aenv", "snapshot", "delete", before, after, unflushed["snapshotID"])


def test_a_retry_makes_nothing_twice_wherever_the_server_died(shared_node, fallback):
    with Node(**fallback, AENV_STORE=shared_node.store) as node:
        node.start()

        def calls():
            made = node.run("aenv", "start", "base", "-d", "--idempotency-key", "a").stdout.strip()
            children = node.run("aenv", "fork", made, "-n2", "--idempotency-key", "b").stdout.split()
            snapshot = node.run("aenv", "snapshot", "create", made, "--idempotency-key", "c").stdout.strip()
            return made, set(children), snapshot

        made, children, snapshot = first = calls()
        for answers_are_lost in [False, True]:
            node.kill_server()
            # As if it had died just before it recorded each.
            if answers_are_lost:
                shutil.rmtree(node.home / "server/answers")
            node.start()
            assert calls() == first
        assert {it["sandboxID"] for it in node.json("aenv", "list")} == {made} | children
        assert [it["snapshotID"] for it in node.json("aenv", "snapshot", "list", "--sandbox", made)] == [
            snapshot
        ]
        assert "different request" in node.refuses("aenv", "fork", made, "--idempotency-key", "b")
        node.run("aenv", "snapshot", "delete", snapshot)
