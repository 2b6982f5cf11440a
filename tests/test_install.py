"""Each way to install aenv, on a host with real systemd and no source tree. `make test-install` runs these."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT, eventually
from support.host import RELEASE_URL, Host
from support.release import copy_programs, pack

pytestmark = pytest.mark.install

INSTALL_PACKAGE = "dpkg --install /opt/release/aenv_*_amd64.deb"
INSTALL_SCRIPT = f"curl -fsSL {RELEASE_URL}/install.sh | sh"
# Keeps a secret in memory alone, and tells it to whoever reads the pipe.
TELLER = "mkfifo /tmp/ask; secret=$RANDOM$RANDOM; while true; do echo $secret >/tmp/ask; done"


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    if packed := os.environ.get("AENV_TEST_RELEASE"):
        return Path(packed)
    return pack(tmp_path_factory.mktemp("release"), RELEASE_URL)


@pytest.fixture
def machine(release):
    with Host(release) as machine:
        machine.boot().add_firecracker()
        yield machine


def exports_in(output):
    return "\n".join(line for line in output.splitlines() if line.startswith("export "))


def run_main_job(machine, exports):
    command = machine.on_network("sh", "-c", f'{exports}\nexec "$@"', "sh", sys.executable, "main_job.py")
    done = subprocess.run(command, cwd=ROOT / "examples", check=False, capture_output=True, text=True)
    assert done.returncode == 0 and "Kill all four" in done.stdout, done.stdout + done.stderr


def await_blank(machine, count=1):
    def blanks():
        return set(re.findall(r"the blank is ready id=(\w+)", machine.run("journalctl -u 'aenv*'")))

    eventually(lambda: len(blanks()) == count, "there is a blank", 1800)


def status_with(machine, key):
    return machine.run(
        f"curl -so /dev/null -w '%{{http_code}}' -H 'X-API-Key: {key}' 127.0.0.1:8000/sandboxes"
    )


def main_process(machine, unit):
    return int(machine.run(f"systemctl show --value --property MainPID {unit}"))


class Witness:
    """A sandbox that shows whether its memory and its disk have come through."""

    def __init__(self, machine, exports):
        self.aenv = lambda words: machine.run(f"{exports}\naenv {words}")
        self.machine, self.id = machine, self.aenv("start base --detach --timeout 36000")
        self.aenv(f"exec {self.id} setsid --fork bash -c 'exec >/dev/null 2>&1; trap \"\" PIPE; {TELLER}'")
        self.writes, self.secret = 0, None
        self.check()

    def check(self):
        script = (
            "until [ -p /tmp/ask ]; do sleep 0.1; done; head -n1 /tmp/ask; echo >>lines; sync; wc -l <lines"
        )
        secret, lines = self.aenv(f"exec {self.id} sh -c '{script}'").split()
        self.writes, self.secret = self.writes + 1, self.secret or secret
        assert (secret, int(lines)) == (self.secret, self.writes)

    def vmm(self):
        record = f"/var/lib/aenv/server/sandboxes/{self.id}"
        pid = int(self.machine.run(f"grep -aoP '\"pid\":\\K\\d+' {record}"))
        assert re.match("qemu|firecracker", self.machine.run(f"cat /proc/{pid}/comm"))
        return pid

    def resume(self):
        assert "paused" in self.aenv("list")
        self.aenv(f"resume {self.id} --timeout 36000")
        self.check()


def files_in(machine, *folders):
    return machine.run(f"find {' '.join(folders)} ! -type d | sort")


def assert_nothing_runs(machine):
    names = machine.run("cat /proc/[0-9]*/comm 2>/dev/null || true")
    assert not re.search("aenv|qemu|firecracker", names), names
    assert "fuse.aenv" not in machine.run("cat /proc/mounts")
    assert machine.run("nft list tables") == ""


def test_the_package_runs_the_main_job_and_its_data_outlasts_it(machine):
    exports = exports_in(machine.run(INSTALL_PACKAGE))
    machine.run("systemctl start aenv")
    assert status_with(machine, "any") == "401"
    await_blank(machine)
    run_main_job(machine, exports)
    assert "installed as a package" in machine.refuses("sh /opt/release/install.sh /opt/release")

    witness = Witness(machine, exports)
    assert exports_in(machine.run(INSTALL_PACKAGE)) == exports
    witness.check()

    machine.run("dpkg --purge aenv")
    assert_nothing_runs(machine)
    assert machine.run("find /usr /etc -name '*aenv*'") == ""
    assert exports_in(machine.run(INSTALL_PACKAGE)) == exports
    machine.run("systemctl is-enabled aenv && systemctl start aenv")
    witness.resume()


def test_a_higher_version_takes_over_running_and_paused_sandboxes(machine, tmp_path):
    # The same code, but each program is another file, so the guest's init needs another blank.
    for program in copy_programs(tmp_path):
        with open(program, "ab") as file:
            file.write(b"next")
    pack(machine.shared, programs=tmp_path, version="99.0.0")

    exports = exports_in(machine.run(INSTALL_PACKAGE))
    machine.run("echo 'park_seconds = 9999' >>/etc/aenv/config.toml && systemctl start aenv")
    await_blank(machine)
    running, paused = Witness(machine, exports), Witness(machine, exports)
    paused.aenv(f"pause {paused.id}")
    vmm = running.vmm()

    assert exports_in(machine.run("apt-get install --yes /srv/aenv_99.0.0_amd64.deb")) == exports
    assert machine.run("dpkg-query --show --showformat '${Version}' aenv") == "99.0.0"
    for unit in ["aenv", "aenv-blockd"]:
        assert machine.run(f"tail --bytes 4 /proc/{main_process(machine, unit)}/exe") == "next"
    machine.run("grep 9999 /etc/aenv/config.toml")
    running.check()
    assert running.vmm() == vmm
    paused.resume()
    await_blank(machine, count=2)
    run_main_job(machine, exports)


def test_the_script_installs_upgrades_and_uninstalls_from_a_pipe(machine):
    machine.serve_release()
    before = files_in(machine, "/usr/local", "/etc/systemd")
    said = machine.run(INSTALL_SCRIPT)
    exports, key = exports_in(said), machine.run("cat /var/lib/aenv/api-key")
    assert said.endswith(exports) and f"Its API key is {key}" in said
    machine.run("systemctl is-enabled aenv && systemctl start aenv")
    assert (status_with(machine, key), status_with(machine, "any")) == ("200", "401")
    assert "install.sh --uninstall" in machine.refuses(INSTALL_PACKAGE)
    await_blank(machine)
    witness = Witness(machine, exports)
    vmm, server = witness.vmm(), main_process(machine, "aenv")

    # As if the last release had had one more program, and the operator had a setting.
    machine.run("cd /usr/local; touch bin/aenv-old; echo bin/aenv-old >>share/aenv/installed-files")
    machine.run("echo 'park_seconds = 9999' >>/etc/aenv/config.toml")
    assert "E2B_API_KEY=any" in machine.run(f"{INSTALL_SCRIPT} -s -- --dev")
    assert status_with(machine, "any") == "200"
    machine.run("test ! -e /usr/local/bin/aenv-old && grep 9999 /etc/aenv/config.toml")
    assert "E2B_API_KEY=any" in machine.run("sh /opt/release/install.sh /opt/release/aenv-[0-9]*.tar.gz")
    assert exports_in(machine.run(f"{INSTALL_SCRIPT} -s -- --no-dev")) == exports
    assert status_with(machine, "any") == "401"
    witness.check()
    assert witness.vmm() == vmm and main_process(machine, "aenv") != server

    assert "is removed" in machine.run(f"{INSTALL_SCRIPT} -s -- --uninstall")
    assert "not installed" in machine.run(f"{INSTALL_SCRIPT} -s -- --uninstall")
    assert_nothing_runs(machine)
    assert files_in(machine, "/usr/local", "/etc/systemd") == before
    assert exports_in(machine.run(INSTALL_SCRIPT)) == exports
    machine.run("systemctl start aenv")
    witness.resume()


def test_a_user_with_sudo_installs_from_a_checkout_as_the_readme_says(machine):
    tracked = "git -c safe.directory='*' ls-files -z | xargs -0 cp --parents --target-directory \"$0\""
    copy_programs(machine.shared / "aenv/built")
    subprocess.run(["sh", "-c", tracked, machine.shared / "aenv"], cwd=ROOT, check=True)
    machine.run("useradd -m ann; chown -R ann /srv/aenv; echo 'ann ALL=NOPASSWD: ALL' >/etc/sudoers.d/ann")

    def as_ann(script):
        return machine.run(f"runuser --login ann --command {shlex.quote(script)}")

    before = files_in(machine, "/usr/local", "/etc/systemd")
    exports = exports_in(as_ann("cd /srv/aenv && COMPRESSION_LEVEL=1 make install DIST_PROGRAMS=built"))
    as_ann("sudo systemctl start aenv")
    await_blank(machine)
    assert as_ann(f"{exports}\naenv exec $(aenv start base --detach) echo hello").endswith("hello")
    assert "base" in as_ann("aenv-image list")
    assert "is removed" in as_ann("cd /srv/aenv && make uninstall")
    assert_nothing_runs(machine)
    assert files_in(machine, "/usr/local", "/etc/systemd") == before
    assert machine.run("find /srv/aenv ! -user ann") == ""


def test_what_cargo_installs_runs_the_main_job(machine):
    programs = ROOT / "target/cargo-install/bin"
    if not programs.exists():
        pytest.skip("run `make cargo-install` first")
    shutil.copytree(programs, machine.shared / "bin")
    machine.run("mv /srv/bin/* /usr/local/bin && aenv-server setup")
    machine.run("systemd-run --unit aenv-by-hand aenv-server")
    await_blank(machine)
    run_main_job(machine, machine.run("aenv-server env"))


def test_the_units_restart_either_daemon_and_pause_at_a_shutdown(machine):
    exports = exports_in(machine.run(INSTALL_PACKAGE))
    machine.run("echo 'start_seconds = 600' >>/etc/aenv/config.toml && systemctl start aenv")
    await_blank(machine)
    print(machine.run("systemctl --version | head -n1; journalctl -u aenv -o cat | grep -E 'VMM:|disks:'"))
    witness = Witness(machine, exports)
    vmm = witness.vmm()

    def assert_blockd_is_the_units():
        status = machine.run("aenv-cache status --json")
        assert int(re.search(r'"pid": *(\d+)', status)[1]) == main_process(machine, "aenv-blockd")

    for command, restarted in [
        ("systemctl restart aenv", {"aenv"}),
        ("systemctl restart aenv-blockd", {"aenv-blockd"}),
        ("systemctl daemon-reload; systemctl restart aenv aenv-blockd", {"aenv", "aenv-blockd"}),
        ("systemctl kill --kill-who main --signal KILL aenv", {"aenv"}),
        ("systemctl kill --kill-who main --signal KILL aenv-blockd", {"aenv-blockd"}),
        ("systemctl stop aenv aenv-blockd; systemctl start aenv", {"aenv", "aenv-blockd"}),
    ]:
        before = {unit: main_process(machine, unit) for unit in ["aenv", "aenv-blockd"]}
        machine.run(command)

        def changed(before=before):
            return {unit for unit, old in before.items() if main_process(machine, unit) not in [0, old]}

        eventually(lambda wanted=restarted: changed() >= wanted, f"they run again after {command}")
        machine.run("systemctl start aenv")
        witness.check()
        assert (witness.vmm(), changed()) == (vmm, restarted), command
        assert_blockd_is_the_units()
        print("The VM ran on through:", command, flush=True)

    # The unit takes over from a daemon that somebody started by hand.
    machine.run("systemctl stop aenv aenv-blockd; systemd-run --unit aenv-by-hand aenv-blockd")
    eventually(lambda: "pid" in machine.run("aenv-cache status --json", check=False), "it serves")
    machine.run("systemctl start aenv")
    witness.check()
    assert_blockd_is_the_units()

    for before_shutdown in ["true", "systemctl stop aenv"]:
        machine.run(before_shutdown)
        machine.power_off()
        machine.boot().run("systemctl is-active aenv")
        witness.resume()
        print("It was resumed after a shutdown that followed:", before_shutdown, flush=True)

    machine.run("aenv-server shutdown")
    assert_nothing_runs(machine)
    assert machine.run("systemctl is-active aenv aenv-blockd", check=False).split() == ["inactive"] * 2


def test_a_gateway_and_a_scheduler_run_as_services(machine):
    machine.run("sh /opt/release/install.sh --no-setup /opt/release")
    assert machine.run("systemctl is-enabled aenv", check=False) == "disabled"
    assert machine.run("systemd-analyze verify --man=no /usr/local/lib/systemd/system/*") == ""
    machine.start_helper(2379, "etcd", "--data-dir", machine.folder / "etcd")
    minio = shutil.which("minio") or ROOT / "target/tools/bin/minio"
    env = {"PATH": os.environ["PATH"], "HOME": str(machine.folder), "MINIO_ROOT_USER": "tester"}
    env |= {"MINIO_ROOT_PASSWORD": "not-a-secret", "MINIO_CI_CD": "on", "MINIO_UPDATE": "off"}
    machine.start_helper(9000, minio, "server", "--address", "127.0.0.1:9000", machine.folder / "s3", env=env)
    machine.run(f"""
        cat >>/etc/aenv/config.toml <<END
