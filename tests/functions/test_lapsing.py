"""An executor's worker lasts only while it is kept."""

import pytest

from rayfleet.planning.steps import finish
from rayfleet_actors.head.api.function_workers import PENDING_SECONDS, PLACED_SECONDS
from rayfleet_actors.head.scheduler.actions.intake import Origin
from rayfleet_actors.protocol.messages import Submitter
from rigs.world import World


@pytest.fixture
def world():
    return World()


def submit_worker(world):
    origin = Origin(None, Submitter(), of_executor=True)
    [id] = finish(world.scheduler.submit_in_steps([{"command": "work", "gpu_memory": "4GiB"}], origin))
    return id


def running_worker(world):
    id = submit_worker(world)
    world.scheduler.keep(id, PLACED_SECONDS)
    world.run(20)
    assert world.states(id) == ["running"]
    return id


def has_lapsed(world, id):
    view = world.scheduler.action(id)
    return (view["state"], view["reason_code"]) == ("stopped", "lease_expired")


@pytest.mark.parametrize("restarts", [False, True])
def test_a_pending_worker_whose_client_is_gone_rents_no_node(world, restarts):
    world.shortages.update(small="sold out", big="sold out")
    id = submit_worker(world)
    world.scheduler.keep(id, PENDING_SECONDS)
    if restarts:
        world.restart_scheduler()
    world.run(40)
    world.shortages.clear()
    world.run(300)
    assert has_lapsed(world, id) and not world.workers()
    assert world.scheduler.action(id)["attempts"] == []


def test_a_running_worker_lasts_while_it_is_kept_and_then_frees_its_node(world):
    id = running_worker(world)
    for _ in range(3):
        world.scheduler.keep(id, PLACED_SECONDS)
        world.run(PLACED_SECONDS - 5)
    assert world.states(id) == ["running"]
    world.run(10)
    assert has_lapsed(world, id) and not world.processes()


def test_a_worker_that_a_user_restarts_after_its_client_has_gone_lapses_again(world):
    id = running_worker(world)
    world.run(PLACED_SECONDS)
    world.scheduler.restart(id)
    world.run(20)
    assert has_lapsed(world, id) and world.scheduler.action(id)["attempt"] == 2
