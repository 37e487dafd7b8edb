"""Who holds what on which ready node.

A `Host` is a ready node together with its bookings. A *promise* is a booking for a request that has not
started: it keeps others out of that room, but counts against no quota and may overlap what is still running.
"""

import copy
import math
from collections import Counter
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass

from rayfleet.planning.model import Need, Node, Placement, Request, Slice
from rayfleet.planning.needs import milli
from rayfleet.planning.placement.room import UNMEASURED, Grant, Hardware, Room

# A desktop or a monitoring tool uses a little of many a card, which must still be had whole.
_TOLERATED_STRANGERS = 0.1
_LONG_RUN = 600.0  # seconds


@dataclass(eq=False, slots=True)
class Booking:
    """Room that a request holds, or that is promised to it."""

    request: Request
    node: str
    slices: tuple[Slice, ...]
    since: float
    leaving: bool = False  # told to stop, but not yet released
    utilization: int | None = None  # the percent of its cards' time that it was measured to want

    @property
    def gpu_mib(self) -> int:
        return sum(piece.mib for piece in self.slices)


class Host:
    def __init__(self, node: Node, spot: bool, rent: float, now: float) -> None:
        self.bookings: dict[str, Booking] = {}
        self.promises: list[Booking] = []
        self.draining = False  # to be emptied and given back
        self.arrived_at = now
        self.changed_at = now  # when an action last started or ended
        self.inspected = False  # it has told of its cards
        self.fault: str | None = None  # what is wrong with them
        self.rent = rent  # its price in units of the cheapest card on offer
        self.describe(node, spot)

    def describe(self, node: Node, spot: bool) -> None:
        """Take the node's latest description. Its bookings stay."""
        self.node = node
        sizes = tuple(0 if card.unusable else max(card.mib, 0) for card in node.cards)
        models = tuple(card.model for card in node.cards)
        names = (node.id, node.name) if node.name else (node.id,)
        disk_mib = UNMEASURED if node.disk_mib is None else node.disk_mib
        self.hardware = Hardware(
            node.type, spot, milli(node.cpus), node.memory_mib, sizes, models, names, disk_mib
        )
        self._positions = {card.uuid: at for at, card in enumerate(node.cards)}
        self._unbooked = self.hardware.empty()
        self._unbooked.free = [size - card.foreign_mib for size, card in zip(sizes, node.cards, strict=True)]
        self._unbooked.whole_at = [
            max(free, 1) if free >= size * (1 - _TOLERATED_STRANGERS) else size
            for size, free in zip(sizes, self._unbooked.free, strict=True)
        ]
        self.room = self.room_without(())

    @property
    def open(self) -> bool:
        """Whether it takes new actions."""
        return self.node.closed is None and not self.draining

    @property
    def releasable(self) -> bool:
        return not (self.node.head or self.node.pinned)

    @property
    def has_leavers(self) -> bool:
        return any(booking.leaving for booking in self.bookings.values())

    @property
    def staying(self) -> float:
        """How firmly its actions keep it in use.

        Each counts once, and more the longer it has run, as it is then likelier to go on.
        """
        ages = (max(self.changed_at - one.since, 0) for one in self.bookings.values())
        return sum(1 + math.log1p(age / _LONG_RUN) for age in ages)

    def needs(self) -> list[Need]:
        return [booking.request.need for booking in self.bookings.values()]

    def data_at_hand(self, need: Need) -> int:
        """Give the MiB of the need's data that are here, or on their way for another action."""
        return sum(mib or 1 for key, mib in need.data if key in self.node.cached or key in self.room.data)

    def room_without(self, gone: Container[Booking]) -> Room:
        """Work out what would be free without these bookings and promises."""
        room = self._unbooked.copy()
        for booking in (*self.bookings.values(), *self.promises):
            if booking not in gone:
                room.take(booking.request.need, self.grant_of(booking.slices))
        return room

    def grant_of(self, slices: Iterable[Slice]) -> Grant:
        """Find the slices' cards on this node, leaving out any that it no longer has."""
        return tuple((self._positions[one.uuid], one.mib) for one in slices if one.uuid in self._positions)

    def booking(self, request: Request, grant: Grant, now: float) -> Booking:
        """Make a booking of these cards, for the ledger to book or promise."""
        cards = self.node.cards
        slices = tuple(Slice(cards[at].uuid, cards[at].index, mib) for at, mib in grant)
        return Booking(request, self.node.id, slices, now)

    def placement(self, booking: Booking) -> Placement:
        need = booking.request.need
        sizes = self.hardware.sizes
        whole_mib = sum(sizes[at] for at, _ in self.grant_of(booking.slices))
        share = self.hardware.share(need, whole_mib if need.whole else booking.gpu_mib)
        whole_share = self.hardware.share(need, whole_mib)
        return Placement(booking.request.id, booking.node, booking.slices, share, whole_share)


