"""Kafka and the webhook. Both read the store's events at their own pace, so neither can delay scheduling."""

from collections.abc import Mapping

from rayfleet.errors import require_extra
from rayfleet.specs.publishing import KafkaSettings
from rayfleet_actors.head.publishing import feeds
from rayfleet_actors.head.publishing.consumer import Consumer
from rayfleet_actors.head.publishing.log_feed import LogFeed
from rayfleet_actors.head.publishing.outbox import DEAD_LETTERS, Outbox
from rayfleet_actors.head.publishing.producer import Producer
from rayfleet_actors.head.publishing.webhook import Primary, Webhook
from rayfleet_actors.head.runtime import Runtime


def start(runtime: Runtime) -> None:
    """Start the feeds that the cluster file asks for, on the scheduler's loop."""
    kafka = runtime.config.settings.kafka
    webhook = runtime.config.settings.webhook
    wanted = {"kafka": kafka, DEAD_LETTERS: kafka, "kafka-logs": kafka and kafka.logs, "webhook": webhook}
    outboxes = Outbox.open(runtime, [name for name, is_wanted in wanted.items() if is_wanted])
    primary = _start_kafka(runtime, kafka, outboxes) if kafka else None
    if webhook:
        instead_of = primary if webhook.only_while_kafka_is_down else None
        runtime.spawn(Webhook(runtime, webhook, outboxes["webhook"], instead_of).run())


def _start_kafka(runtime: Runtime, settings: KafkaSettings, outboxes: Mapping[str, Outbox]) -> Primary:
    require_extra("kafka", "kafka")
    producer = Producer(runtime, settings)
    runtime.on_close(producer.close)
    consumer = Consumer(runtime, settings)
    runtime.on_close(consumer.close)
    runtime.spawn(producer.check_topics())
    runtime.spawn(feeds.events(outboxes["kafka"], producer, dead_letters=False))
    runtime.spawn(feeds.events(outboxes[DEAD_LETTERS], producer, dead_letters=True))
    runtime.spawn(feeds.node_resources(runtime, producer))
    runtime.spawn(feeds.action_resources(runtime, producer))
    runtime.spawn(consumer.run())
    if settings.logs:
        runtime.spawn(LogFeed(runtime, outboxes["kafka-logs"], producer).run())
    return Primary(outboxes["kafka"], lambda: producer.is_down(settings.topics.events))
