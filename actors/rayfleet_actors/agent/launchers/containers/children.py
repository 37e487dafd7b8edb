"""Containers that an action started with its label. They count as its own, and end with it."""

import asyncio
import logging
import os
from collections import defaultdict
from contextlib import suppress
from typing import Any

import tenacity

from rayfleet_actors.agent.launchers.containers.commands import runs_in
from rayfleet_actors.agent.launchers.containers.engine import Engine, EngineError, labelled
from rayfleet_actors.agent.launchers.containers.labels import PARENT
from rayfleet_actors.agent.supervisor import protocol
from rayfleet_actors.agent.tracker import Container

_log = logging.getLogger(__name__)


def children_of_node(client: Any, mark: str, running: bool = False) -> list[dict[str, Any]]:
    found = labelled(client, PARENT, running=running)
    return [container for container in found if container["Labels"][PARENT].startswith(f"{mark}.")]


class Children:
    def __init__(self, engine: Engine, mark: str) -> None:
        self._engine = engine
        self._mark = mark
        self._known: dict[str, list[Container]] = {}
        self._listing: asyncio.Task[None] | None = None

    def known(self) -> dict[str, list[Container]]:
        """Return the containers as last listed, by their parent's name. A sample never waits for Docker."""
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
            running = await self._engine.run(lambda client: children_of_node(client, self._mark, True))
            for found in running:
                parent = found["Labels"][PARENT].partition(".")[2]
                known[parent].append(before.get(found["Id"]) or await self._look_up(found["Id"]))
            self._known = dict(known)

    async def _look_up(self, container: str) -> Container:
        facts = await self._engine.call("inspect_container", container)
        return Container(container, facts["State"]["Pid"] or None)

    async def end(self, parent: str) -> list[Container]:
        """Remove an attempt's containers until none is left, as one may start another meanwhile.

        Returns those that still run when the time for that is up.
        """
        label = f"{PARENT}={self._mark}.{parent}"
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_result(bool) | tenacity.retry_if_exception_type(EngineError),
            wait=tenacity.wait_incrementing(start=0, increment=0.05, max=1),
            stop=tenacity.stop_after_delay(protocol.KILL_PATIENCE),
        )
        try:
            await retrying(self._remove_labelled, label)
        except tenacity.RetryError:
            _log.error("Docker does not remove the containers labelled %s", label)
            return [child for child in self._known.get(parent, []) if runs_in(child.pid, child.id)]
        return []

    async def _remove_labelled(self, label: str) -> int:
        """Remove the containers with this label, and return how many there were."""
        if not os.access(self._engine.socket, os.W_OK):
            return 0
        children = await self._engine.labelled(label)
        await asyncio.gather(*(self._engine.remove(child["Id"]) for child in children))
        return len(children)
