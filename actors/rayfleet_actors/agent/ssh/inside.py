"""The programs that one SSH connection runs inside an attempt."""

import asyncio
import errno
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, Self

from rayfleet.errors import Conflict, LimitExceeded
from rayfleet.protocol.terminals import Size, Terminal
from rayfleet_actors.agent.launchers.launcher import Command, Running
from rayfleet_actors.protocol.messages import StreamData
from rayfleet_actors.waiting import cancel_all

MOST_PROGRAMS = 256
_KEPT_ERROR_BYTES = 300
_MOST_PEEKED_BYTES = 2**22
_LONGEST_LINE = 100


class Inside:
    """`running` gives None once the attempt has ended. `room` is set while the client keeps up."""

    def __init__(self, running: Callable[[], Running | None], deputy: str, room: asyncio.Event) -> None:
        self.deputy = deputy
        self._running = running
        self._room = room
        self._programs: set[Program] = set()
        self._starting = 0
        self._tasks: set[asyncio.Task[None]] = set()

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """Do a channel's work in the background, until the connection is closed."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def start(
        self, command: list[str], terminal: Terminal | None = None, env: Mapping[str, str] | None = None
    ) -> "Program":
        running = self._running()
        if running is None:
            raise Conflict("The action is no longer running.")
        if len(self._programs) + self._starting >= MOST_PROGRAMS:
            raise LimitExceeded(f"An SSH connection has at most {MOST_PROGRAMS} channels open; close some.")
        self._starting += 1
        try:
            started = await running.exec(command, terminal, env)
        finally:
            self._starting -= 1
        program = Program(started, self._room, self._programs.discard)
        self._programs.add(program)
        return program

    async def close(self) -> None:
        await cancel_all(list(self._tasks))
        await asyncio.gather(*(program.close() for program in list(self._programs)))


class Program:
    """A command inside the attempt, whose output can also be read in exact amounts."""

    def __init__(self, command: Command, room: asyncio.Event, on_close: Callable[["Program"], None]) -> None:
        self._command = command
        self._room = room
        self._on_close = on_close
        self._output = bytearray()
        self._errors = b""
        self._end: StreamData | None = None
        self._closing: asyncio.Task[None] | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def write(self, data: bytes) -> None:
        """Send input. Empty data ends it."""
        await self._command.write(data)

    async def resize(self, size: Size) -> None:
        await self._command.resize(size)

    async def read(self) -> StreamData:
        """Read the next of its output and errors, or else its end."""
        if not self._has_unread and self._end is None:
            await self._receive()
        if not self._has_unread:
            return self._end or StreamData()
        piece = StreamData(bytes(self._output), self._errors)
        self._output.clear()
        self._errors = b""
        return piece

    async def read_exactly(self, size: int) -> bytes:
        """Read this much of its output. Raises OSError if it ends first."""
        while len(self._output) < size:
            self._errors = self._errors[-_KEPT_ERROR_BYTES:]
            if self._end:
                said = self._errors.decode(errors="replace").strip() or f"exit code {self._end.exit_code}"
                raise OSError(errno.EIO, f"rayfleet's program inside the action has ended ({said})")
            await self._receive()
        data = bytes(self._output[:size])
        del self._output[:size]
        return data

    async def peek_line(self) -> bytes:
        """Give the first line of its output, if that is short and comes soon, and leave it unread."""
        while b"\n" not in self._output and not self._end:
            if len(self._output) + len(self._errors) > _MOST_PEEKED_BYTES:
                break
            await self._receive()
        return bytes(self._output[: self._output.find(b"\n", 0, _LONGEST_LINE) + 1])

    @property
    def _has_unread(self) -> bool:
        return bool(self._output or self._errors)

    async def _receive(self) -> None:
        await self._room.wait()
        piece = await self._command.read()
        self._output += piece.out
        self._errors += piece.err
        if piece.closed:
            self._end = StreamData(closed=True, exit_code=piece.exit_code)

    async def close(self) -> None:
        """End it. That goes on if the caller is cancelled, and a later call waits for it."""
        self._closing = self._closing or asyncio.create_task(self._close())
        await asyncio.shield(self._closing)

    async def _close(self) -> None:
        try:
            await self._command.close()
        finally:
            self._on_close(self)
