"""Measures a catalogue of 1.5 million images against one of a thousand: lookups, the cache, GC and fsck.

Run it with `make bench-scale`, as root. It needs 40 GB and 8 million inodes in its folder.
"""

import argparse
import contextlib
import io
import json
import os
import random
import statistics
import subprocess
import tarfile
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import related
import slow_store
from report import at_most, record

PROGRAMS = Path(
    os.environ.get("AENV_BENCH_PROGRAMS", Path(__file__).resolve().parent.parent / "target/release")
)
MB = 1_000_000
FEW = 1000
BASE_SIZE, TASK_SIZE = 2 << 20, 96 << 10
ROUNDS, LOOKUPS_PER_ROUND = 10, 20
FRAGMENTS = 10_000
LEAST_CACHE = 8 << 20


@dataclass
class Node:
    env: dict[str, str]

    def run(self, program: str, *arguments: object) -> str:
        command = [str(PROGRAMS / program), *map(str, arguments)]
        return subprocess.run(command, env=self.env, stdout=subprocess.PIPE, text=True, check=True).stdout

    def json(self, program: str, *arguments: object) -> Any:
        return json.loads(self.run(program, *arguments, *([] if program == "examples/scale" else ["--json"])))

    def measure(self, *arguments: str) -> tuple[Any, str]:
        """Runs `aenv-image`, and describes its time and its peak memory."""
        with tempfile.NamedTemporaryFile("r") as usage:
            timed: list[str | Path] = [
                "time",
                "--format=%e %M",
                f"--output={usage.name}",
                PROGRAMS / "aenv-image",
            ]
            done = subprocess.run(
                [*timed, *arguments, "--json"], env=self.env, stdout=subprocess.PIPE, check=True
            )
            seconds, peak_kib = usage.read().split()
        return json.loads(done.stdout), f"{float(seconds):.0f} s, {int(peak_kib) * 1024 / MB:.0f} MB"

    def with_daemon(self) -> "Node":
        self.run("aenv-image", "detach", self.run("aenv-image", "attach", "scale-base").strip())
        return self

    def daemon_memory(self) -> int:
        status = Path(f"/proc/{self.json('aenv-cache', 'status')['pid']}/status").read_text()
        return next(int(line.split()[1]) for line in status.splitlines() if line.startswith("VmHWM")) * 1024


@contextlib.contextmanager
def node(work: Path, settings: dict[str, str]) -> Iterator[Node]:
    with tempfile.TemporaryDirectory(dir=work) as home:
        inherited = {
            name: value for name, value in os.environ.items() if not name.startswith(("AENV_", "AWS_"))
        }
        own = {
            "AENV_CONFIG": "/dev/null",
            "AENV_HOME": home,
            "AENV_UPLINK": "none",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        made = Node(inherited | own | settings)
        try:
            yield made
        finally:
            made.run("aenv-server", "reset")


def show(what: str, figure: str) -> None:
    print(f"{what:<58}{figure}", flush=True)
    record("note", what.strip(), text=figure)


def fill(work: Path, store: dict[str, str], count: int) -> int:
    """Returns how many chunk references the images' own layers have."""
    files = {"shared": random.Random(0).randbytes(BASE_SIZE), "task": b"?" * TASK_SIZE}
    with tarfile.open(work / "base.tar", "w") as tar:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content))
    with node(work, store) as writer:
        writer.run("aenv-image", "import", f"rootfs:{work}/base.tar", "--name=scale-base")
        started = time.monotonic()
        chunks = int(writer.json("examples/scale", "fill", 0, count)["chunks"])
    show(f"Writing {count:,} images", f"{time.monotonic() - started:.0f} s")
    return chunks


def lookups(work: Path, stores: dict[int, dict[str, str]]) -> None:
    # Or the small catalogue alone would be read from the host's memory.
    os.sync()
    Path("/proc/sys/vm/drop_caches").write_text("3")
    print("With nothing in the host's memory")
    first_blocks(work, stores)
    print("The same on new nodes, now that the store's filesystem has those objects in memory")
    first_blocks(work, stores)


def first_blocks(work: Path, stores: dict[int, dict[str, str]]) -> None:
    with contextlib.ExitStack() as stack:
        nodes = {
            count: stack.enter_context(node(work, store)).with_daemon() for count, store in stores.items()
        }
        picks = {count: random.Random(1).sample(range(count), ROUNDS * LOOKUPS_PER_ROUND) for count in stores}
        samples: dict[int, list[dict[str, float]]] = {count: [] for count in stores}
        for turn in range(ROUNDS):
            for count, reader in nodes.items():
                samples[count] += reader.json("examples/scale", "lookup", *picks[count][turn::ROUNDS])
        figures = {
            count: (
                statistics.median(sample["seconds"] for sample in samples[count]),
                statistics.median(sample["requests"] for sample in samples[count]),
                reader.daemon_memory(),
            )
            for count, reader in nodes.items()
        }
    for count, (seconds, requests, memory) in figures.items():
        figure = f"{seconds * 1000:.1f} ms, {requests:g} requests, daemon {memory / MB:.0f} MB"
        show(f"Name to first block among {count:,}", figure)
    few, many = figures.values()
    for name, small, large, limit in zip(
        ["time", "requests", "memory"], few, many, [1.2, 1, 1.2], strict=True
    ):
        at_most(f"{name} among {max(stores):,} / among {min(stores):,}", large / small, limit)


