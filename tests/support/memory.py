"""What the host's kernel says about memory, and a way to swap a process out."""

import contextlib
import ctypes
import mmap
import os
import re
import subprocess
from pathlib import Path

from . import MIB

LIBC = ctypes.CDLL(None, use_errno=True)
LIBC.mmap.restype = ctypes.c_void_p
SYS_PROCESS_MADVISE, MADV_PAGEOUT = 440, 21


def status_bytes(pid, field):
    return int(re.search(rf"{field}:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())[1]) << 10


def guest_bytes(pid):
    """What a VMM holds of its guest's memory. An emulator has much of its own besides."""
    if "qemu" not in Path(f"/proc/{pid}/comm").read_text():
        return status_bytes(pid, "RssAnon")
    smaps = Path(f"/proc/{pid}/smaps").read_text()
    sizes = re.findall(r"\.memory\n.*?Anonymous:\s*(\d+) kB", smaps, re.DOTALL)
    assert sizes
    return sum(map(int, sizes)) << 10


def cached_bytes(path):
    """How much of a file or a device is in the page cache."""
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        if size := file.seek(0, os.SEEK_END):
            length, pages = ctypes.c_size_t(size), ctypes.create_string_buffer(-(-size // mmap.PAGESIZE))
            flags = (mmap.PROT_READ, mmap.MAP_PRIVATE, file.fileno(), ctypes.c_long(0))
            address = ctypes.c_void_p(LIBC.mmap(None, length, *flags))
            assert LIBC.mincore(address, length, pages) == 0, os.strerror(ctypes.get_errno())
            LIBC.munmap(address, length)
            return pages.raw.count(1) * mmap.PAGESIZE
    return 0


@contextlib.contextmanager
def swap_space(folder):
    """The host's own, if it has any."""
    if len(Path("/proc/swaps").read_text().splitlines()) > 1:
        yield
        return
    file = folder / "swap"
    file.touch(0o600)
    for command in [["fallocate", "--length", str(256 * MIB)], ["mkswap", "--quiet"], ["swapon"]]:
        subprocess.run([*command, file], check=True)
    try:
        yield
    finally:
        subprocess.run(["swapoff", file], check=True)
        file.unlink()


def swap_out(pid):
    process = os.pidfd_open(pid)
    for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
        if line.split()[1] == "rw-p":
            start, end = (int(address, 16) for address in line.split()[0].split("-"))
            # Some mappings cannot be paged out, and the caller checks the total.
            vector = (ctypes.c_size_t * 2)(start, end - start)
            LIBC.syscall(SYS_PROCESS_MADVISE, process, vector, ctypes.c_size_t(1), MADV_PAGEOUT, 0)
    os.close(process)
