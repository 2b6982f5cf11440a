"""One aenv node with a folder store, driven over HTTP and watched through its logs and `/proc`."""

import http.client
import json
import os
import re
import select
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

from . import envd
from .kernel import cached_bytes, drop_cached, files_in, total_of

KEY = "e2b_" + "5e" * 20
ASSETS = Path(os.environ.get("AENV_ASSETS", "/var/cache/aenv"))
LIFETIME_SECONDS = 86400
T = TypeVar("T")


def wait_for(probe: Callable[[], T | None], what: str) -> T:
    deadline = time.monotonic() + envd.PATIENCE_SECONDS
    while not (value := probe()):
        if time.monotonic() > deadline:
            raise RuntimeError(f"gave up waiting until {what}")
        time.sleep(0.05)
    return value


class Log:
    """The lines that a daemon logs from now on."""

    def __init__(self, path: Path) -> None:
        self.path, self.start = path, path.stat().st_size

    def text(self) -> str:
        with self.path.open() as log:
            log.seek(self.start)
            return log.read()

    def wait_for(self, pattern: str) -> tuple[float, str]:
        """The time and the text of the first line that matches."""

        def search() -> re.Match[str] | None:
            return re.search(rf"^(\S+)Z .*{pattern}.*\n", self.text(), re.MULTILINE)

        line = wait_for(search, f"{self.path} has {pattern}")
        return datetime.fromisoformat(line[1] + "+00:00").timestamp(), line[0]


@dataclass
class Sandbox:
    node: "Node"
    id: str
    token: str

    def run(self, script: str) -> str:
        return envd.run(
            self.node.connection(), {"E2b-Sandbox-Id": self.id, "X-Access-Token": self.token}, script
        )

    def post(self, action: str, **body: object) -> Any:
        return self.node.call("POST", f"/sandboxes/{self.id}/{action}", body)

    def resume(self) -> None:
        self.post("connect", timeout=LIFETIME_SECONDS)

    def fork(self, count: int) -> list["closing[Sandbox]"]:
        return [self.node.sandbox(child["sandbox"]) for child in self.post("fork", count=count)]

    def capture(self, action: str) -> dict[str, float]:
        """Makes a `pause` or one of the `snapshots`, and returns the seconds that each stage took to reach."""
        server, blockd = Log(self.node.log), Log(self.node.home / "blockd/log")
        vmms = [os.pidfd_open(pid) for pid in self.node.vmms()] if action == "pause" else []

        def end_of_vmm() -> float:
            select.select(vmms, [], [], envd.PATIENCE_SECONDS)
            return time.time()

        with ThreadPoolExecutor(1) as watcher:
            released = watcher.submit(end_of_vmm) if vmms else None
            start = time.time()
            self.post(action)
            stages = {"reply": time.time() - start}
            captured, line = server.wait_for("frozen_ms=")
            stages |= {
                "frozen": float(re.findall(r"frozen_ms=([\d.]+)", line)[0]) / 1000,
                "captured": captured - start,
            }
            if released:
                stages["memory released"] = released.result() - start
        for vmm in vmms:
            os.close(vmm)
        return stages | {"durable": blockd.wait_for("a snapshot is durable")[0] - start}

    def close(self) -> None:
        self.node.call("DELETE", f"/sandboxes/{self.id}")


