"""Caps a server's connections in a way that lets nobody lock another out."""

import resource
import sys
from collections.abc import Callable, Hashable

MOST_STRANGERS = 1000
# The API and the file server share a process, and at the gateway each request takes two descriptors.
_DESCRIPTORS_PER_SEAT = 3
_DESCRIPTORS_PER_STRANGER = 10


class Visitor:
    """One connection. It is a stranger until one of its requests has been let in."""

    def __init__(self, seats: "Seats", address: str, drop: Callable[[], object]) -> None:
        self.address = address
        self.drop = drop  # ends the connection at once
        self.is_stranger = True
        self._seats = seats
        seats.strangers.add(self, address)
        if len(seats.strangers) > seats.most_strangers:
            # Those who have a token show it at once, so the oldest is the least likely to have one.
            next(iter(seats.strangers.largest())).evict()

    def take_seat(self, party: Hashable) -> bool:
        """Count it from now on among a party's connections, such as a user's. False if there is no room.

        When all seats are taken, the party that has the most gives up its newest.
        """
        if not self.is_stranger:
            return True
        seated = self._seats.seated
        if not self._seats.strangers.has(self):
            return False  # its connection has ended
        if len(seated) >= self._seats.most_seated:
            largest = seated.largest()
            if len(largest) <= seated.size_of(party) + 1:
                return False
            next(reversed(largest)).evict()
        self.leave()
        self.is_stranger = False
        seated.add(self, party)
        return True

    def evict(self) -> None:
        self.leave()
        self.drop()

    def leave(self) -> None:
        self._seats.strangers.discard(self)
        self._seats.seated.discard(self)


class _Parties:
    """Visitors by the party that they belong to, each party's in order of arrival."""

    def __init__(self) -> None:
        self._members: dict[Hashable, dict[Visitor, None]] = {}
        self._party_of: dict[Visitor, Hashable] = {}

    def __len__(self) -> int:
        return len(self._party_of)

    def has(self, visitor: Visitor) -> bool:
        return visitor in self._party_of

    def size_of(self, party: Hashable) -> int:
        return len(self._members.get(party, ()))

    def largest(self) -> dict[Visitor, None]:
        return max(self._members.values(), key=len)

    def add(self, visitor: Visitor, party: Hashable) -> None:
        self._party_of[visitor] = party
        self._members.setdefault(party, {})[visitor] = None

    def discard(self, visitor: Visitor) -> None:
        if self.has(visitor):
            party = self._party_of.pop(visitor)
            del self._members[party][visitor]
            if not self._members[party]:
                del self._members[party]


class Seats:
    """The connections of one server, on one event loop. Strangers have room of their own, by address."""

    def __init__(self, most: int) -> None:
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        if descriptors == resource.RLIM_INFINITY:
            descriptors = sys.maxsize
        self.most_seated = min(most, descriptors // _DESCRIPTORS_PER_SEAT)
        self.most_strangers = min(MOST_STRANGERS, descriptors // _DESCRIPTORS_PER_STRANGER)
        self.seated = _Parties()
        self.strangers = _Parties()
