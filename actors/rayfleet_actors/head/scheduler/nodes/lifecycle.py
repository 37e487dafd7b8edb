"""Every change of a hold on a node, and the planner's picture of it."""

import json
from collections import Counter
from collections.abc import Callable

from rayfleet.planning.model import Capacity, Card, Claim, Node
from rayfleet_actors.head.scheduler.actions.lifecycle import Lifecycle
from rayfleet_actors.head.scheduler.books import Books
from rayfleet_actors.head.scheduler.cluster import CLAIM_PREFIX
from rayfleet_actors.head.store.records import Hold, Leaving, Phase
from rayfleet_actors.protocol.messages import NodeStatus

JOINING = "its agent is starting"


class Nodes:
    def __init__(self, books: Books, lifecycle: Lifecycle, new_id: Callable[[], str]) -> None:
        self._books = books
        self._lifecycle = lifecycle
        self._new_id = new_id
        self.missing_since: dict[str, float] = {}  # by hold: its machine is not alive in Ray
        self._learnt = books.store.shelf("capacities")
        self._capacities: dict[str, Capacity] = {}
        for type, data in self._learnt.items():
            offer = books.config.catalog.get(type)
            # What was measured is void once the cluster file changes the type.
            if offer and data["offer"] == self._offer_key(type):
                self._capacities[type] = Capacity(
                    tuple(data["cards"]), data["memory"], tuple(data["models"]), data["cpus"]
                )
                books.planner.learn(type, self._capacities[type])
        for hold in list(books.holds.values()):
            self.tell_planner(hold)

    def claim(self, type: str) -> Hold:
        key = f"node-{self._new_id()}"
        return Hold(key, type, claim=self.claim_name(), since=self._books.now())

    def claim_name(self) -> str:
        return CLAIM_PREFIX + self._new_id()

    def update(self, hold: Hold, event: str | None = None, **details: object) -> None:
        self._books.save_hold(hold)
        self.tell_planner(hold)
        if event:
            self._announce(hold, event, **details)

    def enter(self, hold: Hold, phase: Phase, reason: str | None = None) -> None:
        hold.phase, hold.since = phase, self._books.now()
        hold.reason = reason or hold.reason
        self.missing_since.pop(hold.key, None)
        self.update(hold, phase)

    def drop(self, hold: Hold, event: str, reason: str | None = None) -> None:
        books = self._books
        hold.reason = reason or hold.reason
        books.planner.remove_claim(hold.key)
        if hold.machine:
            self.lose_actions(hold)
            books.planner.remove_node(hold.machine)
            books.contacts.pop(hold.machine, None)
        self.missing_since.pop(hold.key, None)
        books.drop_hold(hold)
        self._announce(hold, event)

    def _announce(self, hold: Hold, event: str, **details: object) -> None:
        data = {"state": event, "type": hold.type, "name": hold.name, "reason": hold.reason, **details}
        self._books.announce("node.state", hold.machine or hold.key, data)

    def lose_actions(self, hold: Hold) -> None:
        for action in list(self._books.contact(hold.machine or "").actions.values()):
            self._lifecycle.lose(action, f"node {hold.machine} was lost: {hold.reason}")

    def is_head(self, hold: Hold) -> bool:
        type = self._books.config.catalog.get(hold.type)
        return bool(type and type.head)

    def hardware_of(self, type: str) -> str | None:
        offer = self._books.config.catalog.get(type)
        return json.dumps([offer.cpus, offer.memory_mib, offer.dump()["cards"]]) if offer else None

    def _offer_key(self, type: str) -> str:
        return json.dumps([self.hardware_of(type), self._books.config.settings.cards.get(type)])

    def is_outdated(self, hold: Hold) -> bool:
        """Its type has since changed or gone, so it says nothing of the next node of that type."""
        hardware = self.hardware_of(hold.type)
        return hardware is None or (hold.hardware not in (None, hardware) and not self.is_head(hold))

    def is_planned(self, hold: Hold) -> bool:
        """Whether the planner counts on it, as a node or as one on its way."""
        if hold.phase == "held":
            return not self.is_outdated(hold)
        coming = hold.phase == "claiming" or (hold.leaving == "restart" and hold.phase != "terminating")
        return coming and hold.type in self._books.config.catalog

    def closed(self, hold: Hold) -> str | None:
        """Why a held node takes no new action."""
        if self.is_outdated(hold):
            return "of a type that the cluster file has changed or removed"
        contact = self._books.contact(hold.machine or "")
        if hold.leaving:
            return hold.reason
        if hold.key in self.missing_since:
            return "not answering"
        if not contact.attached:
            return "reconnecting"
        if contact.strays:
            return "stopping attempts that were given up"
        return contact.status.problem if contact.status else None

    def tell_planner(self, hold: Hold) -> None:
        books = self._books
        books.planner.remove_claim(hold.key)
        status = books.contact(hold.machine).status if hold.machine and hold.phase == "held" else None
        if hold.machine and hold.phase != "held":
            books.planner.remove_node(hold.machine)
        if not self.is_planned(hold):
            return
        if status and hold.machine:
            books.planner.set_node(self._planned_node(hold, hold.machine, status), books.now())
            self._remember_capacity(hold.type)
        elif not self.is_head(hold):
            books.planner.add_claim(Claim(hold.key, hold.type, hold.name))

    def _planned_node(self, hold: Hold, machine: str, status: NodeStatus) -> Node:
        contact = self._books.contact(machine)
        unbooked = Counter({card.uuid: card.foreign_mib or 0 for card in status.cards})
        for action in contact.actions.values():
            for slice in action.attempt.slices if action.attempt else ():
                used = action.attempt.used_by_card.get(slice["uuid"], 0) if action.attempt else 0
                # The agent takes a lease's user for a stranger; and what overruns a slice is taken too.
                booked = slice["memory_mib"]
                unbooked[slice["uuid"]] += -booked if action.lease else max(used - booked, 0)
        cards = tuple(
            Card(c.uuid, c.index, c.model, c.capacity_mib, max(unbooked[c.uuid], 0), c.problem)
            for c in status.cards
        )
        pinned = hold.kept or bool(hold.leaving or contact.strays)
        return Node(
            machine,
            hold.type,
            status.cpus,
            status.memory_mib,
            cards,
            hold.name,
            self.is_head(hold),
            self.closed(hold),
            pinned,
        )

    def _remember_capacity(self, type: str) -> None:
        capacity = self._books.planner.capacities().get(type)
        if capacity and capacity != self._capacities.get(type):
            self._capacities[type] = capacity
            data = {"cards": capacity.card_mib, "memory": capacity.memory_mib, "models": capacity.models}
            self._learnt.put(type, data | {"cpus": capacity.cpus, "offer": self._offer_key(type)})

    def hear(self, node: str, status: NodeStatus) -> None:
        """Take in an agent's account of its node."""
        contact = self._books.contact(node)
        first, contact.status = contact.status is None, status
        if (hold := self._books.hold_on(node)) is None or hold.phase != "held":
            return
        if status.spot_notice and hold.leaving != "delete":
            self.empty(
                hold, "delete", f"about to be reclaimed by the cloud ({status.spot_notice})", notice=True
            )
        elif first and hold.reason == JOINING:
            hold.reason = None
            self.update(hold, "ready", launch_seconds=self._books.now() - hold.claimed_at)
        else:
            self.tell_planner(hold)

    def empty(self, hold: Hold, then: Leaving, reason: str, notice: bool = False) -> None:
        hold.leaving, hold.reason = then, reason
        self.update(hold, "draining")
        why = f"node {hold.machine} is {reason}"
        for action in list(self._books.contact(hold.machine or "").actions.values()):
            if notice:
                self._lifecycle.vacate(action, why)
            else:
                self._lifecycle.interrupt(action, "requeue", why)
