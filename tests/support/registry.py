"""A real OCI registry."""

import contextlib
import json
import shutil
import subprocess

import httpx
import pytest

from . import eventually, free_port

LOGIN = ("_json_key", "secret")
HTPASSWD = "_json_key:$2b$04$pEMaZcVe3INPMB6NJrw9puw3xT5cOdy9aCGYkliTRAUaOU9mmQ.be\n"


@contextlib.contextmanager
def registry(folder, private=False):
    """Yields its address. It keeps its blobs under `folder`. A private one asks for `LOGIN`."""
    if not shutil.which("docker-registry"):
        pytest.skip("docker-registry is not installed")
    address = f"127.0.0.1:{free_port()}"
    storage = {"filesystem": {"rootdirectory": str(folder / "registry")}}
    config = folder / "registry.yml"
    settings = {"version": "0.1", "storage": storage, "http": {"addr": address}}
    if private:
        (folder / "htpasswd").write_text(HTPASSWD)
        settings["auth"] = {"htpasswd": {"realm": "tests", "path": str(folder / "htpasswd")}}
    config.write_text(json.dumps(settings))
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    server = subprocess.Popen(["docker-registry", "serve", config], **quiet)

    def ready():
        assert server.poll() is None
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"http://{address}/v2/", auth=LOGIN, trust_env=False).is_success

    try:
        eventually(ready, "the registry answers")
        yield address
    finally:
        server.kill()
        server.wait()
