"""The images that the import benchmark uses, built once and kept as tags of one OCI layout.

`base` and `py` are two Debian root filesystems built apart, so they share files but no layer.
"""

import io
import random
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

PY_PACKAGES = "python3,git,curl,sudo,ca-certificates,procps,iproute2"
SMALL_FILE_SIZE = 1_000_000
COPIES = 10


def ensure(folder: Path) -> None:
    """Leaves `base.tar`, `py.tar` and `layout`, with the tags `base`, `py`, `py-plus` and `ten`."""
    if (folder / "complete").exists():
        return
    print(f"building the images in {folder}; this takes a few minutes, once", file=sys.stderr)
    layout = folder / "layout"
    shutil.rmtree(layout, ignore_errors=True)
    folder.mkdir(parents=True, exist_ok=True)
    umoci("init", "--layout", layout)
    for tag, options in [("base", []), ("py", [f"--include={PY_PACKAGES}"])]:
        debian(folder / f"{tag}.tar", options)
        single_layer_image(layout, tag, folder / f"{tag}.tar")

    scratch = folder / "layer.tar"
    write_small_layer(scratch)
    umoci("raw", "add-layer", "--image", f"{layout}:py", "--tag", "py-plus", scratch)
    write_copies(folder / "py.tar", scratch)
    single_layer_image(layout, "ten", scratch)
    scratch.unlink()
    (folder / "complete").touch()


def umoci(*arguments: str | Path) -> None:
    subprocess.run(["umoci", *arguments], check=True)


def single_layer_image(layout: Path, tag: str, tar: Path) -> None:
    umoci("new", "--image", f"{layout}:{tag}")
    umoci("raw", "add-layer", "--image", f"{layout}:{tag}", tar)


def debian(tar: Path, options: list[str]) -> None:
    """From the host's mirror if the host is Debian 12, else from mmdebstrap's default."""
    if tar.exists():
        return
    lists = [Path("/etc/apt/sources.list.d/debian.sources"), Path("/etc/apt/sources.list")]
    own = [path for path in lists if path.exists() and "bookworm" in path.read_text()]
    partial = tar.with_suffix(".partial.tar")
    command: list[str | Path] = ["mmdebstrap", "--quiet", "--variant=minbase", *options, "bookworm", partial]
    subprocess.run(command + list(own[:1]), check=True)
    partial.rename(tar)


def write_small_layer(path: Path) -> None:
    entry = tarfile.TarInfo("opt/task.bin")
    entry.size = SMALL_FILE_SIZE
    with tarfile.open(path, "w") as tar:
        tar.addfile(entry, io.BytesIO(random.Random(0).randbytes(entry.size)))


def write_copies(source: Path, path: Path) -> None:
    """Ten copies of a tree, each with its bytes shifted by another amount so that none deduplicates."""
    with tarfile.open(path, "w") as output:
        for copy in range(COPIES):
            shift = bytes((byte + copy) % 256 for byte in range(256))
            with tarfile.open(source) as tree:
                for entry in tree:
                    file = tree.extractfile(entry) if entry.isfile() else None
                    content = io.BytesIO(file.read().translate(shift)) if file else None
                    entry.name, entry.pax_headers = f"{copy}/{entry.name}", {}
                    if entry.islnk():
                        entry.linkname = f"{copy}/{entry.linkname}"
                    output.addfile(entry, content)
