"""Debian's Docker registry on loopback, which lets in one user, and a proxy that makes it fail."""

import socket
import struct
import subprocess
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from shutil import which

import httpx
import yaml

from rigs.agent import free_port
from rigs.needs import need
from rigs.waiting import until

USER, PASSWORD = "ci", "two words"
_HASH = "$2b$04$Oy0uYwOrjwK3xj8Y/zkaJOyOLJazMaunJ/uu5BVlbWBYf5sdzE7Ae"


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def registry(folder):
    """Yields its address."""
    need(which("docker-registry"), "apt-get install docker-registry")
    port = free_port()
    (folder / "users").write_text(f"{USER}:{_HASH}\n")
    settings = {
        "version": 0.1,
        "storage": {"inmemory": {}},
        "http": {"addr": f"127.0.0.1:{port}"},
        "auth": {"htpasswd": {"realm": "test", "path": str(folder / "users")}},
    }
    (folder / "registry.yaml").write_text(yaml.safe_dump(settings))
    command = ["docker-registry", "serve", folder / "registry.yaml"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            until(lambda: _listens(port), "the registry")
            yield f"127.0.0.1:{port}"
        finally:
            server.kill()


_TLS_HELLO = b"\x16"
_TOO_MANY = b'{"errors": [{"code": "TOOMANYREQUESTS", "message": "You have reached your pull limit."}]}'


class _Forwarder(BaseHTTPRequestHandler):
    def handle(self):
        with suppress(OSError):
            if self.rfile.peek(1).startswith(_TLS_HELLO):  # Docker tries TLS first, and reads this as a no
                self.wfile.write(b"HTTP/1.1 400 Bad Request\r\n\r\n")
            else:
                super().handle()

    def forward(self):
        proxy = self.server
        fault = proxy.fault(self)
        if fault:
            proxy.faults += 1
        if fault == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.rfile.close()
            self.connection.close()
        elif fault == 429:
            self._answer(429, {"Content-Type": "application/json"}, _TOO_MANY)
        elif isinstance(fault, int):
            self._answer(fault, {"Content-Type": "text/html"}, b"<html>Sorry</html>")
        else:
            headers = httpx.Headers(self.headers.items())
            if proxy.is_public:
                headers.pop("Authorization", None)
            login = (USER, PASSWORD) if proxy.is_public else None
            answer = proxy.upstream.request(self.command, self.path, headers=headers, auth=login)
            sent = len(answer.content) // 2 if fault == "stall" else None
            self._answer(answer.status_code, answer.headers, answer.content[:sent])
            if fault == "stall":
                self.rfile.read()  # until Docker hangs up

    do_GET = do_HEAD = forward

    def _answer(self, status, headers, body):
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")


@contextmanager
def faulty_proxy(address):
    """Yields a proxy for pulls from a registry, at its own `address`.

    Set its `fault` to a function of the request that gives a status, "reset", "stall" (halfway) or None.
    `faults` counts them. With `is_public`, it asks nobody to log in.
    """
    with (
        httpx.Client(base_url=f"http://{address}", trust_env=False, verify=False) as upstream,
        ThreadingHTTPServer(("127.0.0.1", 0), _Forwarder) as proxy,
    ):
        proxy.upstream, proxy.address = upstream, f"127.0.0.1:{proxy.server_port}"
        proxy.fault, proxy.faults, proxy.is_public = lambda _: None, 0, False
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
