"""The workers of an action's own Ray cluster are actions that are part of its attempt."""

from dataclasses import replace

import pytest

from rayfleet.errors import ActionTooLarge, Conflict, InvalidInput, LimitExceeded, Unavailable
from rayfleet.protocol.wire import has_reached
from rayfleet_actors.head.scheduler.actions.worker_failures import MOST_FAILURES
from rayfleet_actors.head.store.families import ENDED_WORKERS_KEPT, members_of
from rayfleet_actors.protocol.messages import AttemptKey, Submitter
from rayfleet_actors.protocol.workers import WantedWorker, WorkerOf, WorkersWish
from rigs.catalog import HEAD, worker_type
from rigs.world import World

ADDRESS = "10.0.0.5:6380"
RAY = {"workers": "0-4", "gpu_memory": "3GiB", "cpus": 0.5}


def start(world, ray=RAY, **fields):
    world.submit({"id": "tune", "ray": ray, **fields})
    world.run()
    return world


def wish(world, *numbers, apart=False, attempt=1):
    wanted = [WantedWorker(number, apart) for number in numbers]
    return world.scheduler.set_workers(AttemptKey("tune", attempt), WorkersWish(ADDRESS, wanted))


def running(world, *numbers, **keywords):
    ids = [status.action for status in wish(world, *numbers, **keywords)]
    world.run()
    assert set(world.states(*ids)) == {"running"}
    return ids


def ending(world, id):
    view = world.scheduler.action(id)
    return view["state"], view["reason_code"]


def vm_of(world, id):
    return world.vms[world.scheduler.action(id)["node"]]


@pytest.fixture
def world():
    return start(World())


def test_a_worker_has_its_parents_program_and_none_of_its_duties():
    world = World()
    inherited = {
        "project": "research",
        "labels": {"sweep": "a"},
        "priority": 7,
        "code": "https://example.com/code.tar.gz",
        "inputs": {"corpus": "https://example.com/corpus.txt"},
        "requirements": ["ray[tune]"],
        "image": "trainer",
        "network": "host",
        "shm_size": "1GiB",
        "env": {"SEED": "1"},
        "gpu_ids": "index",
    }
    own = {"outputs": ["out"], "ports": ["8265"], "timeout": 9999, "retries": 3, "health_check": {"port": 80}}
    world.submit(
        {"id": "tune", "ray": RAY, **inherited, **own}, user="ann", submitter=Submitter("/a", "/bin")
    )
    world.run()

    (id,) = running(world, 1)

    launch, parents = world.launch_of(id), world.launch_of("tune")
    assert launch.worker_of == WorkerOf("tune", ADDRESS, 1)
    assert launch.spec.dump().items() >= inherited.items()
    assert launch.spec.dump().keys().isdisjoint([*own, "ray"])
    assert (launch.inputs, launch.submitter) == (parents.inputs, parents.submitter)
    assert ([piece["memory_mib"] for piece in launch.slices], launch.cpus) == ([3072], 0.5)
    view = world.scheduler.action(id)
    assert (view["user"], view["parent"], view["role"]) == ("ann", "tune", "worker 1")


def test_a_wish_is_granted_once_however_often_it_is_stated(world):
    first = running(world, 1, 2)
    world.restart_scheduler()
    events = world.scheduler.last_event()

    assert [(status.action, status.state) for status in wish(world, 1, 2)] == [
        (id, "running") for id in first
    ]
    assert world.scheduler.last_event() == events


def test_workers_that_are_no_longer_named_are_stopped(world):
    first, second = running(world, 1, 2)

    wish(world, 2)
    world.run(3)

    assert ending(world, first) == ("stopped", "worker_retired")
    assert world.states(second) == ["running"]


