"""Reading a command's output and its end again, by the recipe in the docs and with `aenv output`."""

import base64
import json
import re
import runpy
import subprocess

import pytest
from e2b import Sandbox, TimeoutException

from support import ROOT, eventually


@pytest.fixture(scope="module")
def guest(shared_node):
    shared_node.for_sdk()
    with Sandbox.create(timeout=3600) as sandbox:
        yield sandbox


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    """The function that the docs show."""
    manual = (ROOT / "docs/commands.md").read_text()
    [code] = re.findall(r"```python\n(import base64.*?)\n\n\n# ", manual, re.DOTALL)
    recipe = tmp_path_factory.mktemp("recipe") / "recipe.py"
    recipe.write_text(code)
    return runpy.run_path(str(recipe))["result"]


def start(guest, script, tag, **options):
    """Starts a command and loses the connection to it."""
    options = {"timeout": 0, "stdin": True, **options}
    command = guest.commands.run(script, background=True, envs={"AENV_TAG": tag}, **options)
    command.disconnect()
    return command.pid


def test_a_command_is_read_again_after_a_pause_and_in_a_fork(guest, result):
    guest.commands.run("echo over", envs={"AENV_TAG": "ended"})
    pid = start(guest, "echo before; read word; echo $word; echo oh >&2; exit 3", "running")
    guest.pause()
    guest.connect(timeout=3600)
    [child] = guest.fork()
    with child:
        for sandbox, word in [(guest, "parent"), (child, "child")]:
            sandbox.commands.send_stdin(pid, f"{word}\n")
            end, stdout, stderr = result(sandbox, "running")
            assert (end["exitCode"], stdout, stderr) == (3, f"before\n{word}\n".encode(), b"oh\n")
            assert result(sandbox, "ended")[1] == b"over\n"


def test_aenv_output(shared_node, guest):
    def output(*arguments):
        done = shared_node.run("aenv", "output", guest.sandbox_id[:8], *arguments, check=False)
        return done.returncode, done.stdout, done.stderr

    tag = "odd\x1b[2J\ttag"
    pid = start(guest, "echo one; read; echo two; echo oh >&2; exit 7", tag)
    eventually(lambda: output(pid)[1] == "one\n", "it has printed")
    status, _, said = output("--tag", tag)
    assert status == 75 and "--from-stdout 4 --from-stderr 0" in said

    command = [shared_node.program("aenv"), "output", guest.sandbox_id, str(pid), "--follow"]
    with subprocess.Popen(command, env=shared_node.env, stdout=subprocess.PIPE, text=True) as follower:
        assert follower.stdout.readline() == "one\n"
        guest.commands.send_stdin(pid, "\n")
        assert (follower.stdout.read(), follower.wait()) == ("two\n", 7)
    assert output(pid, "--from-stdout", 4) == (7, "two\n", "oh\n")
    assert base64.b64decode(json.loads(output(pid, "--json")[1])["stderr"]["data"]) == b"oh\n"

    rows = {row[0]: row for row in (line.split("\t") for line in output()[1].splitlines())}
    _, shown_tag, _, status, size, command = rows[str(pid)]
    assert (shown_tag, status, size) == (r"odd\u{1b}[2J\ttag", "exit status 7", "11") and "exit 7" in command

    status, _, said = output("--tag", "\x1b[2J")
    assert status == 125 and r"has tag \u{1b}[2J" in said
    assert output("--follow")[0] == 2


def test_lost_output_and_a_timeout_are_told(shared_node, guest, result):
    pid = start(guest, "head -c 300000 /dev/zero", "long")
    with pytest.raises(RuntimeError, match="no longer kept"):
        result(guest, "long")
    done = shared_node.run("aenv", "output", guest.sandbox_id, pid, "--follow")
    assert len(done.stdout) == 256 << 10 and "37856 bytes of stdout are no longer kept" in done.stderr

    with pytest.raises(TimeoutException):
        guest.commands.run("sleep 1000", timeout=2, envs={"AENV_TAG": "slow"})
    assert result(guest, "slow")[0]["reason"] == "timeout"
    assert "timed out" in shared_node.refuses("aenv", "output", guest.sandbox_id, "--tag", "slow")


@pytest.mark.long
def test_many_commands_leave_envd_small_and_no_cgroups(shared_node, guest):
    def sh(script):
        return int(guest.commands.run(script).stdout)

    before = sh("awk '/RssAnon/ {print $2}' /proc/1/status")
    for number in range(300):
        guest.commands.run(f"printf %0{200_000 if number % 5 == 0 else 10}d 0", shell=["/bin/sh", "-c"])
    assert sh("awk '/RssAnon/ {print $2}' /proc/1/status") < before + 6144
    assert len(shared_node.json("aenv", "output", guest.sandbox_id)) == 256
    eventually(lambda: sh("ls -d /sys/fs/cgroup/commands/*/ | wc -l") == 1, "only this command has a cgroup")
