"""What a VMM may do and take, and who may call."""

import re
from pathlib import Path

import httpx

from support import MIB, PATIENT, on_both_vmms
from support.node import KEY, Node


def cgroup_value(pid, controller, v1_file, v2_file):
    lines = [line.split(":", 2) for line in Path(f"/proc/{pid}/cgroup").read_text().splitlines()]
    for _, controllers, group in lines:
        if controller in controllers.split(","):
            return int(Path(f"/sys/fs/cgroup/{controller}{group}/{v1_file}").read_text())
    return int(Path(f"/sys/fs/cgroup{lines[-1][2]}/{v2_file}").read_text().split()[0])


@on_both_vmms
def test_each_vmm_is_jailed_and_limited_through_forks_and_pauses(node, host):
    rate = 2 * MIB
    parent = node.create(limits={"cpu": 1.5, "diskBytesPerSecond": rate})
    [child] = parent.fork(**PATIENT)
    child.pause(request_timeout=900)
    child.connect(**PATIENT)
    users = set()
    for vmm in node.vmms():
        status = dict(re.findall(r"(\w+):\t(.*)", Path(f"/proc/{vmm}/status").read_text()))
        users |= set(status["Uid"].split())
        assert int(status["CapEff"], 16) == 0 and not Path(f"/proc/{vmm}/root/etc").exists()
        assert "seccomp" not in Path(f"/proc/{vmm}/cmdline").read_text(), "Firecracker's own filters stay on"
        assert status["Seccomp"] == "2" or "qemu" not in status["Name"]
        if host["cgroups"]:
            assert cgroup_value(vmm, "cpu", "cpu.cfs_quota_us", "cpu.max") == 150_000
            assert cgroup_value(vmm, "memory", "memory.limit_in_bytes", "memory.max") == 1360 * MIB
    assert len(users) == 2 and "0" not in users

    def seconds_to_write(sandbox, mib):
        script = (
            f"TIMEFORMAT=%R; time dd if=/dev/zero of=flood bs=256k count={4 * mib} oflag=direct status=none"
        )
        return float(sandbox.commands.run(script, **PATIENT).stderr)

    # A slow host only makes it take longer. One second's worth may go at once.
    assert seconds_to_write(child, 8) > 2.5
    shown = node.http.get(f"/sandboxes/{child.sandbox_id}").json()["limits"]
    assert (shown["cpu"], shown["diskBytesPerSecond"], shown["networkBytesPerSecond"]) == (
        1.5,
        rate,
        512 * MIB,
    )


def test_limits_past_the_nodes_are_refused_by_name(node):
    for name, value in [
        ("cpu", 0),
        ("diskBytesPerSecond", 2 << 30),
        ("networkBytesPerSecond", 9),
        ("memory", 1),
    ]:
        refused = node.http.post("/sandboxes", json={"templateID": "base", "limits": {name: value}})
        assert refused.status_code == 400 and name in refused.json()["message"]


def test_keys_are_added_and_revoked(shared_node, fallback):
    with Node(**fallback, AENV_STORE=shared_node.store) as node:

        def status(key, route="/v2/sandboxes"):
            return httpx.get(node.url + route, headers={"X-API-Key": key}, trust_env=False).status_code

        node.start()
        kept, revoked = (node.json("aenv", "key", "add", name) for name in ["ci\n\x1b[31m", "lost"])
        assert status(kept["key"]) == status(revoked["key"]) == 200
        assert "own key" in node.refuses("aenv", "key", "add", "more", env={"AENV_API_KEY": kept["key"]})
        node.run("aenv", "key", "revoke", revoked["id"])
        assert status(revoked["key"]) == 401

        node.kill_server()
        node.start()
        assert [status(key) for key in [KEY, kept["key"], revoked["key"], kept["key"][:-1], ""]] == [
            200,
            200,
            401,
            401,
            401,
        ]
        assert node.run("aenv", "key", "list").stdout.split("\t")[:2] == [kept["id"], r"ci\n\u{1b}[31m"]
        for text in [(node.home / "server/keys").read_bytes(), node.log.read_bytes()]:
            assert kept["key"].encode() not in text and b"\x1b" not in text[:-16]
