"""Reads the operations topic in a thread, and commits only what has been stored."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from rayfleet.errors import Unavailable
from rayfleet.specs.publishing import KafkaSettings
from rayfleet_actors.head.publishing.ages import Ages
from rayfleet_actors.head.publishing.client import KAFKA_FIX, client_options
from rayfleet_actors.head.publishing.health import Health, retrying
from rayfleet_actors.head.publishing.operations import Received, carry_out, look_up
from rayfleet_actors.head.publishing.reader import Reader
from rayfleet_actors.head.publishing.topics import check_topic
from rayfleet_actors.head.runtime import Runtime

T = TypeVar("T")
QUIET_SECONDS = 30.0  # after which the broker and the topic are checked, as a poll is silent without them


class Consumer:
    def __init__(self, runtime: Runtime, settings: KafkaSettings) -> None:
        self._runtime = runtime
        self._settings = settings
        self._topic = settings.topics.operations
        self._reader = Reader(self._topic, settings.group or f"rayfleet-{runtime.config.cluster}")
        self._thread = ThreadPoolExecutor(1, "kafka-consumer")
        self._health = Health(runtime, "kafka-operations", KAFKA_FIX)
        self._ages = Ages(runtime.scheduler, time.time())
        self._needs_check = True

    def close(self) -> None:
        self._thread.submit(self._reader.close)
        self._thread.shutdown(wait=False)

    async def run(self) -> None:
        while True:
            await retrying(Exception)(self._read_on)

    async def _read_on(self) -> None:
        try:
            with self._health.judged():
                if batch := await self._next_batch():
                    await self._handle(batch)
        except Exception:
            # A new consumer goes back to the last commit, and what was handled is then skipped.
            self._needs_check = True
            await self._in_thread(self._reader.close)
            raise

    async def _next_batch(self) -> list[Received]:
        """Wait for messages. Gives none after a quiet time in which nothing has failed."""
        if self._needs_check:
            await self._check()
        quiet_until = time.monotonic() + QUIET_SECONDS
        while time.monotonic() < quiet_until:
            if batch := await self._in_thread(self._reader.read, self._options()):
                return batch
        await self._check()
        return []

    async def _check(self) -> None:
        await self._in_thread(check_topic, self._options(), self._topic)
        self._needs_check = False

    async def _handle(self, batch: list[Received]) -> None:
        for received in batch:
            too_old = self._ages.refusal(received.sent_at, time.time())
            refusal = too_old or await look_up(self._runtime, received)
            carry_out(self._runtime.scheduler, received, refusal, keeps_id=bool(too_old))
            await asyncio.sleep(0)
        # A new head must find in the topic what the copy lacks. A later batch's commit covers this one.
        with suppress(Unavailable):
            await self._runtime.copied()
            await self._in_thread(self._reader.commit)

    def _options(self) -> dict[str, Any]:
        return client_options(self._runtime, self._settings)

    async def _in_thread(self, function: Callable[..., T], *arguments: object) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)
