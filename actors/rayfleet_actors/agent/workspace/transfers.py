"""Lets the storage engine's blocking threads call the head, which answers on the agent's loop."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import wait
from functools import partial
from typing import TypeVar

import tenacity

from rayfleet.errors import StoreError, Unavailable
from rayfleet.storage.repository import Repository
from rayfleet.storage.signed import SignedRepository
from rayfleet.storage.transfers import Cancelled
from rayfleet_actors.agent.threads import on_own_thread
from rayfleet_actors.protocol.messages import Head

_PATIENCE = 120.0  # with a bucket, a file server or a store that fails while the scheduler answers
_GLANCE_SECONDS = 0.1
_T = TypeVar("_T")


async def transfer(
    head: Head,
    work: Callable[[Repository, threading.Event], _T],
    *,
    patience: float | None = None,
    is_environment: bool = False,
) -> _T:
    """Do work with the fleet's repository, as `on_own_thread` does.

    A scheduler that is away is waited for: for ever, or for `patience` seconds at each call.
    An upload that `is_environment` takes only room that is free.
    """
    loop = asyncio.get_running_loop()

    def with_repository(cancelled: threading.Event) -> _T:
        desk = _Desk(
            head, loop, cancelled, waits_for_scheduler=patience is None, is_environment=is_environment
        )
        seconds = _PATIENCE if patience is None else patience
        with SignedRepository(desk, patience=seconds, cancelled=cancelled.is_set) as repository:
            return work(repository, cancelled)

    return await on_own_thread(with_repository)


class _Desk:
    """Implements `repository.Desk`, for any thread but the loop's."""

    def __init__(
        self,
        head: Head,
        loop: asyncio.AbstractEventLoop,
        cancelled: threading.Event,
        waits_for_scheduler: bool,
        is_environment: bool,
    ) -> None:
        self._is_environment = is_environment
        self._head = head
        self._loop = loop
        self._cancelled = cancelled
        self._waits_for_scheduler = waits_for_scheduler

    def find_tree(self, tree: str) -> str | None:
        return self._ask(partial(self._head.find_tree, tree))

    def offer_objects(self, sizes: Mapping[str, int]) -> dict[str, str]:
        offer = self._head.offer_environment_objects if self._is_environment else self._head.offer_objects
        return self._ask(partial(offer, dict(sizes)))

    def locate_objects(self, objects: Sequence[str]) -> dict[str, str]:
        return self._ask(partial(self._head.locate_objects, list(objects)))

    def commit_tree(self, manifest: str) -> None:
        commit = self._head.commit_environment_tree if self._is_environment else self._head.commit_tree
        self._ask(partial(commit, manifest))

    def _ask(self, call: Callable[[], Awaitable[_T]]) -> _T:
        asking = patiently(call, None if self._waits_for_scheduler else 0)
        answer = asyncio.run_coroutine_threadsafe(asking, self._loop)
        while not self._cancelled.is_set():
            if wait([answer], _GLANCE_SECONDS).done:
                return answer.result()
        answer.cancel()
        raise Cancelled("The transfer was cancelled.")


async def patiently(call: Callable[[], Awaitable[_T]], seconds: float | None) -> _T:
    """Repeat a call while the scheduler is away, for so long or for ever."""

    async def once() -> _T:  # tenacity awaits only what is declared async
        return await call()

    retrying = tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception(is_silence),
        wait=tenacity.wait_exponential(multiplier=0.1, max=5),
        stop=tenacity.stop_never if seconds is None else tenacity.stop_after_delay(seconds),
        reraise=True,
    )
    return await retrying(once)


def is_silence(error: BaseException) -> bool:
    """Whether an error may come of a scheduler that is away. A store that is full stays so, and says so."""
    return isinstance(error, Unavailable) and not isinstance(error, StoreError)
