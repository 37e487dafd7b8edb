"""A node's fault is not charged to an action, and a bad node is closed and replaced, within bounds."""

from dataclasses import replace

import pytest

from rigs.catalog import HEAD, worker_type
from rigs.world import World

READ_ONLY = "its disk is read-only"
ONE_TYPE = [HEAD, worker_type("only", cpus=4, max_workers=2)]


def view_of(world, vm):
    return next(view for view in world.scheduler.nodes() if view["id"] == vm.id)


def work_off(world, seconds, step=1):
    """Let every attempt succeed as soon as it runs."""
    for _ in range(seconds // step):
        world.wait(step, step)
        for vm, key in world.processes():
            world.exit(vm, key)


def test_one_bad_node_of_two_fails_none_of_two_hundred_actions_and_is_replaced():
    world = World(ONE_TYPE)
    ids = world.submit(*[{"cpus": 1, "on_node_loss": "fail"}] * 200)
    world.run(3)
    bad, _ = world.workers()
    bad.fails_launches = READ_ONLY

    work_off(world, 150)

    assert set(world.states(*ids)) == {"succeeded"}
    assert sum(world.scheduler.state(id)[1] - 1 for id in ids) <= 4
    assert (bad.id in world.vms, world.launched.total()) == (False, 3)
    told = [event["data"] for event in world.scheduler.events(0, 5000) if event["subject"] == bad.id]
    assert [data["state"] for data in told][-3:] == ["closed", "terminating", "gone"]
    assert READ_ONLY in told[-3]["reason"]


@pytest.mark.parametrize("trouble", ["fails_launches", "problem", "fault"])
def test_a_bad_node_shows_closed_while_its_last_action_runs_and_is_then_ended(trouble):
    world = World(ONE_TYPE, fleet={"linger": "1h"})
    (old,) = world.submit({})
    world.run()
    (vm,) = world.workers()
    setattr(vm, trouble, READ_ONLY)
    world.run(1)

    (new,) = world.submit({})
    world.run(30)
    assert (view_of(world, vm)["state"], world.scheduler.state(old)) == ("closed", ("running", 1))
    assert READ_ONLY in view_of(world, vm)["reason"]
    assert world.states(new) == ["running"]

    world.finish(old)
    world.wait(330)
    assert vm.id not in world.vms


def test_a_problem_that_passes_costs_no_node():
    world = World(ONE_TYPE, fleet={"linger": "1h"})
    (id,) = world.submit({})
    world.run()
    world.finish(id)
    (vm,) = world.workers()

    vm.problem = "its disk is nearly full"
    world.wait(200)
    vm.problem = None
    world.wait(200)

    assert view_of(world, vm)["state"] == "ready"


def test_a_node_with_a_problem_is_not_handed_to_the_next_claim():
    world = World([HEAD, worker_type("only", max_workers=1)])
    (first,) = world.submit({})
    world.run()
    (vm,) = world.workers()
    vm.problem = "its disk is full"
    world.finish(first)

    (second,) = world.submit({})
    world.wait(380)

    assert (world.states(second), vm.id in world.vms) == (["running"], False)


def test_a_bad_type_is_paused_and_the_action_runs_on_another(world):
    world.bad_types["small"] = READ_ONLY
    (id,) = world.submit({})

    world.run(90)

    assert (world.states(id), +world.launched) == (["running"], {"small": 2, "big": 1})
    small = next(view for view in world.scheduler.node_types() if view["name"] == "small")
    assert READ_ONLY in small["reason"]


def test_an_action_that_no_node_can_run_fails_after_five_nodes_and_ever_longer_pauses():
    world = World(ONE_TYPE)
    world.bad_types["only"] = READ_ONLY
    (id,) = world.submit({})

    work_off(world, 6000, step=5)
    assert (world.states(id), world.launched.total()) == (["pending"], 4)
    assert READ_ONLY in world.scheduler.why(id)

    work_off(world, 1000, step=5)
    assert (world.scheduler.action(id)["reason_code"], world.launched.total()) == ("node_fault", 5)


def test_a_sound_node_clears_its_type():
    world = World(ONE_TYPE)
    for _ in range(3):
        (id,) = world.submit({})
        world.run(3)
        world.workers()[0].fails_launches = READ_ONLY
        work_off(world, 70)
        assert (world.states(id), world.workers()) == (["succeeded"], [])


def on_the_head():
    world = World([HEAD])
    world.run(2)
    return world, {}


def on_a_named_node():
    world = World(ONE_TYPE)
    world.scheduler.add_node("only", "dev")
    world.run()
    return world, {"node": "dev"}


def on_a_machine_over_ssh():
    world = World([HEAD, worker_type("only", max_workers=1)])
    world.config = replace(world.config, cloud="ssh")
    world.restart_scheduler()
    world.submit({})
    work_off(world, 12)
    return world, {}


@pytest.mark.parametrize("set_up", [on_the_head, on_a_named_node, on_a_machine_over_ssh])
def test_a_node_that_cannot_be_replaced_rests_and_is_tried_again(set_up):
    world, fields = set_up()
    *_, vm = world.vms.values()
    vm.fails_launches = READ_ONLY
    (id,) = world.submit(fields)

    work_off(world, 4 * 3600, step=60)
    assert (view_of(world, vm)["state"], world.states(id)) == ("closed", ["pending"])
    assert READ_ONLY in view_of(world, vm)["reason"]
    assert world.scheduler.state(id)[1] < 25

    vm.fails_launches = None
    work_off(world, 1000, step=20)
    assert world.scheduler.action(id)["state"] == "succeeded"
    assert world.scheduler.action(id)["node"] == vm.id
    assert all(view["state"] != "closed" for view in world.scheduler.nodes())


def test_a_machine_that_boots_while_its_type_is_short_is_claimed_once():
    world = World(ONE_TYPE)
    world.shortages["only"] = "sold out"
    world._launch(ONE_TYPE[1]).launched_at += 20
    (id,) = world.submit({})

    world.run(40)

    states = [event["data"]["state"] for event in world.scheduler.events(0)]
    assert (world.states(id), states.count("claiming")) == (["running"], 1)
