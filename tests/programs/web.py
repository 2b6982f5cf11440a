"""Servers for a guest: HTTP on 8001, on loopback's 8002 and with TLS on 8443, and a TCP echo on loopback's 8007."""

import base64
import hashlib
import http.server
import json
import socketserver
import ssl
import subprocess
import threading
from pathlib import Path

go_on = threading.Event()
progress = {"sent": 0}


class Web(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def begin(self, status, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()

    def do_GET(self):
        if self.headers["Upgrade"]:
            return self.web_socket()
        if self.path == "/events":
            self.begin(200, Content_Type="text/event-stream", Connection="close")
            self.wfile.write(b"data: first\n\n")
            go_on.wait()
            return self.wfile.write(b"data: second\n\n")
        if self.path == "/flood":
            self.begin(200, Content_Length=1 << 40)
            while True:
                progress["sent"] += self.wfile.write(bytes(1 << 16))
        if self.path == "/go-on":
            go_on.set()
        body = self.rfile.read(int(self.headers["Content-Length"] or 0)).decode()
        headers = {name.lower(): value for name, value in self.headers.items()}
        answer = json.dumps({"path": self.path, "headers": headers, "body": body, **progress}).encode()
        self.begin(404 if self.path == "/missing" else 200, Content_Length=len(answer))
        return self.wfile.write(answer)

    do_POST = do_GET

    def web_socket(self):
        """Answers short text messages with their reverse."""
        proof = hashlib.sha1(
            f"{self.headers['Sec-WebSocket-Key']}258EAFA5-E914-47DA-95CA-C5AB0DC85B11".encode()
        )
        accept = base64.b64encode(proof.digest()).decode()
        self.begin(101, Upgrade="websocket", Connection="Upgrade", Sec_WebSocket_Accept=accept)
        self.close_connection = True
        while (head := self.rfile.read(6))[:1] == b"\x81":
            text = bytes(byte ^ head[2 + at % 4] for at, byte in enumerate(self.rfile.read(head[1] & 127)))
            self.wfile.write(bytes([0x81, len(text)]) + text[::-1])
        self.wfile.write(b"\x88\0")


class Echo(socketserver.StreamRequestHandler):
    def handle(self):
        self.wfile.write(b"hello " + self.rfile.read())


make = (
    "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=x -keyout key -out cert"
)
subprocess.run(make.split(), check=True)
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("cert", "key")
servers = [http.server.ThreadingHTTPServer(it, Web) for it in [("", 8443), ("", 8001), ("127.0.0.1", 8002)]]
servers[0].socket = context.wrap_socket(servers[0].socket, server_side=True)
for server in [*servers, socketserver.ThreadingTCPServer(("127.0.0.1", 8007), Echo)]:
    threading.Thread(target=server.serve_forever).start()
Path("ready").touch()
# Once the main thread has ended, Python starts no other.
threading.Event().wait()
