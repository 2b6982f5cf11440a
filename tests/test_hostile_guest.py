"""Root in a sandbox does its worst. envd goes on, and tells what befell each command.

Every script here runs in the test's own guest, through the SDK.
"""

import pytest
from e2b import CommandExitException, PtySize, Sandbox, TimeoutException

from support import PATIENT, eventually

HOG = "tail /dev/zero"


def create(node, **fields):
    """A small one, which takes less to fill."""
    body = {"templateID": "base", "timeout": 3600, "cpuCount": 1, "memoryMB": 256, **fields}
    return Sandbox.connect(node.http.post("/v2/sandboxes", json=body).json()["sandboxID"], timeout=3600)


@pytest.fixture
def guest(node):
    return create(node)


def sh(guest, script, **options):
    return guest.commands.run(script, **{**PATIENT, "user": "root", **options}).stdout.strip()


def start(guest, script, **options):
    return guest.commands.run(script, **{"background": True, "user": "root", "timeout": 0, **options})


def envd(node, guest, method, path, **options):
    return node.http.request(method, path, headers={"X-Access-Token": guest._envd_access_token}, **options)


def end_of(node, guest, command):
    return envd(node, guest, "GET", "/commands/output", params={"pid": command.pid, "wait": 600}).json()[
        "end"
    ]


def processes_of(node, guest, command):
    commands = envd(node, guest, "GET", "/commands").json()["commands"]
    return [it["processes"] for it in commands if it["pid"] == command.pid][-1]


def failure_of(command):
    with pytest.raises(CommandExitException) as failure:
        command.wait()
    return failure.value


def assert_serves(guest):
    assert sh(guest, "echo alive | cat") == "alive"
    guest.files.write("/dev/shm/note", "written")
    assert guest.files.read("/dev/shm/note") == "written"


def assert_obeys_the_host(guest):
    """A resume and a fork need envd's Init, a snapshot its SetClock, and metrics its Report."""
    guest.pause(request_timeout=900)
    guest.connect(**PATIENT)
    assert_serves(guest)
    [child] = guest.fork(request_timeout=900)
    identity = "cat /etc/hostname /proc/sys/kernel/random/boot_id"
    (_, parents_boot), (name, boot) = sh(guest, identity).split(), sh(child, identity).split()
    assert name == child.sandbox_id and boot != parents_boot
    assert child.kill()
    eventually(guest.get_metrics, "it reports")


def test_a_command_killed_for_memory_says_so(node, guest):
    bystander = start(guest, "sleep 1000")
    for script, exit_code in [(f"exec {HOG}", -1), (f"{HOG}; exit", 137)]:
        command = start(guest, script)
        failure, end = failure_of(command), end_of(node, guest, command)
        assert failure.exit_code == exit_code and "out of memory" in failure.error
        assert (end["reason"], end["oomKills"]) == ("out_of_memory", 1)
    assert bystander.kill()
    assert failure_of(bystander).error == "signal: killed"
    assert end_of(node, guest, bystander)["reason"] == "killed"
    assert failure_of(start(guest, "exit 137")).error == "exit status 137"


def test_one_thing_after_another(node, guest):
    victim = start(guest, "sleep 1000")
    sh(guest, "kill -9 -1")
    assert end_of(node, guest, victim)["reason"] == "signal"
    assert_serves(guest)

    filler = start(guest, "fallocate -l 1T /full; cat /dev/zero >/fuller")
    assert failure_of(filler).error == "exit status 1; disk full"
    assert end_of(node, guest, filler)["diskFull"]
    assert_serves(guest)
    guest.files.remove("/full")
    assert failure_of(start(guest, "false")).error == "exit status 1"

    bomb = start(guest, "perl -MPOSIX -e 'fork // sleep 1000 or setsid while 1'")
    limit = int(sh(guest, "cat /sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)/pids.max"))
    refusals = "cat /sys/fs/cgroup/commands/pids.events"
    eventually(lambda: sh(guest, refusals) != "max 0", "it has met its limit")
    assert limit // 2 < processes_of(node, guest, bomb) <= limit
    assert bomb.kill()
    assert failure_of(bomb).error == "signal: killed; too many processes"
    eventually(lambda: processes_of(node, guest, bomb) == 0, "it is gone, with its detached processes")

    # A quick form of what a long test does in full.
    sh(guest, "rm -rf /dev /etc /home /root /tmp 2>&-; mv /usr /gone")
    assert guest.commands.run("id -u; ls / >/dev/null").stdout == "1000\n"
    assert_serves(guest)


