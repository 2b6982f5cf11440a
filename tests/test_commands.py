"""The programs as a person uses them."""

import functools
import hashlib
import http.server
import json
import os
import pty
import select
import shutil
import signal
import subprocess
import tarfile
import termios
import threading
from pathlib import Path

import pytest

from support import eventually
from support.layers import entry, write_tar
from support.node import KEY, PROGRAMS, Node

SAVED_ONLY = {"AENV_URL": None, "AENV_API_KEY": None}


def test_aenv_from_auth_to_delete(node):
    def aenv(*arguments, **options):
        return node.run("aenv", *arguments, env=SAVED_ONLY, **options)

    aenv("auth", "--url", node.url, "--api-key", KEY)
    [sandbox_id] = aenv("start", "base", "--detach").stdout.splitlines()
    assert aenv("exec", sandbox_id, "printf", "%s|", "a b", "$HOME", "-x").stdout == "a b|$HOME|-x|"
    done = aenv("exec", sandbox_id, "sh", "-c", "tee note; echo oh >&2; exit 7", input="typed", check=False)
    assert (done.stdout, done.stderr, done.returncode) == ("typed", "oh\n", 7)

    aenv("pause", sandbox_id)
    assert [(s["sandboxID"], s["state"]) for s in json.loads(aenv("list", "--json").stdout)] == [
        (sandbox_id, "paused")
    ]
    assert "paused" in node.refuses("aenv", "exec", sandbox_id, "true")
    aenv("resume", sandbox_id)
    assert aenv("exec", sandbox_id, "cat", "note").stdout == "typed"
    aenv("delete", sandbox_id)
    assert sandbox_id not in aenv("list").stdout
    assert "not found" in node.refuses("aenv", "delete", sandbox_id)


def test_start_takes_sizes_and_variables_and_pauses_at_its_timeout(node):
    flags = ["--cold", "--cpu", 1, "--mem", "0.25G", "--env", "A=b=c", "-e", "B", "--timeout", 1000]
    start = node.run("aenv", "start", "base", "-d", *flags, env={"B": "here"}).stdout[:6]
    assert node.run("aenv", "exec", start, "sh", "-c", "echo $A $B $(nproc)").stdout == "b=c here 1\n"
    node.run("aenv", "timeout", start, 0)
    eventually(lambda: "paused" in node.run("aenv", "ls").stdout, "it is paused")
    assert "42" in node.run("aenv", "connect", start, input="echo $((6 * 7)); exit\n").stdout
    node.run("aenv", "rm", start)
    assert "no sandbox's ID starts with" in node.refuses("aenv", "rm", start)
    assert "port-forward" in node.run("aenv", "completions", "bash").stdout


def test_files_and_folders_go_up_and_come_down(node, sandbox, tmp_path):
    def aenv(verb, *arguments, **options):
        return node.run("aenv", verb, sandbox.sandbox_id, *arguments, cwd=tmp_path, **options).stdout

    tree, payload = tmp_path / "a tree", os.urandom(3 << 20)
    (tree / "empty").mkdir(parents=True)
    (tree / "é&=%.bin").write_bytes(payload)
    (tree / "link").symlink_to("é&=%.bin")
    (tree / "run").write_text("#!/bin/sh\necho ran\n")
    (tree / "run").chmod(0o755)
    aenv("upload", "a tree")
    aenv("upload", "a tree/run", "/tmp")
    aenv("upload", "-", "typed", input="text")
    assert aenv("exec", "sh", "-c", "a*/run; /tmp/run; cat typed; ls -A /tmp") == "ran\nran\ntextrun\n"

    (tree / "empty/key").touch(0o600)
    aenv("upload", "a tree/empty/key", "a tree/empty")
    aenv("upload", "a tree/empty/.", "/tmp")
    assert aenv("exec", "stat", "-c", "%a", "/tmp", "/tmp/key", "a tree/empty/key").split() == [
        "1777",
        "600",
        "600",
    ]
    aenv("download", "/tmp/key", "a tree/empty")
    assert (tree / "empty/key").stat().st_mode & 0o777 == 0o600

    (tmp_path / "back").mkdir()
    aenv("download", "~/a tree/.", "back")
    subprocess.run(["diff", "--recursive", "--no-dereference", tree, tmp_path / "back"], check=True)
    aenv("download", "a tree/é&=%.bin")
    assert (tmp_path / "é&=%.bin").read_bytes() == payload
    assert aenv("download", "typed", "-") == "text"
    assert "has no missing" in node.refuses("aenv", "download", sandbox.sandbox_id, "missing", tree / "run")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a tree", "back", "é&=%.bin"]


