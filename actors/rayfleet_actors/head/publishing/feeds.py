"""Publishes events, and samples of nodes' and actions' resources, to Kafka."""

import asyncio
import time
from collections.abc import Mapping
from typing import Any

from rayfleet.protocol.views import ActionView, EventView
from rayfleet.specs.publishing import KafkaSettings
from rayfleet_actors.head.publishing.operations import DEAD_LETTER
from rayfleet_actors.head.publishing.outbox import Outbox
from rayfleet_actors.head.publishing.producer import Message, Producer
from rayfleet_actors.head.runtime import Runtime
from rayfleet_actors.head.store.history import EVENT_VERSION
from rayfleet_actors.waiting import in_turns

_PAGE = 200
_ACTION_FIELDS = ("name", "project", "attempt", "node", "gpus", "usage", "peak", "progress")


def message_about(runtime: Runtime, topic: str, type: str, subject: str, data: Mapping[str, Any]) -> Message:
    """Make a message in the shape of an event. It has no number, as it is not stored."""
    about = {"version": EVENT_VERSION, "at": time.time(), "cluster": runtime.config.cluster}
    return Message(topic, subject, about | {"type": type, "subject": subject, "data": data})


async def events(outbox: Outbox, producer: Producer) -> None:
    while True:
        if pending := await outbox.pending():
            await producer.deliver([_event_message(producer.settings, event) for event in pending])
            outbox.advance(pending[-1]["number"])


def _event_message(settings: KafkaSettings, event: EventView) -> Message:
    topic = settings.topics.dead_letters if event["type"] == DEAD_LETTER else settings.topics.events
    return Message(topic, event["subject"], event)


async def node_resources(runtime: Runtime, producer: Producer) -> None:
    topic = producer.settings.topics.node_resources
    while True:
        await asyncio.sleep(producer.settings.node_interval)
        nodes = await in_turns(runtime.scheduler.nodes_in_steps())
        samples = [message_about(runtime, topic, "node.resources", node["id"], node) for node in nodes]
        await producer.offer(samples)


async def action_resources(runtime: Runtime, producer: Producer) -> None:
    topic = producer.settings.topics.action_resources
    while True:
        await asyncio.sleep(producer.settings.action_interval)
        after = None
        while page := await in_turns(
            runtime.scheduler.actions_in_steps(["running"], limit=_PAGE, after=after)
        ):
            await producer.offer([_action_sample(runtime, topic, view) for view in page])
            after = page[-1]["id"]
            await asyncio.sleep(0)


def _action_sample(runtime: Runtime, topic: str, view: ActionView) -> Message:
    sample = {key: value for key, value in view.items() if key in _ACTION_FIELDS}
    return message_about(runtime, topic, "action.resources", view["id"], sample)
