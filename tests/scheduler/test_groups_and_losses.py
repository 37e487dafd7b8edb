"""A loss is not a failure, neither of the action nor of its group, until there are too many."""

import random
from dataclasses import replace

import pytest

from rayfleet_actors.head.scheduler.health import Victim, roles_of
from rayfleet_actors.protocol.messages import AttemptKey
from rigs.catalog import HEAD, worker_type
from rigs.world import World


def place_of(world, id):
    return next(((vm, key) for vm, key in world.processes() if key.action == id), None)


def codes(world, id):
    return [attempt["reason_code"] for attempt in world.scheduler.action(id)["attempts"]]


def running_pair(**fields):
    """Start a group of two, on a node each."""
    world = World([HEAD, worker_type("gpu", [16], max_workers=3, spot=True)])
    ids = world.submit(*[{"group": "ring", "gpus": 1, **fields}] * 2)
    world.run()
    return world, ids


def drain(world, vm, key):
    vm.unkillable.add(key)  # it is slow to leave, as it saves
    world.scheduler.operate_node("drain", vm.id)


def give_notice(world, vm, key):
    vm.unkillable.add(key)
    vm.notice = "terminate"


def preempt(world, vm, key):
    vm.unkillable.add(key)
    world.shortages["gpu"] = "sold out"
    world.submit({"id": "urgent", "gpus": 1, "priority": 9})
    world.run(10)
    world.shortages.clear()


def restart(world, vm, key):
    vm.unkillable.add(key)
    world.scheduler.restart(key.action)


def destroy(world, vm, key):
    world.cloud_down_until = world.now + 40  # so nobody knows for a while
    world.destroy(vm)


def cut_off(world, vm, key):
    vm.cut_off = True
    vm.alive = False


def freeze_agent(world, vm, key):
    vm.agent_is_frozen = True


def delete_by_force(world, vm, key):
    world.scheduler.operate_node("delete", vm.id, force=True)


@pytest.mark.parametrize(
    "lose", [drain, give_notice, preempt, restart, destroy, cut_off, freeze_agent, delete_by_force]
)
def test_a_group_is_requeued_for_free_although_the_peer_of_a_lost_member_exits_first(lose):
    world, (lost, peer) = running_pair(preemptible=True)
    vm, key = place_of(world, lost)
    peers_vm, peers_key = place_of(world, peer)

    lose(world, vm, key)
    peers_vm.end(peers_key, "exited", 1)
    world.run(15)
    vm.unkillable.clear()
    world.wait(400)

    assert [world.scheduler.state(id) for id in (lost, peer)] == [("running", 2)] * 2


@pytest.mark.parametrize("outcome", ["lost", "node_fault", "gpu_lost"])
@pytest.mark.parametrize("saves_for", [0, 60])
def test_a_loss_that_the_agent_reports_a_moment_later_excuses_the_peer(outcome, saves_for):
    world, (lost, peer) = running_pair()
    vm, key = place_of(world, lost)

    world.exit(*place_of(world, peer), code=1)
    world.run(2)
    vm.note(replace(vm.statuses[key], outcome=outcome))
    world.run(saves_for)
    vm.end(key, outcome, None)
    world.run()

    assert [world.scheduler.state(id) for id in (lost, peer)] == [("running", 2)] * 2
    assert codes(world, peer)[0] == "group_restarted"


def test_a_members_own_failure_fails_the_group_within_seconds_and_the_first_is_blamed():
    world, (first, second) = running_pair()

    world.exit(*place_of(world, first), code=3)
    world.run(1)
    assert "waiting to hear from the rest of its group" in world.scheduler.why(first)
    world.exit(*place_of(world, second), code=1)
    world.run(5)

    views = [world.scheduler.action(id) for id in (first, second)]
    assert [(view["state"], view["reason_code"], view["exit_code"]) for view in views] == [
        ("failed", "command_failed", 3),
        ("stopped", "group_member_failed", 1),
    ]
    assert not any(vm.statuses for vm in world.workers())


def test_a_held_failure_outlives_a_restart_of_the_scheduler():
    world, ids = running_pair()
    world.exit(*place_of(world, ids[0]), code=3)
    world.run(2)

    world.restart_scheduler()
    world.run(10)

    assert world.states(*ids) == ["failed", "stopped"]


def test_the_peer_of_a_stopped_member_is_stopped_and_has_not_failed():
    world, (stopped, peer) = running_pair()
    peers_vm, peers_key = place_of(world, peer)

    world.scheduler.stop(stopped)
    peers_vm.end(peers_key, "exited", 1)
    world.run(5)

    assert (world.states(stopped, peer), codes(world, peer)) == (["stopped"] * 2, ["group_member_stopped"])