def test_start_opens_a_shell_and_restores_the_terminal(node):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (31, 97))
    modes, screen = termios.tcgetattr(theirs), bytearray()
    streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    shell = subprocess.Popen([PROGRAMS / "aenv", "start", "base"], env=node.env, **streams)

    def shows(text):
        while select.select([ours], [], [], 0)[0]:
            screen.extend(os.read(ours, 4096))
        return text in screen

    try:
        eventually(lambda: shows(b"user@"), "there is a prompt")
        os.write(ours, b"stty size; sh -c 'echo a$((1))b; exec sleep 1000'\n")
        eventually(lambda: shows(b"31 97") and shows(b"a1b"), "the shell has answered")
        termios.tcsetwinsize(theirs, (40, 120))
        shell.send_signal(signal.SIGWINCH)
        os.write(ours, b"\x03")
        eventually(
            lambda: shows(b"") and screen.rindex(b"user@") > screen.index(b"a1b"), "Ctrl-C has ended it"
        )
        os.write(ours, b"until stty size | grep '4. 120'; do sleep 1; done; exit 5\n")
        eventually(lambda: shows(b"40 120"), "the shell has its new size")
        assert shell.wait(timeout=120) == 5
        assert termios.tcgetattr(theirs) == modes
    finally:
        shell.kill()
        os.close(ours)
        os.close(theirs)


def test_setup_is_safe_to_repeat_beside_a_running_server(node):
    before = node.json("aenv-image", "list")
    node.run("aenv-server", "setup")
    assert node.json("aenv-image", "list") == before
    assert "FAILED" not in node.run("aenv-server", "doctor").stdout


def test_doctor_says_what_is_missing():
    with Node() as node:
        done = node.run("aenv-server", "doctor", check=False, env={"AENV_ASSETS": str(node.folder / "none")})
        assert done.returncode == 1
        assert done.stdout.count("aenv-server setup") >= 2
        assert "guest, store" in done.stderr


def test_every_program_has_help():
    for program in ["aenv", "aenv-image", "aenv-cache", "aenv-server", "aenv-blockd", "aenv-keeper"]:
        assert program in subprocess.check_output([PROGRAMS / program, "--help"], text=True)


@pytest.mark.lab
def test_setup_downloads_firecracker_where_kvm_works_and_checks_it(host, tmp_path):
    programs = {name: shutil.which(name) for name in ["firecracker", "jailer"]}
    if not (host["kvm"] and all(programs.values())):
        pytest.skip("this needs KVM, and firecracker and jailer on PATH to make a release of")
    archive = tmp_path / "releases/v1.16.1/firecracker-v1.16.1-x86_64.tgz"
    archive.parent.mkdir(parents=True)
    with tarfile.open(archive, "w:gz", compresslevel=1) as release:
        for name, path in programs.items():
            release.add(os.path.realpath(path), f"release-v1.16.1-x86_64/{name}-v1.16.1-x86_64")
    checksum = archive.with_name(archive.name + ".sha256.txt")

    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "releases")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server, Node() as node:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        assets = tmp_path / "assets"
        assets.mkdir()
        for item in Path(node.env.get("AENV_ASSETS", "/var/cache/aenv")).iterdir():
            if item.name.startswith(("kernel-", "base-")):
                (assets / item.name).symlink_to(item)
        node.run(
            "aenv-image", "import", f"rootfs:{write_tar(tmp_path / 'tar', [entry('x')])}", "--name", "base"
        )
        releases = f"http://127.0.0.1:{server.server_port}"
        node.env.update(PATH=str(tmp_path), AENV_ASSETS=str(assets), AENV_FIRECRACKER_RELEASES=releases)

        checksum.write_text(f"{'0' * 64}  {archive.name}\n")
        assert "nothing was installed" in node.refuses("aenv-server", "setup")
        checksum.write_text(f"{hashlib.sha256(archive.read_bytes()).hexdigest()}  {archive.name}\n")
        assert "Firecracker 1.16.1" in node.run("aenv-server", "setup").stdout
        server.shutdown()
