"""Measures blockd's devices with no VM, each beside its peer in the same run. It needs root.

The peer of a FUSE file is qemu-storage-daemon's export of a qcow2 chain. Those of a ublk device are a loop device on a raw
file, and a ublk device that does no work. Data is random, and contenders take turns.
"""

import argparse
import hashlib
import io
import json
import os
import random
import shutil
import subprocess
import tarfile
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import slow_store
from checkpointing.kernel import total_of
from checkpointing.node import Node, wait_for
from options import parse_options
from report import MB, Samples, Times, at_least, at_most, context, figure, heading

TARGET = Path(__file__).resolve().parent.parent / "target"
MIB = 1 << 20
FILE_BYTES = 64 << 10
NO_WORK = "a ublk device that does no work"
# Longer than blockd keeps a thread that has nothing to do.
SETTLE_SECONDS = 15


def run(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def write_image(path: Path, mib: int, layers: int) -> None:
    """As `docker save` would. The files are the same however many layers there are."""

    def add(archive: tarfile.TarFile, name: str, content: bytes) -> None:
        entry = tarfile.TarInfo(name)
        entry.size = len(content)
        archive.addfile(entry, io.BytesIO(content))

    files, source, digests = mib * MIB // FILE_BYTES, random.Random(0), []
    with tarfile.open(path, "w") as image:
        for layer in range(layers):
            with tarfile.open(fileobj=(content := io.BytesIO()), mode="w") as tar:
                for number in range(files * layer // layers, files * (layer + 1) // layers):
                    add(tar, f"{number // 64}/{number}", source.randbytes(FILE_BYTES))
            add(image, f"{layer}.tar", content.getvalue())
            digests.append("sha256:" + hashlib.sha256(content.getvalue()).hexdigest())
        config = {"architecture": "amd64", "os": "linux", "rootfs": {"type": "layers", "diff_ids": digests}}
        add(image, "config.json", json.dumps(config).encode())
        manifest = {"Config": "config.json", "Layers": [f"{layer}.tar" for layer in range(layers)]}
        add(image, "manifest.json", json.dumps([manifest]).encode())


@dataclass
class Image:
    name: str
    raw: Path
    # The part of its disk that its files lie in, in MiB. Reads of holes would cost nothing.
    start: int
    length: int


@dataclass
class Bench:
    node: Node
    folder: Path
    options: argparse.Namespace

    def image(self, name: str, layers: int = 1) -> Image:
        archive, raw = self.folder / "image.tar", self.folder / f"{name}.raw"
        write_image(archive, self.options.mib, layers)
        self.node.run("aenv-image", "import", f"docker-archive:{archive}", "--name", name)
        self.node.run("aenv-image", "export", name, f"raw:{raw}")
        archive.unlink()
        with raw.open("rb") as disk:
            chunks = (disk.read(MIB) for _ in range(4 * self.options.mib + 1024))
            full = [at for at, chunk in enumerate(chunks) if chunk.count(0) < MIB // 4]
        start, length = full[0], full[-1] + 1 - full[0]
        if len(full) < 0.9 * length:
            raise RuntimeError(f"only {len(full)} of {length} MiB of {name} hold data")
        return Image(name, raw, start, length)

    @contextmanager
    def attached(self, name: str, *flags: str) -> Iterator[Path]:
        path = self.node.run("aenv-image", "attach", name, *flags).strip()
        yield Path(path)
        self.node.run("aenv-image", "detach", path)

    def fio(self, device: Path, image: Image, pattern: str, *flags: str) -> dict[str, float]:
        where = [f"--filename={device}", f"--offset={image.start}m", f"--size={image.length}m"]
        how = ["--name=job", "--direct=1", "--invalidate=0", "--fallocate=none", "--group_reporting"]
        job = json.loads(run("fio", *where, *how, f"--rw={pattern}", "--output-format=json", *flags))["jobs"][
            0
        ]
        done = job["write" if "write" in pattern else "read"]
        return {"operations": done["iops"], "bytes": done["bw_bytes"]}

    def timed_fio(self, device: Path, image: Image, pattern: str, *flags: str) -> dict[str, float]:
        """After one pass over it all, so that it is warm."""
        self.fio(device, image, "read", "--bs=1m")
        return self.fio(device, image, pattern, "--time_based", f"--runtime={self.options.seconds}", *flags)


@contextmanager
def serving(command: list[str | Path]) -> Iterator["subprocess.Popen[str]"]:
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as daemon:
        try:
            yield daemon
        finally:
            daemon.terminate()


def peers_of(bench: Bench, own: Path, image: Image, stack: ExitStack) -> dict[str, Path]:
    """The first is the one that the targets are about."""
    if own.is_block_device():
        loop = run("losetup", "--find", "--show", image.raw).strip()
        stack.callback(run, "losetup", "--detach", loop)
        idle = stack.enter_context(serving([bench.node.programs / "examples/null_ublk"]))
        stack.callback(idle.communicate)
        return {"a loop device": Path(loop), NO_WORK: Path(next(iter(idle.stdout or [])).strip())}
    base, top, export = (bench.folder / name for name in ["base.qcow2", "top.qcow2", "export"])
    run("qemu-img", "convert", "-f", "raw", "-O", "qcow2", image.raw, base)
    run("qemu-img", "create", "-f", "qcow2", "-b", base, "-F", "qcow2", top)
    export.touch()
    chain = f"driver=qcow2,node-name=disk,file.driver=file,file.filename={top}"
    fuse = f"type=fuse,id=export,node-name=disk,mountpoint={export},writable=on"
    stack.enter_context(serving(["qemu-storage-daemon", "--blockdev", chain, "--export", fuse]))
    wait_for(lambda: export.stat().st_size, "qemu-storage-daemon serves")
    return {"qemu-storage-daemon": export}


def warm(bench: Bench) -> None:
    """Warm reads and writes with direct I/O: of 4 KiB at random, and of 1 MiB in order"""
    image, operations, speeds = bench.image("warm"), Samples("/s"), Samples("MB/s", 1 / MB)
    with ExitStack() as stack:
        own = stack.enter_context(bench.attached(image.name, "--writable"))
        peers, is_ublk = peers_of(bench, own, image, stack), own.is_block_device()
        devices = {"aenv": own} | peers
        loads = {f"depth {n}": ["--ioengine=libaio", f"--iodepth={n}"] for n in [1, 32]}
        loads = loads if is_ublk else {"1 job": ["--numjobs=1"], "8 jobs": ["--numjobs=8"]}
        for _ in range(bench.options.rounds):
            for name, device in devices.items():
                speeds.samples[f"in order, {name}"].append(
                    bench.timed_fio(device, image, "read", "--bs=1m")["bytes"]
                )
        for pattern in ["randread", "randwrite"]:
            for device in devices.values() if pattern == "randwrite" else []:
                # A first write to qcow2 copies 64 KiB, which is not what is to be compared.
                bench.fio(device, image, "write", "--bs=1m")
            for load, flags in list(loads.items()) * bench.options.rounds:
                for name, device in devices.items():
                    done = bench.timed_fio(
                        device, image, pattern, "--bs=4k", "--norandommap", "--randrepeat=0", *flags
                    )
                    operations.samples[f"{pattern}, {load}, {name}"].append(done["operations"])
    rows = [
        (operations, f"{pattern}, {load}", 0.8 if is_ublk else 1.5)
        for pattern in ["randread", "randwrite"]
        for load in loads
    ]
    operations.show()
    speeds.show()
    for samples, row, target in [*rows, (speeds, "in order", 1.0)]:
        for peer in peers:
            ratio = samples.ratio(f"{row}, aenv", f"{row}, {peer}")
            if peer == NO_WORK:
                figure(f"{row}: aenv / {peer}", ratio)
            else:
                at_least(f"{row}: aenv / {peer}", ratio, target)


def layers(bench: Bench) -> None:
    """Warm random reads of the same files in 100 layers and in one"""
    images, operations = (
        {"100 layers": bench.image("many", 100), "1 layer": bench.image("one")},
        Samples("/s"),
    )
    with ExitStack() as stack:
        devices = {name: stack.enter_context(bench.attached(image.name)) for name, image in images.items()}
        for name in list(images) * bench.options.rounds * 2:
            done = bench.timed_fio(
                devices[name], images[name], "randread", "--bs=4k", "--norandommap", "--randrepeat=0"
            )
            operations.samples[name].append(done["operations"])
    operations.show()
    at_least("100 layers / 1 layer", operations.ratio("100 layers", "1 layer"), 0.95)


def cold(bench: Bench) -> None:
    """A read in order with an empty cache, from a store that is 20 ms away"""
    times = Times()
    with slow_store.start(bench.folder / "minio") as store:
        bench.node.env |= store.settings()
        image, objects = bench.image("cold"), bench.folder / "minio/data"
        packs = [
            f"{store.slow_url}/{path.relative_to(objects)}" for path in objects.glob("bench/aenv/packs/*/*")
        ]
        for _ in range(bench.options.rounds):
            with times.of("the packs, downloaded in parallel"):
                store.curl("--parallel", "--parallel-immediate", "--parallel-max", "16", *packs)
            bench.node.run("aenv-cache", "evict", "--all")
            with bench.attached(image.name) as device:
                speed = bench.fio(device, image, "read", "--bs=1m")["bytes"]
            times.samples["aenv"].append(image.length * MIB / speed)
        bench.node.run("aenv-server", "reset")
    times.show()
    at_least("aenv's rate / the download's", times.ratio("the packs, downloaded in parallel", "aenv"), 0.7)


def ingest(bench: Bench) -> None:
    """Making a snapshot of new data durable in a folder"""
    times, data, mib = Times(), bench.folder / "data", bench.options.ingest_mib
    write_image(bench.folder / "image.tar", 1, 1)
    bench.node.run("aenv-image", "import", f"docker-archive:{bench.folder}/image.tar", "--name", "empty")
    restic = [
        "restic",
        "--quiet",
        "--no-cache",
        "--repo",
        f"{bench.folder}/restic",
        "--password-command",
        "echo bench",
    ]
    for turn in range(bench.options.rounds):
        run(
            "dd",
            "if=/dev/urandom",
            f"of={data}",
            "bs=1M",
            f"count={mib}",
            "iflag=fullblock",
            "conv=fsync",
            "status=none",
        )
        run(*restic, "init")
        with times.of("restic backup"):
            run(*restic, "backup", data)
        shutil.rmtree(bench.folder / "restic")
        device = bench.node.run("aenv-image", "attach", "empty", "--writable").strip()
        run(
            "dd",
            f"if={data}",
            f"of={device}",
            "bs=1M",
            "seek=1024",
            "oflag=direct",
            "conv=notrunc",
            "status=none",
        )
        with times.of("aenv"):
            bench.node.run("aenv-image", "detach", device, "--commit", f"ingested:{turn}")
    times.show()
    times.compare("aenv", "restic backup", 0.5)


def idle(bench: Bench) -> None:
    """What blockd needs for many attached devices that nobody uses, beside ten"""
    node, many = bench.node, bench.options.devices
    write_image(bench.folder / "image.tar", 1, 1)
    node.run("aenv-image", "import", f"docker-archive:{bench.folder}/image.tar", "--name", "idle")

    def measure(more: int) -> tuple[int, int, float]:
        for _ in range(more):
            with open(node.run("aenv-image", "attach", "idle", "--writable").strip(), "rb") as device:
                device.read(4096)
        process = Path(f"/proc/{node.status()['pid']}")
        time.sleep(SETTLE_SECONDS)

        def cpu_seconds() -> float:
            return sum(map(int, (process / "stat").read_text().split()[13:15])) / os.sysconf("SC_CLK_TCK")

        before, threads = cpu_seconds(), []
        for _ in range(SETTLE_SECONDS):
            time.sleep(1)
            threads.append(len(list((process / "task").iterdir())))
        return (
            min(threads),
            total_of((process / "status").read_text(), "VmRSS"),
            (cpu_seconds() - before) / SETTLE_SECONDS,
        )

    (few_threads, few_bytes, _), (threads, used, cores) = measure(10), measure(many - 10)
    at_most(f"threads with {many} / with 10", threads / few_threads, 1, f"{threads} and {few_threads}")
    at_most("MB for each further device", (used - few_bytes) / (many - 10) / MB, 1)
    # The kernel counts in hundredths of a second, so this is as near to none as can be told.
    at_most("percent of a core", cores * 100, 0.2)


ROWS = {row.__name__: row for row in [warm, layers, cold, ingest, idle]}


def main() -> None:
    flags = [
        ("rounds", 5, "samples of each"),
        ("seconds", 3, "of each run of fio"),
        ("mib", 512, "of files in an image"),
        ("ingest-mib", 1024, "of new data in ingest"),
        ("devices", 1000, "in idle"),
    ]
    options = parse_options(__doc__, ROWS, flags)
    context("Disks", run(options.programs / "aenv-blockd", "probe").split(":")[0])
    for name in options.rows:
        heading(name, ROWS[name].__doc__)
        with tempfile.TemporaryDirectory(prefix="aenv-bench-", dir="/var/tmp") as folder:
            node = Node(options.programs.resolve(), Path(folder))
            del node.env["AENV_LOG"]
            try:
                ROWS[name](Bench(node, Path(folder), options))
            finally:
                node.run("aenv-server", "reset", "--store", f"file://{node.store}")


if __name__ == "__main__":
    main()
