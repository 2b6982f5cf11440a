"""A whole cluster on one machine: etcd, schedulers, gateways, nodes and perhaps an S3 server. It needs root.

Each part has an address of its own. With `apart`, each is also in a network namespace of its own, with no route but
to the others and to this machine.
"""

import json
import os
import random
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
KEY = "e2b_" + "5e" * 20
PATIENCE_SECONDS = 600


def wait_until(holds: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not holds():
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting until {what}")
        time.sleep(0.1)


def ip(enter: Sequence[str], *lines: str) -> None:
    subprocess.run([*enter, "ip", "-batch", "-"], input="\n".join(lines), text=True, check=True)


def inside(process: int) -> list[str]:
    return ["nsenter", f"--net=/proc/{process}/ns/net"]


def unused_network() -> str:
    """The first three numbers of a range that is set aside for tests, and that this machine has no route to."""
    for _ in range(100):
        network = f"198.{random.choice([18, 19])}.{random.randrange(100, 256)}"
        routes = subprocess.check_output(["ip", "-json", "route", "show", "match", f"{network}.1"])
        if all(route["dst"] == "default" for route in json.loads(routes)):
            return network
    raise RuntimeError("this machine uses 198.18.0.0/15 for something else")


@dataclass
class Part:
    name: str
    address: str
    # What runs a command in its namespace.
    enter: list[str]
    folder: Path
    command: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    port: int = 0
    process: subprocess.Popen[bytes] | None = None

    @property
    def url(self) -> str:
        return f"http://{self.address}:{self.port}"

    @property
    def log(self) -> Path:
        return self.folder / "log"

    def start(self) -> None:
        with self.log.open("a") as log:
            command = [*self.enter, *self.command]
            self.process = subprocess.Popen(
                command, env=self.env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        wait_until(self.listens, f"{self.name} listens")

    def listens(self) -> bool:
        if not self.process or self.process.poll() is not None:
            raise RuntimeError(f"{self.name} has ended: {self.log.read_text()[-2000:]}")
        # Its own table, since it may be cut off.
        port = f":{self.port:04X} 00000000:0000 0A"
        return (
            socket.inet_aton(self.address)[::-1].hex().upper() + port
            in Path(f"/proc/{self.process.pid}/net/tcp").read_text()
        )

    def kill(self) -> None:
        if self.process:
            self.process.kill()
            self.process.wait()
        self.process = None

    def run(self, program: str, *arguments: str, **env: str) -> str:
        """One of aenv's programs, with this part's settings."""
        command = [*self.enter, str(Path(self.command[0]).with_name(program)), *arguments]
        done = subprocess.run(command, env=self.env | env, capture_output=True, text=True, check=False)
        if done.returncode:
            raise RuntimeError(f"{program} {arguments}: {done.stderr}")
        return done.stdout

    def power_off(self) -> None:
        """Ends all that runs on a node. The store is not told, as a reset would tell it."""
        self.kill()
        self.run("aenv-server", "reset", AENV_STORE=f"file://{self.folder}/nowhere")

    def cut_off(self, *others: "Part") -> None:
        """Drops every packet between it and those, or with none given, all of its packets."""
        addresses = "{" + (", ".join(other.address for other in others) or "0.0.0.0/0") + "}"
        chains = [("input", "iifname", "saddr"), ("output", "oifname", "daddr")]
        rules = (
            f"chain {hook} {{ type filter hook {hook} priority 0; {link} eth0 ip {end} {addresses} drop; }}\n"
            for hook, link, end in chains
        )
        self.filter(f"table ip cut {{\n{''.join(rules)}}}")

    def reconnect(self) -> None:
        self.filter("flush ruleset")

    def filter(self, script: str) -> None:
        if not self.enter:
            raise RuntimeError("only a part in a namespace of its own can be cut off")
        subprocess.run([*self.enter, "nft", "-f", "-"], input=script, text=True, check=True)


class Testbed:
    def __init__(self, stack: ExitStack, programs: Path, apart: bool, settings: Mapping[str, str]) -> None:
        self.stack, self.programs, self.apart = stack, programs, apart
        self.folder = Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix="aenv-cluster-", dir="/var/tmp"))
        )
        self.network = (
            unused_network() if apart else f"127.{random.randrange(1, 255)}.{random.randrange(256)}"
        )
        self.parts: list[Part] = []
        self.nodes: list[Part] = []
        self.schedulers: list[Part] = []
        self.gateways: list[Part] = []
        ours = ("AENV_", "AWS_", "E2B_", "ETCD", "API_ADDR")
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(ours) or k == "AENV_ASSETS"} | {
            "AENV_CONFIG": "/dev/null",
            "AENV_API_KEY": KEY,
            "AENV_CLUSTER_SECRET": secrets.token_hex(16),
            "AENV_STORE": f"file://{self.folder}/store",
            "AENV_FIRECRACKER_RELEASES": "http://127.0.0.1:1",
            "AENV_UPLINK": "none",
            "AENV_START_SECONDS": str(PATIENCE_SECONDS),
            "AWS_EC2_METADATA_DISABLED": "true",
            "NO_PROXY": "*",
            **settings,
        }
        if apart:
            self.hub = self.make_namespace()
            link = "aenv" + self.network.replace(".", "")
            ip([], f"link add {link} type veth peer name host netns {self.hub}")
            stack.callback(ip, [], f"link delete {link}")
            ip([], f"address add {self.network}.1/24 dev {link}", f"link set {link} up")
            ip(inside(self.hub), "link add hub type bridge", "link set hub up", "link set host master hub up")

    def make_namespace(self) -> int:
        """Returns the process that holds it, which ends at the latest when its input closes."""
        hold, pipe = ["unshare", "--net", "sh", "-c", "echo; exec cat"], subprocess.PIPE
        holder = self.stack.enter_context(subprocess.Popen(hold, stdin=pipe, stdout=pipe))
        self.stack.callback(holder.kill)
        next(iter(holder.stdout or []))
        return holder.pid

    def add(self, name: str, port: int) -> Part:
        number = len(list(self.folder.iterdir())) + 2
        part = Part(name, f"{self.network}.{number}", [], self.folder / name, port=port)
        part.folder.mkdir()
        if self.apart:
            holder, link = self.make_namespace(), f"to{number}"
            part.enter = inside(holder)
            pair = f"link add {link} type veth peer name eth0 netns {holder}"
            ip(inside(self.hub), pair, f"link set {link} master hub up")
            ip(part.enter, "link set lo up", f"address add {part.address}/24 dev eth0", "link set eth0 up")
        self.stack.callback(part.kill)
        self.parts.append(part)
        return part

    def start_etcd(self, *flags: str, scheme: str = "http") -> None:
        self.etcd = etcd = self.add("etcd", 2379)
        clients, peers = f"{scheme}://{etcd.address}:2379", f"http://{etcd.address}:2380"
        etcd.command = [
            "etcd",
            "--data-dir",
            f"{etcd.folder}/data",
            "--initial-cluster",
            f"default={peers}",
            *flags,
        ]
        etcd.command += ["--listen-client-urls", clients, "--advertise-client-urls", clients]
        etcd.command += ["--listen-peer-urls", peers, "--initial-advertise-peer-urls", peers]
        etcd.env, self.env["AENV_ETCD"] = {"PATH": os.environ["PATH"]}, clients
        etcd.start()

    def start_s3(self) -> None:
        self.s3 = s3 = self.add("s3", 9000)
        minio, password = shutil.which("minio") or str(ROOT / "target/tools/bin/minio"), secrets.token_hex(8)
        s3.command = [minio, "server", "--quiet", "--address", f"{s3.address}:9000", f"{s3.folder}/data"]
        s3.env = {"PATH": os.environ["PATH"], "HOME": str(s3.folder), "MINIO_CI_CD": "on"}
        s3.env |= {"MINIO_ROOT_USER": "aenv", "MINIO_ROOT_PASSWORD": password}
        s3.env |= {f"MINIO_{what}": "off" for what in ["BROWSER", "UPDATE", "CALLHOME_ENABLE"]}
        self.env |= {"AENV_STORE": "s3://sandboxes", "AWS_ENDPOINT_URL": s3.url, "AWS_REGION": "us-east-1"}
        self.env |= {"AWS_ACCESS_KEY_ID": "aenv", "AWS_SECRET_ACCESS_KEY": password}
        s3.start()
        wait_until(lambda: fetch(f"{s3.url}/minio/health/cluster") is not None, "the S3 server is ready")

    def start_schedulers(self, count: int) -> None:
        self.schedulers = [self.add(f"scheduler-{number + 1}", 9090) for number in range(count)]
        self.env["AENV_SCHEDULERS"] = ",".join(f"{it.address}:9090" for it in self.schedulers)
        for part in self.schedulers:
            self.launch(part, "aenv-scheduler", AENV_SCHEDULER_ADDR=f"{part.address}:9090")

    def start_gateway(self, **settings: str) -> Part:
        part = self.add(f"gateway-{len(self.gateways) + 1}", 8080)
        if not self.apart:
            # So that a guest's port is PORT-ID.localhost, which needs no DNS.
            with socket.create_server(("127.0.0.1", 0)) as free:
                part.address, part.port = free.getsockname()
        self.env.setdefault("AENV_DOMAIN", f"localhost:{part.port}")
        self.gateways.append(part)
        self.launch(part, "aenv-gateway", AENV_GATEWAY_ADDR=f"{part.address}:{part.port}", **settings)
        return part

    def start_node(self, **settings: str) -> Part:
        """The first one sets the store up."""
        part = self.add(f"node-{len(self.nodes) + 1}", 8000)
        ports = {"API_ADDR": 8000, "AENV_CLUSTER_ADDR": 8001, "AENV_PEER_ADDR": 8002}
        own = {name: f"{part.address}:{port}" for name, port in ports.items()}
        own |= {"AENV_HOME": f"{part.folder}/home", "AENV_NODE_NAME": part.name} | settings
        part.command, part.env = [str(self.programs / "aenv-server")], self.env | own
        self.stack.callback(part.power_off)
        if not self.nodes:
            part.run("aenv-server", "setup")
        self.nodes.append(part)
        part.start()
        wait_until(
            lambda: part.listens() and "the blank is ready" in part.log.read_text(),
            f"{part.name} has a blank",
        )
        self.await_state(part, "ready")
        return part

    def launch(self, part: Part, program: str, **settings: str) -> None:
        part.command, part.env = [str(self.programs / program)], self.env | settings
        part.start()

    def described(self) -> dict[str, Any]:
        """The nodes by name, as the first gateway shows them."""
        return {node["name"]: node for node in json.loads(fetch(f"{self.gateways[0].url}/nodes") or "[]")}

    def await_state(self, node: Part, state: str) -> None:
        wait_until(
            lambda: self.described().get(node.name, {}).get("state") == state, f"{node.name} is {state}"
        )

    def nodes_with(self, sandbox_id: str) -> list[Part]:
        """Those whose server runs, and has a record of it."""
        return [
            it
            for it in self.nodes
            if it.process and (it.folder / "home/server/sandboxes" / sandbox_id).exists()
        ]

    def point_sdk_here(self) -> None:
        for name in [name for name in os.environ if name.startswith("E2B_")]:
            del os.environ[name]
        url = self.gateways[0].url
        os.environ.update(E2B_API_URL=url, E2B_SANDBOX_URL=url, E2B_API_KEY=KEY)


def fetch(url: str) -> bytes | None:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with (
        suppress(OSError),
        opener.open(urllib.request.Request(url, headers={"X-API-Key": KEY}), timeout=60) as response,
    ):
        return bytes(response.read())
    return None


@contextmanager
def testbed(programs: Path, apart: bool, **settings: str) -> Iterator[Testbed]:
    """It has no parts yet. Start etcd, the S3 server, schedulers, gateways and nodes, in that order."""
    with ExitStack() as stack:
        yield Testbed(stack, programs, apart, settings)
