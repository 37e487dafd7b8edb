"""Sends to Kafka from a thread of its own, one bounded batch at a time."""

import asyncio
import json
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

from rayfleet.specs.publishing import KafkaSettings
from rayfleet_actors.head.publishing.client import client_options
from rayfleet_actors.head.publishing.health import Health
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
        """Send the messages, each key's in order, and wait as long as it takes for the broker to have all."""
        for wave in _waves(messages):
            await self.health.retrying(Exception)(self._send_in_thread, wave)
            self.health.succeeded()

    async def offer(self, messages: Sequence[Message]) -> None:
        """Send samples once. If the broker does not take them they are dropped, as the next replace them."""
        if not messages or self.health.down:
            return
        try:
            await self._send_in_thread(messages)
        except Exception as error:
            self.health.failed(error)

    async def _send_in_thread(self, messages: Sequence[Message]) -> None:
        options = client_options(self._runtime, self.settings)
        await asyncio.get_running_loop().run_in_executor(self._thread, self._send, options, messages)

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
        """Close the client and drop its buffer, which has no limit of its own."""
        if client := self._client:
            self._client = None
            # `close` alone raises over an undelivered record, and leaves its thread sending for ever.
            client._sender.force_close()
            with suppress(Exception):
                client.close(timeout=1)


def _waves(messages: Sequence[Message]) -> list[list[Message]]:
    """Part the messages into waves with one message a key.

    Within one wave, a later record can be delivered although an earlier one has expired.
    """
    waves: list[list[Message]] = []
    seen: Counter[tuple[str, str]] = Counter()
    for message in messages:
        depth = seen[message.topic, message.key]
        seen[message.topic, message.key] += 1
        if depth == len(waves):
            waves.append([])
        waves[depth].append(message)
    return waves
