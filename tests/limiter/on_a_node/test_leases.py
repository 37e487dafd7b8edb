"""Leases on a real agent over the stand-in driver. The tests start the processes, as a raylet would."""

import signal
import sys

import pytest

from rayfleet_actors.agent.leases import register
from rayfleet_actors.agent.limiter import soft_marks
from rigs.limited import CONTEXT_MIB, Workers, launch, lease_on, until_measured
from rigs.waiting import until

pytestmark = pytest.mark.slow

IDLE = ["sleep", "600"]


@pytest.fixture
def workers(exits):
    return exits.enter_context(Workers())


@pytest.fixture
def soft(start):
    return start(gpu_limit="soft")


def holding(cuda, mib):
    return cuda.command(f"alloc={mib}", "say=ready", "hold")


def foreign_mib(node):
    return node.status.cards[0].foreign_mib


@pytest.mark.parametrize("client", ["present", "first release"])
def test_a_workers_use_and_that_of_its_children_is_the_leases_and_no_strangers(soft, cuda, workers, client):
    lease = lease_on(soft)
    child = " ".join(holding(cuda, 1000))
    workers.start(lease, ["sh", "-c", f"env -u RAYFLEET_ACTION_ID {child} & {child}"], client)

    status = until_measured(soft, lease.key, 2 * (1000 + CONTEXT_MIB))

    assert status.peak["card_memory_mib"] == 2 * (1000 + CONTEXT_MIB)
    assert status.usage["memory_mib"] is not None
    assert status.gpu_limit == "soft"
    until(lambda: foreign_mib(soft) == 0)


def test_a_process_that_names_the_lease_on_another_node_is_a_stranger_and_is_left_alone(soft, cuda, workers):
    lease = lease_on(soft)
    stranger = workers.start(lease, holding(cuda, 5000), "first release", RAYFLEET_NODE_ID="node-2")
    until(lambda: foreign_mib(soft) >= 5000)

    assert soft.stop(lease.key).peak["gpu_memory_mib"] == 0
    assert stranger.poll() is None


def test_a_python_worker_gets_the_soft_caps_and_its_orphans_are_still_the_leases(soft, cuda, workers):
    lease = lease_on(soft)
    orphan = f"env -i setsid {' '.join(holding(cuda, 700))} &"
    program = f"import os; print(os.environ['RAYFLEET_CAP_FRACTION'], flush=True); os.system({orphan!r})"
    worker = workers.start(lease, [sys.executable, "-c", program])

    assert float(worker.stdout.readline()) == pytest.approx((4096 - 512) / 16384, abs=1e-4)
    until_measured(soft, lease.key, 700 + CONTEXT_MIB)


def test_a_program_that_no_soft_cap_has_reached_is_pointed_out(soft, cuda, workers, monkeypatch):
    monkeypatch.setattr(soft_marks, "LOOK_SECONDS", 0.05)
    lease = lease_on(soft)
    workers.start(lease, holding(cuda, 100), "first release")

    soft.wait(lease.key, lambda status: any("it is not capped" in notice for notice in status.notices))


def test_the_hard_limit_is_shared_by_a_leases_workers(soft, cuda, workers):
    lease = lease_on(soft, gpu_limit="hard")
    workers.start(lease, holding(cuda, 2000))
    until_measured(soft, lease.key, 2000 + CONTEXT_MIB)

    second = workers.start(lease, cuda.command("try=2000", "try=1000", "info"))

    said = second.stdout.read().splitlines()
    assert said[:2] == ["refused 2000", "got 1000"]
    assert said[2].endswith("total 4096")
    assert soft.statuses[lease.key].gpu_limit == "preload"


def test_an_older_clients_worker_is_said_to_be_beyond_the_hard_limit(node, cuda, workers):
    lease = lease_on(node)
    workers.start(lease, holding(cuda, 1000), "first release")

    status = node.wait(lease.key, lambda status: status.gpu_limit == "soft")
    assert "without the library" in status.notices[0]


