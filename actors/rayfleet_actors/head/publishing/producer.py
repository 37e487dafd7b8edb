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
from rayfleet_actors.head.publishing.client import KAFKA_FIX, client_options
from rayfleet_actors.head.publishing.health import Health, retrying
from rayfleet_actors.head.publishing.topics import TopicProblem, check_topic, problem_of
from rayfleet_actors.head.runtime import Runtime


class Message(NamedTuple):
    key: str
    value: Mapping[str, Any]


class Producer:
    def __init__(self, runtime: Runtime, settings: KafkaSettings) -> None:
        self.settings = settings
        self._health = Health(runtime, "kafka", KAFKA_FIX)
        unused = {"operations"} if settings.logs else {"operations", "logs"}
        names = dict.fromkeys(settings.topics.model_dump(exclude=unused).values())
        self._topics = {name: Health(runtime, f"kafka/{name}", KAFKA_FIX) for name in names}
        self._checked: set[str] = set()  # since the last failure
        self._runtime = runtime
        self._thread = ThreadPoolExecutor(1, "kafka-producer")
        # Enough threads that no topic waits for another.
        self._checkers = ThreadPoolExecutor(2 * len(names), "kafka-topics")
        self._client: Any = None

    def close(self) -> None:
        self._thread.submit(self._disconnect)
        self._thread.shutdown(wait=False)
        self._checkers.shutdown(wait=False, cancel_futures=True)

    def is_down(self, topic: str) -> bool:
        return self._health.down or self._topics[topic].down

    async def check_topics(self) -> None:
        """Have each topic that cannot be used named now, and not only when its first message comes."""
        await asyncio.gather(*(retrying(Exception)(self._try, topic, []) for topic in self._topics))

    async def deliver(self, topic: str, messages: Sequence[Message]) -> None:
        """Send the messages, each key's in order, and wait as long as it takes for the broker to have all."""
        for wave in _waves(messages):
            await retrying(Exception)(self._try, topic, wave)

    async def offer(self, topic: str, messages: Sequence[Message]) -> None:
        """Send samples once. If the broker does not take them they are dropped, as the next replace them."""
        if messages and not self._health.down:
            with suppress(Exception):
                await self._try(topic, messages)

    async def _try(self, topic: str, messages: Sequence[Message]) -> None:
        """Send once, and note whether the broker or only this topic has failed."""
        loop = asyncio.get_running_loop()
        try:
            options = client_options(self._runtime, self.settings)
            if topic not in self._checked:
                await loop.run_in_executor(self._checkers, check_topic, options, topic)
                self._checked.add(topic)
            if messages:
                await loop.run_in_executor(self._thread, self._send, options, topic, messages)
        except TopicProblem as problem:
            self._checked.discard(topic)
            self._health.succeeded()
            self._topics[topic].failed(problem)
            raise
        except Exception as error:
            self._checked.clear()
            self._health.failed(error)
            raise
        self._health.succeeded()
        self._topics[topic].succeeded()

    def _send(self, options: dict[str, Any], topic: str, messages: Sequence[Message]) -> None:
        from kafka import KafkaProducer, errors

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
            for key, value in messages:
                sent.append(self._client.send(topic, key=key.encode(), value=json.dumps(value).encode()))
            deadline = time.monotonic() + self.settings.delivery_timeout
            for record in sent:  # each is asked, since `flush` raises nothing for one that has expired
                record.get(timeout=max(deadline - time.monotonic(), 0))
        except (
            errors.TopicAuthorizationFailedError,
            errors.UnknownTopicOrPartitionError,
            errors.MessageSizeTooLargeError,
        ) as error:
            self._disconnect()
            raise problem_of(topic, type(error)) from None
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
    seen: Counter[str] = Counter()
    for message in messages:
        depth = seen[message.key]
        seen[message.key] += 1
        if depth == len(waves):
            waves.append([])
        waves[depth].append(message)
    return waves
