"""Runs the scheduler on an event loop: ticks, links to agents, and waking those who wait."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

from rayfleet.errors import Conflict, StoreError, Unavailable
from rayfleet.protocol.exchange import CloudReport, MachineOrders
from rayfleet.specs.units import MIB
from rayfleet.storage.files import private_folder
from rayfleet_actors.head.access.secrets import Secrets
from rayfleet_actors.head.access.tls import certificate
from rayfleet_actors.head.access.tokens import Tokens
from rayfleet_actors.head.artifacts.disk import Ballast
from rayfleet_actors.head.artifacts.for_agents import ForAgents
from rayfleet_actors.head.artifacts.inventory import Inventory
from rayfleet_actors.head.artifacts.layout import DRAFTS_FOLDER, refuse_newer_layout
from rayfleet_actors.head.artifacts.library import Library
from rayfleet_actors.head.artifacts.logs import Logs
from rayfleet_actors.head.artifacts.serving import FileServer
from rayfleet_actors.head.artifacts.sources import Sources
from rayfleet_actors.head.artifacts.storeroom import Storeroom
from rayfleet_actors.head.config import FleetConfig
from rayfleet_actors.head.link import Link
from rayfleet_actors.head.scheduler.books import Changes
from rayfleet_actors.head.scheduler.cluster import AgentWish, Cluster
from rayfleet_actors.head.scheduler.core import Scheduler
from rayfleet_actors.head.store.database import HEAD_FOLDER, Store
from rayfleet_actors.protocol.checks import Check, finding
from rayfleet_actors.protocol.messages import Agent, AttemptKey
from rayfleet_actors.waiting import cancel_all

_PRUNE_SECONDS = 300
_BETWEEN_BATCHES = 0.02  # seconds, when there is much to prune
_CHECK_SECONDS = 45
_ORDER_SECONDS = 1
_FREE_SECONDS = 1  # at least, between two rounds that free replaced snapshots
_MOVE_SECONDS = 60
_BALLAST_SECONDS = 5
_STOCK_SECONDS = 24 * 3600

logger = logging.getLogger(__name__)


class Runtime:
    """What the parts of the head share: the scheduler, what it stores, and the tasks that drive it."""

    def __init__(self, config: FleetConfig, state: Path, cluster: Cluster, token: str | None) -> None:
        settings = config.settings
        self.config = config
        self.state = state / HEAD_FOLDER
        self._exchange = state  # the folder through which the scheduler and the provider talk
        # Returns once all that the store has committed would outlive this head. With no bucket, at once.
        self.copied: Callable[[], Awaitable[None]] = _nothing_to_copy
        # Returns once the copy has every log as it is now.
        self.logs_copied: Callable[[], Awaitable[None]] = _nothing_to_copy
        # Returns once a restored head has fetched this action's logs from the copy.
        self.log_fetched: Callable[[str], Awaitable[None]] = lambda action: _nothing_to_copy()
        self.head_checks: list[Callable[[], Check]] = []
        refuse_newer_layout(self.state)
        self._ballast = Ballast(private_folder(state))
        self._ballast.give_way()
        with ExitStack() as opened:
            self.store = store = Store(self.state)
            opened.callback(store.close)
            store.before_write = self._ballast.give_way
            self.secrets = Secrets(store, self.state)
            inventory = Inventory(store, settings.retention.size * MIB if settings.retention.size else None)
            logs = Logs(self.state / "logs", settings.retention.log_size * MIB)
            self.scheduler = Scheduler(config, store, logs, self.secrets, inventory)
            storeroom = Storeroom(self.state, settings.storage, config.cluster)
            opened.callback(storeroom.close)
            self.objects = storeroom.objects
            self.files = FileServer(self.objects, self.state / DRAFTS_FOLDER, storeroom.check_room)
            opened.callback(self.files.close)
            self.library = Library(inventory, storeroom, self.files, self.scheduler, lambda: self.copied())
            self.sources = Sources(config, self.secrets.values, self.scheduler.action)
            opened.callback(self.sources.close)
            self.certificate = certificate(settings.listen, self.state) if settings.listen else None
            self.tokens = Tokens(store, token, self.certificate.fingerprint if self.certificate else None)
            self._opened = opened.pop_all()
        self.head = ForAgents(self.library, self.sources, self.scheduler.set_workers)
        self.archives = self.library.archives
        self.scheduler.size_of_url = self.sources.size_of
        self.scheduler.on_change = self._notify
        self.library.on_saved = lambda action: self._notify(Changes(actions={action}))
        self._cluster = cluster
        self._tasks: set[asyncio.Task[None]] = set()
        self._links: dict[str, Link] = {}
        self._linked: dict[str, tuple[AgentWish, asyncio.Task[None]]] = {}
        self._waiting: dict[str | None, set[asyncio.Future[None]]] = defaultdict(set)
        self._machine_orders: MachineOrders | None = None  # as last written

    def start(self, tick_seconds: float) -> None:
        prune_seconds = min(_PRUNE_SECONDS, max(self.config.settings.retention.age, 1))
        self.spawn(_repeat(self._tick, tick_seconds))
        self.spawn(_repeat(self._order_machines, _ORDER_SECONDS))
        self.spawn(_repeat(self._prune, prune_seconds))
        self.spawn(_repeat(self._restore_ballast, _BALLAST_SECONDS))
        self.spawn(_repeat(self.library.tidy, prune_seconds))
        self.spawn(_repeat(self.library.collector.free_what_was_let_go, _FREE_SECONDS))
        self.spawn(_repeat(self.library.take_stock, _STOCK_SECONDS, after_error=_PRUNE_SECONDS))
        self.spawn(_repeat(self.library.move_in, _MOVE_SECONDS))

    async def remove(self, actions: Sequence[str], user: str | None = None) -> list[str]:
        """Remove ended actions with their logs and data, all or none, and give their ids."""
        try:
            return await self.library.remove(actions, user)
        except StoreError:
            if not self._ballast.give_up():
                raise
        return await self.library.remove(actions, user)

    async def _restore_ballast(self) -> None:
        self._ballast.restore()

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
        await cancel_all(self._tasks)
        await self.library.close()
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
        if view["lease"]:
            raise Conflict(f"{view['id']} is a lease, which cannot be entered; use `rayfleet shell` instead.")
        if view["state"] != "running":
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
        findings = dict(zip(nodes, await asyncio.gather(*map(check, nodes)), strict=True))
        if self.head_checks:
            findings["head"] = [dict(head_check()) for head_check in self.head_checks]
        return findings

    def cloud_report(self) -> CloudReport | None:
        return CloudReport.read(self._exchange, now=time.time())

    async def _tick(self) -> None:
        self._ballast.give_way()  # also for the files through which the provider is heard and told
        view = await self._cluster.reconcile(self.scheduler.claim_wishes())
        cloud = self.cloud_report()
        await asyncio.sleep(0)  # each of these steps goes through every node, so others get a turn between
        self.scheduler.tick(view, cloud)
        await asyncio.sleep(0)
        await self._keep_links(self.scheduler.agent_wishes())
        await self._order_machines()

    async def _order_machines(self) -> None:
        """Tell the provider what is wanted. This also runs by itself, in case Ray hangs or ticks fail."""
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
            task = self._link(node, partial(self._cluster.agent, wishes[node], self.head))
            self._linked[node] = wishes[node], task

    def _link(self, node: str, connect: Callable[[], Awaitable[Agent]]) -> asyncio.Task[None]:
        self._links[node] = Link(self.scheduler, node, connect, lambda: self.copied())
        return self.spawn(self._links[node].run())

    async def _prune(self) -> None:
        while True:
            try:
                pruned = self.scheduler.prune()
            except StoreError:
                if not self._ballast.give_up():
                    raise
                continue
            if not pruned.is_partial:
                return
            await asyncio.sleep(_BETWEEN_BATCHES)


async def _nothing_to_copy() -> None:
    pass


async def _repeat(
    step: Callable[[], Awaitable[None]], pause: float, after_error: float | None = None
) -> None:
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
        await asyncio.sleep(after_error if last_complaint and after_error else pause)