def test_a_wish_is_held_to_the_upper_bound_but_may_name_ended_workers(world):
    with pytest.raises(LimitExceeded, match=r"5 workers, but ray\.workers is 0-4"):
        wish(world, 1, 2, 3, 4, 5)
    first, *_ = running(world, 1, 2, 3, 4)
    world.finish(first, 1)

    assert [status.state for status in wish(world, 1, 2, 3, 4, 5)][::4] == ["failed", "starting"]


def test_only_the_present_attempt_of_an_action_with_ray_gets_workers(world):
    world.submit({"id": "plain"})
    world.run()
    with pytest.raises(Conflict, match="is over"):
        wish(world, 1, attempt=2)
    with pytest.raises(Conflict, match="no Ray cluster"):
        world.scheduler.set_workers(AttemptKey("plain", 1), WorkersWish(ADDRESS, [WantedWorker(1)]))
    with pytest.raises(InvalidInput, match="a number of its own"):
        wish(world, 1, 1)


def test_nothing_is_rented_for_an_attempt_that_is_being_stopped(world):
    world.scheduler.stop("tune")

    wish(world, 1)

    assert world.scheduler.action("tune")["parts"] == []


def test_nothing_is_rented_for_a_failed_attempt_that_is_kept_open(world):
    (first,) = running(world, 1)
    vm = vm_of(world, "tune")
    status = vm.statuses[AttemptKey("tune", 1)]
    vm.note(replace(status, outcome="exited", exit_code=1, kept_until=world.now + 3600))
    world.run(3)

    wish(world, 2)

    assert [part["id"] for part in world.scheduler.action("tune")["parts"]] == [first]
    assert ending(world, first) == ("stopped", "parent_ended")


def test_the_token_is_one_attempts_alone_and_outlives_the_scheduler(world):
    def token(id):
        return world.launch_of(id).secrets["RAY_AUTH_TOKEN"]

    world.submit({"id": "other", "ray": RAY}, {"id": "plain"})
    world.restart_scheduler()
    (worker,) = running(world, 1)
    first = token("tune")

    assert token(worker) == first != token("other")
    assert world.launch_of("plain").secrets == {}
    world.scheduler.restart("tune")
    world.run()
    assert token("tune") != first


ENDINGS = {
    "success": lambda world: world.finish("tune"),
    "failure": lambda world: world.finish("tune", 1),
    "stop": lambda world: world.scheduler.stop("tune"),
    "restart": lambda world: world.scheduler.restart("tune", {"ray": None}),
    "lost node": lambda world: world.destroy(vm_of(world, "tune")),
    "spot notice": lambda world: setattr(vm_of(world, "tune"), "notice", "in two minutes"),
}


@pytest.mark.parametrize("end", ENDINGS.values(), ids=ENDINGS)
@pytest.mark.parametrize("restarts_scheduler", [False, True])
def test_all_workers_end_with_their_parents_attempt(end, restarts_scheduler):
    world = start(World(max_workers=2), {"workers": "0-4", "gpu_memory": "20GiB"}, node="small")
    workers = running(world, 1, 2)
    waiting = wish(world, 1, 2, 3)[-1].action

    end(world)
    if restarts_scheduler:
        world.restart_scheduler()
    world.run(30)

    assert {ending(world, id) for id in [*workers, waiting]} == {("stopped", "parent_ended")}
    assert {key.action for _, key in world.processes()} <= {"tune"}


def test_down_stops_the_workers_too(world):
    (worker,) = running(world, 1)

    world.scheduler.shut_down()
    world.run(3)

    assert ending(world, worker) == ("stopped", "cluster_shut_down")


def restored_without_its_workers():
    world = World(fleet={"storage": "s3://bucket/prefix"})
    world.copy_store()
    start(world, {"workers": "0-4", "gpu_memory": "20GiB"}, node="small")
    workers = running(world, 1, 2)
    world.lose_head()
    return world, workers


def test_a_restored_head_adopts_the_workers_that_its_copy_lacks():
    world, workers = restored_without_its_workers()
    with pytest.raises(Unavailable):
        wish(world, 1, 2)

    world.run(30)

    assert [(status.action, status.state) for status in wish(world, 1, 2)] == [
        (id, "running") for id in workers
    ]
    assert set(world.starts.values()) == {1}


