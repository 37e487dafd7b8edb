"""Placement counts disk, and prefers a node that has the data."""

import pytest

from rayfleet.errors import ActionTooLarge
from rayfleet.planning.model import Dataset, Need
from rayfleet.planning.placement.room import Hardware
from rigs.world import World

GIB = 2**30


def world_with(**fleet):
    world = World(fleet={"linger": 1000, **fleet})
    world.disk_mib = {"small": 100 * 1024, "big": 500 * 1024}
    world.scheduler.size_of_url = lambda url: int(url.rpartition("-")[2]) * GIB
    world.run(1)
    return world


def reading(url, **fields):
    return {"gpu_memory": "1GiB", "inputs": {"data": f"s3://team/{url}"}, **fields}


def node_of(world, id):
    return world.scheduler.action(id)["node"]


def test_actions_whose_data_does_not_fit_together_get_a_node_each():
    world = world_with()
    first, second = world.submit(reading("a-60"), reading("b-60"))
    world.run(40)

    assert world.states(first, second) == ["running", "running"]
    assert node_of(world, first) != node_of(world, second)


def test_data_that_actions_share_is_counted_once():
    world = world_with()
    ids = world.submit(*[reading("a-60")] * 3)
    world.run(40)

    assert world.states(*ids) == ["running"] * 3
    assert len(world.workers()) == 1


def test_sharing_data_that_is_only_promised_does_not_get_past_a_full_disk():
    room = Hardware("small", False, 8000, 1024, (), (), (), disk_mib=12).empty()
    running = Need(data=(Dataset("large", 11),))
    promised = Need(data=(Dataset("shared", 3),))
    room.take(running, ())
    room.take(promised, ())

    assert room.fit(promised) is None
    assert room.fit(Need()) == ()


def test_a_type_that_proves_too_small_is_passed_over_for_one_with_the_disk():
    world = world_with()
    (id,) = world.submit(reading("a-300"))
    world.run(60)

    assert world.vms[node_of(world, id)].type.name == "big"
    assert world.launched["small"] == 1


def test_data_that_no_disk_holds_fails_and_is_then_refused_before_anything_is_rented():
    world = world_with()
    (id,) = world.submit(reading("a-900"))
    world.run(60)
    view = world.scheduler.action(id)
    assert (view["state"], view["reason_code"]) == ("failed", "impossible")

    with pytest.raises(ActionTooLarge, match=r"take 900GiB, but the largest disk .* has 496GiB"):
        world.submit(reading("b-900"))


def test_why_names_the_disk_and_an_ending_frees_it():
    world = world_with()
    (first,) = world.submit(reading("a-60"))
    world.run()
    (second,) = world.submit(reading("b-60", node=node_of(world, first)))
    world.run(2)
    assert "short of disk: it needs 60GiB and the most free is 40GiB" in world.scheduler.why(second)

    world.restart_scheduler()
    world.run(2)
    assert world.states(second) == ["pending"]
    world.finish(first)
    assert world.states(second) == ["running"]


@pytest.mark.parametrize("holder", [0, 1])
def test_the_node_that_has_the_data_is_preferred(holder):
    world = world_with()
    world.submit({"gpu_memory": "10GiB", "node": "small"}, {"gpu_memory": "12GiB", "node": "small"})
    world.run(30)
    vm = world.workers()[holder]
    vm.cached = ["s3://team/a-5"]
    world.run(1)

    (id,) = world.submit(reading("a-5"))
    assert node_of(world, id) == vm.id


def test_an_action_does_not_wait_for_a_full_node_that_has_its_data():
    world = world_with()
    full, roomy = world.submit({"gpus": 1, "node": "small"}, {"gpu_memory": "1GiB", "node": "small"})
    world.run(30)
    world.vms[node_of(world, full)].cached = ["s3://team/a-5"]
    world.run(1)

    (id,) = world.submit(reading("a-5"))
    assert node_of(world, id) == node_of(world, roomy)
