"""A failed attempt that its agent keeps open."""

from dataclasses import replace

import pytest

from rayfleet_actors.protocol.messages import AttemptKey
from rayfleet_actors.protocol.workers import WantedWorker, WorkersWish

KEPT = {"gpu_memory": "10GiB", "keep_on_failure": "1h"}


def fail_and_keep(world, id, code=3, outcome="exited"):
    """Do as its agent does, and give that agent's machine."""
    ((vm, key),) = [(vm, key) for vm, key in world.processes() if key.action == id]
    vm.note(replace(vm.statuses[key], outcome=outcome, exit_code=code, kept_until=world.now + 3600))
    vm.unkillable.add(key)  # as the model would end it as stopped
    world.run(2)
    return vm


def end_if_told(world, vm):
    for key in [key for key in vm.unkillable if key in vm.processes and vm.processes[key].stopping]:
        vm.end(key, vm.statuses[key].outcome, vm.statuses[key].exit_code)
    world.run(5)


def started(world, *specs):
    ids = world.submit(*specs)
    world.run(20)
    assert set(world.states(*ids)) == {"running"}
    return ids


def ending_of(world, id):
    view = world.scheduler.action(id)
    return view["state"], view["attempt"], view["exit_code"], view["reason_code"], view["reason"]


FAILED = ("failed", 1, 3, "command_failed", "exited with code 3")


def test_it_holds_its_slice_and_says_how_it_failed_also_after_a_restart_of_the_scheduler(world):
    [id] = started(world, KEPT)
    vm = fail_and_keep(world, id)
    [waiting] = world.submit({"gpu_memory": "10GiB", "node": vm.id})
    world.restart_scheduler()
    assert world.scheduler.action(id)["kept_until"]
    world.run(5)

    view = world.scheduler.action(id)
    assert (view["state"], view["exit_code"], view["reason_code"]) == ("running", 3, "command_failed")
    assert "it failed: exited with code 3. It is kept, and billed, until" in world.scheduler.why(id)
    assert world.states(waiting) == ["pending"]


def give_spot_notice(world, vm, id):
    vm.notice = "reclaimed"


def preempt(world, vm, id):
    world.submit({"gpu_memory": "10GiB", "node": vm.id, "priority": 5})


@pytest.mark.parametrize(
    "trouble",
    [
        lambda world, vm, id: world.scheduler.stop(id),
        lambda world, vm, id: world.scheduler.operate_node("drain", vm.id),
        lambda world, vm, id: world.scheduler.shut_down(),
        give_spot_notice,
        preempt,
    ],
)
def test_nothing_waits_for_it_and_it_still_ends_with_its_own_failure(world, trouble):
    [id] = started(world, KEPT | {"preemptible": True})
    vm = fail_and_keep(world, id)

    trouble(world, vm, id)
    world.run(3)
    end_if_told(world, vm)

    assert ending_of(world, id) == FAILED


def test_the_loss_of_its_node_changes_nothing_about_its_failure(world):
    [id] = started(world, KEPT)
    world.destroy(fail_and_keep(world, id))
    world.run(30)

    assert ending_of(world, id) == FAILED
    assert world.scheduler.action(id)["attempts"][0]["lost"] is None


def test_only_the_last_attempt_is_kept(world):
    [id] = started(world, KEPT | {"retries": 1})
    end_if_told(world, fail_and_keep(world, id))
    assert (world.scheduler.state(id), world.scheduler.action(id)["kept_until"]) == (("running", 2), None)

    end_if_told(world, fail_and_keep(world, id))
    assert world.scheduler.state(id) == ("running", 2)
    assert world.scheduler.action(id)["kept_until"]


def test_one_that_has_outgrown_an_automatic_size_is_given_more_at_once(world):
    [id] = started(world, KEPT | {"gpu_memory": "auto", "gpu_memory_guess": "2GiB", "name": "train"})
    end_if_told(world, fail_and_keep(world, id, outcome="gpu_out_of_memory"))

    assert world.scheduler.state(id) == ("running", 2)


def test_a_restart_begins_a_new_attempt(world):
    [id] = started(world, KEPT)
    vm = fail_and_keep(world, id)
    world.scheduler.restart(id)
    world.run(2)
    end_if_told(world, vm)

    assert world.scheduler.state(id) == ("running", 2)


def test_its_group_and_its_dependents_are_left_alone_until_it_ends(world):
    first, second = started(world, *[KEPT | {"group": "pair", "gpu_memory": "2GiB"}] * 2)
    [dependent] = world.submit({"after": first})
    vm = fail_and_keep(world, first)
    world.run(10)
    assert world.states(first, second, dependent) == ["running", "running", "pending"]

    world.scheduler.stop(first)
    world.run(2)
    end_if_told(world, vm)

    assert world.states(first, second, dependent) == ["failed", "stopped", "stopped"]
    assert world.scheduler.action(second)["reason_code"] == "group_member_failed"


def test_a_failure_that_the_loss_of_a_peer_explains_starts_the_group_again(world):
    first, second = started(world, *[KEPT | {"group": "pair", "node": "small"}] * 2)
    vm = fail_and_keep(world, first)
    world.destroy(world.vms[world.scheduler.action(second)["node"]])
    world.run(30)
    end_if_told(world, vm)
    world.run(30)

    assert [world.scheduler.state(id) for id in (first, second)] == [("running", 2)] * 2


def test_the_workers_of_its_ray_cluster_are_stopped_at_the_failure(world):
    [id] = started(world, KEPT | {"ray": {"workers": "0-1", "gpu_memory": "1GiB"}})
    wish = WorkersWish("10.0.0.5:6380", [WantedWorker(1, apart=False)])
    [worker] = world.scheduler.set_workers(AttemptKey(id, 1), wish)
    world.run(20)
    assert world.states(worker.action) == ["running"]

    fail_and_keep(world, id)
    world.run(5)

    assert world.states(id, worker.action) == ["running", "stopped"]


@pytest.mark.parametrize(
    "end", [lambda scheduler, id: scheduler.stop(id), lambda scheduler, id: scheduler.shut_down()]
)
@pytest.mark.parametrize("is_the_first_to_end", [False, True])
def test_an_action_fails_with_a_rank_that_was_kept_however_it_is_stopped(world, end, is_the_first_to_end):
    [id] = started(world, KEPT | {"nodes": 2})
    rank = world.scheduler.id_of(f"{id}-rank-1")
    vm = fail_and_keep(world, rank)
    assert "Its rank 1 failed: exited with code 3. It is kept" in world.scheduler.why(id)

    end(world.scheduler, id)
    if is_the_first_to_end:
        vm.end(AttemptKey(rank, 1), exit_code=3)
        world.listen(vm.id)
    world.run(2)
    end_if_told(world, vm)

    state, _, _, code, reason = ending_of(world, id)
    assert (state, code) == ("failed", "group_member_failed")
    assert reason == f"rank 1 ({rank}) failed: exited with code 3"
