"""Makes the absolute paths of a cluster's head hold on the machines of its workers.

Ray passes such paths on: that of the program's modules, and of each file that a dataset reads. On another
machine they lead to one of the workers there, which has the same code and inputs.
"""

import os
from collections.abc import Iterable
from contextlib import suppress

from rayfleet_actors.agent.launchers.launcher import Job
from rayfleet_actors.agent.workspace import places


def parent_of(job: Job) -> str | None:
    """Name the action whose worker this is."""
    parent: str | None = job.facts.get("ray", {}).get("parent")
    return parent


def borrow(worker: Job, wanted: Iterable[str]) -> None:
    """Take those of the head's places that neither it nor another worker has on this machine."""
    for place in wanted:
        if not _is_of(place, parent_of(worker)):
            continue
        try:
            if os.path.islink(place) and not os.path.exists(place):  # left by a worker whose node died
                os.unlink(place)
            places.add_alias(worker.workspace.path, place)
        except OSError as error:
            worker.notice(f"absolute paths into {place} do not hold on this node: {error.strerror}")


def pass_on(leaving: Job, live: Iterable[Job]) -> None:
    """Hand a worker's borrowed places to another of its cluster, with no moment in which they fail."""
    parent = parent_of(leaving)
    # One whose processes have ended may still be saving, but it will pass them on in its turn.
    heirs = [job for job in _workers_of(parent, live) if job is not leaving]
    if not heirs:
        return
    for alias in _borrowed_by(leaving):
        with suppress(OSError):
            places.pass_alias(alias, heirs[0].workspace.path)


def take_back(action: str, live: Iterable[Job]) -> None:
    for worker in _workers_of(action, live):
        for alias in _borrowed_by(worker):
            with suppress(OSError):
                os.unlink(alias)


def _workers_of(parent: str | None, live: Iterable[Job]) -> list[Job]:
    return [
        job for job in live if parent and parent_of(job) == parent and places.place_of(job.workspace.path)
    ]


def _borrowed_by(worker: Job) -> list[str]:
    return [
        alias for alias in places.aliases_held_by(worker.workspace.path) if _is_of(alias, parent_of(worker))
    ]


def _is_of(place: str, action: str | None) -> bool:
    """A place is named after its action, or after an attempt of it."""
    name = os.path.basename(place)
    return action in (name, name.rpartition(".")[0])
