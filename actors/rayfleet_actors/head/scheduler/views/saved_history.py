"""The history of a cluster that is down, read from its saved store."""

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import IO

from rayfleet.errors import NotFound
from rayfleet.planning.steps import finish
from rayfleet.protocol.group_logs import prefixed
from rayfleet.protocol.views import ActionView, CostView
from rayfleet.storage.repository import Source
from rayfleet_actors.head.artifacts.group_logs import MemberLog
from rayfleet_actors.head.artifacts.log_reading import whole_log
from rayfleet_actors.head.artifacts.logs import Logs
from rayfleet_actors.head.scheduler.views.actions import action_view
from rayfleet_actors.head.scheduler.views.families import add_parts
from rayfleet_actors.head.scheduler.views.saved_files import SavedFiles
from rayfleet_actors.head.store.billing import cost_view
from rayfleet_actors.head.store.database import Store
from rayfleet_actors.head.store.families import members_of
from rayfleet_actors.head.store.history import History
from rayfleet_actors.head.store.records import Action
from rayfleet_actors.head.store.references import References


class SavedHistory:
    def __init__(self, store: Store, files: SavedFiles) -> None:
        self.source: Source = files  # of the trees that views name in `saved`
        self._store = store
        self._files = files
        self._history = History(store)
        self._references = References(store)

    def cost(self, by: str = "action", since: float | None = None) -> CostView:
        return finish(cost_view(self._store, time.time(), by, since))

    def action(self, reference: str) -> ActionView:
        """Find an action by its id, the start of its id, or its name."""
        action = self._history.get(self._history.resolve(reference))
        if action is None:
            raise NotFound(f"There is no action {reference[:100]!r}.")
        return self._view(action)

    def actions(
        self,
        states: Sequence[str] = (),
        labels: Mapping[str, str] | None = None,
        name: str | None = None,
        project: str | None = None,
        limit: int = 1000,
        after: str | None = None,
    ) -> list[ActionView]:
        columns = {"name": name, "project": project}
        ids = finish(self._history.select(states, labels or {}, columns, limit, after))
        return [self._view(action) for action in map(self._history.get, ids) if action]

    def _view(self, action: Action) -> ActionView:
        is_old = self._files.has_old_outputs(action.id)
        snapshot = None if is_old else self._references.snapshot(action.id)
        view = action_view(action, self._history, time.time(), snapshot)
        view["has_outputs"] |= is_old
        add_parts(view, action, self._store, time.time(), self._history.get)
        return view

    def log_bytes(self, id: str, attempt: int | None = None, tail: int | None = None) -> Iterator[bytes]:
        view = self.action(id)
        logs = Logs(self._files.logs_folder(view["id"]), most_bytes=0)  # the limit is only for writing
        return whole_log(logs, view, attempt, tail)

    def group_log_bytes(self, id: str, tail: int | None = None) -> Iterator[bytes]:
        for member in members_of(self._store, self.action(id)["id"]):
            log = MemberLog(Logs(self._files.logs_folder(member.id), most_bytes=0), member, None, tail)
            while log.has_more:
                yield prefixed(member.role, log.read(follow=False))

    def outputs_archive(self, id: str) -> IO[bytes] | None:
        """Open the tar of an action that has outputs but no `saved`, because the first release kept them."""
        return self._files.old_outputs(self.action(id)["id"])
