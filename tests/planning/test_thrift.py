import pytest

from rayfleet.planning.model import Purchase
from rayfleet.planning.purchase.replacement import LEAST_AGE
from rayfleet.planning.queue.dispatch import LONGEST_DECLINE
from rigs.planning import Fleet, kind, node

ONE, EIGHT = kind("one", 16, price=1), kind("eight", *[16] * 8, price=8, cpus=64)
HOUR = 3600


def large_node_just_emptied(run_time, **settings):
    fleet = Fleet(ONE, EIGHT, **settings)
    fleet.submit("large", gpus=8)
    fleet.buy()
    fleet.boot()
    fleet.wait(run_time)
    fleet.finish("large")
    return fleet


def test_where_actions_run_long_a_small_one_waits_for_a_small_node():
    fleet = large_node_just_emptied(HOUR)

    assert fleet.submit("small", 4) == []
    assert fleet.bought() == {"one": 1}
    assert fleet.why("small") == "It is waiting for a new node of type one to start."
    assert fleet.boot() == ["small"]
    fleet.wait(10)
    assert fleet.buy().release == ["eight-1"]


@pytest.mark.parametrize(
    ("run_time", "settings", "fields"),
    [
        (60, {}, {}),
        (HOUR, {"max_workers": 1}, {}),
        (HOUR, {"max_hourly_cost": 8.5}, {}),
        (HOUR, {"policy": "best-fit"}, {}),
        (HOUR, {}, {"priority": 1}),
        (HOUR, {}, {"preemptible": True}),
        (HOUR, {}, {"node": "eight"}),
    ],
)
def test_otherwise_it_takes_the_room_that_there_is(run_time, settings, fields):
    assert large_node_just_emptied(run_time, **settings).submit("small", 4, **fields) == ["small"]


def test_it_takes_the_large_node_after_all_if_the_small_one_is_slow_to_come():
    fleet = large_node_just_emptied(HOUR, linger="1h")
    fleet.submit("small", 4)
    fleet.buy()

    assert fleet.wait(LONGEST_DECLINE) == ["small"]
    assert fleet.buy().withdraw == ["one-2"]


def test_it_takes_the_large_node_at_once_if_the_cloud_has_no_small_one():
    fleet = large_node_just_emptied(HOUR)
    fleet.submit("small", 4)
    fleet.buy()
    fleet.planner.set_shortages({"one": "no capacity"})

    assert fleet.start() == ["small"]


def test_an_idle_large_worker_is_not_taken_for_free_where_actions_run_long():
    fleet = large_node_just_emptied(HOUR)
    fleet.lose("eight-1")
    fleet.planner.set_outside(idle={"eight": 1}, busy={})
    fleet.submit("small", 4)

    assert fleet.bought() == {"one": 1}


def test_after_lasting_actions_a_type_is_chosen_whose_second_card_the_next_can_use():
    fleet = Fleet(kind("lean", 16, 16, price=6, cpus=16), kind("ample", 16, 16, price=8, cpus=64))
    rented = []
    for id in "abc":
        fleet.submit(id, gpus=1, cpus=12)
        rented += fleet.buy().claim
        fleet.boot()
        fleet.wait(HOUR)

    assert rented == ["lean", "ample"] and len(fleet.running) == 3


@pytest.mark.parametrize(("settings", "linger"), [({}, 900), ({"linger": "10s"}, 10)])
def test_a_type_that_is_rented_again_and_again_lingers_longer_unless_linger_is_set(settings, linger):
    fleet = large_node_just_emptied(10 * HOUR, **settings)
    fleet.lose("eight-1")
    fleet.submit("a b c", gpus=1)
    fleet.buy()
    fleet.boot()
    fleet.finish("a")

    fleet.wait(linger - 1)
    assert fleet.buy().release == []
    fleet.wait(1)
    assert len(fleet.buy().release) == 1


def alone_on_a_large_node(small=ONE, age=LEAST_AGE, **settings):
    fleet = Fleet(small, EIGHT, node("dear", *[16] * 8, type="eight", cpus=64), **settings)
    fleet.submit("mover", 4, preemptible=True)
    fleet.wait(age)
    return fleet


def test_a_cheaper_node_is_rented_for_preemptible_actions_which_move_when_it_is_ready():
    fleet = alone_on_a_large_node()

    assert fleet.buy() == Purchase(claim=["one"])
    fleet.wait(90)
    assert fleet.buy() == Purchase()
    fleet.boot()
    fleet.wait(60)
    [eviction] = fleet.buy().evict
    assert eviction.id == "mover" and "saves $7.00 an hour" in eviction.reason
    assert fleet.finish("mover", requeue=True) == ["mover"]
    assert fleet.running["mover"].node == "one-1"
    assert fleet.buy() == Purchase(release=["dear"])


@pytest.mark.parametrize(
    "obstacle",
    [
        {"small": kind("one", 16, price=7)},
        {"small": kind("one", 16)},
        {"age": LEAST_AGE - 1},
        {"max_workers": 1},
        {"max_hourly_cost": 8.5},
    ],
)
def test_no_replacement_is_rented_for_a_doubtful_saving_or_past_a_limit(obstacle):
    assert alone_on_a_large_node(**obstacle).buy() == Purchase()


def test_a_replacement_is_withdrawn_when_its_actions_end():
    fleet = alone_on_a_large_node()
    fleet.buy()
    fleet.finish("mover")

    assert fleet.buy().withdraw == ["one-1"]


def test_a_replacement_that_never_comes_is_given_up_and_its_actions_run_on():
    fleet = alone_on_a_large_node()
    fleet.buy()
    fleet.wait(1000)

    assert fleet.buy() == Purchase(withdraw=["one-1"])
    fleet.wait(1000)
    assert fleet.buy() == Purchase()
