"""One AENV_HOME with its daemons."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import httpx
from e2b import Sandbox

from . import PATIENT, ROOT, eventually, free_port

PROGRAMS = Path(os.environ.get("AENV_TEST_PROGRAMS", ROOT / "target/debug"))
KEY = "e2b_" + "5e" * 20
# Slots, and ublk devices, that a node keeps ready.
SPARES = 2 * len(os.sched_getaffinity(0))


class Node:
    def __init__(self, folder=None, **settings):
        # Deeper than a socket's address may be, under a closed folder, and with a space.
        self.folder = folder or Path(tempfile.mkdtemp(prefix="aenv-test-", dir="/var/tmp"))
        self.home = self.folder / ("a long name " * 8).strip()
        self.url = f"http://127.0.0.1:{free_port()}"
        self.log = self.folder / "server.log"
        self.server = None
        ours = ("AENV_", "AWS_", "E2B_", "API_ADDR")
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(ours) or k == "AENV_ASSETS"} | {
            "AENV_CONFIG": "/dev/null",
            "AENV_HOME": str(self.home),
            "AENV_URL": self.url,
            "AENV_API_KEY": KEY,
            "API_ADDR": self.url.removeprefix("http://"),
            "AENV_FIRECRACKER_RELEASES": f"http://127.0.0.1:{free_port()}",
            "AENV_UPLINK": "none",
            "AENV_START_SECONDS": "600",
            "AWS_EC2_METADATA_DISABLED": "true",
            "XDG_CONFIG_HOME": str(self.folder),
            "NO_PROXY": "127.0.0.1",
            **settings,
        }
        self.http = httpx.Client(base_url=self.url, headers={"X-API-Key": KEY}, timeout=900, trust_env=False)

    @property
    def store(self):
        return self.env.get("AENV_STORE", f"file://{self.home}/store")

    def program(self, name):
        return PROGRAMS / name

    def run(self, program, *arguments, check=True, env=None, **options):
        command = [PROGRAMS / program, *map(str, arguments)]
        options.setdefault("input", "")
        env = {k: v for k, v in (self.env | (env or {})).items() if v is not None}
        done = subprocess.run(
            command, check=False, env=env, capture_output=True, text=True, timeout=900, **options
        )
        assert not check or done.returncode == 0, f"{command}: {done.stderr}"
        return done

    def refuses(self, program, *arguments, **options):
        """Runs a program that must fail, and returns what it said."""
        done = self.run(program, *arguments, check=False, **options)
        assert done.returncode > 0, f"it ended with {done.returncode}: {done.stdout}{done.stderr}"
        assert "panicked" not in done.stderr
        return done.stderr

    def json(self, program, *arguments):
        return json.loads(self.run(program, *arguments, "--json").stdout)

    def status(self):
        return self.json("aenv-cache", "status")

    def start(self, *flags):
        with self.log.open("a") as log:
            self.server = subprocess.Popen([PROGRAMS / "aenv-server", *flags], env=self.env, stderr=log)

        def answers():
            assert self.server.poll() is None, self.log.read_text()
            with contextlib.suppress(httpx.TransportError):
                return self.http.get("/health", timeout=1).is_success

        eventually(answers, "the server answers")
        return self

    def for_sdk(self):
        """Points the SDK at this node, by the three variables that a user would set."""
        for name in [name for name in os.environ if name.startswith("E2B_")]:
            del os.environ[name]
        os.environ.update(E2B_API_URL=self.url, E2B_SANDBOX_URL=self.url, E2B_API_KEY=KEY)
        return self

    def await_blank(self):
        eventually(lambda: "the blank is ready" in self.log.read_text(), "there is a blank", seconds=600)

    def await_durable(self):
        def is_durable():
            paused = (
                self.http.get("/v2/sandboxes?state=paused").json()
                if self.server and self.server.poll() is None
                else []
            )
            return (
                all(it["durability"] == "durable" for it in paused) and not self.status()["pending_snapshots"]
            )

        eventually(is_durable, "all snapshots are durable", seconds=600)

    def create(self, template="base", **fields):
        """With fields that the SDK cannot send."""
        made = self.http.post("/sandboxes", json={"templateID": template, "timeout": 3600, **fields})
        assert made.status_code == 201, made.text
        return Sandbox.connect(made.json()["sandboxID"], **PATIENT)

    def outcome(self, sandbox_id):
        return self.http.get(f"/sandboxes/{sandbox_id}/outcome").raise_for_status().json()

    def await_end(self, sandbox_id):
        eventually(lambda: self.outcome(sandbox_id)["state"] == "ended", "it has ended")
        return self.outcome(sandbox_id)

    def vmm_of(self, sandbox_id):
        return int(re.search(rb'"pid":(\d+)', (self.home / "server/sandboxes" / sandbox_id).read_bytes())[1])

    def kill_server(self):
        self.server.kill()
        self.server.wait()

    def kill_blockd(self):
        os.kill(self.status()["pid"], signal.SIGKILL)

    def reset(self):
        self.run("aenv-server", "reset")
        if self.server:
            self.server.wait()
        self.log.unlink(missing_ok=True)

    def empty_cache(self):
        self.reset()
        shutil.rmtree(self.home / "blockd/cache")

    @contextlib.contextmanager
    def store_away(self, *kinds):
        """Puts files in place of these folders of the store, or of all. Requests then fail, and not as missing."""
        store = self.home / "store"
        folders = [store / kind for kind in kinds] or [path for path in store.iterdir() if path.is_dir()]
        for folder in folders:
            folder.rename(self.folder / folder.name)
            folder.touch()
        try:
            yield
        finally:
            for folder in folders:
                folder.unlink()
                (self.folder / folder.name).rename(folder)

    def cache_disk_use(self):
        total = 0
        for path in (self.home / "blockd/cache").iterdir():
            with contextlib.suppress(FileNotFoundError):
                total += path.stat().st_blocks * 512
        return total

    def processes(self):
        """The names of the living processes that belong to this home, by ID: VMMs, spares, daemons and the keeper."""
        links = Path("/run/aenv/pools").glob("*")
        pools = [f"/aenv-{link.name}/" for link in links if link.resolve().is_relative_to(self.home)]
        found = {}
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                name = (process / "comm").read_text().strip()
                if (process / "exe").readlink() and (
                    any(pool in (process / "cgroup").read_text() for pool in pools)
                    or (name == "aenv-keeper" and (process / "cwd").readlink().is_relative_to(self.home))
                    or f"AENV_HOME={self.home}\0".encode() in (process / "environ").read_bytes()
                ):
                    is_spare = name == "firecracker" and not (process / "root/drive0").exists()
                    found[int(process.name)] = "spare" if is_spare else name
        return found

    def vmms(self):
        return [pid for pid, name in self.processes().items() if name.startswith(("qemu", "firecracker"))]

    def slots(self):
        return {path.name for path in (self.home / "server/slots").iterdir() if path.name.isdigit()}

    def mounts(self):
        points = (line.split()[1] for line in Path("/proc/self/mounts").read_text().splitlines())
        return [point for point in points if point.startswith(str(self.folder))]

    def assert_idle(self):
        """Nothing is left of any sandbox: only the daemons, their one mount and the pools."""
        daemons = ["aenv-blockd", "aenv-keeper", "aenv-server"]
        eventually(
            lambda: sorted(name for name in self.processes().values() if name != "spare") == daemons,
            f"only the daemons run: {self.processes()}",
        )
        assert list(self.processes().values()).count("spare") <= SPARES
        assert self.http.get("/v2/sandboxes").json() == []
        eventually(lambda: not self.status()["attachments"], "no device is attached")
        assert len(self.mounts()) == 1
        for folder in [
            "server/sandboxes",
            "server/snapshots",
            "blockd/snapshots",
            "blockd/attachments",
            "blockd/captures",
            "blockd/deltas",
        ]:
            eventually(lambda folder=folder: not any((self.home / folder).iterdir()), f"{folder} is empty")
        assert list((self.home / "server/slots").rglob("drive0")) == []
        assert len(self.slots()) <= SPARES
        # The memory files of blanks and of templates that were lately started stay.
        assert {path.suffix for path in (self.home / "blockd/devices").iterdir()} <= {".memory"}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for log in [self.log, self.home / "blockd/log"]:
            if log.exists():
                print(f"--- {log.name}\n{log.read_text()[-8000:]}")
        self.http.close()
        self.reset()
        eventually(lambda: not self.processes(), "a reset has ended every process")
        assert self.mounts() == []
        shutil.rmtree(self.folder)
