"""All that guests find outside: DNS, and on every address HTTP, HTTPS and an echo.

Arguments: the names' addresses as JSON, and a file with a certificate and its key.
"""

import http.server
import json
import os
import socket
import socketserver
import ssl
import sys
import threading

NAMES = json.loads(sys.argv[1])


class Web(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        answer = f"{self.connection.getsockname()[0]} saw {self.client_address[0]}".encode()
        self.send_response(200)
        self.send_header("Content-Length", len(answer))
        self.end_headers()
        self.wfile.write(answer)

    def log_message(self, *_):
        pass


class Echo(socketserver.StreamRequestHandler):
    def handle(self):
        for line in self.rfile:
            self.wfile.write(line)


class Dns(socketserver.BaseRequestHandler):
    def handle(self):
        query, server = self.request
        at, labels = 12, []
        while length := query[at]:
            labels.append(query[at + 1 : at + 1 + length].decode())
            at += 1 + length
        address = NAMES.get(".".join(labels))
        record = b""
        if address and query[at + 1 : at + 3] == b"\0\1":
            record = b"\xc0\x0c\0\1\0\1\0\0\0\0\0\4" + socket.inet_aton(address)
        head = query[:2] + bytes([0x81, 0x80 if address else 0x83, 0, 1, 0, bool(record), 0, 0, 0, 0])
        server.sendto(head + query[12 : at + 5] + record, self.client_address)


servers = [
    http.server.ThreadingHTTPServer(("", port), Web, bind_and_activate=False) for port in [443, 80, 8080]
]
for server in servers:
    # Its own way to bind looks its name up.
    socketserver.TCPServer.server_bind(server)
    server.server_activate()
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain(sys.argv[2])
servers[0].socket = context.wrap_socket(servers[0].socket, server_side=True, do_handshake_on_connect=False)
servers.append(socketserver.ThreadingTCPServer(("", 7), Echo))
if NAMES:
    servers.append(socketserver.UDPServer((NAMES["dns.test"], 53), Dns))
for server in servers:
    threading.Thread(target=server.serve_forever, daemon=True).start()
print("ready", flush=True)
sys.stdin.read()
os._exit(0)
