"""`aenv-server doctor`, the configuration file, and a guest kernel of the operator's."""

import contextlib
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from e2b import Sandbox

from support import PATIENT, free_port, s3
from support.node import Node
from support.outside import DNS, Namespace, outside

ASSETS = "/var/cache/aenv"
OWN_CHAIN = (
    "nft add table inet own; nft add chain inet own pass '{ type filter hook forward priority 0; %s }'"
)


@pytest.fixture
def node():
    with Node() as node:
        yield node


def examine(node, **env):
    report = node.run("aenv-server", "doctor", "--json", check=False, env=env).stdout
    return {check["name"]: check for check in json.loads(report)}


def mend(check):
    assert check["verdict"] != "ok" and all(it.startswith("nsenter --net=/proc/") for it in check["remedy"])
    subprocess.run(["sh", "-ec", "\n".join(check["remedy"])], check=True)


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        ("iptables -A FORWARD -j REJECT", "a rule in iptables's FORWARD chain"),
        (OWN_CHAIN % "policy drop;", "inet own pass"),
        (OWN_CHAIN % "" + "; nft add rule inet own pass counter reject", "inet own pass"),
    ],
)
def test_a_firewall_in_the_way_is_found_and_its_remedy_works(node, rules, cause):
    with contextlib.ExitStack() as stack:
        namespace = Namespace(stack)
        namespace.run("sh", "-ec", rules)
        before = namespace.run("nft", "list", "ruleset")
        found = examine(node, AENV_UPLINK=namespace.path)["firewall"]
        assert cause in found["detail"] and namespace.run("nft", "list", "ruleset") == before
        mend(found)
        assert examine(node, AENV_UPLINK=namespace.path)["firewall"]["verdict"] == "ok"


@pytest.mark.long
def test_docker_is_in_the_way_only_if_it_starts_after_the_server(shared_node, fallback, tmp_path):
    with outside(tmp_path) as edge:
        settings = {"AENV_STORE": shared_node.store, "AENV_UPLINK": edge.path, "AENV_DNS": DNS}
        with Node(**fallback, **settings) as node:
            edge.run("sh", "-ec", "iptables -N DOCKER-USER; iptables -A FORWARD -j DOCKER-USER")
            edge.run("iptables", "-P", "FORWARD", "DROP")
            found = examine(node)["firewall"]
            assert found["verdict"] == "ok" and "Docker" in found["detail"]

            edge.run("iptables", "-P", "FORWARD", "ACCEPT")
            node.start().for_sdk()
            sandbox = Sandbox.create(**PATIENT)
            edge.run("sh", "-ec", "iptables -P FORWARD DROP; echo 0 >/proc/sys/net/ipv4/ip_forward")
            assert sandbox.commands.run("curl -s --max-time 1 one.test || echo cut").stdout == "cut\n"
            found = examine(node)["firewall"]
            assert "Docker" in found["detail"] and "turned off" in found["detail"]
            mend(found)
            assert examine(node)["firewall"]["verdict"] == "ok"
            assert sandbox.commands.run("curl -fs one.test", timeout=900).stdout


def test_each_trouble_with_a_store_has_its_own_remedy():
    with s3.minio() as settings, Node(**settings) as node:
        assert examine(node)["store"]["remedy"] == ["aenv-server setup"]
        s3.request(settings, "PUT", "/sandboxes")
        checks = examine(node)
        assert "no template `base`" in checks["store"]["detail"]
        assert checks["clock"]["detail"] == "it agrees with the store's"
        assert "<Key>" not in s3.request(settings, "GET", "/sandboxes"), "it leaves nothing behind"
        for env, variable in [
            ({"AWS_SECRET_ACCESS_KEY": "wrong"}, "AWS_SECRET_ACCESS_KEY="),
            ({"AWS_ENDPOINT_URL": f"http://127.0.0.1:{free_port()}"}, "AWS_ENDPOINT_URL="),
        ]:
            found = examine(node, **env)["store"]
            assert found["verdict"] == "failed" and variable in found["remedy"][0]


def test_too_few_open_files_come_with_the_number_that_would_do(node):
    command = ["prlimit", "--nofile=256", node.program("aenv-server"), "doctor"]
    report = subprocess.run(command, env=node.env, capture_output=True, text=True, check=False).stdout
    assert "open files (256)" in report and "$ ulimit -n " in report


def test_pvm_is_offered_and_used_only_where_it_is_loaded(node, host):
    is_pvm = Path("/sys/module/kvm_pvm").exists()
    assert ("AENV_PVM=true" in "".join(examine(node)["kvm"]["remedy"])) == (is_pvm and not host["kvm"])
    folder = Path(shutil.which("firecracker") or node.folder / "none").parent
    checks = examine(node, AENV_PVM="true", AENV_GUEST_KERNEL=__file__, AENV_FIRECRACKER_DIR=str(folder))
    assert checks["kvm"]["remedy"] == ([] if is_pvm else ["modprobe kvm_pvm"])
    assert ("under PVM" in checks["vmm"]["detail"]) == (is_pvm and folder != node.folder)
    assert "uncompressed vmlinux" in checks["guest"]["detail"]


@pytest.mark.long
def test_guests_boot_the_kernel_that_the_settings_name(fallback, tmp_path):
    stock = Path(os.environ.get("AENV_ASSETS", ASSETS)) / "kernel-v1"
    kernel, [modules] = tmp_path / "vmlinux", (stock / "lib/modules").iterdir()
    kernel.write_bytes(
        (stock / "vmlinux").read_bytes().replace(b"debian-kernel@lists", b"someone-else@places")
    )
    with Node(**fallback, AENV_GUEST_KERNEL=str(kernel), AENV_GUEST_MODULES=str(modules)) as node:
        node.run("aenv-server", "setup")
        node.start().for_sdk()
        assert "someone-else@places" in Sandbox.create(**PATIENT).commands.run("cat /proc/version").stdout


@pytest.mark.parametrize("program", ["aenv-server", "aenv-blockd", "aenv-gateway", "aenv-scheduler"])
def test_an_unknown_key_is_named_with_the_nearest(node, program):
    (path := node.folder / "config.toml").write_text("vmm = 'qemu'\ncache-sise = '1GiB'\n")
    refusal = node.refuses(program, "--config", path)
    assert (
        f"{path} is not valid: line 2 has the unknown key `cache-sise`; the nearest is `cache_size`"
        in refusal
    )
