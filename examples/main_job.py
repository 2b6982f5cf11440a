"""Start, pause, resume and fork a sandbox with E2B's own SDK.

    export E2B_API_URL=http://127.0.0.1:8000 E2B_SANDBOX_URL=http://127.0.0.1:8000 E2B_API_KEY=any
    python examples/main_job.py [TEMPLATE]

The template needs python3. `make demo` runs this against a server of its own.
"""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from e2b import Sandbox

Step = Callable[[str], AbstractContextManager[None]]

# Keeps a secret and a count in memory alone, and tells both to whoever connects.
COUNTER = """
import os, socket, threading, time

secret, count = os.urandom(8).hex(), 0

def tick():
    global count
    while True:
        count += 1
        time.sleep(0.1)

threading.Thread(target=tick, daemon=True).start()
server = socket.create_server(("127.0.0.1", 7000))
while True:
    with server.accept()[0] as client:
        client.sendall(f"{secret} {count}".encode())
"""


def ask_counter(sandbox: Sandbox) -> tuple[str, int]:
    command = "until cat </dev/tcp/127.0.0.1/7000; do sleep 0.2; done 2>/dev/null"
    secret, count = sandbox.commands.run(command, timeout=600).stdout.split()
    return secret, int(count)


def expect(condition: bool, claim: str) -> None:
    if not condition:
        raise SystemExit(f"It is not true that {claim}.")


def say(text: str) -> None:
    print("    " + text.rstrip(), flush=True)


def run(template: str, step: Step) -> None:
    with ExitStack() as on_failure:
        with step(f"Create a sandbox from {template}"):
            sandbox = Sandbox.create(template)
            on_failure.callback(sandbox.kill)

        with step("Run Python and stream its output"):
            script = "import platform; print('hello from Python', platform.python_version())"
            sandbox.commands.run(f'python3 -c "{script}"', on_stdout=say)

        with step("Write files and start a counter"):
            sandbox.files.write("/tmp/notes.txt", "shared past")
            sandbox.files.write("/tmp/counter.py", COUNTER)
            sandbox.commands.run("python3 /tmp/counter.py", background=True, timeout=0).disconnect()
            secret, before = ask_counter(sandbox)
            say(f"the counter {secret} is at {before}")

        with step("Pause"):
            sandbox.pause()

        with step("Resume"):
            sandbox = Sandbox.connect(sandbox.sandbox_id)

        with step("Read the file and the counter"):
            expect(sandbox.files.read("/tmp/notes.txt") == "shared past", "the file came back")
            time.sleep(0.3)
            same, after = ask_counter(sandbox)
            expect(same == secret and after > before, "the same process is still counting")
            say(f"the counter {same} is at {after}")

        with step("Fork three children"):
            children = []
            for child in sandbox.fork(count=3):
                if isinstance(child, Exception):
                    raise child
                on_failure.callback(child.kill)
                children.append(child)

        with step("Let them differ"):
            for number, child in enumerate(children):
                child.commands.run(f"printf ', future {number}' >>/tmp/notes.txt")
            for number, child in enumerate(children):
                notes, (same, count) = child.files.read("/tmp/notes.txt"), ask_counter(child)
                expect(notes == f"shared past, future {number}", "each child has a disk of its own")
                expect(same == secret and count >= after, "each child has the counter")
                say(f"{child.sandbox_id}: {notes!r}, the counter {same} is at {count}")
            expect(sandbox.files.read("/tmp/notes.txt") == "shared past", "the parent is unchanged")

        with step("Kill all four"):
            expect(all(each.kill() for each in [sandbox, *children]), "all four were running")
        on_failure.pop_all()


@contextmanager
def timed(title: str) -> Iterator[None]:
    print(title, flush=True)
    started = time.monotonic()
    yield
    say(f"{time.monotonic() - started:.2f} s")


if __name__ == "__main__":
    run(sys.argv[1] if len(sys.argv) > 1 else "base", timed)
