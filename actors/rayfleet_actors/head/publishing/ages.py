"""Which operations are too old to be carried out."""

from contextlib import suppress

from rayfleet.errors import StoreError
from rayfleet.protocol.epochs import format_time
from rayfleet_actors.head.scheduler.core import Scheduler

_DAY = 24 * 3600


class Ages:
    def __init__(self, scheduler: Scheduler, now: float) -> None:
        self._born_at = _birth(scheduler, now)
        self._remembered_for = max(scheduler.config.settings.retention.age, _DAY)

    def refusal(self, sent_at: float | None, now: float) -> str | None:
        """Say why a message of this time is not carried out, if it is not."""
        if sent_at is None:
            return None
        if sent_at < self._born_at - _DAY:
            cause = f"over a day before this cluster began, at {format_time(self._born_at)}"
        elif sent_at < now - self._remembered_for:
            cause = "longer ago than retention.age, so it may have been carried out and forgotten"
        else:
            return None
        return f"it was sent at {format_time(sent_at)}, {cause}; send it again if it is still wanted"


def _birth(scheduler: Scheduler, now: float) -> float:
    """Find when the cluster began. That is kept in its store, so it outlives `down` and the head's loss."""
    shelf = scheduler.store.shelf("cluster")
    born_at = shelf.number("born_at")
    if born_at is None:
        oldest = scheduler.events(0, 1)  # a store may be older than its Kafka, or than this record
        born_at = min(oldest[0]["at"], now) if oldest else now
        with suppress(StoreError):  # it is worked out again at the next start
            shelf.put("born_at", born_at)
    return born_at
