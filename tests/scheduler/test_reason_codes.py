"""Every action that waits or has ended says why in a stable word."""

from typing import get_args

import pytest

from rayfleet.planning.model import WaitCode
from rayfleet.protocol.views import EndingCode, WaitingCode
from rayfleet_actors.head.store.shutdown import record_shutdown
from rayfleet_actors.protocol.messages import Outcome
from rigs.catalog import HEAD, worker_type
from rigs.world import World

RELEASED_CODES = """
    submitted dependency group retry_pause no_room node_starting quota max_workers cost_cap price_unknown
    cloud_shortage faulty_nodes card_unusable node_closed room_kept_for_another room_kept_for_it preempting
    replacing_node about_to_start placed not_queued completed command_failed launch_failed outputs_not_saved
    timeout overrun gpu_out_of_memory out_of_memory unhealthy gpu_lost attempt_lost node_lost spot_reclaimed
    node_drained node_outdated preempted consolidated stop_requested restart_requested replica_retired
    lease_expired cluster_shut_down dependency_failed dependency_stopped group_member_failed
    group_member_stopped group_restarted impossible node_gone pool_removed secret_unavailable
    unreadable_record unknown
"""
ENDINGS = [
    ("exited", 0, "completed"),
    ("exited", 3, "command_failed"),
    ("stopped", 143, "stop_requested"),
    ("launch_failed", 127, "launch_failed"),
    ("launch_failed", 0, "outputs_not_saved"),
    ("timeout", 143, "timeout"),
    ("timeout", 0, "timeout"),
    ("overrun", 143, "overrun"),
    ("gpu_out_of_memory", 1, "gpu_out_of_memory"),
    ("out_of_memory", 137, "out_of_memory"),
    ("unhealthy", 143, "unhealthy"),
    ("gpu_lost", 143, "gpu_lost"),
    ("node_fault", None, "node_fault"),
    ("lost", None, "attempt_lost"),
]


def codes(world, *ids):
    return [world.scheduler.action(id)["reason_code"] for id in ids]


def attempt_codes(world, id):
    return [attempt["reason_code"] for attempt in world.scheduler.action(id)["attempts"]]


def event_codes(world, id):
    events = [event["data"] for event in world.scheduler.events(0) if event["subject"] == id]
    return [(data["state"], data["reason_code"]) for data in events]


def one_card():
    return World([HEAD, worker_type("only", [16], max_workers=1, spot=True)])


def test_no_code_is_renamed_or_has_two_meanings():
    waiting = set(get_args(WaitingCode))
    ending = set(get_args(EndingCode))

    assert waiting | ending >= set(RELEASED_CODES.split())
    assert waiting >= set(get_args(WaitCode))
    assert waiting.isdisjoint(ending)


def test_the_endings_here_cover_all_that_an_agent_can_report():
    assert {outcome for outcome, _, _ in ENDINGS} == set(get_args(Outcome))


@pytest.mark.parametrize(("outcome", "exit_code", "code"), ENDINGS)
def test_an_ending_has_one_code_in_show_ps_and_events_whatever_its_sentence(world, outcome, exit_code, code):
    (id,) = world.submit({"on_node_loss": "fail"})
    world.run()
    world.finish(id, exit_code, outcome=outcome, reason="preempted for a sentence that means nothing")
    world.restart_scheduler()

    state = "succeeded" if code == "completed" else "failed"
    assert codes(world, id) == attempt_codes(world, id) == [code]
    assert [view["reason_code"] for view in world.scheduler.actions()] == [code]
    assert event_codes(world, id) == [
        ("pending", "submitted"),
        ("starting", None),
        ("running", None),
        (state, code),
    ]


def test_a_waiting_action_s_code_follows_what_it_waits_for():
    world = one_card()
    world.shortages = {"only": "no capacity"}
    first, second = world.submit({"gpus": 1}, {"gpus": 1})
    world.run()
    assert codes(world, first) == ["cloud_shortage"]

    world.shortages = {}
    world.run(3)
    assert codes(world, first) == ["node_starting"]

    world.run()
    assert [view["reason_code"] for view in world.scheduler.actions()] == [None, "max_workers"]
    assert "max_workers" in world.scheduler.why(second)