def test_a_restored_head_stops_the_workers_of_a_parent_that_it_never_hears_of():
    world, workers = restored_without_its_workers()
    world.destroy(next(vm for vm, key in world.processes() if key.action == "tune"))

    world.run(40)

    assert {ending(world, id) for id in workers} == {("stopped", "parent_ended")}


def test_a_lost_or_preempted_worker_stays_ended():
    world = start(
        World(max_workers=2), {"workers": "0-4", "gpu_memory": "20GiB"}, preemptible=True, node="small"
    )
    first, second = running(world, 1, 2)

    world.submit({"gpu_memory": "20GiB", "priority": 5})
    world.run()
    world.destroy(vm_of(world, first))
    world.run()

    assert {ending(world, first), ending(world, second)} == {
        ("stopped", "preempted"),
        ("failed", "node_lost"),
    }


def test_workers_that_keep_failing_are_paused_and_then_fail_their_parent(world):
    waits = []
    for round in range(MOST_FAILURES):
        numbers = (2 * round, 2 * round + 1)  # those that fail together count once
        waits.append(wish(world, *numbers)[0].reason)
        world.run(25)
        for id in running(world, *numbers):
            vm_of(world, id).end(AttemptKey(id, 1), exit_code=1, reason="No module named 'ray'")
        world.run(3)

    assert waits[:2] == [None, None]
    assert all("Trying again in" in wait and "No module named 'ray'" in wait for wait in waits[3:])
    assert ending(world, "tune") == ("failed", "workers_failed")
    assert "5 times in a row (last: worker 8 ended: No module named 'ray')" in world.scheduler.why("tune")


def test_a_worker_that_has_done_its_work_clears_the_count(world):
    for number in range(0, 4 * MOST_FAILURES, 2):
        failing, _ = running(world, number, number + 1)
        world.finish(failing, 1)

    assert world.states("tune") == ["running"]


@pytest.mark.parametrize("has_notice", [True, False])
def test_losses_of_spot_nodes_do_not_count(has_notice):
    types = (HEAD, worker_type("cpu"), worker_type("spot", [16], spot=True, max_workers=3))
    world = start(World(types, max_workers=4), RAY | {"spot": True}, spot=False)
    for number in range(MOST_FAILURES + 1):
        (worker,) = running(world, number)
        vm = vm_of(world, worker)
        if has_notice:
            vm.notice = "in two minutes"
            world.run(3)
        world.vms.pop(vm.id, None)
        world.run(10)

    assert world.states("tune") == ["running"]


def test_workers_that_are_apart_share_no_card_with_any_other_of_their_cluster():
    world = start(World())

    running(world, 1, 2)
    wanted = [WantedWorker(1), WantedWorker(2), WantedWorker(3, apart=True), WantedWorker(4, apart=True)]
    statuses = world.scheduler.set_workers(AttemptKey("tune", 1), WorkersWish(ADDRESS, wanted))
    world.restart_scheduler()
    world.run()

    cards = [world.launch_of(status.action).slices[0]["uuid"] for status in statuses]
    assert cards[0] == cards[1]
    assert len(set(cards)) == 3


def test_why_says_what_the_workers_wait_for():
    world = start(World(fleet={"quotas": {"default": "7GiB"}}))

    wish(world, 1, 2, 3)
    world.run()

    why = world.scheduler.why("tune")
    assert "has 2 workers running, and 1 waiting. For worker 3: It is held by the quota" in why


def test_why_says_when_a_worker_lacks_a_card_of_its_own():
    world = start(World((HEAD, worker_type("one", [16], max_workers=1))))

    wish(world, 1, 2, apart=True)
    world.run()

    assert "may not share a card" in world.scheduler.why("tune")
    assert "max_workers" in world.scheduler.why("tune")


