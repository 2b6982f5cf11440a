"""A proxy that breaks a real S3 server on demand."""

import contextlib
import http.client
import http.server
import random
import socketserver
import threading
import time

MODES = ["down", "failing", "slow", "lying", "cut short", "answers lost"]


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        mode, is_hit = self.server.mode, self.server.random.random() < 0.5
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if mode == "down":
            raise ConnectionError
        if mode == "failing" and is_hit:
            return self.answer(503, [("Content-Length", "0")], b"")
        if mode == "slow":
            time.sleep(self.server.random.uniform(0.1, 1.5))
        with contextlib.closing(http.client.HTTPConnection(self.server.target, timeout=300)) as real:
            real.request(self.command, self.path, body, dict(self.headers))
            response = real.getresponse()
            content = bytearray(response.read())
        headers = [
            it for it in response.getheaders() if it[0].lower() not in ["transfer-encoding", "connection"]
        ]
        if response.getheader("Content-Length") is None:
            headers.append(("Content-Length", str(len(content))))
        # A listing has no checksum, and is the one answer that aenv must trust.
        is_object = self.command == "GET" and "?" not in self.path and response.status < 300 and content
        if mode == "lying" and is_hit and is_object:
            content[self.server.random.randrange(len(content))] ^= 1
        if mode == "answers lost" and is_hit:
            raise ConnectionError
        if mode == "cut short" and is_hit and content:
            self.answer(response.status, headers, content[: len(content) // 2])
            raise ConnectionError
        return self.answer(response.status, headers, content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    def answer(self, status, headers, content):
        self.send_response_only(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(content)

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()


class Proxy(socketserver.ThreadingTCPServer):
    daemon_threads, request_queue_size = True, 1024
    mode = None


@contextlib.contextmanager
def breakable(url, seed):
    """Yields the proxy. Set its `mode` to one of MODES, and back to None."""
    with Proxy(("127.0.0.1", 0), Handler) as proxy:
        proxy.target, proxy.random = url.removeprefix("http://"), random.Random(seed)
        proxy.url = f"http://127.0.0.1:{proxy.server_address[1]}"
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
