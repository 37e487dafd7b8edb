"""Whether the node could start an action, and so whose fault it is when one fails."""

import asyncio
import os
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import suppress

from rayfleet.errors import FleetError
from rayfleet.specs.units import MIB
from rayfleet_actors.agent.errors import blames_the_node, is_for_lack_of_room, is_of_broken_disk
from rayfleet_actors.agent.launchers.launcher import Job
from rayfleet_actors.agent.threads import on_own_thread
from rayfleet_actors.waiting import cancel_all

PROBE_SECONDS = 30.0


class _Unfit(FleetError):
    """The message is the node's problem."""


def _write_to_each(folders: Sequence[str]) -> None:
    for folder in folders:
        try:
            with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
                file.write(b"\0")
        except OSError as error:
            raise _Unfit(f"the node cannot write to {folder}: {error.strerror}") from None


class Fitness:
    """Tries what every start needs: a thread, a descriptor, and a new file in each of these folders."""

    def __init__(self, folders: Sequence[str], disk_threshold: float) -> None:
        self._folders = folders
        self._disk_threshold = disk_threshold
        self._probe: asyncio.Task[None] | None = None
        self._failure: BaseException | None = None
        self.problem: str | None = None

    async def check(self) -> None:
        """Renew `problem`. Callers share one probe, so that a hung disk holds only one thread."""
        if self._probe is None or self._probe.done():
            self._probe = asyncio.create_task(on_own_thread(lambda _: _write_to_each(self._folders)))
        probe = self._probe
        await asyncio.wait([probe], timeout=PROBE_SECONDS)
        self._failure = probe.exception() if probe.done() else None
        if probe.done():
            self.problem = str(self._failure) if self._failure else None
        else:
            self.problem = f"a disk of the node has not taken a write for {PROBE_SECONDS:g} s"

    async def close(self) -> None:
        await cancel_all([self._probe] if self._probe else [])

    def has_room_for_files_of(self, job: Job) -> bool:
        """Whether a start is going to bring files, to a disk that is not too full for a new action."""
        spec = job.launch.spec
        if not (spec.code or spec.inputs or spec.requirements or job.launch.snapshot):
            return False
        with suppress(OSError):
            disk = shutil.disk_usage(os.path.dirname(job.workspace.path))
            return disk.free > max(MIB, (disk.used + disk.free) * (1 - self._disk_threshold))
        return False

    async def blame_for_start(self, error: Exception, had_the_room: bool) -> str | None:
        """Give the reason if a start has failed for the node's fault.

        One that had a disk's room to itself, and filled it, would fill the next node's too.
        """
        await self.check()
        if blames_the_node(error):
            return None if had_the_room and is_for_lack_of_room(error) else str(error) or repr(error)
        # An error of pip, for one, is only text.
        if self._failure is None or (had_the_room and is_for_lack_of_room(self._failure)):
            return None
        return f"{self.problem} ({error})"

    async def blame_for_failure(self) -> str | None:
        """Give the reason if a program has failed on a broken disk. A full one may be its own doing."""
        await self.check()
        return self.problem if self._failure and is_of_broken_disk(self._failure) else None
