"""An outside for guests, made of two network namespaces that lead nowhere else.

The edge stands for the node's own namespace, and the world for all that it can reach. Both run `world.py`.
"""

import contextlib
import json
import subprocess
import sys

from .clients import PROGRAMS

NODE = "198.51.100.1"
DNS, ONE, TWO = "203.0.113.53", "203.0.113.10", "203.0.113.20"
PRIVATE, LINK_LOCAL, OPENED = "10.9.0.10", "169.254.7.7", "192.168.9.9"
NAMES = {"dns.test": DNS, "one.test": ONE, "a.one.test": ONE, "two.test": TWO}
NAMES |= {"private.one.test": PRIVATE, "node.one.test": NODE}


class Namespace:
    """It lasts while its processes do, and they end at the latest when their input closes."""

    def __init__(self, stack):
        self.stack = stack
        holder = self.spawn("unshare", "--net", "sh", "-c", "echo ready; exec cat")
        self.path = f"/proc/{holder.pid}/ns/net"
        self.enter = ["nsenter", f"--net={self.path}"]

    def spawn(self, *command):
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.stack.enter_context(process)
        self.stack.callback(process.kill)
        assert process.stdout.readline() == b"ready\n"
        return process

    def run(self, *command, **options):
        return subprocess.check_output([*self.enter, *command], text=True, **options)

    def ip(self, *lines):
        self.run("ip", "-batch", "-", input="\n".join(["link set lo up", *lines]))


@contextlib.contextmanager
def outside(folder):
    """Yields the edge."""
    pem = folder / "world.pem"
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=world"
    subprocess.run([*make.split(), "-keyout", pem, "-out", pem], check=True, capture_output=True)
    with contextlib.ExitStack() as stack:
        edge, world = Namespace(stack), Namespace(stack)
        edge.ip(f"link add out type veth peer name in netns {world.path}", f"address add {NODE}/24 dev out")
        addresses = [f"address add {it}/32 dev lo" for it in [DNS, ONE, TWO, PRIVATE, LINK_LOCAL, OPENED]]
        world.ip("address add 198.51.100.2/24 dev in", "link set in up", *addresses)
        edge.ip("link set out up", "route add default via 198.51.100.2")
        for namespace, names in [(world, NAMES), (edge, {})]:
            namespace.spawn(*namespace.enter, sys.executable, PROGRAMS / "world.py", json.dumps(names), pem)
        yield edge
