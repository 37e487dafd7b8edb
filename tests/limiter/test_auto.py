"""How the scheduler sizes `gpu_memory: auto` under a hard limit."""

import pytest

from rigs.catalog import HEAD, worker_type
from rigs.world import World

GIB = 1024
AUTO = {"gpu_memory": "auto", "gpu_memory_guess": "2GiB", "profile": "p"}


@pytest.fixture
def world():
    return World([HEAD, worker_type("big", [80], max_workers=1)], fleet={"gpu_limit": "hard"})


def slices_tried(world, allocations):
    """Run a program that makes these allocations, of which the first past its slice is refused."""
    (id,) = world.submit(AUTO)
    tried = []
    while world.states(id) not in (["succeeded"], ["failed"]):
        world.run()
        held = world.launch_of(id).slices[0]["memory_mib"]
        tried.append(held)
        total = 0
        for mib in allocations:
            total += mib
            if total > held:
                world.finish(id, 1, outcome="gpu_out_of_memory", gpu_limit="preload", wanted_mib=total)
                break
        else:
            world.finish(id, gpu_limit="preload", peak={"card_memory_mib": total})
    return tried


def test_one_refusal_is_enough_to_find_the_size_of_a_large_allocation(world):
    assert slices_tried(world, [500, 20 * GIB - 500]) == [2 * GIB, 23 * GIB]


def test_a_program_that_grows_in_small_steps_needs_few_tries(world):
    assert slices_tried(world, [20] * 2000) == [2048, 3072, 6144, 12288, 24576, 49152]


def test_no_larger_card_is_tried_for_what_no_card_holds(world):
    assert slices_tried(world, [1024 * GIB]) == [2 * GIB]


@pytest.mark.parametrize("limit", ["preload", "driver"])
def test_a_program_that_fills_whatever_it_is_given_keeps_its_size(world, limit):
    sizes = []
    for _ in range(3):
        (id,) = world.submit(AUTO | {"gpu_memory_guess": "10GiB"})
        world.run()
        sizes.append(world.launch_of(id).slices[0]["memory_mib"])
        world.finish(id, gpu_limit=limit, peak={"card_memory_mib": sizes[-1] * 95 // 100})

    assert sizes == [10 * GIB] * 3
    assert world.scheduler.action(id)["gpu_limit"] == limit
