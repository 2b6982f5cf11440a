"""A small filesystem of the test's own, to fill or to cut off."""

import contextlib
import errno
import fcntl
import os
import struct
import subprocess
import tempfile
from pathlib import Path

EXT4_IOC_SHUTDOWN, WITHOUT_FLUSHING = 0x8004587D, 2


def make_image(path, gib):
    with open(path, "wb") as image:
        image.truncate(gib << 30)
    subprocess.run(["mkfs.ext4", "-q", "-m0", "-E", "lazy_journal_init=1", path], check=True)


@contextlib.contextmanager
def small_disk(gib):
    """Yields where it is mounted."""
    with tempfile.TemporaryDirectory(prefix="aenv-disk-", dir="/var/tmp") as folder:
        image, mounted = Path(folder, "image"), Path(folder, "mounted")
        make_image(image, gib)
        mounted.mkdir()
        subprocess.run(["mount", "-o", "loop,noinit_itable", image, mounted], check=True)
        try:
            yield mounted
        finally:
            # Lazily, since another test's process may have a copy of this mount for a while.
            subprocess.run(["umount", "--lazy", mounted], check=True)


@contextlib.contextmanager
def filled(folder):
    """Takes every free block of a folder's filesystem."""
    with tempfile.TemporaryFile(dir=folder) as filler:
        taken, piece = 0, 1 << 30
        while piece >= 4096:
            try:
                os.posix_fallocate(filler.fileno(), taken, piece)
                taken += piece
            except OSError as error:
                assert error.errno == errno.ENOSPC
                piece //= 4
        yield


def cut_off(folder):
    """Nothing more reaches its disk, as when the power fails."""
    fcntl.ioctl(os.open(folder, os.O_RDONLY), EXT4_IOC_SHUTDOWN, struct.pack("I", WITHOUT_FLUSHING))
