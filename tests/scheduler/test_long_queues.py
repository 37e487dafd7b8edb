"""What the short cuts for long queues must not change: sizes, dependencies, answers, and recovery."""

import random
from contextlib import suppress

import pytest

from rayfleet.errors import Conflict, FleetError, InvalidInput, StoreError
from rayfleet.planning.steps import finish
from rayfleet_actors.head.scheduler.actions.intake import Origin
from rayfleet_actors.protocol.messages import Submitter
from rigs.catalog import HEAD, worker_type
from rigs.simulation import FailingDisk
from rigs.world import World

TRIAL = {"name": "trial", "gpu_memory": "auto"}
MAPS = [{"id": f"map-{number}", "name": "map"} for number in range(4)]


@pytest.fixture
def world():
    return World([HEAD, worker_type("only", [16], max_workers=1)])


def test_every_action_of_a_long_sweep_starts_in_order_with_the_latest_size(world):
    ids = world.submit(*[TRIAL] * 30)
    world.run()
    world.finish(ids[0], peak={"card_memory_mib": 3000})
    assert world.states(*ids[1:6]) == [*["running"] * 4, "pending"]
    for id in ids[1:5]:
        world.finish(id, peak={"card_memory_mib": 6000})

    for id in ids[5:20]:
        assert (world.launch_of(id).spec.gpu_memory, world.launch_of(id).cpus) == (6912, 0.25)
        world.finish(id, peak={"card_memory_mib": 6000})


def test_those_after_a_shared_name_wait_for_all_of_it_through_a_restart_of_the_scheduler(world):
    world.submit(*MAPS, {"id": "reduce", "after": ["map"]})
    world.run()
    assert world.scheduler.why("reduce") == "Waiting for map-0, map-1, map-2 and 1 more to succeed."
    world.finish("map-1")
    world.restart_scheduler()
    world.run()
    world.finish("map-0")
    assert world.scheduler.why("reduce") == "Waiting for map-2, map-3 to succeed."

    world.finish("map-2")
    world.finish("map-3")

    assert world.states("reduce") == ["running"]


def test_restarting_one_of_a_shared_name_holds_back_those_that_have_not_started(world):
    world.submit({"gpus": 1}, *MAPS, {"id": "reduce", "after": ["map"], "gpus": 1})
    world.run()
    for each in MAPS:
        world.finish(each["id"])

    world.scheduler.restart("map-2")

    assert world.scheduler.why("reduce") == "Waiting for map-2 to succeed."


def test_what_a_shared_name_has_stopped_restarts_with_the_last_of_its_failures(world):
    world.submit(*MAPS, {"id": "reduce", "after": ["map"]})
    world.run()
    world.finish("map-1", code=1)
    world.finish("map-2", code=1)
    assert world.scheduler.action("reduce")["reason"] == "map-1, which it depends on, failed"

    assert world.scheduler.restart("map-1", downstream=True) == ["map-1"]
    assert world.scheduler.restart("map-2", downstream=True) == ["map-2", "reduce"]


def test_a_circle_through_a_shared_name_is_refused(world):
    with pytest.raises(InvalidInput, match=r"for ever: (map -> reduce -> map|reduce -> map -> reduce);"):
        world.submit(
            {"name": "map"}, {"name": "map", "after": ["reduce"]}, {"name": "reduce", "after": ["map"]}
        )


def overtaken_by(world, specs, other):
    """Submit in steps, and call `other` just before the last."""
    origin = Origin(None, Submitter())
    steps = world.scheduler.submit_in_steps(specs, origin)
    for _ in range(len(specs) + 1):
        next(steps)
    other()
    return finish(steps)


def test_a_batch_that_is_sent_twice_at_once_is_stored_once(world):
    specs = [{"id": f"job-{number}", "command": "work"} for number in range(20)]

    ids = overtaken_by(world, specs, lambda: world.scheduler.submit(specs))

    assert ids == [view["id"] for view in world.scheduler.actions()]


def test_a_batch_is_refused_whole_if_one_of_its_ids_is_taken_while_it_is_checked(world):
    specs = [{"id": f"job-{number}", "command": "work"} for number in range(20)]

    with pytest.raises(Conflict, match="job-3"):
        overtaken_by(world, specs, lambda: world.submit({"id": "job-3", "cpus": 2}))

    assert len(world.scheduler.actions()) == 1


@pytest.mark.parametrize("pauses", range(1, 12, 2))
def test_the_bill_is_that_of_its_beginning_whatever_ends_meanwhile(world, pauses, monkeypatch):
    monkeypatch.setattr("rayfleet_actors.head.store.billing._PAGE", 1)
    monkeypatch.setattr("rayfleet.planning.pricing.cost._AT_A_TIME", 1)
    ids = world.submit(*[{}] * 5)
    world.run()
    world.finish(ids[0])
    expected = {line["key"]: line["dollars"] for line in world.scheduler.cost()["lines"]}
    steps = world.scheduler.cost_in_steps("action", None)
    for _ in range(pauses):
        next(steps)

    world.finish(ids[1])
    world.finish(ids[4])

    assert {line["key"]: line["dollars"] for line in finish(steps)["lines"]} == pytest.approx(expected)


