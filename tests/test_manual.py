"""What each program says of itself, and the reference pages that are made of that."""

import subprocess

import pytest

from support import ROOT
from support.node import PROGRAMS

DOCUMENTED = ["aenv"] + [
    f"aenv-{it}" for it in ["server", "blockd", "image", "cache", "gateway", "scheduler"]
]
# None of it may be needed, or show.
HOSTILE = {"AENV_HOME": "/marker", "AENV_API_KEY": "marker", "AENV_VMM": "marker", "AENV_URL": "marker"}


def run(program, *arguments):
    command = [PROGRAMS / program, *arguments]
    return subprocess.run(command, env=HOSTILE, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("program", DOCUMENTED)
def test_a_program_writes_its_manual_and_the_reference_is_current(program, tmp_path):
    assert run(program, "--write-manual", tmp_path).returncode == 0
    written = {str(it.relative_to(tmp_path)): it.read_text() for it in tmp_path.glob("*/*")}
    page = f"markdown/{program}.md"
    others = {f"man1/{program}.1", f"bash/{program}", f"zsh/_{program}", f"fish/{program}.fish"}
    assert others <= set(written)
    assert all(name.startswith(f"man1/{program}-") for name in set(written) - others - {page})
    assert not any("marker" in text or "write-manual" in text for text in written.values())
    subprocess.run(["bash", "-n", tmp_path / "bash" / program], check=True)
    assert written[page] == (ROOT / f"docs/reference/{program}.md").read_text(), "run `make docs`"


def test_a_manual_that_cannot_be_written_says_where():
    refused = run("aenv", "--write-manual", "/dev/null/manual")
    assert refused.returncode == 1 and "/dev/null/manual" in refused.stderr


def test_every_program_has_the_same_version():
    version = run("aenv", "--version").stdout.split()[1]
    for program in [*DOCUMENTED, "aenv-keeper"]:
        assert run(program, "--version").stdout == f"{program} {version}\n"
