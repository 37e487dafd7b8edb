"""Commands beside an attempt and connections to its ports, read and written from the head."""

import asyncio
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

import psutil

from rayfleet.errors import Conflict, FleetError, LimitExceeded, NotFound
from rayfleet.protocol.terminals import Size
from rayfleet_actors.agent.launchers.launcher import Command, Running, Stream
from rayfleet_actors.protocol.messages import StreamData

READ_BYTES = 2**18
IDLE_SECONDS = 60
MOST_STREAMS = 256
HANG_UP_SECONDS = 2.0  # from the loss of a command's terminal to its KILL
_EXEC_SECONDS = 10.0


def as_a_shell_says(code: int) -> int:
    """Turn Python's -N for a process that signal N has ended into 128 + N."""
    return code if code >= 0 else 128 - code


class SocketStream:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    async def write(self, data: bytes) -> None:
        with suppress(OSError, RuntimeError):  # it has stopped listening, which a read will tell
            if data:
                self._writer.write(data)
                await self._writer.drain()
            else:
                self._writer.write_eof()

    async def read(self) -> StreamData:
        data = b""
        with suppress(OSError):
            data = await self._reader.read(READ_BYTES)
        return StreamData(out=data, closed=not data)

    async def close(self) -> None:
        self._writer.close()


async def connect(host: str, port: int) -> SocketStream:
    try:
        async with asyncio.timeout(10):
            return SocketStream(*await asyncio.open_connection(host, port))
    except OSError:
        raise Conflict("The action does not listen on that port; see its logs.") from None


class CommandStream:
    """A process of the agent's own, in a session that ends with the stream."""

    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self._process = process
        self.pid = process.pid
        self._pieces: asyncio.Queue[StreamData] = asyncio.Queue(4)
        self._pump = asyncio.create_task(self._pump_all())

    @classmethod
    async def start(cls, argv: Sequence[str], env: Mapping[str, str], workdir: str) -> "CommandStream":
        pipe = subprocess.PIPE
        return cls(
            await asyncio.create_subprocess_exec(
                *argv,
                env=dict(env),
                cwd=workdir,
                stdin=pipe,
                stdout=pipe,
                stderr=pipe,
                start_new_session=True,
            )
        )

    async def _pump_all(self) -> None:
        async def pump(pipe: asyncio.StreamReader | None, is_error: bool) -> None:
            assert pipe
            while data := await pipe.read(READ_BYTES):
                await self._pieces.put(StreamData(err=data) if is_error else StreamData(out=data))

        await asyncio.gather(pump(self._process.stdout, False), pump(self._process.stderr, True))
        code = await self._process.wait()
        await self._pieces.put(StreamData(closed=True, exit_code=as_a_shell_says(code)))

    async def write(self, data: bytes) -> None:
        assert self._process.stdin
        with suppress(OSError, RuntimeError):
            if data:
                self._process.stdin.write(data)
                await self._process.stdin.drain()
            else:
                self._process.stdin.close()

    async def resize(self, size: Size) -> None:
        """Do nothing, as it has no terminal."""

    async def read(self) -> StreamData:
        return await self._pieces.get()

    async def close(self) -> None:
        if self._pump.done():
            return
        self._pump.cancel()
        # The id of a leader that has exited is given out again only once its group is empty.
        is_reused = self._process.returncode is not None and psutil.pid_exists(self.pid)
        if not is_reused:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
        await asyncio.wait([self._pump])
        with suppress(TimeoutError):
            async with asyncio.timeout(1):
                await self._process.communicate()


async def run_to_end(stream: Stream, given: bytes = b"", keep: int = 4096) -> tuple[int | None, str]:
    """Give a command its input and wait for it. Returns its exit code and the end of its output."""
    tail = b""
    try:
        if given:
            await stream.write(given)
        await stream.write(b"")
        piece = await stream.read()
        while not piece.closed:
            tail = (tail + piece.out + piece.err)[-keep:]
            piece = await stream.read()
    finally:
        await stream.close()
    return piece.exit_code, tail.decode(errors="replace").strip()


async def run_beside(running: Running, command: list[str]) -> str | None:
    """Run a command as the attempt's own user. Gives what it printed, or None if it could not be run."""
    with suppress(FleetError, OSError):  # a time-out is one of the latter
        async with asyncio.timeout(_EXEC_SECONDS):
            stream = await running.exec(command)
            try:
                printed = bytearray()
                while not (data := await stream.read()).closed:
                    printed += data.out
                return os.fsdecode(bytes(printed + data.out)) if data.exit_code == 0 else None
            finally:
                await stream.close()
    return None


class Streams:
    def __init__(self) -> None:
        self._open: dict[str, Stream] = {}
        self._wanted_until: dict[str, float] = {}
        self._endings: dict[str, StreamData] = {}

    async def add(self, stream: Stream) -> str:
        if len(self._open) >= MOST_STREAMS:
            await stream.close()
            raise LimitExceeded(f"This node has {MOST_STREAMS} commands and connections open; close some.")
        name = os.urandom(12).hex()
        self._open[name] = stream
        self._wanted_until[name] = time.monotonic() + IDLE_SECONDS
        return name

    def get(self, name: str) -> Stream:
        if name not in self._open:
            raise NotFound("The connection to the action was closed; open it again.")
        return self._open[name]

    async def read(self, name: str, wait: float) -> StreamData:
        stream = self.get(name)
        if name in self._endings:
            return self._endings[name]
        self._wanted_until[name] = time.monotonic() + wait + IDLE_SECONDS
        try:
            async with asyncio.timeout(wait):
                piece = await stream.read()
        except TimeoutError:
            return StreamData()
        if piece.closed and name in self._open:
            self._endings[name] = StreamData(closed=True, exit_code=piece.exit_code)
        return piece

    async def resize(self, name: str, size: Size) -> None:
        if isinstance(stream := self.get(name), Command):
            await stream.resize(size)

    async def close(self, name: str) -> None:
        self._wanted_until.pop(name, None)
        self._endings.pop(name, None)
        if stream := self._open.pop(name, None):
            await stream.close()

    async def close_idle(self, now: float) -> None:
        for name in [name for name, until in self._wanted_until.items() if until < now]:
            await self.close(name)
