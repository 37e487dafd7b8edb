"""Where attempts report progress and ask for checkpoints: HTTP on a socket file, which containers mount."""

import asyncio
import hmac
import json
import os
import socket
from collections.abc import Awaitable, Callable
from concurrent.futures import CancelledError
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingUnixStreamServer
from typing import Any, cast

from rayfleet.errors import FleetError
from rayfleet.protocol.views import Progress
from rayfleet_actors.agent.supervisor.folders import NodeFolder, listen_at

MOST_BYTES = 16 * 1024
MOST_METRICS = 100
MOST_MESSAGE = 1000
SOCKET_NAME = "progress.sock"
_PATIENCE = 10


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e300


def _check_metrics(metrics: object) -> None:
    if not isinstance(metrics, dict) or len(metrics) > MOST_METRICS:
        raise ValueError(f"metrics must map at most {MOST_METRICS} names to numbers")
    if not all(map(_is_number, metrics.values())):
        raise ValueError("each metric must be a finite number")


def _parse(body: bytes) -> Progress:
    given: Any = json.loads(body)
    if not isinstance(given, dict) or given.keys() - {"step", "message", "metrics"}:
        raise ValueError("send an object with any of step, message and metrics")
    step = given.get("step")
    if not (step is None or (type(step) is int and abs(step) < 2**63)):
        raise ValueError("step must be a whole number")
    message = given.get("message")
    if not (message is None or (isinstance(message, str) and len(message) <= MOST_MESSAGE)):
        raise ValueError(f"message must be text of at most {MOST_MESSAGE} characters")
    _check_metrics(given.get("metrics", {}))
    json.dumps(given, ensure_ascii=False).encode()  # refuses half of a surrogate pair
    return cast(Progress, given)


def merged(before: Progress | None, news: Progress) -> Progress:
    """Lay news over earlier progress. Past the most metrics, those that were named first are dropped."""
    before = before or {}
    metrics = before.get("metrics", {}) | news.get("metrics", {})
    kept = list(metrics.items())[-MOST_METRICS:]
    return {**before, **news, "metrics": dict(kept)}


class _Handler(BaseHTTPRequestHandler):
    """Answers one request, in a thread of its own."""

    server: "_Server"
    protocol_version = "HTTP/1.1"  # which `report` looks for in the answer
    timeout = _PATIENCE
    wbufsize = -1  # so that the head and the body leave together

    def _respond(self) -> None:
        status, text = self._answer()
        body = text.encode(errors="replace")
        self.send_response_only(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET = do_HEAD = do_PUT = do_PATCH = do_DELETE = do_OPTIONS = _respond

    def _answer(self) -> tuple[HTTPStatus, str]:
        if self.command != "POST" or self.path not in ("/progress", "/checkpoint"):
            return HTTPStatus.NOT_FOUND, "only POST /progress and POST /checkpoint are served"
        try:
            size = int(self.headers.get("Content-Length", 0))
            if not 0 <= size <= MOST_BYTES:
                return HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"send at most {MOST_BYTES} bytes"
            token = self.headers.get("Authorization", "").strip().removeprefix("Bearer ")
            if self.server.take(self.path, token, self.rfile.read(size)):
                return HTTPStatus.OK, ""
        except FleetError as error:
            return HTTPStatus.INSUFFICIENT_STORAGE, str(error)
        except (ValueError, RecursionError) as error:
            return HTTPStatus.BAD_REQUEST, str(error)
        return HTTPStatus.UNAUTHORIZED, "send a live attempt's RAYFLEET_PROGRESS_TOKEN as a bearer token"

    def handle_expect_100(self) -> bool:
        super().handle_expect_100()
        self.wfile.flush()
        return True

    def log_message(self, *_: Any) -> None:
        """Log nothing, as an action may report at every step."""


class _Server(ThreadingUnixStreamServer):
    """The standard library's server, as `report` sends no Host header, and some clients close early."""

    daemon_threads = True

    def __init__(self, listener: socket.socket, take: Callable[[str, str, bytes], bool]) -> None:
        super().__init__("", _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket = listener
        self.take = take

    def finish_request(self, request: Any, client_address: Any) -> None:
        with suppress(OSError, CancelledError):  # the client or the agent has left
            super().finish_request(request, client_address)


class ProgressServer:
    """Hears attempts. `accept` and `checkpoint` take an attempt's name, and say whether it is live."""

    def __init__(
        self,
        folder: NodeFolder,
        accept: Callable[[str, Progress], bool],
        checkpoint: Callable[[str], Awaitable[bool]],
    ) -> None:
        self.folder = f"{folder.root}/progress"  # containers mount this, as the socket is made anew
        self._socket = f"{self.folder}/{SOCKET_NAME}"
        self._key = folder.signing_key
        self._accept = accept
        self._checkpoint = checkpoint
        self._answering: set[asyncio.Task[Any]] = set()
        self._is_closed = False
        self._server: _Server | None = None

    async def start(self) -> None:
        os.makedirs(self.folder, exist_ok=True)
        listener = listen_at(self._socket)
        os.chmod(self.folder, 0o755)  # a container's user may be anyone
        os.chmod(self._socket, 0o666)
        loop = asyncio.get_running_loop()

        def take_on_the_loop(path: str, token: str, body: bytes) -> bool:
            answer = asyncio.run_coroutine_threadsafe(self._take(path, token, body), loop)
            return answer.result(_PATIENCE if path == "/progress" else None)

        self._server = _Server(listener, take_on_the_loop)
        loop.add_reader(listener.fileno(), self._server.handle_request)

    def close(self) -> None:
        """Hang up on those that wait, too, so that they ask the next agent."""
        self._is_closed = True
        for task in self._answering:
            task.cancel()
        if self._server:
            asyncio.get_running_loop().remove_reader(self._server.fileno())
            self._server.server_close()

    def environment(self, name: str) -> dict[str, str]:
        return {"RAYFLEET_PROGRESS_SOCKET": self._socket, "RAYFLEET_PROGRESS_TOKEN": self._token(name)}

    def _token(self, name: str) -> str:
        signature = hmac.digest(self._key, name.encode(), "sha256").hex()[:32]
        return f"{name}.{signature}"

    async def _take(self, path: str, token: str, body: bytes) -> bool:
        name = token.rpartition(".")[0]
        if not hmac.compare_digest(token.encode(), self._token(name).encode()):
            return False
        if path == "/progress":
            return self._accept(name, _parse(body))
        task = asyncio.current_task()
        if task is None or self._is_closed:
            raise asyncio.CancelledError
        self._answering.add(task)
        try:
            return await self._checkpoint(name)
        finally:
            self._answering.discard(task)