def test_the_peer_of_a_member_that_is_lost_for_good_has_not_failed_by_itself():
    world, (lost, peer) = running_pair(on_node_loss="fail")
    vm, _ = place_of(world, lost)
    peers_vm, peers_key = place_of(world, peer)

    world.destroy(vm)
    peers_vm.end(peers_key, "exited", 1)
    world.listen(peers_vm.id)
    world.now += 5
    world.listen(peers_vm.id)
    world.run(15)

    assert [world.scheduler.action(id)["reason_code"] for id in (lost, peer)] == [
        "node_lost",
        "group_member_failed",
    ]


def kill_node(world, vm):
    world.destroy(vm)


def kill_supervisor(world, vm):
    world.switch_off(vm)


def let_it_kill(world, kill, seconds, before=lambda: None):
    """Have the action `killer` strike whenever it runs, and count how often it does."""
    kills = 0
    for _ in range(seconds // 10):
        world.wait(10)
        if (place := place_of(world, "killer")) and world.states("killer") == ["running"]:
            before()
            kill(world, place[0])
            kills += 1
    return kills


@pytest.mark.parametrize("kill", [kill_node, kill_supervisor])
@pytest.mark.parametrize("fields", [{}, {"retries": 50}, {"keep_running": True}])
def test_an_action_that_kills_what_it_runs_on_fails_at_its_fifth_loss(world, kill, fields):
    world.submit({"id": "killer", **fields})

    kills = let_it_kill(world, kill, seconds=1000)

    assert (kills, world.scheduler.action("killer")["reason_code"]) == (5, "too_many_losses")
    assert "lost 5 times in a row" in world.scheduler.why("killer")
    assert world.workers() == []


def test_the_count_outlives_the_scheduler_and_a_restart_on_request_begins_it_anew(world):
    world.submit({"id": "killer"})
    assert let_it_kill(world, kill_node, 1000, before=world.restart_scheduler) == 5

    world.scheduler.restart("killer")
    assert let_it_kill(world, kill_node, 1000) == 5


def test_a_replica_that_kills_its_node_fails_too(world):
    world.submit({"id": "killer"}, service="chat")
    assert let_it_kill(world, kill_node, seconds=1000) == 5


@pytest.mark.parametrize("kill", [kill_node, kill_supervisor])
@pytest.mark.parametrize("gpus", [0, 1])
def test_a_group_with_a_member_that_kills_its_node_ends(world, kill, gpus):
    ids = world.submit(*({"id": id, "group": "g", "gpus": gpus} for id in ("a", "killer")))

    assert let_it_kill(world, kill, seconds=1500) == 5
    assert sorted(world.states(*ids)) in (["failed", "stopped"], ["failed", "failed"])


@pytest.mark.parametrize("kill", [kill_node, kill_supervisor])
@pytest.mark.parametrize("neighbours", [["a"], ["z"], list("abcxyz")])
def test_the_neighbours_that_are_lost_with_it_are_spared(kill, neighbours):
    world = World([HEAD, worker_type("only", max_workers=1)])
    world.submit(*({"id": id} for id in ("killer", *neighbours)))

    kills = let_it_kill(world, kill, seconds=8000)

    assert world.states("killer", *neighbours) == ["failed"] + ["running"] * len(neighbours)
    assert kills <= 12


def test_a_job_that_runs_for_hours_between_losses_goes_on_until_the_larger_bound():
    world = World(fleet={"max_losses": 2})
    world.submit({"id": "killer"})

    def work_for_an_hour():
        world.now += 3600

    assert let_it_kill(world, kill_node, 3000, before=work_for_an_hour) == 20
    assert world.scheduler.action("killer")["reason_code"] == "too_many_losses"


def test_losses_that_had_a_notice_are_not_counted():
    world = World([HEAD, worker_type("spot", spot=True)], fleet={"max_losses": 1})
    (id,) = world.submit({})
    for _ in range(12):
        world.run()
        vm, _ = place_of(world, id)
        vm.notice = "terminate"
        world.listen(vm.id)
        world.destroy(vm)

    world.run()
    assert world.scheduler.state(id) == ("running", 13)


@pytest.mark.parametrize("seed", range(20))
def test_a_killer_is_singled_out_before_the_larger_bound_and_no_neighbour_ever_is(seed):
    chance = random.Random(seed)
    losses = {f"action-{number}": chance.randint(0, 1) for number in range(chance.randint(2, 40))}
    killer = chance.choice(sorted(losses))
    present = set(losses)
    for _ in range(40):
        if killer not in present:
            present = set(losses)  # the others have run undisturbed until those that stood back returned
        for id in present:
            losses[id] += 1
        roles = roles_of([Victim(AttemptKey(id, 1), id, losses[id]) for id in present])
        suspects = [key.action for key, role in roles.items() if role == "suspect"]
        if suspects and losses[suspects[0]] >= 5:
            break
        present = set(losses) - {key.action for key, role in roles.items() if role == "stands_back"}

    assert suspects == [killer]
