"""The times that are stored keep their length, however a step of the clock falls among ticks and restarts."""

import pytest

from rayfleet.errors import StoreError
from rayfleet_actors.head.scheduler.nodes.timekeeping import NOTED_EVERY
from rigs.simulation import FailingDisk
from rigs.world import World


def add_node(world):
    world.scheduler.add_node("small", "dev", keep_for=600)


def leave_node_warm(world):
    ((vm, key),) = world.processes()
    world.exit(vm, key)
    world.listen(vm.id)  # with no tick


@pytest.fixture
def world():
    return World(fleet={"linger": 3})


@pytest.fixture(params=[add_node, leave_node_warm])
def keep_for_ten_minutes(request, world):
    if request.param is leave_node_warm:
        world.submit({"id": "try", "gpu_memory": "2GiB", "keep_warm": "10m"})
        world.run()
    return lambda: request.param(world)


def time_left(world):
    (view,) = [view for view in world.scheduler.nodes() if not view["head"]]
    return view["keep_until"] - world.wall_time()


@pytest.mark.parametrize("restart", [World.restart_scheduler, World.restart_head])
@pytest.mark.parametrize("after", [0, 400])
def test_a_node_goes_on_time_when_the_clock_is_set_back_across_a_restart(
    world, keep_for_ten_minutes, restart, after
):
    keep_for_ten_minutes()
    world.run(after)

    world.clock_is_set_by = -3000
    restart(world)
    restart(world)
    world.wait(560 - after)
    assert 0 < time_left(world) <= 40 + NOTED_EVERY
    world.wait(100 + NOTED_EVERY)

    assert world.workers() == []


@pytest.mark.parametrize("step", [-3000, 3000])
def test_a_time_given_between_a_step_and_the_next_tick_is_not_moved(world, keep_for_ten_minutes, step):
    world.clock_is_set_by = step
    keep_for_ten_minutes()
    world.run(30)

    assert time_left(world) == pytest.approx(570, abs=5)


def test_a_step_is_made_up_for_once_in_spite_of_failed_ticks_and_restarts(world):
    add_node(world)
    world.run(30)
    disk = world.store.db = FailingDisk(world.store.db)

    world.clock_is_set_by = -3000
    disk.writes_left = 1
    with pytest.raises(StoreError):
        world.tick()
    world.run(10)
    world.restart_scheduler()
    world.run(10)

    assert time_left(world) == pytest.approx(550, abs=5)


def test_the_time_for_which_the_scheduler_is_down_counts(world, keep_for_ten_minutes):
    keep_for_ten_minutes()
    world.run(30)

    world.now += 200
    world.restart_scheduler()
    world.run(10)

    assert time_left(world) == pytest.approx(360, abs=5)


def test_the_pause_before_a_retry_does_not_last_until_the_clock_has_caught_up():
    world = World()
    (id,) = world.submit({"retries": 9})
    for _ in range(6):
        world.run(30)
        world.finish(id, 1)
    assert world.states(id) == ["pending"]

    world.clock_is_set_by = -3000
    world.restart_scheduler()
    world.run(90)

    assert world.states(id) == ["running"]
