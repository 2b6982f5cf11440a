"""A real OCI registry."""

import contextlib
import json
import shutil
import subprocess

import httpx
import pytest

from . import eventually, free_port


@contextlib.contextmanager
def registry(folder):
    """Yields its address. It keeps its blobs under `folder`."""
    if not shutil.which("docker-registry"):
        pytest.skip("docker-registry is not installed")
    address = f"127.0.0.1:{free_port()}"
    storage = {"filesystem": {"rootdirectory": str(folder / "registry")}}
    config = folder / "registry.yml"
    config.write_text(json.dumps({"version": "0.1", "storage": storage, "http": {"addr": address}}))
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    server = subprocess.Popen(["docker-registry", "serve", config], **quiet)

    def ready():
        assert server.poll() is None
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"http://{address}/v2/", trust_env=False).is_success

    try:
        eventually(ready, "the registry answers")
        yield address
    finally:
        server.kill()
        server.wait()
