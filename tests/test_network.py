"""What guests reach outside, and what they do not."""

import json
import shutil
import subprocess

import pytest
from e2b import CommandExitException, Sandbox, Template

from support import eventually
from support.node import Node
from support.outside import DNS, LINK_LOCAL, NODE, ONE, OPENED, PRIVATE, TWO, outside

ALL = "0.0.0.0/0"


@pytest.fixture(scope="module")
def edge(tmp_path_factory):
    if not shutil.which("nft"):
        pytest.skip("nftables is not installed")
    with outside(tmp_path_factory.mktemp("outside")) as edge:
        yield edge


@pytest.fixture(scope="module")
def linked_node(shared_node, fallback, edge):
    settings = {"AENV_UPLINK": edge.path, "AENV_DNS": DNS, "AENV_OPEN_NETWORKS": f"{OPENED},{NODE}:8080"}
    with Node(**fallback, **settings, AENV_STORE=shared_node.store) as node:
        yield node.start()
    assert edge.run("nft", "list", "ruleset") == "", "a reset takes the rules away"
    eventually(lambda: "aenv" not in edge.run("ip", "link"), "the guests' links are gone")


@pytest.fixture
def node(linked_node):
    yield linked_node.for_sdk()
    for leftover in linked_node.http.get("/v2/sandboxes").json():
        linked_node.http.delete(f"/sandboxes/{leftover['sandboxID']}")


def fetch(sandbox, *targets):
    """What each answers, or None. Every refusal must be prompt, so running out of time is an error."""
    script = "".join(f'curl -fsk --max-time 100 {target}; echo " $?"; ' for target in targets)
    lines = [line.rsplit(" ", 1) for line in sandbox.commands.run(script, timeout=900).stdout.splitlines()]
    assert "28" not in [status for _, status in lines], lines
    return [text if status == "0" else None for text, status in lines]


def reached(sandbox, *targets):
    return [target for target, answer in zip(targets, fetch(sandbox, *targets), strict=True) if answer]


def test_by_default_a_guest_reaches_only_the_internet_and_what_is_opened(node, edge):
    sandbox = Sandbox.create()
    assert fetch(sandbox, "one.test", "https://two.test") == [f"{ONE} saw {NODE}", f"{TWO} saw {NODE}"]
    closed = [PRIVATE, "private.one.test", LINK_LOCAL, NODE, f"192.0.0.1:{node.url.rsplit(':')[-1]}"]
    for target in closed[:1] + closed[2:4]:
        assert edge.run("curl", "--silent", "--noproxy", "*", target), "it is there to be reached"
    assert reached(sandbox, *closed, OPENED, f"{NODE}:8080") == [OPENED, f"{NODE}:8080"]

    # The owner cannot open what the operator has not, nor another sandbox.
    [other] = sandbox.fork()
    other.update_network({"allow_out": [ALL, PRIVATE]})
    routes = json.loads(edge.run("ip", "-json", "route"))
    links = [f"{route['dst']}:49983/health" for route in routes if route["dev"].startswith("aenv")]
    assert len(links) >= 2
    assert fetch(other, PRIVATE, *links) == [None] * (1 + len(links))


def test_no_internet_means_no_dns_either(node):
    sandbox = Sandbox.create(allow_internet_access=False)
    assert sandbox.get_info().allow_internet_access is False
    assert reached(sandbox, ONE, OPENED) == []
    with pytest.raises(CommandExitException):
        sandbox.commands.run("getent hosts one.test")


def test_lists_of_addresses_hold_through_forks_pauses_and_restarts(node):
    sandbox = Sandbox.create(network={"deny_out": ["203.0.113.0/24"], "allow_out": [ONE]})
    [child] = sandbox.fork()
    child.pause()
    node.kill_server()
    node.start()
    for each in [sandbox, child.connect()]:
        assert reached(each, "one.test", "two.test") == ["one.test"]
    sandbox.update_network({"deny_out": [ONE]})
    assert reached(sandbox, ONE, TWO) == [TWO]
    assert reached(child, ONE, TWO) == [ONE]
    assert sandbox.get_info().network["deny_out"] == [ONE]


