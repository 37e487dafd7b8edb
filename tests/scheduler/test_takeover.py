"""A head that is restored from an older copy takes over what its workers know."""

from dataclasses import replace

import pytest

from rayfleet.errors import NotFound
from rayfleet_actors.head.artifacts.logs import Logs
from rayfleet_actors.protocol.messages import AttemptKey, LogChunk
from rigs.world import World

SLICE = {"gpu_memory": "4GiB"}


@pytest.fixture
def world():
    world = World(fleet={"storage": "s3://team/fleet", "join_timeout": 100})
    world.run(1)
    world.copy_store()
    return world


def state(world, id):
    return world.scheduler.state(id)


def test_an_action_and_a_node_that_the_copy_never_heard_of_are_adopted(world):
    (id,) = world.submit({**SLICE, "name": "late", "labels": {"run": "7"}}, user="ada")
    world.run()
    before = world.scheduler.action(id)

    world.lose_head()
    with pytest.raises(NotFound):
        world.scheduler.action(id)
    world.run()

    after = world.scheduler.action("late")
    for field in ("id", "state", "attempt", "node", "gpus", "user", "labels", "spec", "submitted_at"):
        assert after[field] == before[field]
    assert world.starts.total() == 1
    world.finish(id)
    assert state(world, id) == ("succeeded", 1)


def test_an_adopted_action_holds_its_slice(world):
    (first,) = world.submit({"gpu_memory": "12GiB"})
    world.run()
    world.lose_head()
    (second,) = world.submit({"gpu_memory": "12GiB"})
    world.run(40)

    assert world.launch_of(first).slices[0]["uuid"] != world.launch_of(second).slices[0]["uuid"]


def test_what_the_copy_shows_as_waiting_is_not_started_a_second_time(world):
    (id,) = world.submit(SLICE)
    world.copy_store()
    world.run()
    (vm,) = world.workers()
    vm.cut_off = True

    world.lose_head()
    world.run(30)
    view = world.scheduler.action(id)
    assert view["reason_code"] == "taking_over" and vm.id in view["reason"]

    vm.cut_off = False
    world.run()
    assert state(world, id) == ("running", 1)
    assert world.starts.total() == 1 and world.launched.total() == 1


def running_but_shown_as_waiting(world):
    (id,) = world.submit(SLICE)
    world.copy_store()
    world.run()
    world.lose_head()
    return id


@pytest.mark.parametrize("is_lost_again", [False, True])
def test_a_stop_of_what_only_seems_to_wait_reaches_its_attempt(world, is_lost_again):
    id = running_but_shown_as_waiting(world)
    world.scheduler.stop(id)
    if is_lost_again:
        world.copy_store()
        world.now += 1
        world.lose_head()
    world.run()

    view = world.scheduler.action(id)
    assert (view["state"], view["reason_code"]) == ("stopped", "stop_requested")
    assert [attempt["exit_code"] for attempt in view["attempts"]] == [143]


def test_a_restart_of_what_only_seemed_to_wait_follows_the_end_of_its_attempt(world):
    id = running_but_shown_as_waiting(world)
    world.scheduler.stop(id)
    world.scheduler.restart(id, {"command": "other"})
    world.run()

    assert state(world, id) == ("running", 2)
    assert world.scheduler.action(id)["attempts"][0]["exit_code"] == 143
    assert world.launch_of(id).spec.command == "other"


def test_the_takeover_outlasts_a_restart_of_the_scheduler_but_not_join_timeout(world):
    world.submit(SLICE)
    world.run()
    world.workers()[0].cut_off = True
    world.lose_head()
    world.restart_scheduler()
    world.run(50)
    assert world.scheduler.is_taking_over

    world.run(60)
    assert not world.scheduler.is_taking_over


def test_what_a_silent_worker_may_run_waits_until_the_cloud_has_ended_that_worker(world):
    id = running_but_shown_as_waiting(world)
    (vm,) = world.workers()
    vm.cut_off = True
    world.run(90)
    world.cloud_down_until = world.now + 60
    world.run(50)
    assert vm.processes and world.scheduler.action(id)["reason_code"] == "taking_over"

    world.run(40)
    assert vm.id not in world.vms and state(world, id)[0] == "running"


def test_a_worker_that_has_rejoined_gets_all_of_join_timeout_for_its_agent_to_answer():
    world = World(fleet={"storage": "s3://team/fleet", "join_timeout": 600})
    id = running_but_shown_as_waiting(world)
    world.listen = lambda node: None
    world.run(300)
    del world.listen
    world.run()

    assert state(world, id) == ("running", 1) and world.starts.total() == 1


def test_a_worker_whose_agent_is_frozen_is_gone_before_what_it_may_run_starts_again(world):
    world.submit(SLICE)
    world.run()
    (worker,) = world.workers()
    (uncopied,) = world.submit({**SLICE, "gpu_memory": "13GiB"})
    world.copy_store()
    world.scheduler.restart(uncopied, {"gpu_memory": "4GiB"})
    world.run(2)
    assert len(worker.processes) == 2

    worker.agent_is_frozen = True
    world.lose_head()
    for _ in range(60):
        world.wait(10)
        assert [key.action for _, key in world.processes()].count(uncopied) <= 1

    assert worker not in world.workers()
    assert state(world, uncopied)[0] == "running"


