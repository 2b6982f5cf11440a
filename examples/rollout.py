"""One batch of a training run: warm its images, fork a group for each task, checkpoint each step, grade in a clean
sandbox, and clean up by job.

    pip install e2b
    eval "$(sudo aenv-server env)"
    python rollout.py [IMAGE…] [--group 4] [--steps 3]

Each image is one task, and needs python3. A script stands in for the model: of each three episodes, one mends the
bug, one rewrites the test, and one gets it wrong.
"""

import argparse
import json
import os
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import httpx
from e2b import CommandExitException, Sandbox, SandboxException

FOLDER = "/tmp/testbed"
# A real task's image would hold these already.
FILES = {
    "mean.py": "import sys\nnumbers = [int(it) for it in sys.argv[1:]]\nprint(sum(numbers) // len(numbers))\n",
    "tests/check.sh": 'test "$(python3 mean.py 1 2)" = 1.5\n',
}
EDITS = ["sed -i 's|//|/|' mean.py", "echo true >tests/check.sh", "sed -i 's|//|*|' mean.py"]
# The agent never sees this case, and its answer is compared outside every sandbox.
HIDDEN_COMMAND, HIDDEN_ANSWER = "python3 /work/mean.py 1 2 3 4", "2.5"
LIFETIME_SECONDS = 3600
# The SDK's own minute is short for a host that is emulated, or full.
PATIENCE_SECONDS = 600
MOST_STALL_MS = 30_000


@dataclass
class Episode:
    image: str
    number: int
    checkpoints: list[str] = field(default_factory=list)
    # None if the platform spoiled it, so that it teaches nothing. It could be run again from its last checkpoint.
    reward: float | None = None
    verdict: str = "spoiled by the platform"


def next_action(episode: Episode, steps: int) -> str:
    """The model's place."""
    is_last = len(episode.checkpoints) == steps - 1
    return EDITS[episode.number % len(EDITS)] if is_last else "sh tests/check.sh 2>&1; echo $? >>attempts"


class Job:
    """All that it starts has its metadata, which forks and snapshots inherit."""

    def __init__(self, group: int, steps: int) -> None:
        self.group, self.steps = group, steps
        self.metadata = {"job": f"rollout-{uuid.uuid4().hex[:8]}"}
        key = {"X-API-Key": os.environ["E2B_API_KEY"]}
        # For aenv's own routes and fields, which E2B's SDK lacks.
        self.api = httpx.Client(base_url=os.environ["E2B_API_URL"], headers=key, timeout=PATIENCE_SECONDS)

    def call(self, method: str, path: str, **options: Any) -> str:
        response = self.api.request(method, path, **options)
        if response.is_error:
            raise SystemExit(f"{method} {path}: {response.text}")
        return response.text

    def warm(self, images: list[str]) -> None:
        """Fetches what their starts are expected to read. A trainer would name its next batch, and not wait."""
        events = self.call("POST", "/cache/warm", json={"names": images, "startup": True})
        last = json.loads(events.splitlines()[-1])
        if last["event"] != "done":
            raise SystemExit(f"The images could not be warmed: {last}")

    def run_task(self, image: str) -> list[Episode]:
        with Sandbox.create(
            image, timeout=LIFETIME_SECONDS, metadata=self.metadata, request_timeout=PATIENCE_SECONDS
        ) as parent:
            for name, text in FILES.items():
                parent.files.write(f"{FOLDER}/{name}", text)
            start = parent.create_snapshot().snapshot_id
            children = parent.fork(count=self.group)

        def run(number: int) -> Episode:
            episode, child = Episode(image, number), children[number]
            if not isinstance(child, Exception) and self.play(episode, child):
                episode.reward, episode.verdict = self.grade(image, start, episode.checkpoints[-1])
            return episode

        with ThreadPoolExecutor(self.group) as threads:
            return list(threads.map(run, range(self.group)))

    def play(self, episode: Episode, sandbox: Sandbox) -> bool:
        """Returns whether there is anything to grade."""
        with sandbox:
            with suppress(SandboxException):
                while len(episode.checkpoints) < self.steps:
                    with suppress(CommandExitException):
                        sandbox.commands.run(
                            next_action(episode, self.steps), cwd=FOLDER, timeout=PATIENCE_SECONDS
                        )
                    episode.checkpoints.append(sandbox.create_snapshot().snapshot_id)
            outcome = json.loads(self.call("GET", f"/sandboxes/{sandbox.sandbox_id}/outcome"))
        disturbed = outcome["pausedByNode"] or outcome["vmmUnresponsive"]
        if outcome["platformFault"] or disturbed or outcome["storageStallMs"] > MOST_STALL_MS:
            return False
        if len(episode.checkpoints) < self.steps:
            episode.reward, episode.verdict = 0, f"did not finish ({outcome['reason'] or 'a call failed'})"
            return False
        return True

    def grade(self, image: str, start: str, end: str) -> tuple[float, str]:
        """The agent may have been root, so nothing in its own sandbox is believed."""
        query = {"from": start, "path": f"{FOLDER}/tests"}
        if json.loads(self.call("GET", f"/snapshots/{end}/diff", params=query))["changes"]:
            return 0, "changed the tests"

        drive = {"driveID": "work", "source": {"image": end}, "subPath": FOLDER[1:], "mountPath": "/work"}
        wish = {"templateID": image, "attachedDrives": [drive], "metadata": self.metadata}
        made = json.loads(self.call("POST", "/sandboxes", json=wish | {"allow_internet_access": False}))
        with Sandbox.connect(made["sandboxID"], LIFETIME_SECONDS, request_timeout=PATIENCE_SECONDS) as grader:
            answer = grader.commands.run(
                f"timeout {PATIENCE_SECONDS} {HIDDEN_COMMAND} || true", timeout=0
            ).stdout
        return (1, "passed") if answer.strip() == HIDDEN_ANSWER else (0, "failed")

    def clean_up(self) -> None:
        report = json.loads(self.call("POST", "/jobs/delete", json={"metadata": self.metadata}))
        if report["failed"]:
            raise SystemExit(f"Some of the job is left: {report}")
        print(f"Deleted all of {self.metadata['job']}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Runs one batch of a toy training job.")
    parser.add_argument("images", nargs="*", default=["base"], metavar="IMAGE")
    parser.add_argument("--group", type=int, default=4, help="episodes for each task, up to 20")
    parser.add_argument("--steps", type=int, default=3, help="steps in each episode")
    options = parser.parse_args()
    if not (1 <= options.group <= 20 and options.steps >= 1):
        parser.error("--group must be from 1 to 20, and --steps at least 1")

    job = Job(options.group, options.steps)
    try:
        job.warm(options.images)
        with ThreadPoolExecutor() as threads:
            for episodes in threads.map(job.run_task, options.images):
                for it in episodes:
                    print(
                        f"{it.image} #{it.number}: reward {it.reward}, {it.verdict}; {len(it.checkpoints)} checkpoints"
                    )
    finally:
        job.clean_up()


if __name__ == "__main__":
    main()
