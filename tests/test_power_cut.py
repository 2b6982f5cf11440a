"""After a power cut, each sandbox either resumes as it was last seen, or is reported lost."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from support import ROOT
from support.disk import make_image


@pytest.mark.parametrize("what", ["disk", pytest.param("lab host", marks=pytest.mark.long)])
def test_a_power_cut_rewinds_nothing(what):
    if what == "lab host" and not (shutil.which("firecracker") and shutil.which("depmod")):
        pytest.skip("it needs Firecracker on PATH, and `scripts/install-packages lab`")
    with tempfile.TemporaryDirectory(prefix="aenv-cut-", dir="/var/tmp") as folder:
        image = Path(folder, "image")
        make_image(image, 4)
        machine, disk = (
            (["unshare", "--mount"], image) if what == "disk" else ([ROOT / "tests/lab/run"], "/dev/vdb")
        )
        program = [
            "env",
            f"PYTHONPATH={ROOT}/tests",
            sys.executable,
            "-B",
            ROOT / "tests/programs/power_cut.py",
        ]
        for phase, last_words in [("before", "cutting"), ("after", "all is as promised")]:
            command = [*machine, *program, phase, disk, f"{folder}/mounted"]
            env = os.environ | {"LAB_DISK": str(image)}
            done = subprocess.run(command, env=env, capture_output=True, text=True, check=False, timeout=3600)
            print(done.stdout[-20_000:])
            assert last_words in done.stdout, done.stderr
        assert done.returncode == 0, done.stderr