def test_a_kill_reaches_all_but_detached_jobs_unless_all_are_asked_for(node, guest):
    command = start(guest, "setsid sleep 1001 & set -m; sleep 1002 & sleep 1003; true")
    eventually(lambda: sh(guest, "pgrep -cx sleep || true") == "3", "all have started")
    assert command.kill()
    eventually(lambda: processes_of(node, guest, command) == 1, "those of its session are gone")
    assert not command.kill()
    assert sh(guest, "pgrep -cfx 'sleep 1001'") == "1"
    everything = {"process": {"pid": command.pid}, "signal": "SIGNAL_SIGKILL", "all": True}
    assert envd(node, guest, "POST", "/process.Process/SendSignal", json=everything).is_success
    eventually(lambda: processes_of(node, guest, command) == 0, "the detached one is gone too")


@pytest.mark.long
def test_after_killing_everything_and_running_out_of_memory(node, guest):
    sh(guest, "kill -9 -1; for signal in $(seq 64); do kill -$signal 1; done")
    assert "out of memory" in start(guest, f"{HOG} | cat").wait().error
    assert "out of memory" in node.refuses("aenv", "exec", guest.sandbox_id, *HOG.split())
    assert_obeys_the_host(guest)


@pytest.mark.long
def test_memory_that_no_kill_frees(guest):
    filler = start(guest, "mount -t tmpfs -o size=1T tmpfs /mnt && exec cat /dev/zero >/mnt/all")
    assert "out of memory" in failure_of(filler).error
    assert_obeys_the_host(guest)
    guest.files.remove("/mnt/all")
    assert_serves(guest)


@pytest.mark.long
def test_on_a_full_disk(node):
    guest = create(node, attachedDrives=[{"driveID": "small", "diskSizeMB": 64}])
    tidy = start(guest, "cat /dev/zero >/mnt/small/all; read; rm /mnt/small/all; exit 2", stdin=True)
    assert "No space left" in next(filter(lambda it: "No space" in (it[1] or ""), iter(tidy)))[1]
    tidy.send_stdin("\n")
    assert end_of(node, guest, tidy)["error"] == "exit status 2; disk full"

    assert "disk full" in failure_of(start(guest, "fallocate -l 1T /full; cat /dev/zero >/fuller")).error
    assert_obeys_the_host(guest)
    guest.pause(keep_memory=False)
    guest.connect(**PATIENT)
    assert_serves(guest)


@pytest.mark.long
def test_during_a_fork_bomb_whose_command_has_ended(node, guest):
    bomb = start(guest, "perl -e 'fork while 1' &")
    assert bomb.wait().exit_code == 0
    log = f"/sandboxes/{guest.sandbox_id}/logs"

    def freezes():
        return sum("keeps forking" in entry["message"] for entry in node.http.get(log).json()["logEntries"])

    eventually(lambda: freezes() > 1, "it has been frozen, and has thawed and gone on")
    assert_obeys_the_host(guest)
    assert bomb.kill()
    eventually(lambda: processes_of(node, guest, bomb) == 0, "it is gone")


@pytest.mark.long
def test_the_deadline_ends_a_shells_fork_bomb(node, guest):
    bomb = start(guest, ":(){ :|:& };:; read", stdin=True, timeout=20)
    assert_serves(guest)
    with pytest.raises(TimeoutException):
        bomb.wait()
    assert end_of(node, guest, bomb)["reason"] == "timeout"
    eventually(lambda: processes_of(node, guest, bomb) == 0, "it is gone")
    assert_serves(guest)


@pytest.mark.long
def test_after_removing_everything(guest):
    sh(guest, "rm -rf --no-preserve-root / 2>/dev/null; true")
    assert sorted(entry.name for entry in guest.files.list("/")) == ["dev", "etc", "proc", "sys"]
    # Before any command, so with nothing in /dev brought back.
    guest.pause()
    guest.connect(**PATIENT)
    assert guest.commands.run("id -u; head -c 3 /dev/zero | wc -c").stdout.split() == ["1000", "3"]
    guest.files.write("/made/again", "text", user="root")
    assert sh(guest, "cat /made/again") == "text"
    terminal, screen = guest.pty.create(PtySize(rows=24, cols=80), timeout=0), bytearray()
    guest.pty.send_stdin(terminal.pid, b"stty size; exit\n")
    terminal.wait(on_pty=screen.extend)
    assert b"24 80" in screen
    assert_obeys_the_host(guest)


@pytest.mark.long
def test_after_the_cgroups_are_taken_apart(guest):
    sh(
        guest,
        """set -e; cd /sys/fs/cgroup; echo $$ >cgroup.procs; rmdir commands/*/ commands || true
        test ! -e commands; echo -cpu -memory -pids >cgroup.subtree_control; cd; umount /sys/fs/cgroup""",
    )
    assert "out of memory" in failure_of(start(guest, HOG)).error
