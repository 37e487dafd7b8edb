"""Removes what ended attempts leave behind. It touches only what this node made."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from rayfleet.specs.settings import FleetSettings
from rayfleet_actors.agent.attempt import Attempt
from rayfleet_actors.agent.tracker.machine import read_disks, share_used
from rayfleet_actors.agent.workspace.cache import Cache
from rayfleet_actors.agent.workspace.workspaces import Workspaces, remove
from rayfleet_actors.protocol.messages import AttemptKey

if TYPE_CHECKING:
    from rayfleet_actors.agent.launchers.containers.launcher import DockerLauncher

_MARGIN = 0.05  # tidying begins this far below the level at which the node takes no new action
_CACHE_SECONDS = 7 * 86400


class Leftover(NamedTuple):
    used_at: float
    disk: str  # a path on it
    remove: Callable[[], Awaitable[None]]
    expired: bool = False  # goes even while there is room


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
        docker: Callable[[], "DockerLauncher | None"],
    ) -> None:
        self._settings, self._attempts, self._workspaces = settings, attempts, workspaces
        self._cache, self._docker = cache, docker

    async def remove(self, attempt: Attempt) -> None:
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
        await asyncio.to_thread(self._workspaces.measure)
        stale_before = time.time() - _CACHE_SECONDS
        leftovers = [
            Leftover(at, path, partial(self._cache.evict, path, self._in_use), at < stale_before)
            for path, at in self._cache.last_uses().items()
        ]
        docker = self._docker()
        leftovers += await docker.leftovers(self._in_use) if docker else []
        for leftover in sorted(leftovers, key=lambda each: each.used_at):
            if leftover.expired or fullness(leftover.disk) > self._settings.disk_threshold - _MARGIN:
                await leftover.remove()
        busy = self._in_use()  # their containers may be made, and they forgotten, while Docker answers
        kept = await docker.kept_workspaces() if docker else set()
        if kept is not None:
            await self._remove_workspaces_but(kept | busy)

    async def _remove_workspaces_but(self, kept: set[str]) -> None:
        for root in self._workspaces.roots:
            for path in (f"{root}/{name}" for name in os.listdir(root)):
                stem = path.removesuffix(".lifted").rpartition(".")[0]
                if stem not in kept and stem not in self._in_use():
                    await remove(path)

    def _in_use(self) -> set[str]:
        """The workspaces, cached folders, containers and images of attempts that are not forgotten."""
        jobs = [attempt.job for attempt in self._attempts.values() if attempt.job]
        facts = {job.facts.get(name, "") for job in jobs for name in ("venv", "container", "helper", "image")}
        return facts | {job.workspace.path for job in jobs}
