"""Measures what cold starts fetch, from a real S3 server that is 20 ms away.

Run it with `make bench-starts`. A *start* is from the create to the end of `python3 -c 'import json'`, on a
node that has never run anything: its server is up and its cache is empty. It needs root, for the VMs.
"""

import argparse
import concurrent.futures
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import images
import slow_store
from e2b import Sandbox
from report import at_most

TARGET = Path(__file__).resolve().parent.parent / "target"
MB = 1_000_000
KEY = "e2b_" + "5e" * 20
CROWD = 50
PATIENCE_SECONDS = 1800


def wait_until(probe: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not probe():
        if time.monotonic() > deadline:
            raise SystemExit(f"gave up waiting until {what}")
        time.sleep(0.1)


@dataclass
class Node:
    programs: Path
    env: dict[str, str]

    def run(self, program: str, *arguments: str) -> bytes:
        command = [str(self.programs / program), *arguments]
        return subprocess.run(command, env=self.env, stdout=subprocess.PIPE, check=True).stdout

    def json(self, program: str, *arguments: str) -> Any:
        return json.loads(self.run(program, *arguments, "--json"))

    def start(self) -> Sandbox:
        url = f"http://{self.env['API_ADDR']}"
        sandbox = Sandbox.create(
            "py",
            timeout=PATIENCE_SECONDS,
            api_key=KEY,
            api_url=url,
            sandbox_url=url,
            request_timeout=PATIENCE_SECONDS,
        )
        sandbox.commands.run("python3 -c 'import json'", timeout=PATIENCE_SECONDS)
        return sandbox


@dataclass
class Measured:
    seconds: float
    # Every request of the node, whatever it is for. The bytes include HTTP's headers.
    requests: int
    bytes_down: int
    blank_bytes: int


@dataclass
class Bench:
    programs: Path
    folder: Path
    store: slow_store.SlowStore
    verbose: bool

    @property
    def objects(self) -> Path:
        """MinIO's folder of the store, which has a folder for each object."""
        return self.folder / "minio/data/bench/aenv"

    def packs(self) -> set[str]:
        return {path.name for path in self.objects.glob("packs/*/*")}

    def layers(self) -> set[str]:
        return {path.name for path in self.objects.glob("layers/*/*")}

    def forget_starts(self) -> None:
        """Makes the store as if nothing had ever been started from it."""
        shutil.rmtree(self.objects / "startup", ignore_errors=True)

    @contextmanager
    def node(self, *, direct: bool = False, serve: bool = True) -> Iterator[Node]:
        ours = ("AENV_", "AWS_", "E2B_", "API_ADDR")
        env = {k: v for k, v in os.environ.items() if not k.startswith(ours) or k == "AENV_ASSETS"}
        with tempfile.TemporaryDirectory(dir=self.folder) as folder:
            env |= self.store.settings(direct=direct) | {
                "AENV_CONFIG": "/dev/null",
                "AENV_HOME": f"{folder}/home",
                "AENV_UPLINK": "none",
                "AENV_API_KEY": KEY,
                "API_ADDR": f"127.0.0.1:{slow_store.free_port()}",
                "AENV_START_SECONDS": "600",
            }
            node, log = Node(self.programs, env), Path(folder) / "log"
            if not serve:
                yield node
                return
            with log.open("w") as output:
                server = subprocess.Popen([self.programs / "aenv-server"], env=env, stderr=output)
            try:
                wait_until(lambda: "blank is ready" in log.read_text() or server.poll(), "the server is up")
                if server.poll():
                    raise SystemExit(log.read_text())
                yield node
            finally:
                node.run("aenv-server", "reset")
                server.wait()

    def measure(self, node: Node, of_image: set[str], count: int = 1) -> Measured:
        """`of_image` names the packs and layers of the image. Those of any other are the blank's."""
        self.store.take()
        started = time.monotonic()
        with concurrent.futures.ThreadPoolExecutor(count) as pool:
            sandboxes = list(pool.map(lambda _: node.start(), range(count)))
        seconds, traffic = time.monotonic() - started, self.store.take()
        for sandbox in sandboxes:
            sandbox.kill()
        self.settle()

        blank_bytes = 0
        for request in traffic.log:
            kind, _, name = [*request.path.split("/")[3:], "", "", ""][:3]
            if kind in ("packs", "layers", "locators", "startup") and name.split(".")[0] not in of_image:
                blank_bytes += request.bytes_down
            if self.verbose:
                at = request.arrived - started
                print(f"{at:7.3f} {request.method} {request.bytes_down:9} {request.path}", file=sys.stderr)
        measured = Measured(seconds, traffic.requests, traffic.bytes_down, blank_bytes)
        print(f"  {measured}", file=sys.stderr)
        return measured

    def settle(self) -> None:
        """Waits until the node has stored what it recorded, which it does after a guest falls quiet."""
        for _ in range(20):
            time.sleep(6)
            if not any("/startup/" in request.path for request in self.store.take().log):
                return


def report(stored: int, runs: dict[str, list[Measured]]) -> None:
    def median(name: str, value: Callable[[Measured], float]) -> float:
        return statistics.median(map(value, runs[name]))

    def megabytes(name: str) -> float:
        return median(name, lambda run: run.bytes_down) / MB

    def seconds(name: str) -> float:
        return median(name, lambda run: run.seconds)

    own = median("first", lambda run: run.bytes_down - run.blank_bytes) / MB
    requests = [run.requests for run in runs["second"]]
    effort = f"{median('first', lambda run: run.requests):.0f} requests and {seconds('first'):.2f} s"
    rows = [
        (
            "Never-run `py`: all bytes fetched / its stored bytes",
            megabytes("first") * MB / stored,
            0.15,
            f"{megabytes('first'):.2f} MB / {stored / MB:.1f} MB, in {effort}",
        ),
        (
            "The same without the blank's bytes",
            own * MB / stored,
            0.15,
            f"{own:.1f} MB; the blank's are {median('first', lambda run: run.blank_bytes) / MB:.1f} MB",
        ),
        (
            "Second node: requests",
            statistics.median(requests),
            15,
            f"{min(requests)} to {max(requests)}; {megabytes('second'):.1f} MB",
        ),
        (
            "Second node: time / that with a warm cache",
            seconds("second") / seconds("warm"),
            1.5,
            f"{seconds('second'):.2f} s / {seconds('warm'):.2f} s",
        ),
    ]
    if runs["crowd"]:
        detail = f"{megabytes('crowd'):.1f} MB / {megabytes('first'):.1f} MB"
        rows.append(
            (f"{CROWD} starts at once: bytes / one's", megabytes("crowd") / megabytes("first"), 1.1, detail)
        )
    for row in rows:
        at_most(*row)
    print(f"\n{os.cpu_count()} cores; the load at the end was {os.getloadavg()[0]:.1f}.")


def run(bench: Bench, tar: Path, rounds: int, crowd: bool) -> None:
    with bench.node(direct=True, serve=False) as node:
        layers = node.json("aenv-image", "import", f"rootfs:{tar}", "--name", "py")["layers"]
    stored, of_image = sum(layer["bytes_stored"] for layer in layers), bench.packs() | bench.layers()
    with bench.node(direct=True):
        print("the blank is made", file=sys.stderr)

    runs: dict[str, list[Measured]] = {"first": [], "second": [], "warm": [], "crowd": []}
    for number in range(rounds):
        print(f"round {number + 1} of {rounds}: first node, second node, second again", file=sys.stderr)
        bench.forget_starts()
        with bench.node() as node:
            runs["first"].append(bench.measure(node, of_image))
        with bench.node() as node:
            runs["second"].append(bench.measure(node, of_image))
            runs["warm"].append(bench.measure(node, of_image))
    if crowd:
        print(f"{CROWD} at once", file=sys.stderr)
        bench.forget_starts()
        with bench.node() as node:
            runs["crowd"].append(bench.measure(node, of_image, CROWD))
    report(stored, runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=Path, default=TARGET / "release")
    parser.add_argument("--folder", type=Path, default=TARGET / "bench", help="where the image is kept")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-crowd", action="store_true", help=f"leave out the {CROWD} starts at once")
    parser.add_argument("--verbose", action="store_true", help="list every request")
    arguments = parser.parse_args()
    if os.geteuid() != 0:
        parser.error("run this as root")

    tar = arguments.folder.resolve() / "images/py.tar"
    tar.parent.mkdir(parents=True, exist_ok=True)
    images.debian(tar, [f"--include={images.PY_PACKAGES}"])
    with (
        tempfile.TemporaryDirectory(prefix="aenv-bench-", dir="/var/tmp") as folder,
        slow_store.start(Path(folder) / "minio") as store,
    ):
        bench = Bench(arguments.programs.resolve(), Path(folder), store, arguments.verbose)
        run(bench, tar, arguments.rounds, not arguments.no_crowd)


if __name__ == "__main__":
    main()
