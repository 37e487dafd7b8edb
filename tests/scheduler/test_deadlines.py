"""Every wait for a node has a deadline, which does not move when the clock is set."""

import pytest

from rayfleet.errors import Conflict, InvalidInput, StoreError
from rayfleet.protocol.views import LIVE_STATES
from rayfleet_actors.head.scheduler.clock import Clock
from rayfleet_actors.protocol.messages import AttemptKey, AttemptStatus
from rayfleet_actors.protocol.versions import FIRST_RELEASE_ABILITIES
from rigs.catalog import HEAD, TYPES
from rigs.simulation import FailingDisk
from rigs.world import World


def running(world, **fields):
    (id,) = world.submit(fields)
    world.run()
    ((vm, key),) = [(vm, key) for vm, key in world.processes() if key.action == id]
    return id, vm, key


def shown(world, vm):
    view = next(view for view in world.scheduler.nodes() if view["id"] == vm.id)
    return view["state"], view["reason"]


def test_a_frozen_agent_shows_unreachable_and_costs_its_node_after_orphan_timeout(world):
    id, vm, _ = running(world)
    vm.agent_is_frozen = True

    world.wait(30)
    assert shown(world, vm) == ("unreachable", "its agent does not answer")
    world.wait(1750)
    assert world.scheduler.state(id) == ("running", 1)
    world.wait(120)
    assert (world.scheduler.state(id), vm.id in world.vms) == (("running", 2), False)


def test_a_node_whose_agent_is_frozen_is_restarted_with_its_disk(world):
    world.scheduler.add_node("small", "dev")
    id, vm, _ = running(world, node="dev")
    vm.agent_is_frozen = True

    world.scheduler.operate_node("restart", "dev")
    world.wait(240)

    assert (world.scheduler.state(id), world.workers()) == (("running", 2), [vm])


def test_launches_that_are_never_confirmed_go_to_another_node(world):
    first, vm, _ = running(world)
    world.finish(first)
    vm.ignores_orders = True
    (id,) = world.submit({})

    world.wait(290)
    assert world.scheduler.state(id) == ("starting", 1)
    world.wait(800)
    assert (world.states(id), vm.id in world.vms) == (["running"], False)


@pytest.mark.parametrize("gets_on", [True, False])
def test_a_start_may_take_hours_while_it_gets_on(world, gets_on):
    first, vm, _ = running(world)
    world.finish(first)
    vm.ignores_orders = True
    (id,) = world.submit({})
    world.run(1)

    for hour in range(6):
        if world.scheduler.state(id)[1] == 1:
            vm.note(AttemptStatus(AttemptKey(id, 1), "starting", reason=f"pulling, {hour * gets_on}0%"))
        world.run(2)
        world.now += 3600
        world.run(4)

    assert (world.scheduler.state(id) == ("starting", 1)) == gets_on


def test_a_stop_that_is_never_confirmed_ends_the_machine_after_its_neighbours_have_left(world):
    stuck, vm, key = running(world)
    neighbour, _, _ = running(world)
    vm.unkillable.add(key)
    world.scheduler.stop(stuck)

    world.wait(620)
    assert (world.states(stuck), shown(world, vm)[0]) == (["running"], "ready")
    world.wait(120)

    assert (world.states(stuck), vm.id in world.vms) == (["stopped"], False)
    view = world.scheduler.action(neighbour)
    assert (view["state"], view["attempts"][0]["exit_code"]) == ("running", 143)
    assert f"cannot stop action {stuck}" in view["attempts"][0]["reason"]


def test_a_stop_is_waited_for_while_its_outputs_move(world):
    id, vm, key = running(world)
    vm.unkillable.add(key)
    world.scheduler.stop(id)

    for gibibytes in range(6):
        vm.note(AttemptStatus(key, "running", reason=f"saving outputs, {gibibytes}GiB"))
        world.wait(500)

    assert vm.id in world.vms


