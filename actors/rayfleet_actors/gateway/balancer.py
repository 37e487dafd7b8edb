"""One service's replicas, its queue and its load."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import takewhile

from rayfleet.specs.units import format_seconds
from rayfleet_actors.gateway.replica import Replica
from rayfleet_actors.protocol.gateway import Load, Route, Traffic

_MOST_SPARED = 8


class Refusal(Exception):
    """An answer of the gateway's own."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Meter:
    """Measures load. Concurrency is integrated over time, so no request falls between two samples."""

    def __init__(self) -> None:
        self.active = 0
        self.idle_since = time.monotonic()
        self._history: deque[Load] = deque(maxlen=600)  # until the controller fetches them
        self._began = time.monotonic()
        self._counted = self._began
        self._request_seconds = 0.0
        self._arrivals = 0

    def enter(self) -> None:
        self._count()
        self.active += 1
        self._arrivals += 1

    def leave(self) -> None:
        self._count()
        self.active -= 1
        self.idle_since = time.monotonic()

    def sample(self) -> None:
        self._count()
        seconds = self._counted - self._began
        if seconds > 0:
            concurrency = self._request_seconds / seconds
            self._history.append(Load(self._counted, seconds, concurrency, self._arrivals / seconds))
            self._began = self._counted
            self._request_seconds = 0.0
            self._arrivals = 0

    def after(self, moment: float) -> list[Load]:
        newest_first = list(takewhile(lambda load: load.at > moment, reversed(self._history)))
        return newest_first[::-1]

    def _count(self) -> None:
        now = time.monotonic()
        self._request_seconds += self.active * (now - self._counted)
        self._counted = now


class Balancer:
    def __init__(self, name: str, announce: Callable[[], None]) -> None:
        self.name = name
        self.route: Route | None = None  # None once the service is deleted
        self.meter = Meter()
        self._announce = announce
        self._replicas: dict[str, Replica] = {}
        self._usable: deque[Replica] = deque()
        self._queue: dict[asyncio.Future[Replica], None] = {}  # in order of arrival
        self._spared = 0

    def follow(self, route: Route | None) -> None:
        self.route = route
        listed = {endpoint.id: endpoint for endpoint in route.endpoints} if route else {}
        for id, endpoint in listed.items():
            if id not in self._replicas:
                self._replicas[id] = Replica(endpoint, self.name, self._readiness_changed)
            self._replicas[id].endpoint = endpoint
        for id, replica in list(self._replicas.items()):
            replica.listed = id in listed
            self._forget_if_drained(replica)
        self._list_usable()
        if route is None or route.refusal:
            for waiter in self._queue:
                if not waiter.done():
                    waiter.set_exception(self._unavailable())

    async def acquire(self) -> Replica:
        """Take the least busy ready replica, as soon as one has room. Give it back with `release`."""
        replica = None if self._queue else self._pick()
        if replica:
            return replica
        route = self.route
        if route is None or route.refusal:
            raise self._unavailable()
        if len(self._queue) >= route.queue_size:
            raise Refusal(503, f"{route.queue_size} requests already wait for {self.name} (its queue_size).")
        if not self._queue and not self._usable:
            self._announce()
        waiter: asyncio.Future[Replica] = asyncio.get_running_loop().create_future()
        self._queue[waiter] = None
        try:
            async with asyncio.timeout(route.queue_timeout):
                return await waiter
        except (TimeoutError, asyncio.CancelledError) as error:
            if not waiter.cancelled() and waiter.exception() is None:
                self.release(waiter.result())
            if isinstance(error, asyncio.CancelledError):
                raise
            raise Refusal(
                504,
                f"No replica was free within {format_seconds(route.queue_timeout)} (the queue_timeout). "
                f"See: rayfleet service show {self.name}",
            ) from None
        finally:
            self._queue.pop(waiter, None)

    @contextmanager
    def spare_replica(self) -> Iterator[Replica | None]:
        """Lend a replica that no request is waiting for. The service neither wakes nor stays up for it."""
        replica = None if self._queue or self._spared >= _MOST_SPARED else self._pick()
        if replica is None:
            yield None
            return
        self._spared += 1
        try:
            yield replica
        finally:
            self._spared -= 1
            self.release(replica)

    def release(self, replica: Replica) -> None:
        replica.in_flight -= 1
        if self._forget_if_drained(replica):
            self._announce()
        self._dispatch()

    def tick(self) -> None:
        self.meter.sample()
        for replica in self._replicas.values():
            replica.close_idle()

    def traffic(self, load_after: float) -> Traffic:
        endpoints = {id: replica.status() for id, replica in self._replicas.items()}
        in_flight = sum(status.in_flight for status in endpoints.values()) - self._spared
        idle_since = time.monotonic() if self.meter.active else self.meter.idle_since
        return Traffic(endpoints, in_flight, len(self._queue), idle_since, self.meter.after(load_after))

    def _pick(self) -> Replica | None:
        if not self._usable or self.route is None:
            return None
        self._usable.rotate()  # equals take turns
        replica = min(self._usable, key=lambda replica: replica.in_flight)
        if 0 < self.route.concurrency <= replica.in_flight:
            return None
        replica.in_flight += 1
        return replica

    def _dispatch(self) -> None:
        while self._queue:
            waiter = next(iter(self._queue))
            if not waiter.done():
                replica = self._pick()
                if replica is None:
                    return
                waiter.set_result(replica)
            del self._queue[waiter]

    def _readiness_changed(self) -> None:
        self._list_usable()
        self._announce()

    def _list_usable(self) -> None:
        usable = [r for r in self._replicas.values() if r.ready and r.listed and r.endpoint.serving]
        if set(usable) != set(self._usable):
            self._usable = deque(usable)
        self._dispatch()

    def _forget_if_drained(self, replica: Replica) -> bool:
        if replica.listed or replica.in_flight:
            return False
        self._replicas.pop(replica.endpoint.id).close()
        return True

    def _unavailable(self) -> Refusal:
        if self.route is None:
            return Refusal(404, f"The service {self.name} was deleted.")
        return Refusal(503, f"The service {self.name} has failed. See: rayfleet service show {self.name}")
