"""A command inside a running container."""

import asyncio
import json
import os
import re
import signal
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from rayfleet.protocol.terminals import Size, Terminal
from rayfleet_actors.agent.launchers.containers.engine import Engine, EngineError, upgrade_request
from rayfleet_actors.agent.launchers.containers.failures import silence
from rayfleet_actors.agent.launchers.streams import HANG_UP_SECONDS, SocketStream, run_to_end
from rayfleet_actors.agent.supervisor.family import birth_of
from rayfleet_actors.agent.supervisor.frames import Frames
from rayfleet_actors.protocol.messages import StreamData

# Docker holds back the first of its keys for detaching, which by default is Ctrl-P, and cannot do without.
NO_DETACHING = "ctrl-^,ctrl-@,ctrl-^,ctrl-@,ctrl-_,ctrl-@,ctrl-^"


def sizing(size: Size) -> str:
    """Give a line for sh that sizes its terminal. Docker does that only once the command has begun."""
    return f"stty cols {size.columns:d} rows {size.rows:d} 2>/dev/null"


def runs_in(pid: int | None, container: str) -> bool:
    """Whether a process is in a container. Docker gives the host's ids, which need not be ours."""
    with suppress(OSError):
        return container in Path(f"/proc/{pid}/cgroup").read_text()
    return False


def _pid_inside(pid: int) -> str | None:
    """Give the id that a process has in its container."""
    with suppress(OSError):
        if found := re.search(r"^NSpid:.*\t(\d+)$", Path(f"/proc/{pid}/status").read_text(), re.M):
            return found[1]
    return None


async def _open_line(socket: str, path: str, tty: bool) -> SocketStream:
    reader, writer = await asyncio.open_unix_connection(socket)
    try:
        writer.write(upgrade_request(path, json.dumps({"Tty": tty})).encode())
        with suppress(EOFError):
            head = await reader.readuntil(b"\r\n\r\n")
            if head.startswith(b"HTTP/1.1 101"):
                return SocketStream(reader, writer)
        raise EngineError("Docker cannot start the command, as the container is ending")
    except BaseException:
        writer.close()
        raise


class ContainerCommand:
    def __init__(self, engine: Engine, name: str, line: SocketStream) -> None:
        self._engine = engine
        self._name = name
        self._line = line
        self._frames = Frames()
        self._ended = False

    @classmethod
    async def start(
        cls, engine: Engine, container: str, argv: list[str], **options: Any
    ) -> "ContainerCommand":
        created = await engine.call("exec_create", container, argv, stdin=True, **options)
        tty = options.get("tty", False)
        name = created["Id"]
        # Not by the SDK, whose socket loses the output that arrives together with the answer's head.
        try:
            async with engine.deadline():
                return cls(engine, name, await _open_line(engine.socket, f"/exec/{name}/start", tty))
        except OSError as error:
            raise silence(engine.socket, str(error)) from None

    async def write(self, data: bytes) -> None:
        await self._line.write(data)

    async def resize(self, size: Size) -> None:
        """Do nothing, as it has no terminal."""

    def _pieces_in(self, data: bytes) -> list[tuple[int, bytes]]:
        return self._frames.feed(data)

    async def read(self) -> StreamData:
        while data := (await self._line.read()).out:
            if pieces := self._pieces_in(data):
                out = b"".join(piece for stream, piece in pieces if stream == 1)
                err = b"".join(piece for stream, piece in pieces if stream == 2)
                return StreamData(out, err)
        code = await self._exit_code()
        self._ended = True
        return StreamData(closed=True, exit_code=code)

    async def _exit_code(self) -> int | None:
        """Wait for the command's end, which Docker notes a moment after its output has ended."""
        while facts := await self._engine.unless_gone("exec_inspect", self._name):
            if not facts["Running"]:
                code: int | None = facts["ExitCode"]
                return code
            await asyncio.sleep(0.05)
        return 128 + signal.SIGKILL  # its container is gone

    async def close(self) -> None:
        await self._line.close()
        if not self._ended:  # Docker itself has no call to end one
            with suppress(EngineError, OSError):
                await self._end()

    async def _end(self) -> None:
        await self._signal(signal.SIGKILL)

    async def _signal(self, number: signal.Signals) -> int | None:
        """Signal the command if it still runs, and return its process's id on the node."""
        facts = await self._engine.call("exec_inspect", self._name)
        pid: int = facts["Pid"]
        if not (facts["Running"] and runs_in(pid, facts["ContainerID"])):
            return None
        try:
            os.kill(pid, number)
        except PermissionError:  # it is another user's, but is open to signals from its container
            if inside := _pid_inside(pid):
                kill = ["sh", "-c", f"kill -{number:d} {inside}"]
                await run_to_end(await ContainerCommand.start(self._engine, facts["ContainerID"], kill))
        return pid


class ContainerTerminal(ContainerCommand):
    """A command on a terminal of Docker's, whose output comes without frames."""

    @classmethod
    async def open(
        cls, engine: Engine, container: str, argv: list[str], terminal: Terminal, env: Mapping[str, str]
    ) -> ContainerCommand:
        variables = {**env, "TERM": terminal.term}
        command = await cls.start(
            engine, container, argv, tty=True, environment=variables, detach_keys=NO_DETACHING
        )
        await command.resize(terminal.size)
        return command

    async def write(self, data: bytes) -> None:
        if data:  # at the end of its input, Docker would cut its output off
            await super().write(data)

    async def resize(self, size: Size) -> None:
        with suppress(EngineError):  # it has ended
            await self._engine.call("exec_resize", self._name, height=size.rows, width=size.columns)

    def _pieces_in(self, data: bytes) -> list[tuple[int, bytes]]:
        return [(1, data)]

    async def _end(self) -> None:
        """Hang it up, since Docker leaves a terminal open that nobody is attached to."""
        pid = await self._signal(signal.SIGHUP)
        deadline = time.monotonic() + HANG_UP_SECONDS
        while pid and birth_of(pid) and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
        await super()._end()
