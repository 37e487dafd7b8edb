"""librdkafka's mock broker in a process of its own, or the real one at RAYFLEET_TEST_KAFKA (host:port).

rayfleet meets the mock through `StrictFront`, which is no kinder than a broker in production.
"""

import json
import os
import signal
import subprocess
import sys
import uuid
from contextlib import contextmanager

import pytest
from confluent_kafka import Consumer, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic

from rayfleet.specs.publishing import Topics
from rigs.kafka_front import StrictFront

_MOCK = """
import sys, confluent_kafka
holder = confluent_kafka.Producer({"test.mock.num.brokers": 1, "log_level": 0})
for broker in holder.list_topics(timeout=60).brokers.values():
    print(f"{broker.host}:{broker.port}", flush=True)
sys.stdin.read()
"""


class Broker:
    """A context manager. The topics with the keys in `without` are not created."""

    def __init__(self, without=()):
        self._without = without

    def __enter__(self):
        self.address, self._process, self.front = os.environ.get("RAYFLEET_TEST_KAFKA"), None, None
        if not self.address:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            self._process = subprocess.Popen([sys.executable, "-c", _MOCK], text=True, **pipes)
            self.address = self._process.stdout.readline().strip()
            self.front = StrictFront(self.address)
        suffix = uuid.uuid4().hex[:8]
        self.topics = {name: f"{topic}-{suffix}" for name, topic in Topics().model_dump().items()}
        self._options = {"bootstrap.servers": self.address, "log_level": 0}
        self._producer = self.producer()
        for name in self.topics.keys() - set(self._without):
            self.create(name)
        return self

    def __exit__(self, *_):
        del self._producer
        if self._process:
            self.front.close()
            self._process.kill()
            self._process.communicate()

    def create(self, name):
        if self.front:
            self._producer.list_topics(self.topics[name], timeout=60)  # the mock creates what is asked about
            self.front.topics.add(self.topics[name])
        else:
            admin = AdminClient(self._options)
            admin.create_topics([NewTopic(self.topics[name], 4)])[self.topics[name]].result(60)

    def need_front(self):
        if not self.front:
            pytest.skip("a real broker is not the test's to change")
        return self.front

    def producer(self, options=None):
        return Producer(self._options | (options or {}))

    def settings(self, **more):
        address = self.front.address if self.front else self.address
        return {"bootstrap_servers": address, "api_version": "2.3", "topics": self.topics, **more}

    @contextmanager
    def outage(self):
        self.need_front()
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def send(self, *operations, by=None, at=0):
        """Send them, perhaps `by` another producer and as if `at` another time."""
        producer = self._producer if by is None else by
        for operation in operations:
            value = operation if isinstance(operation, bytes) else json.dumps({"cluster": "rig", **operation})
            producer.produce(self.topics["operations"], value, partition=0, timestamp=int(at * 1000))
        assert producer.flush(60) == 0

    def read(self, name):
        """All that the topic holds now."""
        topic, messages = self.topics[name], []
        consumer = Consumer(
            self._options | {"group.id": "reader", "enable.partition.eof": True, "fetch.wait.max.ms": 10}
        )
        partitions = list(consumer.list_topics(topic, timeout=60).topics[topic].partitions)
        consumer.assign([TopicPartition(topic, partition, 0) for partition in partitions])
        while partitions:
            message = consumer.poll(60)
            if not message.error():
                messages.append(json.loads(message.value()))
            elif message.partition() in partitions:
                partitions.remove(message.partition())
        consumer.close()
        return messages
