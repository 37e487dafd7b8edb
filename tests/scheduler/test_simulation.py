import pytest

from rayfleet_actors.head.scheduler.actions.dispatch import Dispatch
from rayfleet_actors.head.scheduler.actions.lifecycle import Lifecycle
from rayfleet_actors.head.scheduler.actions.queue import Queue
from rayfleet_actors.head.scheduler.nodes.supply import Supply
from rigs.simulation import BrokenPromise, Simulation


def test_the_promises_hold_through_a_few_runs_of_faults():
    for seed in range(5):
        Simulation(seed).run()


@pytest.mark.slow
def test_the_promises_hold_through_many_runs_of_faults():
    simulations = [Simulation(seed) for seed in range(5, 100)]
    for simulation in simulations:
        simulation.run()
    assert sum(simulation.world.starts.total() for simulation in simulations) > 1600


def forgets_slices_on_restart(self, action, attempt):
    pass


def requeues_without_the_clouds_word(self, node, known_dead):
    self._nodes.move(node, "machine_lost")


def loses_an_attempt_without_a_code(self, action, reason):
    self._finish(action, reason._replace(code=None), exit_code=None)


def explains_without_a_code(self, action):
    return None, "It waits."


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "method", "bug", "caught_as"),
    [
        (Dispatch, "restore", forgets_slices_on_restart, "overbooked|could be ended as idle"),
        (Supply, "_follow_missing", requeues_without_the_clouds_word, "twice at once|unbooked"),
        (Lifecycle, "lose", loses_an_attempt_without_a_code, "ended without a code"),
        (Queue, "explain", explains_without_a_code, "waits without a code"),
    ],
)
def test_a_bug_put_in_on_purpose_is_caught_with_its_seed(monkeypatch, owner, method, bug, caught_as):
    monkeypatch.setattr(owner, method, bug)
    with pytest.raises(BrokenPromise, match=rf"seed \d+: .*({caught_as})"):
        for seed in range(100):
            Simulation(seed).run()
