"""The terminal of a container with `tty`. Docker holds it, and the supervisor is attached to it."""

import asyncio
from contextlib import suppress

from rayfleet.protocol.terminals import Size
from rayfleet_actors.agent.launchers.containers.engine import Engine, EngineError
from rayfleet_actors.agent.launchers.own_terminal import OwnTerminal
from rayfleet_actors.agent.supervisor.supervision import Supervision

_CTRL_Z = b"\x1a"
_SUSPENDING_SECONDS = (0.2, 2.0)  # a full-screen program first tidies its screen


class ContainersOwnTerminal(OwnTerminal):
    def __init__(self, supervision: Supervision, name: str, engine: Engine, container: str) -> None:
        super().__init__(supervision, name)
        self._engine = engine
        self._container = container
        self._resuming: asyncio.Task[None] | None = None

    async def write(self, typist: str, offset: int, keys: bytes) -> int | None:
        taken = await super().write(typist, offset, keys)
        if _CTRL_Z in keys:
            self.close()
            self._resuming = asyncio.create_task(self._resume())
        return taken

    async def _resume(self) -> None:
        """Undo Ctrl-Z for the container's own command, as no shell could. A shell's jobs stay suspended."""
        for pause in _SUSPENDING_SECONDS:
            await asyncio.sleep(pause)
            with suppress(EngineError):  # it has ended
                await self._engine.call("kill", self._container, "SIGCONT")

    def close(self) -> None:
        if self._resuming:
            self._resuming.cancel()

    async def resize(self, size: Size) -> None:
        with suppress(EngineError):  # as above
            await self._engine.call("resize", self._container, height=size.rows, width=size.columns)