class Ledger:
    """All hosts and bookings, with running totals. `on_change` is told of each host that changes.

    Dictionaries stand for sets throughout, as their order is the same in every run.
    """

    def __init__(self, on_change: Callable[[Host], None]) -> None:
        self.hosts: dict[str, Host] = {}
        self.bookings: dict[str, Booking] = {}
        self.types: Counter[str] = Counter()  # workers
        self.gpu_mib: Counter[str] = Counter()  # by project, as is the next
        self.milli_cpus: Counter[str] = Counter()
        self.preemptible: Counter[int] = Counter()  # by priority
        self.empty: dict[Host, None] = {}
        self.opened: dict[Host, None] = {}  # have gained room since the last round
        self.freed = False  # anything has been freed since then, be it only a quota
        self.version = 0  # rises with every change
        self._homeless: dict[str, dict[str, Booking]] = {}  # restored before their node has reported
        self._groups: dict[str, dict[Booking, None]] = {}
        self._on_change = on_change

    def add_host(self, host: Host) -> None:
        self.hosts[host.node.id] = host
        if not host.node.head:
            self.types[host.node.type] += 1
        host.bookings = self._homeless.pop(host.node.id, {})
        self.refresh(host)
        self.note_freed(host)

    def nodes(self) -> list[str]:
        """List the hosts, and the nodes that have bookings but have not reported yet."""
        return [*self.hosts, *self._homeless]

    def copy_node(self, other: "Ledger", id: str) -> None:
        """Take in a copy of one node of another ledger, with its bookings and without its promises."""
        host = other.hosts.get(id)
        for booking in (host.bookings if host else other._homeless.get(id, {})).values():
            if booking.request.id not in self.bookings:  # else it has moved since its last node was copied
                self.book(Booking(booking.request, id, booking.slices, booking.since, booking.leaving))
        if host:
            twin = copy.copy(host)
            twin.promises = []
            self.add_host(twin)

    def remove_host(self, id: str) -> list[str]:
        """Forget a node and its bookings, whose ids are returned."""
        host = self.hosts.get(id)
        lost = list(host.bookings if host else self._homeless.get(id, ()))
        for action in lost:
            self.unbook(action)
        if lost:
            self.freed = True
        if host:
            del self.hosts[id]
            if not host.node.head:
                self.types[host.node.type] -= 1
            self.empty.pop(host, None)
            self.opened.pop(host, None)
            self.version += 1
        return lost

    def book(self, booking: Booking) -> None:
        self.bookings[booking.request.id] = booking
        self._count(booking, 1)
        group = booking.request.group
        if group is not None:
            self._groups.setdefault(group, {})[booking] = None
        if host := self.hosts.get(booking.node):
            host.bookings[booking.request.id] = booking
            self.refresh(host)
        else:
            self._homeless.setdefault(booking.node, {})[booking.request.id] = booking

    def unbook(self, id: str) -> Host | None:
        booking = self.bookings.pop(id)
        self._count(booking, -1)
        group = booking.request.group
        if group is not None:
            del self._groups[group][booking]
            if not self._groups[group]:
                del self._groups[group]
        if host := self.hosts.get(booking.node):
            del host.bookings[id]
            self.refresh(host)
        else:
            del self._homeless[booking.node][id]
            if not self._homeless[booking.node]:
                del self._homeless[booking.node]
        return host

    def promise(self, booking: Booking) -> None:
        if host := self.hosts.get(booking.node):
            host.promises.append(booking)
            self.refresh(host)

    def revoke(self, booking: Booking) -> Host | None:
        host = self.hosts.get(booking.node)
        if host and booking in host.promises:
            host.promises.remove(booking)
            self.refresh(host)
        return host

    def set_draining(self, host: Host, draining: bool) -> None:
        host.draining = draining
        if self.has(host):
            self.refresh(host)

    def has(self, host: Host) -> bool:
        return self.hosts.get(host.node.id) is host

    def mates(self, booking: Booking) -> list[Booking]:
        """List the booking and the rest of its group."""
        return [booking] if booking.request.group is None else list(self._groups[booking.request.group])

    def note_freed(self, host: Host | None) -> None:
        """Have the next round try the waiting lanes on this host, or with None on their quotas alone."""
        self.freed = True
        if host and self.has(host):
            self.opened[host] = None

    def take_freed(self) -> tuple[bool, dict[Host, None]]:
        """Give `freed` and `opened` to a round of placement, and reset them."""
        taken = (self.freed, self.opened)
        self.freed = False
        self.opened = {}
        return taken

    def refresh(self, host: Host) -> None:
        """Work out a host's room anew, after any change to it."""
        host.room = host.room_without(())
        if host.bookings:
            self.empty.pop(host, None)
        else:
            self.empty[host] = None
        self.version += 1
        self._on_change(host)

    def _count(self, booking: Booking, sign: int) -> None:
        request = booking.request
        self.version += 1
        self.gpu_mib[request.project] += sign * booking.gpu_mib
        self.milli_cpus[request.project] += sign * request.need.milli_cpus
        if request.preemptible:
            self.preemptible[request.priority] += sign
            if not self.preemptible[request.priority]:
                del self.preemptible[request.priority]
