from dataclasses import replace

import pytest

from rayfleet.errors import ActionTooLarge
from rayfleet.planning.model import Slice
from rayfleet.planning.queue.starvation import PATIENCE
from rigs.planning import Fleet, kind, node


def run_one_by_one(fleet, first):
    order = [first]
    while started := fleet.finish(order[-1]):
        order += started
    return order[1:]


def test_priority_comes_first_and_then_age():
    fleet = Fleet(node("n", 16))
    fleet.submit("first", 16)
    fleet.submit("old", 12)
    fleet.submit("young", 10)
    fleet.submit("urgent", 16, priority=1)

    assert run_one_by_one(fleet, "first") == ["urgent", "old", "young"]


def test_the_project_that_holds_least_goes_next():
    fleet = Fleet(node("n", 16))
    fleet.queue("a1 a2 a3 a4 a5", 4, project="a")
    fleet.queue("b1 b2 b3", 4, project="b")

    assert fleet.start() == ["a1", "b1", "a2", "b2"]
    fleet.wait(10 * PATIENCE)
    assert fleet.finish("b1") == ["b3"]


def test_a_quota_holds_back_its_project_alone_and_rents_nothing_for_it():
    fleet = Fleet(kind("t", 16), node("n", 16), quotas={"a": "8GiB"})

    assert fleet.submit("a1 a2 a3", 4, project="a") == ["a1", "a2"]
    assert fleet.submit("b1 b2", 4, project="b") == ["b1", "b2"]
    assert (
        fleet.why("a3")
        == "It is held by the quota of project 'a', which is using 8GiB of its 8GiB of GPU memory."
    )
    assert not fleet.bought()
    assert fleet.finish("a1") == ["a3"]


def test_a_whole_card_counts_in_full_against_a_quota():
    fleet = Fleet(kind("t", 16), node("large", 40), quotas={"default": "20GiB"})

    assert fleet.submit("a b", gpus=1) == []
    assert fleet.bought() == {"t": 1}
    assert fleet.boot() == ["a"]


def churn(fleet, until, lifetime, size=4, **fields):
    """Small actions keep arriving, three at a time staying, until the named one has started."""
    ends = {}
    while until not in fleet.running:
        assert fleet.now < 100 * lifetime, fleet.why(until)
        fleet.submit(f"s{fleet.now} t{fleet.now}", size, **fields)
        fleet.wait(lifetime / 3)
        for id in list(fleet.running):
            if (
                id[0] in "st"
                and ends.setdefault(id, fleet.now + lifetime * (1 + len(ends) % 3) / 3) <= fleet.now
            ):
                fleet.finish(id)
        fleet.buy()
        fleet.boot()
    return fleet.now


def test_small_actions_fill_gaps_but_never_starve_a_whole_card():
    fleet = Fleet(node("n", 16))
    fleet.submit("s", 4)
    fleet.submit("whole", gpus=1)

    assert fleet.submit("s-gap", 4) == ["s-gap"]
    assert churn(fleet, "whole", lifetime=6) <= PATIENCE + 3 * 6


def test_kept_room_moves_on_from_a_card_whose_action_does_not_end():
    fleet = Fleet(node("n", 16, 16))
    fleet.submit("s", 14)
    fleet.wait(1)
    fleet.submit("for-ever", 14)
    fleet.submit("whole", gpus=1)
    fleet.submit("s-gap t-gap", 2)
    fleet.wait(1)
    fleet.wait(PATIENCE)

    assert "room has been kept for it" in fleet.why("whole")
    assert churn(fleet, "whole", lifetime=6, size=2) < 10 * PATIENCE


def test_a_higher_priority_may_use_kept_room():
    fleet = Fleet(node("n", 16))
    fleet.submit("long", 4)
    fleet.submit("whole", gpus=1)
    fleet.submit("gap", 4)
    fleet.wait(1)
    fleet.wait(PATIENCE)

    assert fleet.submit("late", 4) == []
    assert "that room is kept for whole" in fleet.why("late")
    assert fleet.submit("urgent", 4, priority=1) == ["urgent"]
    fleet.planner.withdraw("whole")
    assert fleet.start() == ["late"]


def test_small_actions_do_not_starve_a_large_one_of_its_quota():
    fleet = Fleet(node("n", 80, cpus=64), quotas={"default": "16GiB"})
    fleet.submit("s", 4)
    fleet.submit("large", 16)

    assert churn(fleet, "large", lifetime=6) <= PATIENCE + 3 * 6


