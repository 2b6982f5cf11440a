"""Guest memory on both VMMs: snapshots are exact and small, children differ, and the host gets memory back."""

import re
import time
from pathlib import Path

import httpx
import pytest
from e2b import Sandbox

from support import MIB, PATIENT, eventually, on_both_vmms
from support.memory import cached_bytes, guest_bytes, status_bytes, swap_out, swap_space
from support.node import SPARES

pytestmark = on_both_vmms


def sh(sandbox, script):
    return sandbox.commands.run(script, user="root", **PATIENT).stdout.strip()


def fill(sandbox, name, mib):
    """Puts random bytes in the guest's memory, and their checksum beside them."""
    sh(
        sandbox,
        f"cd /dev/shm; head -c {mib}M /dev/urandom | tee {name} | md5sum | sed s/-/{name}/ >{name}.md5",
    )


def assert_intact(sandbox, *names):
    assert sh(sandbox, "cd /dev/shm; md5sum -c *.md5").splitlines() == [f"{name}: OK" for name in names]
    # Before init, the kernel warns of the CPU's flaws.
    _, since_boot = sh(sandbox, "dmesg").split("Run /init")
    assert not re.search("BUG|Bad page|Oops|WARNING", since_boot), since_boot


def fork(sandbox, count=1):
    children = sandbox.fork(count=count, **PATIENT)
    assert all(isinstance(child, Sandbox) for child in children), children
    return children


def pause_and_resume(sandbox):
    assert sandbox.pause(request_timeout=900)
    sandbox.connect(**PATIENT)


def last_capture(node):
    """How many bytes of memory were read and written while the guest was frozen."""
    log = (node.home / "blockd/log").read_text()
    return map(int, re.findall(r"bytes_read=(\d+) \S*bytes_written=(\d+)", log)[-1])


def test_a_resume_keeps_the_memory_file_unless_others_use_it_and_sees_no_stale_page(node):
    def memory_file(sandbox):
        maps = Path(f"/proc/{node.vmm_of(sandbox.sandbox_id)}/maps").read_text().splitlines()
        [inode] = {line.split()[4] for line in maps if line.endswith("memory")}
        return inode

    sandbox = Sandbox.create(**PATIENT)
    blanks = memory_file(sandbox)
    fill(sandbox, "kept", 2)
    fill(sandbox, "rewritten", 2)
    pause_and_resume(sandbox)
    own = memory_file(sandbox)
    assert own != blanks

    # The same pages each time, and read first, so that the host has cached their old bytes.
    rewrite = "dd if=/dev/urandom of=rewritten bs=1M count=2 iflag=fullblock conv=notrunc status=none"
    for between in [lambda: None, lambda: sandbox.create_snapshot(request_timeout=900), node.await_durable]:
        assert_intact(sandbox, "kept", "rewritten")
        expected = sh(sandbox, f"cd /dev/shm; {rewrite}; md5sum rewritten | tee rewritten.md5")
        between()
        pause_and_resume(sandbox)
        assert memory_file(sandbox) == own
        assert sh(sandbox, "cd /dev/shm; md5sum rewritten") == expected

    first, second = fork(sandbox, 2)
    shared = memory_file(first)
    sh(first, f"cd /dev/shm; {rewrite}")
    pause_and_resume(first)
    assert memory_file(first) != shared == memory_file(second)
    assert sh(second, "cd /dev/shm; md5sum rewritten") == expected


@pytest.mark.long
def test_memory_above_the_hole_restores_exactly(node):
    created = node.http.post("/sandboxes", json={"templateID": "base", "memoryMB": 4096, "timeout": 3600})
    sandbox = Sandbox.connect(created.json()["sandboxID"], **PATIENT)

    def pages_above_4_gib():
        zones = sh(sandbox, "cat /proc/zoneinfo").split("zone   Normal")[1]
        return sum(int(re.search(rf"nr_zone_{age}_anon (\d+)", zones)[1]) for age in ["active", "inactive"])

    fill(sandbox, "first", 16)
    assert pages_above_4_gib() >= 15 * 256
    pause_and_resume(sandbox)
    fill(sandbox, "second", 8)
    sh(sandbox, "head -c 64M /dev/urandom >/dev/shm/freed; rm /dev/shm/freed")
    pause_and_resume(sandbox)
    assert next(last_capture(node)) < 40 * MIB, "free pages are found up there too"
    assert_intact(sandbox, "first", "second")


