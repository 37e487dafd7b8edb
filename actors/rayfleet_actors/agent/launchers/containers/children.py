"""Containers that an action started with its label. They count as its own, and end with it."""

import asyncio
import logging
import os
from collections import defaultdict
from contextlib import suppress
from typing import Any

from rayfleet_actors.agent.launchers.containers.engine import PARENT, Engine, EngineError, labelled
from rayfleet_actors.agent.tracker import Container

_log = logging.getLogger(__name__)
_TRIES = 120


def children_of_node(client: Any, mark: str, running: bool = False) -> list[dict[str, Any]]:
    found = labelled(client, PARENT, running=running)
    return [container for container in found if container["Labels"][PARENT].startswith(f"{mark}.")]


class Children:
    def __init__(self, engine: Engine, mark: str) -> None:
        self._engine, self._mark = engine, mark
        self._known: dict[str, list[Container]] = {}
        self._listing: asyncio.Task[None] | None = None

    def known(self) -> dict[str, list[Container]]:
        """By their parent's name, as last listed: a sample never waits for Docker."""
        if self._listing is None or self._listing.done():
            self._listing = asyncio.create_task(self._list())
        return self._known

    def close(self) -> None:
        if self._listing:
            self._listing.cancel()

    async def _list(self) -> None:
        before = {child.id: child for children in self._known.values() for child in children}
        known = defaultdict(list)
        with suppress(EngineError):
            for found in await self._engine.run(lambda client: children_of_node(client, self._mark, True)):
                if not (child := before.get(found["Id"])):
                    facts = await self._engine.call("inspect_container", found["Id"])
                    child = Container(found["Id"], facts["State"]["Pid"] or None)
                known[found["Labels"][PARENT].partition(".")[2]].append(child)
            self._known = dict(known)

    async def end(self, parent: str) -> None:
        label = f"{PARENT}={self._mark}.{parent}"
        for tried in range(_TRIES):
            if not os.access(self._engine.socket, os.W_OK):
                return
            with suppress(EngineError):
                if not (children := await self._engine.run(lambda client: labelled(client, label))):
                    return
                await asyncio.gather(*(self._engine.remove(child["Id"]) for child in children))
            await asyncio.sleep(min(1, 0.05 * tried))
        _log.error("Docker does not remove the containers labelled %s", label)
