"""What tests of URL inputs share: the head's part alone, and a web server with one file."""

import hashlib
import re
import threading
from contextlib import suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from rayfleet.errors import NotFound
from rayfleet.specs.settings import FleetSettings
from rayfleet_actors.head.artifacts.sources import Sources
from rayfleet_actors.protocol.calls import Caller, answer
from rayfleet_actors.protocol.messages import Head


def sources_of(storage=None):
    """Make the head's part for URLs, with no scheduler behind it."""

    def no_action(id):
        raise NotFound(f"There is no action {id!r}.")

    config = SimpleNamespace(cluster="test", settings=FleetSettings.parse({"storage": storage}))
    return Sources(config, lambda names: {}, no_action)


def head_with(sources):
    """Call it as an agent does, so that only what the protocol carries arrives."""
    return Caller(Head, partial(answer, Head, sources))


class Site(ThreadingHTTPServer):
    """Serves one file at /file. Like a link that is signed for GET, it refuses HEAD."""

    def __init__(self, content, *, has_ranges=True, has_version=True):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.content = content
        self.has_ranges = has_ranges
        self.has_version = has_version
        self.breaks = []  # each ends one answer after that many bytes
        self.silent_from = None  # a request for this offset, or a later one, gets no answer
        self.sent = 0
        self.requests = 0
        self.lock = threading.Lock()
        self.closed = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.closed.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_error(403)

    def do_GET(self):
        site = self.server
        site.requests += 1
        path = self.path.partition("?")[0]
        if path != "/file":
            self.send_error(int(path[1:]) if path[1:].isdecimal() else 404)
            return
        span = site.has_ranges and re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        first = int(span[1]) if span else 0
        if site.silent_from is not None and first >= site.silent_from:
            site.closed.wait()
            return
        part = site.content[first : int(span[2]) + 1 if span and span[2] else None]
        self.send_response(206 if span else 200)
        self.send_header("Content-Length", str(len(part)))
        if span:
            self.send_header("Content-Range", f"bytes {first}-{first + len(part) - 1}/{len(site.content)}")
        if site.has_version:
            self.send_header("ETag", f'"{hashlib.md5(site.content).hexdigest()}"')
        self.end_headers()
        with site.lock:
            if site.breaks and len(part) > site.breaks[0]:
                part = part[: site.breaks.pop(0)]
            site.sent += len(part)
        with suppress(ConnectionError):
            self.wfile.write(part)

    def log_message(self, *arguments):
        pass
