"""Where attempts report their progress: HTTP on a socket file, which containers can mount."""

import asyncio
import hmac
import json
import os
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from typing import Any, cast

from rayfleet.protocol.views import Progress
from rayfleet_actors.agent.supervisor.folders import NodeFolder, listen_at

MOST_BYTES = 16 * 1024
MOST_METRICS = 100
MOST_MESSAGE = 1000
SOCKET_NAME = "progress.sock"


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e300


def _parse(body: bytes) -> Progress:
    given: Any = json.loads(body)
    if not isinstance(given, dict) or given.keys() - {"step", "message", "metrics"}:
        raise ValueError("send an object with any of step, message and metrics")
    step, message, metrics = given.get("step"), given.get("message"), given.get("metrics", {})
    if not (step is None or (type(step) is int and abs(step) < 2**63)):
        raise ValueError("step must be a whole number")
    if not (message is None or (isinstance(message, str) and len(message) <= MOST_MESSAGE)):
        raise ValueError(f"message must be text of at most {MOST_MESSAGE} characters")
    if not isinstance(metrics, dict) or len(metrics) > MOST_METRICS:
        raise ValueError(f"metrics must map at most {MOST_METRICS} names to numbers")
    if not all(_is_number(value) for value in metrics.values()):
        raise ValueError("each metric must be a finite number")
    json.dumps(given, ensure_ascii=False).encode()  # refuses half of a surrogate pair
    return cast(Progress, given)


def merged(before: Progress | None, news: Progress) -> Progress:
    metrics = [*(before or {}).get("metrics", {}).items(), *news.get("metrics", {}).items()]
    return {**(before or {}), **news, "metrics": dict(list(dict(metrics).items())[-MOST_METRICS:])}


class ProgressServer:
    """`accept` takes an attempt's name and its news, and says whether that attempt is live."""

    def __init__(self, folder: NodeFolder, accept: Callable[[str, Progress], bool]) -> None:
        self.folder = f"{folder.root}/progress"  # containers mount this, as the socket is made anew
        self._key, self._accept = folder.signing_key, accept
        self._server: asyncio.Server | None = None

    async def start(self) -> None:
        os.makedirs(self.folder, exist_ok=True)
        listener = listen_at(f"{self.folder}/{SOCKET_NAME}")
        os.chmod(self.folder, 0o755)  # a container's user may be anyone
        os.chmod(f"{self.folder}/{SOCKET_NAME}", 0o666)
        self._server = await asyncio.start_server(self._serve, sock=listener, limit=MOST_BYTES)

    def close(self) -> None:
        if self._server:
            self._server.close()

    def environment(self, name: str) -> dict[str, str]:
        return {
            "RAYFLEET_PROGRESS_SOCKET": f"{self.folder}/{SOCKET_NAME}",
            "RAYFLEET_PROGRESS_TOKEN": self._token(name),
        }

    def _token(self, name: str) -> str:
        return f"{name}.{hmac.digest(self._key, name.encode(), 'sha256').hex()[:32]}"

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError, EOFError, asyncio.LimitOverrunError):
            async with asyncio.timeout(10):
                status, text = await self._answer(reader)
            body = text.encode(errors="replace")
            head = f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Length: {len(body)}\r\n"
            writer.write(f"{head}Connection: close\r\n\r\n".encode() + body)
        writer.close()

    async def _answer(self, reader: asyncio.StreamReader) -> tuple[HTTPStatus, str]:
        request, *lines = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1").split("\r\n")
        headers = {name.lower(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
        if not request.startswith("POST /progress "):
            return HTTPStatus.NOT_FOUND, "only POST /progress is served"
        try:
            if not 0 <= (size := int(headers.get("content-length", 0))) <= MOST_BYTES:
                return HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"send at most {MOST_BYTES} bytes"
            body = await reader.readexactly(size)
            token = headers.get("authorization", "").removeprefix("Bearer ")
            name = token.rpartition(".")[0]
            genuine = hmac.compare_digest(token.encode(), self._token(name).encode())
            if genuine and self._accept(name, _parse(body)):
                return HTTPStatus.OK, ""
        except (ValueError, RecursionError) as error:
            return HTTPStatus.BAD_REQUEST, str(error)
        return HTTPStatus.UNAUTHORIZED, "send a live attempt's RAYFLEET_PROGRESS_TOKEN as a bearer token"
