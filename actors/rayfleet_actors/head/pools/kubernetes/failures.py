"""Remembers which services' versions have failed, as Kubernetes does not.

It withdraws its verdict at any sign of progress, such as one more pod that cannot start either. Here a
failure that was once shown stands until that version serves after all, or the service is deployed again.
"""

import logging
from contextlib import suppress
from dataclasses import asdict, dataclass

from rayfleet.errors import StoreError
from rayfleet.storage.versions import Format
from rayfleet_actors.head.pools.kubernetes.api import Object
from rayfleet_actors.head.pools.kubernetes.ownership import SERVICE_LABEL, labels_of, version_number
from rayfleet_actors.head.pools.kubernetes.rollouts import Rollout
from rayfleet_actors.head.store.database import Shelf
from rayfleet_actors.head.stored import Reader, Unreadable

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Failure:
    uid: str  # of the workload, as a name can be used again
    generation: int
    version: int | None
    cause: str


_FORMAT = Format("failure")
_READER = Reader(_FORMAT, _Failure)


class Failures:
    def __init__(self, shelf: Shelf) -> None:
        self._shelf = shelf
        self._known: dict[str, _Failure] = {}  # by service
        for name, stored in shelf.items():
            try:
                self._known[name] = _READER.load(stored, f"of the service {name}")
            except Unreadable as error:
                logger.error("%s", error)

    def note(self, workload: Object, rollout: Rollout) -> None:
        """Take in what Kubernetes says of a workload now."""
        name = labels_of(workload)[SERVICE_LABEL]
        known = self._known.get(name)
        metadata = workload["metadata"]
        if known and known.uid == metadata["uid"] and known.generation > metadata["generation"]:
            return  # a slow answer, overtaken by a later one
        failed_before = self.of(workload) is not None
        if rollout.settled and failed_before:
            logger.info("Service %s: version %s serves after all", name, version_number(workload))
            self.forget(name)
        elif rollout.failure and not rollout.settled and not failed_before:
            failure = _Failure(
                metadata["uid"], metadata["generation"], version_number(workload), rollout.failure
            )
            logger.info("Service %s: version %s has failed: %r", name, failure.version, failure.cause)
            self._known[name] = failure
            with suppress(StoreError):  # reading must go on while the disk is full
                self._shelf.put(name, _FORMAT.stamp(asdict(failure)))

    def of(self, workload: Object) -> str | None:
        """Say why the workload's latest version failed, if it has."""
        failure = self._known.get(labels_of(workload)[SERVICE_LABEL])
        latest = (workload["metadata"]["uid"], version_number(workload))
        return failure.cause if failure and (failure.uid, failure.version) == latest else None

    def forget(self, name: str) -> None:
        if self._known.pop(name, None):
            with suppress(StoreError):
                self._shelf.delete(name)
