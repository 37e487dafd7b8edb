"""Nodes and actions change only through their owners, and only as their tables allow."""

import ast
import random
from dataclasses import FrozenInstanceError, replace
from functools import cache
from pathlib import Path
from typing import get_args

import pytest

import rayfleet_actors.head
from rayfleet.protocol.views import ENDED_STATES, State
from rayfleet_actors.head.scheduler.actions import transitions as action_table
from rayfleet_actors.head.scheduler.errors import IllegalTransition
from rayfleet_actors.head.scheduler.nodes import transitions as node_table
from rayfleet_actors.head.store.node_records import Phase
from rigs.simulation import Simulation

HEAD = Path(rayfleet_actors.head.__file__).parent

# What users may rely on, written apart from the tables. None is a node without a record.
ACTION_MOVES = {
    "pending": {"starting", "failed", "stopped"},
    "starting": {"running", "pending", "succeeded", "failed", "stopped"},
    "running": {"pending", "succeeded", "failed", "stopped"},
    "succeeded": {"pending"},
    "failed": {"pending"},
    "stopped": {"pending"},
}
NODE_MOVES = {
    None: {"claiming", "joining", "terminating"},
    "claiming": {"joining", "stopping", "terminating", None},
    "joining": {"ready", "draining", "terminating", None},
    "ready": {"draining", "terminating", None},
    "draining": {"draining", "stopping", "terminating", None},
    "stopping": {"stopped", "terminating", None},
    "stopped": {"claiming", "terminating", None},
    "terminating": {None},
}


def moves_of(table):
    moves = {}
    for transition in table.TRANSITIONS.values():
        for source in transition.sources:
            moves.setdefault(source, set()).add(transition.target)
    return moves


def stored(world):
    return [world.store.rows(f"SELECT * FROM {table}") for table in ("actions", "shelves", "events")]


@cache
def syntax_by_file():
    files = HEAD.rglob("*.py")
    return {str(file.relative_to(HEAD)): list(ast.walk(ast.parse(file.read_text()))) for file in files}


def files_with(test):
    """Name the head's source files that have a piece of syntax which passes the test."""
    return {name for name, pieces in syntax_by_file().items() if any(map(test, pieces))}


@pytest.mark.parametrize("table", [action_table, node_table])
def test_each_trigger_has_one_row(table):
    assert table.TRANSITIONS.keys() == set(get_args(table.Trigger))


def test_the_tables_allow_the_documented_moves_and_no_others():
    assert moves_of(action_table) == ACTION_MOVES
    assert moves_of(node_table) == NODE_MOVES
    assert ACTION_MOVES.keys() == set(get_args(State))
    assert NODE_MOVES.keys() == {None, *get_args(Phase)}


def test_an_illegal_move_of_an_action_is_refused_and_its_transaction_leaves_no_trace(world):
    (id,) = world.submit({})
    before = stored(world)
    actions = world.scheduler._parts.actions

    refusal = pytest.raises(IllegalTransition, match=f"'completed' .* action {id} while it is pending")
    with refusal, world.scheduler.atomically():
        world.submit({"id": "in-the-same-transaction"})
        actions.end(actions.live[id], "completed", "completed", "made up")

    assert stored(world) == before
    world.run()
    assert [view["state"] for view in world.scheduler.actions()] == ["running"]


def test_an_illegal_move_of_a_node_is_refused_even_from_a_forged_record(world):
    (id,) = world.submit({})
    world.run()
    before = stored(world)
    nodes = world.scheduler._parts.nodes
    (node,) = nodes

    refusal = pytest.raises(IllegalTransition, match=f"'cloud_stopped' .* {node.key} while it is ready")
    with refusal, world.scheduler.atomically():
        nodes.move(replace(node, phase="stopping"), "cloud_stopped")

    assert stored(world) == before
    world.run()
    assert world.scheduler.state(id) == ("running", 1)


def test_a_node_whose_move_is_refused_costs_one_tick_and_can_still_be_deleted(world, monkeypatch):
    too_strict = replace(node_table.TRANSITIONS["emptied_to_stop"], sources=[])
    monkeypatch.setitem(node_table.TRANSITIONS, "emptied_to_stop", too_strict)
    world.scheduler.add_node("small", "stuck")
    world.run()
    world.scheduler.operate_node("stop", "stuck")
    with pytest.raises(IllegalTransition, match="emptied_to_stop"):
        world.run(1)

    (id,) = world.submit({})
    world.run()
    world.finish(id)
    world.run(60)
    assert (world.states(id), len(world.workers())) == (["succeeded"], 1)

    world.scheduler.operate_node("delete", "stuck")
    world.run()
    assert world.workers() == []


