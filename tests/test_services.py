"""systemd and Docker inside a guest. Their image takes minutes to make, so these are long tests."""

import subprocess

import pytest
from e2b import Sandbox, SandboxException

from support import PATIENT, ROOT, eventually

pytestmark = pytest.mark.long

UNIT = """[Service]
ExecStart=/bin/busybox httpd -f -p 127.0.0.1:8080 -h /etc
[Install]
WantedBy=multi-user.target
"""


@pytest.fixture(scope="module")
def image(shared_node):
    tar = ROOT / "target/images/services.tar"
    if not tar.exists():
        partial = tar.with_name("services.partial.tar")
        hooks = [f"echo '{UNIT}' >\"$1/etc/systemd/system/web.service\"", 'chroot "$1" systemctl enable web']
        make = ["mmdebstrap", "--variant=minbase", "--include=systemd,dbus,docker.io,busybox-static,curl"]
        subprocess.run(
            [*make, *(f"--customize-hook={hook}" for hook in hooks), "bookworm", partial], check=True
        )
        partial.rename(tar)
    shared_node.run("aenv-image", "import", f"rootfs:{tar}", "--name", "services")
    return "services"


def sh(sandbox, script):
    return sandbox.commands.run(script, **PATIENT).stdout.strip()


def with_systemd(image):
    return Sandbox.create(image, envs={"AENV_INIT": "systemd"}, timeout=3600, request_timeout=900)


def test_enabled_units_run_and_go_on_in_a_fork(node, image):
    sandbox = with_systemd(image)
    assert (
        sh(sandbox, "systemctl is-system-running --wait; systemctl --failed --no-legend; true") == "running"
    )
    [child] = sandbox.fork()
    page = node.http.get("/debian_version", headers={"Host": child.get_host(8080)})
    assert page.text.startswith("12.")
    assert sh(child, "systemctl stop web; systemctl is-active web || true") == "inactive"
    assert sh(sandbox, "systemctl is-active web") == "active"
    command = sandbox.commands.run("sleep 1000", background=True, timeout=0)
    assert command.kill()
    with pytest.raises(SandboxException, match="the image has none"):
        with_systemd("base")


@pytest.mark.parametrize("init", ["systemd", "envd"])
def test_two_containers_talk_to_each_other_across_a_fork(node, image, init):
    if init == "systemd":
        sandbox = with_systemd(image)
    else:
        sandbox = Sandbox.create(image, timeout=3600)
        # It gives containerd 15 seconds, which an emulated guest on a busy host may need.
        sh(sandbox, "setsid sh -c 'until dockerd; do :; done' >/var/log/dockerd 2>&1 &")
    eventually(lambda: sh(sandbox, "docker version >/dev/null 2>&1 && echo up || true"), "Docker answers")
    sh(
        sandbox,
        """set -e
        tar -cC /bin busybox | docker import - busybox
        docker network create pair
        docker run -d --network pair --name server -p 8081:80 busybox /busybox httpd -f -h /
        docker run -d --network pair --name client busybox /busybox sleep 10000""",
    )
    [child] = sandbox.fork()
    for each in [sandbox, child]:
        sh(each, 'docker exec server /busybox sh -c "echo $(hostname) >/who"')
    for each in [sandbox, child]:
        assert sh(each, "docker exec client /busybox wget -qO- http://server/who") == each.sandbox_id
        assert node.http.get("/who", headers={"Host": each.get_host(8081)}).text.strip() == each.sandbox_id
