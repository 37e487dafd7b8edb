"""Whether a connection to the outside works, and how it is tried again while it does not."""

import logging
from contextlib import suppress

from tenacity import AsyncRetrying, RetryCallState, retry_if_exception_type, wait_exponential

from rayfleet.errors import StoreError
from rayfleet_actors.head.runtime import Runtime

_FIRST_PAUSE = 0.5
_LONGEST_PAUSE = 15

logger = logging.getLogger(__name__)


class Health:
    """Tells users, as an event, when a connection fails or recovers."""

    def __init__(self, runtime: Runtime, subject: str) -> None:
        self.down = False
        self._runtime = runtime
        self._subject = subject

    def retrying(self, *errors: type[Exception]) -> AsyncRetrying:
        """Make a caller that tries again after these errors, for ever. Each marks the connection as down."""
        return AsyncRetrying(
            retry=retry_if_exception_type(errors),
            wait=wait_exponential(_FIRST_PAUSE, _LONGEST_PAUSE),
            before_sleep=self._note_failed_try,
        )

    def succeeded(self) -> None:
        if self.down:
            self._announce("up", None)
        self.down = False

    def failed(self, error: BaseException) -> None:
        if not self.down:
            logger.warning("%s is down: %r", self._subject, error)
            self._announce("down", f"{type(error).__name__}: {error}"[:500])
        self.down = True

    def _note_failed_try(self, state: RetryCallState) -> None:
        error = state.outcome.exception() if state.outcome else None
        if error:
            self.failed(error)

    def _announce(self, state: str, reason: str | None) -> None:
        data = {"state": state, "reason": reason}
        with suppress(StoreError):
            self._runtime.scheduler.announce("connection.state", self._subject, data)
