"""What a broker in production does and a kind one does not: codecs, transactions, passwords, no topics."""

import time
from contextlib import contextmanager

import pytest

import rayfleet
from rayfleet_actors.head.publishing import consumer, health, topics
from rigs.fleet import InProcessFleet
from rigs.kafka import Broker
from rigs.waiting import until

pytestmark = pytest.mark.slow
DAY = 24 * 3600


@pytest.fixture(autouse=True)
def haste(monkeypatch):
    monkeypatch.setattr(consumer, "QUIET_SECONDS", 0.5)
    monkeypatch.setattr(topics, "_CREATION_SECONDS", 0)
    monkeypatch.setattr(health, "_LONGEST_PAUSE", 0.5)


@contextmanager
def fleet_on(broker, folder, **settings):
    with (
        InProcessFleet(folder, fleet={"kafka": broker.settings(**settings)}) as rig,
        rayfleet.connect(rig.url, token=rig.token) as fleet,
    ):
        yield fleet


def submit(name):
    # The comment makes it worth compressing, or the producer would not.
    return {"operation": "submit", "id": name, "action": {"command": f"true # {'x' * 500}", "name": name}}


def results(fleet):
    return [event["data"] for event in fleet.events() if event["type"] == "operation.result"]


def causes(fleet):
    """The last word on each connection, which is None for one that has recovered."""
    events = (event for event in fleet.events() if event["type"] == "connection.state")
    return {event["subject"]: event["data"]["reason"] for event in events}


def test_every_codec_is_read_and_aborted_damaged_and_old_operations_are_not_carried_out(tmp_path):
    with Broker() as broker:
        front = broker.need_front()
        broker.send(
            submit("damaged"), submit("damaged-too"), by=broker.producer({"compression.type": "zstd"})
        )
        front.damaged |= {0, 1}
        for codec in ("gzip", "snappy", "lz4", "zstd"):
            broker.send(submit(codec), by=broker.producer({"compression.type": codec}))
        careful = broker.producer({"transactional.id": "test"})
        careful.init_transactions(60)
        for name, end in (("aborted", careful.abort_transaction), ("committed", careful.commit_transaction)):
            careful.begin_transaction()
            broker.send(submit(name), by=careful)
            end(60)
        broker.send(submit("old"), submit("sent-again"), at=time.time() - 2 * DAY)
        broker.send(submit("recent"), at=time.time() - DAY / 2)
        broker.send(submit("sent-again"))

        with fleet_on(broker, tmp_path) as fleet:
            until(lambda: "sent-again" in [action.view["name"] for action in fleet.actions()], "the last one")
            names = {action.view["name"] for action in fleet.actions()}
            until(lambda: len(broker.read("dead_letters")) >= 4, "the dead letters")
            assert not any(causes(fleet).values())

        assert names == {"gzip", "snappy", "lz4", "zstd", "committed", "recent", "sent-again"}
        letters = sorted(broker.read("dead_letters"), key=lambda letter: letter["data"]["offset"])
        errors = [letter["data"]["error"] for letter in letters]
        assert ["cannot be decoded" in error for error in errors] == [True, True, False, False]
        assert all("over a day before this cluster began" in error for error in errors[2:])


def test_each_topic_that_cannot_be_used_is_named_and_holds_up_no_other(tmp_path):
    with Broker(without=["dead_letters", "operations", "node_resources"]) as broker:
        name = broker.topics
        broker.need_front().closed_topics.add(name["action_resources"])
        with fleet_on(broker, tmp_path, node_interval=0.2) as fleet:
            until(lambda: len(causes(fleet)) == 4, "four topics to be named")
            found = causes(fleet)
            assert f"{name['dead_letters']} does not exist" in found[f"kafka/{name['dead_letters']}"]
            assert f"{name['operations']} does not exist" in found["kafka-operations"]
            assert "ACL" in found[f"kafka/{name['action_resources']}"]
            failures = {check["check"] for check in fleet._check_nodes()["head"] if check["status"] == "fail"}
            assert failures == found.keys()

            broker.create("operations")
            broker.send(b"{oops", submit("after"))
            until(lambda: "succeeded" in [event["data"].get("state") for event in broker.read("events")])
            assert broker.read("dead_letters") == []

            broker.create("dead_letters")
            until(lambda: broker.read("dead_letters"), "the dead letter that has waited")
            until(lambda: causes(fleet)[f"kafka/{name['dead_letters']}"] is None, "its recovery")
            assert "kafka" not in causes(fleet)


def test_the_present_cause_shows_as_a_password_is_missing_then_wrong_then_right(tmp_path):
    login = {"security_protocol": "SASL_PLAINTEXT", "sasl_username": "me", "sasl_password_secret": "PASS"}

    def both_say(words):
        found = causes(fleet)
        return all(words in (found.get(subject, "") or "well") for subject in ("kafka", "kafka-operations"))

    with Broker() as broker:
        broker.need_front().password = "right"
        with fleet_on(broker, tmp_path, **login) as fleet:
            until(lambda: both_say("PASS"), "the missing secret")
            fleet.set_secret("PASS", "wrong")
            until(lambda: both_say("Invalid username or password"), "the wrong password")
            fleet.set_secret("PASS", "right")
            until(lambda: both_say("well"), "the recovery, with no operation sent")
