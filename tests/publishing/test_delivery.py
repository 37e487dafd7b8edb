import hashlib
import hmac
import json
import threading
from collections import defaultdict
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from kafka import KafkaConsumer, KafkaProducer
from kafka.errors import CommitFailedError

import rayfleet
from rigs.fleet import InProcessFleet
from rigs.kafka import Broker
from rigs.waiting import until

pytestmark = pytest.mark.slow
LIFE = ["pending", "starting", "running", "succeeded"]


@pytest.fixture
def broker():
    with Broker() as broker:
        yield broker


@contextmanager
def fleet_with(folder, **settings):
    with InProcessFleet(folder, fleet=settings) as rig, rayfleet.connect(rig.url, token=rig.token) as fleet:
        yield rig, fleet


@contextmanager
def webhook(failures=0):
    """Yields its URL and the (headers, body) of each request that it accepted."""
    accepted, statuses = [], [503] * failures

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            size = int(self.headers["content-length"])
            body = self.rfile.read(size)
            if len(body) < size:  # the head has stopped in mid-request
                return
            status = statuses.pop() if statuses else 204
            if status == 204:
                accepted.append((self.headers, body))
            self.send_response(status)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/", accepted
        server.shutdown()


def posted(accepted):
    return [event for _, body in accepted for event in json.loads(body)["events"]]


def lives(events):
    """Each action's states, in the order in which they first arrived."""
    states = defaultdict(list)
    for event in {event["number"]: event for event in events}.values():
        if event["type"] == "action.state":
            states[event["subject"]].append(event["data"]["state"])
    return states


def test_operations_around_a_bad_one_run_once_through_a_rebalance_and_all_is_published(
    tmp_path, broker, monkeypatch
):
    commit, commits = KafkaConsumer.commit, []

    def rebalanced_once(self, *arguments, **keywords):
        commits.append(self)
        if len(commits) == 1:
            raise CommitFailedError()
        return commit(self, *arguments, **keywords)

    monkeypatch.setattr(KafkaConsumer, "commit", rebalanced_once)
    work = {
        "command": f"echo one; until [ -e {tmp_path}/end ]; do sleep 0.1; done; printf two",
        "gpu_memory": "1GiB",
    }
    broker.send({"operation": "submit", "action": work}, b"{oops", {"operation": "submit", "action": work})
    kafka = broker.settings(node_interval=0.2, action_interval=0.2, logs=True)
    with fleet_with(tmp_path, kafka=kafka) as (_, fleet):
        until(lambda: len(commits) > 1, "the messages to be read again")
        first, second = fleet.actions()
        until(
            lambda: first.id in {sample["subject"] for sample in broker.read("action_resources")}, "a sample"
        )
        until(
            lambda: any(sample["data"]["gpus"] for sample in broker.read("node_resources")), "a node's sample"
        )
        (tmp_path / "end").touch()
        until(lambda: lives(broker.read("events")) == {first.id: LIFE, second.id: LIFE}, "every state")

        def log():
            return "".join(
                piece["data"]["text"] for piece in broker.read("logs") if piece["subject"] == first.id
            )

        until(lambda: log() == "one\ntwo", "the log")
    results = [event["data"] for event in broker.read("events") if event["type"] == "operation.result"]
    assert sorted((result["offset"], result["ok"]) for result in results) == [
        (0, True),
        (1, False),
        (2, True),
    ]
    assert [
        (letter["data"]["offset"], letter["data"]["message"]) for letter in broker.read("dead_letters")
    ] == [(1, "{oops")]


def test_in_an_outage_work_goes_on_the_webhook_stands_in_and_kafka_catches_up_in_order(
    tmp_path, broker, monkeypatch
):
    send, sent = KafkaProducer.send, []
    monkeypatch.setattr(KafkaProducer, "send", lambda *a, **k: sent.append(send(*a, **k)) or sent[-1])
    with webhook() as (url, accepted):
        standby = {"url": url, "only_while_kafka_is_down": True}
        with fleet_with(tmp_path, kafka=broker.settings(delivery_timeout=2), webhook=standby) as (rig, fleet):
            before = fleet.submit(command="true").id
            until(lambda: lives(broker.read("events"))[before] == LIFE, "the first action's events")
            with broker.outage():
                ids = [result.id for result in fleet.wait(fleet.submit_many([{"command": "true"}] * 80), 60)]
                fleet.submit(command="sleep 600", id="stopped").stop()
                assert fleet.action("stopped").wait(60).state == "stopped"
                until(
                    lambda: all(lives(posted(accepted))[id] == LIFE for id in ids), "the webhook to stand in"
                )
                assert sum(not record.is_done for record in sent) <= 200
                rig.restart_scheduler()
            until(
                lambda: all(lives(events)[id] == LIFE for events in [broker.read("events")] for id in ids),
                "Kafka",
            )


def test_the_webhook_gets_every_event_signed_despite_errors(tmp_path):
    with (
        webhook(failures=1) as (url, accepted),
        fleet_with(tmp_path, webhook={"url": url, "secret": "HOOK"}) as (_, fleet),
    ):
        fleet.set_secret("HOOK", "key")
        id = fleet.submit(command="true").id
        until(lambda: lives(posted(accepted))[id] == LIFE, "every state")
        numbers = [event["number"] for event in posted(accepted)]
        assert numbers == list(range(1, len(numbers) + 1))
        assert "down" in [event["data"]["state"] for event in fleet.events() if event["subject"] == "webhook"]
    for headers, body in accepted:
        assert (
            headers["x-rayfleet-signature"] == "sha256=" + hmac.new(b"key", body, hashlib.sha256).hexdigest()
        )


def test_a_reader_whose_place_cannot_be_read_gets_every_event_again(tmp_path):
    with webhook() as (url, accepted), fleet_with(tmp_path, webhook={"url": url}) as (rig, _):
        rig.call(rig.scheduler.announce, "test.event", "subject", {})
        until(lambda: posted(accepted), "the first delivery")

        def spoil():
            rig.scheduler.store.shelf("cursors").put("webhook", {"no": "number"})
            return rig.assembly.close()

        until(lambda: rig.call(rig.scheduler.store.shelf("cursors").get, "webhook"), "its place to be stored")
        rig.call(spoil)
        rig.start_scheduler()

        until(lambda: [event["number"] for event in posted(accepted)].count(1) == 2, "the second delivery")
