"""The scheduler logs what it has decided, and why."""

import logging
import re

import pytest

from rayfleet.errors import StoreError
from rigs.simulation import FailingDisk


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "rayfleet_actors")
    return caplog


def test_an_action_s_life_is_logged_from_the_rental_to_the_release(world, log):
    world.submit({"id": "fit", "gpu_memory": "4GiB", "retries": 1})
    world.run()
    world.finish("fit", 3)
    world.scheduler.stop("fit", "stopped by ada")
    world.run(40)

    node = "NODE (machine MACHINE, type small, $0.53 an hour)"
    lines = [re.sub(r"small-\d+", "MACHINE", re.sub(r"node-id\d+", "NODE", line)) for line in log.messages]
    assert lines == [
        "renting NODE (type small, $0.53 an hour) [needed]: for the queue of 1, among them fit",
        f"claimed {node} [claim_placed]: its agent is starting",
        f"ready {node} [agent_reported]",
        "placed action fit (attempt 1) on MACHINE: 4GiB of card 0, 0.25 CPUs",
        "requeued action fit as attempt 2 [command_failed]: exited with code 3",
        "placed action fit (attempt 2) on MACHINE: 4GiB of card 0, 0.25 CPUs",
        "stopping action fit on MACHINE [stop_requested]: stopped by ada",
        "ended action fit as stopped [stop_requested]: stopped by ada",
        f"released {node} [idle]: it has no action",
    ]
    assert {record.levelno for record in log.records} == {logging.INFO}


def test_nothing_is_logged_while_nothing_is_decided(world, log):
    world.submit({}, {"id": "first"}, {"after": "first"})
    world.run()
    log.clear()
    world.run(100)

    assert log.messages == []


def test_a_decision_is_logged_only_once_it_has_committed(world, log):
    world.submit({})
    world.run()
    log.clear()

    with world.scheduler.atomically():
        world.submit({"id": "kept"})
        world.scheduler.stop("kept")
        assert log.messages == []
    assert log.messages == ["ended action kept as stopped [stop_requested]: stopped on request"]


def test_a_decision_that_could_not_be_stored_is_never_logged(world, log):
    world.submit({})
    world.run()
    log.clear()
    disk = world.store.db = FailingDisk(world.store.db)

    for writes in range(7):  # up to and including the commit
        disk.writes_left = writes
        with pytest.raises(StoreError):
            world.submit({"id": "late"})
        world.run(2)
    assert log.messages == []

    disk.writes_left = 7
    world.submit({"id": "late"})
    assert [line.split(" (")[0] for line in log.messages] == ["placed action late"]


def test_what_a_program_wrote_cannot_forge_a_line(world, log):
    (id,) = world.submit({})
    world.run()
    world.finish(id, 1, outcome="unhealthy", reason="bad\nreleased \x1b[2J" + "x" * 5000)

    (line,) = [line for line in log.messages if "bad" in line]
    assert line.isprintable() and len(line) < 1100
    assert r"bad\nreleased \x1b[2J" in line
