"""How the agent notices a supervisor that has fallen silent, and wakes or kills it."""

import asyncio
import logging
import signal
from collections.abc import Callable

from rayfleet_actors.agent.supervisor import protocol
from rayfleet_actors.agent.supervisor.family import signal_all
from rayfleet_actors.agent.supervisor.folders import NodeFolder, supervisor_pid

_log = logging.getLogger(__name__)
BEAT_SECONDS = 5.0
LATE_SECONDS = 15.0
SILENT_SECONDS = 120.0  # killing it loses its processes, so a disk that stalls gets time to recover


class Pulse:
    """Watches over one connection. It counts beats, so that a pause of the whole machine is no silence."""

    def __init__(self, folder: NodeFolder) -> None:
        self._folder = folder
        self._is_owed = True  # an answer, of which the greeting is the first
        self._silent_for = 0.0

    @property
    def is_late(self) -> bool:
        return self._silent_for >= LATE_SECONDS

    def expect(self) -> None:
        self._is_owed = True

    def heard(self) -> None:
        self._is_owed = False
        self._silent_for = 0.0

    async def until_stuck(self, ping: Callable[[], bool]) -> list[int]:
        """Return only if a silent supervisor survives KILL, with its pid. `ping` says if it could ask."""
        while self._silent_for < SILENT_SECONDS + protocol.KILL_PATIENCE:
            await asyncio.sleep(BEAT_SECONDS)
            if self._is_owed:
                self._silent_for += BEAT_SECONDS
            elif ping():
                self.expect()
                continue
            if self._silent_for < SILENT_SECONDS:
                signal_all(self._pids(), signal.SIGCONT)  # if it was only stopped, nothing is lost
            else:
                _log.error("Killing the supervisor, which has been silent for %g s", self._silent_for)
                signal_all(self._pids(), signal.SIGKILL)
        return self._pids()

    def _pids(self) -> list[int]:
        pid = supervisor_pid(self._folder)
        return [pid] if pid else []