@pytest.mark.parametrize("trouble", ["ignores_orders", "agent_is_frozen"])
def test_the_head_is_never_ended_so_a_stop_there_is_given_up(trouble):
    world = World([HEAD])
    id, head, _ = running(world)
    setattr(head, trouble, True)
    world.scheduler.stop(id)

    world.wait(1830)

    assert (world.states(id), world.machine_orders.terminate) == (["stopped"], [])
    assert shown(world, head)[0] != "ready"


@pytest.mark.parametrize("trouble", ["ignores_orders", "agent_is_frozen", "cut_off"])
def test_deleting_a_node_ends_its_bill_whatever_is_wrong_with_it(world, trouble):
    id, vm, _ = running(world)
    setattr(vm, trouble, True)

    world.scheduler.operate_node("delete", vm.id)
    world.wait(720)

    assert (world.scheduler.state(id), vm.id in world.vms) == (("running", 2), False)


@pytest.mark.parametrize("deleted_before", [False, True])
def test_deleting_by_force_waits_not_even_for_unsaved_outputs(world, deleted_before):
    id, vm, key = running(world)
    vm.unkillable.add(key)
    vm.note(AttemptStatus(key, "running", started_at=world.now, unsaved_until=world.now + 86400))
    if deleted_before:
        world.scheduler.operate_node("delete", vm.id)
    world.wait(2000)

    world.scheduler.operate_node("delete", vm.id, force=True)

    assert world.scheduler.for_provider().terminate == [vm.id]
    assert world.scheduler.state(id) == ("running", 1)  # until the cloud says that it is gone
    world.run()
    first, _ = world.scheduler.action(id)["attempts"]
    assert (first["reason_code"], first["lost"]["seconds"] > 2000) == ("node_drained", True)


def test_only_a_deletion_can_be_forced(world):
    _, vm, _ = running(world)
    with pytest.raises(InvalidInput, match="Only `delete`"):
        world.scheduler.operate_node("drain", vm.id, force=True)


@pytest.mark.parametrize("operation", ["delete", "stop"])
def test_people_are_told_of_a_machine_that_the_cloud_does_not_end(world, operation):
    _, vm, _ = running(world)
    world.cloud_down_until = world.now + 1300

    world.scheduler.operate_node(operation, vm.id)
    world.wait(1250)

    assert "may still be billed" in shown(world, vm)[1]
    assert [event["data"]["state"] for event in world.scheduler.events(0)].count("overdue") == 1
    world.wait(100)
    assert vm.stopped or vm.id not in world.vms


def test_a_restart_that_gets_no_machine_leaves_the_node_stopped_and_work_goes_elsewhere(world):
    id, vm, _ = running(world)
    world.shortages["small"] = "sold out"

    world.scheduler.operate_node("restart", vm.id)
    world.wait(1350)

    assert shown(world, vm) == ("stopped", "it did not start again in time")
    assert world.states(id) == ["running"]


def test_a_node_is_not_added_past_the_cap_beside_plain_ray_work():
    world = World(TYPES, {"max_hourly_cost": 2.2})
    world.plain_demand["big"] = 1
    world.run()

    with pytest.raises(Conflict, match="max_hourly_cost"):
        world.scheduler.add_node("small")


SETTINGS = pytest.mark.parametrize("step", [-900, 900])


@SETTINGS
def test_a_lost_node_is_given_up_on_time_when_the_clock_is_set(world, step):
    id, vm, _ = running(world)
    vm.cut_off = True
    vm.alive = False
    world.run(10)

    world.clock_is_set_by = step
    world.run(100)
    assert vm.id in world.vms
    world.run(30)

    view = world.scheduler.action(id)
    assert (view["state"], view["attempt"]) == ("running", 2)
    assert view["attempts"][1]["placed_at"] == pytest.approx(world.wall_time(), abs=30)