def test_domains(node):
    sandbox = Sandbox.create(network={"deny_out": [ALL], "allow_out": ["*.one.test"]})
    allowed = ["a.one.test", "https://a.one.test"]
    others = ["one.test", "two.test", ONE, "a.one.test:8080", "private.one.test", "node.one.test"]
    others += [f"--resolve two.test:443:{ONE} https://two.test"]
    assert reached(sandbox, *allowed, *others) == allowed
    lie = f"--resolve a.one.test:443:{TWO} https://a.one.test"
    assert fetch(sandbox, lie) == [f"{ONE} saw {NODE}"], "the name decides where it goes"


def test_a_connection_outlives_the_server_but_not_a_new_policy(node):
    sandbox = Sandbox.create()
    talk = (
        f"exec 3<>/dev/tcp/{ONE}/7; while read a; do echo $a >&3; read b <&3 || break; echo $b >>heard; done"
    )
    pid = sandbox.commands.run(talk + "; echo cut >>heard", background=True, stdin=True, timeout=0).pid

    def say(word, heard):
        sandbox.commands.send_stdin(pid, word + "\n")
        eventually(
            lambda: sandbox.files.exists("heard") and sandbox.files.read("heard").split() == heard, word
        )

    say("one", ["one"])
    node.kill_server()
    node.start()
    say("two", ["one", "two"])
    sandbox.update_network({"allow_internet_access": False})
    say("three", ["one", "two", "cut"])


def test_with_no_uplink_a_program_fails_at_once(shared_node):
    shared_node.for_sdk()
    with Sandbox.create() as sandbox:
        assert reached(sandbox, ONE, "one.test") == []


def test_the_default_uplink_is_the_servers_own_namespace_even_beside_docker(shared_node, fallback, tmp_path):
    with outside(tmp_path) as host, Node(**fallback, AENV_STORE=shared_node.store, AENV_DNS=DNS) as node:
        del node.env["AENV_UPLINK"]
        host.run("iptables", "--policy", "FORWARD", "DROP")
        before = host.run("iptables", "--list-rules")

        def run(program, *arguments):
            return host.run(node.program(program), *arguments, env=node.env).strip()

        with node.log.open("w") as log:
            node.server = subprocess.Popen(
                [*host.enter, node.program("aenv-server")], env=node.env, stderr=log
            )
        try:
            node.await_blank()
            script = f"curl -s one.test; curl -s {NODE} || echo , refused"
            said = run("aenv", "exec", run("aenv", "start", "base", "-d"), "sh", "-c", script)
            assert said == f"{ONE} saw {NODE}, refused"
        finally:
            run("aenv-server", "reset")
        assert host.run("iptables", "--list-rules") == before


def test_a_build_reaches_what_a_sandbox_does(node):
    steps = f"curl -s one.test > fetched && ! curl -s --max-time 100 {PRIVATE}"
    Template.build(Template().from_template("base").run_cmd(steps), "fetching")
    assert Sandbox.create("fetching").files.read("fetched") == f"{ONE} saw {NODE}"


def test_a_guests_rate_is_limited(node):
    sandbox = node.create(limits={"networkBytesPerSecond": 1 << 20})
    echo = f"""import socket, time
start, line, link = time.monotonic(), bytes(65535) + b"\\n", socket.create_connection(("{ONE}", 7)).makefile("rwb")
for _ in range(64):
    link.write(line), link.flush()
    assert link.readline() == line
print(time.monotonic() - start)"""
    # A slow host only makes it take longer. One second's worth may go at once.
    assert float(sandbox.commands.run(f"python3 -c '{echo}'", timeout=900).stdout) > 2.5
