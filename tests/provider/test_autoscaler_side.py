"""FleetProvider as the head's autoscaler drives it."""

import threading

import pytest
from ray.autoscaler import tags as ray_tags
from ray.autoscaler.node_launch_exception import NodeLaunchException

from rayfleet.protocol.exchange import CloudReport
from rayfleet_provider import FleetProvider, tags
from rayfleet_provider.cloud import CLUSTER_TAG, State
from rayfleet_provider.errors import Denied, NoCapacity, Throttled, Unreachable
from rigs.autoscaler import Head
from rigs.waiting import until


@pytest.fixture
def head(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYFLEET_STATE_DIR", str(tmp_path))
    return Head(tmp_path)


def test_our_names_for_rays_tags_are_rays():
    assert (tags.KIND, tags.TYPE, tags.STATUS, tags.LAUNCH_CONFIG, tags.RUNTIME_CONFIG, CLUSTER_TAG) == (
        ray_tags.TAG_RAY_NODE_KIND,
        ray_tags.TAG_RAY_USER_NODE_TYPE,
        ray_tags.TAG_RAY_NODE_STATUS,
        ray_tags.TAG_RAY_LAUNCH_CONFIG,
        ray_tags.TAG_RAY_RUNTIME_CONFIG,
        ray_tags.TAG_RAY_CLUSTER_NAME,
    )


def test_a_machine_that_the_cloud_still_denies_counts_as_starting_and_gets_its_tags_later(head):
    head.cloud.lag = 5
    head.launch()

    assert head.listing() == ["m1"]
    head.provider.set_node_tags("m1", {tags.STATUS: tags.UP_TO_DATE})
    assert head.provider.node_tags("m1")[tags.STATUS] == tags.UP_TO_DATE
    assert not head.provider.is_terminated("m1")

    assert head.listing(after=6) == ["m1"]
    assert head.cloud.machines["m1"].tags[tags.STATUS] == tags.UP_TO_DATE
    assert head.cloud.calls["launch"] == 1


def test_a_machine_that_was_listed_and_then_vanishes_is_gone_at_once(head):
    head.joined()
    del head.cloud.machines["m1"]

    assert head.listing() == []
    assert head.report.machines == []
    head.provider.terminate_nodes(["m1"])


def test_a_failed_listing_takes_no_machine_for_dead(head):
    head.joined()
    head.cloud.faults["list"] = Throttled("slow down")

    with pytest.raises(Throttled):
        head.listing(after=60)

    assert not head.provider.is_terminated("m1")
    assert [machine.id for machine in head.report.machines] == ["m1"]


def test_questions_about_machines_cost_no_call_beyond_the_listing(head):
    head.launch(200)
    head.cloud.calls.clear()

    for node_id in head.listing():
        assert head.provider.is_running(node_id) and head.provider.internal_ip(node_id)
        assert head.provider.node_tags(node_id)[tags.TYPE] == "small"

    assert head.cloud.calls == {"list": 1}


def test_the_rest_of_a_launch_goes_to_the_next_zone_and_the_full_one_is_not_asked_again(head):
    head.cloud.room["a"] = 1
    head.launch(3)
    assert [each.zone for each in head.cloud.machines.values()] == ["a", "b", "b"]

    head.cloud.calls.clear()
    head.launch()
    assert head.cloud.calls["launch"] == 1


def test_a_shortage_is_reported_in_the_clouds_words_and_costs_no_call_for_three_minutes(head):
    head.listing()
    head.cloud.room = {"a": 0, "b": 0}
    for _ in range(3):
        with pytest.raises(NodeLaunchException, match="zone a is sold out; zone b is sold out"):
            head.launch()
        head.cloud.now += 59
    assert head.cloud.calls["launch"] == 2
    assert head.report.shortages["small"].until == 1180

    head.cloud.room["b"] = 2
    head.launch(type="big")
    assert head.listing(after=4) == ["m1"] and head.report.shortages == {}
    head.launch()
    assert head.listing() == ["m1", "m2"]


def test_a_launch_that_falls_short_raises_and_keeps_what_it_got(head):
    head.cloud.room = {"a": 1, "b": 0}
    with pytest.raises(NodeLaunchException):
        head.launch(2)
    assert head.listing() == ["m1"]


def test_giving_a_machine_back_ends_the_shortage_of_its_type(head):
    head.cloud.room = {"a": 1}
    with pytest.raises(NodeLaunchException):
        head.launch(2)

    head.provider.terminate_nodes(["m1"])
    head.launch()

    assert head.listing() == ["m2"]


def test_what_cannot_succeed_is_tried_in_no_other_zone_and_reaches_the_scheduler(head):
    head.listing()
    head.cloud.faults["launch"] = Denied("not allowed to run instances")
    for _ in range(2):
        with pytest.raises(NodeLaunchException) as refusal:
            head.launch()

    assert refusal.value.category == "denied"
    assert head.cloud.calls["launch"] == 1
    assert head.report.shortages["small"].cause == "not allowed to run instances"


def test_a_launch_whose_reply_was_lost_is_found_by_the_next_and_never_doubled(head):
    head.cloud.lost_replies, head.cloud.lag = 1, 60
    with pytest.raises(NodeLaunchException):
        head.launch()

    assert head.listing(after=20) == []
    head.launch()

    assert head.listing() == list(head.cloud.machines) == ["m1"]


def test_a_lost_launch_that_was_since_listed_does_not_stand_in_for_a_new_one(head):
    head.cloud.lost_replies = 1
    with pytest.raises(NodeLaunchException):
        head.launch()

    assert head.listing(after=20) == ["m1"]
    head.launch()

    assert head.listing() == ["m1", "m2"]


def test_a_machine_stays_listed_and_is_terminated_again_until_the_cloud_confirms(head):
    head.joined()
    head.order(terminate=["m1"])
    head.cloud.faults["terminate"] = Unreachable("down for now")

    assert head.listing() == head.listing() == ["m1"]
    with pytest.raises(Unreachable):
        head.provider.terminate_nodes(["m1"])

    head.cloud.faults.clear()
    head.listing()
    assert head.listing() == [] and head.report.machines == []


def test_down_goes_on_asking_while_terminations_get_no_answer(head):
    head.joined()
    head.cloud.faults["terminate"] = Unreachable("down for now")
    down = FleetProvider({"cloud": "memory"}, "demo", cloud=head.cloud)

    for left in (["m1"], ["m1"], []):
        assert down.nodes_for_teardown({tags.KIND: "worker"}) == left
        down.terminate_nodes(left)
        head.cloud.faults.clear()


def test_a_termination_that_hangs_delays_no_other_machine(head):
    head.joined(2)
    released = threading.Event()
    head.cloud.faults["terminate"] = lambda: head.cloud.faults.clear() or released.wait()
    head.order(terminate=["m1"])
    head.provider.non_terminated_nodes({})
    until(lambda: not head.cloud.faults, every=0.001)

    head.provider.terminate_nodes(["m2"])
    head.launch()
    assert sorted(head.provider.non_terminated_nodes({})) == ["m1", "m3"]
    released.set()


def test_a_busy_machine_is_not_ended_as_idle_but_handed_back_to_the_autoscaler(head):
    head.joined(2)
    head.order(busy=["m1"])

    head.provider.terminate_nodes(["m1", "m2"])

    assert head.listing() == []
    assert [machine.id for machine in head.report.machines] == ["m1"]
    assert head.listing() == ["m1"]


def test_a_new_head_spares_inherited_workers_until_the_scheduler_has_spoken(head):
    head.joined()
    (head.state / "holds.json").unlink()
    head.start()
    head.listing()

    head.provider.terminate_nodes(["m1"])
    assert head.states() == {"m1": State.RUNNING}

    head.order()
    head.provider.terminate_nodes(["m1"])
    assert head.states() == {}


@pytest.mark.parametrize(
    "content", ['{"format": 99, "busy": []}', "", '{"busy": null}'], ids=["newer", "empty", "damaged"]
)
def test_no_worker_is_ended_as_idle_while_the_schedulers_orders_cannot_be_read(head, content):
    head.joined()
    head.launch()  # never joins, so it cannot be busy
    (head.state / "holds.json").write_text(content)
    assert head.listing() == ["m1", "m2"]

    head.provider.terminate_nodes(["m1", "m2"])
    assert head.states() == {"m1": State.RUNNING}

    head.order()
    head.provider.terminate_nodes(["m1"])
    assert head.states() == {}


def test_a_machine_that_never_joins_is_terminated_and_its_type_rested(head):
    head.start(fleet={"join_timeout": "10m"})
    head.joined()
    head.launch()
    head.listing()

    assert head.listing(after=599) == ["m1", "m2"]
    head.listing(after=2)

    assert head.listing() == ["m1"]
    assert "m2 did not join within 10m" in head.report.shortages["small"].cause


def test_an_old_worker_that_is_being_set_up_again_gets_a_new_deadline(head):
    head.joined()
    head.listing(after=86400)
    head.provider.set_node_tags("m1", {tags.STATUS: "setting-up"})

    head.listing(after=5)
    assert head.listing(after=5) == ["m1"]


@pytest.mark.parametrize("state", [State.STOPPED, State.DEAD])
def test_a_preempted_machine_is_no_capacity_and_does_not_pile_up(head, state):
    head.start(cache_stopped_nodes=True)
    head.joined()
    head.cloud.change("m1", state=state, can_stop=False)

    assert head.listing() == []
    assert head.states() == {}


def test_cached_machines_are_stopped_and_then_reused_before_new_ones(head):
    head.start(cache_stopped_nodes=True)
    head.joined()
    head.provider.terminate_nodes(["m1"])
    assert head.listing() == [] and head.report.machines[0].stopped

    head.launch(2)

    assert head.listing() == ["m1", "m2"]
    assert head.provider.node_tags("m1")[tags.STATUS] == "uninitialized"


def test_a_cached_machine_that_cannot_start_gives_way_to_a_new_one(head):
    head.start(cache_stopped_nodes=True)
    head.joined()
    head.provider.terminate_nodes(["m1"])
    head.listing()
    head.cloud.faults["resume"] = NoCapacity("its zone is sold out")

    head.launch()

    assert head.listing() == ["m2"]


def test_a_cached_machine_of_an_outdated_config_is_terminated_not_reused(head):
    head.start(cache_stopped_nodes=True)
    head.joined()
    head.provider.terminate_nodes(["m1"])
    head.listing()

    head.launch(launch_config="changed")
    head.listing()

    assert head.states() == {"m2": State.RUNNING}


@pytest.mark.parametrize("cache", [True, False])
def test_a_machine_that_a_user_stopped_keeps_its_disk_until_it_is_asked_for(head, cache):
    head.start(cache_stopped_nodes=cache)
    head.joined()
    head.order(stop=["m1"])
    head.listing()
    head.order()  # as a new head would find it
    head.start(cache_stopped_nodes=cache)
    head.listing()

    head.launch()
    assert head.states() == {"m1": State.STOPPED, "m2": State.RUNNING}

    head.order(resume=["m1"])
    head.launch()
    assert head.listing() == ["m1", "m2"]


def test_a_full_disk_does_not_stop_the_listing(head, monkeypatch):
    head.joined()

    def fail(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(CloudReport, "write", fail)
    assert head.listing() == ["m1"]


def between_listings(head, after=0):
    head.cloud.now += after
    head.provider.upkeep.between_listings()
    head.provider.upkeep.wait()


@pytest.mark.parametrize("status", ["uninitialized", "setting-up", tags.UP_TO_DATE])
def test_an_order_to_terminate_waits_neither_for_ray_nor_for_a_listing(head, status):
    head.launch(2)
    head.provider.set_node_tags("m1", {tags.STATUS: status})
    head.cloud.faults["list"] = Throttled("slow down")

    head.order(terminate=["m1"], busy=["m1", "m2"])
    between_listings(head)
    between_listings(head, after=1)

    assert head.states() == {"m2": State.RUNNING}
    assert head.cloud.calls["terminate"] == 1


def test_while_ray_is_stuck_a_termination_is_repeated_and_confirmed_even_from_damaged_orders(head):
    head.joined()
    head.order(terminate=["m1"])
    head.cloud.faults["terminate"] = Unreachable("down for now")
    between_listings(head)
    head.cloud.faults.clear()
    (head.state / "holds.json").write_text("\0\0")

    between_listings(head, after=21)
    between_listings(head, after=21)

    assert head.states() == {} and head.report.machines == []


def test_a_stop_that_hangs_does_not_hold_back_the_order_to_terminate(head):
    head.joined()
    released = threading.Event()
    head.cloud.faults["stop"] = released.wait
    head.cloud.change = lambda *_, **__: None
    head.order(stop=["m1"])
    head.provider.non_terminated_nodes({})

    head.order(terminate=["m1"])
    head.provider.upkeep.between_listings()

    until(lambda: not head.cloud.machines, "the termination")
    released.set()


def test_the_report_is_read_on_the_readers_clock_however_far_the_two_differ(head):
    head.listing()
    head.cloud.room = {"a": 0}
    head.cloud.now += 10
    with pytest.raises(NodeLaunchException):
        head.launch()

    report = CloudReport.read(head.state, now=50_000)

    assert 49_990 - 60 < report.listed_at <= 49_990  # less the real time since it was written
    assert report.shortages["small"].until - report.listed_at == pytest.approx(190)
