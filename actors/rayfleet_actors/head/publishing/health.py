"""Whether a connection to the outside works, and how it is tried again while it does not."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from tenacity import AsyncRetrying, retry_if_exception_type, wait_exponential

from rayfleet.errors import FleetError, StoreError
from rayfleet_actors.head.runtime import Runtime
from rayfleet_actors.protocol.checks import Check, finding

_FIRST_PAUSE = 0.5
_LONGEST_PAUSE = 15
_LONGEST_SILENCE = 300

logger = logging.getLogger(__name__)


def retrying(*errors: type[Exception]) -> AsyncRetrying:
    """Make a caller that tries again after these errors, for ever, with pauses that have a ceiling."""
    return AsyncRetrying(
        retry=retry_if_exception_type(errors), wait=wait_exponential(_FIRST_PAUSE, _LONGEST_PAUSE)
    )


class Health:
    """Tells users when a connection fails, fails for another cause, or recovers: by events, and in doctor."""

    def __init__(
        self, runtime: Runtime, subject: str, fix: str, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._runtime = runtime
        self._subject = subject
        self._fix = fix
        self._clock = clock
        self._cause: str | None = None
        self._announced: str | None = None
        self._silence = 0.0
        self._silent_until = 0.0
        runtime.head_checks.append(self._check)

    @property
    def down(self) -> bool:
        return self._cause is not None

    @contextmanager
    def judged(self) -> Iterator[None]:
        """Take the connection for down if the block raises, and for up if it does not."""
        try:
            yield
        except Exception as error:
            self.failed(error)
            raise
        self.succeeded()

    def succeeded(self) -> None:
        self._cause = None
        self._silence = 0.0
        self._silent_until = 0.0
        self._announce()

    def failed(self, error: BaseException) -> None:
        self._cause = _describe(error)
        now = self._clock()
        if self._cause == self._announced or now < self._silent_until:
            return
        logger.warning("%s is down: %s", self._subject, self._cause)
        self._announce()
        # Words that differ at each try must not flood the events.
        self._silent_until = now + self._silence
        self._silence = min(2 * self._silence + 1, _LONGEST_SILENCE)

    def _announce(self) -> None:
        if self._cause == self._announced:
            return
        data = {"state": "down" if self.down else "up", "reason": self._cause}
        with suppress(StoreError):  # the next try announces it
            self._runtime.scheduler.announce("connection.state", self._subject, data)
            self._announced = self._cause

    def _check(self) -> Check:
        if self._cause:
            return finding(self._subject, "fail", self._cause, self._fix)
        return finding(self._subject, "ok", "no failure is known")


def _describe(error: BaseException) -> str:
    name = type(error).__name__
    words = str(error)
    is_named = isinstance(error, FleetError) or name in words
    return (words if is_named else f"{name}: {words}".removesuffix(": "))[:500]
