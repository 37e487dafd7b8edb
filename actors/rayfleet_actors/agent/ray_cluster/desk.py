"""Answers what the programs of an action's Ray cluster ask of their node."""

import json
from collections.abc import Callable
from typing import Annotated

from pydantic import Field, TypeAdapter

from rayfleet.errors import Conflict
from rayfleet.specs.ray_cluster import MOST_WORKERS
from rayfleet_actors.agent.launchers.launcher import Job
from rayfleet_actors.agent.ray_cluster import paths
from rayfleet_actors.agent.ray_cluster.clusters import address_of
from rayfleet_actors.protocol.messages import Head
from rayfleet_actors.protocol.plain import plain
from rayfleet_actors.protocol.workers import WantedWorker, WorkersWish

_MOST_PLACES = 16
_WANTED = TypeAdapter[list[WantedWorker]](Annotated[list[WantedWorker], Field(max_length=MOST_WORKERS)])
_PLACES = TypeAdapter[list[str]](Annotated[list[str], Field(max_length=_MOST_PLACES)])


class RayDesk:
    def __init__(self, head: Head, live_jobs: Callable[[], list[Job]]) -> None:
        self._head = head
        self._live_jobs = live_jobs

    async def answer(self, name: str, subject: str, body: bytes) -> str | None:
        """Answer in JSON, or give None if no live attempt has this name. Bad input raises a ValueError."""
        job = next((job for job in self._live_jobs() if job.known_as == name), None)
        if job is None:
            return None
        if subject == "workers" and job.launch.spec.ray:
            wish = WorkersWish(address_of(job), _WANTED.validate_json(body))
            return json.dumps(plain(await self._head.set_workers(job.launch.key, wish)))
        if subject == "places" and paths.parent_of(job):
            wanted = _PLACES.validate_json(body)
            if not job.launch.spec.image:
                paths.borrow(job, wanted)
            return "null"
        raise Conflict("Only the head of an action's Ray cluster asks for workers, and a worker for places.")
