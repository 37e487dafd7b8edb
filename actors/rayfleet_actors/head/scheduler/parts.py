"""Builds the scheduler's memory from its store, at a start and after each failed transaction.

A failed transaction cannot have changed the actions that it did not touch. Those are taken over as they
are, so that rebuilding takes no longer with a long queue than with a short one.
"""

from collections.abc import Callable, Iterable
from operator import attrgetter

from rayfleet.planning.model import Request
from rayfleet.protocol.views import ENDED_STATES
from rayfleet_actors.head.artifacts.logs import Logs
from rayfleet_actors.head.scheduler.actions.compute import Compute
from rayfleet_actors.head.scheduler.actions.dispatch import Dispatch
from rayfleet_actors.head.scheduler.actions.inputs import Inputs
from rayfleet_actors.head.scheduler.actions.intake import CodeStore, Intake
from rayfleet_actors.head.scheduler.actions.launches import Launches, SecretStore
from rayfleet_actors.head.scheduler.actions.leases import Leases
from rayfleet_actors.head.scheduler.actions.lifecycle import Lifecycle
from rayfleet_actors.head.scheduler.actions.owner import Actions
from rayfleet_actors.head.scheduler.actions.queue import Queue, QueueNotes
from rayfleet_actors.head.scheduler.actions.reports import Reports
from rayfleet_actors.head.scheduler.actions.restarts import Restarts
from rayfleet_actors.head.scheduler.actions.workers import Workers
from rayfleet_actors.head.scheduler.books import Books
from rayfleet_actors.head.scheduler.nodes.owner import Nodes
from rayfleet_actors.head.scheduler.nodes.purchasing import Purchasing
from rayfleet_actors.head.scheduler.nodes.requests import NodeRequests
from rayfleet_actors.head.scheduler.nodes.sightings import Sightings
from rayfleet_actors.head.scheduler.nodes.supply import Supply
from rayfleet_actors.head.scheduler.takeover import Takeover
from rayfleet_actors.head.store.records import Action, Attempt

_LEASE_SECONDS_AFTER_RESTART = 30


class Parts:
    """Makes the scheduler's parts and connects them. Each uses only those that are made before it."""

    def __init__(
        self,
        books: Books,
        logs: Logs,
        secrets: SecretStore,
        code: CodeStore,
        size_of_url: Callable[[str], int],
        new_id: Callable[[], str],
        earlier: "Parts | None" = None,
    ) -> None:
        self.books = books
        if earlier:
            books.planner.inherit(earlier.books.planner)
        self._live: dict[str, Action] = earlier._live if earlier else {}
        self.actions = Actions(books, self._live)
        self.inputs = Inputs(books, self.actions, size_of_url)
        self.queue: Queue = Queue(
            books, self.actions, self.inputs, earlier.queue.notes if earlier else QueueNotes()
        )
        self.lifecycle = Lifecycle(books, self.actions, self.inputs, self.queue)
        self.leases = Leases(books, self.actions, self.lifecycle)
        self.workers = Workers(books, self.actions, self.inputs, self.queue, self.lifecycle)
        self.intake = Intake(books, self.actions, self.inputs, self.queue, secrets, code, new_id)
        self.restarts = Restarts(
            books.history, self.actions, self.inputs, self.queue, self.lifecycle, self.intake
        )

        self.nodes = Nodes(books, self.lifecycle, new_id)
        self.seen = Sightings(books.now)
        self.supply = Supply(books, self.nodes, self.seen, self.lifecycle)
        self.purchasing = Purchasing(books, self.nodes, self.seen, self.actions, self.queue, self.lifecycle)
        self.node_requests = NodeRequests(books, self.nodes, self.seen)

        launches = Launches(books.config, secrets, self.inputs)
        self.dispatch = Dispatch(books, self.actions, self.queue, self.lifecycle, launches, self.nodes.on)
        self.reports = Reports(books, self.actions, self.lifecycle, self.dispatch, logs)
        self.compute = Compute(books)
        self.takeover = Takeover(
            books, self.actions, self.inputs, self.queue, self.lifecycle, self.dispatch, self.nodes, self.seen
        )

        self._doomed: list[Action] = []
        if earlier:
            self._take_over(earlier)
        else:
            self.compute.teach_planner()
            self._restore_all(books.history.live())
        self.queue.commit()

    def _take_over(self, earlier: "Parts") -> None:
        """Read again what the failed transaction has touched, and enter the others in the new books."""
        stored = self._reread(earlier._in_doubt())
        for id, action in stored.items():
            self._live.pop(id, None)
            self.queue.take_back(id, action)
        for id in self.books.history.placed():
            action = self._live.get(id)
            if action and action.placed:
                self._restore_placed(action, action.placed, earlier.books.planner.booked(id))
                self._restore_lease(action)
        for id in self.queue.notes.leases:
            self._restore_lease(self._live[id])
        self._restore_all(filter(None, stored.values()))
        for profile in sorted(earlier.queue.touched_profiles):
            self.queue.resize(profile)

    def _in_doubt(self) -> set[str]:
        return self.books.changes.actions | self.queue.touched | {action.id for action in self._doomed}

    def _reread(self, ids: set[str]) -> dict[str, Action | None]:
        """Load these actions and the rest of their groups, which are planned together."""
        history = self.books.history
        stored = {id: history.get(id) for id in sorted(ids)}
        groups = {action.group_id for action in stored.values() if action and action.group_id}
        members = {id for group in groups for id in history.group(group)}
        return stored | {id: history.get(id) for id in sorted(members - ids)}

    def _restore_all(self, stored: Iterable[Action]) -> None:
        live = sorted((one for one in stored if one.state not in ENDED_STATES), key=attrgetter("seq"))
        self._live.update((action.id, action) for action in live)
        for action in live:
            self._restore(action)

    def _restore(self, action: Action) -> None:
        if action.placed:
            self._restore_placed(action, action.placed)
        if action.defect:
            self._doomed.append(action)
        elif not action.placed:
            ruined_dependency = self.queue.admit(action)
            if ruined_dependency:
                self._doomed.append(action)
        self._restore_lease(action)

    def _restore_placed(self, action: Action, attempt: Attempt, request: Request | None = None) -> None:
        self.books.contact(attempt.node).actions[action.id] = action
        if request:  # it saves parsing the spec
            self.dispatch.rebook(request, attempt)
        else:
            self.dispatch.restore(action, attempt)

    def _restore_lease(self, action: Action) -> None:
        if action.lease or action.of_executor:
            self.leases.grant(action.id, _LEASE_SECONDS_AFTER_RESTART)

    def give_up_on_the_doomed(self) -> None:
        """End the actions that cannot go on. Loading only finds them, as it must work on a full disk."""
        while self._doomed:
            self.lifecycle.give_up(self._doomed.pop())
