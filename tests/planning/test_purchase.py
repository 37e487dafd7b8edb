import random
from collections import Counter
from functools import cache

import pytest

from rayfleet.errors import ActionTooLarge
from rayfleet.planning.model import Capacity, Claim, Purchase
from rayfleet.planning.purchase.shrink import SETTLING
from rigs.planning import GIB, Fleet, kind, node

SMALL, BIG = kind("small", 16, price=0.53), kind("big", 24, 24, price=1.5)


def test_pending_slices_share_one_new_node():
    fleet = Fleet(SMALL, BIG)
    fleet.submit("a b", 5)

    assert fleet.bought() == {"small": 1}
    fleet.submit("c", 5)
    assert fleet.buy() == Purchase()
    assert fleet.why("c") == "It is waiting for a new node of type small to start."
    assert fleet.boot() == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("ids", "size", "wanted"),
    [("a", 20, {"big": 1}), ("a b", 10, {"small": 2}), ("a b c d e", 10, {"big": 1, "small": 1})],
)
def test_the_cheapest_set_of_types_is_claimed(ids, size, wanted):
    fleet = Fleet(SMALL, BIG)
    fleet.submit(ids, size)

    assert fleet.bought() == wanted


@pytest.mark.parametrize("seed", range(25))
def test_a_purchase_is_near_the_optimum_and_is_never_added_to(seed):
    chance = random.Random(seed)
    prices = {16: 0.53, 24: 0.75, 40: 1.3}
    sizes = [chance.choice([3, 4, 5, 7, 10, 13, 20]) for _ in range(6)]

    @cache
    def optimum(left, rooms=()):
        if not left:
            return 0
        size, rest = left[0], left[1:]
        shared = (
            optimum(rest, (*rooms[:at], room - size, *rooms[at + 1 :]))
            for at, room in enumerate(rooms)
            if room >= size
        )
        new = (price + optimum(rest, (*rooms, card - size)) for card, price in prices.items() if card >= size)
        return min([*shared, *new])

    fleet = Fleet(*(kind(str(card), card, price=price) for card, price in prices.items()))
    for number, size in enumerate(sizes):
        fleet.submit(f"a{number}", size)

    assert sum(prices[int(name)] for name in fleet.buy().claim) <= optimum(tuple(sizes)) * 1.1
    for claim in chance.sample(list(fleet.claims), len(fleet.claims)):
        fleet.arrive(claim)
        fleet.start()
        assert fleet.buy() == Purchase()
    assert len(fleet.running) == len(sizes)


def test_when_workers_are_limited_larger_ones_are_claimed():
    fleet = Fleet(SMALL, BIG, max_workers=1)
    fleet.submit("a b", 10)

    assert fleet.bought() == {"big": 1}


def test_the_last_worker_goes_to_the_highest_priority():
    fleet = Fleet(kind("t4", 16, price=0.5), kind("l4", 24, price=1, model="L4"), max_workers=1)
    fleet.submit("a b c", 5, gpu_model="T4")
    fleet.submit("urgent", 2, gpu_model="L4", priority=1)

    assert fleet.bought() == {"l4": 1}
    assert "the cluster is at its max_workers of 1" in fleet.why("a")


def test_the_hourly_cap_counts_the_head_and_is_never_passed():
    fleet = Fleet(kind("head", price=0.1, head=True), SMALL, max_hourly_cost=1.6)
    fleet.submit("a b c", 10)

    assert fleet.bought() == {"small": 2}
    assert "max_hourly_cost of $1.60" in fleet.why("c")


def test_a_known_price_is_preferred_and_without_prices_the_smaller_type():
    priced, unpriced = Fleet(kind("unknown", 16), SMALL), Fleet(kind("big", 24, 24), kind("small", 16))
    for fleet in (priced, unpriced):
        fleet.submit("a", 5)
        assert fleet.bought() == {"small": 1}


def test_withdrawing_the_only_action_withdraws_its_claim_but_not_a_named_one():
    fleet = Fleet(SMALL, BIG)
    fleet.submit("a", 20)
    fleet.buy()
    fleet.planner.add_claim(Claim("mine", "small", name="lab"))
    fleet.planner.withdraw("a")

    assert fleet.buy().withdraw == ["big-1"]


