"""The one retry policy: back-off with jitter, under a deadline, and only for what can succeed."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import tenacity

from rayfleet_provider.errors import CloudError, Throttled, Unreachable

T = TypeVar("T")

TRANSIENT = (Throttled, Unreachable)


@dataclass(frozen=True)
class Retry:
    deadline: float = 60  # seconds after which no new attempt begins
    first_wait: float = 0.5
    longest_wait: float = 8
    clock: Callable[[], float] = time.monotonic
    sleep: Callable[[float], None] = time.sleep

    def call(self, attempt: Callable[[], T], on: tuple[type[CloudError], ...] = TRANSIENT) -> T:
        """Repeat `attempt`, which must be idempotent, while it raises one of `on`."""
        unclear: list[Unreachable] = []

        def watched() -> T:
            try:
                return attempt()
            except Unreachable as error:
                unclear.append(error)
                raise

        try:
            return self._retrying(tenacity.retry_if_exception_type(on), self.deadline)(watched)
        except Throttled as error:
            if unclear:  # Throttled would promise that nothing was done
                raise unclear[-1] from error
            raise

    def poll(self, check: Callable[[], T | None], what: str, deadline: float) -> T:
        """Wait for `check` to return something."""
        try:
            result = self._retrying(tenacity.retry_if_result(lambda value: value is None), deadline)(check)
        except tenacity.RetryError:
            raise Unreachable(f"{what} did not finish within {deadline:g} s; it may still.") from None
        assert result is not None
        return result

    def _retrying(self, when: tenacity.retry_base, deadline: float) -> tenacity.Retrying:
        end = self.clock() + deadline
        # Half of each wait is fixed and half is random, so that callers neither hammer nor move in step.
        first = self.first_wait / 2
        longest = self.longest_wait / 2
        backoff = tenacity.wait_exponential(first, longest) + tenacity.wait_random_exponential(first, longest)
        return tenacity.Retrying(
            retry=when,
            stop=lambda _: self.clock() >= end,
            wait=lambda state: max(0.0, min(backoff(state), end - self.clock())),
            sleep=self.sleep,
            reraise=True,
        )