def test_waiting_for_a_dependency_a_group_or_a_retry_has_a_code_each(world):
    flaky, dependent, its_partner = world.submit(
        {"id": "flaky", "retries": 5}, {"group": "g", "after": "flaky"}, {"group": "g"}
    )
    world.run()
    world.finish(flaky, 1)
    world.exit(*world.processes()[0], code=1)
    world.run(1)

    assert codes(world, flaky, dependent, its_partner) == ["retry_pause", "dependency", "group"]
    assert event_codes(world, flaky)[-1] == ("pending", "command_failed")


@pytest.mark.parametrize("how", ["failed", "stopped"])
def test_an_ending_passes_its_kind_on_to_dependents_and_its_group(world, how):
    first, partner, dependent = world.submit(
        {"id": "first", "group": "g"}, {"group": "g"}, {"after": "first"}
    )
    world.run()
    if how == "failed":
        world.finish(first, 1)
    else:
        world.scheduler.stop(first)
    world.run(5)

    assert codes(world, partner, dependent) == [f"group_member_{how}", f"dependency_{how}"]


def test_an_action_has_its_code_from_the_moment_that_it_is_told_to_stop(world):
    (id,) = world.submit({})
    world.run()
    world.scheduler.stop(id, "stopped by ada")
    world.restart_scheduler()
    assert (world.states(id), codes(world, id)) == (["running"], ["stop_requested"])

    world.run(3)
    assert (world.states(id), codes(world, id)) == (["stopped"], ["stop_requested"])


def test_each_attempt_keeps_why_it_was_requeued():
    world = one_card()
    (id,) = world.submit({"gpus": 1, "preemptible": True})
    world.run()
    world.scheduler.restart(id)
    world.run(5)
    (urgent,) = world.submit({"gpus": 1, "priority": 9})
    world.run(5)
    world.finish(urgent)
    world.scheduler.operate_node("drain", world.scheduler.action(id)["node"])
    world.run()
    world.workers()[0].notice = "terminate"
    world.run()
    world.destroy(world.workers()[0])
    world.run()

    assert attempt_codes(world, id) == [
        "restart_requested",
        "preempted",
        "node_drained",
        "spot_reclaimed",
        "node_lost",
        None,
    ]


def test_a_member_that_starts_again_for_its_group_says_so(world):
    first, second = world.submit(*[{"group": "g", "retries": 1}] * 2)
    world.run()
    world.finish(first, 1)
    world.run(4)

    assert attempt_codes(world, second)[0] == "group_restarted"


def test_a_lease_that_nobody_renews_has_expired(world):
    (id,) = world.scheduler.submit([{"gpu_memory": "1GiB"}], lease=True)
    world.run()

    assert codes(world, id) == ["lease_expired"]


def test_an_action_that_no_real_card_can_take_is_impossible():
    world = one_card()
    world.real_card_mib["only"] = 8 * 1024
    (id,) = world.submit({"gpu_memory": "12GiB"})
    world.run()

    assert (world.states(id), codes(world, id)) == (["failed"], ["impossible"])


def test_an_action_whose_node_is_deleted_before_it_starts_says_that_it_is_gone(world):
    world.scheduler.add_node("small", "dev")
    (id,) = world.submit({"node": "dev"})
    world.scheduler.operate_node("delete", "dev")
    world.run(2)

    assert (world.states(id), codes(world, id)) == (["failed"], ["node_gone"])


def test_a_shutdown_gives_its_code_to_all_that_was_live(world):
    running, waiting = world.submit({"id": "a"}, {"after": "a"})
    world.run()
    record_shutdown(world.store, world.now)
    world.restart_scheduler()

    assert codes(world, running, waiting) + attempt_codes(world, running) == ["cluster_shut_down"] * 3
    assert event_codes(world, waiting)[-1] == ("stopped", "cluster_shut_down")
