"""A release of the programs that are being tested."""

import os
import subprocess

from . import ROOT
from .node import PROGRAMS


def pack(folder, url="", programs=PROGRAMS):
    env = os.environ | {"RELEASE_URL": url, "COMPRESSION_LEVEL": "1"}
    subprocess.run([ROOT / "scripts/dist", programs, folder], env=env, check=True, stdout=subprocess.DEVNULL)
    return folder
