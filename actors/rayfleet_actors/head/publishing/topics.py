"""Asks the broker about a topic. Sending to one that is missing only times out, and reading it is silent."""

import time
from contextlib import closing, suppress
from typing import Any

from rayfleet.errors import Unavailable

_CREATION_SECONDS = 1.0


class TopicProblem(Unavailable):
    """The broker answers, but not for this topic."""


def check_topic(options: dict[str, Any], topic: str) -> None:
    """Raise TopicProblem unless the topic can be used. A broker that creates topics does so now. Blocks."""
    from kafka import errors

    code = _error_code(options, topic)
    if code:  # a topic is first reported as missing while it is being created
        time.sleep(_CREATION_SECONDS)
        code = _error_code(options, topic)
    if code:
        raise problem_of(topic, errors.for_code(code))


def problem_of(topic: str, error: type[Exception]) -> TopicProblem:
    from kafka import errors

    if error is errors.UnknownTopicOrPartitionError:
        return TopicProblem(
            f"the topic {topic} does not exist; create it, or name another in provider.fleet.kafka.topics"
        )
    if error is errors.TopicAuthorizationFailedError:
        return TopicProblem(f"the topic {topic} is closed to this user; allow it in the broker's ACLs")
    return TopicProblem(f"the broker answers {error.__name__} for the topic {topic}")


def _error_code(options: dict[str, Any], topic: str) -> int:
    """Ask the first broker that answers, or raise why the last did not.

    The producer and consumer would hide that, even a wrong password, behind a timeout.
    """
    from kafka.net import KafkaConnectionManager, NetworkSelector

    with (
        closing(NetworkSelector()) as network,
        closing(KafkaConnectionManager(network, **options)) as manager,
    ):
        *others, last = manager.cluster.bootstrap_brokers()
        timeout_ms = options["bootstrap_timeout_ms"] / (len(others) + 1)
        for broker in others:
            with suppress(Exception):
                return int(manager.run(_ask, manager, broker.node_id, topic, timeout_ms))
        return int(manager.run(_ask, manager, last.node_id, topic, timeout_ms))


async def _ask(manager: Any, broker: str, topic: str, timeout_ms: float) -> Any:
    """Runs on kafka-python's own loop, which is not asyncio's."""
    from kafka.protocol.metadata import MetadataRequest

    request = MetadataRequest(
        topics=[MetadataRequest.MetadataRequestTopic(name=topic)],
        allow_auto_topic_creation=True,
        include_cluster_authorized_operations=False,
        include_topic_authorized_operations=False,
    )
    connection = manager.get_connection(broker, timeout_ms, refresh_metadata_on_err=False)
    await manager.wait_for(connection.init_future, timeout_ms)
    answer = await manager.wait_for(connection.send_request(request), timeout_ms)
    return answer.topics[0].error_code
