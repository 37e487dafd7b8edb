"""The scheduler as one synchronous object, with no network, thread or clock of its own.

Each call that changes anything is one transaction. If it cannot be stored, memory is rebuilt from the
store, exactly as after a crash, and no order that it made is sent.
"""

import secrets as randomness
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, cast

from rayfleet.errors import Conflict, NotFound, StoreError
from rayfleet.protocol.exchange import CloudReport, MachineOrders
from rayfleet.protocol.views import (
    ENDED_STATES,
    LIVE_STATES,
    ActionView,
    CostView,
    DryRunView,
    EventView,
    LeaseView,
    NodeTypeView,
    NodeView,
    SampleView,
    State,
)
from rayfleet_actors.head.artifacts.logs import Logs
from rayfleet_actors.head.config import FleetConfig
from rayfleet_actors.head.scheduler.actions.dispatch import BlobStore, Dispatch, SecretStore
from rayfleet_actors.head.scheduler.actions.intake import Intake, Origin
from rayfleet_actors.head.scheduler.actions.lifecycle import Lifecycle
from rayfleet_actors.head.scheduler.actions.queue import Queue
from rayfleet_actors.head.scheduler.books import Books, Changes
from rayfleet_actors.head.scheduler.cluster import AgentWish, ClaimWish, ClusterView
from rayfleet_actors.head.scheduler.nodes import requests as node_requests
from rayfleet_actors.head.scheduler.nodes.lifecycle import Nodes
from rayfleet_actors.head.scheduler.nodes.supply import Supply
from rayfleet_actors.head.scheduler.views.actions import action_view
from rayfleet_actors.head.scheduler.views.nodes import node_type_views, node_views
from rayfleet_actors.head.scheduler.views.preview import preview
from rayfleet_actors.head.store import billing, retention
from rayfleet_actors.head.store.database import Store
from rayfleet_actors.head.store.records import Action, Leaving
from rayfleet_actors.protocol.messages import AttemptKey, Orders, Report, StaleSession, Submitter

LEASE_SECONDS = 10
_LEASE_SECONDS_AFTER_RESTART = 30
_TICK_SECONDS = 2  # at most, when all is well
_NOWHERE = Submitter()


def _random_id() -> str:
    return randomness.token_hex(6)


