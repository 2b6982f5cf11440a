"""The server that E2B's code interpreter clients call, on port 49999 of a sandbox.

It starts to listen only when Python's default context is ready, so a template is captured with that warm.
"""

import base64
import contextlib
import json
import os
import select
import socket
import struct
import threading
from http import HTTPStatus
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from contexts import Context, UnknownLanguage, Variables, language_named

PORT = 49999
ENVD_PORT = 49983
HOME = os.getcwd()

contexts: dict[str, Context] = {}
# By language.
defaults: dict[str, Context] = {}
creating = threading.RLock()
# By envd's token, which each sandbox has its own of.
known_variables: dict[str, Variables] = {}


class Refusal(Exception):
    pass


def create(language: str, cwd: str) -> Context:
    context = Context(language, cwd)
    contexts[context.id] = context
    return context


def default(language: str) -> Context:
    with creating:
        if language not in defaults or defaults[language].id not in contexts:
            defaults[language] = create(language, HOME)
        return defaults[language]


def find(context_id: str) -> Context:
    if context_id not in contexts:
        raise Refusal(HTTPStatus.NOT_FOUND, f"context {context_id} not found")
    return contexts[context_id]


def sandbox_variables(token: str | None) -> Variables:
    """This process is older than its sandbox, so it has envd run a command to learn that one's variables."""
    if token and token not in known_variables:
        start = json.dumps(
            {"process": {"cmd": "cat", "args": ["/proc/self/environ"]}, "stdin": False}
        ).encode()
        headers = {"Content-Type": "application/connect+json", "X-Access-Token": token}
        with contextlib.closing(HTTPConnection("127.0.0.1", ENVD_PORT)) as envd:
            envd.request("POST", "/process.Process/Start", struct.pack(">BI", 0, len(start)) + start, headers)
            response, output = envd.getresponse(), b""
            while response.status == HTTPStatus.OK and (header := response.read(5)):
                event = json.loads(response.read(struct.unpack(">BI", header)[1])).get("event", {})
                output += base64.b64decode(event.get("data", {}).get("stdout", ""))
        if not output:
            raise Refusal(HTTPStatus.UNAUTHORIZED, "the access token is wrong")
        pairs = (os.fsdecode(pair).partition("=") for pair in output.split(b"\0") if pair)
        # The login shell that started this has added to PATH.
        own = os.environ.get("PATH", "")
        known_variables[token] = {
            name: value for name, _, value in pairs if name != "PATH" or value not in own
        }
    return known_variables.get(token or "", {})


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_any(self) -> None:
        try:
            self.route(self.read_body())
        except Refusal as refusal:
            self.reply(*refusal.args)
        except (UnknownLanguage, ValueError, KeyError, NotADirectoryError, FileNotFoundError) as error:
            self.reply(HTTPStatus.BAD_REQUEST, f"{type(error).__name__}: {error}")

    do_GET = do_POST = do_DELETE = handle_any

    def route(self, body: dict[str, Any]) -> None:
        match self.command, *self.path.partition("?")[0].strip("/").split("/"):
            case "GET", "health":
                self.reply(HTTPStatus.OK, "OK")
            case "POST", "execute":
                self.execute(body)
            case "GET", "contexts":
                self.reply(HTTPStatus.OK, [context.describe() for context in list(contexts.values())])
            case "POST", "contexts":
                context = create(
                    language_named(body.get("language")), os.path.join(HOME, body.get("cwd") or HOME)
                )
                self.reply(HTTPStatus.OK, context.describe())
            case "POST", "contexts", context_id, "restart":
                find(context_id).restart()
                self.reply(HTTPStatus.OK, None)
            case "DELETE", "contexts", context_id:
                contexts.pop(find(context_id).id).close()
                self.reply(HTTPStatus.OK, None)
            case _:
                raise Refusal(HTTPStatus.NOT_FOUND, f"no route {self.command} {self.path}")

    def execute(self, body: dict[str, Any]) -> None:
        code, variables = str(body["code"]), sandbox_variables(self.headers["X-Access-Token"])
        context = (
            find(body["context_id"])
            if body.get("context_id")
            else default(language_named(body.get("language")))
        )
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", "application/x-ndjson")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for event in context.execute(code, variables, body.get("env_vars") or {}, self.is_client_gone):
            self.send_chunk(json.dumps(event).encode() + b"\n")
        self.send_chunk(b"")

    def send_chunk(self, data: bytes) -> None:
        try:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
        except OSError:
            self.close_connection = True

    def is_client_gone(self) -> bool:
        try:
            return bool(select.select([self.connection], [], [], 0)[0]) and not self.connection.recv(
                1, socket.MSG_PEEK
            )
        except OSError:
            return True

    def read_body(self) -> dict[str, Any]:
        text = self.rfile.read(int(self.headers["Content-Length"] or 0))
        if self.headers["Transfer-Encoding"] == "chunked":
            while size := int(self.rfile.readline().partition(b";")[0], 16):
                text += self.rfile.read(size + 2)[:-2]
            self.rfile.readline()
        body = json.loads(text or "{}")
        if not isinstance(body, dict):
            raise Refusal(HTTPStatus.BAD_REQUEST, "the body is not a JSON object")
        return body

    def reply(self, status: HTTPStatus, value: object) -> None:
        text = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text)

    def log_request(self, code: int | str = "-", size: int | str = "-") -> None:
        pass


if __name__ == "__main__":
    default("python")
    ThreadingHTTPServer(("0.0.0.0", PORT), Handler).serve_forever()
