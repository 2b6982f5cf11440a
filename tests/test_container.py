"""The container image, as far as buildah and runc go with no registry. `make test-install` runs these.

The base image is made here under the name that the Dockerfile asks for, and the programs are handed in, so the stage
that compiles is not run. Containers have a network of their own, with only loopback.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from support import ROOT, eventually
from support.host import ASSETS
from support.release import copy_programs

pytestmark = pytest.mark.install

DOCKER = ROOT / "deploy/docker"


def output(*command, **options):
    done = subprocess.run(list(map(str, command)), check=False, capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{command}: {done.stdout[-3000:]}{done.stderr[-3000:]}"
    return done.stdout.strip()


@pytest.fixture(scope="module")
def bundle():
    """The image, unpacked for runc."""
    if not (shutil.which("buildah") and shutil.which("runc")):
        pytest.skip("this needs buildah and runc")
    with tempfile.TemporaryDirectory(prefix="aenv-container-", dir="/var/tmp") as name:
        work = Path(name)
        buildah = ["buildah", "--root", work / "images", "--runroot", work / "run", "--storage-driver", "vfs"]
        output("unshare", "--mount", "mmdebstrap", "--variant=minbase", "bookworm", work / "base.tar")
        base = re.findall(r"^FROM (\S+)", (DOCKER / "Dockerfile").read_text(), re.MULTILINE)[-1]
        empty = output(*buildah, "from", "scratch")
        output(*buildah, "add", empty, work / "base.tar")
        output(*buildah, "config", "--env", "PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", empty)
        output(*buildah, "commit", "--rm", empty, base)

        copy_programs(work / "programs")
        flags = ["--pull-never", "--isolation=chroot", f"--build-context=programs={work}/programs"]
        output(*buildah, "build", *flags, "--file", DOCKER / "Dockerfile", "--tag", "aenv", ROOT)
        output(*buildah, "push", "--disable-compression", "aenv", f"oci:{work}/layout:aenv")
        output("umoci", "unpack", "--image", f"{work}/layout:aenv", work / "bundle")
        yield work / "bundle"


class Container:
    """What `docker run --privileged -v /dev:/dev` would give runc, with the image's command and variables."""

    def __init__(self, bundle, folder, network, variables):
        self.folder, self.network, self.process = folder, network, None
        self.runc, self.name = ["runc", "--root", folder / "runc"], f"aenv-test-{os.getpid()}"
        spec = json.loads((bundle / "config.json").read_text())
        own = re.search(r"bounding set: (\S+)", output("setpriv", "--dump"))[1]
        every = [f"CAP_{name.upper()}" for name in own.split(",")]
        spec["process"] |= {"terminal": False, "noNewPrivileges": False, "rlimits": []}
        spec["process"]["capabilities"] = dict.fromkeys(["bounding", "effective", "permitted"], every)
        spec["process"]["env"] += [f"{name}={value}" for name, value in variables.items()]
        spec["root"] = {"path": str(bundle / "rootfs")}
        apart = ["pid", "mount", "ipc", "uts", "cgroup"]
        spec["linux"] = {
            "namespaces": [{"type": it} for it in apart] + [{"type": "network", "path": network}],
            "resources": {"devices": [{"allow": True, "access": "rwm"}]},
        }
        spec["mounts"] = [
            {"destination": path, "type": kind, "source": kind}
            for path, kind in [("/proc", "proc"), ("/sys", "sysfs"), ("/sys/fs/cgroup", "cgroup")]
        ]
        shown = {"/dev": "/dev", "/var/lib/aenv": folder / "home", "/var/cache/aenv": folder / "assets"}
        shown |= {f"/var/cache/aenv/{item}": ASSETS / item for item in ["kernel-v1", "base-v1"]}
        for place, path in shown.items():
            Path(path).mkdir(exist_ok=True)
            spec["mounts"].append({"destination": place, "source": str(path), "options": ["rbind"]})
        (folder / "config.json").write_text(json.dumps(spec))

    def said(self):
        return (self.folder / "log").read_text()

    def await_blank(self, times=1):
        def is_ready():
            assert self.process.poll() is None, self.said()
            return min(map(self.said().count, ["the blank is ready", "listening on"])) >= times

        eventually(is_ready, "it serves", 900)

    def start(self):
        with (self.folder / "log").open("w") as log:
            command = [*self.runc, "run", "--bundle", self.folder, self.name]
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        self.await_blank()

    def run(self, script):
        return output(*self.runc, "exec", self.name, "sh", "-ec", f'eval "$(aenv-server env)"; {script}')

    def stop(self):
        if self.process and self.process.poll() is None:
            self.process.send_signal(signal.SIGTERM)
            assert self.process.wait(timeout=900) == 0, self.said()


def test_the_image_runs_the_main_job_as_the_compose_file_sets_it_up(bundle):
    compose = (DOCKER / "compose.yaml").read_text()
    compose = re.sub(r"\$\{S3_PASSWORD.*\}", "not-a-secret", compose).replace("//s3:", "//127.0.0.1:")

    def variables(pattern):
        return dict(re.findall(rf'^ +({pattern}_\w+): "?([^"\n]*)', compose, re.MULTILINE))

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="aenv-node-", dir="/var/tmp")))
        minio = shutil.which("minio") or ROOT / "target/tools/bin/minio"
        env = variables("MINIO") | {"PATH": os.environ["PATH"], "HOME": str(folder), "MINIO_CI_CD": "on"}
        serve = ["unshare", "--net", "sh", "-c", 'ip link set lo up && echo && exec "$@" >/dev/null', "sh"]
        s3 = subprocess.Popen([*serve, minio, "server", folder / "objects"], env=env, stdout=subprocess.PIPE)
        stack.enter_context(s3)
        stack.callback(s3.kill)
        s3.stdout.readline()
        network = f"/proc/{s3.pid}/ns/net"
        beside = ["nsenter", f"--net={network}"]
        patient = ["--retry", "100", "--retry-delay", "1", "--retry-all-errors"]
        output(*beside, "curl", "-sf", "--noproxy", "*", *patient, "127.0.0.1:9000/minio/health/cluster")

        node = Container(bundle, folder, network, variables("(?:AENV|AWS)"))
        stack.callback(node.stop)
        node.start()
        node.run("curl --fail --silent http://127.0.0.1:8000/health")
        exports = node.run("aenv-server env")
        job = [sys.executable, ROOT / "examples/main_job.py"]
        assert "Kill all four" in output(*beside, "sh", "-c", f'{exports}\nexec "$@"', "sh", *job)
        assert (folder / "objects/sandboxes/packs").exists()

        sandbox = node.run("aenv start base --detach --timeout 3600")
        node.run(f"aenv exec {sandbox} sh -c 'echo in memory >/dev/shm/note'")
        node.run("kill -KILL $(grep -lx aenv-server /proc/[0-9]*/comm | cut -d/ -f3)")
        node.await_blank(times=2)
        assert node.run(f"aenv exec {sandbox} cat /dev/shm/note") == "in memory"

        node.stop()
        assert "paused and durable: 1" in node.said()
        node.start()
        assert node.run(f"aenv resume {sandbox} >&2; aenv exec {sandbox} cat /dev/shm/note") == "in memory"
