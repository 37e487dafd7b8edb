"""Keeps the planner's picture of the nodes up to date, and stores what the planner learns from them."""

import json
from collections import Counter

from pydantic import TypeAdapter

from rayfleet.planning.model import Capacity, Card, Claim, Node
from rayfleet_actors.head.scheduler.books import Books, Contact
from rayfleet_actors.head.scheduler.nodes import standing
from rayfleet_actors.head.scheduler.unmeasured import is_unmeasured
from rayfleet_actors.head.store.node_records import NodeRecord
from rayfleet_actors.protocol.messages import NodeStatus

_CAPACITY = TypeAdapter(Capacity)


class Picture:
    def __init__(self, books: Books) -> None:
        self._books = books
        self._shelf = books.store.shelf("capacities")
        self._stored: dict[str, Capacity] = {}
        for type in books.config.catalog:
            if capacity := self._load_capacity(type):
                self._stored[type] = capacity
                books.planner.learn(type, capacity)

    def update(self, node: NodeRecord, missing: bool) -> None:
        """Show the planner a node as it is now: usable, on its way, or neither."""
        books = self._books
        books.planner.remove_claim(node.key)
        status = None
        if node.machine and node.in_service:
            status = books.contact(node.machine).status
        elif node.machine:
            books.planner.remove_node(node.machine)
        if not standing.is_planned(books.config, node):
            return
        if node.machine and status:
            books.planner.set_node(self._describe(node, node.machine, status, missing), books.clock.steady())
            self._save_capacity(node.type)
        elif not standing.is_head(books.config, node):
            books.planner.add_claim(Claim(node.key, node.type, node.name))

    def note_new(self, node: NodeRecord, status: NodeStatus) -> None:
        """Learn a type's disk from the first report of one of its nodes.

        It is not stored, so that `rayfleet up` with a larger disk is believed.
        """
        disk_mib = _steady(status.data_room_mib)
        if disk_mib is not None:
            self._books.planner.learn_disk(node.type, disk_mib)

    def remove(self, node: NodeRecord) -> None:
        self._books.planner.remove_claim(node.key)
        if node.machine:
            self._books.planner.remove_node(node.machine)

    def _describe(self, node: NodeRecord, machine: str, status: NodeStatus, missing: bool) -> Node:
        config = self._books.config
        contact = self._books.contact(machine)
        unbooked = _unbooked_mib(contact, status)
        cards = tuple(
            Card(card.uuid, card.index, card.model, card.capacity_mib, unbooked[card.uuid], card.problem)
            for card in status.cards
        )
        # Released, a node with an older agent would be handed to the next claim; so it is ended instead.
        ends_otherwise = node.leaving or standing.lacking_abilities(contact)
        # So would a machine of the user's own that has a fault; it costs nothing to keep.
        is_set_aside = config.cloud == "ssh" and standing.trouble_of(contact)
        return Node(
            machine,
            node.type,
            status.cpus,
            status.memory_mib,
            cards,
            node.name,
            head=standing.is_head(config, node),
            closed=standing.why_closed(config, node, contact, missing),
            pinned=bool(node.kept or contact.strays or ends_otherwise or is_set_aside or status.is_sharing),
            warm=node.warm_until is not None and not standing.trouble_of(contact),
            stays_up=self._stays_up(node),
            disk_mib=_steady(status.data_room_mib),
            cached=frozenset(status.cached),
        )

    def _stays_up(self, node: NodeRecord) -> bool:
        """Say whether a user has added it for good, or it is a machine of their own that has no price."""
        config = self._books.config
        type = config.catalog.get(node.type)
        is_owned = config.cloud == "ssh" and type is not None and type.price is None
        return is_owned or (node.kept and node.keep_until is None and node.keep_idle is None)

    def _offer_key(self, type: str) -> str:
        config = self._books.config
        return json.dumps([standing.hardware_of(config, type), config.settings.cards.get(type)])

    def _load_capacity(self, type: str) -> Capacity | None:
        try:
            stored = self._shelf.get(type)
            # What was measured is void once the cluster file changes the type.
            if stored is None or stored["offer"] != self._offer_key(type):
                return None
            return _CAPACITY.validate_python(
                {
                    "card_mib": stored["cards"],
                    "memory_mib": stored["memory"],
                    "models": stored["models"],
                    "cpus": stored["cpus"],
                }
            )
        except (ValueError, KeyError, TypeError) as error:
            self._books.store.report_unreadable(f"a measured capacity of the type {type!r}", error)
            return None  # the next node of that type is measured again

    def _save_capacity(self, type: str) -> None:
        capacity = self._books.planner.capacities().get(type)
        if capacity is None or capacity == self._stored.get(type):
            return
        self._stored[type] = capacity
        stored = {
            "cards": capacity.card_mib,
            "memory": capacity.memory_mib,
            "models": capacity.models,
            "cpus": capacity.cpus,
            "offer": self._offer_key(type),
        }
        self._shelf.put(type, stored)


def _steady(mib: int | None) -> int | None:
    """Round down by up to 3%, so that not every file that a node writes makes the planner think again."""
    if mib is None:
        return None
    step = 1 << max(mib.bit_length() - 6, 0)
    return mib - mib % step


def _unbooked_mib(contact: Contact, status: NodeStatus) -> Counter[str]:
    """Count, by card, the memory that is in use and that no slice accounts for."""
    unbooked = Counter({card.uuid: card.foreign_mib or 0 for card in status.cards})
    for action, attempt in contact.attempts():
        for slice in attempt.slices:
            if is_unmeasured(action, status):
                unbooked[slice["uuid"]] -= slice["memory_mib"]
            else:
                used = attempt.used_by_card.get(slice["uuid"], 0)
                unbooked[slice["uuid"]] += max(used - slice["memory_mib"], 0)
    return +unbooked
