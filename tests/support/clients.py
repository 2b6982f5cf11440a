"""The clients that `scripts/install-clients` has installed."""

import os
import subprocess

import pytest

from . import ROOT
from .node import KEY

CLIENTS = ROOT / "target/clients"
PROGRAMS = ROOT / "tests/programs"


def installed(name):
    if not (CLIENTS / name / "installed").exists():
        pytest.skip(f"{name} is not installed; run `scripts/install-clients target/clients`")
    return CLIENTS / name


def environment(node):
    """The three variables that a user would set, and loopback for all else that a client might call."""
    urls = dict.fromkeys(["E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL"], node.url)
    quiet = {"NO_UPDATE_NOTIFIER": "1", "DO_NOT_TRACK": "1", "CI": "1", "NO_COLOR": "1"}
    own = {"HOME": str(node.folder), "PATH": os.environ["PATH"], "E2B_DOMAIN": "localhost"}
    return urls | quiet | own | {"E2B_API_KEY": KEY}


def run(node, *command, check=True, **options):
    options = {"env": environment(node), "cwd": node.folder, "input": ""} | options
    done = subprocess.run(command, check=False, capture_output=True, text=True, timeout=900, **options)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def old_python(node, *arguments, **options):
    return run(node, installed("old-python") / "bin/python", *arguments, **options)


def javascript(node, source, **options):
    """Runs a module that can import `e2b`."""
    folder = installed("node")
    command = [folder / "bin/node", "--input-type=module", "--eval", source]
    return run(node, *command, cwd=folder / "e2b", **options)


def e2b_cli(node, *arguments, **options):
    folder = installed("node")
    return run(node, folder / "bin/node", folder / "e2b/node_modules/.bin/e2b", *arguments, **options)