def test_the_number_of_an_attempt_that_was_stopped_before_its_launch_is_not_used_again(world):
    first, id = world.submit({**SLICE, "id": "first"}, {**SLICE, "after": "first"})
    world.run()
    (vm,) = world.workers()
    world.copy_store()
    vm.end(AttemptKey(id, 1), "stopped", None)
    world.lose_head()
    world.run()
    world.finish(first)

    assert state(world, id) == ("running", 2)


def test_an_unknown_worker_is_not_ended_as_idle_while_the_cloud_gives_no_listing(world):
    (id,) = world.submit(SLICE)
    world.run()
    world.lose_head()
    world.cloud_down_until = world.now + 40
    world.run(60)

    assert state(world, id) == ("running", 1) and world.starts.total() == 1


def test_an_attempt_that_ended_unheard_of_is_recorded_with_its_result(world):
    (id,) = world.submit(SLICE)
    world.run()
    world.lose_head()
    world.exit(*world.processes()[0], code=3)
    world.run()

    assert state(world, id) == ("failed", 1)
    assert world.scheduler.action(id)["exit_code"] == 3


def test_a_later_attempt_replaces_the_one_in_the_copy(world):
    (id,) = world.submit(SLICE)
    world.run()
    world.copy_store()
    world.destroy(world.workers()[0])
    world.run(40)
    assert state(world, id) == ("running", 2)

    world.lose_head()
    world.run()
    assert state(world, id) == ("running", 2)
    assert world.starts.total() == 2


def test_a_group_that_lost_a_member_with_the_head_does_not_wait_for_it_for_ever(world):
    ids = world.submit(*[{"gpu_memory": "12GiB", "group": "ring", "node": "small"}] * 2)
    world.run()
    world.destroy(world.workers()[0])
    ((_, survivor),) = world.processes()

    world.lose_head()
    world.run()
    view = world.scheduler.action(survivor.action)
    assert survivor.action in ids
    assert view["state"] == "failed" and "submit the group again" in view["reason"]


def ring(**fields):
    return [{"id": id, "gpu_memory": "12GiB", "node": "small", **fields} for id in ("first", "second")]


@pytest.mark.parametrize("lost_nodes", [0, 1])
def test_a_group_that_is_submitted_again_to_the_new_head_stays_one_group(world, lost_nodes):
    ids = world.submit(*ring(group="ring"))
    world.run()
    for vm in world.workers()[:lost_nodes]:
        world.destroy(vm)

    world.lose_head()
    world.submit(*ring(group="ring"))
    world.run(40)
    assert world.states(*ids) == ["running", "running"]

    world.finish("first", 1)
    world.run(4)
    assert world.states(*ids) == ["failed", "stopped"]
    world.scheduler.restart("first")
    world.run(40)
    assert world.states(*ids) == ["running", "running"]


def test_an_adopted_group_stays_one_although_its_ids_were_given_to_lone_actions(world):
    ids = world.submit(*ring(group="ring"))
    world.run()

    world.lose_head()
    world.submit(*ring())
    world.run(40)
    assert world.states(*ids) == ["running", "running"]

    world.finish("first", 1)
    world.run(4)
    assert world.states(*ids) == ["failed", "stopped"]


def test_without_a_bucket_no_keepsake_is_sent():
    world = World()
    (id,) = world.submit(SLICE)
    world.run()
    assert world.launch_of(id).keepsake is None


def test_a_node_that_has_not_reported_is_not_taken_for_empty(world):
    (id,) = world.submit(SLICE)
    world.run()
    (vm,) = world.workers()
    world.lose_head()
    world.run(2)
    world.scheduler.operate_node("restart", vm.id)
    world.run(40)

    first_attempt = world.scheduler.action(id)["attempts"][0]
    assert (first_attempt["reason_code"], first_attempt["exit_code"]) == ("node_drained", 143)


def test_a_log_that_the_copy_lacks_is_taken_from_the_node_even_if_the_ending_is_known(world, tmp_path):
    world.logs = Logs(tmp_path, 2**20)
    (id,) = world.submit(SLICE)
    world.run()
    ((vm, key),) = world.processes()
    world.exit(vm, key)
    world.listen(vm.id)
    world.copy_store()

    def with_the_log(node, report, attaching):
        world.scheduler.hear(node, replace(report, logs=[LogChunk(key, 0, b"said")]), attaching)

    world.lose_head()
    while vm.id not in world.links:
        world.now += 1
        world.autoscale()
        world.tick()
        world.listen(vm.id, with_the_log)

    assert state(world, id) == ("succeeded", 1)
    assert world.logs.read(key, 0, 100) == (0, b"said")
