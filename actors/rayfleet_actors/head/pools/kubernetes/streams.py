"""Runs `exec` and `port-forward` over WebSockets on which each message starts with its channel's number."""

import asyncio
import json
import secrets
import socket
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, NoReturn

from rayfleet.errors import Conflict, FleetError, LimitExceeded, NotFound
from rayfleet_actors.head.pools.kubernetes.api import Api
from rayfleet_actors.head.pools.kubernetes.pods import CONTAINER
from rayfleet_actors.protocol.messages import StreamData, StreamTarget

_MOST_OPEN = 256
_IDLE_SECONDS = 60
_INPUT = b"\x00"
_END_OF_INPUT = b"\xff\x00"
_PROTOCOL_WITH_END = "v5.channel.k8s.io"
_OUT_CHANNEL = 1
_VERDICT_CHANNEL = 3
_PORT_DATA_CHANNEL = 0


class _Stream:
    def __init__(self, websocket: Any, is_port: bool) -> None:
        self.websocket = websocket
        self.received: asyncio.Queue[StreamData] = asyncio.Queue(16)
        self.idle: asyncio.TimerHandle | None = None
        self.task: asyncio.Task[None] | None = None
        self._decode = self._from_port if is_port else self._from_command
        self._greeted: set[int] = set()
        self._exit_code: int | None = None

    async def receive(self, api: Api) -> None:
        try:
            with suppress(FleetError):
                while message := await api.wait_for(self.websocket.recv):
                    data = self._decode(message[0], message[1:])
                    if data.out or data.err:
                        await self.received.put(data)
            await self.received.put(StreamData(closed=True, exit_code=self._exit_code))
        finally:
            with suppress(OSError, AttributeError):  # it has closed by itself
                socket.socket.shutdown(self.websocket.sock, socket.SHUT_RDWR)  # wakes the thread in `recv`

    def _from_port(self, channel: int, data: bytes) -> StreamData:
        if channel not in self._greeted:  # each channel begins by giving the port's number
            self._greeted.add(channel)
            return StreamData()
        return StreamData(out=data) if channel == _PORT_DATA_CHANNEL else StreamData(err=data)

    def _from_command(self, channel: int, data: bytes) -> StreamData:
        if data and channel == _VERDICT_CHANNEL:
            self._exit_code, complaint = _read_verdict(json.loads(data))
            return StreamData(err=complaint)
        return StreamData(out=data) if channel == _OUT_CHANNEL else StreamData(err=data)


def _read_verdict(verdict: dict[str, Any]) -> tuple[int, bytes]:
    """Give a command's exit code, and what to tell the user if it never ran."""
    if verdict.get("status") == "Success":
        return 0, b""
    for cause in verdict.get("details", {}).get("causes", []):
        if cause.get("reason") == "ExitCode":
            return int(cause["message"]), b""
    return 127, f"{verdict.get('message')}\n".encode()


class NoTerminals:
    """Refuses the calls of `WithTerminals`."""

    async def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise Conflict("A pod has no agent to give it a terminal; use `kubectl exec -it`, or leave out -it.")

    open_terminal = resize_stream = read_terminal = write_terminal = resize_terminal = _refuse


class Streams:
    def __init__(self, api: Api, spawn: Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]]) -> None:
        self._api = api
        self._spawn = spawn
        self._open: dict[str, _Stream] = {}

    async def open(self, pod: str, target: StreamTarget) -> str:
        if target.ssh:
            raise Conflict("SSH does not reach a Kubernetes pod. Use `rayfleet exec` or `port-forward`.")
        if len(self._open) >= _MOST_OPEN:
            raise LimitExceeded(f"At most {_MOST_OPEN} streams to pods are open at once; close some.")
        if target.command:
            query = [("container", CONTAINER), ("stdin", "true"), ("stdout", "true"), ("stderr", "true")]
            query += [("command", word) for word in target.command]
            websocket = await self._api.socket(pod, "exec", query)
        else:
            websocket = await self._api.socket(pod, "portforward", [("ports", str(target.port))])
        stream = _Stream(websocket, is_port=not target.command)
        stream.task = self._spawn(stream.receive(self._api))
        id = secrets.token_hex(8)
        self._open[id] = stream
        self._keep(id, 0)
        return id

    async def write(self, id: str, data: bytes) -> None:
        websocket = self._find(id).websocket
        can_end_input = websocket.getheaders().get("sec-websocket-protocol") == _PROTOCOL_WITH_END
        if data or can_end_input:
            message = _INPUT + data if data else _END_OF_INPUT
            with suppress(FleetError):  # the reader learns that it has closed
                await self._api.wait_for(lambda: websocket.send_binary(message))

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
        """Find a stream, and count it as in use for this long."""
        stream = self._find(id)
        if stream.idle:
            stream.idle.cancel()
        stream.idle = asyncio.get_running_loop().call_later(seconds + _IDLE_SECONDS, self.close, id)
        return stream

    def _find(self, id: str) -> _Stream:
        if id not in self._open:
            raise NotFound("That stream has closed; open another.")
        return self._open[id]
