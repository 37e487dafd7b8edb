"""A lease is an attempt on its node, also beside agents and grants of earlier releases."""

from dataclasses import replace

import pytest

from rayfleet.errors import InvalidInput
from rayfleet_actors.protocol.versions import FIRST_RELEASE_ABILITIES


def reserve(world, **fields):
    (id,) = world.scheduler.submit([{"gpu_memory": "4GiB", **fields}], lease=True)
    return id


def keep(world, id, seconds=20):
    for _ in range(seconds):
        world.scheduler.renew(id)
        world.run(1)


def granted(world, **fields):
    id = reserve(world, **fields)
    keep(world, id)
    ((vm, key),) = world.processes()
    return id, vm, key


def test_a_lease_is_granted_only_with_its_agents_variables_which_outlast_the_scheduler(world):
    world.submit({})
    world.run()
    (vm,) = world.workers()
    vm.ignores_orders = True
    id = reserve(world, gpu_limit="hard")
    keep(world, id, 3)
    assert (world.states(id), world.scheduler.lease(id)["claim_id"]) == (["starting"], None)

    (other,) = vm.statuses.values()
    vm.note(replace(other, key=other.key._replace(action=id), lease_variables={"LD_PRELOAD": "library"}))
    keep(world, id, 2)
    world.restart_scheduler()
    keep(world, id, 2)

    view = world.scheduler.lease(id)
    assert view["claim_id"]
    assert view["variables"] == {"LD_PRELOAD": "library"}


def test_its_slice_is_given_to_another_only_once_its_agent_has_freed_it(world):
    id, vm, key = granted(world, gpu_memory="10GiB")
    vm.unkillable.add(key)
    world.scheduler.stop(id, "released by its owner")
    (waiting,) = world.submit({"gpu_memory": "10GiB", "node": vm.id})
    world.run()
    assert world.states(id, waiting) == ["running", "pending"]

    vm.unkillable.clear()
    world.run()
    assert world.states(id, waiting) == ["stopped", "running"]


@pytest.mark.parametrize("is_released", [False, True], ids=["alone", "as its owner leaves the block"])
def test_an_overrun_fails_it_with_the_reason_and_its_peak(world, is_released):
    id, vm, key = granted(world)
    if is_released:
        world.scheduler.stop(id, "released by its owner")
    vm.end(key, "overrun", None, reason="used too much", peak={"card_memory_mib": 6000})
    world.run(2)

    view = world.scheduler.action(id)
    assert (view["state"], view["reason_code"], view["reason"]) == ("failed", "overrun", "used too much")
    assert view["peak"] == {"card_memory_mib": 6000}


@pytest.mark.parametrize("agent", ["upgraded", "older"])
def test_a_lease_of_which_its_agent_never_heard_goes_on_after_an_upgrade(world, agent):
    id, vm, key = granted(world)
    del vm.processes[key], vm.statuses[key]
    if agent == "older":
        vm.abilities = FIRST_RELEASE_ABILITIES
    world.restart_scheduler()
    keep(world, id, 5)

    assert world.scheduler.lease(id)["claim_id"]
    assert [each.launch.lease for each in vm.processes.values()] == ([True] if agent == "upgraded" else [])
    world.scheduler.stop(id, "released by its owner")
    world.run(2)
    assert world.states(id) == ["stopped"]


def test_a_strangers_memory_is_not_put_down_to_a_lease_that_is_measured(world):
    id, vm, _ = granted(world)
    capacity = vm.cards[0].capacity_mib
    vm.cards = [replace(vm.cards[0], foreign_mib=4096)]
    keep(world, id, 2)
    (large,) = world.submit({"gpu_memory": f"{capacity - 6000}MiB", "node": vm.id})
    keep(world, id, 5)

    assert world.states(large) == ["pending"]


def test_a_lease_cannot_be_auto(world):
    with pytest.raises(InvalidInput, match="give a size"):
        reserve(world, gpu_memory="auto")
