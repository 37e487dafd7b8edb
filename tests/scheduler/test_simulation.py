import math
from collections import Counter

import pytest

from rayfleet.planning.placement.room import Room
from rayfleet.protocol import spending
from rayfleet_actors.head.artifacts import snapshots
from rayfleet_actors.head.artifacts.collector import Collector
from rayfleet_actors.head.artifacts.commits import Commits
from rayfleet_actors.head.artifacts.library import Library
from rayfleet_actors.head.artifacts.removal import Removal
from rayfleet_actors.head.scheduler.actions.dispatch import Dispatch
from rayfleet_actors.head.scheduler.actions.held_endings import HeldEndings
from rayfleet_actors.head.scheduler.actions.inputs import Inputs
from rayfleet_actors.head.scheduler.actions.losses import Losses
from rayfleet_actors.head.scheduler.actions.owner import Actions
from rayfleet_actors.head.scheduler.actions.queue import Queue
from rayfleet_actors.head.scheduler.actions.sequels import Sequels
from rayfleet_actors.head.scheduler.clock import Clock
from rayfleet_actors.head.scheduler.health import Health
from rayfleet_actors.head.scheduler.nodes import overdue, standing
from rayfleet_actors.head.scheduler.nodes.owner import Nodes
from rayfleet_actors.head.scheduler.nodes.service import Service
from rayfleet_actors.head.scheduler.nodes.sightings import Sightings
from rayfleet_actors.head.scheduler.nodes.supply import Supply
from rayfleet_actors.head.store import removal
from rayfleet_actors.head.store.catalog import Catalog
from rigs.simulation import BrokenPromise, Simulation

# A run that never met these would keep its promises too.
AT_LEAST = {
    "attempts": 1300,
    "workers started": 15,
    "ranks started": 15,
    "snapshots acknowledged": 700,
    "starts from a snapshot": 100,
    "starts with inputs": 200,
    "saves of stale attempts": 5,
    "last saves held by NoRoom": 40,
    "actions removed on request": 30,
    "actions removed for room": 40,
    "actions removed for age": 5,
    "heads lost": 50,
    "nodes that fail every launch": 20,
    "full disks of nodes": 20,
    "frozen agents": 20,
    "frozen supervisors": 20,
    "unkillable processes": 10,
    "steps of the clock": 25,
    "nodes or supervisors killed by an action": 30,
    "nodes deleted by force": 15,
    "rounds in which the cap refused a launch": 30,
}


def test_the_promises_hold_through_a_few_runs_of_faults():
    for seed in range(4):
        Simulation(seed).run()


@pytest.mark.slow
def test_the_promises_hold_through_many_runs_of_faults():
    counts = Counter()
    for seed in range(4, 100):
        simulation = Simulation(seed)
        simulation.run()
        counts += simulation.counts()
    assert not Counter(AT_LEAST) - counts


def requeues_without_the_clouds_word(self, node, known_dead):
    self._nodes.move(node, "machine_lost")


def ends_without_a_code(self, action, trigger, code, reason):
    self._move(action, trigger, None, reason)


def explains_without_a_code(self, action):
    return None, "It waits."


async def acknowledges_before_the_copy(self, key, snapshot):
    snapshots.save(self.inventory, key, snapshot, self._scheduler.is_taking_over)


async def deletes_before_the_copy(self, pressed):
    list(self._garbage.doom_objects(pressed))
    with self._garbage.deleting([row.name for row in self._catalog.doomed("", 500)]) as doomed:
        self._storeroom.delete(doomed)


def takes_a_late_save_for_a_newer_one(snapshot):
    return 0, 0


def forgets_that_inputs_name_trees(self, trees):
    return self._chosen(trees, "EXISTS (SELECT 1 FROM snapshots WHERE tree = value)")


async def commits_without_looking(self, sizes):
    pass


def starts_afresh(self, action):
    return None


def removes_silently(self, actions, cause, user):
    removal.drop(self._store, [action.id for action in actions])
    return [action.id for action in actions]


def releases_a_node_that_only_holds_outputs(self, node, contact, follow=Service.follow):
    if contact.actions and all(attempt.unsaved_until for _, attempt in contact.attempts()):
        self._nodes.move(node, "agent_silent", "no time")
    else:
        follow(self, node, contact)


