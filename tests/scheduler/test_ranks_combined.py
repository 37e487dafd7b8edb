"""`nodes: N` together with retries, `auto`, pipelines, a stop that discards, and a restored head."""

import pytest

from rayfleet.errors import Conflict
from rayfleet.storage.snapshots import Snapshot
from rayfleet_actors.head.store.references import References
from rigs.world import World

TRAIN = {"id": "train", "name": "ddp", "nodes": 2, "gpu_memory": "2GiB"}


def ranks_of(world, id):
    return [id, *(part["id"] for part in world.scheduler.action(id)["parts"])]


def start(world, **fields):
    (id,) = world.submit(TRAIN | fields)
    world.run()
    return ranks_of(world, id)


def process_of(world, id):
    return next((vm, key) for vm, key in world.processes() if key.action == id)


def ending(world, id):
    view = world.scheduler.action(id)
    return view["state"], view["reason_code"]


@pytest.mark.parametrize("outcome", ["exited", "timeout", "out_of_memory"])
def test_it_fails_if_a_rank_fails_in_the_very_report_in_which_rank_0_succeeds(world, outcome):
    first, second = start(world, gpu_memory=None)
    (report,) = world.submit({"after": first})

    world.exit(*process_of(world, second), 137, outcome=outcome)
    world.exit(*process_of(world, first), 0)
    world.run(10)

    assert ending(world, first) == ("failed", "group_member_failed")
    assert world.states(report) == ["stopped"]


def started_after_the_copy():
    """Start two ranks on two machines, of which the head's copy knows nothing."""
    world = World(fleet={"storage": "s3://bucket/fleet", "join_timeout": 30, "lost_node_timeout": 10})
    world.copy_store()
    return world, start(world, node="small")


def hear_last_of(world, id):
    vm, _ = process_of(world, id)
    vm.cut_off = True
    return vm


def test_a_restored_head_that_hears_of_rank_0s_success_first_waits_for_the_other_ranks():
    world, (first, second) = started_after_the_copy()
    world.exit(*process_of(world, first), 0)
    late = hear_last_of(world, second)

    world.lose_head()
    world.run(12)
    late.cut_off = False
    world.run(12)
    assert world.states(first, second) == ["running", "running"]

    world.finish(second)
    assert world.states(first, second) == ["succeeded", "succeeded"]


def test_a_restored_head_that_hears_of_a_ranks_failure_first_ends_the_other_ranks():
    world, (first, second) = started_after_the_copy()
    world.exit(*process_of(world, second), 3)
    late = hear_last_of(world, first)

    world.lose_head()
    world.run(12)
    late.cut_off = False
    world.run(12)

    assert ending(world, first) == ("failed", "group_member_failed")


@pytest.mark.parametrize("lost", [0, 1])
def test_ranks_of_which_some_were_lost_with_the_head_are_not_restarted_as_a_smaller_group(lost):
    world, ids = started_after_the_copy()
    world.destroy(process_of(world, ids.pop(lost))[0])
    world.lose_head()
    world.run(20)
    assert world.states(*ids) == ["failed"]

    with pytest.raises(Conflict, match=r"only 1 of its 2 ranks.*submit it again"):
        world.scheduler.restart(ids[0])


def test_the_ranks_share_the_actions_retries(world):
    first, second = start(world, retries=1)

    world.finish(second, 1)
    world.run(10)
    assert world.scheduler.state(first) == ("running", 2)

    world.finish(first, 1)
    world.run(10)
    assert world.scheduler.state(first) == ("failed", 2)


def test_all_ranks_grow_when_one_outgrows_an_automatic_size(world):
    ids = start(world, gpu_memory="auto", gpu_memory_guess="2GiB")

    world.finish(ids[1], 1, outcome="gpu_out_of_memory")
    world.run(10)

    assert [world.launch_of(id).slices[0]["memory_mib"] for id in ids] == [4096, 4096]


def test_a_stop_that_discards_outputs_keeps_no_node_for_any_rank(world):
    start(world)
    processes = world.processes()

    world.scheduler.stop("train", discard_outputs=True)
    world.run(1)

    assert [key in vm.discarded for vm, key in processes] == [True, True]


def test_a_ranks_name_means_the_rank_of_the_same_batch_and_not_that_of_an_earlier_run(world):
    earlier = start(world)

    again, reader = world.submit({"name": "ddp", "nodes": 2}, {"inputs": {"shard": "action:ddp-rank-1"}})

    assert ranks_of(world, again)[1] in world.scheduler.why(reader)
    assert earlier[1] not in world.scheduler.why(reader)


@pytest.mark.parametrize(("name", "rank"), [("ddp", 0), ("ddp-rank-1", 1)])
def test_every_rank_reads_an_earlier_run_that_has_the_actions_own_name(world, name, rank):
    earlier = start(world)
    with world.store.transaction():
        References(world.store).put_snapshot(earlier[rank], Snapshot("a" * 64, 1, 1, 1, 0.0, 1, final=True))

    (again,) = world.submit({"name": "ddp", "nodes": 2, "inputs": {"last": f"action:{name}"}})

    assert {world.scheduler.why(id) for id in ranks_of(world, again)} == {
        f"Waiting for {earlier[rank]} to succeed."
    }
