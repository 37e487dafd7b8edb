"""The history of a cluster that is down, read from its saved store."""

import time
from collections.abc import Mapping, Sequence

from rayfleet.protocol.views import ActionView, CostView
from rayfleet_actors.head.scheduler.views.actions import action_view
from rayfleet_actors.head.store.billing import cost_view
from rayfleet_actors.head.store.database import Store
from rayfleet_actors.head.store.history import History
from rayfleet_actors.head.store.references import References


class SavedHistory:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._history = History(store)

    def cost(self, by: str = "action", since: float | None = None) -> CostView:
        return cost_view(self._store, time.time(), by, since)

    def actions(
        self,
        states: Sequence[str] = (),
        labels: Mapping[str, str] | None = None,
        name: str | None = None,
        project: str | None = None,
        limit: int = 1000,
        after: str | None = None,
    ) -> list[ActionView]:
        ids = self._history.select(states, labels or {}, {"name": name, "project": project}, limit, after)
        found = filter(None, map(self._history.get, ids))
        snapshot_of = References(self._store).snapshot
        return [action_view(action, self._history, time.time(), snapshot_of(action.id)) for action in found]