def test_claims_that_are_left_half_empty_are_merged():
    fleet = Fleet(SMALL)
    fleet.submit("a", 9)
    fleet.submit("b", 7)
    fleet.buy()
    fleet.submit("c", 10)
    fleet.submit("d", 6)
    fleet.buy()
    fleet.planner.withdraw("a")
    fleet.planner.withdraw("c")

    assert len(fleet.buy().withdraw) == 1


def test_a_shortage_moves_the_claim_to_the_next_type_and_is_named():
    fleet = Fleet(SMALL, BIG)
    fleet.submit("a", 5)
    fleet.buy()
    fleet.planner.set_shortages({"small": "no capacity"})

    assert fleet.buy() == Purchase(claim=["big"], withdraw=["small-1"])
    assert "small cannot be launched at present (no capacity)" in fleet.why("a")


def test_at_the_limit_the_next_type_is_claimed_once_the_short_claim_is_gone():
    fleet = Fleet(SMALL, BIG, max_workers=1)
    fleet.submit("a", 5)
    fleet.buy()
    fleet.planner.set_shortages({"small": "no capacity"})

    assert fleet.bought() + fleet.bought() == {"big": 1}


def test_a_worker_that_is_already_paid_for_is_claimed_first_and_a_busy_one_only_counts():
    fleet = Fleet(SMALL, BIG, max_workers=1)
    fleet.submit("a", 5)

    fleet.planner.set_outside(idle={}, busy={"small": 1})
    assert not fleet.bought()
    fleet.planner.set_outside(idle={"big": 1}, busy={})
    assert fleet.bought() == {"big": 1}


def test_min_workers_are_claimed_on_need_before_a_cheaper_launch():
    fleet = Fleet(SMALL, kind("kept", 24, price=2, min_workers=1))

    assert not fleet.bought()
    fleet.submit("a", 5)
    assert fleet.bought() == {"kept": 1}


def test_a_type_that_proves_too_small_is_not_launched_again():
    fleet = Fleet(kind("liar", 24, price=1, simulated=False), kind("honest", 40, price=3))
    fleet.submit("a", 20)

    assert fleet.bought() == {"liar": 1}
    assert fleet.boot(cards=[12]) == []
    assert fleet.bought() == {"honest": 1}
    assert fleet.planner.capacities()["liar"].card_mib == (12 * GIB,)


@pytest.mark.parametrize("advertised", [16, None])
def test_a_type_that_may_be_too_small_is_tried_with_one_node(advertised):
    fleet = Fleet(kind("t4", advertised, simulated=False))
    fleet.submit("a b c", 15.5)

    assert fleet.bought() + fleet.bought() == {"t4": 1}
    fleet.boot(cards=[15])
    reasons = fleet.planner.impossible()
    assert sorted(reasons) == ["a", "b", "c"] and "largest card on offer holds 15GiB" in reasons["a"]
    assert not fleet.bought()


def test_a_stored_capacity_is_used_after_a_restart_and_one_faulty_node_does_not_lower_it():
    fleet = Fleet(kind("t4", 16, simulated=False))
    fleet.planner.learn("t4", Capacity([15 * GIB], 64 * GIB, ["Tesla T4"]))
    fleet.add(node("broken", type="t4"))
    fleet.submit("a b", 15)

    assert fleet.bought() == {"t4": 2}
    assert fleet.planner.largest_slice(fleet.requests["a"].need) == 15 * GIB


def test_an_action_for_a_node_that_is_gone_is_impossible_but_not_while_it_may_be_late():
    fleet = Fleet(SMALL)
    fleet.submit("a", 4, node="i-1")

    assert fleet.planner.impossible() == {}
    fleet.planner.remove_node("i-1")
    assert list(fleet.planner.impossible()) == ["a"]


def test_a_node_stays_while_an_action_runs_and_goes_after_the_linger():
    fleet = Fleet(SMALL, node("n", 16, type="small"), node("pinned", type="other", pinned=True), linger="10s")
    fleet.submit("a", 4)
    fleet.wait(100_000)

    assert fleet.buy().release == []
    fleet.finish("a")
    fleet.wait(9.9)
    assert fleet.buy().release == []
    fleet.wait(0.1)
    assert fleet.buy().release == ["n"]


