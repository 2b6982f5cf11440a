"""The least that it takes to run a command, so that aenv and the bare VMM have the same client."""

import base64
import http.client
import json

PATIENCE_SECONDS = 3600


def run(connection: http.client.HTTPConnection, headers: dict[str, str], script: str) -> str:
    """Runs a script as root and closes the connection. Returns its output; a failure ends the benchmark."""
    message = json.dumps({"process": {"cmd": "/bin/sh", "args": ["-ec", script]}}).encode()
    headers = headers | {"Authorization": "Basic " + base64.b64encode(b"root:").decode()}
    connection.request(
        "POST", "/process.Process/Start", b"\0" + len(message).to_bytes(4, "big") + message, headers
    )
    response = connection.getresponse()
    body, output, status = response.read(), b"", None
    connection.close()
    if response.status != 200:
        raise RuntimeError(f"{script}: {response.status} {body!r}")
    while body:
        end = 5 + int.from_bytes(body[1:5], "big")
        event, body = json.loads(body[5:end]).get("event", {}), body[end:]
        output += b"".join(map(base64.b64decode, event.get("data", {}).values()))
        status = event.get("end", {}).get("exitCode", status)
    if status != 0:
        raise RuntimeError(f"{script}: status {status}: {output!r}")
    return output.decode()
