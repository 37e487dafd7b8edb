"""The scheduler as one synchronous object, with no network, thread or clock of its own.

This has what users ask of it, and what the runtime tells it. It builds on `reading` and `transactions`.
"""

import secrets as randomness
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

from rayfleet.errors import Conflict, Unavailable
from rayfleet.planning.steps import Steps, finish
from rayfleet.protocol.exchange import CloudReport, MachineOrders
from rayfleet.protocol.views import EndingCode
from rayfleet_actors.head.artifacts.logs import Logs
from rayfleet_actors.head.config import FleetConfig
from rayfleet_actors.head.scheduler.actions.intake import Batch, CodeStore, Origin
from rayfleet_actors.head.scheduler.actions.launches import SecretStore
from rayfleet_actors.head.scheduler.actions.reasons import Reason
from rayfleet_actors.head.scheduler.books import Books
from rayfleet_actors.head.scheduler.clock import Clock
from rayfleet_actors.head.scheduler.cluster import AgentWish, ClaimWish, ClusterView
from rayfleet_actors.head.scheduler.nodes import timekeeping, wishes
from rayfleet_actors.head.scheduler.nodes.holders import holders
from rayfleet_actors.head.scheduler.parts import Parts
from rayfleet_actors.head.scheduler.reading import Reading
from rayfleet_actors.head.store import billing, retention
from rayfleet_actors.head.store.database import Store
from rayfleet_actors.head.store.node_records import Leaving, NodeRecord
from rayfleet_actors.protocol.messages import AttemptKey, Orders, Report, StaleSession, Submitter
from rayfleet_actors.protocol.workers import WorkerStatus, WorkersWish

LEASE_SECONDS = 10
SHUTDOWN_SECONDS = 180  # unless it is renewed, so that a `down` that died leaves a cluster that works
_SHUTTING_DOWN = "The cluster is being shut down."
_NOWHERE = Submitter()
_CHECKED_AT_ONCE = 8  # specs; pausing would only delay so small a batch


def _random_id() -> str:
    return randomness.token_hex(6)


