"""VMs outlive both daemons, and a sandbox that cannot go on ends and says why."""

import os
import signal

import pytest
from e2b import Sandbox, SandboxState

from support import PATIENT, eventually
from support.layers import entry, write_tar
from support.node import Node

READ_COLD = "cat /usr/bin/git /usr/bin/perl | sha256sum"


@pytest.fixture(scope="module")
def store(path):
    """A store with `base` and a blank, so that each test can have a new home."""
    with Node(**path[1]) as node:
        node.run("aenv-server", "setup")
        node.start().await_blank()
        node.reset()
        yield node


@pytest.fixture
def node(path, store):
    with Node(AENV_STORE=store.store, AENV_STALL_SECONDS="10", **path[1]) as node:
        yield node.start().for_sdk()


@pytest.fixture
def outage(store):
    """Call it to take the store's packs away, and again to bring them back."""
    places = [store.home / "store/packs", store.home / "hidden"]

    def toggle():
        places[0].rename(places[1])
        places.reverse()

    yield toggle
    if places[0].name == "hidden":
        toggle()


def why_it_ended(node, sandbox):
    route = f"/sandboxes/{sandbox.sandbox_id}"
    eventually(lambda: node.http.get(route).status_code == 404, "it has ended")
    return node.http.get(route).json()["message"]


def restart_blockd(node):
    log = node.home / "blockd/log"
    starts = log.read_text().count("is serving")
    node.kill_blockd()
    eventually(lambda: log.read_text().count("is serving") > starts, "the server has started another blockd")
    eventually(lambda: node.run("aenv-cache", "status", check=False).returncode == 0, "it answers")


def test_a_new_server_adopts_running_and_paused_sandboxes(node):
    running = Sandbox.create(**PATIENT)
    running.files.write("/dev/shm/kept", "in memory")
    paused, doomed = running.fork(count=2)
    node.run("aenv", "pause", paused.sandbox_id)
    deadline, vmms = running.get_info().end_at, node.vmms()

    node.kill_server()
    node.start()
    assert (node.vmms(), running.get_info().end_at) == (vmms, deadline)
    assert paused.get_info().state == SandboxState.PAUSED
    assert running.pause()
    for sandbox in [running, paused]:
        assert sandbox.connect(**PATIENT).files.read("/dev/shm/kept") == "in memory"
        assert sandbox.kill()

    node.kill_server()
    [vmm] = node.vmms()
    os.kill(vmm, signal.SIGKILL)
    eventually(lambda: not node.vmms(), "the VMM is gone")
    node.start()
    assert "lost" in why_it_ended(node, doomed)
    node.assert_idle()


def test_guests_and_captures_outlive_blockd(node, host):
    if not host["kernel"]:
        pytest.skip("this kernel cannot send FUSE requests again")
    sandbox = Sandbox.create(**PATIENT)
    script = """
        set -e; head -c 1M /dev/urandom >/dev/shm/source; touch started; n=0
        until [ -e stop ]; do dd if=/dev/shm/source of=copy$((n++ % 20)) bs=64k oflag=direct status=none; done
        sync; echo 3 | sudo tee /proc/sys/vm/drop_caches >/dev/null
        for copy in copy*; do cmp $copy /dev/shm/source; done; echo intact
    """
    writer = sandbox.commands.run(script, background=True, **PATIENT)
    eventually(lambda: sandbox.files.exists("copy1"), "the guest writes")

    for _ in range(3):
        restart_blockd(node)
    sandbox.files.write("stop", "")
    assert writer.wait().stdout == "intact\n"

    sandbox.pause()
    restart_blockd(node)
    node.await_durable()
    assert sandbox.connect(**PATIENT).commands.run("cmp copy0 /dev/shm/source", **PATIENT).exit_code == 0
    sandbox.kill()
    node.assert_idle()


def test_a_guest_waits_for_the_store_and_then_ends_as_a_storage_fault(node, outage):
    sandbox = Sandbox.create(**PATIENT)
    blockd_log = node.home / "blockd/log"

    # Each reader is started first, since during an outage even that might wait.
    reader = sandbox.commands.run(f"sleep 3; {READ_COLD}", background=True, **PATIENT)
    outage()
    eventually(lambda: "stalled" in blockd_log.read_text(), "a read is stalled")
    outage()
    again = f"echo 3 >/proc/sys/vm/drop_caches; {READ_COLD}"
    assert reader.wait().stdout == sandbox.commands.run(again, user="root", **PATIENT).stdout

    reader = sandbox.commands.run("sleep 3; cat /usr/bin/* | wc -c", background=True, **PATIENT)
    waited = node.outcome(sandbox.sandbox_id)["storageStallMs"]
    outage()
    assert "storage fault" in why_it_ended(node, sandbox)
    outcome = node.outcome(sandbox.sandbox_id)
    assert outcome["platformFault"] and outcome["storageStallMs"] > waited + 9000 > 9000
    with pytest.raises(Exception, match=r"killed|not running|storage fault"):
        reader.wait()
    node.assert_idle()


