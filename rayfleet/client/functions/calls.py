"""A call, which is its own future."""

import contextvars
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any

from rayfleet.client.functions.remote.wire import Part


class Call(Future[Any]):
    """To its base class it stays pending while it runs, so that it can still be cancelled."""

    def __init__(self, parts: Sequence[Part], function: Sequence[Part] | None = None) -> None:
        super().__init__()
        self.number = 0  # the pool gives it one, in the order of submission
        self.parts = parts
        self.function = function  # if it is a chunk of a `map`
        self.size = sum(map(len, parts))
        self.context = contextvars.copy_context()  # by which a notebook knows the cell for its prints
        self.is_sent = False
        self.is_withdrawn = False
        self.losses = 0
        self.failures = 0
        self.add_done_callback(_settle)

    def running(self) -> bool:
        return self.is_sent and not self.done()

    def withdraw(self) -> None:
        """Cancel it unless it runs, which is all that the standard library's `cancel` does."""
        self.is_withdrawn = True
        if not self.is_sent:
            self.cancel()

    def succeed(self, result: object) -> None:
        with suppress(InvalidStateError):  # it was cancelled meanwhile
            self.set_result(result)

    def fail(self, error: BaseException) -> None:
        with suppress(InvalidStateError):
            self.set_exception(error)

    def __repr__(self) -> str:
        text = super().__repr__()
        return text.replace("state=pending", "state=running") if self.is_sent else text


def _settle(call: Any) -> None:
    call.parts = ()
    call.function = None
    if call.cancelled():
        call.set_running_or_notify_cancel()  # only this wakes `wait` and `as_completed`
