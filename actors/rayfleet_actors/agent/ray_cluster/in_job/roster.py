"""The workers that a cluster has asked for. It reads no clock and does no I/O."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from .demand import Demand
from .settings import worker_name

_ENDED = ("succeeded", "failed", "stopped")
_QUIET_SECONDS = 10  # a wait that is shorter than this is not worth a line of the log


class Worker:
    def __init__(self, number: int, apart: bool, tags: dict[str, str], asked_at: float) -> None:
        self.number = number
        self.apart = apart
        self.tags = tags  # the autoscaler's own
        self.asked_at = asked_at
        self.action: str | None = None
        self.has_joined = False
        self.has_waited = False

    def __str__(self) -> str:
        name = f"Worker {self.number}"
        return f"{name} ({self.action})" if self.action else name


class Roster:
    def __init__(self, least: int, idle_timeout: float, say: Callable[[str], None]) -> None:
        self._least = least
        self._patience = max(idle_timeout, _QUIET_SECONDS)
        self._say = say
        self._numbers = itertools.count(1)
        self._needed_at = 0.0
        self.workers: dict[str, Worker] = {}  # by the name that Ray knows

    def add(self, count: int, apart: bool, tags: dict[str, str], now: float) -> None:
        for number in itertools.islice(self._numbers, count):
            self.workers[worker_name(number)] = Worker(number, apart, tags, now)
        self._needed_at = now
        asked = "a worker" if count == 1 else f"{count} workers"
        self._say(f"Ray asks for {asked}{', on different cards' if apart else ''}.")

    def remove(self, name: str) -> None:
        if worker := self.workers.pop(name, None):
            self._say(f"{worker} has left.")

    def wish(self) -> list[dict[str, Any]]:
        return [{"number": each.number, "apart": each.apart} for each in self.workers.values()]

    def hear(self, statuses: Iterable[Mapping[str, Any]], now: float) -> None:
        """Take the scheduler's word. The autoscaler replaces a worker that is dropped, if it needs one."""
        for status in statuses:
            name = worker_name(status["number"])
            worker = self.workers.get(name)
            if worker is None:
                continue
            worker.action = status["action"]
            if status["state"] in _ENDED:
                del self.workers[name]
                self._say(f"{worker} is lost: {status['reason'] or status['state']}")
            elif status["reason"] and not worker.has_waited and now - worker.asked_at >= _QUIET_SECONDS:
                worker.has_waited = True
                self._say(f"{worker} is {status['state']}: {status['reason']}")

    def see(self, demand: Demand, now: float) -> None:
        """Note who has joined, and withdraw those that have not once nothing has waited for a while.

        Ray would let each of them start, perhaps on a machine rented for it, only to find it idle.
        """
        for name, worker in self.workers.items():
            if name in demand.joined and not worker.has_joined:
                worker.has_joined = worker.has_waited = True
                self._say(f"{worker} has joined.")
        if not demand.is_empty:
            self._needed_at = now
        if now - self._needed_at < self._patience:
            return
        for name, worker in reversed(list(self.workers.items())):
            if not worker.has_joined and len(self.workers) > self._least:
                del self.workers[name]
                self._say(f"{worker} is no longer needed.")
