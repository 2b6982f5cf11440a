"""What a program finds inside a sandbox, and envd's commands and files through the SDK."""

import io
import os

import pytest
from e2b import (
    AuthenticationException,
    CommandExitException,
    FileNotFoundException,
    FilesystemEventType,
    FileType,
    PtySize,
    Sandbox,
    TimeoutException,
)

from support import MIB, eventually


@pytest.fixture(scope="module")
def guest(shared_node):
    """One sandbox for all of these tests."""
    shared_node.for_sdk()
    with Sandbox.create(timeout=3600) as sandbox:
        yield sandbox


def sh(guest, script, **options):
    return guest.commands.run(script, **{"timeout": 300, **options}).stdout.strip()


def test_base_has_its_tools_and_its_user(guest):
    assert sh(guest, "whoami; pwd; sudo whoami").split() == ["user", "/home/user", "root"]
    assert len(sh(guest, "type -P bash python3 pip git curl sudo ps ip").split()) == 8
    assert sh(guest, "id -u; id -g", user="1234:5678").split() == ["1234", "5678"]
    with pytest.raises(AuthenticationException):
        sh(guest, "true", user="nobody-of-that-name")


def test_it_has_what_docker_run_gives(guest):
    mounts = dict(line.split()[1:3] for line in sh(guest, "cat /proc/mounts").splitlines())
    expected = {"/": "ext4", "/proc": "proc", "/sys": "sysfs", "/sys/fs/cgroup": "cgroup2"}
    expected |= {"/dev/pts": "devpts", "/dev/shm": "tmpfs"}
    assert expected.items() <= mounts.items()
    assert sh(guest, "cat <(echo fd) >/dev/stdout") == "fd"
    assert "UP" in sh(guest, "ip link show lo")
    assert len(sh(guest, "getent hosts localhost $(hostname)").splitlines()) == 2
    assert sh(guest, "echo '# mine' | tee -a /etc/resolv.conf /etc/hosts", user="root") == "# mine"
    assert int(sh(guest, "ulimit -n")) >= 65536
    assert int(sh(guest, "df --output=size -BG / | tail -1").rstrip("G")) >= 62


def test_orphans_are_reaped(guest):
    orphan = sh(guest, "sleep 0.5 >/dev/null & echo $!")
    eventually(lambda: not guest.files.exists(f"/proc/{orphan}"), "the orphan is gone")


def test_multiprocessing(guest):
    script = "import multiprocessing as m\nwith m.Pool(2) as pool: print(sum(pool.map(abs, range(-4, 0))))"
    assert sh(guest, 'python3 -c "$SCRIPT"', envs={"SCRIPT": script}) == "10"


def test_outputs_and_exit_status(guest):
    with pytest.raises(CommandExitException) as failure:
        sh(guest, "echo out é; pwd >&2; exit 3", cwd="/etc")
    assert (failure.value.exit_code, failure.value.stdout, failure.value.stderr) == (3, "out é\n", "/etc\n")
    assert len(sh(guest, "head -c 1000000 /dev/zero | tr '\\0' x")) == 1_000_000
    assert sh(guest, "sleep 1000 & echo done") == "done", "a child that keeps the output open is not awaited"


def test_a_commands_timeout_ends_it_and_a_disconnect_does_not(guest):
    with pytest.raises(TimeoutException):
        sh(guest, "exec sleep 1001", timeout=3)
    eventually(lambda: not sh(guest, "pgrep -fx 'sleep 1001' || true"), "it is killed")

    server = guest.commands.run("read line; echo got $line", background=True, stdin=True, timeout=0)
    server.disconnect()
    again = guest.commands.connect(server.pid)
    guest.commands.send_stdin(server.pid, "it\n")
    assert again.wait().stdout == "got it\n"
    assert guest.commands.kill(server.pid) is False


