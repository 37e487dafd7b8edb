"""Sends to Kafka from a thread of its own, one bounded batch at a time."""

import asyncio
import json
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

from rayfleet.specs.publishing import KafkaSettings
from rayfleet_actors.head.publishing.client import client_options
from rayfleet_actors.head.publishing.outbox import Health
from rayfleet_actors.head.runtime import Runtime


class Message(NamedTuple):
    topic: str
    key: str
    value: Mapping[str, Any]


class Producer:
    def __init__(self, runtime: Runtime, settings: KafkaSettings) -> None:
        self.settings = settings
        self.health = Health(runtime, "kafka")
        self._runtime = runtime
        self._thread = ThreadPoolExecutor(1, "kafka-producer")
        self._client: Any = None

    def close(self) -> None:
        self._thread.submit(self._disconnect)
        self._thread.shutdown(wait=False)

    async def deliver(self, messages: Sequence[Message]) -> None:
        """Returns once the broker has them all, however long that takes, with each key's in order."""
        for wave in _waves(messages):
            while error := await self._attempt(wave):
                await self.health.failed(error)
            self.health.succeeded()

    async def offer(self, messages: Sequence[Message]) -> None:
        """For samples, which the next ones replace: dropped if the broker does not take them now."""
        if messages and not self.health.down and (error := await self._attempt(messages)):
            await self.health.failed(error)

    async def _attempt(self, messages: Sequence[Message]) -> Exception | None:
        try:
            options = client_options(self._runtime, self.settings)
            await asyncio.get_running_loop().run_in_executor(self._thread, self._send, options, messages)
        except Exception as error:
            return error
        return None

    def _send(self, options: dict[str, Any], messages: Sequence[Message]) -> None:
        from kafka import KafkaProducer

        timeout_ms = int(self.settings.delivery_timeout * 1000)
        sent = []
        try:
            self._client = self._client or KafkaProducer(
                **options,
                enable_idempotence=False,  # it cannot cover our own resends; events have numbers
                max_block_ms=timeout_ms,
                delivery_timeout_ms=timeout_ms,
                request_timeout_ms=timeout_ms // 2,
            )
            for topic, key, value in messages:
                sent.append(self._client.send(topic, key=key.encode(), value=json.dumps(value).encode()))
            deadline = time.monotonic() + self.settings.delivery_timeout
            for record in sent:  # each is asked, since `flush` raises nothing for one that has expired
                record.get(timeout=max(deadline - time.monotonic(), 0))
        except Exception:
            self._disconnect()
            raise

    def _disconnect(self) -> None:
        """Also drops the client's buffer, which has no limit of its own."""
        if client := self._client:
            self._client = None
            # `close` alone raises over an undelivered record, and leaves its thread sending for ever.
            client._sender.force_close()
            with suppress(Exception):
                client.close(timeout=1)


def _waves(messages: Sequence[Message]) -> list[list[Message]]:
    """One message a key in each wave: a later record can be delivered although an earlier one expired."""
    waves: list[list[Message]] = []
    depths: dict[tuple[str, str], int] = {}
    for message in messages:
        depth = depths[message.topic, message.key] = depths.get((message.topic, message.key), -1) + 1
        if depth == len(waves):
            waves.append([])
        waves[depth].append(message)
    return waves
