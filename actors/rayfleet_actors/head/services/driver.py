"""The loop that gives the gateway its routes, and each service its traffic and a turn to act."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterator
from dataclasses import replace

from rayfleet.errors import Unavailable
from rayfleet_actors.head.runtime import Runtime
from rayfleet_actors.head.scheduler.clock import Clock
from rayfleet_actors.head.services.deployment import Deployment
from rayfleet_actors.head.services.records import SHELF
from rayfleet_actors.protocol.gateway import GatewayLink, PublicListener, Routes, Traffic
from rayfleet_actors.waiting import happened

_TICK_SECONDS = 1
_ROUTED_WITHIN = 45
_REST_PER_SECOND_OF_WORK = 3
_NO_TRAFFIC = Traffic({}, in_flight=0, queued=0, idle_since=0, load=[])

logger = logging.getLogger(__name__)


class Driver:
    """The controller adds to `services`, and this removes each deleted one once its replicas have ended."""

    def __init__(
        self,
        runtime: Runtime,
        gateway: GatewayLink,
        listener: PublicListener | None,
        services: dict[str, Deployment],
        clock: Clock,
    ) -> None:
        self.gateway_problem: str | None = None
        self._runtime = runtime
        self._gateway = gateway
        self._listener = listener
        self._services = services
        self._clock = clock
        self._shelf = runtime.scheduler.store.shelf(SHELF)
        self._load_after = time.monotonic()
        # The names that the gateway may be serving. They include those of records that cannot be read.
        self._routed = set(self._shelf.keys())
        self._caught_up = asyncio.Event()
        self._in_touch = asyncio.Event()  # while it is not set, nothing starts the gateway
        self._wake = asyncio.Event()
        self._passed = asyncio.Condition()
        self._complaints: dict[str, str] = {}

    def start(self) -> None:
        self._runtime.tokens.on_change.append(self._wake.set)
        for work in (self._run, self._hear_gateway, self._hear_scheduler):
            self._runtime.spawn(work())

    async def catch_up(self) -> None:
        """Wait for the gateway's first answer after a restart. Until then, every replica looks unready."""
        await happened(self._caught_up, _ROUTED_WITHIN)

    async def until_routed(self) -> None:
        """Wait for the gateway to know of a change, so that it is in force when the user hears of it."""
        self._wake.set()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_ROUTED_WITHIN), self._passed:
                for _ in range(2):  # one pass may have begun before the change
                    await self._passed.wait()
                    self._wake.set()

    async def _run(self) -> None:
        while True:
            self._wake.clear()
            if self._services or self._routed:
                with self._tolerating("the gateway"):
                    await self._pass()
            else:
                self._in_touch.clear()
            self._caught_up.set()
            async with self._passed:
                self._passed.notify_all()
            await happened(self._wake, _TICK_SECONDS)

    async def _pass(self) -> None:
        began = time.thread_time()
        for name, service in self._services.items():
            with self._tolerating(f"the replicas of {name}"):
                service.observe(self._clock.steady())
        routes = self._routes()
        worked = time.thread_time() - began

        reports = await self._sync(routes)

        began = time.thread_time()
        for name in list(self._services):
            self._reconcile(name, reports)
        if reports is not None and self._routes() != routes:
            self._wake.set()
        worked += time.thread_time() - began
        # However often it is woken, it leaves most of the loop to the scheduler.
        await asyncio.sleep(min(_REST_PER_SECOND_OF_WORK * worked, _TICK_SECONDS))

    def _reconcile(self, name: str, reports: dict[str, Traffic] | None) -> None:
        service = self._services[name]
        if reports is None:
            traffic = None
        elif name in reports or service.record.deleted:
            traffic = reports.get(name, _NO_TRAFFIC)
        else:
            return  # it was deployed while the gateway answered
        with self._tolerating(name):
            service.reconcile(traffic, self._clock.steady())
            if service.record.deleted and not service.record.slots and name not in self._routed:
                self._shelf.delete(name)
                del self._services[name]

    def _routes(self) -> Routes:
        routes = {
            name: service.replicas.route()
            for name, service in sorted(self._services.items())
            if not service.record.deleted
        }
        tokens = {digest: role != "read-only" for digest, role in self._runtime.tokens.roles().items()}
        return Routes(routes, tokens, self._listener if routes else None)

    async def _sync(self, routes: Routes) -> dict[str, Traffic] | None:
        """Give the gateway the routes, and get each service's traffic, or None if it does not answer."""
        self._routed |= routes.services.keys()
        try:
            reports = await self._gateway.sync(routes, self._load_after)
        except Unavailable as error:
            self.gateway_problem = str(error)
            self._in_touch.clear()
            return None
        self._routed = set(routes.services)
        self.gateway_problem = None
        self._in_touch.set()
        for traffic in reports.values():
            if traffic.load:
                self._load_after = max(self._load_after, traffic.load[-1].at)
        offset = self._clock.steady() - time.monotonic()
        return {name: _shifted(traffic, offset) for name, traffic in reports.items()}

    async def _hear_gateway(self) -> None:
        while await self._in_touch.wait():
            try:
                if await self._gateway.news(10):
                    self._wake.set()
            except Unavailable:
                self._in_touch.clear()

    async def _hear_scheduler(self) -> None:
        while True:
            await self._runtime.changed(None, 60)
            if any(service.replicas.await_a_launch for service in self._services.values()):
                self._wake.set()

    @contextlib.contextmanager
    def _tolerating(self, subject: str) -> Iterator[None]:
        """Log an error once and go on, so that one service's trouble stops no other, nor the next pass."""
        try:
            yield
            self._complaints.pop(subject, None)
        except Exception as error:
            if self._complaints.get(subject) != repr(error):
                logger.exception("Services will try again with %s", subject)
            self._complaints[subject] = repr(error)


def _shifted(traffic: Traffic, offset: float) -> Traffic:
    """Turn the gateway's monotonic times into steady ones, which still mean something once stored."""
    load = [load._replace(at=load.at + offset) for load in traffic.load]
    return replace(traffic, idle_since=traffic.idle_since + offset, load=load)
