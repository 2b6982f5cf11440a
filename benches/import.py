"""Measures imports against umoci with mke2fs, and store growth against gzip and restic.

Run it with `make bench-import`. Each round runs every contender once, in turns, and the figures are
medians. It needs root, because the peers unpack real owners and devices.
"""

import argparse
import hashlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import images
from report import at_most

TARGET = Path(__file__).resolve().parent.parent / "target"
MB = 1_000_000
UNPACK = ["umoci", "--log=error", "raw", "unpack", "--image"]

Samples = defaultdict[str, list[float]]


@dataclass
class Run:
    seconds: float
    cpu_seconds: float
    peak_bytes: int
    output: bytes


def run(*command: str | Path, env: dict[str, str] | None = None) -> Run:
    with tempfile.NamedTemporaryFile("r") as usage:
        # A child's peak starts at the size of its parent, so a small program has to start it.
        timed = ["time", "--format=%U %S %M", f"--output={usage.name}", *command]
        started = time.perf_counter()
        done = subprocess.run(timed, env=os.environ | (env or {}), stdout=subprocess.PIPE, check=True)
        seconds = time.perf_counter() - started
        user, system, peak_kib = usage.read().split()
    return Run(seconds, float(user) + float(system), int(peak_kib) * 1024, done.stdout)


def folder_size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def disk_hash(path: Path) -> str:
    """Of the data and where it lies: hashing 64 GiB of holes would add nothing."""
    digest = hashlib.sha256()
    with path.open("rb", buffering=0) as disk:
        size, position = path.stat().st_size, 0
        while position < size:
            try:
                position = disk.seek(position, os.SEEK_DATA)
            except OSError:
                break
            block = disk.read(4096)
            if any(block):
                digest.update(position.to_bytes(8, "little") + block)
            position += len(block)
    return digest.hexdigest()


def layers_of(layout: Path, tag: str) -> list[Path]:
    def blob(descriptor: dict[str, Any]) -> Path:
        return layout / "blobs" / str(descriptor["digest"]).replace(":", "/")

    manifests = json.loads((layout / "index.json").read_text())["manifests"]
    (tagged,) = (
        each for each in manifests if each["annotations"]["org.opencontainers.image.ref.name"] == tag
    )
    return [blob(layer) for layer in json.loads(blob(tagged).read_text())["layers"]]


@dataclass
class Bench:
    program: Path
    folder: Path
    samples: Samples

    @property
    def layout(self) -> Path:
        return self.folder / "images" / "layout"

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """Starts with nothing dirty, so that no contender pays for the one before it."""
        os.sync()
        with tempfile.TemporaryDirectory(dir=self.folder) as folder:
            yield Path(folder)

    def aenv(self, store: Path, *arguments: str) -> Run:
        """Every call has a new home, so the store is all that it knows."""
        with tempfile.TemporaryDirectory(dir=self.folder) as home:
            env = {"AENV_HOME": home, "AENV_STORE": f"file://{store}", "AENV_CONFIG": "/dev/null"}
            return run(self.program, "--json", *arguments, env=env)

    def note(self, name: str, measured: Run) -> None:
        self.samples[f"{name} seconds"].append(measured.seconds)
        self.samples[f"{name} cpu"].append(measured.cpu_seconds)
        self.samples[f"{name} peak"].append(measured.peak_bytes)

    def time_aenv(self) -> None:
        with self.scratch() as scratch:
            store = scratch / "store"
            self.note("py", self.aenv(store, "import", f"oci:{self.layout}:py"))

            # The base's blob is not in this copy of the layout, so reading it would fail.
            thin = scratch / "thin"
            shutil.copytree(self.layout, thin, copy_function=os.link)
            layers_of(thin, "py")[0].unlink()
            before = folder_size(store)
            self.note("plus", self.aenv(store, "import", f"oci:{thin}:py-plus"))
            self.samples["plus growth"].append(folder_size(store) - before)

    def time_peer(self) -> None:
        """Unlike an import, this is not made to wait for the disk."""
        with self.scratch() as scratch:
            tree, disk = scratch / "tree", scratch / "disk"
            unpack = run(*UNPACK, f"{self.layout}:py", tree)
            disk.touch()
            lazy = "lazy_itable_init=1,lazy_journal_init=1"
            make = run("mke2fs", "-q", "-t", "ext4", "-E", lazy, "-d", tree, disk, "64G")
        self.samples["peer seconds"].append(unpack.seconds + make.seconds)
        self.samples["peer cpu"].append(unpack.cpu_seconds + make.cpu_seconds)

    def growth_and_repeat(self) -> None:
        with self.scratch() as scratch:
            store, py = scratch / "store", f"oci:{self.layout}:py"
            self.aenv(store, "import", f"oci:{self.layout}:base")
            before = folder_size(store)
            self.aenv(store, "import", py, "--name", "first")
            self.samples["growth"].append(folder_size(store) - before)

            again = json.loads(self.aenv(store, "import", py, "--name", "again").output)
            self.samples["new chunks"].append(again["new_chunks"])
            # An empty store makes it convert afresh, which shows that the conversion is repeatable.
            self.aenv(scratch / "empty", "import", py, "--name", "afresh")
            hashes = set()
            for source, name in [(store, "first"), (store, "again"), (scratch / "empty", "afresh")]:
                self.aenv(source, "export", name, f"raw:{scratch}/disk")
                hashes.add(disk_hash(scratch / "disk"))
            self.samples["hashes"].append(len(hashes))

    def restic_growth(self) -> None:
        with self.scratch() as scratch:
            env = {"RESTIC_REPOSITORY": str(scratch / "repository"), "RESTIC_PASSWORD": "benchmark"}
            run("restic", "--no-cache", "init", env=env)
            sizes = []
            for tag in ["base", "py"]:
                run(*UNPACK, f"{self.layout}:{tag}", scratch / tag)
                run("restic", "--no-cache", "backup", scratch / tag, env=env)
                sizes.append(folder_size(scratch / "repository"))
            self.samples["restic growth"].append(sizes[1] - sizes[0])

    def large_image(self) -> None:
        with self.scratch() as scratch:
            self.note("ten", self.aenv(scratch / "store", "import", f"oci:{self.layout}:ten"))


