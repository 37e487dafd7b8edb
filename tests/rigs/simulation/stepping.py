"""Chance, and an event loop that moves only when it is told to. So a seed decides every interleaving."""

import asyncio
import random

from rayfleet.errors import FleetError

_SHARE_THAT_WAITS = 0.15


class Dice(random.Random):
    def chance(self, share):
        return self.random() < share

    def one_of(self, things):
        """Choose one, or None if there are none."""
        return self.choice(list(things) or [None])


class SteppedLoop(asyncio.SelectorEventLoop):
    def __init__(self, dice, clock):
        self._dice = dice
        self._clock = clock
        self._paused = []
        self._errors = []
        self._tasks = set()
        self.is_hurried = False  # then nothing pauses
        super().__init__()

    def time(self):
        return self._clock()

    def start(self, work):
        """Start a task. It may end with a FleetError; any other error fails the run."""
        task = self.create_task(work)
        task.add_done_callback(self._reap)
        self._tasks.add(task)
        return task

    def _reap(self, task):
        self._tasks.remove(task)
        error = None if task.cancelled() else task.exception()
        if error and not isinstance(error, FleetError):
            self._errors.append(error)

    async def pause(self):
        """Mark a point at which the real thing waits. Now and then, anything may happen before it goes on."""
        if not self.is_hurried and self._dice.chance(_SHARE_THAT_WAITS):
            self._paused.append(self.create_future())
            await self._paused[-1]

    @property
    def has_work(self):
        return bool(self._paused or self._ready)

    def step(self):
        """Let most of what has paused go on, but not always as far as it could."""
        self._resume(share=0.7)
        self._turn(self._dice.choice([2, 10, 100]))

    def settle(self):
        """Let everything go on until all that is left waits for something else."""
        while self.has_work:
            self._resume(share=1)
            self._turn(1000)

    def _resume(self, share):
        paused = [future for future in self._paused if not future.done()]
        self._paused = []
        for future in paused:
            if self._dice.chance(share):
                future.set_result(None)
            else:
                self._paused.append(future)

    def _turn(self, most):
        def count_down(left):
            if left and self._ready:
                self.call_soon(count_down, left - 1)
            else:
                self.stop()

        if self._ready:
            self.call_soon(count_down, most)
            self.run_forever()
        if self._errors:
            raise self._errors.pop()

    def close(self):
        if not self.is_closed():
            for task in asyncio.all_tasks(self):
                task.cancel()
            self.settle()
        super().close()
