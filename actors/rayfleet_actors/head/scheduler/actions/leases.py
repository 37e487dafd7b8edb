"""Ends the leases whose owners have stopped renewing them."""

from rayfleet_actors.head.scheduler.actions.lifecycle import Lifecycle
from rayfleet_actors.head.scheduler.actions.owner import Actions
from rayfleet_actors.head.scheduler.actions.reasons import Reason
from rayfleet_actors.head.scheduler.books import Books

_TICK_SECONDS = 2  # at most, when all is well


class Leases:
    def __init__(self, books: Books, actions: Actions, lifecycle: Lifecycle) -> None:
        self._books = books
        self._actions = actions
        self._lifecycle = lifecycle
        self._deadlines: dict[str, float] = {}
        self._ticked_at = books.clock.steady()

    def grant(self, id: str, seconds: float) -> None:
        self._deadlines[id] = self._books.clock.steady() + seconds

    def renew(self, id: str, seconds: float) -> None:
        if id in self._deadlines:
            self.grant(id, seconds)

    def tick(self) -> None:
        now = self._books.clock.steady()
        stalled_for = now - self._ticked_at - _TICK_SECONDS
        self._ticked_at = now
        if stalled_for > 0:
            # While the scheduler itself stalls, owners cannot renew.
            self._deadlines = {id: deadline + stalled_for for id, deadline in self._deadlines.items()}
        expired = [id for id, deadline in self._deadlines.items() if deadline < now]
        for id in expired:
            del self._deadlines[id]
            if action := self._actions.live.get(id):
                self._lifecycle.interrupt(action, "stop", Reason("lease_expired", "its owner is gone"))
