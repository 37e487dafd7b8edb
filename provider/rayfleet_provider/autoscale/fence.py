"""Keeps a head that has been replaced away from the machines, which are its successor's now.

The provider asks the bucket itself before each change. The scheduler's word would not do: after a pause of
the head's machine, the autoscaler may well wake first.
"""

import logging
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, cast

from rayfleet.errors import FleetError
from rayfleet.protocol import epochs
from rayfleet.protocol.epochs import Epoch, Tenure
from rayfleet.specs.settings import FleetSettings
from rayfleet.storage.objects import Objects
from rayfleet_provider import tags
from rayfleet_provider.autoscale.inventory import SWITCHED_OFF
from rayfleet_provider.cloud import Cloud
from rayfleet_provider.errors import CloudError

_PATIENCE_SECONDS = 2
_ASK_AGAIN_AFTER = 10  # seconds, when the bucket has not answered
# Each command of a machine's set-up begins with `shell`.
_CHANGES = ("launch", "tag", "terminate", "stop", "resume", "shell", "command_runner")

logger = logging.getLogger(__name__)


class NotInCharge(CloudError):
    """This head may not change any machine."""


class Fence:
    """Says whether this head may change machines. Any thread may ask. With no bucket, it always may."""

    def __init__(
        self, cloud: Cloud, objects: Objects | None, state: Path, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._cloud = cloud
        self._objects = objects
        self._state = state
        self._clock = clock
        self._unanswered_at = float("-inf")
        self._successors: dict[Epoch, str] = {}
        self._tenure: Tenure | None = None  # as it was last read
        self._last_obstacle: str | None = None

    @classmethod
    def of(cls, cloud: Cloud, state: Path) -> "Fence":
        storage = FleetSettings.of({"provider": cloud.provider}).storage
        if storage is None:
            return cls(cloud, None, state)
        from rayfleet.storage.opening import open_storage  # slow to import

        return cls(cloud, open_storage(storage, cloud.cluster_name, patience=_PATIENCE_SECONDS), state)

    def guarded_cloud(self) -> Cloud:
        """Give the cloud, with every call that could change a machine behind this fence."""
        return cast(Cloud, _Guarded(self._cloud, self)) if self._objects else self._cloud

    def is_in_charge(self) -> bool:
        return self.obstacle() is None

    def obstacle(self) -> str | None:
        if self._objects is None:
            return None
        try:
            obstacle = self._find_obstacle(self._objects)
        except (FleetError, OSError) as error:
            obstacle = f"It cannot tell whether it is in charge. {error}"
        if obstacle and obstacle != self._last_obstacle:
            logger.warning("This head leaves the machines alone. %s", obstacle)
        self._last_obstacle = obstacle
        return obstacle

    def _find_obstacle(self, objects: Objects) -> str | None:
        tenure = self._read_tenure(str(objects))
        if not (tenure.in_charge and tenure.epoch):
            return tenure.refusal or "Its scheduler has yet to take charge."
        has_answered = self._ask(objects, tenure.epoch)
        if successor := self._successors.get(tenure.epoch):
            return f"It has been replaced by {successor}."
        return None if has_answered else self._rival()

    def _read_tenure(self, storage: str) -> Tenure:
        """Read this head's record. If that is damaged the last one stands, or no machine could be ended."""
        tenure = Tenure.read(self._state, storage)
        is_blank = tenure == Tenure(storage)
        if is_blank and self._tenure:
            return self._tenure
        self._tenure = tenure
        return tenure

    def _ask(self, objects: Objects, epoch: Epoch) -> bool:
        """Look for a successor, and say whether the answer is known."""
        if epoch in self._successors:
            return True
        if self._clock() - self._unanswered_at < _ASK_AGAIN_AFTER:
            return False
        try:
            if successor := epochs.successor(objects, epoch):
                self._successors[epoch] = successor
        except FleetError:
            self._unanswered_at = self._clock()
            return False
        return True

    def _rival(self) -> str | None:
        """Ask the cloud in the bucket's place: a successor would be one more head among its machines."""
        heads = [
            each.id
            for each in self._cloud.instances()
            if each.tags.get(tags.KIND) == tags.HEAD and each.state not in SWITCHED_OFF
        ]
        if len(heads) <= 1:
            return None
        return (
            f"The bucket does not answer, and the cluster has several heads ({', '.join(sorted(heads))}). "
            "End the one that was replaced."
        )


class _Guarded:
    def __init__(self, cloud: Cloud, fence: Fence) -> None:
        self._cloud = cloud
        self._fence = fence

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._cloud, name)
        return partial(self._change, found) if name in _CHANGES else found

    def _change(self, call: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        if obstacle := self._fence.obstacle():
            raise NotInCharge(f"This head may not change machines. {obstacle}")
        return call(*arguments, **options)
