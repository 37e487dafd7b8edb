"""Wraps kafka-python's consumer. That is not thread-safe, so all of this must run in one thread."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

from rayfleet_actors.head.publishing.operations import Received

_SESSION_MS = 10_000  # how long the group waits for a scheduler that was killed
_FIRST_WITH_TRANSACTIONS = (0, 11)


class Reader:
    def __init__(self, topic: str, group: str) -> None:
        self._topic = topic
        self._group = group
        self._client: Any = None
        self._options: dict[str, Any] | None = None

    def read(self, options: dict[str, Any]) -> list[Received]:
        if options != self._options:  # it is not connected, or the password has changed
            self.close()
            self._client = self._connect(options)
            self._options = options
        batches = self._client.poll(timeout_ms=500, max_records=100).values()
        return list(chain.from_iterable(batches))

    def _connect(self, options: dict[str, Any]) -> Any:
        from kafka import KafkaConsumer

        has_transactions = options.get("api_version", _FIRST_WITH_TRANSACTIONS) >= _FIRST_WITH_TRANSACTIONS
        client = KafkaConsumer(
            self._topic,
            **options,
            group_id=self._group,
            enable_auto_commit=False,
            auto_offset_reset="earliest",
            isolation_level="read_committed" if has_transactions else "read_uncommitted",
            session_timeout_ms=_SESSION_MS,
            metadata_max_age_ms=_SESSION_MS,  # to notice new partitions soon
        )
        client._fetcher.PartitionRecords = _forgiving(client._fetcher.PartitionRecords)
        return client

    def commit(self) -> None:
        self._client.commit(timeout_ms=_SESSION_MS)

    def close(self) -> None:
        client = self._client
        self._client = None
        self._options = None
        if client:
            with suppress(Exception):
                client.close(autocommit=False, timeout_ms=1000)


def _forgiving(partition_records: Any) -> type:
    """Extend the client's decoder, which raises at a broken record for ever, and does not say where it is."""

    class Forgiving(partition_records):  # type: ignore[misc]
        next_fetch_offset: int

        def _unpack_records(self, place: Any, *arguments: Any) -> Iterator[Received]:
            try:
                for each in super()._unpack_records(place, *arguments):
                    sent_at = each.timestamp / 1000 if (each.timestamp or -1) >= 0 else None
                    yield Received(place.topic, place.partition, each.offset, each.value or b"", sent_at)
            except Exception as error:  # each codec has errors of its own
                # One offset at a time, as a broken batch cannot be trusted to say where it ends.
                offset = max(self.next_fetch_offset, self.fetch_offset)
                self.next_fetch_offset = offset + 1
                yield Received(place.topic, place.partition, offset, b"", damage=repr(error)[:300])
                self.drain()

    return Forgiving
