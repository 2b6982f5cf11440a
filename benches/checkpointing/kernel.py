"""What the host's kernel knows about memory."""

import contextlib
import ctypes
import mmap
import os
import re
import time
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

LIBC = ctypes.CDLL(None, use_errno=True)
LIBC.mmap.restype = ctypes.c_void_p
LIBC.process_vm_readv.restype = ctypes.c_ssize_t
PAGE = mmap.PAGESIZE
# By the top byte of a pagemap entry: present or swapped, and not a file's.
IS_PRIVATE = bytes(bool(top & 0xC0 and not top & 0x20) for top in range(256))


def checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def total_of(text: str, field: str) -> int:
    """The sum, in bytes, of a field in a file of `/proc`."""
    return sum(int(kib) for kib in re.findall(rf"^{field}:\s*(\d+) kB", text, re.MULTILINE)) << 10


def cached_bytes(paths: Iterable[Path]) -> int:
    """How much of these files and devices is in the page cache."""
    total = 0
    for path in paths:
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            if size := file.seek(0, os.SEEK_END):
                length, pages = ctypes.c_size_t(size), ctypes.create_string_buffer(-(-size // PAGE))
                flags = (mmap.PROT_READ, mmap.MAP_PRIVATE, file.fileno(), ctypes.c_long(0))
                address = ctypes.c_void_p(LIBC.mmap(None, length, *flags))
                checked(LIBC.mincore(address, length, pages))
                LIBC.munmap(address, length)
                total += pages.raw.count(1) * PAGE
    return total


def files_in(folder: Path) -> list[Path]:
    return [
        Path(parent, name)
        for parent, _, names in os.walk(folder)
        for name in names
        if Path(parent, name).is_file()
    ]


def drop_cached(folder: Path) -> None:
    os.sync()
    for path in files_in(folder):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def copy_private_pages(pid: int, mapped: Path, target: BinaryIO) -> None:
    """Writes each page that a process has changed in its mapping of a file, at its own offset."""
    [line] = (
        line for line in Path(f"/proc/{pid}/maps").read_text().splitlines() if line.endswith(str(mapped))
    )
    start, end = (int(address, 16) for address in line.split()[0].split("-"))
    with open(f"/proc/{pid}/pagemap", "rb", buffering=0) as pagemap:
        entries = os.pread(pagemap.fileno(), (end - start) // PAGE * 8, start // PAGE * 8)
    buffer, vector, one = ctypes.create_string_buffer(256 * PAGE), ctypes.c_size_t * 2, ctypes.c_ulong(1)
    for run in re.finditer(b"\x01{1,256}", entries[7::8].translate(IS_PRIVATE)):
        offset, length = run.start() * PAGE, len(run[0]) * PAGE
        local, remote = vector(ctypes.addressof(buffer), length), vector(start + offset, length)
        checked(LIBC.process_vm_readv(pid, local, one, remote, one, ctypes.c_ulong(0)))
        os.pwrite(target.fileno(), memoryview(buffer)[:length], offset)


def await_idle_cpus() -> None:
    """Keeps what one contender leaves to the background out of the next one's time. It waits three seconds at most."""
    ours = {f"cpu{number}" for number in os.sched_getaffinity(0)}

    def busy_ticks() -> int:
        rows = (line.split() for line in Path("/proc/stat").read_text().splitlines())
        return sum(int(row[field]) for row in rows if row[0] in ours for field in [1, 2, 3, 6, 7])

    for _ in range(15):
        before = busy_ticks()
        time.sleep(0.2)
        if busy_ticks() - before < 0.05 * os.sysconf("SC_CLK_TCK"):
            return
