"""What the server's proxy costs: a command's round trip, large files, and many open streams.

The peer is the same guest's envd, reached directly from inside its network namespace.
"""

import argparse
import base64
import ctypes
import hashlib
import http.client
import json
import os
import re
import resource
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from checkpointing import envd
from checkpointing.node import Node, Sandbox
from report import MB, Times, at_most

ENVD = ("192.0.0.2", 49983)
CLONE_NEWNET = 0x40000000
Connect = Callable[[], http.client.HTTPConnection]


def direct_to(vmm: int) -> Connect:
    def enter() -> None:
        with open(f"/proc/{vmm}/ns/net") as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), "setns")

    inside = ThreadPoolExecutor(1, initializer=enter)

    def connect() -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection(*ENVD, timeout=envd.PATIENCE_SECONDS)
        inside.submit(connection.connect).result()
        return connection

    return connect


def routing(sandbox: Sandbox) -> dict[str, str]:
    return {"E2b-Sandbox-Id": sandbox.id, "X-Access-Token": sandbox.token}


def call(connection: http.client.HTTPConnection, sandbox: Sandbox, method: str, message: object) -> Any:
    body = json.dumps(message).encode()
    frame = b"\0" + len(body).to_bytes(4, "big") + body
    connection.request("POST", f"/process.Process/{method}", frame, routing(sandbox))
    return connection.getresponse()


def next_event(response: http.client.HTTPResponse) -> Any:
    return json.loads(response.read(int.from_bytes(response.read(5)[1:], "big")))["event"]


def round_trips(sandbox: Sandbox, ways: dict[str, Connect], count: int) -> None:
    """Both clients keep their connection, as the SDKs do. Turns alternate, so that both meet the same load."""
    times, connections = Times(), {name: connect() for name, connect in ways.items()}
    commands = {"true": ["/bin/true"], "true in a login shell": ["/bin/bash", "-l", "-c", "true"]}
    for label, (program, *arguments) in commands.items():
        for _ in range(count):
            for name, connection in connections.items():
                with times.of(f"{label}, {name}"):
                    body = call(
                        connection, sandbox, "Start", {"process": {"cmd": program, "args": arguments}}
                    ).read()
                if b'"exited":true' not in body:
                    raise RuntimeError(body)
    times.show()
    for label in commands:
        times.compare(f"{label}, through the server", f"{label}, direct", 1.3)


def status_bytes(status: str, field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", status)[0])


def large_file(sandbox: Sandbox, ways: dict[str, Connect], mib: int) -> None:
    server = Path(f"/proc/{sandbox.node.server.pid}")
    statuses: dict[str, Callable[[], str]] = {
        "the server": (server / "status").read_text,
        "envd": lambda: sandbox.run("cat /proc/1/status"),
    }
    # This sets the peak to the present use.
    (server / "clear_refs").write_text("5")
    sandbox.run("echo 5 >/proc/1/clear_refs")
    before = {name: status_bytes(read(), "VmRSS") for name, read in statuses.items()}

    for name, connect in ways.items():
        sent, received = hashlib.sha256(), hashlib.sha256()

        def chunks(digest: Any = sent) -> Iterator[bytes]:
            for _ in range(mib):
                digest.update(chunk := os.urandom(1 << 20))
                yield chunk

        with closing(connect()) as connection:
            start = time.perf_counter()
            headers = routing(sandbox) | {"Content-Type": "application/octet-stream"}
            connection.request("POST", "/files?path=large", chunks(), headers)
            connection.getresponse().read()
            middle = time.perf_counter()
            connection.request("GET", "/files?path=large", headers=routing(sandbox))
            response = connection.getresponse()
            while chunk := response.read(1 << 20):
                received.update(chunk)
        if sent.digest() != received.digest():
            raise RuntimeError("the file came back changed")
        up, down = mib / (middle - start), mib / (time.perf_counter() - middle)
        print(f"  {mib} MiB {name}: {up:.0f} MiB/s up, {down:.0f} MiB/s down", flush=True)
    for name, read in statuses.items():
        at_most(f"MB more at the peak in {name}", (status_bytes(read(), "VmHWM") - before[name]) / MB, 50)


def streams(sandbox: Sandbox, count: int) -> None:
    node = sandbox.node
    status = Path(f"/proc/{node.server.pid}/status")
    before = status_bytes(status.read_text(), "VmRSS")
    with ExitStack() as stack:

        def stream(method: str, message: object) -> Any:
            return call(stack.enter_context(closing(node.connection())), sandbox, method, message)

        readers = [stream("Start", {"process": {"cmd": "/bin/cat"}, "stdin": True})]
        process = {"pid": next_event(readers[0])["start"]["pid"]}
        while len(readers) < count:
            readers.append(stream("Connect", {"process": process}))
            next_event(readers[-1])
        each = (status_bytes(status.read_text(), "VmRSS") - before) / count
        start = time.perf_counter()
        sandbox.run(f"printf word >/proc/{process['pid']}/fd/1")
        for reader in readers:
            while "keepalive" in (event := next_event(reader)):
                pass
            if base64.b64decode(event["data"]["stdout"]) != b"word":
                raise RuntimeError(event)
        took = time.perf_counter() - start
    print(
        f"  {count} open streams all got one write in {took:.2f} s; the server held {each / 1000:.0f} kB for each"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--programs", type=Path, default=Path(__file__).resolve().parents[1] / "target/release"
    )
    parser.add_argument("--commands", type=int, default=200)
    parser.add_argument("--file-mib", type=int, default=1024)
    parser.add_argument("--streams", type=int, default=1000)
    options = parser.parse_args()
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    socket.setdefaulttimeout(envd.PATIENCE_SECONDS)
    with tempfile.TemporaryDirectory(prefix="aenv-bench-", dir="/var/tmp") as folder:
        node = Node(options.programs, Path(folder))
        with node.serving(), node.create() as sandbox:
            print(f"On {node.vmm()}", flush=True)
            ways = {"direct": direct_to(node.vmms()[0]), "through the server": node.connection}
            round_trips(sandbox, ways, options.commands)
            large_file(sandbox, ways, options.file_mib)
            streams(sandbox, options.streams)


if __name__ == "__main__":
    main()
