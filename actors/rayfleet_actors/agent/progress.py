"""Where attempts report progress, ask for checkpoints and for Ray workers, and call the API.

It is HTTP on a socket file, which containers mount.
"""

import asyncio
import hmac
import os
import socket
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingUnixStreamServer
from typing import Any, TypeVar

from rayfleet.errors import FleetError, InvalidInput, LimitExceeded, Unauthorized
from rayfleet.protocol.relay import OWN_TOKEN_HEADER, TOKEN_MARK
from rayfleet.protocol.views import Progress
from rayfleet.protocol.wire import PREFER_HEADER
from rayfleet_actors.agent.news import parse_progress
from rayfleet_actors.agent.relay import MOST_RELAYED_BYTES, NOT_LIVE, Answer, ApiRequest, Relay, refusal
from rayfleet_actors.agent.supervisor.folders import NodeFolder, listen_at

MOST_BYTES = 16 * 1024
SOCKET_NAME = "progress.sock"
_PATIENCE = 10
_RELAYED_HEADERS = ("content-type", OWN_TOKEN_HEADER, PREFER_HEADER)
_OF_RAY = ("/ray/workers", "/ray/places")
_T = TypeVar("_T")

AnswerRay = Callable[[str, str, bytes], Awaitable[str | None]]  # by an attempt's name, a subject and a body


class _Handler(BaseHTTPRequestHandler):
    """Answers one request, in a thread of its own."""

    server: "_Server"
    protocol_version = "HTTP/1.1"  # which `report` looks for in the answer
    timeout = _PATIENCE
    wbufsize = -1  # so that the head and the body leave together

    def _respond(self) -> None:
        if self.path.startswith("/v1/"):
            status, headers, body = self._relay()
        else:
            status, text = self._answer()
            headers = {}
            body = text.encode(errors="replace")
        self.send_response_only(status)
        for name, value in (headers | {"content-length": str(len(body))}).items():
            self.send_header(name, value)
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET = do_HEAD = do_PUT = do_PATCH = do_DELETE = do_OPTIONS = _respond

    @property
    def _token(self) -> str:
        return self.headers.get("Authorization", "").strip().removeprefix("Bearer ")

    def _relay(self) -> Answer:
        name = self.server.owner.name_in(self._token)
        if name is None or not self._token.startswith(TOKEN_MARK):
            return refusal(Unauthorized(NOT_LIVE))
        size = self.headers.get("Content-Length", "0")
        if not size.isdecimal():
            return refusal(InvalidInput("Content-Length must be a number of bytes."))
        if float(size) > MOST_RELAYED_BYTES:
            limit = f"From inside an action, a request takes at most {MOST_RELAYED_BYTES // 2**20} MiB"
            return refusal(LimitExceeded(f"{limit}. Give large files as inputs, and not as code."))
        headers = {header: self.headers[header] for header in _RELAYED_HEADERS if header in self.headers}
        request = ApiRequest(self.command, self.path, headers, self.rfile.read(int(size)))
        return self.server.on_the_loop(self.server.owner.relay(name, request))

    def _answer(self) -> tuple[HTTPStatus, str]:
        if self.command != "POST" or self.path not in ("/progress", "/checkpoint", *_OF_RAY):
            return HTTPStatus.NOT_FOUND, "only POST /progress and POST /checkpoint are served"
        try:
            size = int(self.headers.get("Content-Length", 0))
            if not 0 <= size <= MOST_BYTES:
                return HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"send at most {MOST_BYTES} bytes"
            taking = self.server.owner.take(self.path, self._token, self.rfile.read(size))
            answer = self.server.on_the_loop(taking, _PATIENCE if self.path == "/progress" else None)
            if answer is not None:
                return HTTPStatus.OK, answer
        except FleetError as error:
            return HTTPStatus.CONFLICT if self.path in _OF_RAY else HTTPStatus.INSUFFICIENT_STORAGE, str(
                error
            )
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

    def __init__(self, listener: socket.socket, owner: "ProgressServer") -> None:
        super().__init__("", _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket = listener
        self.owner = owner
        self._loop = asyncio.get_running_loop()

    def on_the_loop(self, work: Coroutine[Any, Any, _T], patience: float | None = None) -> _T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result(patience)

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
        relay: Relay,
        answer_ray: AnswerRay,
    ) -> None:
        self.folder = f"{folder.root}/progress"  # containers mount this, as the socket is made anew
        self._socket = f"{self.folder}/{SOCKET_NAME}"
        self._key = folder.signing_key
        self._accept = accept
        self._checkpoint = checkpoint
        self._relay = relay
        self._answer_ray = answer_ray
        self._answering: set[asyncio.Task[Any]] = set()
        self._is_closed = False
        self._server: _Server | None = None

    async def start(self) -> None:
        os.makedirs(self.folder, exist_ok=True)
        listener = listen_at(self._socket)
        os.chmod(self.folder, 0o755)  # a container's user may be anyone
        os.chmod(self._socket, 0o666)
        self._server = _Server(listener, self)
        asyncio.get_running_loop().add_reader(listener.fileno(), self._server.handle_request)

    def close(self) -> None:
        """Hang up on those that wait, too, so that they ask the next agent."""
        self._is_closed = True
        for task in self._answering:
            task.cancel()
        if self._server:
            asyncio.get_running_loop().remove_reader(self._server.fileno())
            self._server.server_close()

    def environment(self, name: str) -> dict[str, str]:
        token = self._signed(TOKEN_MARK + name)
        return {"RAYFLEET_PROGRESS_SOCKET": self._socket, "RAYFLEET_PROGRESS_TOKEN": token}

    def _signed(self, name: str) -> str:
        signature = hmac.digest(self._key, name.encode(), "sha256").hex()[:32]
        return f"{name}.{signature}"

    def name_in(self, token: str) -> str | None:
        """Give the name of the attempt for which this node made the token, if it did."""
        name = token.rpartition(".")[0]
        is_signed = hmac.compare_digest(token.encode(), self._signed(name).encode())
        return name.removeprefix(TOKEN_MARK) if is_signed else None

    async def take(self, path: str, token: str, body: bytes) -> str | None:
        """Give the answer's text, or None if the token is no live attempt's."""
        name = self.name_in(token)
        if name is None:
            return None
        if path == "/progress":
            return "" if self._accept(name, parse_progress(body)) else None
        with self._until_closed():
            if path in _OF_RAY:
                return await self._answer_ray(name, path.removeprefix("/ray/"), body)
            return "" if await self._checkpoint(name) else None

    async def relay(self, name: str, request: ApiRequest) -> Answer:
        with self._until_closed():
            return await self._relay.ask(name, request)

    @contextmanager
    def _until_closed(self) -> Iterator[None]:
        """Have `close` cancel the present task."""
        task = asyncio.current_task()
        if task is None or self._is_closed:
            raise asyncio.CancelledError
        self._answering.add(task)
        try:
            yield
        finally:
            self._answering.discard(task)
