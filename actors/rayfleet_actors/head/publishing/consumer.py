"""Reads the operations topic in a thread, and commits only what has been stored."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from rayfleet.specs.publishing import KafkaSettings
from rayfleet_actors.head.publishing.client import client_options
from rayfleet_actors.head.publishing.operations import Received, carry_out
from rayfleet_actors.head.publishing.outbox import Health
from rayfleet_actors.head.runtime import Runtime

T = TypeVar("T")
_SESSION_MS = 10_000  # how long the group waits for a scheduler that was killed


class _Reader:
    """kafka-python's consumer is not thread-safe: all of this runs in one thread."""

    def __init__(self, settings: KafkaSettings, group: str) -> None:
        self._topic, self._group = settings.topics.operations, group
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
        return [Received(r.topic, r.partition, r.offset, r.value or b"") for batch in batches for r in batch]

    def commit(self) -> None:
        self._client.commit(timeout_ms=_SESSION_MS)

    def close(self) -> None:
        client, self._client = self._client, None
        if client:
            with suppress(Exception):
                client.close(autocommit=False, timeout_ms=1000)


async def consume(runtime: Runtime, settings: KafkaSettings) -> None:
    reader = _Reader(settings, settings.group or f"rayfleet-{runtime.config.cluster}")
    thread, health = ThreadPoolExecutor(1, "kafka-consumer"), Health(runtime, "kafka-operations")

    async def call(function: Callable[..., T], *arguments: object) -> T:
        return await asyncio.get_running_loop().run_in_executor(thread, function, *arguments)

    try:
        while True:
            try:
                if batch := await call(reader.read, client_options(runtime, settings)):
                    for received in batch:
                        carry_out(runtime.scheduler, received)
                        await asyncio.sleep(0)
                    await call(reader.commit)
                    health.succeeded()
            except Exception as error:
                # A new consumer goes back to the last commit, and what was handled is then skipped.
                await call(reader.close)
                await health.failed(error)
    finally:
        thread.submit(reader.close)
        thread.shutdown(wait=False)
