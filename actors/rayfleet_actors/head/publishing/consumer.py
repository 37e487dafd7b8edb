"""Reads the operations topic in a thread, and commits only what has been stored."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain
from typing import Any, TypeVar

from rayfleet.errors import Unavailable
from rayfleet.specs.publishing import KafkaSettings
from rayfleet_actors.head.publishing.client import client_options
from rayfleet_actors.head.publishing.health import Health
from rayfleet_actors.head.publishing.operations import Received, carry_out, look_up
from rayfleet_actors.head.runtime import Runtime

T = TypeVar("T")
_SESSION_MS = 10_000  # how long the group waits for a scheduler that was killed


class _Reader:
    """Wraps kafka-python's consumer. That is not thread-safe, so all of this runs in one thread."""

    def __init__(self, settings: KafkaSettings, group: str) -> None:
        self._topic = settings.topics.operations
        self._group = group
        self._client: Any = None

    def read(self, options: dict[str, Any]) -> list[Received]:
        from kafka import KafkaConsumer

        self._client = self._client or KafkaConsumer(
            self._topic,
            **options,
            group_id=self._group,
            enable_auto_commit=False,
            auto_offset_reset="earliest",
            session_timeout_ms=_SESSION_MS,
            metadata_max_age_ms=_SESSION_MS,  # to notice soon a topic that is created later
        )
        batches = self._client.poll(timeout_ms=500, max_records=100).values()
        records = chain.from_iterable(batches)
        return [Received(each.topic, each.partition, each.offset, each.value or b"") for each in records]

    def commit(self) -> None:
        self._client.commit(timeout_ms=_SESSION_MS)

    def close(self) -> None:
        client = self._client
        self._client = None
        if client:
            with suppress(Exception):
                client.close(autocommit=False, timeout_ms=1000)


class Consumer:
    def __init__(self, runtime: Runtime, settings: KafkaSettings) -> None:
        self._runtime = runtime
        self._settings = settings
        self._reader = _Reader(settings, settings.group or f"rayfleet-{runtime.config.cluster}")
        self._thread = ThreadPoolExecutor(1, "kafka-consumer")
        self._health = Health(runtime, "kafka-operations")

    def close(self) -> None:
        self._thread.submit(self._reader.close)
        self._thread.shutdown(wait=False)

    async def run(self) -> None:
        while True:
            await self._health.retrying(Exception)(self._handle_batch)
            self._health.succeeded()

    async def _handle_batch(self) -> None:
        try:
            for received in await self._next_batch():
                refusal = await look_up(self._runtime, received)
                carry_out(self._runtime.scheduler, received, refusal)
                await asyncio.sleep(0)
            # A new head must find in the topic what the copy lacks. A later batch's commit covers this one.
            with suppress(Unavailable):
                await self._runtime.copied()
                await self._in_thread(self._reader.commit)
        except Exception:
            # A new consumer goes back to the last commit, and what was handled is then skipped.
            await self._in_thread(self._reader.close)
            raise

    async def _next_batch(self) -> list[Received]:
        batch: list[Received] = []
        while not batch:
            batch = await self._in_thread(self._reader.read, client_options(self._runtime, self._settings))
        return batch

    async def _in_thread(self, function: Callable[..., T], *arguments: object) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)
