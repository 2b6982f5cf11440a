"""Extra drives, and disks of a chosen size."""

import pytest
from e2b import CommandExitException, Sandbox

from support import MIB, PATIENT
from support.layers import entry, folder, symlink, write_tar
from support.node import Node


@pytest.fixture
def node_on_path(path, request):
    if path[0] == "fallback":
        yield request.getfixturevalue("node")
        return
    with Node(**path[1]) as node:
        node.run("aenv-server", "setup")
        yield node.start().for_sdk()


def create(node, template="base", **body):
    response = node.http.post("/v2/sandboxes", json={"templateID": template, "timeout": 3600, **body})
    assert response.status_code == 201, response.text
    return Sandbox.connect(response.json()["sandboxID"], request_timeout=900)


def sh(sandbox, script):
    return sandbox.commands.run(script, **PATIENT).stdout.split()


def import_data(node, tmp_path):
    entries = [folder("set"), entry("set/one", b"1\n"), entry("top", b"top\n"), symlink("out", "/etc")]
    node.run("aenv-image", "import", f"rootfs:{write_tar(tmp_path / 'tar', entries)}", "--name", "data")


def test_drives_are_part_of_forks_pauses_and_snapshots(node_on_path, tmp_path):
    node = node_on_path
    import_data(node, tmp_path)
    drives = [
        {"driveID": "scratch", "diskSizeMB": 256},
        {"driveID": "part", "source": {"image": "data"}, "subPath": "set", "mountPath": "/srv/a b"},
        {"driveID": "copy", "source": {"image": "data"}, "readOnly": False},
    ]
    sandbox = create(node, attachedDrives=drives)
    assert sh(sandbox, "ls '/srv/a b'; findmnt -no SOURCE /mnt/scratch") == ["one", "/dev/vdb"]
    assert 200 < int(sh(sandbox, "df --output=size -m /mnt/scratch")[1]) <= 256
    with pytest.raises(CommandExitException, match="Read-only"):
        sh(sandbox, "sudo touch '/srv/a b/new'")
    sh(sandbox, "echo past >/mnt/scratch/note; echo changed | sudo tee /mnt/copy/top")
    read = "cat /mnt/scratch/note /mnt/copy/top '/srv/a b/one'"

    [child] = sandbox.fork(request_timeout=900)
    sh(child, "echo child >/mnt/scratch/note")
    child.pause(request_timeout=900)
    assert sh(child.connect(request_timeout=900), read) == ["child", "changed", "1"]
    child.kill()

    # Nothing was synced, and a further drive can be added to a snapshot with or without memory.
    for memory in [False, True]:
        taken = node.http.post(
            f"/sandboxes/{sandbox.sandbox_id}/snapshots?wait=durable", json={"memory": memory}
        )
        added = [{"driveID": "new", "source": {"image": "data"}}]
        with create(node, taken.json()["snapshotID"], attachedDrives=added) as copy:
            assert sh(copy, f"{read} /mnt/new/top") == ["past", "changed", "1", "top"]
        assert node.http.delete(f"/snapshots/{taken.json()['snapshotID']}").is_success
    shown = node.http.get(f"/sandboxes/{sandbox.sandbox_id}").json()["attachedDrives"]
    assert [(it["mountPath"], it["readOnly"]) for it in shown] == [
        ("/mnt/scratch", False),
        ("/srv/a b", True),
        ("/mnt/copy", False),
    ]
    sandbox.kill()


def test_a_snapshot_as_a_drive_never_lacks_unsynced_writes(node, sandbox):
    sh(sandbox, "echo work >answer")
    snapshot = sandbox.create_snapshot(mode="filesystem").snapshot_id
    grader = node.run(
        "aenv", "start", "base", "-d", "--drive", f"path=/work,from={snapshot},folder=home"
    ).stdout
    assert node.run("aenv", "exec", grader.strip(), "cat", "/work/user/answer").stdout == "work\n"
    Sandbox.delete_snapshot(snapshot)


def test_bad_drives_are_named_and_leave_nothing(node, tmp_path):
    import_data(node, tmp_path)
    data = {"driveID": "a", "source": {"image": "data"}}
    for drives, status, cause in [
        ([data | {"driveID": "../a"}], 400, "driveID"),
        ([data | {"mountPath": "/"}], 400, "mountPath"),
        ([data | {"mountPath": "/proc/x"}], 400, "mountPath"),
        ([data | {"subPath": "../x"}], 400, "subPath"),
        ([data | {"subPath": "missing"}], 400, "missing"),
        ([data | {"subPath": "out"}], 400, "no folder of that drive"),
        ([data | {"source": {"image": "nothing"}}], 404, "nothing"),
        ([data, data | {"driveID": "b", "mountPath": "/mnt"}], 400, "hide"),
        ([data] * 5, 400, "4 drives"),
    ]:
        refused = node.http.post("/v2/sandboxes", json={"templateID": "base", "attachedDrives": drives})
        assert (refused.status_code, cause in refused.text) == (status, True), refused.text
    node.assert_idle()


def test_a_smaller_disk_stays_so(node):
    too_small = node.http.post("/v2/sandboxes", json={"templateID": "base", "diskSizeMB": 64})
    assert (too_small.status_code, "its files take" in too_small.text) == (400, True)
    sandbox = create(node, diskSizeMB=1024)
    assert sandbox.get_metrics()[0].disk_total == 1024 * MIB
    assert node.http.post(f"/sandboxes/{sandbox.sandbox_id}/pause", json={"memory": False}).is_success
    sh(sandbox.connect(), "sudo fallocate -l 400M /one")
    with pytest.raises(CommandExitException, match="No space"):
        sh(sandbox, "sudo fallocate -l 400M /two")