def test_an_overrun_ends_all_of_the_lease_and_nothing_else(soft, cuda, workers):
    neighbour = launch(soft, holding(cuda, 1000))
    lease = lease_on(soft)
    other = lease_on(soft)
    others = workers.start(other, holding(cuda, 1000))
    idle = workers.start(lease, IDLE)
    greedy = workers.start(lease, holding(cuda, 6000))

    status = soft.ended(lease.key)

    assert status.outcome == "overrun"
    assert status.reason.startswith("asked for 4GiB of GPU memory but used")
    assert status.reason.endswith("; raise gpu_memory")
    assert [greedy.poll(), idle.poll(), others.poll()] == [-signal.SIGTERM, -signal.SIGTERM, None]
    assert soft.statuses[neighbour].phase == soft.statuses[other.key].phase == "running"


def test_a_released_lease_ends_only_once_its_card_is_free_and_spares_what_holds_none(soft, cuda, workers):
    lease = lease_on(soft, stop_grace=0.2)
    idle = workers.start(lease, IDLE)
    stubborn = workers.start(lease, ["env", "--ignore-signal=TERM", *holding(cuda, 1000)])
    until_measured(soft, lease.key, 1000 + CONTEXT_MIB)

    status = soft.stop(lease.key)

    assert (status.outcome, stubborn.poll(), idle.poll()) == ("stopped", -signal.SIGKILL, None)
    assert status.notices[-1] == "the node ended 1 of its processes, for holding a card"


def test_a_worker_that_ray_starts_again_after_the_end_gets_no_card_or_is_killed(soft, cuda, workers):
    lease = lease_on(soft)
    soft.stop(lease.key)
    soft.apply(forget=[lease.key])
    soft.close_agent()
    soft.start_agent()

    python = workers.start(
        lease, [sys.executable, "-c", "import os; print([os.getenv('CUDA_VISIBLE_DEVICES')])"]
    )
    older = workers.start(lease, holding(cuda, 1000), "first release")

    assert python.stdout.read().splitlines() == [
        f"rayfleet: no card is visible, as lease {lease.key.action} has ended or is elsewhere",
        "['']",
    ]
    assert older.wait(60) == -signal.SIGKILL


def test_an_action_that_gets_an_ended_leases_id_is_not_taken_for_it(soft, cuda):
    lease = lease_on(soft)
    soft.stop(lease.key)
    soft.apply(forget=[lease.key])

    key = launch(soft, holding(cuda, 1000), key=lease.key._replace(number=2))

    until_measured(soft, key, 1000 + CONTEXT_MIB)
    assert not register.Register(soft.agent._folder).ended


def test_only_the_latest_ended_leases_are_remembered(soft, monkeypatch):
    monkeypatch.setattr(register, "MOST_ENDED", 2)
    ids = [soft.stop(lease_on(soft).key).key.action for _ in range(3)]

    assert set(register.Register(soft.agent._folder).ended) == set(ids[1:])


def test_a_lease_keeps_its_processes_peak_and_limit_through_a_restart_of_the_agent(
    node, cuda, workers, tmp_path
):
    lease = lease_on(node)
    words = ["alloc=3000", f"wait={tmp_path}/go", "free", "alloc=500", "try=4000", "hold"]
    worker = workers.start(lease, cuda.command(*words))
    until_measured(node, lease.key, 3000 + CONTEXT_MIB)

    node.close_agent()
    (tmp_path / "go").touch()
    assert worker.stdout.readline() == "refused 4000\n"
    node.start_agent()

    status = until_measured(node, lease.key, 500 + CONTEXT_MIB)
    assert (status.peak["gpu_memory_mib"], status.gpu_limit) == (3000 + CONTEXT_MIB, "preload")
    assert status.lease_variables == lease.lease_variables
    node.stop(lease.key)
    assert worker.poll() == -signal.SIGTERM


def test_a_lease_inside_a_capped_one_does_not_inherit_its_caps(soft, workers):
    outer = lease_on(soft)
    inner = lease_on(soft, gpu_limit="hard")
    inherited = {name: value for name, value in outer.lease_variables.items() if "FRACTION" in name}
    inherited["RAYFLEET_CAP_MARK"] = outer.lease_variables["RAYFLEET_CAP_MARK"]
    program = "import os; print(os.getenv('RAYFLEET_CAP_FRACTION'), os.getenv('XLA_CLIENT_MEM_FRACTION'))"

    assert workers.start(inner, [sys.executable, "-c", program], **inherited).stdout.read() == "None None\n"
