"""What the EC2 and GCE fakes share: a server, a record of calls, injected faults and a clock."""

import gc
import os
import socket
import threading
import time
import traceback
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

from rayfleet_provider.clouds.rented import RentedCloud
from rayfleet_provider.retry import Retry


class FakeClock:
    """Time that passes only while someone sleeps."""

    def __init__(self):
        self._now = self._start = time.time()
        self._lock = threading.Lock()

    def __call__(self):
        return self._now

    def sleep(self, seconds):
        with self._lock:
            self._now += seconds

    @property
    def elapsed(self):
        return self._now - self._start


def retries_on(clock):
    """Within this context, the clouds' retries wait by this clock."""
    sleep = getattr(clock, "sleep", time.sleep)
    return mock.patch.object(RentedCloud, "retry", Retry(clock=clock, sleep=sleep))


def loopback(block, number):
    return f"127.{block}.{number // 250}.{number % 250 + 1}"


class Refusal(Exception):
    """An error that the service answers with."""

    def __init__(self, status, code, message="The request was refused."):
        super().__init__(message)
        self.status, self.code, self.message = status, code, message


class Dropped(Exception):
    """The connection is closed without an answer."""


@dataclass
class _Fault:
    operation: str  # "*" is every one
    error: Exception
    times: float
    until: float
    after_effect: bool


class FakeService:
    """A context manager that serves, and points this process's clients at itself."""

    def __init__(self, clock=time.time, host="127.0.0.1"):
        self.clock = clock
        self.calls = Counter()
        self.requests = []  # (operation, parameters) of each
        self.crashes = []  # of the fake itself
        self.lock = threading.RLock()
        self.before = {}  # by operation: called outside the lock, so it may hold one request back
        self._faults = []
        self._connections = set()
        self._server = ThreadingHTTPServer((host, 0), _Handler)
        self._server.service = self
        self.url = f"http://{host}:{self._server.server_port}"
        self._exits = ExitStack()

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        self._exits.enter_context(mock.patch.dict(os.environ, self.environment))
        # The clouds' clients load millions of objects, which the collector would walk again and again.
        self._exits.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(100_000)
        return self

    def __exit__(self, *_):
        self._exits.close()
        self._server.shutdown()
        self._server.server_close()
        self.break_connections()
        assert not self.crashes, self.crashes[0]

    def refuse(self, operation, status, code, message="Injected.", *, times=None, seconds=None):
        """Answer with this error, a number of times, for a while, or else until `heal`."""
        self._add(operation, Refusal(status, code, message), times, seconds, after_effect=False)

    def lose_reply(self, operation, times=1):
        """Carry the call out, then close the connection."""
        self._add(operation, Dropped(), times, None, after_effect=True)

    def heal(self):
        self._faults.clear()

    def break_connections(self):
        for connection in list(self._connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def sent(self, operation):
        return [parameters for name, parameters in self.requests if name == operation]

    def perform(self, operation, parameters, effect):
        self.before.get(operation, lambda: None)()
        with self.lock:
            self.calls[operation] += 1
            self.requests.append((operation, parameters))
            self._strike(operation, after_effect=False)
            try:
                return effect()
            finally:
                self._strike(operation, after_effect=True)

    def _add(self, operation, error, times, seconds, after_effect):
        until = self.clock() + seconds if seconds else float("inf")
        self._faults.append(_Fault(operation, error, times or float("inf"), until, after_effect))

    def _strike(self, operation, after_effect):
        for fault in self._faults:
            due = fault.times > 0 and self.clock() < fault.until and fault.after_effect == after_effect
            if due and fault.operation in ("*", operation):
                fault.times -= 1
                raise fault.error


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.service._connections.add(self.connection)
        with suppress(ConnectionError):
            super().handle()
        self.server.service._connections.discard(self.connection)

    def _answer(self):
        service = self.server.service
        body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
        try:
            status, content_type, reply = service.answer(self.command, self.path, self.headers, body)
        except Dropped:
            self.close_connection = True
            return
        except Exception:
            service.crashes.append(traceback.format_exc())
            status, content_type, reply = 418, "text/plain", b"the fake crashed"
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = _answer

    def log_message(self, *_):
        pass
