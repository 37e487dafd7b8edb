"""A command beside a process, on a terminal that lasts as long as its stream."""

import asyncio
import os
import signal
from collections.abc import Mapping, Sequence
from contextlib import suppress

from rayfleet.protocol.terminals import Size
from rayfleet_actors.agent.launchers.streams import HANG_UP_SECONDS, READ_BYTES, as_a_shell_says
from rayfleet_actors.agent.supervisor.ptys import open_pty, set_size
from rayfleet_actors.protocol.messages import StreamData
from rayfleet_actors.waiting import cancel_all

_LAST_BYTES = 2**17  # more than a terminal holds, yet a limit on what a job in the background adds


class TerminalCommand:
    """Implements `Command`. It ends with its first process, whatever else still has the terminal open."""

    def __init__(self, process: asyncio.subprocess.Process, pty: int) -> None:
        self.pid = process.pid
        self._pty: int | None = pty
        self._loop = asyncio.get_running_loop()
        self._readable = asyncio.Event()
        self._writable = asyncio.Event()
        self._writing = asyncio.Lock()
        self._exit = asyncio.create_task(process.wait())
        self._exit.add_done_callback(lambda _: self._wake())
        self._read_since_exit = 0

    @classmethod
    async def start(
        cls, argv: Sequence[str], env: Mapping[str, str], workdir: str, size: Size
    ) -> "TerminalCommand":
        """Start a command as a session's leader. It must itself make the terminal its controlling one."""
        ours, theirs = open_pty(*size)
        try:
            process = await asyncio.create_subprocess_exec(
                *argv,
                env=dict(env),
                cwd=workdir,
                stdin=theirs,
                stdout=theirs,
                stderr=theirs,
                start_new_session=True,
            )
        except BaseException:
            os.close(ours)
            raise
        finally:
            os.close(theirs)
        return cls(process, ours)

    async def write(self, data: bytes) -> None:
        """Type at the terminal. Its input has no end, so empty data does nothing."""
        async with self._writing:
            while data and self._pty is not None and not self._exit.done():
                try:
                    data = data[os.write(self._pty, data) :]
                except BlockingIOError:
                    await self._until_writable(self._pty)
                except OSError:  # nobody has it open any more, which a read will tell
                    return

    async def resize(self, size: Size) -> None:
        if self._pty is not None:
            set_size(self._pty, *size)

    async def read(self) -> StreamData:
        while self._pty is not None and self._read_since_exit < _LAST_BYTES:
            has_exited = self._exit.done()
            output = _available(self._pty)
            if output:
                self._read_since_exit += len(output) if has_exited else 0
                return StreamData(output)
            if output is None or has_exited:
                break
            await self._until_readable(self._pty)
        code = await asyncio.shield(self._exit)
        return StreamData(closed=True, exit_code=as_a_shell_says(code))

    async def close(self) -> None:
        """Hang up, as a lost SSH connection does. What was started with nohup or in tmux runs on."""
        if self._pty is None:
            return
        pty, self._pty = self._pty, None
        self._loop.remove_reader(pty)
        self._loop.remove_writer(pty)
        os.close(pty)
        self._wake()
        await asyncio.wait([self._exit], timeout=HANG_UP_SECONDS)
        if not self._exit.done():
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
            await asyncio.wait([self._exit], timeout=HANG_UP_SECONDS)
            await cancel_all([self._exit])

    def _wake(self) -> None:
        self._readable.set()
        self._writable.set()

    async def _until_readable(self, pty: int) -> None:
        self._readable.clear()
        self._loop.add_reader(pty, self._readable.set)
        try:
            await self._readable.wait()
        finally:
            if self._pty is not None:  # or its number may be another file's by now
                self._loop.remove_reader(pty)

    async def _until_writable(self, pty: int) -> None:
        self._writable.clear()
        self._loop.add_writer(pty, self._writable.set)
        try:
            await self._writable.wait()
        finally:
            if self._pty is not None:
                self._loop.remove_writer(pty)


def _available(pty: int) -> bytes | None:
    """Read what a terminal has for now, which comes 4 KiB at a time. None means that no more will come."""
    output = bytearray()
    try:
        while len(output) < READ_BYTES and (piece := os.read(pty, READ_BYTES)):
            output += piece
    except BlockingIOError:
        return bytes(output)
    except OSError:  # EIO, once nobody has it open
        pass
    return bytes(output) or None
