"""Images whose layers do awkward things, seen from inside a real guest."""

import hashlib
import shutil
import struct
import subprocess
from pathlib import Path

import pytest
from e2b import Sandbox

from support.layers import debian_python, entry, folder, hard_link, symlink, write_tar

# cap_net_raw, permitted and effective.
CAPABILITY = struct.pack("<5I", 0x02000001, 1 << 13, 0, 0, 0)
# user::rw-, user:1000:r--, group::---, mask::r--, other::---
ACL_ENTRIES = [(1, 6, -1), (2, 4, 1000), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
ACL = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *fields) for fields in ACL_ENTRIES)


def xattr(name, value):
    return {f"SCHILY.xattr.{name}": value.decode(errors="surrogateescape")}


def sh(sandbox, script, **options):
    return sandbox.commands.run(script, timeout=300, **options).stdout.split()


def test_upper_layers_and_the_configuration(node, tmp_path):
    layers = [
        [
            entry("t/ping", b"x", pax_headers=xattr("security.capability", CAPABILITY)),
            entry("t/secret", b"by-acl", mode=0o640, pax_headers=xattr("system.posix_acl_access", ACL)),
            entry("t/d/old"),
            entry("t/a", b"old\n"),
            hard_link("t/b", "t/a"),
            entry("opt/conda/bin/conda", b"#!/bin/sh\necho conda\n"),
        ],
        [entry("t/d/new"), entry("t/d/.wh..wh..opq"), entry("t/a", b"new\n"), entry("bin/tool")],
        [hard_link("t/c", "t/b"), folder("testbed", uid=1000), symlink("etc/resolv.conf", "/run/gone")],
    ]
    image = f"{shutil.copytree(debian_python(), tmp_path / 'layout')}:latest"
    for layer in layers:
        subprocess.run(
            ["umoci", "raw", "add-layer", "--image", image, write_tar(tmp_path / "l", layer)], check=True
        )
    config = [
        "--config.user=user",
        "--config.workingdir=/testbed",
        "--config.env=PATH=/opt/conda/bin:/usr/bin",
    ]
    subprocess.run(["umoci", "config", "--image", image, *config], check=True)
    node.run("aenv-image", "import", f"oci:{image}", "--name", "awkward")

    sandbox = Sandbox.create("awkward")
    assert sh(sandbox, "whoami; pwd; conda") == ["user", "/testbed", "conda"]
    read_capability = "import os; print(os.getxattr('/t/ping', 'security.capability').hex())"
    assert sh(sandbox, f'python3 -c "{read_capability}"') == [CAPABILITY.hex()]
    assert sh(sandbox, "cat /t/secret; echo; cat /t/secret", user="user") == ["by-acl"] * 2
    assert sh(sandbox, "cat /t/secret || echo denied", user="1234") == ["denied"]
    assert sh(sandbox, "ls -A /t/d") == ["new"]
    assert sh(sandbox, "cd /t; cat a b c; stat -c %h a b c") == ["new", "old", "old", "1", "2", "2"]
    assert sh(sandbox, "readlink /bin; ls /usr/bin/tool") == ["usr/bin", "/usr/bin/tool"]
    assert sh(sandbox, "echo nameserver 192.0.2.1 >/etc/resolv.conf; cat /etc/resolv.conf", user="root")[
        1:
    ] == ["192.0.2.1"]

    free = "stat -f -c '%f %d' /"
    blocks, inodes = map(int, sh(sandbox, free))
    assert blocks * 4096 > 61 << 30 and inodes > 4_000_000
    after = sh(sandbox, f"dd if=/dev/zero of=large bs=1M count=64 conv=fsync; {free}")
    assert [blocks - int(after[0]), inodes - int(after[1])] == pytest.approx([64 * 256, 1], abs=8)


@pytest.mark.parametrize("shell", ["busybox", "none"])
def test_an_image_without_bash_or_etc(node, tmp_path, shell):
    assets = Path(node.env.get("AENV_ASSETS", "/var/cache/aenv"))
    entries = [entry("only/busybox", next(assets.glob("kernel-*/bin/busybox")).read_bytes())]
    if shell == "busybox":
        entries += [
            symlink("bin/sh", "/only/busybox"),
            entry("etc/hosts"),
            symlink("etc/hostname", "/nowhere"),
        ]
    node.run(
        "aenv-image", "import", f"rootfs:{write_tar(tmp_path / 'l', entries)}", "--name", f"bare:{shell}"
    )

    [child] = Sandbox.create(f"bare:{shell}").fork()
    child.files.write("/made/file", "text")
    assert sh(child, "/only/busybox cat /made/file; echo; echo $((6 * 7))") == ["text", "42"]
    assert child.files.read("/etc/hostname").strip() == child.sandbox_id
    ping = "for name in localhost $HOSTNAME; do /only/busybox ping -c1 $name >/dev/null && echo found; done"
    assert sh(child, ping) == ["found"] * 2
    for name in ["hosts", "hostname", "resolv.conf"]:
        child.files.write(f"/etc/{name}", "# mine")
        assert child.files.read(f"/etc/{name}") == "# mine"


def test_what_a_guest_wrote_can_be_checked_and_exported(node, sandbox, tmp_path):
    script = """
        set -e; mkdir many; (cd many; seq 2000 | xargs touch); head -c 3M /dev/urandom >large; ln large link
        truncate -s 16M sparse; fallocate -l 2M reserved; sudo rm -r /usr/share/doc; sync; sha256sum <large
    """
    [digest, _] = sh(sandbox, script)
    records = node.home / "store/snapshots"
    before = set(records.glob("*/*"))
    sandbox.pause()
    node.await_durable()
    [snapshot] = [record.name for record in set(records.glob("*/*")) - before]

    node.run("aenv-image", "export", snapshot, f"raw:{tmp_path}/disk")
    for options in [["-p", "-E", "journal_only"], ["-fn"]]:
        subprocess.run(["e2fsck", *options, tmp_path / "disk"], check=True)

    node.run("aenv-image", "export", snapshot, f"oci:{tmp_path}/layout")
    subprocess.run(["umoci", "raw", "unpack", "--image", tmp_path / "layout", tmp_path / "tree"], check=True)
    home = tmp_path / "tree/home/user"
    assert len(list((home / "many").iterdir())) == 2000
    assert hashlib.sha256((home / "link").read_bytes()).hexdigest() == digest
    assert ((home / "large").stat().st_nlink, (home / "large").stat().st_uid) == (2, 1000)
    assert ((home / "sparse").stat().st_size, (home / "reserved").read_bytes()) == (16 << 20, bytes(2 << 20))
    assert not (tmp_path / "tree/usr/share/doc").exists()
    shutil.rmtree(tmp_path)


def test_a_working_directory_that_no_layer_has_is_made_as_docker_makes_it(node):
    node.run("aenv-image", "import", f"oci:{debian_python()}", "--name", "nowhere", "--workdir", "/not/made")
    assert sh(Sandbox.create("nowhere"), "pwd") == ["/not/made"]