class Scheduler:
    def __init__(
        self,
        config: FleetConfig,
        store: Store,
        logs: Logs,
        secrets: SecretStore,
        blobs: BlobStore,
        clock: Callable[[], float] = time.time,
        new_id: Callable[[], str] = _random_id,
    ) -> None:
        self.config, self.store, self.logs = config, store, logs
        self.on_change: Callable[[Changes], None] = lambda changes: None
        self._secrets, self._blobs, self._clock, self._new_id = secrets, blobs, clock, new_id
        self._stale = False
        self._load()

    def _load(self) -> None:
        books = self._books = Books(self.config, self.store, self._clock)
        queue = self._queue = Queue(books)
        lifecycle = self._lifecycle = Lifecycle(books, queue)
        self._nodes = Nodes(books, lifecycle, self._new_id)
        self._supply = Supply(books, self._nodes, lifecycle)
        self._dispatch = Dispatch(books, queue, lifecycle, self.logs, self._secrets, self._blobs)
        self._intake = Intake(books, queue, self._secrets, self._blobs, self._new_id)
        self._lease_ends: dict[str, float] = {}
        self._ticked_at = self._clock()
        self._doomed: list[Action] = []
        for action in books.live.values():
            if action.placed:
                self._dispatch.restore(action, action.placed)
            elif queue.admit(action):
                self._doomed.append(action)
            if action.lease:
                self._lease_ends[action.id] = self._clock() + _LEASE_SECONDS_AFTER_RESTART
        self._stale = False

    @contextmanager
    def atomically(self) -> Iterator[None]:
        """One transaction. A request inside it that is refused has changed nothing, so it may be caught."""
        if self.store.db.in_transaction:
            yield
            return
        if self._stale:  # even reading the store failed last time
            self._load()
            raise StoreError("The scheduler has just recovered its store; try again.")
        try:
            with self.store.transaction():
                self._stale = True
                while self._doomed:
                    self._lifecycle.admit(self._doomed.pop())
                yield
                self._dispatch.place()
                self._books.flush()
            self._stale = False
        finally:
            if self._stale:
                self._load()
        changes, self._books.changes = self._books.changes, Changes()
        self.on_change(changes)

    # What users ask for.

    def submit(
        self,
        specs: Sequence[object],
        *,
        user: str | None = None,
        submitter: Submitter = _NOWHERE,
        service: str | None = None,
        lease: bool = False,
    ) -> list[str]:
        """All are stored when it returns, or none."""
        batch = self._intake.batch(specs, Origin(user, submitter, service, lease))
        with self.atomically():
            for action, spec in batch.new:
                self._books.add(action, spec)
            for action, _ in batch.new:
                self._lifecycle.admit(action)
                if lease:
                    self._lease_ends[action.id] = self._clock() + LEASE_SECONDS
        return batch.ids

    def dry_run(self, specs: Sequence[object]) -> DryRunView:
        batch = self._intake.batch(specs, Origin(None, _NOWHERE), uploaded=False)
        return preview(self._books, self._queue, batch)

    def stop(self, id: str, reason: str = "stopped on request") -> None:
        action = self._find(id)
        with self.atomically():
            self._lifecycle.interrupt(action, "stop", reason)

    def restart(
        self, id: str, changes: Mapping[str, Any] | None = None, same_container: bool = False
    ) -> None:
        action = self._find(id)
        if action.lease:
            raise Conflict(f"{action.id} is a lease, which runs no command; call reserve() again instead.")
        if same_container and (changes or not action.spec.image):
            raise Conflict("Only an unchanged action with an image can restart in the same container.")
        spec_json = self._intake.changed(action, changes or {})
        with self.atomically():
            self._queue.withdraw(action)
            action.spec_json, action.same_container = spec_json, same_container
            action.grown_mib = None if changes else action.grown_mib
            self._books.history.save_spec(action)
            self._lifecycle.restart(action, "restarted on request")

    def renew(self, id: str) -> None:
        if id in self._lease_ends:
            self._lease_ends[id] = self._clock() + LEASE_SECONDS

    def add_node(
        self, type: str, name: str | None = None, keep_for: float | None = None, idle: float | None = None
    ) -> str:
        hold = node_requests.new_hold(self._books, self._nodes, type, name, keep_for, idle)
        with self.atomically():
            self._nodes.update(hold, "claiming")
        return hold.name or hold.key

    def operate_node(self, operation: str, node: str) -> None:
        hold = node_requests.checked_target(self._books, self._nodes, self._supply, operation, node)
        with self.atomically():
            node_requests.operate(self._nodes, hold, cast(Leaving, operation))

    def announce(self, type: str, subject: str, data: Mapping[str, Any]) -> None:
        with self.atomically():
            self._books.announce(type, subject, data)

    # What users read.

    def _find(self, reference: str) -> Action:
        books = self._books
        action = books.live.get(reference) or books.find(books.history.resolve(reference))
        if action is None:
            raise NotFound(f"There is no action {reference!r}.")
        return action

    def _view(self, action: Action) -> ActionView:
        reason = self._queue.why(action) if action.state == "pending" else action.reason
        has_outputs = (action.number > 1 or action.ended_at is not None) and self._blobs.has_outputs(
            action.id
        )
        return action_view(action, self._books.history, self._clock(), reason, has_outputs)

    def action(self, id: str) -> ActionView:
        return self._view(self._find(id))

    def state(self, id: str) -> tuple[State, int]:
        """With the attempt's number; much cheaper than the whole view."""
        action = self._find(id)
        return action.state, action.number

    def actions(
        self,
        states: Sequence[str] = (),
        labels: Mapping[str, str] | None = None,
        name: str | None = None,
        project: str | None = None,
        service: str | None = None,
        limit: int = 1000,
        after: str | None = None,
    ) -> list[ActionView]:
        columns = {"name": name, "project": project, "service": service}
        ids = self._books.history.select(states, labels or {}, columns, limit, after)
        return [self._view(action) for id in ids if (action := self._books.find(id))]

    def counts(self) -> dict[State, int]:
        counts = self._books.history.counts()
        return {state: counts.get(state, 0) for state in (*LIVE_STATES, *ENDED_STATES)}

    def why(self, id: str) -> str:
        action = self._find(id)
        if action.state == "pending":
            return self._queue.why(action)
        where = f" on node {action.attempt.node}" if action.attempt else ""
        verb = {"succeeded": "It", "failed": "It", "stopped": "It was"}.get(action.state, "It is")
        return f"{verb} {action.state}{where}" + (f": {action.reason.rstrip('.')}." if action.reason else ".")

    def samples(self, id: str) -> list[SampleView]:
        action = self._find(id)
        return action.placed.samples if action.placed else self._books.history.samples(action.id)

    def lease(self, id: str) -> LeaseView:
        action = self._find(id)
        hold = self._books.hold_on(action.placed.node) if action.placed else None
        claim = self._supply.claims.get(hold.claim) if hold else None
        return LeaseView(
            action=self._view(action),
            claim=hold.claim if hold and claim else None,
            claim_id=claim.id if claim else None,
        )

    def nodes(self) -> list[NodeView]:
        return node_views(self._books, self._nodes, self._supply)

    def node_types(self) -> list[NodeTypeView]:
        return node_type_views(self._books, self._supply, self.nodes())

    def cost(self, by: str = "action", since: float | None = None) -> CostView:
        return billing.cost_view(self.store, self._clock(), by, since)

    def events(self, after: int, limit: int = 1000) -> list[EventView]:
        return self._books.history.events(self.config.cluster, after, limit)

    def last_event(self) -> int:
        return self._books.history.last_event()

    def code_in_use(self) -> set[str]:
        return self._books.history.code_in_use()

    # What the runtime tells it, and takes from it.

    def tick(self, view: ClusterView, cloud: CloudReport | None) -> None:
        """About once a second, with a fresh look at the cluster."""
        with self.atomically():
            self._supply.observe(view, cloud)
            if cloud:
                billing.record_rentals(self.store, self.config, cloud)
            self._queue.wake()
            self._end_leases()
            self._dispatch.place()
            self._supply.purchase()

    def _end_leases(self) -> None:
        # While the scheduler itself stalls, owners cannot renew.
        stalled, self._ticked_at = self._clock() - self._ticked_at - _TICK_SECONDS, self._clock()
        if stalled > 0:
            self._lease_ends = {id: end + stalled for id, end in self._lease_ends.items()}
        for id in [id for id, end in self._lease_ends.items() if end < self._clock()]:
            del self._lease_ends[id]
            if action := self._books.live.get(id):
                self._lifecycle.interrupt(action, "stop", "its owner is gone")

    def prune(self) -> retention.Pruned:
        with self.store.transaction():
            pruned = retention.prune(self.store, self.config.settings.retention, self._clock())
        for action in pruned.actions:
            self.logs.drop(action)
        for key in pruned.attempts:
            self.logs.drop(*key)
        return pruned

    def claim_wishes(self) -> dict[str, ClaimWish]:
        return self._supply.claim_wishes()

    def agent_wishes(self) -> dict[str, AgentWish]:
        return self._supply.agent_wishes()

    def for_provider(self) -> MachineOrders:
        return self._supply.for_provider()

    def log_offsets(self, node: str) -> dict[AttemptKey, int]:
        actions = self._books.contact(node).actions.values()
        return {action.key: self.logs.size(action.key) for action in actions}

    def hear(self, node: str, report: Report, attaching: bool = False) -> None:
        """Take in an agent's report. StaleSession asks for a new `attach`."""
        hold = self._books.hold_on(node)
        expected = node in self.config.pools or (hold is not None and hold.phase == "held")
        if self._stale or not expected or not (attaching or self._books.contact(node).attached):
            raise StaleSession(f"The scheduler is not attached to node {node}.")
        with self.atomically():
            (self._dispatch.attach if attaching else self._dispatch.absorb)(node, report)
            if report.node:
                self._nodes.hear(node, report.node)

    def detach(self, node: str) -> None:
        if (contact := self._books.contacts.get(node)) and contact.attached:
            contact.attached, contact.changed_at = False, self._clock()
            if hold := self._books.hold_on(node):
                self._nodes.tell_planner(hold)

    def take_orders(self, node: str) -> Orders | None:
        contact = self._books.contacts.get(node)
        if self._stale or contact is None or not contact.attached:
            raise StaleSession(f"The scheduler is not attached to node {node}.")
        orders, contact.orders = contact.orders, Orders()
        return orders if orders.launch or orders.stop or orders.forget else None
