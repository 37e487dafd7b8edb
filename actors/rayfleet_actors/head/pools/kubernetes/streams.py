"""`exec` and `port-forward`, over WebSockets on which each message starts with its channel's number."""

import asyncio
import json
import secrets
import socket
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from rayfleet.errors import FleetError, LimitExceeded, NotFound
from rayfleet_actors.head.pools.kubernetes.api import Api
from rayfleet_actors.head.pools.kubernetes.pods import CONTAINER
from rayfleet_actors.protocol.messages import StreamData, StreamTarget

_MOST_OPEN = 256
_IDLE_SECONDS = 60
_INPUT = b"\x00"
_END_OF_INPUT = b"\xff\x00"
_PROTOCOL_WITH_END = "v5.channel.k8s.io"
_OUT, _ERR, _VERDICT = 1, 2, 3


class _Stream:
    def __init__(self, websocket: Any, is_port: bool) -> None:
        self.websocket, self.is_port = websocket, is_port
        self.received: asyncio.Queue[StreamData] = asyncio.Queue(16)
        self.idle: asyncio.TimerHandle | None = None
        self.task: asyncio.Task[None] | None = None

    async def receive(self, api: Api) -> None:
        exit_code, greeted = None, set[int]()
        try:
            with suppress(FleetError):
                while message := await api.wait_for(self.websocket.recv):
                    channel, data = message[0], message[1:]
                    if self.is_port:  # data, then errors; each begins by giving the port
                        channel, data = channel + _OUT, data if channel in greeted else b""
                        greeted.add(message[0])
                    if data and channel == _VERDICT:
                        exit_code, channel, data = _exit_code(json.loads(data))
                    if data:
                        await self.received.put(
                            StreamData(out=data) if channel == _OUT else StreamData(err=data)
                        )
            await self.received.put(StreamData(closed=True, exit_code=exit_code))
        finally:
            with suppress(OSError, AttributeError):  # it has closed by itself
                socket.socket.shutdown(self.websocket.sock, socket.SHUT_RDWR)  # wakes the thread in `recv`


def _exit_code(verdict: dict[str, Any]) -> tuple[int, int, bytes]:
    """With what to tell the user, where the command never ran."""
    if verdict.get("status") == "Success":
        return 0, _ERR, b""
    for cause in verdict.get("details", {}).get("causes", []):
        if cause.get("reason") == "ExitCode":
            return int(cause["message"]), _ERR, b""
    return 127, _ERR, f"{verdict.get('message')}\n".encode()


class Streams:
    def __init__(self, api: Api, spawn: Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]]) -> None:
        self._api, self._spawn = api, spawn
        self._open: dict[str, _Stream] = {}

    async def open(self, pod: str, target: StreamTarget) -> str:
        if len(self._open) >= _MOST_OPEN:
            raise LimitExceeded(f"At most {_MOST_OPEN} streams to pods are open at once; close some.")
        if target.command:
            query = [("container", CONTAINER), *((name, "true") for name in ("stdin", "stdout", "stderr"))]
            websocket = await self._api.socket(pod, "exec", query + [("command", w) for w in target.command])
        else:
            websocket = await self._api.socket(pod, "portforward", [("ports", str(target.port))])
        id, stream = secrets.token_hex(8), _Stream(websocket, is_port=not target.command)
        self._open[id], stream.task = stream, self._spawn(stream.receive(self._api))
        self._keep(id, 0)
        return id

    async def write(self, id: str, data: bytes) -> None:
        websocket = self._find(id).websocket
        if data or websocket.getheaders().get("sec-websocket-protocol") == _PROTOCOL_WITH_END:
            with suppress(FleetError):  # the reader learns that it has closed
                await self._api.wait_for(
                    lambda: websocket.send_binary(_INPUT + data if data else _END_OF_INPUT)
                )

    async def read(self, id: str, wait: float) -> StreamData:
        received = self._keep(id, wait).received
        with suppress(TimeoutError):
            async with asyncio.timeout(wait):
                data = await received.get()
            if data.closed:
                received.put_nowait(data)
            return data
        return StreamData()

    def close(self, id: str) -> None:
        if stream := self._open.pop(id, None):
            assert stream.idle and stream.task
            stream.idle.cancel()
            stream.task.cancel()

    def _keep(self, id: str, seconds: float) -> _Stream:
        stream = self._find(id)
        if stream.idle:
            stream.idle.cancel()
        stream.idle = asyncio.get_running_loop().call_later(seconds + _IDLE_SECONDS, self.close, id)
        return stream

    def _find(self, id: str) -> _Stream:
        if id not in self._open:
            raise NotFound("That stream has closed; open another.")
        return self._open[id]