def test_files(guest):
    name, payload = 'dir/a "b" é.bin', os.urandom(3 * MIB)
    assert guest.files.write(name, io.BytesIO(payload)).path == f"/home/user/{name}"
    assert guest.files.read(name, format="bytes") == payload
    guest.files.write_files([{"path": "dir/deep/one", "data": "1"}, {"path": "dir/two", "data": ""}])
    assert guest.files.rename("dir/two", "dir/three").name == "three"
    entries = {entry.name: (entry.type, entry.owner) for entry in guest.files.list("dir")}
    file, folder = (FileType.FILE, "user"), (FileType.DIR, "user")
    assert entries == {'a "b" é.bin': file, "deep": folder, "three": file}
    assert (guest.files.make_dir("dir/new"), guest.files.make_dir("dir/new")) == (True, False)
    guest.files.remove("dir")
    with pytest.raises(FileNotFoundException):
        guest.files.read(name)


@pytest.mark.long
def test_output_that_nobody_reads_does_not_pile_up(guest):
    def envds_kib():
        return int(sh(guest, "awk '/RssAnon/ {print $2}' /proc/1/status"))

    before = envds_kib()
    unread = guest.commands.run("yes", background=True, timeout=0)
    guest.commands.run("head -c 1G /dev/zero; touch /tmp/printed", background=True, timeout=0).disconnect()
    eventually(lambda: guest.files.exists("/tmp/printed"), "it has printed it all")
    assert envds_kib() < before + 8192
    assert unread.kill()


def test_a_command_is_found_again_after_a_pause(guest):
    server = guest.commands.run("cat", background=True, stdin=True, timeout=0)
    guest.pause()
    guest.connect(timeout=3600)
    assert server.pid in [process.pid for process in guest.commands.list()]
    again = guest.commands.connect(server.pid)
    guest.commands.send_stdin(server.pid, "back")
    guest.commands.close_stdin(server.pid)
    assert again.wait().stdout == "back"


def test_a_detached_job_outlives_its_commands_deadline(guest):
    with pytest.raises(TimeoutException):
        sh(guest, "setsid sleep 1002 & sleep 1003", timeout=5)
    eventually(lambda: not sh(guest, "pgrep -fx 'sleep 1003' || true"), "the command is killed")
    assert sh(guest, "pkill -cfx 'sleep 1002'") == "1"


def test_a_terminal(guest):
    terminal, screen = guest.pty.create(PtySize(rows=24, cols=80), timeout=0), bytearray()
    terminal.disconnect()
    again = guest.pty.connect(terminal.pid, timeout=0)
    guest.pty.resize(terminal.pid, PtySize(rows=33, cols=101))
    guest.pty.send_stdin(terminal.pid, b"stty size; exit\n")
    again.wait(on_pty=screen.extend)
    assert b"33 101" in screen


def test_watches_and_metadata(guest):
    guest.files.make_dir("watched/deep")
    watch, seen = guest.files.watch_dir("watched", recursive=True), set()
    guest.files.write("watched/deep/file", "text" * 1000, metadata={"origin": "test"}, gzip=True)
    assert guest.files.get_info("watched/deep/file").metadata == {"origin": "test"}
    guest.files.remove("watched/deep/file")
    wanted = {("deep/file", FilesystemEventType.CREATE), ("deep/file", FilesystemEventType.REMOVE)}
    eventually(
        lambda: seen.update((it.name, it.type) for it in watch.get_new_events()) or wanted <= seen, "both"
    )
    watch.stop()


def test_git(guest):
    guest.git.init("/home/user/origin", initial_branch="main")
    guest.files.write("origin/a b", "one")
    guest.git.add("/home/user/origin")
    guest.git.commit("/home/user/origin", "First", author_name="Test", author_email="test@example.org")
    guest.git.clone("/home/user/origin", "/home/user/clone")
    assert guest.files.read("clone/a b") == "one"
    assert guest.git.status("/home/user/clone").is_clean
