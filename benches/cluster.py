"""What a cluster costs and saves: the gateway, peers, and the scheduler at the scale of a thousand nodes.

Run it with `make bench-cluster`. It needs root.
"""

import argparse
import base64
import http.client
import json
import os
import subprocess
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

from checkpointing import envd
from checkpointing.kernel import total_of
from options import parse_options
from report import MB, Times, at_least, at_most, heading

from testbed import KEY, Part, testbed, wait_until


def connect(part: Part) -> http.client.HTTPConnection:
    return http.client.HTTPConnection(part.address, part.port, timeout=envd.PATIENCE_SECONDS)


def call(part: Part, method: str, path: str, body: object = None) -> Any:
    with closing(connect(part)) as connection:
        connection.request(method, path, json.dumps(body), {"X-API-Key": KEY})
        response = connection.getresponse()
        if response.status >= 300:
            raise RuntimeError(f"{method} {path}: {response.read()!r}")
        return json.loads(response.read() or "null")


def create(part: Part) -> dict[str, str]:
    """Returns the headers that lead to its envd."""
    made = call(part, "POST", "/sandboxes", {"templateID": "base", "timeout": 3600})
    return {"E2b-Sandbox-Id": made["sandboxID"], "X-Access-Token": made["envdAccessToken"]}


def gateway(options: argparse.Namespace) -> None:
    """A command's round trip, over connections that are kept"""
    with testbed(options.programs, apart=True) as bed:
        bed.start_etcd()
        bed.start_schedulers(1)
        ways = {"through the gateway": bed.start_gateway(), "to the node": bed.start_node()}
        headers, times = create(bed.gateways[0]), Times()
        message = json.dumps({"process": {"cmd": "/bin/true"}}).encode()
        frame = b"\0" + len(message).to_bytes(4, "big") + message
        connections = {name: connect(part) for name, part in ways.items()}
        requests = [
            ("a command", "POST", "/process.Process/Start", frame),
            ("envd's health", "GET", "/health", None),
        ]
        for label, method, path, body in requests:
            for name, connection in list(connections.items()) * options.commands:
                with times.of(f"{label}, {name}"):
                    connection.request(method, path, body, headers)
                    answer = (response := connection.getresponse()).read()
                if response.status >= 300 or (body and b'"exited":true' not in answer):
                    raise RuntimeError(answer)
        times.show()
        times.compare("a command, through the gateway", "a command, to the node", 1.3)


def peers(options: argparse.Namespace) -> None:
    """What the S3 server serves when nodes with empty caches start one image at once and run Python"""
    with testbed(options.programs, apart=True, AENV_LEASE_SECONDS="3") as bed:
        bed.start_etcd()
        bed.start_s3()
        bed.start_schedulers(1)
        bed.start_gateway()
        nodes = [bed.start_node() for _ in range(3)]

        def start(node: Part) -> None:
            envd.run(connect(node), create(node), "python3 -c 'import json'")

        def served() -> int:
            """All that has left the S3 server's network device, with headers and records."""
            table = subprocess.check_output([*bed.s3.enter, "ip", "-json", "-stats", "link", "show", "eth0"])
            return int(json.loads(table)[0]["stats64"]["tx"]["bytes"])

        def cold(count: int, **settings: str) -> int:
            for node in nodes:
                node.kill()
                node.run("aenv-server", "reset")
                subprocess.run(["rm", "-r", node.folder / "home/blockd/cache"], check=True)
            # So that it knows nothing of what the caches had.
            bed.schedulers[0].kill()
            bed.schedulers[0].start()
            for node in nodes:
                node.log.unlink()
                node.env |= settings
                node.start()
            wait_until(
                lambda: all("is in the cluster" in it.log.read_text() for it in nodes), "the nodes are back"
            )
            time.sleep(2)
            before = served()
            with ThreadPoolExecutor(count) as pool:
                list(pool.map(start, nodes[:count]))
            return served() - before

        # So that each turn finds the same record of a start.
        cold(1)
        time.sleep(options.record_seconds)
        one, three, alone = cold(1), cold(3), cold(3, AENV_PEER_ADDR="none")
        print(
            f"  one node {one / MB:.1f} MB; three {three / MB:.1f} MB; three with no peers {alone / MB:.1f} MB"
        )
        at_most("three nodes / one", three / one, 1.3)


def cpu_seconds(part: Part) -> float:
    fields = Path(f"/proc/{part.process and part.process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def etcd_revision(etcd: Part) -> int:
    asked = json.dumps({"key": base64.b64encode(b"none").decode()}).encode()
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        f"{etcd.url}/v3/kv/range", asked
    ) as reply:
        return int(json.load(reply)["header"]["revision"])


def scale(options: argparse.Namespace) -> None:
    """One real scheduler and etcd, with 1,000 simulated nodes and 400,000 sandboxes"""
    with testbed(options.programs, apart=False) as bed:
        bed.start_etcd()
        bed.start_schedulers(1)
        parts, pipe = [bed.schedulers[0], bed.etcd], subprocess.PIPE
        command = [options.programs / "examples/scheduling", "load", "--seconds", str(options.seconds)]
        with subprocess.Popen(command, env=bed.env, stdout=pipe, stderr=pipe, text=True) as simulation:
            said = next(iter(simulation.stderr or []), "")
            before, revision = [cpu_seconds(part) for part in parts], etcd_revision(bed.etcd)
            output, errors = simulation.communicate()
        if simulation.returncode:
            raise RuntimeError(said + errors)
        figures = json.loads(output)
        print(f"  all nodes were heard after {figures['seconds_to_join']:.1f} s")
        print(
            "  {placements} placements, p50 {p50_ms:.1f} ms, p99 {p99_ms:.1f} ms; {found_no_room} found no room".format(
                **figures
            )
        )
        for part, start in zip(parts, before, strict=True):
            memory = total_of(Path(f"/proc/{part.process and part.process.pid}/status").read_text(), "VmHWM")
            print(
                f"  {part.name}: {(cpu_seconds(part) - start) / options.seconds:.2f} cores, {memory / MB:.0f} MB at most"
            )
        print(f"  writes to etcd meanwhile: {etcd_revision(bed.etcd) - revision}")
        at_least("placements a second", figures["placements_per_second"], 5000)
        at_most("most sandboxes on a node / its limit", figures["most_sandboxes"] / figures["limit"], 1)


def locality(options: argparse.Namespace) -> None:
    """Bytes fetched by 100 simulated nodes for 400,000 starts of 100,000 images"""
    for skew, gib in [("1.0", "10"), ("0.8", "10"), ("1.2", "10"), ("1.0", "2")]:
        command = [options.programs / "examples/scheduling", "locality", "--skew", skew, "--cache-gib", gib]
        figures = json.loads(subprocess.check_output(command))
        placed, random = figures["placed_bytes"], figures["random_bytes"]
        print("  at most {most_sandboxes} sandboxes on a node, of {limit}".format(**figures))
        at_most(
            f"Zipf's exponent {skew}, caches of {gib} GiB: {placed / 1e12:.2f} TB / {random / 1e12:.2f} TB at random",
            placed / random,
            0.5,
        )


ROWS = {row.__name__: row for row in [gateway, peers, scale, locality]}


def main() -> None:
    flags = [
        ("commands", 300, "samples in gateway"),
        ("seconds", 30, "of placements in scale"),
        ("record-seconds", 40, "for a start's record to be stored, in peers"),
    ]
    options = parse_options(__doc__, ROWS, flags)
    for name in options.rows:
        heading(name, ROWS[name].__doc__)
        ROWS[name](options)


if __name__ == "__main__":
    main()
