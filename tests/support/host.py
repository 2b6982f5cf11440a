"""A throwaway Debian host, with real systemd as the first process of its own namespaces.

It has no network but its loopback, and no source tree. All its cgroups are under one that is made for it.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from . import ROOT, eventually

BASE = ROOT / "target/debian-host"
ASSETS = Path(os.environ.get("AENV_ASSETS", "/var/cache/aenv"))
RELEASE_URL = "http://127.0.0.1:8080"
ENVIRONMENT = {
    "PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin",
    "HOME": "/root",
    "LANG": "C.UTF-8",
}


def unified_cgroups():
    mounts = (line.split() for line in Path("/proc/self/mounts").read_text().splitlines())
    return next((Path(point) for _, point, kind, *_ in mounts if kind == "cgroup2"), None)


class Host:
    def __init__(self, release):
        if not BASE.exists() or not unified_cgroups():
            pytest.skip("this needs cgroup v2, and the root filesystem that `make test-install` makes")
        self.release = release
        self.folder = Path(tempfile.mkdtemp(prefix="aenv-host-", dir="/var/tmp"))
        self.cgroup = unified_cgroups() / self.folder.name
        self.shared = self.folder / "shared"
        self.shared.mkdir()
        self.machine, self.helpers = None, []

    def boot(self):
        for name in ["cpu", "memory", "pids"]:
            with contextlib.suppress(OSError):
                (self.cgroup.parent / "cgroup.subtree_control").write_text(f"+{name}")
        self.cgroup.mkdir()
        shown = {self.release: "/opt/release"}
        # What `setup` would otherwise fetch.
        shown |= {ASSETS / item: f"/var/cache/aenv/{item}" for item in ["kernel-v1", "base-v1"]}
        if (modules := Path("/lib/modules") / os.uname().release).exists():
            shown[modules.resolve()] = f"/usr{modules}"
        # Only systemd joins, since a cgroup in which a process stays cannot hand its controllers down.
        join = ["sh", "-c", 'echo $$ >"$0" && exec "$@"', self.cgroup / "cgroup.procs"]
        apart = ["unshare", "--mount", "--pid", "--net", "--uts", "--ipc", "--fork", "--kill-child"]
        boot = [ROOT / "tests/programs/boot-host", BASE.resolve(), self.folder]
        boot += [it for pair in shown.items() for it in pair]
        self.machine = subprocess.Popen(
            [*apart, *join, "unshare", "--cgroup", *boot], stdin=subprocess.DEVNULL
        )

        def has_systemd():
            assert self.machine.poll() is None, (self.folder / "console").read_text()
            with contextlib.suppress(OSError, ValueError):
                self.init = int((self.cgroup / "init.scope/cgroup.procs").read_text().split()[0])
                return Path(f"/proc/{self.init}/root/run/systemd/private").exists()

        eventually(has_systemd, "systemd runs")
        self.run("systemctl is-system-running --wait", check=False)
        return self

    def run(self, script, check=True):
        """Returns both outputs of a shell script."""
        # A process that joins keeps its cgroup, which must be one that this host can see.
        join = ["sh", "-c", 'echo $$ >"$0" && exec "$@"', self.cgroup / "init.scope/cgroup.procs"]
        enter = ["nsenter", "--target", str(self.init), "--all", "--root", "--wd"]
        command = [*join, *enter, "bash", "-e", "-o", "pipefail", "-c", script]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        done = subprocess.run(command, check=False, env=ENVIRONMENT, text=True, timeout=3000, **pipes)
        assert not check or done.returncode == 0, f"{script}\n{done.stdout}"
        return done.stdout.strip()

    def refuses(self, script):
        return self.run(f"if {script}; then exit 1; fi")

    def on_network(self, *command):
        """One of this machine's own programs, on the host's loopback."""
        return ["nsenter", f"--net=/proc/{self.init}/ns/net", *map(str, command)]

    def start_helper(self, port, *command, env=None):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self.helpers.append(subprocess.Popen(self.on_network(*command), env=env, **quiet))
        self.await_port(port)

    def await_port(self, port):
        eventually(lambda: self.run(f"ss -Hltn sport = {port}"), f"port {port} is open")

    def serve_release(self):
        serve = [
            sys.executable,
            "-m",
            "http.server",
            "--bind",
            "127.0.0.1",
            "--directory",
            self.release,
            8080,
        ]
        self.start_helper(8080, *serve)

    def add_firecracker(self):
        for program in filter(None, map(shutil.which, ["firecracker", "jailer"])):
            shutil.copy(program, self.shared)
            self.run(f"mv /srv/{Path(program).name} /usr/local/bin")

    def power_off(self):
        self.run("systemctl poweroff", check=False)
        self.machine.wait(timeout=3000)
        self.clear()

    def clear(self):
        for process in [*self.helpers, self.machine]:
            process.kill()
            process.wait()
        self.machine, self.helpers = None, []
        eventually(lambda: "populated 0" in (self.cgroup / "cgroup.events").read_text(), "all has ended")
        for folder, _, _ in os.walk(self.cgroup, topdown=False):
            os.rmdir(folder)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.machine and self.machine.poll() is None:
            print(self.run("journalctl --no-pager --no-hostname --lines 150 --unit 'aenv*'", check=False))
            # Devices are the kernel's, and would outlast the namespaces.
            self.run("aenv-server reset", check=False)
        if self.machine:
            self.clear()
        shutil.rmtree(self.folder)