class Scheduler(Reading):
    def __init__(
        self,
        config: FleetConfig,
        store: Store,
        logs: Logs,
        secrets: SecretStore,
        code: CodeStore,
        clock: Clock | None = None,
        new_id: Callable[[], str] = _random_id,
    ) -> None:
        self.logs = logs
        self.size_of_url: Callable[[str], int] = lambda url: 0  # of an input, in bytes, if it was looked up
        self._secrets = secrets
        self._code = code
        self._new_id = new_id
        self._nodes_set_aside: set[NodeRecord] = set()  # kept here, as a rollback rebuilds the parts
        self._shutting_down_until: float | None = None
        super().__init__(config, store, clock or Clock())
        timekeeping.resume(store, self._clock)

    def _build(self, earlier: Parts | None) -> Parts:
        books = Books(self.config, self.store, self._clock)
        if self._shutting_down_until is not None:
            books.pauses["shutting_down"] = _SHUTTING_DOWN
        return Parts(books, self.logs, self._secrets, self._code, self._size_of, self._new_id, earlier)

    def _size_of(self, url: str) -> int:
        return self.size_of_url(url)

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
        origin = Origin(user, submitter, service, lease)
        return self._accept(finish(self._checked(specs, origin)), origin)

    def submit_in_steps(self, specs: Sequence[object], origin: Origin) -> Steps[list[str]]:
        """Check a batch in steps, and then store it in one."""
        if len(specs) <= _CHECKED_AT_ONCE:
            return self._accept(finish(self._checked(specs, origin)), origin)
        batch = yield from self._checked(specs, origin)
        if self.is_shutting_down or not self._parts.intake.still_holds(batch):
            batch = finish(self._checked(specs, origin))
        return self._accept(batch, origin)

    def _checked(self, specs: Sequence[object], origin: Origin) -> Steps[Batch]:
        if origin.service is None:  # a replica may wait, as its service would take a refusal for a crash
            self._refuse_if_shutting_down()
        return self._parts.intake.batch(specs, origin)

    def _accept(self, batch: Batch, origin: Origin) -> list[str]:
        parts = self._parts
        with self.atomically():
            for action, spec, _ in batch.new:
                parts.actions.add(action, spec)
            for token, ids in batch.namesakes.items():
                parts.books.history.add_namesakes(token, ids)
            for id, data in batch.data.items():
                parts.inputs.store(id, data)
            for action, _, _ in batch.new:
                parts.lifecycle.admit(action)
                if origin.lease or origin.of_executor:
                    parts.leases.grant(action.id, LEASE_SECONDS)
        return batch.ids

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
                if restart.action.of_executor:
                    parts.leases.grant(restart.action.id, LEASE_SECONDS)
        return [restart.action.id for restart in restarts]

    def set_workers(self, key: AttemptKey, wish: WorkersWish) -> list[WorkerStatus]:
        """Give an attempt's Ray cluster these workers and no others, and say how each stands."""
        if self._stale:
            raise Unavailable("The scheduler is recovering its store; try again.")
        workers = self._parts.workers
        parent = workers.check(key, wish)
        if not workers.is_granted(parent, wish):
            with self.atomically():
                workers.grant(parent, wish)
        return workers.statuses(parent, wish)

    def renew(self, id: str) -> None:
        self._parts.leases.renew(id, LEASE_SECONDS)

    def keep(self, id: str, seconds: float) -> None:
        self._parts.leases.renew(id, seconds)

    def add_node(
        self, type: str, name: str | None = None, keep_for: float | None = None, idle: float | None = None
    ) -> str:
        self._refuse_if_shutting_down()
        draft = self._parts.node_requests.check_addition(type, name, keep_for, idle)
        with self.atomically():
            self._parts.nodes.add(draft, "added", purpose=f"on request, as {draft.name}")
        return draft.name or draft.key

    def operate_node(self, operation: str, node: str, force: bool = False) -> None:
        record = self._parts.node_requests.check_operation(operation, node, force)
        with self.atomically():
            self._parts.node_requests.operate(record, cast(Leaving, operation), force)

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
        self._shutting_down_until = self._clock.steady() + SHUTDOWN_SECONDS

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

    # What the runtime tells it, and takes from it.

    def tick(self, view: ClusterView, cloud: CloudReport | None) -> None:
        """Take a fresh look at the cluster and act on it. The runtime calls this about once a second."""
        parts = self._parts
        if self._shutting_down_until is not None and self._clock.steady() > self._shutting_down_until:
            self.reopen()
        with self._clock.ticking(), self.atomically():
            parts.seen.take(view, cloud)
            parts.takeover.follow()
            parts.supply.follow(self._nodes_set_aside)
            parts.purchasing.describe_market()
            if cloud:
                held = holders(self.config, parts.nodes, parts.seen, self._clock)
                billing.record_rentals(self.store, self.config, cloud, held)
            parts.queue.wake()
            parts.leases.tick()
            parts.workers.stop_orphans()
            parts.dispatch.place()
            parts.purchasing.purchase()

    def prune(self) -> retention.Pruned:
        with self.store.transaction():
            limits = self.config.settings.retention
            pruned = retention.prune(self.store, limits, self._clock(), self._parts.workers.named())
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
            if report.survey:
                self._books.contact(node).survey = report.survey
            if report.node:
                parts.nodes.hear(node, report.node)
            parts.compute.hear(node, report.node)

    def detach(self, node: str) -> None:
        self._parts.nodes.detach(node)

    def take_orders(self, node: str) -> Orders | None:
        contact = self._books.contacts.get(node)
        if self._stale or contact is None or not contact.attached:
            raise StaleSession(f"The scheduler is not attached to node {node}.")
        orders = contact.orders
        contact.orders = Orders()
        return orders if orders.launch or orders.stop or orders.forget or orders.discard else None
