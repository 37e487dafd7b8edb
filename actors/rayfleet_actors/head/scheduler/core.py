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
    EndingCode,
    EventView,
    LeaseView,
    NodeTypeView,
    NodeView,
    SampleView,
    State,
)
from rayfleet_actors.head.artifacts.logs import Logs
from rayfleet_actors.head.config import FleetConfig
from rayfleet_actors.head.scheduler.actions.intake import CodeStore, Origin
from rayfleet_actors.head.scheduler.actions.launches import SecretStore
from rayfleet_actors.head.scheduler.actions.reasons import Reason
from rayfleet_actors.head.scheduler.books import Books, Changes
from rayfleet_actors.head.scheduler.cluster import AgentWish, ClaimWish, ClusterView
from rayfleet_actors.head.scheduler.nodes import wishes
from rayfleet_actors.head.scheduler.parts import Parts
from rayfleet_actors.head.scheduler.views.actions import action_view, describe_state
from rayfleet_actors.head.scheduler.views.node_types import node_type_views
from rayfleet_actors.head.scheduler.views.nodes import node_views
from rayfleet_actors.head.scheduler.views.preview import preview
from rayfleet_actors.head.store import billing, retention
from rayfleet_actors.head.store.database import Store
from rayfleet_actors.head.store.records import Action, Leaving, NodeRecord
from rayfleet_actors.protocol.messages import AttemptKey, Orders, Report, StaleSession, Submitter