def test_a_record_cannot_be_changed_by_whoever_has_it(world):
    (id,) = world.submit({})
    world.run()
    action = world.scheduler._parts.actions.live[id]
    (node,) = world.scheduler._parts.nodes

    for record, field in ((action, "state"), (action.attempt, "intent"), (node, "phase")):
        with pytest.raises(FrozenInstanceError):
            setattr(record, field, "stopped")


def test_only_the_owners_change_and_store_records():
    def is_call_of(syntax, *methods):
        return isinstance(syntax, ast.Call) and getattr(syntax.func, "attr", None) in methods

    def opens_frozen_record(syntax):
        return isinstance(syntax, ast.Attribute) and syntax.attr == "__setattr__"

    def stores_action(syntax):
        return is_call_of(syntax, "insert", "save", "save_attempt", "save_spec") and "history" in ast.unparse(
            syntax.func
        )

    def opens_nodes_shelf(syntax):
        return is_call_of(syntax, "shelf") and "nodes" in ast.unparse(syntax.args[0])

    assert files_with(opens_frozen_record) == files_with(stores_action) == {"scheduler/actions/owner.py"}
    assert files_with(opens_nodes_shelf) == {"scheduler/nodes/owner.py"}


def test_the_scheduler_never_compares_a_sentence():
    def is_sentence(syntax):
        return isinstance(syntax, ast.Attribute) and syntax.attr in ("reason", "sentence", "detail")

    def compares_sentence(syntax):
        if isinstance(syntax, ast.Compare):
            return any(map(is_sentence, [syntax.left, *syntax.comparators]))
        looks_inside = isinstance(syntax, ast.Attribute) and syntax.attr in ("startswith", "endswith")
        return looks_inside and is_sentence(syntax.value)

    assert [name for name in files_with(compares_sentence) if name.startswith("scheduler/")] == []


@pytest.mark.parametrize("seed", range(5))
def test_random_triggers_move_an_action_legally_or_not_at_all(seed):
    triggers = random.Random(seed).choices(list(action_table.TRANSITIONS), k=1000)
    state = "pending"
    visited = set()
    for trigger in triggers:
        try:
            following = action_table.next_state("a", state, trigger)
        except IllegalTransition:
            assert state not in action_table.TRANSITIONS[trigger].sources
            continue
        assert following in ACTION_MOVES[state]
        assert (state in ENDED_STATES) == (trigger == "revived")
        state = following
        visited.add(state)
    assert visited == ACTION_MOVES.keys()


@pytest.mark.parametrize("seed", range(5))
def test_random_triggers_move_a_node_legally_or_leave_it_as_it_was(world, seed):
    chance = random.Random(seed)
    nodes = world.scheduler._parts.nodes
    node = replace(nodes.draft("small"), machine="small-1", leaving="stop")
    visited = set()
    # Many triggers end a node, so each is weighed down by the number of those with its target.
    targets = [transition.target for transition in node_table.TRANSITIONS.values()]
    weights = [1 / targets.count(target) ** 2 for target in targets]
    for trigger in chance.choices(list(node_table.TRANSITIONS), weights, k=5000):
        before = nodes.get(node.key)
        events = world.scheduler.last_event()
        try:
            (nodes.move if before else nodes.add)(node, trigger)
        except IllegalTransition:
            assert (nodes.get(node.key), world.scheduler.last_event()) == (before, events)
            continue
        after = nodes.get(node.key)
        assert (after and after.phase) in NODE_MOVES[before and before.phase]
        assert world.store.shelf("nodes").get(node.key) == (after and after.dump())
        assert world.scheduler.last_event() == events + 1
        visited.add(after and after.phase)
    assert visited == NODE_MOVES.keys()


@pytest.mark.parametrize("seed", range(100, 103))
def test_through_faults_each_action_s_events_are_a_legal_path_to_its_stored_state(seed):
    simulation = Simulation(seed, may_prune=False)
    simulation.run()
    scheduler = simulation.world.scheduler

    states = {}
    for event in scheduler.events(0, limit=100_000):
        if event["type"] == "action.state":
            id = event["subject"]
            assert event["data"]["state"] in (ACTION_MOVES[states[id]] if id in states else {"pending"})
            states[id] = event["data"]["state"]
        elif event["type"] == "action.removed":
            del states[event["subject"]]
    assert states == {view["id"]: view["state"] for view in scheduler.actions()}
