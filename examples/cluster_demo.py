"""The whole job through a cluster's gateway, and then the death of a node.

Run it with `make cluster-demo`. Each part has a network namespace of its own, and nothing is left afterwards.
"""

import json

from e2b import Sandbox

import main_job
from main_job import COUNTER, ask_counter, expect, say, timed
from testbed import ROOT, Testbed, fetch, testbed

# Shorter than the defaults, 10 seconds and 2 minutes, so that there is little to wait for.
IMPATIENT = {"AENV_LEASE_SECONDS": "4", "AENV_GIVE_UP_AFTER": "5s"}


def aenv(bed: Testbed, *arguments: str) -> None:
    gateway = bed.gateways[0]
    say(gateway.run("aenv", *arguments, AENV_URL=gateway.url).replace("\n", "\n    "))


def lose_a_node(bed: Testbed) -> None:
    with timed("Start four sandboxes, so that one of the three nodes has two"):
        started = [Sandbox.create(timeout=600) for _ in range(4)]
        homes = [bed.nodes_with(sandbox.sandbox_id)[0] for sandbox in started]
        node = max(homes, key=homes.count)
        paused, running, *_ = (sandbox for sandbox, home in zip(started, homes, strict=True) if home is node)
        say(f"{node.name} has {paused.sandbox_id} and {running.sandbox_id}")

    with timed("Start a counter in the first, pause it, and wait until that is durable"):
        paused.files.write("/tmp/counter.py", COUNTER)
        paused.commands.run("python3 /tmp/counter.py", background=True, timeout=0).disconnect()
        secret, before = ask_counter(paused)
        gateway = bed.gateways[0]
        gateway.run("aenv", "pause", paused.sandbox_id, "--wait", "durable", AENV_URL=gateway.url)
        say(f"the counter {secret} is at {before}")

    with timed(f"Kill {node.name}: its network, its daemons and its VMs"):
        node.cut_off()
        node.power_off()

    with timed("Resume the paused one"):
        same, after = ask_counter(Sandbox.connect(paused.sandbox_id))
        expect(same == secret and after >= before, "the same process is still counting")
        say(f"on {bed.nodes_with(paused.sandbox_id)[0].name}, the counter {same} is at {after}")

    with timed("Wait until the node is given up, and ask what became of the other"):
        bed.await_state(node, "lost")
        outcome = json.loads(fetch(f"{gateway.url}/sandboxes/{running.sandbox_id}/outcome") or "{}")
        expect(
            (outcome.get("reason"), outcome.get("platformFault")) == ("node_lost", True),
            "it is reported lost",
        )
        say(f"{outcome['reason']}: {outcome['message']}")
        aenv(bed, "node", "list")


def main() -> None:
    with testbed(ROOT / "target/debug", apart=True, **IMPATIENT) as bed:
        with timed("Start etcd, an S3 server, a scheduler and a gateway"):
            bed.start_etcd()
            bed.start_s3()
            bed.start_schedulers(1)
            bed.start_gateway()
        with timed("Start three nodes; the first stores `base` and boots the blank"):
            for _ in range(3):
                bed.start_node()
            aenv(bed, "node", "list")
        bed.point_sdk_here()
        main_job.run("base", timed)
        lose_a_node(bed)
        print("Clean up", flush=True)


if __name__ == "__main__":
    main()
