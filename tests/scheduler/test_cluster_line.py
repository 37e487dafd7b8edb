"""Actions with `ray` start only while the limits leave room for their workers."""

from contextlib import suppress

import pytest

from rayfleet.errors import StoreError
from rayfleet_actors.protocol.messages import AttemptKey
from rayfleet_actors.protocol.workers import WantedWorker, WorkersWish
from rigs.catalog import HEAD, worker_type
from rigs.world import World

ELASTIC = {"ray": {"workers": "0-4", "gpu_memory": "1GiB"}}
ON_TWO_CARDS = {"ray": {"workers": 2, "gpu_memory": "10GiB", "cpus": 0}, "cpus": 0}


def one_node(cards=1, **fleet):
    """Make a fleet that may rent one machine, with four CPUs."""
    return World((HEAD, worker_type("only", [16] * cards, cpus=4, max_workers=1)), fleet)


def running(world, ids):
    return [id for id in ids if world.states(id) == ["running"]]


def workers_of(world, id, count=1):
    wish = WorkersWish("10.0.0.5:6380", [WantedWorker(number, False) for number in range(count)])
    key = AttemptKey(id, world.scheduler.state(id)[1])
    return [status.action for status in world.scheduler.set_workers(key, wish)]


def fail_a_transaction(world):
    with suppress(StoreError), world.scheduler.atomically():
        for id in running(world, [view["id"] for view in world.scheduler.actions()]):
            world.scheduler.stop(id)
        raise StoreError("The disk is full.")


@pytest.mark.parametrize("upset", [None, World.restart_scheduler, fail_a_transaction])
def test_the_heads_of_a_sweep_leave_room_for_their_workers_until_all_have_run(upset):
    world = one_node()
    ids = world.submit(*[ELASTIC] * 6)
    world.run()

    for heads in (ids[:2], ids[2:4], ids[4:]):
        if upset:
            upset(world)
        world.run(3)
        assert running(world, ids) == heads
        workers = [worker for head in heads for worker in workers_of(world, head)]
        world.run(3)
        assert running(world, workers) == workers
        for head in heads:
            world.finish(head)

    assert set(world.states(*ids)) == {"succeeded"}


@pytest.mark.parametrize(("cards", "fleet"), [(3, {}), (4, {"quotas": {"default": "30GiB"}})])
def test_two_clusters_do_not_each_get_a_part_of_their_least_workers(cards, fleet):
    world = one_node(cards, **fleet)
    first, second = world.submit(ON_TWO_CARDS, ON_TWO_CARDS)
    world.run()

    assert world.states(first, second) == ["running", "pending"]
    assert world.scheduler.why(second).startswith("Beside 1 other Ray cluster, the limits would leave no")


def test_a_quota_counts_only_the_clusters_of_its_project():
    world = one_node(4, quotas={"a": "20GiB", "b": "20GiB"})
    ids = world.submit(ON_TWO_CARDS | {"project": "a"}, ON_TWO_CARDS | {"project": "b"})
    world.run()

    assert running(world, ids) == ids


def test_a_cluster_that_may_have_no_workers_keeps_no_card_from_another():
    world = one_node()
    ids = world.submit(*[{"ray": {"workers": "0-1", "gpu_memory": "10GiB"}}] * 2)
    world.run()

    assert running(world, ids) == ids


def test_a_smaller_cluster_and_other_actions_overtake_one_that_waits():
    world = one_node(3)
    first, _, small, plain = ids = world.submit(ON_TWO_CARDS, ON_TWO_CARDS, ELASTIC, {})
    world.run()

    assert running(world, ids) == [first, small, plain]


def test_projects_take_turns():
    world = one_node()
    ids = world.submit(*[ELASTIC | {"project": "a"}] * 3, ELASTIC | {"project": "b"})
    world.run()

    assert running(world, ids) == [ids[0], ids[3]]


@pytest.mark.parametrize("preemptible", [False, True])
def test_a_higher_priority_does_not_wait_for_a_cluster_that_it_may_preempt(preemptible):
    world = one_node(2)
    world.submit(ON_TWO_CARDS | {"preemptible": preemptible})
    world.run()

    (urgent,) = world.submit(ON_TWO_CARDS | {"priority": 5})
    world.run(3)

    assert world.states(urgent) == ["running" if preemptible else "pending"]


def test_one_that_waits_can_be_stopped_or_made_smaller():
    world = one_node(3)
    _, stopped, smaller = world.submit(*[ON_TWO_CARDS] * 3)
    world.run()

    world.scheduler.stop(stopped)
    world.scheduler.restart(smaller, ELASTIC)
    world.run(3)

    assert world.states(stopped, smaller) == ["stopped", "running"]


def no_other_node():
    return one_node(), {"cpus": 4}


def no_more_quota():
    return one_node(2, quotas={"default": "16GiB"}), {"gpu_memory": "16GiB"}


def no_place_under_max_workers():
    types = (HEAD, worker_type("small", [16], cpus=4), worker_type("large", [80], price=5))
    return World(types, max_workers=1), {"gpu_memory": "40GiB"}


@pytest.mark.parametrize("tight_fleet", [no_other_node, no_more_quota, no_place_under_max_workers])
def test_a_large_action_that_waits_for_a_clusters_end_keeps_no_room_from_its_workers(tight_fleet):
    world, needs_all = tight_fleet()
    (head,) = world.submit(ELASTIC | {"gpu_memory": "1GiB"})
    world.run()
    (large,) = world.submit(needs_all)
    workers_of(world, head, 1)
    world.run(30)

    workers = workers_of(world, head, 2)
    world.run(5)
    assert running(world, workers) == workers

    world.finish(head)
    world.run(40)
    assert world.states(large) == ["running"]