LEASE_SECONDS = 10
SHUTDOWN_SECONDS = 180  # unless it is renewed, so that a `down` that died leaves a cluster that works
_SHUTTING_DOWN = "The cluster is being shut down."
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
        code: CodeStore,
        clock: Callable[[], float] = time.time,
        new_id: Callable[[], str] = _random_id,
    ) -> None:
        self.config = config
        self.store = store
        self.logs = logs
        self.on_change: Callable[[Changes], None] = lambda changes: None
        self.size_of_url: Callable[[str], int] = lambda url: 0  # of an input, in bytes, if it was looked up
        self._secrets = secrets
        self._code = code
        self._clock = clock
        self._new_id = new_id
        self._nodes_set_aside: set[NodeRecord] = set()  # kept here, as a rollback rebuilds the parts
        self._shutting_down_until: float | None = None
        self._load()

    def _load(self) -> None:
        books = Books(self.config, self.store, self._clock)
        self._parts = Parts(books, self.logs, self._secrets, self._code, self._size_of, self._new_id)
        if self._shutting_down_until is not None:
            books.pauses["shutting_down"] = _SHUTTING_DOWN
        self._books = books
        self._stale = False  # while it is true, memory may differ from the store

    def _size_of(self, url: str) -> int:
        return self.size_of_url(url)

    @contextmanager
    def atomically(self) -> Iterator[None]:
        """Run one transaction. A refused request inside it has changed nothing, so it may be caught."""
        if self.store.db.in_transaction:
            yield
            return
        if self._stale:  # even reading the store failed last time
            self._load()
            raise StoreError("The scheduler has just recovered its store; try again.")
        try:
            with self.store.transaction():
                self._stale = True
                self._parts.give_up_on_the_doomed()
                yield
                self._parts.dispatch.place()
                self._parts.actions.flush()
            self._stale = False
        finally:
            if self._stale:
                self._load()
        changes = self._books.changes
        self._books.changes = Changes()
        self._books.decisions.publish()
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
        """Accept a batch and give its ids. All of it is stored when this returns, or none."""
        parts = self._parts
        if service is None:  # a replica may wait, as its service would take a refusal for a crash
            self._refuse_if_shutting_down()
        batch = parts.intake.batch(specs, Origin(user, submitter, service, lease))
        with self.atomically():
            for action, spec, _ in batch.new:
                parts.actions.add(action, spec)
            for id, data in batch.data.items():
                parts.inputs.store(id, data)
            for action, _, _ in batch.new:
                parts.lifecycle.admit(action)
                if lease:
                    parts.leases.grant(action.id, LEASE_SECONDS)
        return batch.ids

    def dry_run(self, specs: Sequence[object], tree_sizes: Mapping[str, int] | None = None) -> DryRunView:
        """Say what a batch would do. `tree_sizes` has the bytes of the inputs that are yet to be uploaded."""
        batch = self._parts.intake.batch(specs, Origin(None, _NOWHERE), unsent=tree_sizes or {})
        return preview(self._books, self._parts.actions, self._parts.queue, batch)

    def stop(
        self,
        id: str,
        reason: str = "stopped on request",
        code: EndingCode = "stop_requested",
        discard_outputs: bool = False,
    ) -> None:
        """Stop an action. With `discard_outputs`, its node is not kept for outputs that cannot be saved."""
        action = self._find(id)
        with self.atomically():
            self._parts.lifecycle.interrupt(action, "stop", Reason(code, reason))
            if discard_outputs:
                self._parts.lifecycle.give_up_outputs(action)

    def restart(
        self,
        id: str,
        changes: Mapping[str, Any] | None = None,
        same_container: bool = False,
        downstream: bool = False,
        user: str | None = None,
    ) -> list[str]:
        """Restart an action, and give the ids of those restarted.

        With `downstream` they include what was stopped because of it: all of that, or only this `user`'s.
        """
        parts = self._parts
        self._refuse_if_shutting_down()
        action = self._find(id)
        restarts = [parts.intake.restart(action, changes or {}, same_container)]
        if downstream:
            restarts += parts.restarts.downstream_of(action, user)
        with self.atomically():
            for restart in restarts:
                parts.restarts.carry_out(restart)
        return [restart.action.id for restart in restarts]

    def renew(self, id: str) -> None:
        self._parts.leases.renew(id, LEASE_SECONDS)

    def add_node(
        self, type: str, name: str | None = None, keep_for: float | None = None, idle: float | None = None
    ) -> str:
        self._refuse_if_shutting_down()
        draft = self._parts.node_requests.check_addition(type, name, keep_for, idle)
        with self.atomically():
            self._parts.nodes.add(draft, "added", purpose=f"on request, as {draft.name}")
        return draft.name or draft.key

    def operate_node(self, operation: str, node: str) -> None:
        record = self._parts.node_requests.check_operation(operation, node)
        with self.atomically():
            self._parts.node_requests.operate(record, cast(Leaving, operation))

    def announce(self, type: str, subject: str, data: Mapping[str, Any]) -> None:
        with self.atomically():
            self._books.announce(type, subject, data)

    # The end of a head, and the start of its successor.

    def shut_down(self) -> None:
        """Stop every live action, and take no more. Call it again within SHUTDOWN_SECONDS, or it lapses."""
        reason = Reason("cluster_shut_down", "the cluster was shut down")
        with self.atomically():
            self._books.pauses["shutting_down"] = _SHUTTING_DOWN
            self._parts.lifecycle.stop_all(reason)
        self._shutting_down_until = self._clock() + SHUTDOWN_SECONDS

    def reopen(self) -> None:
        """Take work again, after a shutdown that was given up."""
        self._shutting_down_until = None
        self._books.pauses.pop("shutting_down", None)

    @property
    def is_shutting_down(self) -> bool:
        return self._shutting_down_until is not None

    def _refuse_if_shutting_down(self) -> None:
        if self.is_shutting_down:
            raise Conflict(f"{_SHUTTING_DOWN} Try again after the next `rayfleet up`.")

    def take_over(self) -> None:
        """Begin to take over the workers of the head from whose copy the store was restored."""
        with self.atomically():
            self._parts.takeover.begin()

    @property
    def is_taking_over(self) -> bool:
        return self._parts.takeover.is_going_on

    # What users read.

    def _find(self, reference: str) -> Action:
        actions = self._parts.actions
        action = actions.live.get(reference) or actions.find(self._books.history.resolve(reference))
        if action is None:
            raise NotFound(f"There is no action {reference!r}.")
        return action

    def _view(self, action: Action) -> ActionView:
        snapshot = self._books.references.snapshot(action.id)
        view = action_view(action, self._books.history, self._clock(), snapshot)
        if action.state == "pending":
            view["reason_code"], view["reason"] = self._parts.queue.explain(action)
        return view

    def action(self, id: str) -> ActionView:
        return self._view(self._find(id))

    def state(self, id: str) -> tuple[State, int]:
        """Give an action's state and the number of its attempt. It is much cheaper than the whole view."""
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
        return [self._view(action) for action in map(self._parts.actions.find, ids) if action]

    def live_replicas(self) -> dict[str, str]:
        """Give the service of each live action that has one, by the action's id."""
        return {id: action.service for id, action in self._parts.actions.live.items() if action.service}

    def counts(self) -> dict[State, int]:
        counts = self._books.history.counts()
        return {state: counts.get(state, 0) for state in (*LIVE_STATES, *ENDED_STATES)}

    def why(self, id: str) -> str:
        action = self._find(id)
        if action.state != "pending":
            return describe_state(action)
        _, sentence = self._parts.queue.explain(action)
        return sentence

    def samples(self, id: str) -> list[SampleView]:
        action = self._find(id)
        return action.placed.samples if action.placed else self._books.history.samples(action.id)

    def lease(self, id: str) -> LeaseView:
        action = self._find(id)
        node = self._parts.nodes.on(action.placed.node) if action.placed else None
        placed = self._parts.seen.claims.get(node.claim) if node else None
        if node is None or placed is None:
            return LeaseView(action=self._view(action), claim=None, claim_id=None)
        return LeaseView(action=self._view(action), claim=node.claim, claim_id=placed.id)

    def nodes(self) -> list[NodeView]:
        return node_views(self._books, self._parts.nodes, self._parts.seen)

    def node_types(self) -> list[NodeTypeView]:
        return node_type_views(self._books, self._parts.seen.shortages(), self.nodes())

    def cost(self, by: str = "action", since: float | None = None) -> CostView:
        return billing.cost_view(self.store, self._clock(), by, since)

    def events(self, after: int, limit: int = 1000) -> list[EventView]:
        return self._books.history.events(self.config.cluster, after, limit)

    def last_event(self) -> int:
        return self._books.history.last_event()

    # What the runtime tells it, and takes from it.

    def tick(self, view: ClusterView, cloud: CloudReport | None) -> None:
        """Take a fresh look at the cluster and act on it. The runtime calls this about once a second."""
        parts = self._parts
        if self._shutting_down_until is not None and self._clock() > self._shutting_down_until:
            self.reopen()
        with self.atomically():
            parts.seen.take(view, cloud)
            parts.takeover.follow()
            parts.supply.follow(self._nodes_set_aside)
            parts.purchasing.describe_market()
            if cloud:
                billing.record_rentals(self.store, self.config, cloud)
            parts.queue.wake()
            parts.leases.tick()
            parts.dispatch.place()
            parts.purchasing.purchase()

    def prune(self) -> retention.Pruned:
        with self.store.transaction():
            pruned = retention.prune(self.store, self.config.settings.retention, self._clock())
        for action in pruned.actions:
            self.logs.drop(action)
        for key in pruned.attempts:
            self.logs.drop(*key)
        return pruned

    def claim_wishes(self) -> dict[str, ClaimWish]:
        return wishes.claim_wishes(self.config, self._parts.nodes)

    def agent_wishes(self) -> dict[str, AgentWish]:
        return wishes.agent_wishes(self.config, self._parts.nodes, self._parts.seen)

    def for_provider(self) -> MachineOrders:
        return wishes.machine_orders(self._parts.nodes)

    def log_offsets(self, node: str) -> dict[AttemptKey, int]:
        actions = self._books.contact(node).actions.values()
        return {action.key: self.logs.size(action.key) for action in actions}

    def hear(self, node: str, report: Report, attaching: bool = False) -> None:
        """Take in an agent's report. StaleSession asks for a new `attach`."""
        parts = self._parts
        record = parts.nodes.on(node)
        expected = node in self.config.pools or (record is not None and record.in_service)
        if self._stale or not expected or not (attaching or self._books.contact(node).attached):
            raise StaleSession(f"The scheduler is not attached to node {node}.")
        with self.atomically():
            if attaching:
                parts.takeover.adopt(node, report)
                parts.reports.attach(node, report)
            else:
                parts.reports.absorb(node, report)
            if report.node:
                parts.nodes.hear(node, report.node)

    def detach(self, node: str) -> None:
        contact = self._books.contacts.get(node)
        if contact is None or not contact.attached:
            return
        contact.attached = False
        contact.changed_at = self._clock()
        if record := self._parts.nodes.on(node):
            self._parts.nodes.refresh(record)

    def take_orders(self, node: str) -> Orders | None:
        contact = self._books.contacts.get(node)
        if self._stale or contact is None or not contact.attached:
            raise StaleSession(f"The scheduler is not attached to node {node}.")
        orders = contact.orders
        contact.orders = Orders()
        return orders if orders.launch or orders.stop or orders.forget or orders.discard else None
