import asyncio
import json
from itertools import count
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rayfleet.errors import InvalidInput, StoreError, Unavailable
from rayfleet.specs.settings import FleetSettings
from rayfleet_actors.head.publishing import consumer
from rayfleet_actors.head.publishing.operations import Received, carry_out
from rigs.simulation import FailingDisk
from rigs.world import World

OFFSETS = count()


def message(value=None, **fields):
    return Received("ops", 0, next(OFFSETS), value or json.dumps({"cluster": "rig", **fields}).encode())


def events(world, type):
    return [event["data"] for event in world.scheduler.events(0) if event["type"] == type]


def test_every_operation_acts_once_however_often_it_is_delivered():
    world = World()
    for operation, state, attempt, nodes in [
        (message(operation="node.add", type="small", name="dev"), None, None, ["ready"]),
        (message(operation="submit", action={"command": "x", "name": "a"}), "running", 1, ["ready"]),
        (message(operation="restart", action="a", changes={"cpus": 2}), "running", 2, ["ready"]),
        (message(operation="stop", action="a"), "stopped", 2, ["ready"]),
        (message(operation="node.stop", node="dev"), "stopped", 2, ["stopped"]),
        (message(operation="node.restart", node="dev"), "stopped", 2, ["ready"]),
        (message(operation="node.drain", node="dev"), "stopped", 2, ["draining"]),
        (message(operation="node.delete", node="dev"), "stopped", 2, []),
    ]:
        for _ in range(2):
            carry_out(world.scheduler, operation)
            world.run(12)
            world.restart_scheduler()
        world.run(2)
        assert [(a["state"], a["attempt"]) for a in world.scheduler.actions()] == (
            [(state, attempt)] if state else []
        )
        assert [node["state"] for node in world.scheduler.nodes()[1:]] == nodes
    assert [result["ok"] for result in events(world, "operation.result")] == [True] * 8


def test_an_operation_sent_twice_under_one_id_acts_once_and_another_clusters_not_at_all():
    world = World()
    for fields in ({"id": "x"}, {"id": "x"}, {"cluster": "other"}):
        carry_out(world.scheduler, message(operation="submit", action={"command": "x"}, **fields))
    assert [view["user"] for view in world.scheduler.actions()] == ["kafka"]
    assert len(events(world, "operation.result")) == 1


def test_an_action_with_nodes_makes_one_group_however_often_it_is_sent():
    world = World()
    for _ in range(2):
        carry_out(
            world.scheduler, message(operation="submit", action={"command": "x", "id": "a", "nodes": 2})
        )

    assert [view["role"] for view in world.scheduler.actions()] == ["rank 0", "rank 1"]


def test_an_operation_that_comes_during_a_shutdown_is_left_for_the_next_head():
    world = World()
    submit = message(operation="submit", action={"command": "x"})
    world.scheduler.shut_down()
    with pytest.raises(Unavailable):
        carry_out(world.scheduler, submit)

    world.restart_scheduler()
    carry_out(world.scheduler, submit)

    assert [result["ok"] for result in events(world, "operation.result")] == [True]


@pytest.mark.parametrize(("outage", "commits"), [(None, 1), (Unavailable("The copy is behind."), 0)])
def test_the_topic_is_told_that_an_operation_is_done_only_once_the_copy_has_it(outage, commits, monkeypatch):
    world = World()
    reader = Mock(read=lambda options: [message(operation="node.add", type="small")])
    monkeypatch.setattr(consumer, "Reader", lambda *_: reader)
    monkeypatch.setattr(consumer, "check_topic", lambda *_: None)
    monkeypatch.setattr(consumer, "client_options", lambda *_: {})
    copied = AsyncMock(side_effect=outage)
    runtime = SimpleNamespace(
        scheduler=world.scheduler, config=world.config, sources=None, head_checks=[], copied=copied
    )

    asyncio.run(consumer.Consumer(runtime, Mock())._read_on())

    assert len(events(world, "operation.result")) == 1
    assert reader.commit.call_count == commits


@pytest.mark.parametrize("writes", range(1, 6))
def test_an_operation_that_could_not_be_stored_is_neither_done_nor_marked_done(writes):
    world, submit = World(), message(operation="submit", action={"command": "x"})
    world.store.db = FailingDisk(world.store.db)
    world.store.db.writes_left = writes
    with pytest.raises(StoreError):
        carry_out(world.scheduler, submit)
    assert world.scheduler.actions() == []
    carry_out(world.scheduler, submit)
    assert len(world.scheduler.actions()) == 1


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (message(b"\xff{"), "not JSON"),
        (message(b"[" * 100_000), "not JSON"),
        (message(b'{"operation": "stop", "action": "a"}'), "cluster: is required"),
        (message(operation="sumbit"), "did you mean 'submit'"),
        (message(operation="stop", action="nobody"), "no action 'nobody'"),
        (message(operation="stop", action="a", version=2), "version"),
        (message(operation="submit", action={"command": "x", "gpu_memory": 6}), "has no unit"),
    ],
)
def test_a_bad_message_becomes_a_dead_letter_with_its_cause_and_offset(bad, cause):
    world = World()
    carry_out(world.scheduler, bad)
    (letter,) = events(world, "operation.dead_letter")
    assert (cause in letter["error"], letter["offset"]) == (True, bad.offset)


@given(
    st.dictionaries(
        st.sampled_from(["action", "actions", "node", "type", "id", "changes", "keep_for", "user"]),
        st.none() | st.floats() | st.text() | st.lists(st.integers()) | st.dictionaries(st.text(), st.text()),
        max_size=2,
    ),
    st.sampled_from(["submit", "stop", "restart", "node.add", "node.drain"]),
)
def test_any_message_gets_exactly_one_result(fields, operation):
    world = World()
    carry_out(world.scheduler, message(operation=operation, **fields))
    assert len(events(world, "operation.result")) == 1


@pytest.mark.parametrize(
    ("kafka", "fix"),
    [
        ({"security_protocol": "sasl_ssl"}, "needs sasl_username"),
        ({"ssl_cafile": "ca.pem"}, "needs a security_protocol with SSL"),
        ({"bootstrap_servers": "kafka://a"}, "like host:9092"),
        ({"topics": {"events": "compute_operations"}}, "a topic of its own"),
    ],
)
def test_contradictory_settings_are_refused(kafka, fix):
    with pytest.raises(InvalidInput, match=fix):
        FleetSettings.parse({"kafka": {"bootstrap_servers": "a:9092, b:9092", **kafka}})