def small_cache(work: Path, store: dict[str, str], among: int) -> None:
    count = min(10_000, among)
    bound = max((BASE_SIZE + count * TASK_SIZE) // 100, LEAST_CACHE)
    with node(work, store | {"AENV_CACHE_SIZE": f"{bound}B"}) as reader:
        started = time.monotonic()
        found = reader.with_daemon().json("examples/scale", "read", count, among)
        seconds, memory = time.monotonic() - started, reader.daemon_memory()
    figure = f"{found['bytes_compared'] / MB:,.0f} MB right in {seconds:.0f} s, daemon {memory / MB:.0f} MB"
    show(f"{count:,} random images, read whole by 32 readers", figure)
    show(f"  peak of the cache's files (bound {bound:,})", f"{found['peak_cache_bytes']:,}")


def start_some(work: Path, store: dict[str, str], among: int) -> None:
    address = f"127.0.0.1:{slow_store.free_port()}"
    api = {
        "API_ADDR": address,
        "AENV_URL": f"http://{address}",
        "AENV_API_KEY": "key",
        "AENV_START_SECONDS": "300",
    }
    with node(work, store | api) as host:
        server = subprocess.Popen(
            [PROGRAMS / "aenv-server"], env=host.env | {"AENV_LOG": "info"}, stderr=subprocess.PIPE
        )
        try:
            assert server.stderr
            if not any(b"the blank is ready" in line for line in server.stderr):
                raise SystemExit("the server did not start; run `make assets`")
            for number in random.Random(2).sample(range(among), 3):
                sandbox = host.run(
                    "aenv", "start", f"tasks/{number // 1000:04}:{number % 1000:03}", "--detach"
                ).strip()
                said = host.run("aenv", "exec", sandbox, "--", "head", "-n1", "/task").strip()
                if said != f"image {number}, block 0":
                    raise SystemExit(f"image {number} says {said!r}")
                host.run("aenv", "delete", sandbox)
        finally:
            server.kill()
            server.wait()
    show("3 random images, started as sandboxes", "each had its own file")


def maintenance(work: Path, store: dict[str, str], count: int, chunks: int) -> None:
    doomed = [f"tasks/{number // 1000:04}:{number % 1000:03}" for number in range(0, count, 50)]
    with node(work, store) as operator:
        for turn in range(2):
            if turn:
                more = -(-9 * chunks // FRAGMENTS)
                chunks += operator.json(
                    "examples/scale", "fill", count, count + more, "--fragments", FRAGMENTS
                )["chunks"]
            found, figure = operator.measure("fsck")
            show(f"fsck of {found['names']:,} names, {chunks:,} chunks (under 2 GB)", figure)
            operator.run("aenv-image", "delete", *doomed[turn::2])
            found, figure = operator.measure("gc")
            show(f"gc of the same, removing {found['snapshots']['count']:,} (under 2 GB)", figure)


def half_deleted(work: Path) -> None:
    tags = related.write_layout(work / "related", 200)
    kept = sorted(random.Random(3).sample(tags, len(tags) // 2))
    sizes = []
    for folder, wanted in [("collected", tags), ("fresh", kept)]:
        with node(work, {"AENV_STORE": f"file://{work}/{folder}"}) as operator:
            (work / "list").write_text("".join(f"oci:{work}/related:{tag} {tag}\n" for tag in wanted))
            operator.run("aenv-image", "import", "--from-file", work / "list", "--progress=none")
            sizes.append(operator.json("aenv-image", "du", "--summary")["store"]["total"]["bytes"])
            if wanted is tags:
                operator.run("aenv-image", "delete", *set(tags) - set(kept))
                operator.run("aenv-image", "gc")
                operator.run("aenv-image", "fsck", "--deep")
                sizes.append(operator.json("aenv-image", "du", "--summary")["store"]["total"]["bytes"])
    whole, collected, fresh = (size / MB for size in sizes)
    show(
        "200 related images; half deleted; the rest imported anew",
        f"{whole:.0f}, {collected:.0f}, {fresh:.0f} MB",
    )
    at_most("the store after collection / a fresh one", collected / fresh, 1.15)


def in_folder(work: Path, count: int) -> None:
    print("A folder store")
    stores = {size: {"AENV_STORE": f"file://{work}/{size}"} for size in [FEW, count]}
    _, chunks = (fill(work, store, size) for size, store in stores.items())
    lookups(work, stores)
    small_cache(work, stores[count], count)
    start_some(work, stores[count], count)
    maintenance(work, stores[count], count, chunks)


def on_s3(work: Path, count: int) -> None:
    print("MinIO, with 20 ms added to each request")
    with slow_store.start(work / "minio") as s3:
        for size in [FEW, count]:
            fill(work, s3.settings(f"s3://bench/{size}", direct=True), size)
        lookups(work, {size: s3.settings(f"s3://bench/{size}") for size in [FEW, count]})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=1_500_000, help="in the folder store")
    parser.add_argument("--s3-images", type=int, default=100_000, help="on the S3 server")
    parser.add_argument("--only", choices=["related", "s3", "folder"], action="append")
    parser.add_argument("--folder", default="/var/tmp", help="where the stores are made")
    options = parser.parse_args()
    if min(options.images, options.s3_images) <= FEW:
        parser.error(f"a large catalogue has more than {FEW} images")
    for part in options.only or ["related", "s3", "folder"]:
        with tempfile.TemporaryDirectory(prefix="aenv-scale-", dir=options.folder) as work:
            if part == "related":
                half_deleted(Path(work))
            elif part == "s3":
                on_s3(Path(work), options.s3_images)
            else:
                in_folder(Path(work), options.images)


if __name__ == "__main__":
    main()
