"""Small images, made entry by entry."""

import io
import shutil
import subprocess
import tarfile

from . import ROOT


def debian_python():
    """An OCI layout of Debian with Python, made once. `aenv-server setup` must have run on this machine."""
    layout = ROOT / "target/images/debian-python"
    subprocess.run([ROOT / "scripts/debian-oci", layout], check=True)
    return layout


def debian_python_with(folder, layer, *config):
    """Returns the source of that image with one more layer, which is a tar, and with `umoci config`'s flags."""
    image = f"{shutil.copytree(debian_python(), folder / 'layout')}:latest"
    subprocess.run(["umoci", "raw", "add-layer", "--image", image, layer], check=True)
    subprocess.run(["umoci", "config", "--image", image, *config], check=True)
    return f"oci:{image}"


def entry(name, content=b"", **fields):
    info = tarfile.TarInfo(name)
    info.size, info.mode = len(content), 0o755
    for field, value in fields.items():
        setattr(info, field, value)
    return info, content


def folder(name, **fields):
    return entry(name, type=tarfile.DIRTYPE, **fields)


def symlink(name, target):
    return entry(name, type=tarfile.SYMTYPE, linkname=target)


def hard_link(name, target):
    return entry(name, type=tarfile.LNKTYPE, linkname=target)


def write_tar(path, entries):
    with tarfile.open(path, "w", format=tarfile.PAX_FORMAT) as archive:
        for info, content in entries:
            archive.addfile(info, io.BytesIO(content))
    return path
