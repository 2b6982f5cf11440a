"""A release of the programs that are being tested."""

import os
import shutil
import subprocess

from . import ROOT
from .node import PROGRAMS


def copy_programs(folder):
    folder.mkdir(parents=True, exist_ok=True)
    return [shutil.copy(program, folder) for program in PROGRAMS.glob("aenv*") if os.access(program, os.X_OK)]


def pack(folder, url="", programs=PROGRAMS, version=""):
    env = os.environ | {"RELEASE_URL": url, "RELEASE_VERSION": version, "COMPRESSION_LEVEL": "1"}
    subprocess.run([ROOT / "scripts/dist", programs, folder], env=env, check=True, stdout=subprocess.DEVNULL)
    return folder
