"""A command inside a running container."""

import asyncio
import os
import signal
from contextlib import suppress
from pathlib import Path
from typing import Any

from rayfleet_actors.agent.launchers.containers.engine import Engine, EngineError, upgrade_request
from rayfleet_actors.agent.launchers.containers.failures import silence
from rayfleet_actors.agent.launchers.streams import SocketStream
from rayfleet_actors.agent.supervisor.frames import Frames
from rayfleet_actors.protocol.messages import StreamData


def runs_in(pid: int | None, container: str) -> bool:
    """Whether a process is in a container. Docker gives the host's ids, which need not be ours."""
    with suppress(OSError):
        return container in Path(f"/proc/{pid}/cgroup").read_text()
    return False


async def _open_line(socket: str, path: str) -> SocketStream:
    reader, writer = await asyncio.open_unix_connection(socket)
    try:
        writer.write(upgrade_request(path, "{}").encode())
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
        name = created["Id"]
        # Not by the SDK, whose socket loses the output that arrives together with the answer's head.
        try:
            async with engine.deadline():
                return cls(engine, name, await _open_line(engine.socket, f"/exec/{name}/start"))
        except OSError as error:
            raise silence(engine.socket, str(error)) from None

    async def write(self, data: bytes) -> None:
        await self._line.write(data)

    async def read(self) -> StreamData:
        while data := (await self._line.read()).out:
            if pieces := self._frames.feed(data):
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
                facts = await self._engine.call("exec_inspect", self._name)
                if facts["Running"] and runs_in(facts["Pid"], facts["ContainerID"]):
                    os.kill(facts["Pid"], signal.SIGKILL)
