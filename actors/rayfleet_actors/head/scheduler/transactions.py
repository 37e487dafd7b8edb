"""Keeps the scheduler's memory in step with its store.

Each call that changes anything is one transaction. If it cannot be stored, memory is rebuilt from the
store, and no order that it made is sent.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rayfleet.errors import FleetError, StoreError
from rayfleet_actors.head.config import FleetConfig
from rayfleet_actors.head.scheduler.books import Changes
from rayfleet_actors.head.scheduler.clock import Clock
from rayfleet_actors.head.scheduler.errors import IllegalTransition
from rayfleet_actors.head.scheduler.parts import Parts
from rayfleet_actors.head.store.database import Store

# On a full disk every agent's report would fail, and each would cost a rebuild. So for this many times as
# long as the last rebuild took, a transaction begins only once a trial write has succeeded.
_WARY_FOR = 20


class Transactions(ABC):
    def __init__(self, config: FleetConfig, store: Store, clock: Clock) -> None:
        self.config = config
        self.store = store
        self.on_change: Callable[[Changes], None] = lambda changes: None
        self._clock = clock
        self._wary_until = -math.inf
        self._load()

    @abstractmethod
    def _build(self, earlier: Parts | None) -> Parts:
        """Make the parts from the store, and from what is still sound in the `earlier` ones."""

    def _load(self, earlier: Parts | None = None) -> None:
        self._parts = self._build(earlier)
        self._books = self._parts.books
        self._stale = False  # while it is true, memory may differ from the store

    @contextmanager
    def atomically(self) -> Iterator[None]:
        """Run one transaction. A refused request inside it has changed nothing, so it may be caught."""
        if self.store.db.in_transaction:
            yield
            return
        if self._stale:  # even reading the store failed last time
            self._load()
            raise StoreError("The scheduler has just recovered its store; try again.")
        if self._clock.steady() < self._wary_until:
            self.store.shelf("meta").put("tried_at", self._clock())
            self._wary_until = -math.inf
        try:
            with self.store.transaction():
                self._stale = True
                self._parts.give_up_on_the_doomed()
                yield
                self._parts.dispatch.place()
                self._parts.actions.flush()
        except BaseException as error:
            if self._stale:
                self._recover(error)
            raise
        self._stale = False
        self._parts.queue.commit()
        changes = self._books.changes
        self._books.changes = Changes()
        self._books.decisions.publish()
        self.on_change(changes)

    def _recover(self, error: BaseException) -> None:
        """Rebuild memory. An unforeseen error may have left any of it half changed, so then none is kept."""
        began = self._clock.steady()
        is_foreseen = isinstance(error, FleetError | IllegalTransition)
        self._load(self._parts if is_foreseen else None)
        if isinstance(error, StoreError):
            now = self._clock.steady()
            self._wary_until = now + (now - began) * _WARY_FOR
