"""A replica that listens on $PORT. It needs only the standard library, as the tests start dozens."""

import json
import os
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

NAME = os.environ.get("VERSION", "one")


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.rfile.read(int(self.headers.get("content-length", 0)))
        url = urlsplit(self.path)
        if url.path == "/health":
            self.answer(503 if "BROKEN" in os.environ else 200, b"")
        elif url.path == "/events":
            self.stream_until_hung_up_on()
        else:
            if url.path == "/sleep":
                time.sleep(float(parse_qs(url.query)["seconds"][0]))
            self.answer(200, json.dumps(self.about()).encode())

    def do_OPTIONS(self):
        self.answer(204, b"")

    def do_POST(self):
        self.do_GET()

    def about(self):
        return {
            "name": NAME,
            "replica": os.environ.get("RAYFLEET_ACTION_ID"),
            "path": self.path,
            "prefix": os.environ.get("RAYFLEET_PATH_PREFIX"),
            "pid": os.getpid(),
            "headers": {name.lower(): value for name, value in self.headers.items()},
        }

    def answer(self, status, body):
        self.send_response(status)
        if origin := os.environ.get("ALLOWED_ORIGIN"):
            self.send_header("access-control-allow-origin", origin)
            self.send_header("access-control-allow-headers", "authorization")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def stream_until_hung_up_on(self):
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.send_header("connection", "close")
        self.end_headers()
        self.wfile.write(b"data: first\n\n")
        self.rfile.read()

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, *_):
        pass  # a client that hangs up would put a traceback in the replica's log


if __name__ == "__main__":
    with Server(("127.0.0.1", int(os.environ["PORT"])), Handler) as server:
        print(f"serving {NAME}", flush=True)
        server.serve_forever()
