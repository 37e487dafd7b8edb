"""Ended containers and images that the node keeps for a while, and when each may go."""

import asyncio
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from rayfleet.specs.container_rules import OUTPUT_FOLDER
from rayfleet_actors.agent.launchers.containers.engine import Engine, EngineError
from rayfleet_actors.agent.launchers.containers.images import Images
from rayfleet_actors.agent.launchers.containers.labels import ACTION, NODE, Origin
from rayfleet_actors.agent.launchers.launcher import Leftover
from rayfleet_actors.agent.supervisor.folders import NodeFolder
from rayfleet_actors.agent.tracker import Tracker
from rayfleet_actors.agent.workspace.workspaces import Workspace

KEPT_CONTAINERS = 20  # of ended actions, for a restart in the same one
KEPT_SECONDS = 86400
_HELPER_SECONDS = 60

_InUse = Callable[[], set[str]]


def workspace_of(container: dict[str, Any]) -> str | None:
    """Return the path of a listed container's workspace. A helper has none."""
    if origin := Origin.from_labels(container["Labels"]):
        return origin.workspace
    # A label that cannot be read must not make its outputs look like nobody's.
    for mount in container.get("Mounts") or ():
        if mount["Destination"] == OUTPUT_FOLDER:
            return str(mount["Source"]).removesuffix(".outputs")
    return None


def _last_use(container: dict[str, Any]) -> float:
    with suppress(OSError):
        if workspace := workspace_of(container):
            return os.stat(Workspace(workspace).work).st_mtime
    return float(container["Created"])


class Kept:
    def __init__(self, engine: Engine, images: Images, folder: NodeFolder, tracker: Tracker) -> None:
        self._engine = engine
        self._images = images
        self._folder = folder
        self._tracker = tracker
        self._own_label = f"{NODE}={folder.mark}"
        self._disk: str | None = None
        self.choosing = asyncio.Lock()  # whether an ended container is restarted or removed

    def watch_disk(self, info: dict[str, Any]) -> str:
        """Return a path on the disk where Docker keeps its files, and have the tracker measure that disk."""
        root = str(info["DockerRootDir"])
        self._disk = root if os.path.isdir(root) else self._folder.state
        if Path(self._disk) not in self._tracker.disks:
            self._tracker.disks.append(Path(self._disk))
        return self._disk

    async def workspaces(self) -> set[str] | None:
        """List the workspaces that containers mount. Returns None while Docker cannot say."""
        with suppress(EngineError):
            containers = await self._engine.labelled(self._own_label)
            return set(filter(None, map(workspace_of, containers)))
        return None

    async def leftovers(self, in_use: _InUse) -> list[Leftover]:
        try:
            disk = self._disk or self.watch_disk(await self._engine.call("info"))
            containers = await self._engine.labelled(self._own_label)
        except EngineError:
            return []
        images = [
            Leftover(used_at, disk, partial(self._remove_image, image, in_use))
            for image, used_at in self._images.own().items()
        ]
        return images + self._idle_containers(containers, disk, in_use)

    def _idle_containers(self, containers: list[dict[str, Any]], disk: str, in_use: _InUse) -> list[Leftover]:
        found = []
        busy = in_use() | self._images.derived.helpers
        kept_actions: set[str] = set()
        for container in sorted(containers, key=_last_use, reverse=True):
            if container["Id"] in busy:
                continue
            action = container["Labels"].get(ACTION)
            workspace = workspace_of(container)
            used_at = _last_use(container)
            idle_for = time.time() - used_at
            if action:
                surplus = action in kept_actions or len(kept_actions) >= KEPT_CONTAINERS
                expired = surplus or idle_for > KEPT_SECONDS or container["State"] == "running"
                kept_actions.add(action)
            elif idle_for > _HELPER_SECONDS:  # a helper that a killed agent has left
                expired = True
            else:
                continue
            removal = partial(self._remove_container, container["Id"], workspace, in_use)
            found += [Leftover(used_at, path, removal, expired) for path in (disk, workspace) if path]
        return found

    async def _remove_container(self, container: str, workspace: str | None, in_use: _InUse) -> None:
        async with self.choosing:
            if {container, workspace} & in_use():
                return
            with suppress(EngineError):
                await self._engine.remove(container)
                if workspace:
                    await Workspace(workspace).remove()

    async def _remove_image(self, image: str, in_use: _InUse) -> None:
        if image not in in_use():
            await self._images.remove(image)
