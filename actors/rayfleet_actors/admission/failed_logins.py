"""Slows an address that keeps failing to log in. A request with a valid token never comes here."""

import logging
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

WINDOW_SECONDS = 60
PAUSE_SECONDS = 0.5  # before each answer to an address that is over the cap
TOO_MANY = "Too many failed log-ins came from this address in the last minute; a valid token still works."
MOST_WRONG_TOKENS = 20
MOST_FAILURES = 300  # higher, as a job whose token was revoked repeats itself, and should hear the cause
_MOST_ADDRESSES = 10_000

logger = logging.getLogger(__name__)


@dataclass
class _Tally:
    failures: int = 0
    tokens: set[int] = field(default_factory=set)  # their hashes

    @property
    def is_over(self) -> bool:
        return self.failures > MOST_FAILURES or len(self.tokens) > MOST_WRONG_TOKENS


class FailedLogins:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._window_began = clock()
        self._tallies: dict[str, _Tally] = {}

    def is_one_too_many(self, address: str, token: Hashable) -> bool:
        """Count a failure, and say whether its address is over the cap for this minute."""
        now = self._clock()
        if now - self._window_began >= WINDOW_SECONDS:
            self._window_began = now
            self._tallies.clear()
        if address not in self._tallies and len(self._tallies) >= _MOST_ADDRESSES:
            return True
        tally = self._tallies.setdefault(address, _Tally())
        if not tally.is_over:
            tally.failures += 1
            tally.tokens.add(hash(token))
            if tally.is_over:
                logger.warning("Slowing %s, which has failed to log in %s times", address, tally.failures)
        return tally.is_over
