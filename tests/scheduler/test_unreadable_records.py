"""One stored record that cannot be read costs one attempt, and never a node or the head."""

import json

import pytest

from rayfleet.errors import Conflict
from rayfleet.specs.action import ActionSpec
from rigs.catalog import HEAD, worker_type
from rigs.world import World

DAMAGE = ['{"cut', "[]", "{}", b"\xff\xfe", '{"number": "one", "state": 5, "gpus": {}}']
BAD_SPECS = ['{"cut', "[]", b"\xff\xfe", '{"gpus": {}}', '{"cpus": -4}', '{"gpu_memory": 0}']


@pytest.fixture
def world():
    """One card, filled by two actions, with a third that waits for room."""
    world = World([HEAD, worker_type("only", [16], max_workers=1)])
    world.submit(*({"id": id, "gpu_memory": "8GiB"} for id in ("hit", "beside", "waiting")))
    world.run()
    return world


def damage(world, sql, value):
    world.store.write(sql, (value,))
    world.restart_scheduler()


def run_without_overbooking(world, seconds=40):
    for _ in range(seconds):
        world.scheduler.actions()
        world.scheduler.nodes()
        world.scheduler.cost()
        world.run(1)
        assert len(world.processes()) <= 2


def assert_the_rest_is_untouched(world):
    assert world.scheduler.state("beside") == ("running", 1)
    assert [node["state"] for node in world.scheduler.nodes() if not node["head"]] == ["ready"]
    assert world.launched.total() == 1
    assert max(world.starts.values()) == 1


def ending(world, id):
    view = world.scheduler.action(id)
    return view["state"], view["reason_code"]


@pytest.mark.parametrize("text", DAMAGE)
def test_an_unreadable_attempt_is_stopped_and_its_action_requeued(world, text):
    damage(world, "UPDATE attempts SET record = ? WHERE action = 'hit'", text)
    run_without_overbooking(world)

    view = world.scheduler.action("hit")
    assert (view["state"], view["attempt"]) == ("running", 2)
    assert [attempt["reason_code"] for attempt in view["attempts"]] == ["unreadable_record", None]
    assert_the_rest_is_untouched(world)


def test_it_is_requeued_even_if_the_scheduler_restarts_while_it_stops(world):
    damage(world, "UPDATE attempts SET record = ? WHERE action = 'hit'", "{}")
    world.tick()
    world.restart_scheduler()
    run_without_overbooking(world)

    assert world.scheduler.state("hit") == ("running", 2)


def test_an_unreadable_attempt_is_not_repeated_if_it_must_not_run_twice():
    world = World()
    world.submit({"id": "once", "on_node_loss": "fail"})
    world.run()
    damage(world, "UPDATE attempts SET record = ?", "{}")
    world.run()

    assert (ending(world, "once"), world.processes()) == (("failed", "unreadable_record"), [])


def test_an_unreadable_attempt_is_not_repeated_if_its_user_had_stopped_it(world):
    world.scheduler.stop("hit")
    damage(world, "UPDATE attempts SET record = ? WHERE action = 'hit'", "{}")
    run_without_overbooking(world)

    assert ending(world, "hit") == ("failed", "unreadable_record")


def test_a_success_counts_although_its_attempt_is_unreadable(world):
    world.exit(*world.processes()[0])
    damage(world, "UPDATE attempts SET record = ? WHERE action = 'hit'", "{}")
    run_without_overbooking(world)

    assert ending(world, "hit") == ("succeeded", "completed")


@pytest.mark.parametrize(
    ("column", "text"), [("record", text) for text in DAMAGE] + [("spec", text) for text in BAD_SPECS]
)
def test_a_running_action_that_cannot_be_read_fails_and_frees_its_slice(world, column, text):
    damage(world, f"UPDATE actions SET {column} = ? WHERE id = 'hit'", text)
    run_without_overbooking(world)

    assert ending(world, "hit") == ("failed", "unreadable_record")
    assert world.states("waiting") == ["running"]
    assert_the_rest_is_untouched(world)
    with pytest.raises(Conflict, match="submit it again"):
        world.scheduler.restart("hit")


@pytest.mark.parametrize("column", ["record", "spec"])
def test_a_waiting_action_that_cannot_be_read_fails_and_stops_its_dependents(world, column):
    world.submit({"id": "next", "after": "waiting"})
    damage(world, f"UPDATE actions SET {column} = ? WHERE id = 'waiting'", '{"cut')
    assert ending(world, "waiting") == ("pending", "unreadable_record")
    run_without_overbooking(world)

    assert ending(world, "waiting") == ("failed", "unreadable_record")
    assert ending(world, "next") == ("stopped", "dependency_failed")
    assert_the_rest_is_untouched(world)


def test_the_unreadable_text_is_logged_and_kept(world, caplog):
    damage(world, "UPDATE actions SET record = ? WHERE id = 'hit'", '{"user": "ada", ')
    world.run()

    ((record,),) = world.store.rows("SELECT record FROM actions WHERE id = 'hit'")
    assert json.loads(record)["unreadable"] == '{"user": "ada", '
    assert "a record of the action hit, which cannot be read" in caplog.text


def test_an_attempt_whose_row_is_gone_is_stopped_before_its_slice_is_used_again(world):
    damage(world, "DELETE FROM attempts WHERE action = ?", "hit")
    run_without_overbooking(world)

    assert ending(world, "hit") == ("failed", "unreadable_record")
    assert [key.action for _, key in world.processes()] == ["beside", "waiting"]
    assert_the_rest_is_untouched(world)


def test_a_bad_value_that_is_only_shown_costs_nothing(world):
    damage(world, "UPDATE attempts SET record = json_set(record, '$.progress', ?)", "half way")
    run_without_overbooking(world)

    assert world.scheduler.state("hit") == ("running", 1)


@pytest.mark.parametrize("shelf", ["nodes", "capacities"])
@pytest.mark.parametrize("text", DAMAGE)
def test_an_unreadable_record_of_a_node_costs_no_attempt_and_leaks_no_machine(world, shelf, text):
    damage(world, f"UPDATE shelves SET value = ? WHERE shelf = '{shelf}'", text)
    run_without_overbooking(world)
    assert world.scheduler.state("hit") == ("running", 1)
    assert_the_rest_is_untouched(world)

    for id in ("hit", "beside", "waiting"):
        world.finish(id)
    world.run(60)
    assert world.workers() == []


@pytest.mark.parametrize("leaving", ["stop", "delete"])
def test_a_node_that_is_recorded_as_both_ready_and_leaving_is_not_leaked(world, leaving):
    damage(world, "UPDATE shelves SET value = json_set(value, '$.leaving', ?) WHERE shelf = 'nodes'", leaving)
    world.run()
    for id in ("hit", "beside", "waiting"):
        world.finish(id)
    world.run(60)

    assert world.workers() == []


def test_auto_on_all_cards_is_stored_and_sent_in_words_that_a_user_could_write():
    world = World()
    spec = {"id": "a", "name": "fit", "gpu_memory": "auto", "gpu_memory_guess": "4GiB", "gpus": "all"}
    world.submit(spec)
    world.run()
    booked = world.scheduler._parts.actions.live["a"].attempt.need
    world.restart_scheduler()
    world.run()

    sent = world.launch_of("a").spec
    assert (sent.gpus, ActionSpec.parse(sent.dump())) == ("all", sent)
    assert not [line for line in world.store.db.iterdump() if '"gpus": -1' in line]
    assert world.scheduler._parts.actions.live["a"].attempt.need == booked
    assert world.scheduler.state("a") == ("running", 1)