def test_small_actions_do_not_keep_the_only_worker_from_being_replaced_by_a_larger_type():
    fleet = Fleet(
        kind("small", 16, price=1), kind("big", 24, price=2), node("n", 16, type="small"), max_workers=1
    )
    fleet.submit("s", 4)
    fleet.submit("large", 20)

    assert churn(fleet, "large", lifetime=6) <= PATIENCE + 4 * 6


def test_a_higher_priority_preempts_as_little_as_it_must_and_gets_the_room():
    fleet = Fleet(kind("t", 16), node("n", 16))
    fleet.submit("firm", 4)
    fleet.submit("old", 6, preemptible=True)
    fleet.wait(100)
    fleet.submit("young", 4, preemptible=True)

    assert fleet.submit("urgent", 6, priority=1) == []
    assert fleet.preempted == ["young"]
    assert "preempted for it on node n" in fleet.why("urgent")
    assert not fleet.bought()
    assert fleet.submit("thief", 2, priority=1, memory="1GiB") == []
    assert fleet.finish("young", requeue=True) == ["urgent"]


@pytest.mark.parametrize(
    "running",
    [{"preemptible": False}, {"preemptible": True, "priority": 1}, {"preemptible": True, "node": "tiny"}],
)
def test_nothing_is_preempted_without_leave_a_higher_priority_and_a_use(running):
    fleet = Fleet(node("n", 16), node("tiny", 8))
    fleet.submit("a", 8, **{"node": "n"} | running)
    fleet.submit("firm", 4, node="n")
    fleet.submit("filler", 4, node="n")
    fleet.submit("urgent", 10, priority=1)

    assert fleet.preempted == []


def test_a_preemptible_action_makes_way_for_another_type_at_the_limit():
    fleet = Fleet(kind("small", 16), kind("big", 24), node("n", 16, type="small"), max_workers=1)
    fleet.submit("low", 4, preemptible=True)
    fleet.submit("urgent", 22, priority=1)
    fleet.wait(1)

    assert fleet.preempted == ["low"]
    fleet.finish("low", requeue=True)
    assert fleet.buy().release == ["n"]
    assert fleet.bought() == {"big": 1}
    assert fleet.boot() == ["urgent"]


def group(fleet, ids, size, **fields):
    return [fleet.request(id, size, **fields) for id in ids.split()]


def test_a_group_starts_together_in_order_and_its_first_node_waits_for_the_last():
    fleet = Fleet(kind("t", 16))
    fleet.planner.enqueue(*group(fleet, "r0 r1 r2", 10))

    assert fleet.start() == [] and fleet.bought() == {"t": 3}
    fleet.arrive("t-1")
    assert fleet.wait(300) == []
    assert not fleet.buy().release and len(fleet.claims) == 2
    assert fleet.boot() == ["r0", "r1", "r2"]


def test_nothing_is_rented_for_part_of_a_group():
    fleet = Fleet(kind("t", 16, most=2), node("n", 16, type="t"))
    fleet.submit("other", 10)
    fleet.planner.enqueue(*group(fleet, "r0 r1", 10))

    assert fleet.start() == [] and not fleet.bought()
    assert fleet.why("r1").startswith("Its group of 2 starts together")


def test_a_group_fits_even_where_the_policy_would_scatter_it():
    fleet = Fleet(node("a", 16), node("b", 10), policy="spread")
    fleet.planner.enqueue(fleet.request("r0", 8), fleet.request("r1", 10), fleet.request("r2", 8))

    assert fleet.start() == ["r0", "r1", "r2"]


def test_a_group_that_the_limits_could_never_hold_is_refused():
    fleet = Fleet(kind("t", 16, most=2))
    fleet.planner.check(*group(fleet, "a b c d", 8))

    with pytest.raises(ActionTooLarge, match=r"group's 5 actions .* holds 4 of them"):
        fleet.planner.check(*group(fleet, "a b c d e", 8))


def test_a_group_is_preempted_as_a_whole_also_after_a_restart():
    fleet = Fleet(node("a", 16), node("b", 16))
    for name in "ab":
        member = replace(fleet.request(f"on-{name}", 16, preemptible=True), group="g")
        fleet.planner.restore(member, name, [Slice(f"{name}/0", 0, 16384)])
    fleet.submit("urgent", 4, priority=1)

    assert sorted(fleet.preempted) == ["on-a", "on-b"]