def test_the_bill_counts_workers_as_part_of_their_parent(world):
    before = world.scheduler.action("tune")["cost"]
    (worker,) = running(world, 1)
    world.wait(600)

    lines = {line["key"]: line["dollars"] for line in world.scheduler.cost()["lines"]}
    own_cost = world.scheduler.action(worker)["cost"]
    assert lines.keys() == {"tune", "idle"}
    assert world.scheduler.action("tune")["cost"] == pytest.approx(lines["tune"])
    assert 0 < own_cost < lines["tune"] - before


def test_a_long_run_keeps_few_ended_workers_and_all_their_cost(world):
    for number in range(0, ENDED_WORKERS_KEPT + 40, 4):
        wish(world, *range(number, number + 4))
        world.run(2)
    wish(world)
    world.wait(700, stride=100)
    cost, bill = world.scheduler.action("tune")["cost"], world.scheduler.cost()

    assert len(world.scheduler.prune().actions) == 40

    assert len(world.scheduler.actions()) == 1 + ENDED_WORKERS_KEPT
    assert len(world.scheduler.action("tune")["parts"]) == 20
    assert world.scheduler.action("tune")["cost"] == pytest.approx(cost)
    assert world.scheduler.cost()["lines"][0]["dollars"] == pytest.approx(bill["lines"][0]["dollars"])


def test_workers_leave_the_history_with_their_parent_and_push_no_other_action_out():
    world = start(World(fleet={"retention": {"actions": 2}}))
    (other,) = world.submit({})
    running(world, 1, 2, 3)
    world.finish(other)
    world.finish("tune")
    world.wait(700, stride=100)

    assert world.scheduler.prune().actions == []
    world.now += 10**8
    world.scheduler.prune()
    assert world.scheduler.actions() == []


def test_the_log_of_a_cluster_is_that_of_its_head_and_its_workers(world):
    workers = running(world, 1, 7)

    for id in ("tune", *workers):
        assert [member.role for member in members_of(world.store, id)] == ["head", "worker 1", "worker 7"]


def test_a_wait_for_the_parent_lasts_until_its_workers_have_ended(world):
    (worker,) = running(world, 1)
    vm = vm_of(world, worker)
    vm.unkillable.add(AttemptKey(worker, 1))

    world.finish("tune")
    assert not has_reached(world.scheduler.action("tune"), "ended")

    vm.unkillable.clear()
    world.run(2)
    assert has_reached(world.scheduler.action("tune"), "ended")


def test_a_worker_cannot_be_restarted(world):
    (worker,) = running(world, 1)

    with pytest.raises(Conflict, match="rayfleet restart tune"):
        world.scheduler.restart(worker)


def test_a_dry_run_includes_the_least_workers():
    spec = {"command": "tune", "ray": {"workers": "2-8", "gpu_memory": "20GiB"}}

    trial = World().scheduler.dry_run([spec])

    assert trial["launches"] == {"big": 1}
    assert len(trial["waiting"]) == 3


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"ray": RAY | {"gpu_memory": "80GiB"}}, "no worker could run. gpu_memory is 80GiB"),
        ({"ray": {"workers": 3, "gpu_memory": "20GiB"}}, "the action and 3 workers could not run together"),
        ({"ray": RAY | {"workers": 5, "share_cards": False}}, "on different cards"),
        ({"ray": RAY, "nodes": 2}, "cannot go with nodes"),
        ({"ray": RAY, "group": "g"}, "cannot go with group"),
        ({"ray": RAY, "env": {"RAY_AUTH_TOKEN": "mine"}}, "a token of its own"),
    ],
)
def test_a_cluster_that_could_never_work_is_refused(fields, complaint):
    with pytest.raises((InvalidInput, ActionTooLarge), match=complaint):
        World().submit(fields)


def test_a_lease_takes_no_ray():
    with pytest.raises(InvalidInput, match="does not apply to a lease"):
        World().scheduler.submit([{"ray": RAY}], lease=True)