@pytest.mark.long
def test_reading_memory_does_not_grow_the_next_snapshot(node):
    sandbox = Sandbox.create(**PATIENT)
    # Each page is different, and an emulated random generator would take long to make them.
    make = """import os
pages = bytearray(os.urandom(1 << 20)) * 200
pages[::4096] = os.urandom(200 * 256)
os.write(1, pages)"""
    sh(sandbox, f"cd /dev/shm; python3 -c '{make}' >large; md5sum large >large.md5")
    pause_and_resume(sandbox)
    node.await_durable()
    before = node.status()["store"]["bytes_stored"]
    assert_intact(sandbox, "large")
    assert sandbox.pause(request_timeout=900)
    node.await_durable()
    assert node.status()["store"]["bytes_stored"] - before < 4 * MIB


@pytest.mark.long
def test_pages_that_were_freed_or_swapped_restore_exactly(node):
    sandbox = Sandbox.create(**PATIENT)
    [vmm] = node.vmms()
    fill(sandbox, "kept", 16)
    fill(sandbox, "freed", 64)
    [early] = fork(sandbox)

    held = status_bytes(vmm, "RssAnon")
    sh(sandbox, "rm /dev/shm/freed*")
    eventually(lambda: status_bytes(vmm, "RssAnon") < held - 40 * MIB, "the balloon has the pages")
    # These take the place of some that were freed, and others are freed a moment before the capture.
    fill(sandbox, "reused", 24)
    sh(sandbox, "head -c 48M /dev/urandom >/dev/shm/brief; rm /dev/shm/brief")
    [middle] = fork(sandbox)
    _, written = last_capture(node)
    assert 24 * MIB < written < 38 * MIB, "neither what was saved before nor what is free is copied"

    fill(sandbox, "swapped", 24)
    with swap_space(node.folder):
        swap_out(vmm)
        assert status_bytes(vmm, "VmSwap") > 32 * MIB
        pause_and_resume(sandbox)
    assert_intact(early, "freed", "kept")
    assert_intact(middle, "kept", "reused")
    assert_intact(sandbox, "kept", "reused", "swapped")


# Keeps pages of known contents while it frees and takes others, so that a capture finds the allocator at work.
CHURN = """
import mmap, os, random
held = {}
while not os.path.exists("/dev/shm/stop"):
    slot, fresh = random.randrange(200), os.urandom(4096) * random.choice([1, 2, 3, 9, 70])
    if slot in held:
        pages, digest = held.pop(slot)
        assert hash(pages[:]) == digest
        pages.close()
    held[slot] = mmap.mmap(-1, len(fresh), mmap.MAP_PRIVATE), hash(fresh)
    held[slot][0][:] = fresh
    if len(held) == 50:
        open("/dev/shm/busy", "w").close()
print(all(hash(pages[:]) == digest for pages, digest in held.values()))
"""


def test_a_guest_that_is_captured_while_it_allocates_loses_no_page(node):
    sandbox = Sandbox.create(**PATIENT)
    sandbox.files.write("/dev/shm/churn.py", CHURN)
    sh(sandbox, "cd /dev/shm; for n in 1 2; do python3 churn.py &>$n.out & done")
    eventually(lambda: sandbox.files.exists("/dev/shm/busy"), "it is at work")
    for _ in range(3):
        # The pause is then the second capture of its VM.
        fork(sandbox)[0].kill()
        pause_and_resume(sandbox)
    finish = "cd /dev/shm; touch stop; until [ -s 1.out -a -s 2.out ]; do sleep 0.2; done; cat ?.out"
    assert sh(sandbox, finish).split() == ["True", "True"]


@pytest.mark.long
def test_idle_memory_and_caches_go_back_to_the_host(node):
    sandbox = Sandbox.create(**PATIENT)
    [vmm] = node.vmms()
    checksum = sh(
        sandbox,
        "head -c 4M /dev/urandom >/few; for _ in {1..24}; do cat /few; done | tee /large | md5sum; sync",
    )
    eventually(lambda: guest_bytes(vmm) < 45 * MIB, "the guest's 100 MiB of page cache are gone")

    [attachment] = node.status()["attachments"]
    devices = [disk for disk in map(Path, attachment["disks"]) if disk.is_block_device()]

    def cached_by_the_host():
        files = [*(node.home / "blockd/deltas").iterdir(), *(node.home / "blockd/cache").iterdir()]
        return sum(map(cached_bytes, files + devices))

    eventually(lambda: cached_by_the_host() < 16 * MIB, "the host's copies are gone", seconds=120)
    assert sh(sandbox, "md5sum </large") == checksum


