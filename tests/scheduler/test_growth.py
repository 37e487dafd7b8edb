"""The scheduler's work, counted at two sizes: it grows no faster than what is asked, and pauses often."""

from contextlib import suppress

import pytest

from rayfleet.errors import StoreError
from rayfleet_actors.head.scheduler.actions.intake import Origin
from rayfleet_actors.protocol.messages import Submitter
from rigs.catalog import HEAD, worker_type
from rigs.large_fleet import add_history
from rigs.work import longest_step, work_of
from rigs.world import World


def one_node():
    return World([HEAD, worker_type("only", [16], cpus=4, max_workers=1)])


def succeed(world, **more):
    vm, key = world.processes()[0]
    world.exit(vm, key, **more)
    world.listen(vm.id)
    world.send(vm.id)


def long_lived(pending=0, history=0):
    world = one_node()
    (like,) = world.submit({"name": "first", "labels": {"team": "a"}})
    world.run()
    world.finish(like)
    add_history(world.store, like, history, [("gone", "only")], until=world.now + 10**6)
    world.submit(*[{"gpus": 1}] * pending)
    world.run()
    world.store.write("DELETE FROM events")  # there are too few to fill a batch
    world.now += 10**6
    return world


@pytest.fixture(scope="module")
def small_and_large():
    return long_lived(pending=200, history=1100), long_lived(pending=800, history=4400)


IN_STEPS = {
    "cost": lambda scheduler: scheduler.cost_in_steps("action", None),
    "cost by label": lambda scheduler: scheduler.cost_in_steps("label:team", None),
    "ps by label": lambda scheduler: scheduler.actions_in_steps(labels={"team": "none"}),
    "ps by project": lambda scheduler: scheduler.actions_in_steps(["pending", "succeeded"], project="none"),
    "the page's search": lambda scheduler: scheduler.newest_actions(None, "nothing", 200),
    "dry run": lambda scheduler: scheduler.dry_run_in_steps([{"command": "work", "gpus": 1}], {}, None),
}


@pytest.mark.parametrize("answer", IN_STEPS)
def test_no_step_of_an_answer_grows_with_the_queue_or_the_history(small_and_large, answer):
    small, large = (longest_step(one.store, IN_STEPS[answer](one.scheduler)) for one in small_and_large)

    assert large < 1.5 * small


def fail_a_write(world):
    with suppress(StoreError), world.scheduler.atomically():
        world.submit({"gpus": 1})
        raise StoreError("The disk is full.")


AT_ONCE = {
    "counts": lambda world: world.scheduler.counts(),
    "prune": lambda world: world.scheduler.prune(),
    "dry run": lambda world: world.scheduler.dry_run([{"command": "work", "gpus": 1}]),
    "submit": lambda world: world.submit({"gpus": 1}),
    "tick": World.tick,
    "failed write": fail_a_write,
}


@pytest.mark.parametrize("call", AT_ONCE)
def test_a_call_does_not_grow_with_the_queue_or_the_history(small_and_large, call):
    small, large = (work_of(one.store, lambda one=one: AT_ONCE[call](one)) for one in small_and_large)

    assert large < 1.5 * small


def with_nodes(count):
    world = World([HEAD, worker_type("only", [16], max_workers=count)], max_workers=count)
    world.submit(*[{"gpus": 1}] * count)
    world.run(9)
    assert len(world.processes()) == count
    return world


def test_a_tick_is_linear_in_the_nodes_and_their_list_is_made_in_steps():
    small, large = with_nodes(10), with_nodes(60)

    assert work_of(large.store, large.tick) < 6 * work_of(small.store, small.tick)
    whole = work_of(large.store, large.scheduler.nodes)
    assert longest_step(large.store, large.scheduler.nodes_in_steps()) < whole / 5


def test_a_large_batch_is_checked_in_steps():
    world = one_node()
    steps = world.scheduler.submit_in_steps([{"command": "work"}] * 50, Origin(None, Submitter()))

    assert sum(world.scheduler.counts()["pending"] == 0 for _ in steps) >= 50
    assert world.scheduler.counts()["pending"] == 50


@pytest.mark.parametrize("grouped", [False, True])
def test_a_new_size_for_a_sweep_costs_the_same_however_many_wait(grouped):
    def work_of_a_higher_peak(count):
        world = one_node()
        trial = {"name": "trial", "gpu_memory": "auto", "gpu_memory_guess": "8GiB"}
        world.submit(trial, trial)
        world.submit(*({**trial, "group": f"pair-{n // 2}"} if grouped else trial for n in range(count)))
        world.run()
        return work_of(world.store, lambda: succeed(world, peak={"card_memory_mib": 3000}))

    assert work_of_a_higher_peak(400) < 1.2 * work_of_a_higher_peak(40)


def test_waiting_for_a_shared_name_is_linear_from_submission_to_restart():
    def work_and_bytes(count):
        world = one_node()

        def run_it_all():
            ids = world.submit(*[{"name": "map"}] * count, *[{"after": ["map"]}] * count)
            world.restart_scheduler()
            world.scheduler.actions()
            world.scheduler.stop(ids[0])
            assert len(world.scheduler.restart(ids[0], downstream=True)) == count + 1
            world.run(9)
            for _ in range(count):
                succeed(world)
            for id in ids[:count]:
                world.scheduler.restart(id)

        work = work_of(world.store, run_it_all)
        return work, world.store.rows("SELECT sum(length(record)) FROM actions")[0][0]

    small, large = work_and_bytes(25), work_and_bytes(100)

    assert large[0] < 4.4 * small[0]
    assert large[1] < 4.1 * small[1]
