"""Real servers for the tests, each on loopback and each cleaned up."""

import socket
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
MIB = 1 << 20
# Nothing is timed here, and everything is slow on a host that is itself emulated.
PATIENT = {"timeout": 3600, "request_timeout": 900}
PATHS = ["fallback", pytest.param("production", marks=pytest.mark.lab)]
# Without it, the fixture `node` is QEMU on FUSE.
on_both_vmms = pytest.mark.parametrize("node", PATHS, indirect=True)


def eventually(probe, what, seconds=300):
    """Returns the first true value of `probe()`. The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + seconds
    while not (value := probe()):
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.1)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
