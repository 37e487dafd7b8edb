from dataclasses import replace

import pytest

from rayfleet.planning.pricing.faults import FIRST_PAUSE, GRACE
from rigs.planning import GIB, Fleet, kind, node

T4 = kind("t4", 16, 16, price=1, simulated=False)
FAULTS = {
    "no driver": lambda cards: tuple(replace(one, mib=0, unusable="no driver") for one in cards),
    "no cards": lambda cards: (),
    "one in MIG mode": lambda cards: (replace(cards[0], mib=0, unusable="MIG mode"), cards[1]),
    "one lost": lambda cards: (replace(cards[0], unusable="GPU is lost"), cards[1]),
    "one missing": lambda cards: cards[:1],
}


def faulty(id, fault="no driver", **more):
    sound = node(id, 15, 15, **{"type": "t4"} | more)
    return replace(sound, cards=FAULTS[fault](sound.cards))


def boot_faulty(fleet, fault="no driver"):
    for id in list(fleet.claims):
        del fleet.claims[id]
        fleet.planner.remove_claim(id)
        fleet.add(faulty(id, fault))
    return fleet.start()


def paused_fleet(*more, fault="no driver"):
    fleet = Fleet(T4, *more)
    fleet.submit("a", gpus=2)
    for _ in range(2):
        assert fleet.bought() == {"t4": 1}
        boot_faulty(fleet, fault)
    return fleet


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_first_node_teaches_nothing_and_is_replaced(fault):
    fleet = Fleet(T4)
    fleet.submit("a", gpus=2)
    fleet.buy()
    boot_faulty(fleet, fault)

    assert fleet.planner.impossible() == fleet.planner.capacities() == {}
    assert fleet.bought() == {"t4": 1}
    assert fleet.boot(cards=[15, 15]) == ["a"]
    assert fleet.planner.capacities()["t4"].card_mib == (15 * GIB, 15 * GIB)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_type_whose_nodes_are_all_faulty_is_tried_ever_more_rarely_and_nothing_fails(fault):
    fleet, rented = Fleet(T4), []
    fleet.submit("a b c", gpus=2)
    for _ in range(288):
        fleet.wait(300)
        rented.append(len(fleet.buy().claim))
        boot_faulty(fleet, fault)
        fleet.planner.check(fleet.requests["a"])
        assert not fleet.planner.impossible()

    assert list(filter(None, rented)) == [3, 1, 1, 1, 1, 1, 1]
    assert not fleet.nodes


def test_why_names_the_fault_and_the_next_try():
    fleet = paused_fleet()

    assert not fleet.bought()
    assert "type t4 is not tried again for 15m" in fleet.why("a")
    assert "t4-2 had card 0 unusable: no driver" in fleet.why("a")


def test_another_type_is_rented_meanwhile():
    assert paused_fleet(kind("l4", 24, 24, price=3)).bought() == {"l4": 1}


def test_a_paused_type_is_still_rented_for_what_its_nodes_can_do():
    fleet = paused_fleet(fault="one in MIG mode")

    assert fleet.submit("b c d e", gpus=1) == ["b", "c"]
    assert fleet.bought() == {"t4": 2}


def test_one_sound_node_ends_the_doubt():
    fleet = paused_fleet()
    fleet.submit("b c", gpus=2)
    fleet.wait(FIRST_PAUSE)

    assert fleet.bought() + fleet.bought() == {"t4": 1}
    assert fleet.boot() == ["a"]
    assert fleet.bought() == {"t4": 2}


def test_a_node_whose_driver_comes_late_is_waited_for():
    fleet = Fleet(replace(T4, max_workers=1), faulty("late"))
    fleet.submit("a", 4)
    fleet.wait(GRACE - 1)

    assert fleet.buy().release == []
    fleet.add(node("late", 15, 15, type="t4"))
    assert fleet.start() == ["a"]


@pytest.mark.parametrize("head", [False, True])
def test_what_only_a_faulty_node_could_run_waits_for_it(head):
    fleet = Fleet(replace(T4, head=head), faulty("n", head=head))
    members = [fleet.request(id, gpus=1, node="n") for id in "ab"]
    fleet.planner.check(*members)
    fleet.planner.enqueue(*members)

    assert fleet.start() == [] and fleet.planner.impossible() == {}


def test_cards_that_the_cluster_file_leaves_out_are_no_fault():
    fleet = Fleet(T4, node("n", 15, type="t4"), cards={"t4": [0]})

    assert fleet.planner.capacities()["t4"].card_mib == (15 * GIB,)


def test_a_type_whose_machines_have_shrunk_is_measured_again_once_no_larger_one_is_up():
    fleet = Fleet(T4, node("old", 24, 24, type="t4"), node("new", 15, 15, type="t4"))
    assert fleet.planner.capacities()["t4"].card_mib == (24 * GIB, 24 * GIB)
    fleet.lose("old")
    fleet.submit("a", 20)
    fleet.buy()
    fleet.boot(cards=[15, 15])

    assert list(fleet.planner.impossible()) == ["a"]
    assert not fleet.bought()
