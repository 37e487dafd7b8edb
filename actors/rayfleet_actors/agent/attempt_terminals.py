"""Answers the head's calls about the terminals of a node's attempts."""

import asyncio
import time
from collections.abc import Mapping

from rayfleet.errors import Conflict
from rayfleet.protocol.terminals import Size
from rayfleet_actors.agent.attempt import Attempt
from rayfleet_actors.agent.launchers.own_terminal import OwnTerminal
from rayfleet_actors.protocol.messages import AttemptKey
from rayfleet_actors.protocol.terminals import Closed, Shown

_LOOK_SECONDS = 0.02
_WRITE_SECONDS = 5.0


class AttemptTerminals:
    """An attempt has no terminal for a moment while a new agent finds it, and while it ends."""

    def __init__(self, attempts: Mapping[AttemptKey, Attempt]) -> None:
        self._attempts = attempts

    async def read(self, key: AttemptKey, offset: int | None, wait: float) -> Shown | Closed | None:
        deadline = time.monotonic() + wait
        while True:
            attempt = self._find(key)
            if attempt.command_has_ended:
                return Closed(attempt.log_size)
            left = max(0.0, deadline - time.monotonic())
            terminal = _terminal_of(attempt)
            shown = await terminal.read(offset, left) if terminal else None
            if shown or not left:
                return shown
            await asyncio.sleep(_LOOK_SECONDS)

    async def write(self, key: AttemptKey, typist: str, offset: int, keys: bytes) -> int:
        """Wait a while for room, as the caller will only ask again."""
        deadline = time.monotonic() + _WRITE_SECONDS
        while time.monotonic() < deadline:
            attempt = self._find(key)
            if attempt.command_has_ended:
                return offset + len(keys)
            terminal = _terminal_of(attempt)
            taken = await terminal.write(typist, offset, keys) if terminal else None
            if taken is not None and (taken > offset or not keys):
                return taken
            await asyncio.sleep(_LOOK_SECONDS)
        return offset

    async def resize(self, key: AttemptKey, size: Size) -> None:
        if terminal := _terminal_of(self._find(key)):
            await terminal.resize(size)

    def _find(self, key: AttemptKey) -> Attempt:
        if key not in self._attempts:
            raise Conflict(f"Action {key.action} is not running.")
        return self._attempts[key]


def _terminal_of(attempt: Attempt) -> OwnTerminal | None:
    return attempt.running.terminal if attempt.running else None
