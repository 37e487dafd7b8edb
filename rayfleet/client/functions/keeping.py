"""Asks the head for workers, keeps them alive, and reports what becomes of them. Each has a thread."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Protocol, TypeVar

import tenacity

from rayfleet.client.functions.launching import Launcher
from rayfleet.client.session import LONG_PATIENCE, Deadline, Session
from rayfleet.errors import FleetError, Unavailable
from rayfleet.protocol.views import ENDED_STATES, ActionView

T = TypeVar("T")
POLL_SECONDS = 5.0
_PARTING_PATIENCE = 5.0  # for a worker that is no longer needed, as the head will end it anyway


class Listener(Protocol):
    """Is called on a keeper's thread."""

    def on_view(self, view: ActionView, last_words: str) -> None: ...

    def on_error(self, id: str, error: Exception) -> None:
        """Nothing more will be heard of this worker."""


def in_background(name: str, work: Callable[[], object]) -> None:
    threading.Thread(target=work, name=f"rayfleet-{name}", daemon=True).start()


class Keeper:
    def __init__(self, session: Session, id: str, key: bytes, listener: Listener) -> None:
        self.id = id
        self.key = key
        self.is_needed = True
        self._session = session
        self._listener = listener
        self._is_stopped = False

    def stop(self) -> None:
        """Have the head stop it, without waiting for the present poll."""
        self.is_needed = False
        self._is_stopped = True
        with suppress(RuntimeError):  # Python 3.12.0 to 3.12.2 start no thread at exit
            in_background(f"stop-{self.id}", self._ask_to_stop)

    def _ask_to_stop(self) -> None:
        with suppress(FleetError):  # `keep` asks again, and a worker that is not kept ends by itself
            self._session.json("POST", f"/v1/actions/{self.id}/stop", patience=0)

    def keep(self) -> None:
        known: dict[str, Any] = {}
        try:
            while known.get("state") not in ENDED_STATES:
                if self._is_stopped:
                    self._ask_to_stop()
                view = _through_outages(partial(self._poll, known), [self])
                latest = {"state": view["state"], "attempt": view["attempt"]}
                if latest != known:
                    self._listener.on_view(view, self._last_words(view))
                known = latest
        except Exception as error:
            self._listener.on_error(self.id, error)

    def _poll(self, known: dict[str, Any]) -> ActionView:
        path = f"/v1/function-workers/{self.id}/keep"
        query = known | {"wait": POLL_SECONDS}
        try:
            # With its deadline past, a connection that has died silently is given up well within the lease.
            view: ActionView = self._session.json("POST", path, query=query, deadline=Deadline(0))
        except Unavailable:
            self._session.transport.close()  # the idle connections are likely to be dead too
            raise
        return view

    def _last_words(self, view: ActionView) -> str:
        """Give the end of the log of a worker that has failed."""
        if view["state"] == "failed":
            with suppress(FleetError):
                why = self._session.json("GET", f"/v1/actions/{self.id}/why", patience=0)
                return "\n".join(f"  {line}".rstrip() for line in why["log"])
        return ""


def start_workers(launcher: Launcher, keepers: Sequence[Keeper], listener: Listener) -> None:
    """Submit them together, so that the planner can choose one node for several."""

    def submit() -> None:
        try:
            _through_outages(partial(launcher.submit, {each.id: each.key for each in keepers}), keepers)
        except Exception as error:
            for keeper in keepers:
                listener.on_error(keeper.id, error)
            return
        for keeper in keepers:
            in_background(f"keep-{keeper.id}", keeper.keep)

    in_background("submit", submit)


def _through_outages(ask: Callable[[], T], keepers: Sequence[Keeper]) -> T:
    began = time.monotonic()

    def has_waited_enough(_: object) -> bool:
        is_needed = any(keeper.is_needed for keeper in keepers)
        return time.monotonic() - began > (LONG_PATIENCE if is_needed else _PARTING_PATIENCE)

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(Unavailable),
        wait=tenacity.wait_exponential(multiplier=0.05, max=1.0),
        stop=has_waited_enough,
        reraise=True,
    )
    return retrying(ask)
