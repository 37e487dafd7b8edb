"""One worker as its client sees it: the action, and the link to its present attempt."""

import time
from collections.abc import Callable
from typing import Protocol

from rayfleet.client.functions.calls import Call
from rayfleet.client.functions.endings import MOST_LOSSES, Ending, ending_of
from rayfleet.client.functions.keeping import Keeper
from rayfleet.client.functions.link import Link
from rayfleet.protocol.views import ENDED_STATES, ActionView

_LAST_RESULTS_SECONDS = 2.0  # the head may tell of an end before the last results have come


class Owner(Protocol):
    retries: int

    def requeue(self, call: Call) -> None: ...

    def break_down(self, why: str, cause: BaseException | None = None) -> None: ...


class Worker:
    """All of it runs on the loop's thread. `connect` makes the link to an attempt."""

    def __init__(self, owner: Owner, keeper: Keeper, connect: Callable[[Keeper, int], Link]) -> None:
        self.keeper = keeper
        self.link: Link | None = None
        self.is_pending = True
        self.is_gone = False
        self.idle_since = time.monotonic()
        self._owner = owner
        self._connect = connect
        self._attempt = 0  # of the link
        self._news: tuple[ActionView, str] | None = None  # not acted on yet
        self._news_at = 0.0

    @property
    def is_busy(self) -> bool:
        return self.link is not None and bool(self.link.calls)

    @property
    def is_free(self) -> bool:
        """Whether it could take a call, now or once it has started."""
        is_lost = self.link is not None and self.link.was_ready and not self.link.takes_calls
        return self.keeper.is_needed and not self.is_busy and not is_lost

    @property
    def takes_calls(self) -> bool:
        return self.link is not None and self.link.takes_calls and self.keeper.is_needed and not self._news

    def dismiss(self) -> None:
        """End it: as a program that is done, if it can be told so."""
        if self.link and self.takes_calls:
            self.keeper.is_needed = False
            self.link.end()
        elif self.keeper.is_needed:
            self.keeper.stop()

    def abandon(self) -> None:
        if self.link:
            self.link.close()
        self.link = None
        self.is_gone = True

    def hear(self, view: ActionView, last_words: str) -> None:
        self._news = view, last_words
        self._news_at = time.monotonic()

    def follow_news(self, now: float) -> None:
        if self._news is None:
            return
        view, last_words = self._news
        has_ended = view["state"] in ENDED_STATES
        link = self.link
        if link and (has_ended or view["attempt"] != self._attempt):
            is_quiet = now - max(link.heard_at, self._news_at) > _LAST_RESULTS_SECONDS
            if link.calls and link.is_connected and not is_quiet:
                return
            self.link = None
            link.close()
            self._settle(link, ending_of(view, self._attempt, last_words))
        self._news = None
        self.is_pending = view["state"] == "pending"
        self.is_gone = has_ended
        if has_ended and not (link and link.was_ready):
            self._end_without_starting(ending_of(view, view["attempt"], last_words))
        elif view["state"] == "running" and not self.link:
            self._attempt = view["attempt"]
            self.link = self._connect(self.keeper, self._attempt)
        if not self.keeper.is_needed and view["attempt"] != self._attempt and not has_ended:
            self.keeper.stop()  # the attempt that was told to end has been followed by another

    def _end_without_starting(self, ending: Ending) -> None:
        if self.keeper.is_needed and ending.blame == "call":
            self._owner.break_down(ending.with_log(f"Worker {ending.action} did not start: {ending.reason}."))

    def _settle(self, link: Link, ending: Ending) -> None:
        """Repeat or fail the call that was running. Those behind it had not begun."""
        if not link.calls:
            return
        first, *behind = link.calls.values()
        if link.died_in == 0:  # before the call reached it
            ending = ending._replace(blame="place")
        first.losses += ending.blame == "place"
        first.failures += ending.blame == "call"
        if first.losses > MOST_LOSSES or first.failures > self._owner.retries:
            first.fail(ending.error(first.losses))
        else:
            self._owner.requeue(first)
        for call in behind:
            self._owner.requeue(call)