class Node:
    def __init__(self, programs: Path, folder: Path) -> None:
        self.programs, self.home, self.store, self.log = (
            programs,
            folder / "home",
            folder / "store",
            folder / "log",
        )
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        ours, kept = ("AENV_", "AWS_", "E2B_", "API_ADDR"), ("AENV_ASSETS", "AENV_VMM", "AENV_FRONT_END")
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(ours) or k in kept} | {
            "AENV_CONFIG": "/dev/null",
            "AENV_HOME": str(self.home),
            "AENV_STORE": f"file://{self.store}",
            "AENV_API_KEY": KEY,
            "AENV_UPLINK": "none",
            "AENV_LOG": "info,object_store=warn,aws_config=error,stage=debug",
            "API_ADDR": f"127.0.0.1:{self.port}",
            "AENV_FIRECRACKER_RELEASES": f"http://127.0.0.1:{self.port}",
            "AENV_START_SECONDS": str(envd.PATIENCE_SECONDS),
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def run(self, program: str, *arguments: str) -> str:
        done = subprocess.run(
            [self.programs / program, *arguments], env=self.env, capture_output=True, text=True, check=False
        )
        if done.returncode:
            raise RuntimeError(f"{program} {arguments}: {done.stderr}")
        return done.stdout

    @contextmanager
    def serving(self) -> Iterator[None]:
        self.run("aenv-server", "setup")
        drop_cached(self.store)
        with self.log.open("w") as log:
            self.server = subprocess.Popen([self.programs / "aenv-server"], env=self.env, stderr=log)
        try:
            wait_for(
                lambda: self.server.poll() is not None or "the blank is ready" in self.log.read_text(),
                "it serves",
            )
            if self.server.poll() is not None:
                raise RuntimeError(self.log.read_text())
            yield
        finally:
            self.run("aenv-server", "reset")
            self.server.wait()

    def connection(self) -> http.client.HTTPConnection:
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=envd.PATIENCE_SECONDS)

    def call(self, method: str, path: str, body: object = None) -> Any:
        with closing(self.connection()) as connection:
            connection.request(method, path, json.dumps(body), {"X-API-Key": KEY})
            response = connection.getresponse()
            reply = response.read()
        if response.status >= 300:
            raise RuntimeError(f"{method} {path}: {response.status} {reply!r}")
        return json.loads(reply or "null")

    def sandbox(self, described: dict[str, str]) -> closing[Sandbox]:
        return closing(Sandbox(self, described["sandboxID"], described["envdAccessToken"]))

    def create(self, template: str = "base") -> closing[Sandbox]:
        return self.sandbox(
            self.call("POST", "/sandboxes", {"templateID": template, "timeout": LIFETIME_SECONDS})
        )

    def status(self) -> Any:
        return json.loads(self.run("aenv-cache", "status", "--json"))

    def stored_bytes(self) -> int:
        """Everything in the store, once all snapshots are durable."""
        wait_for(lambda: not self.status()["pending_snapshots"], "all snapshots are durable")
        return sum(path.stat().st_size for path in files_in(self.store))

    def vmm(self) -> str:
        return str(re.findall(r"(Firecracker|QEMU) \d", self.log.read_text())[0])

    def vmms(self) -> list[int]:
        """Those that have a guest."""
        return [pid for pid in self.vmms_and_spares() if Path(f"/proc/{pid}/root/drive1").exists()]

    def vmms_and_spares(self) -> list[int]:
        pools = (
            link.name
            for link in Path("/run/aenv/pools").iterdir()
            if link.resolve().is_relative_to(self.home)
        )
        groups = [
            Path(root, f"aenv-{pool}") for pool in pools for root in ["/sys/fs/cgroup", "/sys/fs/cgroup/cpu"]
        ]
        return [
            int(pid)
            for group in groups
            for file in group.glob("*/cgroup.procs")
            for pid in file.read_text().split()
        ]

    def memory_use(self) -> dict[str, int]:
        """The host's memory that this node uses, by kind."""
        use = dict.fromkeys(["guests", "emulator", "daemons"], 0)
        for pid in self.vmms_and_spares():
            status = Path(f"/proc/{pid}/status").read_text()
            own = guest = total_of(status, "RssAnon")
            if "qemu" in status.partition("\n")[0]:
                mappings = re.split(r"\n(?=[0-9a-f]+-)", Path(f"/proc/{pid}/smaps").read_text())
                guest = sum(total_of(mapping, "Anonymous") for mapping in mappings if ".memory\n" in mapping)
            use["guests"] += guest + total_of(status, "VmPTE")
            use["emulator"] += own - guest
        status = self.status()
        for pid in [self.server.pid, status["pid"]]:
            use["daemons"] += total_of(Path(f"/proc/{pid}/smaps_rollup").read_text(), "Pss")
        # The devices' folder has a file for each disk on FUSE, which is never cached.
        files = [path for path in files_in(self.home) if path.suffix not in {".disk", ".sink"}]
        disks = [Path(disk) for attachment in status["attachments"] for disk in attachment["disks"]]
        use["page cache"] = cached_bytes(files + [disk for disk in disks if disk.is_block_device()])
        use["store's page cache"] = cached_bytes(files_in(self.store))
        return use
