"""Tells the planner what the market offers, and carries out what it decides to rent and to give back."""

from collections import Counter
from collections.abc import Container
from itertools import islice

from rayfleet_actors.head.scheduler.actions.lifecycle import Lifecycle
from rayfleet_actors.head.scheduler.actions.owner import Actions
from rayfleet_actors.head.scheduler.actions.queue import Queue
from rayfleet_actors.head.scheduler.actions.reasons import Reason
from rayfleet_actors.head.scheduler.books import Books
from rayfleet_actors.head.scheduler.nodes import standing
from rayfleet_actors.head.scheduler.nodes.owner import Nodes
from rayfleet_actors.head.scheduler.nodes.sightings import Sightings
from rayfleet_actors.head.store.node_records import NodeRecord

_RECONNECT_SECONDS = 30
_MOST_EXPLAINED = 50  # of the queued actions, to name some that a rental is for
_MOST_NAMED = 3


class Purchasing:
    def __init__(
        self,
        books: Books,
        nodes: Nodes,
        seen: Sightings,
        actions: Actions,
        queue: Queue,
        lifecycle: Lifecycle,
    ) -> None:
        self._books = books
        self._nodes = nodes
        self._seen = seen
        self._actions = actions
        self._queue = queue
        self._lifecycle = lifecycle

    def describe_market(self) -> None:
        shortages = self._seen.shortages()
        idle, busy = self._workers_outside(shortages)
        claims = Counter(node.type for node in self._nodes if node.machine is None)
        self._books.planner.set_outside(idle - claims, busy)
        # The planner would withdraw these claims, though idle machines are about to take them.
        served = {type for type, count in claims.items() if count <= idle[type]}
        self._books.planner.set_shortages({type: shortages[type] for type in shortages.keys() - served})

    def _workers_outside(self, short: Container[str]) -> tuple[Counter[str], Counter[str]]:
        """Count by type the workers that the planner has not got: those it can claim, and the others."""
        config = self._books.config
        planned = {node.machine for node in self._nodes if standing.is_planned(config, node)}
        idle: Counter[str] = Counter()
        busy: Counter[str] = Counter()
        for machine, name in self._running_machines().items():
            type = config.catalog.get(name)
            if type is None or type.head or machine in planned:
                continue
            is_usable = type.claimable and name not in self._seen.with_older_agents
            # While a type is short, a machine that is still booting may never join.
            is_too_early = name in short and machine not in self._seen.ray_nodes
            if is_usable and not is_too_early and self._is_free(machine):
                idle[name] += 1
            else:
                busy[name] += 1
        return idle, busy

    def _running_machines(self) -> dict[str, str]:
        """Give the type of each machine that Ray or the cloud knows to be running."""
        in_ray = {node.machine: node.type for node in self._seen.ray_nodes.values() if node.alive}
        in_cloud = {one.id: one.type for one in self._seen.machines.values() if not one.stopped}
        return in_ray | in_cloud

    def _is_free(self, machine: str) -> bool:
        if self._nodes.on(machine):
            return False
        ray_node = self._seen.ray_nodes.get(machine)
        return ray_node is None or (ray_node.alive and not ray_node.in_use)

    def purchase(self) -> None:
        """Ask the planner what to rent and to give back, and do it."""
        if self._books.pauses or any(self._is_reconnecting(node) for node in self._nodes):
            return
        purchase = self._books.planner.purchase(self._books.clock.steady())
        for key in purchase.withdraw:
            self._withdraw(key)
        for machine in purchase.release:
            self._release(machine)
        purpose = self._purpose() if purchase.claim else None
        for type in purchase.claim:
            self._nodes.add(self._nodes.draft(type), "needed", purpose)
        for eviction in purchase.evict:
            action = self._actions.live[eviction.id]
            self._lifecycle.interrupt(action, "requeue", Reason("consolidated", eviction.reason))

    def _is_reconnecting(self, node: NodeRecord) -> bool:
        """Whether buying should wait a moment, as this node may have room once its agent is back."""
        is_new_worker = node.phase == "joining" and not standing.is_head(self._books.config, node)
        if not node.in_service or is_new_worker:
            return False
        contact = self._nodes.contact(node)
        return not contact.attached and self._books.clock.steady() - contact.changed_at < _RECONNECT_SECONDS

    def _withdraw(self, key: str) -> None:
        node = self._nodes.get(key)
        if node is None or node.kept or node.warm_until:
            return
        shortage = self._seen.shortages().get(node.type)
        if node.machine is None:
            self._nodes.move(node, "claim_unneeded" if shortage is None else "claim_refused", shortage)
        elif shortage is not None:
            return  # it has its machine, so the shortage does not concern it
        elif node.in_service and not self._nodes.contact(node).actions:
            self._nodes.move(node, "unneeded")

    def _release(self, machine: str) -> None:
        node = self._nodes.on(machine)
        if node is None:
            return
        contact = self._nodes.contact(node)
        cards = contact.status.cards if contact.status else []
        card_faults = [card.problem for card in cards if card.problem]
        if not standing.is_replaceable(self._books.config, node):
            self._nodes.move(node, "idle")
        elif card_faults:
            self._nodes.move(node, "card_faulty", card_faults[0])
        elif trouble := standing.trouble_of(contact):
            self._seen.note_bad_node(node.type, trouble)
            self._nodes.move(node, "node_faulty", trouble)
        else:
            self._nodes.move(node, "idle")

    def _purpose(self) -> str | None:
        """Say, for the log, what the planner is renting for."""
        if not self._books.decisions.wanted:
            return None
        queued = self._queue.planned
        if not queued:
            return "to take over the work of dearer nodes"
        served = filter(self._books.planner.has_node_coming, islice(queued, _MOST_EXPLAINED))
        names = ", ".join(islice(served, _MOST_NAMED))
        purpose = f"for the queue of {len(queued)}"
        return f"{purpose}, among them {names}" if names else purpose
