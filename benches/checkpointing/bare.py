"""The bare VMM: the same program, kernel, envd and image as aenv's, driven directly on plain files.

It has no jail, no balloon and only one drive. What can be prepared before a restore is not timed.
"""

import http.client
import json
import os
import select
import shutil
import socket
import subprocess
import tempfile
import time
from abc import ABC, abstractmethod
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import envd
from .kernel import LIBC, checked, copy_private_pages

CLONE_NEWNET = 0x40000000
GUEST, GUEST_MAC = "192.0.0.2", "06:ae:c0:00:00:02"
AGENT_PORT, CONTROL_PORT = 49983, 49982
CPUS, MEMORY_MIB = 2, 1024
LINK = f"""tuntap add tap0 mode tap
link set tap0 address 06:ae:c0:00:00:01 up
address add 192.0.0.1/30 dev tap0
neighbour add {GUEST} lladdr {GUEST_MAC} dev tap0
"""


@dataclass
class Files:
    """What all bare VMs share. The guest keeps its root read-only, so one disk does for all."""

    folder: Path
    kernel: Path
    initramfs: Path
    kernel_arguments: str
    # Of QEMU: the options that choose the accelerator and the CPU.
    processor: list[str]

    @property
    def disk(self) -> Path:
        return self.folder / "disk"

    @property
    def memory(self) -> Path:
        return self.folder / "memory"

    @property
    def state(self) -> Path:
        return self.folder / "state"


class Vm(ABC):
    def __init__(self, files: Files) -> None:
        self.files, self.folder = files, Path(tempfile.mkdtemp(dir=files.folder))
        self.process: subprocess.Popen[bytes] | None = None
        # The one thread that lives in this VM's network namespace.
        self.inside = ThreadPoolExecutor(1)
        self.inside.submit(lambda: checked(LIBC.unshare(CLONE_NEWNET))).result()
        self.inside.submit(subprocess.run, ["ip", "-batch", "-"], input=LINK.encode(), check=True).result()

    @abstractmethod
    def boot(self) -> None: ...

    @abstractmethod
    def save_whole(self) -> None:
        """Makes the snapshot that the others restore."""

    @abstractmethod
    def load(self) -> None: ...

    @abstractmethod
    def save_changes(self) -> None:
        """Freezes the guest, and saves its state and the pages that it has written."""

    def restore(self) -> None:
        self.load()
        self.init()
        self.run("true")

    def close(self) -> None:
        if self.process:
            self.process.kill()
            self.process.wait()
        self.inside.shutdown()
        shutil.rmtree(self.folder)

    def run(self, script: str) -> str:
        connection = http.client.HTTPConnection(GUEST)
        connection.sock = self.dial(AGENT_PORT)
        return envd.run(connection, {"X-Access-Token": "bare"}, script)

    def init(self) -> None:
        sandbox = {"access_token": "bare", "sandbox_id": self.folder.name, "hostname": "bare"}
        root = {"mount_root": {"size_bytes": self.files.disk.stat().st_size}}
        with self.dial(CONTROL_PORT) as control:
            now = {"secs_since_epoch": int(time.time()), "nanos_since_epoch": 0}
            call = {"version": 1, "call": "init", "now": now, "entropy": list(os.urandom(32))}
            control.sendall(json.dumps(call | {"sandbox": sandbox | root}).encode() + b"\n")
            if failure := json.loads(control.makefile().readline()).get("failure"):
                raise RuntimeError(failure)

    def boot_and_save(self) -> None:
        self.boot()
        self.init()
        self.run("mount -o remount,ro /")
        self.save_whole()

    def dial(self, port: int) -> socket.socket:
        """A new VM can lose its first packets, so attempts overlap as aenv's do."""
        attempts: list[socket.socket] = []
        deadline, delay = time.monotonic() + envd.PATIENCE_SECONDS, 0.01
        while self.is_alive() and time.monotonic() < deadline:
            attempts = [*attempts[-15:], self.inside.submit(socket.socket).result()]
            attempts[-1].setblocking(False)
            attempts[-1].connect_ex((GUEST, port))
            for ready in select.select([], attempts, [], delay)[1]:
                attempts.remove(ready)
                if not ready.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                    ready.settimeout(envd.PATIENCE_SECONDS)
                    ready.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    return ready
                time.sleep(delay)
            delay = min(delay * 2, 0.32)
        raise RuntimeError(f"the bare VM does not answer: {(self.folder / 'log').read_text()[-2000:]}")

    def is_alive(self) -> bool:
        return self.process is not None and self.process.poll() is None

    def spawn(self, command: list[str], pass_fds: tuple[int, ...] = ()) -> socket.socket:
        """Starts the VMM, and connects to the socket that it makes in its folder."""

        def start() -> subprocess.Popen[bytes]:
            with (self.folder / "log").open("w") as log:
                return subprocess.Popen(
                    command,
                    cwd=self.folder,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    pass_fds=pass_fds,
                )

        self.process, connection = self.inside.submit(start).result(), socket.socket(socket.AF_UNIX)
        while connection.connect_ex(str(self.folder / "socket")):
            if not self.is_alive():
                raise RuntimeError((self.folder / "log").read_text())
            time.sleep(0.001)
        connection.settimeout(envd.PATIENCE_SECONDS)
        return connection


