"""The commands that the agent starts beside a process, which must not outlive it.

The supervisor ends all that bears the attempt's tag. It misses a command that starts during its last look.
"""

import asyncio
import resource
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from rayfleet.errors import Conflict
from rayfleet_actors.agent.launchers.streams import CommandStream
from rayfleet_actors.agent.launchers.terminals import TerminalCommand
from rayfleet_actors.agent.supervisor.family import TAG_LIMIT

_C = TypeVar("_C", CommandStream, TerminalCommand)


def give_tag(pid: int, tag: int) -> None:
    with suppress(OSError, ValueError):  # it has ended, or is another user's
        _, most = resource.prlimit(pid, TAG_LIMIT)
        resource.prlimit(pid, TAG_LIMIT, (tag, most))


class Visitors:
    def __init__(self, action: str, tag: int) -> None:
        self._action = action
        self._tag = tag
        self._door = asyncio.Lock()
        self._is_closed = False
        self._has_had_any = False

    async def admit(self, start: Callable[[], Awaitable[_C]]) -> _C:
        """Start a command, and tag it at once, as it takes a moment to do that itself."""
        async with self._door:
            if self._is_closed:
                raise Conflict(f"Action {self._action} is not running.")
            self._has_had_any = True
            command = await start()
            give_tag(command.pid, self._tag)
            return command

    async def close(self) -> bool:
        """Admit no more, and say whether there were any. All of those bear the tag by now."""
        async with self._door:
            self._is_closed = True
            return self._has_had_any
