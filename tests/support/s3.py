"""A real S3 server."""

import contextlib
import os
import shutil
import subprocess
import tempfile

import httpx
import pytest

from . import ROOT, eventually, free_port


@contextlib.contextmanager
def minio():
    """Yields the settings for a bucket that does not exist yet."""
    program = shutil.which("minio") or shutil.which("minio", path=ROOT / "target/tools/bin")
    if not program:
        pytest.skip("there is no S3 server: minio is not installed")
    address, user, password = f"127.0.0.1:{free_port()}", "tester", "not-a-secret"
    with tempfile.TemporaryDirectory(prefix="aenv-minio-", dir="/var/tmp") as folder:
        env = {
            "PATH": os.environ["PATH"],
            "HOME": folder,
            "MINIO_ROOT_USER": user,
            "MINIO_ROOT_PASSWORD": password,
            "MINIO_BROWSER": "off",
            "MINIO_UPDATE": "off",
            "MINIO_CALLHOME_ENABLE": "off",
            # Otherwise it refuses a folder on the system's own disk.
            "MINIO_CI_CD": "on",
        }
        command = [program, "server", "--quiet", "--address", address, f"{folder}/data"]
        server = subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL)

        def ready():
            assert server.poll() is None
            with contextlib.suppress(httpx.TransportError):
                return httpx.get(f"http://{address}/minio/health/cluster", trust_env=False).is_success

        try:
            eventually(ready, "MinIO answers")
            yield {
                "AENV_STORE": "s3://sandboxes/some/prefix",
                "AWS_ENDPOINT_URL": f"http://{address}",
                "AWS_ACCESS_KEY_ID": user,
                "AWS_SECRET_ACCESS_KEY": password,
                "AWS_REGION": "us-east-1",
            }
        finally:
            server.kill()
            server.wait()


def request(settings, method, target):
    """A signed request, for what aenv itself never asks."""
    login = f"{settings['AWS_ACCESS_KEY_ID']}:{settings['AWS_SECRET_ACCESS_KEY']}"
    command = [
        "curl",
        "-sf",
        "--noproxy",
        "*",
        "--aws-sigv4",
        f"aws:amz:{settings['AWS_REGION']}:s3",
        "-u",
        login,
    ]
    command += [
        "-H",
        "x-amz-content-sha256: UNSIGNED-PAYLOAD",
        "-X",
        method,
        settings["AWS_ENDPOINT_URL"] + target,
    ]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout
