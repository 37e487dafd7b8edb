"""A command inside a running container."""

import asyncio
import os
import signal
from contextlib import suppress
from pathlib import Path
from typing import Any

from rayfleet_actors.agent.launchers.containers.engine import Engine, EngineError, upgrade_request
from rayfleet_actors.agent.launchers.streams import SocketStream
from rayfleet_actors.agent.supervisor.frames import Frames
from rayfleet_actors.protocol.messages import StreamData


def runs_in(pid: int | None, container: str) -> bool:
    """Docker's process ids are the host's, which need not be ours."""
    with suppress(OSError):
        return container in Path(f"/proc/{pid}/cgroup").read_text()
    return False


class ContainerCommand:
    def __init__(self, engine: Engine, name: str, line: SocketStream) -> None:
        self._engine, self._name, self._line = engine, name, line
        self._frames = Frames()
        self._ended = False

    @classmethod
    async def start(
        cls, engine: Engine, container: str, argv: list[str], **options: Any
    ) -> "ContainerCommand":
        name = (await engine.call("exec_create", container, argv, stdin=True, **options))["Id"]
        # Not by the SDK, whose socket loses the output that arrives together with the answer's head.
        reader, writer = await asyncio.open_unix_connection(engine.socket)
        try:
            writer.write(upgrade_request(f"/exec/{name}/start", "{}").encode())
            with suppress(EOFError):
                if (await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 101"):
                    return cls(engine, name, SocketStream(reader, writer))
            raise EngineError("Docker cannot start the command, as the container is ending")
        except BaseException:
            writer.close()
            raise

    async def write(self, data: bytes) -> None:
        await self._line.write(data)

    async def read(self) -> StreamData:
        while data := (await self._line.read()).out:
            if pieces := self._frames.feed(data):
                out, err = (b"".join(piece for of, piece in pieces if of == stream) for stream in (1, 2))
                return StreamData(out, err)
        while (facts := await self._engine.unless_gone("exec_inspect", self._name)) and facts["Running"]:
            await asyncio.sleep(0.05)
        self._ended = True
        return StreamData(closed=True, exit_code=facts["ExitCode"] if facts else 128 + signal.SIGKILL)

    async def close(self) -> None:
        await self._line.close()
        if not self._ended:  # Docker itself has no call to end one
            with suppress(EngineError, OSError):
                facts = await self._engine.call("exec_inspect", self._name)
                if facts["Running"] and runs_in(facts["Pid"], facts["ContainerID"]):
                    os.kill(facts["Pid"], signal.SIGKILL)