def test_the_only_machine_is_not_given_back_and_rented_again_because_of_strangers():
    fleet = Fleet(kind("only", 16, most=1), node("n", 16, type="only", foreign=12))
    fleet.submit("a", 8)
    fleet.wait(60)

    assert fleet.buy() == Purchase()


def test_an_empty_node_makes_way_for_a_type_that_is_needed_without_lingering():
    fleet = Fleet(SMALL, BIG, node("n", 16, type="small"), max_workers=1, linger="1h")
    fleet.submit("a", 20)

    assert fleet.buy().release == ["n"]
    assert fleet.bought() == {"big": 1}


def two_nodes_in_use(**fields):
    fleet = Fleet(SMALL, BIG, node("cheap", 16, type="small"))
    fleet.submit("stays", 4)
    fleet.add(node("dear", 24, 24, type="big"))
    fleet.submit("blocker", 12, node="cheap")
    fleet.submit("mover", 6, **fields)
    fleet.finish("blocker")
    return fleet


def test_new_work_goes_where_it_lets_the_costliest_node_empty():
    fleet = two_nodes_in_use()
    fleet.submit("new", 2)

    assert fleet.running["new"].node == "cheap"


def test_preemptible_actions_move_off_a_costly_node_and_their_room_is_kept():
    fleet = two_nodes_in_use(preemptible=True)
    fleet.wait(SETTLING)

    assert [one.id for one in fleet.buy().evict] == ["mover"]
    assert fleet.submit("thief", 10) == []
    assert fleet.finish("mover", requeue=True) == ["mover"]
    assert fleet.running["mover"].node == "cheap"
    assert fleet.buy().release == ["dear"]


def test_an_action_that_is_not_preemptible_is_never_moved():
    fleet = two_nodes_in_use()
    fleet.wait(10 * SETTLING)

    assert fleet.buy() == Purchase()


@pytest.mark.slow
def test_a_long_queue_claims_all_that_the_limits_allow():
    fleet = Fleet(
        kind("small", 16, price=1, most=300), kind("big", 24, 24, price=4, most=50), max_workers=400
    )
    for size in (3, 7, 20):
        fleet.queue(" ".join(f"a{size}-{number}" for number in range(1500)), size)
    fleet.start()

    assert Counter(fleet.buy().claim) == {"small": 300, "big": 50}
    assert fleet.buy() == Purchase()


@pytest.mark.parametrize(
    ("fields", "settings", "words"),
    [
        (
            {"gpu_memory": 100},
            {},
            "gpu_memory is 100GiB, but the largest card on offer holds 24GiB (node type 'big')",
        ),
        ({"gpu_memory": 50, "split": True}, {}, "hold 48GiB together"),
        ({"gpus": 3}, {}, "gpus is 3, but the largest node on offer has 2"),
        ({"cpus": 9}, {}, "has 8 CPUs"),
        ({"memory": "1TiB"}, {}, "holds 64GiB"),
        ({"gpus": 1, "gpu_model": "H100"}, {}, "gpu_model is H100, but the cards on offer are T4"),
        ({"node": "nope"}, {}, "one of the types small, big"),
        ({"spot": True}, {}, "no node type that it may use is a spot type"),
        ({"gpu_memory": 20, "node": "small"}, {}, "largest card that it may use holds 16GiB"),
        ({"gpus": 1}, {"quotas": {"default": "10GiB"}}, "at least 16GiB of GPU memory, but the quota"),
        (
            {"gpu_memory": 20},
            {"max_hourly_cost": 1},
            "'big' at $1.50 an hour, but max_hourly_cost leaves only $1.00",
        ),
    ],
)
def test_what_could_never_run_is_refused_with_what_is_on_offer(fields, settings, words):
    fleet = Fleet(SMALL, BIG, kind("tpu", 200, cpus=100, claimable=False), **settings)

    with pytest.raises(ActionTooLarge) as refusal:
        fleet.planner.check(fleet.request("a", **fields))
    assert words in str(refusal.value)


def test_a_cap_forbids_a_type_whose_price_is_unknown():
    fleet = Fleet(kind("unknown", 16), max_hourly_cost=100)

    with pytest.raises(ActionTooLarge, match="price is unknown"):
        fleet.planner.check(fleet.request("a", 4))
