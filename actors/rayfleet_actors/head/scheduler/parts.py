"""Builds the scheduler's memory from its store, at a start and after each failed transaction."""

from collections.abc import Callable

from rayfleet_actors.head.artifacts.logs import Logs
from rayfleet_actors.head.scheduler.actions.dispatch import Dispatch
from rayfleet_actors.head.scheduler.actions.inputs import Inputs
from rayfleet_actors.head.scheduler.actions.intake import CodeStore, Intake
from rayfleet_actors.head.scheduler.actions.launches import Launches, SecretStore
from rayfleet_actors.head.scheduler.actions.leases import Leases
from rayfleet_actors.head.scheduler.actions.lifecycle import Lifecycle
from rayfleet_actors.head.scheduler.actions.owner import Actions
from rayfleet_actors.head.scheduler.actions.queue import Queue
from rayfleet_actors.head.scheduler.actions.reports import Reports
from rayfleet_actors.head.scheduler.actions.restarts import Restarts
from rayfleet_actors.head.scheduler.books import Books
from rayfleet_actors.head.scheduler.nodes.owner import Nodes
from rayfleet_actors.head.scheduler.nodes.purchasing import Purchasing
from rayfleet_actors.head.scheduler.nodes.requests import NodeRequests
from rayfleet_actors.head.scheduler.nodes.sightings import Sightings
from rayfleet_actors.head.scheduler.nodes.supply import Supply
from rayfleet_actors.head.scheduler.takeover import Takeover
from rayfleet_actors.head.store.records import Action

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
    ) -> None:
        self.books = books
        self.actions = Actions(books)
        self.inputs = Inputs(books, self.actions, size_of_url)
        self.queue = Queue(books, self.actions, self.inputs)
        self.lifecycle = Lifecycle(books, self.actions, self.inputs, self.queue)
        self.leases = Leases(books, self.actions, self.lifecycle)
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
        self.takeover = Takeover(
            books, self.actions, self.inputs, self.queue, self.lifecycle, self.dispatch, self.nodes, self.seen
        )

        self._doomed: list[Action] = []
        for action in self.actions.live.values():
            self._restore(action)

    def _restore(self, action: Action) -> None:
        if action.placed:
            self.dispatch.restore(action, action.placed)
        if action.defect:
            self._doomed.append(action)
        elif not action.placed:
            ruined_dependency = self.queue.admit(action)
            if ruined_dependency:
                self._doomed.append(action)
        if action.lease:
            self.leases.grant(action.id, _LEASE_SECONDS_AFTER_RESTART)

    def give_up_on_the_doomed(self) -> None:
        """End the actions that cannot go on. Loading only finds them, as it must work on a full disk."""
        while self._doomed:
            self.lifecycle.give_up(self._doomed.pop())
