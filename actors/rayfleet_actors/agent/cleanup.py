"""Removes what ended attempts leave behind. It touches only what this node made."""

import asyncio
import os
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

from rayfleet.specs.settings import FleetSettings
from rayfleet_actors.agent.attempt import Attempt
from rayfleet_actors.agent.inputs.cache import InputCache
from rayfleet_actors.agent.launchers.launcher import Leftover
from rayfleet_actors.agent.node_launchers import NodeLaunchers
from rayfleet_actors.agent.tracker.machine import read_disks, share_used
from rayfleet_actors.agent.workspace.cache import Cache
from rayfleet_actors.agent.workspace.workspaces import Workspace, Workspaces, remove
from rayfleet_actors.protocol.messages import AttemptKey

_MARGIN = 0.05  # tidying begins this far below the level at which the node takes no new action
_CACHE_SECONDS = 7 * 86400


def fullness(path: str) -> float:
    disks = read_disks([Path(path)])
    return share_used(disks[0]) if disks else 0


class Cleaner:
    def __init__(
        self,
        settings: FleetSettings,
        attempts: dict[AttemptKey, Attempt],
        workspaces: Workspaces,
        cache: Cache,
        inputs: InputCache,
        launchers: NodeLaunchers,
    ) -> None:
        self._settings = settings
        self._attempts = attempts
        self._workspaces = workspaces
        self._cache = cache
        self._inputs = inputs
        self._launchers = launchers

    async def remove(self, attempt: Attempt) -> None:
        """Remove a forgotten attempt's files. The usual two go first, so that most need no thread."""
        with suppress(OSError):
            if attempt.log_size:
                os.unlink(f"{attempt.folder}/0.log")
        with suppress(OSError):
            os.unlink(f"{attempt.folder}/record")
        await remove(attempt.folder)
        if attempt.job and attempt.status.container:
            with suppress(OSError):  # both are kept for a while from now, for a restart in that container
                os.utime(attempt.job.workspace.work)
        elif attempt.job:
            await attempt.job.workspace.remove()

    async def tidy(self) -> None:
        """Remove what has expired, and on a disk that is nearly full whatever is unused, oldest first."""
        await asyncio.to_thread(self._workspaces.measure)
        stale_before = time.time() - _CACHE_SECONDS
        leftovers = [
            Leftover(at, path, partial(self._cache.evict, path, self.in_use), expired=at < stale_before)
            for path, at in self._cache.last_uses().items()
        ]
        leftovers += self._inputs.leftovers()
        containers = self._launchers.docker.kept if self._launchers.docker else None
        if containers:
            leftovers += await containers.leftovers(self.in_use)
        for leftover in sorted(leftovers, key=lambda each: each.used_at):
            if leftover.expired or fullness(leftover.disk) > self._settings.disk_threshold - _MARGIN:
                await leftover.remove()
        busy = self.in_use()  # their containers may be made, and they forgotten, while Docker answers
        kept = await containers.workspaces() if containers else set()
        if kept is not None:
            await self._remove_workspaces_but(kept | busy)
        await self._inputs.measure()

    async def _remove_workspaces_but(self, kept: set[str]) -> None:
        for folder, workspace in self._workspaces.folders():
            if workspace not in kept and workspace not in self.in_use():
                Workspace(workspace).leave_place()  # what comes back goes in the next round
                await remove(folder)

    def in_use(self) -> set[str]:
        """Name the workspaces, cached folders, containers and images of attempts that are not forgotten."""
        jobs = [attempt.job for attempt in self._attempts.values() if attempt.job]
        names = ("venv", "python", "container", "helper", "image")
        facts = {job.facts.get(name, "") for job in jobs for name in names}
        return facts | {job.workspace.path for job in jobs}
