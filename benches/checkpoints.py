"""Measures starts, pauses, snapshots, forks and density, beside the bare VMM in the same run.

Run it with `make bench-checkpoints`, or on the lab host for Firecracker. It needs root. It uses whichever VMM
the server chooses.
"""

import functools
import os
import tempfile
from contextlib import closing
from pathlib import Path

from checkpointing import bare, starting
from checkpointing.node import ASSETS, Node
from checkpointing.rows import CAPTURES, Bench
from options import parse_options
from report import context, heading

TARGET = Path(__file__).resolve().parent.parent / "target"
STARTS = [starting.starts, starting.share, starting.crowd, starting.cold, starting.requests]
ROWS = {row.__name__: row for row in [*CAPTURES, *STARTS]}


class BareVms:
    """Makes bare VMs that are like the node's. The first call boots one, for the snapshot of them all."""

    def __init__(self, node: Node, folder: Path) -> None:
        self.node, self.folder = node, folder

    def __call__(self) -> closing[bare.Vm]:
        kind, files = self.prepared
        return closing(kind(files))

    @functools.cached_property
    def prepared(self) -> tuple[type[bare.Qemu | bare.Firecracker], bare.Files]:
        with self.node.create() as sandbox:
            # Each VMM appends its own account of the devices.
            words = sandbox.run("cat /proc/cmdline").split()
            arguments = " ".join(word for word in words if not word.startswith("virtio_mmio."))
            command = Path(f"/proc/{self.node.vmms()[0]}/cmdline").read_text().split("\0")
        options = (command[at : at + 2] for at, word in enumerate(command) if word in {"-accel", "-cpu"})
        envd = (self.node.programs / "aenv-envd").read_bytes()
        initramfs = next(path for path in ASSETS.glob("initramfs-*/*.cpio") if envd in path.read_bytes())
        processor = [word for option in options for word in option]
        files = bare.Files(self.folder, ASSETS / "kernel-v1/vmlinux", initramfs, arguments, processor)
        self.node.run("aenv-image", "export", "base", f"raw:{files.disk}")
        kind = bare.Qemu if self.node.vmm() == "QEMU" else bare.Firecracker
        with closing(kind(files)) as vm:
            vm.boot_and_save()
        os.sync()
        return kind, files


def main() -> None:
    flags = [
        ("rounds", 100, "samples of starts, pause and freed"),
        ("heavy-rounds", 5, "samples of writes, forks, crowd and cold"),
        ("steps", 100, "snapshots in steps"),
        ("written-mib", 1024, "the larger size in writes"),
        ("cycles", 1000, "pauses in cycles"),
        ("forks", 32, "children in forks"),
        ("crowd", 50, "creates at once in crowd"),
        ("guests", 0, "guests in density; 0 is thirty on QEMU and eight on Firecracker"),
        ("settle-seconds", 60, "how long they are idle before they are measured"),
    ]
    counts = parse_options(__doc__, ROWS, flags)

    with tempfile.TemporaryDirectory(prefix="aenv-bench-", dir="/var/tmp") as folder:
        node = Node(counts.programs.resolve(), Path(folder))
        with node.serving():
            context("VMM", node.vmm())
            context("Disks", node.status()["front_end"])
            bench = Bench(node, BareVms(node, Path(folder)), counts)
            # In the table's order, which has those that count memory first, while little else has been cached.
            for name in (name for name in ROWS if name in counts.rows):
                heading(name, ROWS[name].__doc__)
                ROWS[name](bench)


if __name__ == "__main__":
    main()
