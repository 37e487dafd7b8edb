"""What the run times seen so far say about renting.

A node is paid for until its last action ends. Where run times are long and uneven, a small action on a
large node may keep all of it up for days, so it is worth a wait for a node of its own size.
"""

import copy
from collections import defaultdict, deque
from collections.abc import Mapping
from itertools import islice

import numpy as np

from rayfleet.planning.model import Need
from rayfleet.planning.placement.ledger import Booking

LONG = 600.0  # seconds: a mean run time beside which a node's boot is short
TOLERANCE = 1.5  # how many times dearer a node may be for being ready
_UNEVENNESS = 0.6  # of the run times' Gini coefficient; newcomers refill a node, which makes up for the rest
_FAITH = 0.9  # in the forecast
_LASTING = 1800.0  # seconds for which a recent action must have run to be in the forecast
_RECENT = 8  # actions
_CHURN = 3  # nodes of a type that came within the next span
_CHURN_SPAN = 3600.0
_LONG_LINGER = 900.0
_REMEMBERED = 4096
_INTERVAL = 30.0


class Outlook:
    def __init__(self, bookings: Mapping[str, Booking], enabled: bool) -> None:
        self._bookings = bookings
        self._enabled = enabled
        self._ended: deque[float] = deque(maxlen=_REMEMBERED)  # run times
        self._recent: deque[Booking] = deque(maxlen=_RECENT)
        self._arrivals: defaultdict[str, deque[float]] = defaultdict(lambda: deque(maxlen=_CHURN))
        self._updated_at = -float("inf")
        self._exponent = 0.0
        self.long = False  # actions run long enough for any of this to matter
        self.forecast: list[Need] = []  # likely to come again, and to stay
        self.faith = 0.0  # how far the forecast is trusted, from 0 to 1

    def for_trial(self, bookings: Mapping[str, Booking]) -> "Outlook":
        """Make a copy in which actions can start. It keeps the present conclusions."""
        twin = copy.copy(self)
        twin._bookings = bookings
        twin._enabled = False
        twin._recent = self._recent.copy()
        return twin

    def note_start(self, booking: Booking) -> None:
        self._recent.append(booking)

    def note_end(self, booking: Booking, now: float) -> None:
        self._ended.append(max(now - booking.since, 0.0))

    def note_node(self, type: str, now: float) -> None:
        self._arrivals[type].append(now)

    def linger(self, type: str, usual: float, now: float) -> float:
        """Say for how long an empty node is kept: for longer, if its type is rented again and again.

        That makes up for the time that actions spend waiting for a node of their own size.
        """
        arrivals = self._arrivals.get(type, ())
        if self.long and len(arrivals) == _CHURN and now - min(arrivals) <= _CHURN_SPAN:
            return _LONG_LINGER
        return usual

    def update(self, now: float) -> None:
        """Every half minute, draw the conclusions anew from the run times and the ages of what runs."""
        if not self._enabled or 0 <= now - self._updated_at < _INTERVAL:
            return
        self._updated_at = now
        ages = (max(now - one.since, 0.0) for one in islice(self._bookings.values(), _REMEMBERED))
        times = np.sort(np.array([*self._ended, *ages]))
        self.long = len(times) > 0 and bool(times.mean() >= LONG)
        self._exponent = 0.0
        self.forecast = []
        if self.long:
            gini = 1 + (1 - 2 * times.cumsum().sum() / times.sum()) / len(times)
            self._exponent = _UNEVENNESS * float(gini)
            self.forecast = [
                one.request.need
                for one in reversed(self._recent)
                if self._bookings.get(one.request.id) is one and now - one.since >= _LASTING
            ]
            self.faith = _FAITH * len(self.forecast) / max(len(self._recent), 1)

    def stretch(self, actions: float) -> float:
        """Estimate how long a node with this many actions stays up, in mean run times."""
        return float(actions**self._exponent) if actions else 0.0

    def too_dear(self, price: float, actions: float, own_price: float) -> bool:
        """Say whether one more action adds far more to a node's bill than a node of its own would cost."""
        if not self.long:
            return False
        added = price * (self.stretch(actions + 1) - self.stretch(actions))
        return added > TOLERANCE * own_price