class Qemu(Vm):
    def start(self, share: str, options: list[str], pass_fds: tuple[int, ...] = ()) -> None:
        common = f"""-nodefaults -no-user-config -no-reboot -display none -serial stdio -smp {CPUS} -m {MEMORY_MIB}M
            -machine microvm,memory-backend=ram,acpi=on,suppress-vmdesc=on -qmp unix:socket,server=on,wait=off
            -object memory-backend-file,id=ram,size={MEMORY_MIB}M,share={share},mem-path={self.files.memory}
            -global virtio-mmio.force-legacy=off
            -blockdev driver=file,filename={self.files.disk},node-name=root,locking=off,cache.no-flush=on
            -device virtio-blk-device,drive=root
            -netdev tap,id=eth0,ifname=tap0,script=no,downscript=no
            -device virtio-net-device,netdev=eth0,mac={GUEST_MAC}"""
        command = ["qemu-system-x86_64", *common.split(), *self.files.processor, *options]
        self.monitor = self.spawn(command, pass_fds).makefile("rw")
        self.monitor.readline()
        self.execute("qmp_capabilities")

    def execute(self, command: str, **arguments: object) -> Any:
        print(json.dumps({"execute": command, "arguments": arguments}), file=self.monitor, flush=True)
        while "event" in (reply := json.loads(self.monitor.readline())):
            pass
        if "error" in reply:
            raise RuntimeError(f"{command}: {reply}")
        return reply["return"]

    def boot(self) -> None:
        files = self.files
        self.start(
            "on",
            [
                "-kernel",
                str(files.kernel),
                "-initrd",
                str(files.initramfs),
                "-append",
                files.kernel_arguments,
            ],
        )

    def save_whole(self) -> None:
        self.execute("stop")
        self.execute("xen-save-devices-state", filename=str(self.files.state), live=False)

    def load(self) -> None:
        options = (
            "-S -incoming defer -global migration.send-configuration=off -global migration.announce-rounds=0"
        )
        with self.files.state.open("rb") as state:
            self.start("off", options.split(), (state.fileno(),))
            self.execute("migrate-incoming", uri=f"fd:{state.fileno()}")
        while self.execute("query-status")["status"] == "inmigrate":
            time.sleep(0.001)
        self.execute("cont")

    def save_changes(self) -> None:
        assert self.process
        self.execute("stop")
        self.execute("xen-save-devices-state", filename="state", live=False)
        with (self.folder / "changes").open("wb") as changes:
            copy_private_pages(self.process.pid, self.files.memory, changes)


class Firecracker(Vm):
    def start(self) -> None:
        self.api = http.client.HTTPConnection("localhost")
        self.api.sock = self.spawn(["firecracker", "--api-sock", "socket", "--level", "Warning"])

    def send(self, method: str, path: str, **body: object) -> None:
        self.api.request(method, path, json.dumps(body), {"Content-Type": "application/json"})
        response = self.api.getresponse()
        if (reply := response.read()) and response.status >= 300:
            raise RuntimeError(f"{path}: {reply!r}")

    def save(self, kind: str, state: Path, memory: Path) -> None:
        self.send("PATCH", "/vm", state="Paused")
        self.send(
            "PUT", "/snapshot/create", snapshot_type=kind, snapshot_path=str(state), mem_file_path=str(memory)
        )

    def boot(self) -> None:
        files = self.files
        self.start()
        self.send("PUT", "/machine-config", vcpu_count=CPUS, mem_size_mib=MEMORY_MIB, track_dirty_pages=True)
        source = {"kernel_image_path": str(files.kernel), "initrd_path": str(files.initramfs)}
        self.send("PUT", "/boot-source", boot_args=files.kernel_arguments, **source)
        self.send("PUT", "/drives/root", drive_id="root", path_on_host=str(files.disk), is_root_device=False)
        self.send(
            "PUT", "/network-interfaces/eth0", iface_id="eth0", host_dev_name="tap0", guest_mac=GUEST_MAC
        )
        self.send("PUT", "/actions", action_type="InstanceStart")

    def save_whole(self) -> None:
        # The first diff after a boot is the whole memory, less its holes.
        self.save("Diff", self.files.state, self.files.memory)

    def load(self) -> None:
        self.start()
        memory = {"backend_type": "File", "backend_path": str(self.files.memory)}
        options = {"track_dirty_pages": True, "resume_vm": True}
        self.send("PUT", "/snapshot/load", snapshot_path=str(self.files.state), mem_backend=memory, **options)

    def save_changes(self) -> None:
        self.save("Diff", self.folder / "state", self.folder / "changes")
