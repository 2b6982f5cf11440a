"""A client that repeats each call until its answer is definite, as a careful trainer does."""

import base64
import json
import time
import uuid

import httpx

from support.node import KEY

AS_ROOT = "Basic " + base64.b64encode(b"root:").decode()


class Ended(Exception):
    """The sandbox is gone."""


class Client:
    def __init__(self, url, patience):
        self.patience = patience
        self.http = httpx.Client(base_url=url, timeout=patience, trust_env=False)

    def persist(self, attempt, what):
        """`attempt` returns None to be made again."""
        deadline, self.last = time.monotonic() + self.patience, None
        while time.monotonic() < deadline:
            try:
                if (result := attempt()) is not None:
                    return result
            except httpx.TimeoutException as error:
                raise AssertionError(f"{what} is stuck") from error
            except httpx.TransportError as error:
                self.last = repr(error)
            time.sleep(0.3)
        raise AssertionError(f"{what} never succeeded: {self.last}")

    def send(self, method, path, also=(), **options):
        response = self.http.request(method, path, **options)
        if response.is_success or response.status_code in also:
            return response
        self.last = response.text
        if "reason" in response.json():
            raise Ended(response.text)
        assert response.status_code == 429 or response.is_server_error, f"{method} {path}: {response.text}"
        return None

    def api(self, method, path, body=None, also=()):
        headers = {"X-API-Key": KEY, "Idempotency-Key": str(uuid.uuid4())}
        return self.persist(
            lambda: self.send(method, path, also, json=body, headers=headers), f"{method} {path}"
        )

    @staticmethod
    def to_envd(member):
        return {"E2b-Sandbox-Id": member.id, "X-Access-Token": member.token, "Authorization": AS_ROOT}

    def write(self, member, path, content):
        headers = self.to_envd(member) | {"Content-Type": "application/octet-stream"}

        def attempt():
            response = self.send(
                "POST", "/files", [500, 507], params={"path": path}, content=content, headers=headers
            )
            assert not response or response.is_success, f"the guest saw an error: {response.text}"
            return response

        self.persist(attempt, f"a write in {member.id}")

    def run(self, member, script):
        """The script must be safe to repeat. Any failure that the guest reports is a broken promise."""
        message = json.dumps({"process": {"cmd": "/bin/sh", "args": ["-ec", script]}}).encode()
        request = b"\0" + len(message).to_bytes(4, "big") + message

        def attempt():
            response = self.send(
                "POST", "/process.Process/Start", content=request, headers=self.to_envd(member)
            )
            body, output, status = response.content if response else b"", b"", None
            while body:
                end = 5 + int.from_bytes(body[1:5], "big")
                event, body = json.loads(body[5:end]).get("event", {}), body[end:]
                output += b"".join(map(base64.b64decode, event.get("data", {}).values()))
                status = event["end"].get("exitCode", 0) if "end" in event else status
            assert not status, f"{member.id}: {script}: status {status}: {output!r}"
            return None if status is None else output.decode()

        return self.persist(attempt, f"a command in {member.id}")
