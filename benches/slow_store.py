"""A real S3 server behind a proxy that delays each request and counts what passes.

with slow_store.start(folder) as store:
    subprocess.run(..., env=os.environ | store.settings())
    print(store.take().requests)
"""

import asyncio
import collections
import contextlib
import http.client
import math
import multiprocessing
import os
import re
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import cast

TOOLS = Path(__file__).resolve().parent.parent / "target/tools/bin"
USER, PASSWORD = "bench", "not-a-secret"
DELAY_SECONDS = 0.020
# Makes up for timers that are late.
BURST_SECONDS = 0.005
# The totals count every request; only so many are also kept one by one.
LOG_LENGTH = 100_000
CONTENT_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)
CHUNKED = re.compile(rb"\r\ntransfer-encoding: *chunked", re.IGNORECASE)


@dataclass
class Request:
    method: str
    path: str
    # By `time.monotonic`, which all processes share.
    arrived: float
    bytes_down: int = 0


@dataclass
class Traffic:
    """Bytes are as on the wire, headers included."""

    requests: int = 0
    bytes_up: int = 0
    bytes_down: int = 0
    log: collections.deque[Request] = field(default_factory=lambda: collections.deque(maxlen=LOG_LENGTH))


@dataclass
class SlowStore:
    direct_url: str
    slow_url: str
    control: Connection

    def settings(self, store: str = "s3://bench/aenv", *, direct: bool = False) -> dict[str, str]:
        """The environment for aenv. With `direct`, its requests are neither delayed nor counted."""
        return {
            "AENV_STORE": store,
            "AWS_ENDPOINT_URL": self.direct_url if direct else self.slow_url,
            "AWS_ACCESS_KEY_ID": USER,
            "AWS_SECRET_ACCESS_KEY": PASSWORD,
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "NO_PROXY": "127.0.0.1",
        }

    def curl(self, *arguments: str | Path) -> None:
        """Signed requests, with no aenv in between."""
        signed = ["--aws-sigv4", "aws:amz:us-east-1:s3", "--user", f"{USER}:{PASSWORD}"]
        signed += ["--header", "x-amz-content-sha256: UNSIGNED-PAYLOAD", "--noproxy", "*"]
        subprocess.run(
            ["curl", "--no-progress-meter", "--fail", *signed, *arguments],
            check=True,
            stdout=subprocess.DEVNULL,
        )

    def take(self) -> Traffic:
        """The traffic since the last call."""
        self.control.send(None)
        return cast(Traffic, self.control.recv())


@contextlib.contextmanager
def start(folder: Path, delay: float = DELAY_SECONDS, rate: float = math.inf) -> Iterator[SlowStore]:
    """Serves the data under `folder`, where the bucket `bench` exists. `rate` is in bytes a second, for all replies together."""
    with minio(folder) as port, socket.create_server(("127.0.0.1", 0), backlog=4096) as listener:
        ours, theirs = multiprocessing.Pipe()
        # A process of its own, so that the benchmark's work never adds to the delay.
        proxy = multiprocessing.get_context("fork").Process(
            target=lambda: asyncio.run(Proxy(port, delay, rate).serve(listener, theirs)), daemon=True
        )
        proxy.start()
        try:
            yield SlowStore(f"http://127.0.0.1:{port}", f"http://127.0.0.1:{listener.getsockname()[1]}", ours)
        finally:
            proxy.kill()
            proxy.join()


@contextlib.contextmanager
def minio(folder: Path) -> Iterator[int]:
    """Yields its port."""
    program = shutil.which("minio") or shutil.which("minio", path=TOOLS)
    if not program:
        raise SystemExit("there is no S3 server; install one with `scripts/install-minio target/tools`")
    port = free_port()
    (folder / "data/bench").mkdir(parents=True, exist_ok=True)
    env = {
        "PATH": os.environ["PATH"],
        "HOME": str(folder),
        "MINIO_ROOT_USER": USER,
        "MINIO_ROOT_PASSWORD": PASSWORD,
        "MINIO_BROWSER": "off",
        "MINIO_UPDATE": "off",
        "MINIO_CALLHOME_ENABLE": "off",
        # Otherwise it refuses a folder on the system's own disk.
        "MINIO_CI_CD": "on",
    }
    command = [program, "server", "--quiet", "--address", f"127.0.0.1:{port}", str(folder / "data")]
    server = subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL)
    try:
        deadline = time.monotonic() + 120
        while not is_healthy(port):
            if server.poll() is not None or time.monotonic() > deadline:
                raise SystemExit("MinIO did not start")
            time.sleep(0.1)
        yield port
    finally:
        server.kill()
        server.wait()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def is_healthy(port: int) -> bool:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=5)) as connection:
        try:
            connection.request("GET", "/minio/health/cluster")
            return connection.getresponse().status == 200
        except OSError:
            return False


class Proxy:
    """Passes bytes on unchanged, so signatures hold. It reads only enough HTTP to see where requests end."""

    def __init__(self, port: int, delay: float, rate: float) -> None:
        self.port, self.delay, self.rate, self.traffic = port, delay, rate, Traffic()
        # When all that has been let through so far would have passed at that rate.
        self.free_at = 0.0

    async def serve(self, listener: socket.socket, control: Connection) -> None:
        def report() -> None:
            control.recv()
            control.send(self.traffic)
            self.traffic = Traffic()

        asyncio.get_running_loop().add_reader(control.fileno(), report)
        server = await asyncio.start_server(self.relay, sock=listener, backlog=4096, limit=1 << 20)
        await server.serve_forever()

    async def relay(self, client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        # asyncio sets this only on sockets that name their protocol, and without it replies wait 40 ms.
        to_client.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server, to_server = await asyncio.open_connection("127.0.0.1", self.port, limit=1 << 20)
        current = Request("", "", 0)

        async def send(data: bytes) -> None:
            self.traffic.bytes_up += len(data)
            to_server.write(data)
            await to_server.drain()

        async def copy(length: int) -> None:
            for offset in range(0, length, 1 << 20):
                await send(await client.readexactly(min(length - offset, 1 << 20)))

        async def requests() -> None:
            nonlocal current
            while True:
                head = await client.readuntil(b"\r\n\r\n")
                method, path, _ = head.split(b" ", 2)
                current = Request(method.decode(), path.decode(), time.monotonic())
                self.traffic.requests += 1
                self.traffic.log.append(current)
                await asyncio.sleep(self.delay)
                await send(head)
                if length := CONTENT_LENGTH.search(head):
                    await copy(int(length[1]))
                elif CHUNKED.search(head):
                    while size := int((line := await client.readline()).split(b";")[0], 16):
                        await send(line)
                        await copy(size + 2)
                    await send(line)
                    while line != b"\r\n":
                        await send(line := await client.readuntil(b"\r\n"))

        async def replies() -> None:
            while data := await server.read(1 << 20):
                self.traffic.bytes_down += len(data)
                current.bytes_down += len(data)
                now = time.monotonic()
                self.free_at = max(self.free_at, now - BURST_SECONDS) + len(data) / self.rate
                if self.free_at > now:
                    await asyncio.sleep(self.free_at - now)
                to_client.write(data)
                await to_client.drain()

        directions = [asyncio.ensure_future(requests()), asyncio.ensure_future(replies())]
        await asyncio.wait(directions, return_when=asyncio.FIRST_COMPLETED)
        for direction in directions:
            direction.cancel()
        # Either side may hang up at any point, and that only ends this connection.
        await asyncio.gather(*directions, return_exceptions=True)
        to_server.close()
        to_client.close()
