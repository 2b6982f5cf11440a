"""A context is one Jupyter kernel. This turns its messages into the events that E2B's clients read."""

import queue
import re
import shlex
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import KernelManager

Event = dict[str, Any]
Variables = dict[str, str]

FORMATS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
    "application/vnd.e2b.data+json": "data",
    "application/vnd.e2b.chart+json": "chart",
}
ALIASES = {"py": "python", "js": "javascript", "ts": "typescript", "sh": "bash"}
START_PATIENCE = 600
POLL_INTERVAL = 0.2
INSTALL_FORMATS = (
    f"__import__('runpy').run_path({str(Path(__file__).with_name('formats.py'))!r})['install']()"
)
RESEED = "__import__('random').seed(); __import__('numpy').random.seed()"


class UnknownLanguage(Exception):
    pass


def language_named(name: str | None) -> str:
    name = (name or "python").strip().lower()
    return ALIASES.get(name, name)


def kernel_for(language: str) -> str:
    specs = KernelSpecManager().get_all_specs()
    kernels: Variables = {found["spec"]["language"].lower(): name for name, found in specs.items()}
    if language not in kernels:
        raise UnknownLanguage(
            f"this template has no Jupyter kernel for {language}, only for {', '.join(kernels)}"
        )
    return kernels[language]


class Context:
    def __init__(self, language: str, cwd: str) -> None:
        self.id, self.language, self.cwd = str(uuid.uuid4()), language, cwd
        self.lock = threading.Lock()
        sockets = f"/dev/shm/kernel-{self.id}"
        self.manager = KernelManager(kernel_name=kernel_for(language), transport="ipc", ip=sockets)
        self.manager.start_kernel(cwd=cwd)
        self.client = self.manager.client()
        self.client.start_channels(hb=False, stdin=False)
        self.prepare()

    def describe(self) -> Event:
        return {"id": self.id, "language": self.language, "cwd": self.cwd}

    def prepare(self) -> None:
        self.client.wait_for_ready(timeout=START_PATIENCE)
        self.variables: Variables = {}
        self.is_used = False
        if self.language == "python":
            self.quietly(INSTALL_FORMATS)

    def restart(self) -> None:
        self.manager.signal_kernel(9)
        with self.lock:
            self.revive()

    def revive(self) -> None:
        self.manager.restart_kernel(now=True)
        self.prepare()

    def close(self) -> None:
        self.manager.shutdown_kernel(now=True)
        with self.lock:
            self.client.stop_channels()

    def execute(
        self, code: str, lasting: Variables, passing: Variables, is_gone: Callable[[], bool]
    ) -> Iterator[Event]:
        """`lasting` variables are the sandbox's, and `passing` ones are for this code alone."""
        with self.lock:
            if not self.manager.is_alive():
                self.revive()
            # Every sandbox of a template starts with the same kernel, and so with the same random numbers.
            if not self.is_used and self.language == "python":
                self.quietly(RESEED)
            self.is_used = True
            self.assign({name: value for name, value in lasting.items() if self.variables.get(name) != value})
            self.variables = lasting
            self.assign(passing, saving=True)
            try:
                yield from self.events(
                    self.client.execute(code, allow_stdin=False, stop_on_error=False), is_gone
                )
            finally:
                self.restore(passing)

    def assign(self, values: Variables, saving: bool = False) -> None:
        if values and self.language == "python":
            save = f"__saved = {{n: __import__('os').environ.get(n) for n in {list(values)!r}}}\n"
            self.quietly((save if saving else "") + f"__import__('os').environ.update({values!r})")
        elif values and self.language == "bash":
            values = {name: value for name, value in values.items() if name.isidentifier()}
            save = f"__saved=$(declare -p {' '.join(values)} 2>/dev/null); "
            exports = (f"export {name}={shlex.quote(value)}" for name, value in values.items())
            self.quietly((save if saving else "") + "; ".join(exports))

    def restore(self, values: Variables) -> None:
        if values and self.language == "python":
            self.quietly(
                "[__import__('os').environ.pop(n, None) if v is None else __import__('os').environ.update({n: v})"
                " for n, v in globals().pop('__saved', {}).items()]"
            )
        elif values and self.language == "bash":
            self.quietly(
                f'unset {" ".join(filter(str.isidentifier, values))}; eval "$__saved"; unset __saved'
            )

    def quietly(self, code: str) -> None:
        for event in self.events(self.client.execute(code, silent=True, store_history=False), lambda: False):
            if event["type"] == "error":
                print(event["traceback"], flush=True)

    def events(self, request: str, is_gone: Callable[[], bool]) -> Iterator[Event]:
        """Code whose client has left is interrupted."""
        is_interrupted = False
        while True:
            if not is_interrupted and is_gone():
                is_interrupted = True
                self.manager.interrupt_kernel()
            try:
                message = self.client.get_iopub_msg(timeout=POLL_INTERVAL)
            except queue.Empty:
                if self.manager.is_alive():
                    continue
                value = "the kernel ended, perhaps for want of memory; the next code gets a new one"
                yield {"type": "error", "name": "KernelDied", "value": value, "traceback": ""}
                return
            if message["parent_header"].get("msg_id") != request:
                continue
            if message["content"].get("execution_state") == "idle":
                break
            if event := event_of(message["msg_type"], message["content"]):
                yield event
        # The replies say nothing new, but would pile up.
        while self.client.shell_channel.msg_ready():
            self.client.get_shell_msg()


def event_of(kind: str, content: Event) -> Event | None:
    match kind:
        case "stream":
            return {"type": content["name"], "text": content["text"], "timestamp": time.time_ns()}
        case "execute_input":
            return {"type": "number_of_executions", "execution_count": content["execution_count"]}
        case "error":
            traceback = re.sub(r"\x1b\[[0-9;]*m", "", "\n".join(content["traceback"]))
            return {
                "type": "error",
                "name": content["ename"],
                "value": content["evalue"],
                "traceback": traceback,
            }
        case "execute_result" | "display_data":
            data = content["data"]
            result = {FORMATS[name]: value for name, value in data.items() if name in FORMATS}
            result["extra"] = {name: value for name, value in data.items() if name not in FORMATS}
            # As on E2B, a string comes without its quotes.
            if quoted := re.fullmatch(r"""(['"])(.*)\1""", result.get("text", "")):
                result["text"] = quoted[2]
            return {"type": "result", "is_main_result": kind == "execute_result", **result}
    return None
