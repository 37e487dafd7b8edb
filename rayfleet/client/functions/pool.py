"""An executor's queue and workers. One thread owns them, and other threads post to its loop."""

import heapq
import itertools
import os
import threading
import time

from rayfleet.client.functions import pacing
from rayfleet.client.functions.calls import Call
from rayfleet.client.functions.dialing import Dialer
from rayfleet.client.functions.errors import BrokenPool
from rayfleet.client.functions.keeping import Keeper, start_workers
from rayfleet.client.functions.launching import Launcher
from rayfleet.client.functions.link import Link
from rayfleet.client.functions.loop import Loop
from rayfleet.client.functions.packing import Packer
from rayfleet.client.functions.worker import Worker
from rayfleet.client.session import Session
from rayfleet.protocol.views import ActionView

_REVIEW_SECONDS = 0.1
_UNUSED_REVIEW_SECONDS = 5.0
_PENDING_IDLE_SECONDS = 10.0  # a worker that has no place yet leaves the queue sooner, or it might rent one
_MOST_BYTES_AHEAD = 2**16  # a larger call goes only to a worker that will start it at once


class Pool:
    def __init__(
        self, session: Session, launcher: Launcher, packer: Packer, max_workers: int, idle: float
    ) -> None:
        self.retries = launcher.retries
        self.timeout = launcher.timeout
        self.submitted: dict[str, None] = {}  # the ids of all workers that the head has accepted
        self._session = session
        self._launcher = launcher
        self._packer = packer  # it also keeps the classes that results may name
        self._max_workers = max_workers
        self._idle = idle
        self._loop = Loop()
        self._numbers = itertools.count(1)
        self._worker_numbers = itertools.count(1)
        self._queue: list[tuple[int, Call]] = []  # a heap, so that a call that comes back keeps its turn
        self._workers: dict[str, Worker] = {}
        self._seconds: float | None = None  # that recent calls took
        self._review_at = 0.0
        # Other threads use these too.
        self._lock = threading.RLock()
        self._unfinished: dict[int, Call] = {}
        self._is_closed = False
        self._breakdown: tuple[str, BaseException | None] | None = None
        self.has_ended = threading.Event()
        self.thread = threading.Thread(target=self._run, name=f"rayfleet-{launcher.name}", daemon=True)
        self.thread.start()

    # For any thread.

    def add(self, call: Call) -> None:
        with self._lock:
            self.check_open()
            call.number = next(self._numbers)
            self._unfinished[call.number] = call
            call.add_done_callback(self._on_done)
            self._loop.post(self.requeue, call)

    def check_open(self) -> None:
        if self._breakdown:
            raise self._broken()
        if self._is_closed:
            raise RuntimeError("cannot schedule new futures after shutdown")

    def close(self, withdraw: bool = False) -> None:
        """Take no more calls, and end the workers once they have none. `withdraw` cancels those that wait."""
        with self._lock:
            self._is_closed = True
        for call in self._unfinished.copy().values() if withdraw else ():
            call.withdraw()
        self._loop.post(self._review_soon)

    def abort(self) -> None:
        """Cancel every call, and stop the workers."""
        self.close()
        for call in self._unfinished.copy().values():
            call.cancel()
        self._loop.post(self._stop_workers)

    def on_view(self, view: ActionView, last_words: str) -> None:
        self._loop.post(self._hear, view, last_words)

    def on_error(self, id: str, error: Exception) -> None:
        self._loop.post(self._lose_sight_of, id, error)

    def _on_done(self, call: object) -> None:
        assert isinstance(call, Call)
        self._unfinished.pop(call.number, None)
        if call.cancelled():
            self._loop.post(self._cancel_at_its_worker, call)

    # For the loop's thread.

    def requeue(self, call: Call) -> None:
        call.is_sent = False
        if call.is_withdrawn:
            call.cancel()
        elif not call.done():
            heapq.heappush(self._queue, (call.number, call))
            if not self._workers:
                self._review_soon()

    def note_duration(self, seconds: float) -> None:
        self._seconds = pacing.average(self._seconds, seconds)

    def break_down(self, why: str, cause: BaseException | None = None) -> None:
        with self._lock:
            self._breakdown = self._breakdown or (why, cause)
            self._is_closed = True
        self._stop_workers()
        for call in self._unfinished.copy().values():
            call.fail(self._broken())

    def _broken(self) -> BrokenPool:
        assert self._breakdown
        why, cause = self._breakdown
        error = BrokenPool(why)
        error.__cause__ = cause
        return error

    def _run(self) -> None:
        try:
            while not self._is_closed or self._unfinished or self._workers:
                self._turn()
        except BaseException as error:  # such as a callback's SystemExit; nobody may be left waiting
            self.break_down(f"The executor's thread has failed with {error!r}.", error)
            for worker in self._workers.values():
                worker.abandon()
        finally:
            self._loop.close()
            self.has_ended.set()

    def _turn(self) -> None:
        self._loop.turn(max(0.0, self._review_at - time.monotonic()))
        self._hand_out()
        now = time.monotonic()
        if now >= self._review_at:
            self._review(now)
        for worker in self._workers.values():
            if worker.link:
                worker.link.flush()

    def _first_queued(self) -> Call | None:
        while self._queue and self._queue[0][1].done():
            heapq.heappop(self._queue)
        return self._queue[0][1] if self._queue else None

    def _hand_out(self) -> None:
        """Give each call to the worker that has the fewest. Of equals the oldest gets it, so others idle."""
        if not self._queue:
            return
        links = [worker.link for worker in self._workers.values() if worker.link and worker.takes_calls]
        loads = [(len(link.calls), order, link) for order, link in enumerate(links) if not link.is_held_up]
        heapq.heapify(loads)
        while loads and (call := self._first_queued()):
            count, order, link = heapq.heappop(loads)
            most = pacing.calls_at_a_worker(link.hold, self._seconds, len(self._unfinished), len(links))
            if count < (most if call.size <= _MOST_BYTES_AHEAD else 1):
                heapq.heappop(self._queue)
                link.send(call)
                heapq.heappush(loads, (len(link.calls), order, link))

    def _cancel_at_its_worker(self, call: Call) -> None:
        for worker in self._workers.values() if call.is_sent else ():
            if worker.link and call.number in worker.link.calls:
                worker.link.cancel(call)

    def _hear(self, view: ActionView, last_words: str) -> None:
        self.submitted[view["id"]] = None
        self._workers[view["id"]].hear(view, last_words)
        self._review_soon()

    def _lose_sight_of(self, id: str, error: Exception) -> None:
        worker = self._workers.pop(id)
        worker.abandon()
        if worker.keeper.is_needed:
            self.break_down(f"The executor cannot start or keep its workers. {error}", error)

    def _stop_workers(self) -> None:
        for worker in self._workers.values():
            worker.keeper.stop()

    def _review_soon(self) -> None:
        self._review_at = 0.0

    def _review(self, now: float) -> None:
        for id, worker in list(self._workers.items()):
            worker.follow_news(now)
            if worker.is_gone:
                del self._workers[id]
            elif worker.link:
                worker.link.reconnect_if_silent(now)
        self._hand_out()
        self._start_workers(now)
        for worker in self._workers.values():
            self._dismiss_if_idle(worker, now)
        self._review_at = now + (_REVIEW_SECONDS if self._workers else _UNUSED_REVIEW_SECONDS)

    def _dismiss_if_idle(self, worker: Worker, now: float) -> None:
        if self._is_closed and not self._unfinished:  # any call that it still has was cancelled
            worker.dismiss()
            return
        if worker.is_busy or self._first_queued():
            worker.idle_since = now
            return
        if worker.link:
            worker.idle_since = max(worker.idle_since, worker.link.answered_at)
        idle = min(self._idle, _PENDING_IDLE_SECONDS) if worker.is_pending else self._idle
        if now - worker.idle_since >= idle:
            worker.dismiss()

    def _start_workers(self, now: float) -> None:
        room = self._max_workers - len(self._workers)
        if not (room and self._first_queued()):
            return
        busy = [worker.link for worker in self._workers.values() if worker.link and worker.is_busy]
        # A call that is taking long tells more about the backlog than those that have ended.
        seconds = self._seconds and max([self._seconds, *(now - link.answered_at for link in busy)])
        queued = len(self._unfinished) - sum(len(link.calls) for link in busy)
        free = sum(worker.is_free for worker in self._workers.values())
        count = pacing.workers_to_start(pacing.Load(max(queued, 1), len(busy), free, room, seconds))
        keepers = [Keeper(self._session, self._new_id(), os.urandom(32), self) for _ in range(count)]
        for keeper in keepers:
            self._workers[keeper.id] = Worker(self, keeper, self._connect)
        if keepers:
            start_workers(self._launcher, keepers, self)

    def _new_id(self) -> str:
        return f"{self._launcher.name}-{next(self._worker_numbers)}"

    def _connect(self, keeper: Keeper, attempt: int) -> Link:
        dialer = Dialer(self._session, keeper.id, attempt, keeper.key)
        return Link(self, self._loop, keeper.id, dialer, self._packer.initializer)
