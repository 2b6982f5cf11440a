"""The quick checks of a release, which install nothing outside a temporary folder. test_install.py has the rest."""

import functools
import hashlib
import http.server
import re
import shutil
import subprocess
import tarfile
import threading

import pytest

from support import ROOT
from support.node import PROGRAMS
from support.release import pack

WITH_MANUALS = [
    "aenv",
    *(f"aenv-{it}" for it in ["server", "blockd", "image", "cache", "gateway", "scheduler"]),
]
ALL_PROGRAMS = {*WITH_MANUALS, "aenv-keeper", "aenv-envd"}


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """Its folder, which is served at the address in its scripts."""
    # Debug programs are slow to compress, so all but `aenv` are packed as scripts that run them.
    programs, folder = tmp_path_factory.mktemp("programs"), tmp_path_factory.mktemp("release")
    for name in ALL_PROGRAMS - {"aenv", "aenv-keeper"}:
        (programs / name).write_text(f'#!/bin/sh\nexec "{PROGRAMS / name}" "$@"\n')
    for name in ["aenv", "aenv-keeper"]:
        subprocess.run(["strip", "-o", programs / name, PROGRAMS / name], check=True)
    for program in programs.iterdir():
        program.chmod(0o755)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield pack(folder, f"http://127.0.0.1:{server.server_port}", programs)
        server.shutdown()


def piped(script, *arguments, status=0):
    env = {"PATH": "/usr/bin:/bin", "HOME": "/nonexistent"}
    command = ["sh", "-s", "--", *arguments]
    done = subprocess.run(
        command, input=script.read_text(), env=env, check=False, capture_output=True, text=True
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def test_the_archive_and_the_package_are_complete_and_have_checksums(release):
    sums = dict(line.split()[::-1] for line in (release / "SHA256SUMS").read_text().splitlines())
    assert set(sums) == files_in(release) - {"SHA256SUMS"}
    assert all(hashlib.sha256((release / name).read_bytes()).hexdigest() == it for name, it in sums.items())

    wanted = {f"bin/{name}" for name in ALL_PROGRAMS} | {"share/doc/aenv/LICENSE"}
    for form in ["man/man1/{}.1.gz", "bash-completion/completions/{}", "fish/vendor_completions.d/{}.fish"]:
        wanted |= {"share/" + form.format(name) for name in WITH_MANUALS}
    wanted |= {f"lib/systemd/system/{name}" for name in files_in(ROOT / "deploy/systemd")}
    wanted |= {f"share/aenv/monitoring/{name}" for name in files_in(ROOT / "deploy/monitoring")}
    [archive], [package] = release.glob("aenv-[0-9]*.tar.gz"), release.glob("*.deb")
    with tarfile.open(archive) as opened:
        assert wanted <= {name.partition("/")[2] for name in opened.getnames()}
    listed = subprocess.check_output(["dpkg-deb", "--contents", package], text=True)
    assert wanted <= set(re.findall(r"root/root .* \./usr/(\S+)", listed))
    assert re.search(r"-rw------- .* \./etc/aenv/environment", listed)
    assert re.match(
        r"libc6 \(>= 2\.\d+\)", subprocess.check_output(["dpkg-deb", "-f", package, "Depends"], text=True)
    )


def test_the_command_is_installed_twice_from_a_pipe_and_removed(release, tmp_path):
    script, prefix = release / "install-cli.sh", tmp_path / "my programs"
    assert "not on your PATH" in piped(script, "--prefix", prefix)
    installed = files_in(prefix)
    assert {name for name in installed if name.startswith("bin/")} == {"bin/aenv"}
    assert "share/man/man1/aenv-start.1.gz" in installed

    for name in ["bin/old", "bin/the user's own"]:
        (prefix / name).touch()
    with (prefix / "share/aenv-cli/installed-files").open("a") as listed:
        listed.write("bin/old\n")
    piped(script, "--prefix", prefix, *release.glob("aenv-cli-*.tar.gz"))
    assert files_in(prefix) == installed | {"bin/the user's own"}
    assert subprocess.check_output([prefix / "bin/aenv", "--version"], text=True).startswith("aenv ")

    piped(script, "--prefix", prefix, "--uninstall")
    assert files_in(prefix) == {"bin/the user's own"}
    assert "not installed" in piped(script, "--prefix", prefix, "--uninstall")


def test_a_release_that_is_missing_or_damaged_installs_nothing(release, tmp_path):
    def refusal(*arguments):
        return piped(ROOT / "deploy/install-cli.sh", "--prefix", tmp_path / "prefix", *arguments, status=1)

    assert "AENV_RELEASE" in refusal()
    assert "no option --dev" in refusal("--dev")
    assert "cannot get" in refusal(tmp_path)
    shutil.copy(release / "SHA256SUMS", tmp_path)
    [archive] = release.glob("aenv-cli-*.tar.gz")
    (tmp_path / archive.name).write_bytes(archive.read_bytes()[:-1])
    assert "does not have the SHA-256" in refusal(tmp_path)
    (tmp_path / "SHA256SUMS").write_text(f"{'0' * 64}  aenv-cli-1.0.0-plan9-mips.tar.gz\n")
    assert "lists no archive of aenv-cli for linux" in refusal(tmp_path)
    assert not (tmp_path / "prefix").exists()


def test_what_must_be_written_twice_is_the_same():
    def found(pattern, path):
        return re.search(pattern, (ROOT / path).read_text(), re.DOTALL)[0]

    assert found("# >>>.*# <<<", "deploy/install.sh") == found("# >>>.*# <<<", "deploy/install-cli.sh")
    in_blockd = found('SUBSYSTEM=="block".*?="0"', "blockd/src/ublk/mod.rs")
    assert found('SUBSYSTEM=="block".*?="0"', "deploy/docker-setup.sh") == re.sub(r'"#,\s*r#"', "", in_blockd)


def test_the_package_for_cargo_has_every_program_and_what_they_depend_on():
    tomllib = pytest.importorskip("tomllib")
    folder = ROOT / "deploy/cargo"
    whole = tomllib.loads((folder / "Cargo.toml").read_text())
    assert {program["name"] for program in whole["bin"]} == ALL_PROGRAMS
    for program in whole["bin"]:
        source = (folder / program["path"]).resolve()
        assert source.exists()
        own = next(parent for parent in source.parents if (parent / "Cargo.toml").exists())
        manifest = tomllib.loads((own / "Cargo.toml").read_text())
        # All of envd's are behind its library.
        needed = {} if program["name"] == "aenv-envd" else manifest["dependencies"]
        needed = set(needed) | ({manifest["package"]["name"]} if (own / "src/lib.rs").exists() else set())
        assert needed - set(whole["dependencies"]) == set(), "add these to deploy/cargo/Cargo.toml"
