"""What goes wrong."""

import collections
import contextlib
import os
import random
import signal
import subprocess
import time

from support.disk import filled

from .store import MODES


class Injector:
    def __init__(self, node, disk, store, seed, stall_seconds):
        self.node, self.disk, self.store, self.stall_seconds = node, disk, store, stall_seconds
        self.random, self.done, self.collector = random.Random(seed), collections.Counter(), None
        self.deck, self.vmms_hit = [], 0

    def step(self):
        # From a deck, so that even a short run has each kind.
        if not self.deck:
            self.deck = [self.kill_server, self.kill_blockd, self.kill_vmm, self.fill_disk, self.break_store]
            if self.done:
                self.deck += [
                    self.kill_server,
                    self.kill_blockd,
                    self.upgrade_blockd,
                    self.kill_both,
                    self.break_store,
                ]
                self.deck += [
                    self.break_store,
                    self.kill_in_outage,
                    self.random.choice([self.hang_vmm, self.long_outage]),
                ]
            self.random.shuffle(self.deck)
        fault = self.deck.pop()
        print(time.strftime("%X"), fault.__name__, flush=True)
        self.collect()
        fault()
        self.done[fault.__name__] += 1

    def collect(self):
        """Keeps a collection going. It may fail, but must do no harm."""
        if not self.collector or self.collector.poll() is not None:
            command = [self.node.program("aenv-image"), "gc"]
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            self.collector = subprocess.Popen(command, env=self.node.env, **quiet)

    def finish(self):
        if self.collector:
            self.collector.wait(timeout=900)

    def linger(self, most):
        time.sleep(self.random.uniform(0.2, most))

    def send(self, number, pids):
        with contextlib.suppress(ProcessLookupError, IndexError):
            os.kill(self.random.choice(sorted(pids)), number)

    def kill_server(self):
        self.node.kill_server()
        self.linger(1)
        self.node.start()

    def kill_blockd(self, number=signal.SIGKILL):
        self.send(number, [pid for pid, name in self.node.processes().items() if name == "aenv-blockd"])

    def upgrade_blockd(self):
        self.kill_blockd(signal.SIGTERM)

    def kill_both(self):
        self.node.kill_server()
        self.kill_blockd()
        self.linger(1)
        self.node.start()

    def kill_vmm(self, number=signal.SIGKILL):
        self.vmms_hit += 1
        self.send(number, self.node.vmms())

    def hang_vmm(self):
        self.kill_vmm(signal.SIGSTOP)

    def fill_disk(self):
        with filled(self.disk):
            self.linger(4)

    @contextlib.contextmanager
    def broken(self, mode):
        # Or nothing would be read from it.
        self.node.run("aenv-cache", "evict", "--all", check=False)
        self.store.mode = mode
        yield
        self.store.mode = None

    def break_store(self):
        with self.broken(self.random.choice(MODES)):
            self.linger(5)

    def kill_in_outage(self):
        with self.broken("down"):
            self.linger(1)
            self.kill_blockd()
            self.linger(3)

    def long_outage(self):
        with self.broken("down"):
            time.sleep(self.stall_seconds + 5)