@SETTINGS
def test_an_added_node_keeps_its_time_when_the_clock_is_set_and_after_a_restart(world, step):
    world.scheduler.add_node("small", "dev", keep_for=600)
    world.wait(100)

    world.clock_is_set_by = step
    world.wait(100)
    world.restart_scheduler()
    world.wait(380)
    assert world.scheduler.nodes()[1]["keep_until"] == pytest.approx(world.wall_time() + 20)
    world.wait(100)

    assert world.workers() == []


@SETTINGS
def test_leases_pauses_and_lingering_keep_their_length_when_the_clock_is_set(world, step):
    (lease,) = world.scheduler.submit([{"gpus": 1}], lease=True)
    (retried,) = world.submit({"retries": 9})
    for _ in range(30):
        world.scheduler.renew(lease)
        world.run(1)
        for vm, key in world.processes():
            if key.action == retried:
                world.exit(vm, key, 1)

    world.clock_is_set_by = step
    world.run(1)
    assert world.states(lease) == ["running"]
    for _ in range(80):
        world.run(1)
        for vm, key in world.processes():
            if key.action == retried:
                world.exit(vm, key)

    assert (world.states(lease, retried), world.workers()) == (["stopped", "succeeded"], [])
    assert not world.scheduler.actions(LIVE_STATES)


def test_a_stopwatch_runs_only_while_it_is_read_in_every_tick():
    now = [0.0]
    clock = Clock(lambda: 1000 - now[0], lambda: now[0])
    readings = []
    for is_read in (True, True, True, False, True):
        with clock.ticking():
            if is_read:
                readings.append(clock.lasted("silent", "node"))
        now[0] += 5

    assert readings == [0, 5, 10, 0]


def test_a_stop_that_could_not_be_sent_has_its_grace_once_the_agent_is_back(world):
    stopped, vm, key = running(world, stop_grace=120)
    neighbour, _, _ = running(world)
    vm.agent_is_frozen = True
    vm.unkillable.add(key)  # it is slow to leave, as it saves
    world.scheduler.stop(stopped)
    world.wait(900)

    vm.agent_is_frozen = False
    world.wait(110)
    vm.unkillable.clear()
    world.run()

    assert (world.states(stopped), world.scheduler.state(neighbour)) == (["stopped"], ("running", 1))
    assert vm.id in world.vms


def test_a_launch_that_could_not_be_sent_is_no_fault_once_the_agent_is_back(world):
    _, vm, _ = running(world)
    vm.agent_is_frozen = True
    (id,) = world.submit({})
    world.wait(400)

    vm.agent_is_frozen = False
    world.run()

    assert world.scheduler.state(id) == ("running", 1)


def test_a_stop_that_ended_while_the_scheduler_was_stalled_costs_no_node(world):
    stopped, vm, _ = running(world)
    neighbour, _, _ = running(world)
    world.scheduler.stop(stopped)
    world.run(1)

    world.now += 900
    world.run()

    assert (world.states(stopped), world.scheduler.state(neighbour)) == (["stopped"], ("running", 1))
    assert vm.id in world.vms


def test_an_agent_that_never_tells_how_its_upload_gets_on_has_hours_for_it(world):
    id, vm, key = running(world)
    vm.abilities = FIRST_RELEASE_ABILITIES
    vm.unkillable.add(key)
    world.scheduler.stop(id)
    vm.note(AttemptStatus(key, "running", reason="saving its outputs"))

    world.wait(3 * 3600, stride=600)
    assert vm.id in world.vms
    world.wait(2 * 3600, stride=600)
    assert vm.id not in world.vms


def test_a_head_that_could_not_write_for_long_takes_no_agent_for_silent(world):
    id, vm, _ = running(world)
    world.store.db = disk = FailingDisk(world.store.db)
    for _ in range(20):
        world.now += 120
        world.autoscale()
        disk.writes_left = 1
        with pytest.raises(StoreError):
            world.tick()
        world.break_link(vm.id)

    world.run()

    assert (world.scheduler.state(id), vm.id in world.vms) == (("running", 1), True)