def test_a_resume_that_fails_loses_nothing(node, outage):
    sandbox = Sandbox.create(**PATIENT)
    sandbox.files.write("kept", "yes")
    sandbox.pause()
    node.await_durable()
    node.empty_cache()
    node.start()

    outage()
    with pytest.raises(Exception, match="missing from the store"):
        sandbox.connect(**PATIENT)
    assert (sandbox.get_info().state, node.vmms()) == (SandboxState.PAUSED, [])
    outage()
    assert sandbox.connect(**PATIENT).files.read("kept") == "yes"


def test_a_sandbox_whose_vmm_dies_ends(node):
    sandbox = Sandbox.create(**PATIENT)
    os.kill(node.vmms()[0], signal.SIGKILL)
    assert "the VMM ended" in why_it_ended(node, sandbox)
    assert not sandbox.is_running()
    node.assert_idle()


def test_a_create_that_fails_half_way_names_the_store_and_leaves_nothing(path, store, outage):
    with Node(AENV_STORE=store.store, **path[1]) as node:
        node.start().for_sdk()
        # The blank is then cached, so the next VM starts and stalls only when it reads its disk.
        Sandbox.create(**PATIENT).kill()
        node.run(
            "aenv-image", "import", f"rootfs:{write_tar(node.folder / 't', [entry('x')])}", "--name", "cold"
        )
        node.kill_server()
        node.start("--start-seconds", "30" if path[0] == "production" else "5")
        outage()
        with pytest.raises(Exception, match=r"storage failed.*missing from the store"):
            Sandbox.create("cold", **PATIENT)
        node.assert_idle()


@pytest.mark.long
def test_a_stall_on_shared_memory_ends_only_the_sandbox_that_waits(node, outage):
    parent = Sandbox.create(**PATIENT)
    # Too much for a resume to prefetch.
    parent.commands.run("head -c 20M /dev/urandom >/dev/shm/cold", **PATIENT)
    parent.pause()
    node.await_durable()
    node.empty_cache()
    node.start()
    [idler] = parent.fork()
    [idlers_vmm] = node.vmms()
    [reader] = parent.fork()

    # With its programs in the guest's own cache, the reader will stall on memory and not on its disk.
    reader.commands.run("sleep 0; cat /dev/null | wc -c; sync", **PATIENT)
    # Stopped, so that nothing that its kernel does now and then can need a cold page.
    os.kill(idlers_vmm, signal.SIGSTOP)
    reader.commands.run("sleep 3; cat /dev/shm/cold | wc -c", background=True, **PATIENT)
    outage()
    assert "storage fault" in why_it_ended(node, reader)
    eventually(lambda: node.vmms() == [idlers_vmm], "the reader's VMM has ended")
    outage()
    os.kill(idlers_vmm, signal.SIGCONT)
    assert idler.commands.run("cat /dev/shm/cold | wc -c", **PATIENT).stdout == f"{20 << 20}\n"


def test_sandboxes_end_with_a_reason_when_blockd_and_its_keeper_both_die(node):
    running = Sandbox.create(**PATIENT)
    running.files.write("kept", "yes")
    [paused] = running.fork()
    node.run("aenv", "pause", paused.sandbox_id)
    daemons = [pid for pid, name in node.processes().items() if name in ["aenv-blockd", "aenv-keeper"]]
    for number in [signal.SIGSTOP, signal.SIGKILL]:
        for pid in daemons:
            os.kill(pid, number)
    assert node.await_end(running.sandbox_id)["reason"] == "storage_fault"
    assert paused.connect(**PATIENT).files.read("kept") == "yes"


@pytest.mark.parametrize("by", ["command", "systemd"])
def test_an_orderly_shutdown_pauses_every_sandbox(node, by):
    sandbox = Sandbox.create(**PATIENT)
    sandbox.files.write("/dev/shm/kept", "in memory")
    if by == "command":
        assert "paused and durable: 1" in node.run("aenv-server", "shutdown").stdout
        eventually(lambda: not node.processes(), "nothing runs")
    else:
        systemctl = node.folder / "systemctl"
        systemctl.touch(0o755)
        node.env["PATH"] = f"{node.folder}:{node.env['PATH']}"
        for state, vmms in [("running", 1), ("stopping", 0)]:
            systemctl.write_text(f"#!/bin/sh\necho {state}")
            node.kill_server()
            node.start().server.terminate()
            assert (node.server.wait(), len(node.vmms())) == (0, vmms)
        node.reset()
    node.start()
    assert sandbox.get_info().state == SandboxState.PAUSED
    assert sandbox.connect(**PATIENT).files.read("/dev/shm/kept") == "in memory"
    sandbox.kill()
    assert node.outcome(sandbox.sandbox_id)["pausedByNode"]
