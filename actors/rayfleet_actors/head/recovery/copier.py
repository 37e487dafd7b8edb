"""Keeps the store's copy up to date from the scheduler's loop. The bucket is called only in threads."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from rayfleet.errors import FleetError, StoreError, Unavailable
from rayfleet_actors.head.recovery.shipping import RolledBack, Shipper, Superseded
from rayfleet_actors.head.recovery.threads import Threads
from rayfleet_actors.head.store import copying
from rayfleet_actors.head.store.database import Store
from rayfleet_actors.head.store.journal import Journal
from rayfleet_actors.waiting import happened

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Pace:
    """Times are in seconds."""

    shipment: float = 1  # between two, when nobody waits for one
    least_gap: float = 0.05  # between two, however many wait
    fence: float = 2  # between two looks for a successor
    barrier: float = 15  # the longest that `copied` waits
    running_log: float = 30  # between two shipments of a log that is still being written
    outage: float = 10  # of failures, before users are told
    # A restore replays at most about this much, as a new whole is made then.
    most_changes: int = 1000
    most_bytes: int = 256 * 2**20


class Copier:
    def __init__(self, store: Store, shipper: Shipper, threads: Threads, pace: Pace) -> None:
        self.problem: str | None = None  # why the last call failed, until the copy is up to date again
        self.superseded: asyncio.Future[str] = asyncio.get_running_loop().create_future()  # with the cause
        self.shipped_at = time.monotonic()
        self._store = store
        self._shipper = shipper
        self._threads = threads
        self._pace = pace
        self._journal = store.journal = Journal()
        self._commits_at_start: int | None = copying.last_commit(store)  # until compared with the copy's
        self._outside_changes = store.outside_changes()
        self._waiters: list[asyncio.Future[None]] = []
        self._wanted = asyncio.Event()
        self._whole_is_due = asyncio.Event()
        self._has_whole = False  # that the journal's commits follow on from
        self._current_at = time.monotonic()
        self._changes_since_whole = 0
        self._bytes_since_whole = 0

    def lag(self) -> float:
        """Say how many seconds ago the copy was last known to have everything."""
        return time.monotonic() - self._current_at

    async def copied(self) -> None:
        """Return once any later head is sure to have all that is committed now, or raise Unavailable."""
        waiter = asyncio.get_running_loop().create_future()
        self._waiters.append(waiter)
        self._wanted.set()
        try:
            await asyncio.wait(
                [waiter, self.superseded], timeout=self._pace.barrier, return_when=asyncio.FIRST_COMPLETED
            )
        finally:
            self._waiters.remove(waiter)
        if self.superseded.done():
            raise Unavailable(self.superseded.result())
        if not waiter.done():
            cause = self.problem or "The bucket is slow to take it."
            raise Unavailable(f"The head's copy in the bucket is {self.lag():.0f} s behind. {cause}")

    async def run(self) -> None:
        """Work until this head is superseded."""
        try:
            async with asyncio.TaskGroup() as tasks:
                for step in (self._ship_when_due, self._look_for_successor, self._renew_whole):
                    tasks.create_task(_for_ever(step))
        except* Superseded as group:
            self._store.journal = None
            if group.subgroup(RolledBack):
                with suppress(StoreError):
                    copying.leave_epoch(self._store)  # its commits since then bear the copy's numbers
            self.superseded.set_result(str(group.exceptions[0]))
        finally:
            self._shipper.close()

    async def _ship_when_due(self) -> None:
        self._wanted.clear()
        with self._noting_failure():
            self._notice_outside_changes()
            if self._waiters or self._is_behind():
                await self._ship()
        if self.problem:
            await asyncio.sleep(self._pace.shipment)
            return
        await asyncio.sleep(self._pace.least_gap)
        await happened(self._wanted, within=self._pace.shipment - self._pace.least_gap)

    def _notice_outside_changes(self) -> None:
        before, self._outside_changes = self._outside_changes, self._store.outside_changes()
        if self._outside_changes != before:
            self._journal.give_up()

    def _is_behind(self) -> bool:
        return self._journal.has_gap or not self._has_whole or bool(self._journal.commits)

    async def _ship(self) -> None:
        if self._journal.has_gap or not self._has_whole:
            await self._begin_afresh()
        if self._journal.has_gap:
            return  # it has overflowed meanwhile
        began = time.monotonic()
        waiters = self._waiters.copy()
        if commits := list(self._journal.commits):
            await self._threads.run(self._shipper.ship_changes, commits)
            self._journal.drop_through(commits[-1].number)
            self._count_changes(sum(commit.size for commit in commits))
        else:
            await self._threads.run(self._shipper.check_in_charge)
        self._note_current(began)
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(None)

    async def _begin_afresh(self) -> None:
        """Ship a whole, as the bucket lacks commits that the journal lacks too."""
        if self._commits_at_start is not None:
            await self._threads.run(self._shipper.check_not_behind, self._commits_at_start)
            self._commits_at_start = None
        self._has_whole = False
        self._journal.begin_after(copying.last_commit(self._store))
        self._journal.drop_through(await self._ship_whole())
        self._has_whole = True

    async def _ship_whole(self) -> int:
        whole = await self._threads.run(self._shipper.ship_whole)
        self._changes_since_whole = self._bytes_since_whole = 0
        self.shipped_at = time.monotonic()
        try:
            await self._threads.run(self._shipper.drop_covered, whole)
        except Superseded:
            raise
        except FleetError as error:  # the copy is sound, and the next whole covers these too
            logger.warning("Old parts of the copy are left in the bucket. %s", error)
        return whole.last

    def _count_changes(self, size: int) -> None:
        self.shipped_at = time.monotonic()
        self._changes_since_whole += 1
        self._bytes_since_whole += size
        too_many = self._changes_since_whole >= self._pace.most_changes
        if too_many or self._bytes_since_whole >= self._pace.most_bytes:
            self._whole_is_due.set()

    async def _renew_whole(self) -> None:
        """Ship a new whole beside the changes, which go on meanwhile."""
        await self._whole_is_due.wait()
        self._changes_since_whole = self._bytes_since_whole = 0  # after a failure, it is due as late again
        with self._noting_failure():
            await self._ship_whole()
        self._whole_is_due.clear()

    async def _look_for_successor(self) -> None:
        await asyncio.sleep(self._pace.fence)
        if self.lag() < self._pace.fence:
            return  # a shipment has just looked
        began = time.monotonic()
        with self._noting_failure():
            await self._threads.run(self._shipper.check_in_charge)
            if not self._is_behind():
                self._note_current(began)

    def _note_current(self, at: float) -> None:
        self._current_at = max(self._current_at, at)
        self.problem = None

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except Superseded:
            raise
        except Exception as error:
            is_expected = isinstance(error, FleetError | OSError)
            if self.problem is None:
                logger.warning("Could not update the copy: %s", error, exc_info=not is_expected)
            self.problem = str(error) if is_expected else repr(error)


async def _for_ever(step: Callable[[], Awaitable[None]]) -> None:
    while True:
        await step()
