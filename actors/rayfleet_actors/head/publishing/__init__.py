"""Kafka and the webhook. Both read the store's events at their own pace, so neither can delay scheduling."""

from rayfleet.errors import require_extra
from rayfleet_actors.head.publishing import feeds
from rayfleet_actors.head.publishing.consumer import consume
from rayfleet_actors.head.publishing.outbox import Outbox
from rayfleet_actors.head.publishing.producer import Producer
from rayfleet_actors.head.publishing.webhook import post_events
from rayfleet_actors.head.runtime import Runtime


def start(runtime: Runtime) -> None:
    kafka, webhook = runtime.config.settings.kafka, runtime.config.settings.webhook
    wanted = {"kafka": kafka, "kafka-logs": kafka and kafka.logs, "webhook": webhook}
    outboxes = Outbox.open(runtime, [name for name, is_wanted in wanted.items() if is_wanted])
    producer = None
    if kafka:
        require_extra("kafka", "kafka")
        producer = Producer(runtime, kafka)
        runtime.on_close(producer.close)
        runtime.spawn(feeds.events(outboxes["kafka"], producer))
        runtime.spawn(feeds.node_resources(runtime, producer))
        runtime.spawn(feeds.action_resources(runtime, producer))
        runtime.spawn(consume(runtime, kafka))
        if kafka.logs:
            runtime.spawn(feeds.logs(runtime, outboxes["kafka-logs"], producer))
    if webhook:
        instead_of = (outboxes["kafka"], producer) if producer and webhook.only_while_kafka_is_down else None
        runtime.spawn(post_events(runtime, webhook, outboxes["webhook"], instead_of))
