"""Runs the scheduler on an event loop: ticks, links to agents, and waking those who wait."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

from rayfleet.errors import Conflict, Unavailable
from rayfleet.protocol.exchange import CloudReport, MachineOrders
from rayfleet.specs.units import MIB
from rayfleet_actors.head.access.secrets import Secrets
from rayfleet_actors.head.access.tls import certificate
from rayfleet_actors.head.access.tokens import Tokens
from rayfleet_actors.head.artifacts.blobs import Blobs
from rayfleet_actors.head.artifacts.logs import Logs
from rayfleet_actors.head.config import FleetConfig
from rayfleet_actors.head.link import Link
from rayfleet_actors.head.scheduler.books import Changes
from rayfleet_actors.head.scheduler.cluster import AgentWish, Cluster
from rayfleet_actors.head.scheduler.core import Scheduler
from rayfleet_actors.head.store import retention
from rayfleet_actors.head.store.database import HEAD_FOLDER, Store
from rayfleet_actors.protocol.checks import finding
from rayfleet_actors.protocol.messages import Agent, AttemptKey

_PRUNE_SECONDS = 300
_CHECK_SECONDS = 45

logger = logging.getLogger(__name__)


class Runtime:
    """What the parts of the head share: the scheduler, what it stores, and the tasks that drive it."""

    def __init__(self, config: FleetConfig, state: Path, cluster: Cluster, token: str | None) -> None:
        settings = config.settings
        self.config = config
        self.state = state / HEAD_FOLDER
        self._exchange = state  # the folder through which the scheduler and the provider talk
        with ExitStack() as opened:
            store = Store(self.state)
            opened.callback(store.close)
            self.secrets = Secrets(store, self.state)
            self.blobs = Blobs(self.state, settings)
            logs = Logs(self.state / "logs", settings.retention.log_size * MIB)
            self.scheduler = Scheduler(config, store, logs, self.secrets, self.blobs)
            self.certificate = certificate(settings.listen, self.state) if settings.listen else None
            self.tokens = Tokens(store, token, self.certificate.fingerprint if self.certificate else None)
            self._opened = opened.pop_all()
        self.scheduler.on_change = self._notify
        self.code_keepers: list[Callable[[], set[str]]] = [self.scheduler.code_in_use]
        # Returns once all that the store has committed would outlive this head. With no bucket, at once.
        self.copied: Callable[[], Awaitable[None]] = _nothing_to_copy
        self._cluster = cluster
        self._tasks: set[asyncio.Task[None]] = set()
        self._links: dict[str, Link] = {}
        self._linked: dict[str, tuple[AgentWish, asyncio.Task[None]]] = {}
        self._waiting: dict[str | None, set[asyncio.Future[None]]] = defaultdict(set)
        self._machine_orders: MachineOrders | None = None  # as last written

    def start(self, tick_seconds: float) -> None:
        prune_seconds = min(_PRUNE_SECONDS, max(self.config.settings.retention.age, 1))
        self.spawn(_repeat(self._tick, tick_seconds))
        self.spawn(_repeat(self._prune, prune_seconds))
        self.spawn(self.blobs.move_to_storage())

    def add_pool(self, name: str, agent: Agent) -> None:
        async def connect() -> Agent:
            return agent

        self._link(name, connect)

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._reap)
        return task

    def _reap(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and task.exception():
            logger.error("A background task has failed", exc_info=task.exception())

    def on_close(self, release: Callable[[], object]) -> None:
        """Have `close` call this, once the tasks have ended.

        A task's own `finally` would not do: one that is cancelled before its first step never enters it.
        """
        self._opened.callback(release)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._opened.close()

    async def changed(self, subject: str | None, timeout: float) -> bool:
        """Wait for a change of this action, or with None for any event. Say whether one came in time."""
        future = asyncio.get_running_loop().create_future()
        self._waiting[subject].add(future)
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await future
                return True
            return False
        finally:
            self._waiting[subject].discard(future)
            if not self._waiting[subject]:
                del self._waiting[subject]

    def _notify(self, changes: Changes) -> None:
        for node in changes.orders_for & self._links.keys():
            self._links[node].has_orders.set()
        subjects: list[str | None] = list(changes.actions)
        if changes.events:
            subjects.append(None)
        for subject in subjects:
            for future in self._waiting.get(subject, ()):
                if not future.done():
                    future.set_result(None)

    def agent_of(self, action: str) -> tuple[Agent, AttemptKey]:
        view = self.scheduler.action(action)
        if view["state"] != "running" or view["lease"]:
            raise Conflict(f"Action {view['id']} has no running command; its state is {view['state']}.")
        link = self._links.get(view["node"] or "")
        if link is None or link.agent is None:
            raise Unavailable(f"Node {view['node']} is not answering; try again in a moment.")
        return link.agent, AttemptKey(view["id"], view["attempt"])

    async def check_nodes(self) -> dict[str, list[dict[str, Any]]]:
        async def check(node: str) -> list[dict[str, Any]]:
            if agent := self._links[node].agent:
                with suppress(Unavailable, TimeoutError):
                    return await asyncio.wait_for(self._cluster.check_node(agent), _CHECK_SECONDS)
            fix = f"If it lasts, run: rayfleet nodes delete {node}"
            return [dict(finding("agent", "fail", "the node's agent is not answering", fix))]

        nodes = list(self._linked)
        return dict(zip(nodes, await asyncio.gather(*map(check, nodes)), strict=True))

    def cloud_report(self) -> CloudReport | None:
        return CloudReport.read(self._exchange)

    async def _tick(self) -> None:
        view = await self._cluster.reconcile(self.scheduler.claim_wishes())
        self.scheduler.tick(view, self.cloud_report())
        await self._keep_links(self.scheduler.agent_wishes())
        orders = self.scheduler.for_provider()
        if orders != self._machine_orders:
            orders.write(self._exchange)
            self._machine_orders = orders

    async def _keep_links(self, wishes: dict[str, AgentWish]) -> None:
        for node, (wish, task) in list(self._linked.items()):
            if wishes.get(node) != wish:
                del self._linked[node], self._links[node]
                task.cancel()
                await asyncio.wait([task])
        for node in wishes.keys() - self._linked.keys():
            task = self._link(node, partial(self._cluster.agent, wishes[node], self.blobs))
            self._linked[node] = wishes[node], task

    def _link(self, node: str, connect: Callable[[], Awaitable[Agent]]) -> asyncio.Task[None]:
        self._links[node] = Link(self.scheduler, node, connect)
        return self.spawn(self._links[node].run())

    async def _prune(self) -> None:
        while True:
            pruned = self.scheduler.prune()
            await self.blobs.drop_outputs(pruned.actions)
            if len(pruned.actions) + len(pruned.attempts) < retention.BATCH:
                break
            await asyncio.sleep(0.1)
        self.blobs.prune_code({digest for keeper in self.code_keepers for digest in keeper()})


async def _nothing_to_copy() -> None:
    pass


async def _repeat(step: Callable[[], Awaitable[None]], pause: float) -> None:
    """Run a step at intervals for ever. An error is logged once, however often it comes in a row."""
    last_complaint = None
    while True:
        try:
            await step()
            last_complaint = None
        except Exception as error:
            if repr(error) != last_complaint:
                logger.exception("The scheduler will try this step again")
            last_complaint = repr(error)
        await asyncio.sleep(pause)
