"""`keep_warm` keeps an action's node after the action's end."""

import pytest

from rayfleet.errors import InvalidInput
from rigs.catalog import HEAD, worker_type
from rigs.world import World


def warm_world(code=0, **options):
    world = World(fleet={"linger": 3}, **options)
    world.submit({"id": "try", "gpu_memory": "2GiB", "keep_warm": "10m"})
    world.run()
    world.finish("try", code)
    return world


def worker_view(world):
    (view,) = [view for view in world.scheduler.nodes() if not view["head"]]
    return view


@pytest.mark.parametrize("code", [0, 1])
@pytest.mark.parametrize("upset", [None, World.restart_scheduler, World.restart_head])
def test_the_node_stays_for_that_long_and_no_longer(code, upset):
    world = warm_world(code)
    world.wait(300)
    if upset:
        upset(world)

    world.wait(280)
    view = worker_view(world)
    assert (view["state"], view["reason"]) == ("ready", "warm after try")
    assert view["keep_until"] == pytest.approx(world.now + 20, abs=4)

    world.run(45)
    assert world.workers() == []


def test_the_next_action_starts_at_once_and_does_not_shorten_the_time():
    world = warm_world()
    world.wait(200)

    (next,) = world.submit({"gpu_memory": "2GiB", "keep_warm": 5})
    assert world.states(next) == ["starting"]
    world.run(3)
    world.finish(next)
    world.wait(300)

    assert worker_view(world)["reason"] == "warm after try"


def test_the_time_has_a_line_of_its_own_in_the_bill():
    world = warm_world(types=(HEAD, worker_type("dear", [16], price=3600)))
    world.run(650)

    cost = world.scheduler.cost()

    assert [line["key"] for line in cost["lines"]] == ["try", "kept warm", "idle"]
    assert cost["lines"][1]["dollars"] == pytest.approx(600, abs=3)
    assert sum(line["dollars"] for line in cost["lines"]) == pytest.approx(cost["total"])


@pytest.mark.parametrize("operation", ["drain", "delete"])
def test_a_user_can_end_a_warm_node(operation):
    world = warm_world()

    world.scheduler.operate_node(operation, worker_view(world)["id"])
    world.run(20)

    assert world.workers() == []


def test_a_warm_node_makes_way_when_a_limit_keeps_out_a_type_that_is_needed():
    world = warm_world(max_workers=1)

    (large,) = world.submit({"gpu_memory": "20GiB"})
    world.run(60)

    assert world.states(large) == ["running"]


def test_setting_the_clock_does_not_change_the_time_that_is_left():
    world = warm_world()

    world.clock_is_set_by += 3000
    world.run(30)

    assert worker_view(world)["reason"] == "warm after try"


def test_more_than_a_day_is_refused():
    with pytest.raises(InvalidInput, match="keep_warm: is a day at most"):
        World().submit({"keep_warm": "2d"})
