"""What an action's Ray cluster decides without Ray: sizes, the roster, and what to say of demand."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rayfleet.specs.ray_cluster import python_named_by, worker_command
from rayfleet.specs.units import MIB
from rayfleet_actors.agent.ray_cluster import sizes
from rayfleet_actors.agent.ray_cluster.in_job.demand import Demand, unmeetable
from rayfleet_actors.agent.ray_cluster.in_job.main import problem_with
from rayfleet_actors.agent.ray_cluster.in_job.roster import Roster
from rayfleet_actors.agent.supervisor.processes import Process
from rayfleet_actors.agent.supervisor.stopping import TOLD_LAST, Stop

HEAD = {"CPU": 2, "GPU": 0, "memory": 2**30}
WORKER = {"CPU": 1, "GPU": 1, "memory": 2**31}
A_GPU = {"GPU": 1}


def demand(tasks=(), groups=(), requested=(), joined=()):
    return Demand(list(tasks), list(groups), list(requested), set(joined))


def status(number, state, reason=None):
    return {"number": number, "action": f"id-{number}", "state": state, "reason": reason}


def roster_of(count, least=0):
    log = []
    roster = Roster(least, idle_timeout=60, say=log.append)
    roster.add(count, apart=False, tags={}, now=0)
    return roster, log


def numbers(roster):
    return [wanted["number"] for wanted in roster.wish()]


def test_a_lost_worker_is_dropped_with_its_cause_and_its_number_is_never_used_again():
    roster, log = roster_of(2)

    roster.hear([status(1, "running"), status(2, "failed", "its node was lost")], now=1)
    roster.add(1, apart=True, tags={}, now=2)

    assert roster.wish() == [{"number": 1, "apart": False}, {"number": 3, "apart": True}]
    assert "Worker 2 (id-2) is lost: its node was lost" in log


def test_a_long_wait_is_explained_once():
    roster, log = roster_of(1)

    for now in range(100):
        roster.hear([status(1, "pending", f"no room at {now}")], now)

    assert log[1:] == ["Worker 1 (id-1) is pending: no room at 10"]


def test_workers_that_never_joined_are_withdrawn_once_nothing_has_waited_for_the_idle_timeout():
    roster, _ = roster_of(4, least=2)

    roster.see(demand(tasks=[A_GPU], joined=["worker-4"]), now=1000)
    roster.see(demand(), now=1059)
    assert numbers(roster) == [1, 2, 3, 4]

    roster.see(demand(), now=1060)
    assert numbers(roster) == [1, 4]


@pytest.mark.parametrize(
    ("waiting", "words"),
    [
        (demand(tasks=[{"GPU": 2}]), "Ray waits for 2 GPU, but a worker has 1 CPU, 1 GPU, 2 GiB of memory"),
        (demand(tasks=[{"CPU": 2, "GPU": 1}]), "Raise ray.cpus."),
        (demand(requested=[({"memory": 2**33}, 1)]), "Raise ray.memory."),
        (demand(groups=[[{"accelerator_type:A100": 0.001}]]), "ray.gpu_model chooses the card"),
        (demand(groups=[[A_GPU] * 4]), "4 GPU at once, but with all its workers it has 3 GPU"),
    ],
)
def test_demand_that_cannot_be_met_is_explained_with_its_fix(waiting, words):
    (explanation,) = unmeetable(waiting, HEAD, WORKER, most=3)

    assert words in explanation


def test_demand_that_only_has_to_wait_its_turn_is_not_complained_of():
    in_a_group = {"GPU_group_0_ab12": 1, "bundle_group_ab12": 0.001}
    tasks = [{"CPU": 2}, {"GPU": 0.5}, {"node:10.0.0.1": 0.001}, in_a_group]
    waiting = demand(tasks, groups=[[A_GPU] * 3] * 10, requested=[(A_GPU, 100)])

    assert list(unmeetable(waiting, HEAD, WORKER, most=3)) == []


def test_only_a_group_with_gpus_in_several_bundles_needs_different_cards():
    assert demand(groups=[[{"CPU": 1}, A_GPU, A_GPU]]).has_group_of_gpus
    assert not demand(tasks=[A_GPU] * 2, groups=[[{"CPU": 1}, A_GPU]] * 8).has_group_of_gpus


@given(
    st.sampled_from([0, 0.25, 1, 2.5, 64]),
    st.none() | st.integers(256, 2**20),
    st.none() | st.integers(160, 2**20),
)
def test_a_worker_offers_no_more_memory_than_it_has_and_its_store_fits_its_shared_memory(cpus, mib, shared):
    offer = sizes.of_worker(cpus, True, mib, shared)

    assert cpus <= offer["CPU"] < cpus + 1
    assert offer["object_store_memory"] >= 75 * MIB
    assert mib is None or offer["memory"] + offer["object_store_memory"] == mib * MIB
    assert shared is None or offer["object_store_memory"] <= shared * MIB / 2


@pytest.mark.parametrize(
    ("command", "python"),
    [
        ("python tune.py", "python"),
        (" /opt/env/bin/python3.12 -m tune | tee log", "/opt/env/bin/python3.12"),
        ([".venv/bin/python", "tune.py"], ".venv/bin/python"),
        ("pythonic tune.py", None),
        ("$HOME/python tune.py", None),
        (["serve", "run", "python"], None),
        (None, None),
    ],
)
def test_the_head_and_its_workers_take_the_python_with_which_the_command_begins(command, python):
    assert python_named_by(command) == python_named_by(worker_command(command)) == python


def test_a_ray_is_too_old_by_its_numbers_and_not_by_its_text():
    assert "needs Ray 2.40 or later" in problem_with("2.9.3")
    assert problem_with("2.39.0")
    assert [problem_with(version) for version in ("2.40.0", "2.100.1", "3.0.0.dev0")] == [None] * 3


@pytest.mark.parametrize("handles_term", [False, True])
def test_ray_is_told_to_end_only_when_nothing_else_is_left(handles_term):
    program = Process(10, 1, ("python", "tune.py"), handles_term)
    keeper = Process(11, 1, ("python", "ray", TOLD_LAST), handles_term=True)
    raylet = Process(12, 11, ("raylet",), handles_term=True)
    stop = Stop()

    assert stop.next_signals([program, keeper, raylet]).tell == [10]
    assert stop.next_signals([program, keeper, raylet]).tell == []
    assert stop.next_signals([keeper, raylet]).tell == [11]