def takes_any_disk_for_large_enough(self, need):
    return True


def does_nothing(*_, **__):
    pass


def finds_none(*_):
    return set()


def uses_a_retry_for_a_fault(self, action, attempt, reason):
    return self._after_own_end(action, attempt, reason)


def is_patient_for_ever(self, node, contact):
    return math.inf


def drains_in_spite_of_force(self, node):
    self.drain(node, then="delete")


def allows_any_launch(catalog, cap, billed, name, wanted):
    return spending.Allowance(wanted)


def is_never_silent(self, node):
    return 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "method", "bug", "caught_as"),
    [
        (Dispatch, "restore", does_nothing, "overbooked|unbooked|could be ended as idle"),
        (Supply, "_follow_missing", requeues_without_the_clouds_word, "twice at once|unbooked"),
        (Actions, "end", ends_without_a_code, "ended without a code"),
        (Queue, "explain", explains_without_a_code, "waits without a code"),
        (Library, "save_snapshot", acknowledges_before_the_copy, "is lost|has gone back"),
        (Collector, "_free_objects", deletes_before_the_copy, "the copy takes to be there"),
        (snapshots, "_order", takes_a_late_save_for_a_newer_one, "has gone back"),
        (Catalog, "named_trees", forgets_that_inputs_name_trees, "is torn"),
        (Commits, "_require", commits_without_looking, "is torn"),
        (Inputs, "snapshot", starts_afresh, "does not start from the latest"),
        (Removal, "_remove", removes_silently, "unasked and unannounced"),
        (Service, "follow", releases_a_node_that_only_holds_outputs, "released with unsaved outputs"),
        (Room, "has_disk_for", takes_any_disk_for_large_enough, "the disk of .* is overbooked"),
        (Catalog, "doom", does_nothing, "left in storage"),
    ],
)
def test_a_bug_put_in_on_purpose_is_caught_with_its_seed(monkeypatch, owner, method, bug, caught_as):
    monkeypatch.setattr(owner, method, bug)
    expect_to_be_caught(caught_as, (Simulation(seed) for seed in range(0, 200, 2)))  # those without troubles


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "method", "bug", "often", "caught_as"),
    [
        (Sequels, "_after_fault", uses_a_retry_for_a_fault, "node_fails_every_launch", "charged"),
        (Health, "note_fault", does_nothing, "node_fails_every_launch", "charged with the fault of its node"),
        (Sightings, "note_bad_node", does_nothing, "type_goes_bad", "replaced without bound"),
        (
            standing,
            "trouble_of",
            does_nothing,
            "disk_of_node_fills",
            "closed and empty|charged|without bound",
        ),
        (Actions, "workers", finds_none, "submit_with_ray", "outlives its parent's attempt"),
        (Room, "barred", finds_none, "submit_with_ray", "two ranks share a card"),
        (Losses, "note_loss", does_nothing, "submit_killer", "kills nodes without bound"),
        (HeldEndings, "hold", does_nothing, "submit_pair", "loss of a peer|another's fault"),
        (Service, "_patience_with_silence", is_patient_for_ever, "agent_freezes", "silent past its deadline"),
        (Nodes, "silent_for", is_never_silent, "agent_freezes", "shows as ready, and is silent"),
        (
            overdue,
            "stops",
            finds_none,
            "process_cannot_die",
            "(stopping an attempt|billed) past its deadline",
        ),
        (overdue, "launches", finds_none, "supervisor_freezes", "left undone"),
        (Clock, "steady", Clock.__call__, "clock_is_set", "past its deadline|shows as ready|twice|unbooked"),
        (Nodes, "delete_by_force", drains_in_spite_of_force, "delete_node", "billed after it was deleted"),
        (spending, "allowance", allows_any_launch, "plain_ray_work_comes_or_goes", "the cap is passed"),
    ],
)
def test_a_bug_in_the_answer_to_a_failure_is_caught(monkeypatch, owner, method, bug, often, caught_as):
    monkeypatch.setattr(owner, method, bug)
    expect_to_be_caught(caught_as, (Simulation(seed, often=often) for seed in range(100)))


def expect_to_be_caught(caught_as, simulations):
    with pytest.raises(BrokenPromise, match=rf"seed \d+: .*({caught_as})"):
        for simulation in simulations:
            simulation.run()
