"""Gives a process's workspace the absolute paths that its action's earlier attempts had."""

import asyncio
import errno
import os
import time
from collections.abc import Callable
from functools import partial

from rayfleet_actors.agent.errors import LaunchFailed
from rayfleet_actors.agent.launchers.launcher import Job
from rayfleet_actors.agent.supervisor.folders import NodeFolder, supervisor_pid
from rayfleet_actors.agent.workspace import places
from rayfleet_actors.agent.workspace.workspaces import Workspaces

PATIENCE = 60.0  # beyond its stop_grace, for an earlier attempt that was given up but has not ended
_LOOK_SECONDS = 0.2
_MOST_PLACES = 16
_MOST_CLEARINGS = 5


async def move_in(job: Job, workspaces: Workspaces) -> None:
    """Move the workspace to its action's place, and make the other places that it has had lead there."""
    mover = _Mover(job, workspaces)
    place = await mover.move_in()
    usual = f"{workspaces.common}/{job.launch.key.action}" if workspaces.common else place
    is_usual = usual == place or await mover.add_alias(usual)
    own = [usual, place] if is_usual else [place]
    for earlier in earlier_places(job):
        if earlier not in (usual, place, places.IN_CONTAINER):
            await mover.add_alias(earlier)
    note_places(job, own)


def earlier_places(job: Job) -> list[str]:
    snapshot = job.launch.snapshot
    return snapshot.places[:_MOST_PLACES] if snapshot else []


def note_places(job: Job, own: list[str]) -> None:
    """Keep the earlier places too, even those that this node lacks, as the next may have them."""
    job.facts["places"] = list(dict.fromkeys(own + earlier_places(job)))[:_MOST_PLACES]


class _Mover:
    def __init__(self, job: Job, workspaces: Workspaces) -> None:
        self._job = job
        self._state = workspaces.state
        self._workspace = job.workspace.path
        self._disk = workspaces.disk_of(job.workspace)
        self._deadline = time.monotonic() + job.launch.spec.stop_grace + PATIENCE

    async def move_in(self) -> str:
        for name in (self._job.launch.key.action, self._job.name):
            place = f"{self._disk.shared}/{name}"
            if await self._take(place, partial(places.move_in, self._workspace, place)):
                return place
        raise LaunchFailed(f"its folder {place} is in use; restart the action")

    async def add_alias(self, alias: str) -> bool:
        try:
            return await self._take(alias, partial(places.add_alias, self._workspace, alias))
        except OSError as error:
            self._job.notice(f"absolute paths into {alias} do not hold on this node: {error.strerror}")
            return False

    async def _take(self, place: str, put: Callable[[], bool]) -> bool:
        """Take a place from the dead, and wait a while for an earlier attempt of the same action."""
        clearings = 0
        while not put():
            owner = places.owner_of(place)
            if owner is None or not self._lives(owner):
                clearings += 1
                if clearings > _MOST_CLEARINGS:
                    raise OSError(errno.EBUSY, "something keeps making it anew", place)
                places.clear(place, self._disk.root)
                continue
            holder = os.path.basename(owner.workspace)
            is_earlier_attempt = holder.rpartition(".")[0] == self._job.launch.key.action
            if not is_earlier_attempt or time.monotonic() > self._deadline:
                self._job.notice(
                    f"absolute paths into {place} do not lead to its folders, "
                    f"as the attempt {holder} is using that path on the same machine"
                )
                return False
            self._job.say("waiting for its earlier attempt to end")
            await asyncio.sleep(_LOOK_SECONDS)
        return True

    def _lives(self, owner: places.Owner) -> bool:
        """A node's supervisor lives for as long as its agent or any of its actions does."""
        if owner.state == self._state:
            # This very attempt may have been begun on another disk, by an agent that died.
            return os.path.basename(owner.workspace) != self._job.name
        return supervisor_pid(NodeFolder(owner.state)) is not None