@pytest.mark.long
def test_what_pauses_have_stored_leaves_the_hosts_memory_though_the_guest_goes_on_resuming(node):
    def written():
        return {*(node.home / "blockd/cache").glob("*.*"), *(node.home / "store/packs").glob("*/*")}

    sandbox, before = Sandbox.create(**PATIENT), written()
    sh(sandbox, "head -c 100M /dev/urandom >/dev/shm/large")

    def is_cooled():
        node.http.post(f"/sandboxes/{sandbox.sandbox_id}/pause?wait=durable").raise_for_status()
        # A little of every part of it, so that no file of the cache goes unused.
        probe = "for at in {0..9}; do dd if=/dev/shm/large bs=4k count=1 skip=$((at * 2500)) status=none; done | wc -c"
        assert sh(sandbox.connect(**PATIENT), probe).strip() == "40960"
        return sum(map(cached_bytes, written() - before)) < 60 * MIB

    eventually(is_cooled, "the 200 MiB that were written are gone", seconds=120)


def read_hostname(client, sandbox_id, token):
    headers = {"E2b-Sandbox-Id": sandbox_id, "X-Access-Token": token}
    return client.get("/files", params={"path": "/etc/hostname"}, headers=headers)


def token_of(node, sandbox):
    return node.http.post(f"/sandboxes/{sandbox.sandbox_id}/connect", json={"timeout": 3600}).json()[
        "envdAccessToken"
    ]


def test_each_child_has_the_time_and_is_someone_else(node):
    parent = Sandbox.create(**PATIENT)
    # To a guest, this is the same as being restored a day later.
    turn_back = "date -s yesterday"
    first_command = """read boot </proc/sys/kernel/random/boot_id
        echo $EPOCHSECONDS $HOSTNAME $E2B_SANDBOX_ID $boot $(od -An -N16 -tx8 /dev/urandom | tr -d ' ')"""

    def identity(sandbox, since):
        now, hostname, sandbox_id, boot, random = sh(sandbox, first_command).split()
        assert since - 2 <= int(now) <= time.time() + 1
        assert hostname == sandbox_id == sandbox.sandbox_id
        return boot, random

    boot, _ = identity(parent, time.time())
    sh(parent, turn_back)
    since = time.time()
    pause_and_resume(parent)
    assert identity(parent, since)[0] == boot

    sh(parent, turn_back)
    since = time.time()
    family = [parent, *fork(parent, 10)]
    boots, randoms = zip(*(identity(member, since) for member in family), strict=True)
    tokens = [token_of(node, member) for member in family]
    assert len(set(boots)) == len(set(randoms)) == len(set(tokens)) == 11
    with httpx.Client(base_url=node.url, timeout=900, trust_env=False) as client:
        for member, own, sibling in zip(family, tokens, tokens[1:] + tokens[:1], strict=True):
            assert read_hostname(client, member.sandbox_id, own).text.strip() == member.sandbox_id
            for other in {sibling, tokens[0]} - {own}:
                assert read_hostname(client, member.sandbox_id, other).status_code == 401


def test_no_connection_outlives_its_slot(node):
    def slot(sandbox):
        return Path(f"/proc/{node.vmm_of(sandbox.sandbox_id)}/cgroup").read_text()

    with httpx.Client(base_url=node.url, timeout=900, trust_env=False) as pooled:
        # A new spare takes the lowest free slot, so with one sandbox at a time some slot soon comes round again.
        ended = {}
        for _ in range(2 * SPARES + 4):
            new = Sandbox.create(**PATIENT)
            place, token = slot(new), token_of(node, new)
            assert read_hostname(pooled, new.sandbox_id, token).text.strip() == new.sandbox_id
            if place in ended:
                break
            ended[place] = new, token
            new.kill()
        else:
            pytest.fail("no slot was used twice")
        old, old_token = ended[place]
        assert read_hostname(pooled, old.sandbox_id, old_token).status_code == 502
        assert read_hostname(pooled, new.sandbox_id, old_token).status_code == 401
