"""Whether the node could start an action, and so whose fault it is when one fails."""

import asyncio
import os
import shutil
import signal
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from rayfleet.errors import FleetError
from rayfleet.specs.units import MIB
from rayfleet_actors.agent.errors import blames_the_node, is_for_lack_of_room, is_of_broken_disk
from rayfleet_actors.agent.launchers.launcher import Exit, Job
from rayfleet_actors.agent.threads import on_own_thread
from rayfleet_actors.agent.tracker.machine import kernels_kills
from rayfleet_actors.waiting import cancel_all

PROBE_SECONDS = 30.0
LEAST_VICTIM_MIB = 256  # the kernel does not say whom it has killed, but it chooses a large one
_LATELY_SECONDS = 10.0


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
        self._kernels_kills = kernels_kills()
        self._kernel_killed_at = float("-inf")
        self.problem: str | None = None

    async def check(self) -> None:
        """Renew `problem`. Callers share one probe, so that a hung disk holds only one thread."""
        if (kills := kernels_kills()) > self._kernels_kills:
            self._kernels_kills = kills
            self._kernel_killed_at = time.monotonic()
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

    async def failed_start(self, error: Exception, had_the_room: bool) -> Exit:
        """Decide whose fault it is. One that had a disk to itself, and filled it, would fill the next too."""
        await self.check()
        reason = str(error) or type(error).__name__
        cause: BaseException = error
        if self._failure and not blames_the_node(error):  # an error of pip, for one, is only text
            cause = self._failure
            reason = f"{reason}; {self.problem}"
        is_own = not blames_the_node(cause) or (had_the_room and is_for_lack_of_room(cause))
        return Exit(None, "launch_failed" if is_own else "node_fault", reason)

    async def failed_run(self, end: Exit, job: Job, peak_mib: int) -> Exit:
        """Look for the cause of a failure on the node. A full disk may be the program's own doing."""
        await self.check()
        if self._failure and is_of_broken_disk(self._failure):
            return replace(end, outcome="node_fault", reason=f"exit code {end.code}, and {self.problem}")
        was_killed = end.code == 128 + signal.SIGKILL and job.launch.spec.image is None  # or Docker says why
        is_recent = time.monotonic() - self._kernel_killed_at < _LATELY_SECONDS
        if was_killed and is_recent and peak_mib >= LEAST_VICTIM_MIB:
            reason = "the kernel killed it, as its node ran out of memory; raise memory"
            return replace(end, outcome="out_of_memory", reason=reason)
        return end
