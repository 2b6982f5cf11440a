"""Workers at their work, with faults in between. The AENV_CHAOS_* variables say how many of each."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

SEED = os.environ.get("AENV_CHAOS_SEED", "1")
OPERATIONS = int(os.environ.get("AENV_CHAOS_OPERATIONS", "50"))
FAULTS = int(os.environ.get("AENV_CHAOS_FAULTS", "5"))
SECONDS = int(os.environ.get("AENV_CHAOS_SECONDS", "1800"))


def play(workers, injector):
    stop, deadline = threading.Event(), time.monotonic() + SECONDS

    def operations():
        return sum(sum(list(worker.done.values())) for worker in workers)

    def work(worker):
        try:
            while not stop.is_set():
                worker.step()
        finally:
            stop.set()

    with ThreadPoolExecutor(len(workers)) as pool:
        running = [pool.submit(work, worker) for worker in workers]
        try:
            for number in range(1, FAULTS + 2):
                # A few calls get through between two faults, however long the first one took.
                due = max(OPERATIONS * number // (FAULTS + 1), operations() + 2)
                while operations() < due and not stop.wait(injector.random.uniform(0.05, 0.5)):
                    assert time.monotonic() < deadline, f"only {operations()} operations in {SECONDS} seconds"
                if number <= FAULTS and not stop.is_set():
                    injector.step()
        finally:
            stop.set()
    for worker in running:
        worker.result()
