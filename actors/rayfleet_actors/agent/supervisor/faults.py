"""Processes that KILL has not ended. They may still hold a card, so their node cannot be trusted."""

import logging
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from rayfleet.errors import FleetError
from rayfleet.storage.shapes import checked
from rayfleet.storage.versions import Format
from rayfleet_actors.agent.supervisor.family import birth_of
from rayfleet_actors.agent.supervisor.folders import NodeFolder

_log = logging.getLogger(__name__)
_FORMAT = Format("file of stuck processes")


@dataclass(frozen=True)
class _Stuck:
    births: dict[int, int] = field(default_factory=dict)  # by pid, which alone could be used again
    reason: str | None = None


class Faults:
    """A node's fault outlives its agent, and lasts until the stuck processes have died after all."""

    def __init__(self, folder: NodeFolder) -> None:
        self._file = Path(folder.root, "stuck")
        self._stuck = _Stuck()
        self._unseen: str | None = None  # of processes that are hidden from the agent
        self.on_change: Callable[[], None] = lambda: None
        with suppress(FleetError, OSError, ValueError):
            self._stuck = checked(_Stuck, _FORMAT.read(self._file))

    @property
    def stuck(self) -> set[int]:
        return {pid for pid, birth in self._stuck.births.items() if birth_of(pid) == birth}

    @property
    def fault(self) -> str | None:
        return self._stuck.reason if self.stuck else self._unseen

    def note(self, what: str, pids: Collection[int] | None) -> None:
        """Note that something has survived KILL. `pids` is None if its processes cannot be seen."""
        reason = f"{what} does not die, which points to a hung driver or disk; restart or replace the machine"
        _log.error("The node is at fault: %s", reason)
        if pids is None:
            self._unseen = reason
        else:
            births = {pid: birth for pid in self.stuck.union(pids) if (birth := birth_of(pid)) is not None}
            self._stuck = _Stuck(births, reason)
            with suppress(OSError):  # the disk may be the cause
                _FORMAT.write(self._file, vars(self._stuck))
        self.on_change()
