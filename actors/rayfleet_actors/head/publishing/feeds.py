"""Publishes events, and samples of nodes' and actions' resources, to Kafka."""

import asyncio
import time
from collections.abc import Mapping
from typing import Any

from rayfleet.protocol.views import ActionView
from rayfleet_actors.head.publishing.operations import DEAD_LETTER
from rayfleet_actors.head.publishing.outbox import Outbox
from rayfleet_actors.head.publishing.producer import Message, Producer
from rayfleet_actors.head.runtime import Runtime
from rayfleet_actors.head.store.history import EVENT_VERSION
from rayfleet_actors.waiting import in_turns

_PAGE = 200
_ACTION_FIELDS = ("name", "project", "attempt", "node", "gpus", "usage", "peak", "progress")


def message_about(runtime: Runtime, type: str, subject: str, data: Mapping[str, Any]) -> Message:
    """Make a message in the shape of an event. It has no number, as it is not stored."""
    about = {"version": EVENT_VERSION, "at": time.time(), "cluster": runtime.config.cluster}
    return Message(subject, about | {"type": type, "subject": subject, "data": data})


async def events(outbox: Outbox, producer: Producer, *, dead_letters: bool) -> None:
    """Publish the dead letters, or all other events. Each has its own place, so neither holds the other."""
    topics = producer.settings.topics
    topic = topics.dead_letters if dead_letters else topics.events
    while True:
        if pending := await outbox.pending():
            own = [event for event in pending if (event["type"] == DEAD_LETTER) == dead_letters]
            await producer.deliver(topic, [Message(event["subject"], event) for event in own])
            outbox.advance(pending[-1]["number"])
        await asyncio.sleep(0)  # a long backlog of the other's events involves no other wait


async def node_resources(runtime: Runtime, producer: Producer) -> None:
    topic = producer.settings.topics.node_resources
    while True:
        await asyncio.sleep(producer.settings.node_interval)
        nodes = await in_turns(runtime.scheduler.nodes_in_steps())
        samples = [message_about(runtime, "node.resources", node["id"], node) for node in nodes]
        await producer.offer(topic, samples)


async def action_resources(runtime: Runtime, producer: Producer) -> None:
    topic = producer.settings.topics.action_resources
    while True:
        await asyncio.sleep(producer.settings.action_interval)
        after = None
        while page := await in_turns(
            runtime.scheduler.actions_in_steps(["running"], limit=_PAGE, after=after)
        ):
            await producer.offer(topic, [_action_sample(runtime, view) for view in page])
            after = page[-1]["id"]
            await asyncio.sleep(0)


def _action_sample(runtime: Runtime, view: ActionView) -> Message:
    sample = {key: value for key, value in view.items() if key in _ACTION_FIELDS}
    return message_about(runtime, "action.resources", view["id"], sample)