def report(samples: Samples, gzip_size: int) -> None:
    """Prints a table in Markdown, and returns whether every target was met."""
    median = {name: statistics.median(values) for name, values in samples.items()}

    def seconds(name: str) -> str:
        values = samples[f"{name} seconds"]
        return f"{statistics.median(values):.2f} s ({min(values):.2f} to {max(values):.2f})"

    py, growth, peak, large_peak = (
        median["py seconds"],
        median["growth"],
        samples["py peak"],
        samples["ten peak"],
    )
    rows = [
        (
            "Time of `py` / umoci and mke2fs",
            py / median["peer seconds"],
            0.5,
            f"{seconds('py')} / {seconds('peer')}",
        ),
        ("Peak memory for `py`, MB", max(peak) / MB, 300, "the highest of all rounds"),
        (
            "Peak memory for ten times `py`, MB",
            max(large_peak) / MB,
            300,
            f"in {median['ten seconds']:.0f} s",
        ),
        (
            "Growth for `py` after `base` / its gzip layer",
            growth / gzip_size,
            0.5,
            f"{growth / MB:.1f} MB / {gzip_size / MB:.1f} MB; restic {median['restic growth'] / MB:.1f} MB",
        ),
        ("Time of a 1 MB layer on `py` / `py`", median["plus seconds"] / py, 0.1, seconds("plus")),
        ("Growth for that layer, MB", median["plus growth"] / MB, 1.5, "with the base's blob deleted"),
        ("New chunks for `py` again", median["new chunks"], 0, ""),
        ("Disk hashes among three imports", median["hashes"], 1, "first, again, and into an empty store"),
    ]
    for row in rows:
        at_most(*row)
    print(f"\nCPU time for `py`: {median['py cpu']:.2f} s, against {median['peer cpu']:.2f} s.")
    print(f"{os.cpu_count()} cores; the load at the end was {os.getloadavg()[0]:.1f}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, default=TARGET / "release" / "aenv-image")
    parser.add_argument("--folder", type=Path, default=TARGET / "bench", help="for images and scratch files")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if os.geteuid() != 0:
        parser.error("run this as root")

    bench = Bench(arguments.program.resolve(), arguments.folder.resolve(), defaultdict(list))
    images.ensure(bench.folder / "images")
    # Both contenders find the layer in the page cache.
    gzip_size = len(layers_of(bench.layout, "py")[0].read_bytes())
    contenders = [bench.time_aenv, bench.time_peer]
    for number in range(arguments.rounds):
        print(f"round {number + 1} of {arguments.rounds}", file=sys.stderr)
        for contender in contenders:
            contender()
        contenders.reverse()
    bench.growth_and_repeat()
    bench.restic_growth()
    bench.large_image()
    report(bench.samples, gzip_size)


if __name__ == "__main__":
    main()