store = "s3://sandboxes"
etcd = ["http://127.0.0.1:2379"]
schedulers = ["127.0.0.1:9090"]
cluster_secret = "{"5e" * 32}"
api_key = "e2b_5e"
END
        chmod 600 /etc/aenv/config.toml
        printf 'AWS_%s\\n' ENDPOINT_URL=http://127.0.0.1:9000 ACCESS_KEY_ID=tester SECRET_ACCESS_KEY=not-a-secret \\
            EC2_METADATA_DISABLED=true >>/etc/aenv/environment
        curl -sf --retry 100 --retry-delay 1 127.0.0.1:9000/minio/health/cluster
        systemctl enable --now aenv aenv-scheduler aenv-gateway
    """)
    nodes = "AENV_URL=http://127.0.0.1:8080 AENV_API_KEY=e2b_5e aenv node list"
    eventually(lambda: "ready" in machine.run(nodes, check=False), "the gateway knows the node")
    machine.await_port(9090)
    machine.run("sh /opt/release/install.sh --uninstall")
    assert_nothing_runs(machine)


def test_a_host_is_prepared_for_docker_and_put_back(machine):
    before = files_in(machine, "/etc")
    for _ in range(2):
        assert "This host is ready" in machine.run("sh </opt/release/docker-setup.sh")
    assert "ublkb" in machine.run("cat /etc/udev/rules.d/10-aenv.rules /etc/modules-load.d/aenv.conf")
    machine.run("sh -s -- --uninstall </opt/release/docker-setup.sh")
    assert files_in(machine, "/etc") == before
