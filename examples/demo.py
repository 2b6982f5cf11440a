"""The whole job on a server of its own, with the time and the store's traffic of each step.

Run it with `make demo`. It leaves behind only what `aenv-server setup` makes once per machine, and the
image in `target/images`.
"""

import json
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import main_job
from main_job import expect, say

ROOT = Path(__file__).resolve().parent.parent
PROGRAMS = ROOT / "target/debug"
AS_ROOT = ROOT / "scripts/as-root"
IMAGE = ROOT / "target/images/debian-python"


def run(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def size(count: int) -> str:
    return f"{count / 1e6:.1f} MB"


class Demo:
    def __init__(self, folder: Path) -> None:
        self.home, self.log = folder / "home", folder / "server.log"
        self.server: subprocess.Popen[bytes] | None = None
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = f"127.0.0.1:{free.getsockname()[1]}"
        os.environ.update(AENV_HOME=str(self.home), AENV_STORE=f"file://{self.home}/store", API_ADDR=address)
        os.environ["AENV_UPLINK"] = "none"
        os.environ.update(
            E2B_API_URL=f"http://{address}", E2B_SANDBOX_URL=f"http://{address}", E2B_API_KEY="any"
        )

    def status(self) -> Any:
        return json.loads(run(AS_ROOT, PROGRAMS / "aenv-cache", "status", "--json"))

    def traffic(self) -> tuple[int, int]:
        """The bytes that blockd has fetched, and the size of the store once all uploads are done."""
        while self.server and self.status()["pending_snapshots"]:
            time.sleep(0.1)
        stored = sum(file.stat().st_size for file in (self.home / "store").rglob("*") if file.is_file())
        return self.status()["store"]["bytes_fetched"] if self.server else 0, stored

    @contextmanager
    def step(self, title: str) -> Iterator[None]:
        print(title, flush=True)
        (fetched_before, stored_before), started = self.traffic(), time.monotonic()
        yield
        seconds, (fetched, stored) = time.monotonic() - started, self.traffic()
        fetched, stored = max(fetched - fetched_before, 0), max(stored - stored_before, 0)
        say(f"[{seconds:.2f} s, fetched {size(fetched)}, stored {size(stored)}]")

    def start_server(self) -> None:
        with self.log.open("w") as log:
            self.server = subprocess.Popen(
                [AS_ROOT, PROGRAMS / "aenv-server", "--dev"], stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        while "the blank is ready" not in (said := self.log.read_text()) or "listening" not in said:
            if self.server.poll() is not None or "no blank yet" in said:
                raise SystemExit(said)
            time.sleep(0.1)

    def reset(self) -> None:
        run(AS_ROOT, PROGRAMS / "aenv-server", "reset")
        if self.server:
            self.server.wait()
        self.server = None

    def show(self) -> None:
        with self.step("Set up (on a new machine this fetches a kernel and builds Debian)"):
            say(run(AS_ROOT, PROGRAMS / "aenv-server", "setup").splitlines()[0])

        with self.step("Make an OCI image of Debian with Python"):
            run(ROOT / "scripts/debian-oci", IMAGE)

        with self.step("Import it"):
            done = json.loads(
                run(PROGRAMS / "aenv-image", "import", f"oci:{IMAGE}", "--name", "debian-python", "--json")
            )
            say(
                f"{len(done['layers'])} layers of {size(done['bytes_written'])};"
                f" {size(done['bytes_deduplicated'])} were already stored, for `base`"
            )

        with self.step("Start the server, which boots and stores the blank"):
            self.start_server()
            say("Disks:     {front_end}, because {front_end_reason}".format(**self.status()))

        with self.step("Start it again with an empty cache"):
            self.reset()
            run(AS_ROOT, "rm", "-r", self.home / "blockd/cache")
            self.start_server()

        main_job.run("debian-python", self.step)
        expect(self.status()["attachments"] == [], "no device is left")


def main() -> None:
    folder = Path(tempfile.mkdtemp(prefix="aenv-demo-", dir="/var/tmp"))
    demo = Demo(folder)
    try:
        demo.show()
    finally:
        print("Clean up", flush=True)
        demo.reset()
        run(AS_ROOT, "rm", "-r", folder)


if __name__ == "__main__":
    main()
