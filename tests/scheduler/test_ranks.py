"""`nodes: N` makes one submission a group, for which rank 0 speaks."""

import pytest

from rayfleet.errors import ActionTooLarge, InvalidInput, LimitExceeded
from rayfleet.storage.snapshots import Snapshot
from rayfleet_actors.head.store.references import References
from rigs.catalog import HEAD, worker_type
from rigs.world import World

TRAIN = {"id": "train", "name": "ddp", "nodes": 3, "gpu_memory": "2GiB"}


def ranks(world):
    return ["train", *(part["id"] for part in world.scheduler.action("train")["parts"])]


def started(**fields):
    world = World()
    assert world.submit(TRAIN | fields) == ["train"]
    world.run()
    return world, ranks(world)


def ending(world, id):
    view = world.scheduler.action(id)
    return view["state"], view["reason_code"]


def test_each_rank_gets_its_number_and_a_card_of_its_own():
    world, ids = started()

    launches = [world.launch_of(id) for id in ids]
    assert [(one.env["PET_NODE_RANK"], one.env["PET_NNODES"]) for one in launches] == [
        (rank, "3") for rank in "012"
    ]
    assert len({one.slices[0]["uuid"] for one in launches}) == 3
    assert [world.scheduler.id_of(name) for name in ("ddp", "ddp-rank-1", "ddp-rank-2")] == ids


def test_ranks_of_different_actions_share_cards_and_so_do_the_members_of_a_plain_group():
    world, _ = started(nodes=2)
    member = {"group": "g", "gpu_memory": "2GiB"}
    others = world.submit({"nodes": 2, "gpu_memory": "2GiB"}, member, member, member)
    world.run()

    assert set(world.states(*others)) == {"running"}
    assert sum(world.launched.values()) == 2


def test_the_same_submission_makes_one_group():
    world, ids = started()

    assert world.submit(TRAIN) == ["train"]
    assert [view["id"] for view in world.scheduler.actions()] == ids


@pytest.mark.parametrize("restarts_scheduler", [False, True])
def test_it_succeeds_and_lets_its_dependents_go_only_once_every_rank_has(restarts_scheduler):
    world, ids = started()
    (report,) = world.submit({"after": "ddp"})

    world.finish("train")
    world.finish(ids[1])
    if restarts_scheduler:
        world.restart_scheduler()
    world.run(400)
    assert world.states("train", report) == ["running", "pending"]

    world.finish(ids[2])
    assert world.states(*ids, report) == ["succeeded"] * 3 + ["running"]


@pytest.mark.parametrize("has_finished", [False, True])
def test_it_fails_with_the_cause_of_the_rank_that_failed(has_finished):
    world, ids = started()
    (report,) = world.submit({"after": "train"})
    if has_finished:
        world.finish("train")

    world.finish(ids[2], 3)
    world.run(10)

    assert [ending(world, id) for id in (*ids, report)] == [
        ("failed", "group_member_failed"),
        ("stopped", "group_member_failed"),
        ("failed", "command_failed"),
        ("stopped", "dependency_failed"),
    ]
    assert f"rank 2 ({ids[2]}) failed: exited with code 3" in world.scheduler.why("train")


def test_stopping_it_stops_every_rank():
    world, ids = started()

    world.scheduler.stop("train")
    world.run(3)

    assert world.states(*ids) == ["stopped"] * 3


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("has_ended", [False, True])
def test_a_restart_of_any_rank_changes_and_restarts_all(rank, has_ended):
    world, ids = started()
    if has_ended:
        world.scheduler.stop("train")
        world.run(3)

    world.scheduler.restart(ids[rank], {"gpu_memory": "4GiB"})
    world.run()

    launches = [world.launch_of(id) for id in ids]
    assert {(one.key.number, one.slices[0]["memory_mib"]) for one in launches} == {(2, 4096)}
    assert [one.spec.name for one in launches] == ["ddp", "ddp-rank-1", "ddp-rank-2"]
    with pytest.raises(InvalidInput, match="nodes: cannot change in a restart"):
        world.scheduler.restart("train", {"nodes": 2})


def test_every_rank_waits_for_what_the_action_is_after():
    world = World()
    world.submit({"id": "prepare"}, TRAIN | {"after": "prepare"})
    world.run()
    assert world.states(*ranks(world)) == ["pending"] * 3

    world.finish("prepare")
    world.run()

    assert world.states(*ranks(world)) == ["running"] * 3


def test_a_rank_resumes_from_its_own_outputs_or_else_from_those_of_rank_0():
    world, ids = started()
    with world.store.transaction():
        for id, tree in zip(ids, "ab", strict=False):
            References(world.store).put_snapshot(id, Snapshot(tree * 64, 1, 1, 1, 0.0, 1, final=True))

    (again,) = world.submit({"nodes": 3, "resume_from": "ddp"})

    view = world.scheduler.action(again)
    views = [view, *(world.scheduler.action(part["id"]) for part in view["parts"])]
    assert [each["saved"]["tree"][0] for each in views] == ["a", "b", "a"]


def test_the_bill_has_one_line_for_all_ranks():
    world, _ = started()

    lines = {line["key"]: line["dollars"] for line in world.scheduler.cost()["lines"]}

    assert lines.keys() == {"train", "idle"}
    assert world.scheduler.action("train")["cost"] == pytest.approx(lines["train"])


def test_ranks_in_containers_are_on_their_nodes_network_unless_told_otherwise():
    for given, network in (({}, "host"), ({"network": "bridge"}, "bridge")):
        world, ids = started(image="trainer", **given)

        assert {world.launch_of(id).spec.network for id in ids} == {network}


def test_ranks_can_be_restarted_without_their_image_and_with_one_again():
    world, ids = started(image="trainer")

    for image, network in ((None, "bridge"), ("trainer", "host")):
        world.scheduler.restart("train", {"image": image})
        world.run(1)
        for vm, key in world.processes():
            world.exit(vm, key, 143)
        world.run()

        specs = [world.launch_of(id).spec for id in ids]
        assert {(spec.image, spec.network) for spec in specs} == {(image, network)}


def test_a_word_may_name_the_rank():
    world, ids = started(command=["train", "--rank", "$(RAYFLEET_GROUP_RANK)"])

    assert world.states(*ids) == ["running"] * 3


def test_a_group_that_could_never_start_is_refused():
    world = World()
    with pytest.raises(ActionTooLarge, match=r"5 actions must run at once, on different cards.*holds 4"):
        world.submit(TRAIN | {"nodes": 5})
    with pytest.raises(InvalidInput, match="cannot go with group"):
        world.submit(TRAIN | {"group": "g"})
    with pytest.raises(LimitExceeded, match="each of `nodes` is one"):
        world.submit(*[{"nodes": 256}] * 500)
    assert world.scheduler.actions() == []


def test_ranks_that_the_cap_leaves_only_a_bad_type_wait_say_why_and_start_once_it_is_mended():
    types = (HEAD, worker_type("small", [16], 0.5), worker_type("big", [24], 2.0))
    world = World(types, fleet={"max_hourly_cost": 2.7})
    world.bad_types["small"] = "its disk is read-only"
    world.submit({"id": "train", "nodes": 2, "gpus": "all"})

    world.wait(800)
    view = world.scheduler.action("train")
    assert (view["state"], world.workers()) == ("pending", [])
    assert "type small cannot be launched" in view["reason"]

    world.bad_types.clear()
    world.wait(2000)
    assert world.states(*ranks(world)) == ["running"] * 2