def test_a_dry_run_changes_nothing_although_nodes_come_and_go_meanwhile():
    world = World()
    ids = world.submit(*[{"gpu_memory": "8GiB", "preemptible": True}] * 4)
    world.run()
    urgent = [{"command": "work", "gpus": 1, "priority": 5}] * 4

    for _ in world.scheduler.dry_run_in_steps(urgent, {}, None):
        if world.states(ids[0]) == ["running"]:
            world.finish(ids[0])
        world.run(5)

    assert [world.scheduler.state(id) for id in ids[1:]] == [("running", 1)] * 3


def random_batch(dice, number):
    sources = [{**TRIAL, "retries": 1}] * dice.randrange(2, 14)
    followers = [{"after": ["trial"], "priority": dice.randrange(2)}] * dice.randrange(3)
    group = [{"group": f"pair-{number}", "gpu_memory": "2GiB", "after": ["trial"]}] * dice.choice([0, 2])
    return [*sources, *followers, *group, {"gpu_memory": "4GiB", "preemptible": True}]


def do_something(world, dice, number):
    ids = [view["id"] for view in world.scheduler.actions()]
    move = dice.random()
    if move < 0.1 or not ids:
        world.submit(*random_batch(dice, number))
    elif move < 0.15:
        world.scheduler.stop(dice.choice(ids))
    elif move < 0.3:
        world.scheduler.restart(dice.choice(ids), downstream=True)
    elif running := world.processes():
        vm, key = dice.choice(running)
        world.exit(vm, key, int(dice.random() < 0.1), peak={"card_memory_mib": dice.randrange(500, 5000)})
        world.listen(vm.id)


def memory_of(scheduler):
    parts = scheduler._parts
    views = {view["id"]: view for view in scheduler.actions()}
    return {
        "records": {
            id: (action.state, action.number, action.dump()) for id, action in parts.actions.live.items()
        },
        "needs": {id: parts.queue.planned_need(id) for id in parts.queue.planned},
        "queued": [id for id in views if parts.books.planner.explain(id, 0).code != "not_queued"],
        "blocked": {
            id: view["reason"].count(",") for id, view in views.items() if view["reason_code"] == "dependency"
        },
        "booked": {id: parts.books.planner.booked(id).need for id in views if parts.books.planner.booked(id)},
        "placed": {node: set(contact.actions) for node, contact in parts.books.contacts.items()},
    }


@pytest.mark.parametrize("seed", range(3))
def test_after_a_failed_write_memory_is_what_a_new_scheduler_would_load(world, seed):
    dice = random.Random(seed)
    world.store.db = disk = FailingDisk(world.store.db)
    failures = 0
    for number in range(50):
        disk.writes_left = dice.choice([None, dice.randrange(1, 16)])
        try:
            do_something(world, dice, number)
        except StoreError:
            failures += 1
            assert memory_of(world.scheduler) == memory_of(world.new_scheduler(code=None))
        disk.writes_left = None
        world.run(2)

    assert failures > 2


def test_on_a_full_disk_a_flood_of_requests_does_not_rebuild_the_scheduler_each_time(world, monkeypatch):
    scheduler = world.scheduler
    build = scheduler._build
    builds = []

    def slowly(earlier):
        builds.append(world.now)
        world.now += 1
        return build(earlier)

    monkeypatch.setattr(scheduler, "_build", slowly)
    world.store.db = disk = FailingDisk(world.store.db)
    for _ in range(10):
        disk.writes_left = 1
        with suppress(FleetError):
            world.submit({})

    assert len(builds) == 1
    assert world.states(*world.submit({})) == ["pending"]


def test_a_name_that_is_shared_anew_by_the_ids_of_pruned_actions_is_waited_for_anew(world):
    world.submit(*MAPS, {"id": "first", "after": ["map"], "gpus": 1}, {"gpus": 1})
    world.run()
    for each in MAPS:
        world.finish(each["id"])
    world.now += world.config.settings.retention.age + 1
    assert len(world.scheduler.prune().actions) == len(MAPS)
    for vm in world.vms.values():
        vm.forgotten.clear()

    world.submit(*MAPS, {"id": "second", "after": ["map"]})

    assert world.scheduler.action("second")["reason_code"] == "dependency"
    world.scheduler.stop("first")
    world.run()
    for each in MAPS:
        world.finish(each["id"])
    assert world.states("second") == ["running"]
