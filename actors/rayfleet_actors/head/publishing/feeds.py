"""What is published to Kafka: events, samples of resources, and logs."""

import asyncio
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from rayfleet.errors import NotFound, StoreError
from rayfleet.protocol.views import ENDED_STATES
from rayfleet_actors.head.publishing.operations import DEAD_LETTER
from rayfleet_actors.head.publishing.outbox import Outbox
from rayfleet_actors.head.publishing.producer import Message, Producer
from rayfleet_actors.head.runtime import Runtime
from rayfleet_actors.head.store.history import EVENT_VERSION
from rayfleet_actors.protocol.messages import AttemptKey

_PAGE = 200
_LOG_BYTES = 64 * 1024  # six times as much once escaped as JSON, which is still under a broker's 1 MiB
_ACTION_FIELDS = ("name", "project", "attempt", "node", "gpus", "usage", "peak", "progress")


async def events(outbox: Outbox, producer: Producer) -> None:
    topics = producer.settings.topics
    while True:
        if pending := await outbox.pending():
            await producer.deliver(
                [
                    Message(
                        topics.dead_letters if event["type"] == DEAD_LETTER else topics.events,
                        event["subject"],
                        event,
                    )
                    for event in pending
                ]
            )
            outbox.advance(pending[-1]["number"])


def _message(runtime: Runtime, topic: str, type: str, subject: str, data: Mapping[str, Any]) -> Message:
    about = {"version": EVENT_VERSION, "at": time.time(), "cluster": runtime.config.cluster}
    return Message(topic, subject, about | {"type": type, "subject": subject, "data": data})


async def node_resources(runtime: Runtime, producer: Producer) -> None:
    topic = producer.settings.topics.node_resources
    while True:
        await asyncio.sleep(producer.settings.node_interval)
        nodes = runtime.scheduler.nodes()
        await producer.offer([_message(runtime, topic, "node.resources", node["id"], node) for node in nodes])


async def action_resources(runtime: Runtime, producer: Producer) -> None:
    topic = producer.settings.topics.action_resources
    while True:
        await asyncio.sleep(producer.settings.action_interval)
        after = None
        while page := runtime.scheduler.actions(["running"], limit=_PAGE, after=after):
            samples = {
                view["id"]: {key: value for key, value in view.items() if key in _ACTION_FIELDS}
                for view in page
            }
            await producer.offer(
                [_message(runtime, topic, "action.resources", *each) for each in samples.items()]
            )
            after = page[-1]["id"]
            await asyncio.sleep(0)


async def logs(runtime: Runtime, outbox: Outbox, producer: Producer) -> None:
    """Follows each attempt from the event of its start, and keeps how far it has come."""
    shelf = runtime.scheduler.store.shelf("kafka")
    offsets = {AttemptKey(action, number): offset for action, number, offset in shelf.get("logs") or []}
    behind = False
    while True:
        pending, before = await outbox.pending(wait=0 if behind else 1), dict(offsets)
        for event in pending:
            if event["type"] == "action.state" and event["data"]["state"] == "starting":
                offsets.setdefault(AttemptKey(event["subject"], event["data"]["attempt"]), 0)
        keys, behind = list(offsets), False
        for start in range(0, len(keys), _PAGE):
            found = [_next_lines(runtime, producer, key, offsets) for key in keys[start : start + _PAGE]]
            await producer.deliver([message for message in found if message])
            behind = behind or any(
                message and len(message.value["data"]["text"]) > _LOG_BYTES / 8 for message in found
            )
        with suppress(StoreError):
            if offsets != before:
                shelf.put("logs", [[*key, offset] for key, offset in offsets.items()])
        if pending:
            outbox.advance(pending[-1]["number"])


def _next_lines(
    runtime: Runtime, producer: Producer, key: AttemptKey, offsets: dict[AttemptKey, int]
) -> Message | None:
    try:
        state, number = runtime.scheduler.state(key.action)
        ended = number > key.number or state in ENDED_STATES
    except NotFound:
        ended = True
    start, data = runtime.scheduler.logs.read(key, offsets[key], _LOG_BYTES)
    lines = data[: data.rfind(b"\n") + 1]
    if lines or not (ended or len(data) == _LOG_BYTES):  # the rest of a line can wait
        data = lines
    offsets[key] = start + len(data)
    if not data:
        if ended:
            del offsets[key]
        return None
    piece = {"attempt": key.number, "offset": start, "text": data.decode(errors="replace")}
    return _message(runtime, producer.settings.topics.logs, "action.log", key.action, piece)
