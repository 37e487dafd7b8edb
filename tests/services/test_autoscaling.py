from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rayfleet.planning.replicas import Sample, Scale, back_off, decide
from rayfleet.specs.service import Autoscaling


def follow(loads, start=1, **fields):
    """The replicas after each second's load, where None is a missing sample. They are ready at once."""
    scaling, samples, scale, sizes = Autoscaling.parse(fields), [], Scale(start), []
    for now, load in enumerate(loads, 1):
        if load is not None:
            samples.append(Sample(now, 1, load))
        scale = decide(scaling, samples, scale, ready=scale.replicas, in_use=False, now=now)
        sizes.append(scale.replicas)
    return sizes


@pytest.mark.parametrize(
    ("fields", "load", "replicas"),
    [
        ({}, 70, 1),
        ({}, 71, 2),
        ({"metric": "rps"}, 420, 3),
        ({"metric": "rps"}, 421, 4),
        ({"concurrency": 10}, 21, 3),
        ({"concurrency": 1}, 2.1, 3),
        ({"metric": "rps", "concurrency": 10}, 140, 1),
        ({"target": 10, "target_utilization": 100}, 30, 3),
        ({"max_scale": 2}, 1000, 2),
        ({"min_scale": 3}, 0, 3),
        ({"metric": "cpu"}, 240, 3),
        ({"metric": "cpu"}, 85, 1),
        ({"metric": "cpu"}, 0, 1),
        ({"metric": "memory", "target": "1GiB"}, 3000, 3),
    ],
)
def test_a_steady_load_gets_the_replicas_that_keep_each_at_its_target(fields, load, replicas):
    assert follow([load] * 70, **fields)[-1] == replicas


def test_a_surge_is_met_within_the_panic_window_and_held_for_a_whole_window():
    sizes = follow([50] * 60 + [700] * 6 + [0] * 140)
    assert sizes[65] == 10
    assert set(sizes[65:120]) == {10}
    assert sizes[-1] == 0


def test_a_rise_below_the_panic_threshold_is_met_by_the_stable_window():
    sizes = follow([280] * 70 + [420] * 60, start=4)
    assert (sizes[76], sizes[-1]) == (5, 6)


def test_each_step_down_at_most_halves_and_the_next_waits_two_seconds():
    assert follow([0] * 10, start=16, window=1) == [8, 8, 4, 4, 2, 2, 1, 1, 0, 0]


@pytest.mark.parametrize(
    ("fields", "seconds"),
    [({}, 60), ({"scale_to_zero_pod_retention_period": "1m5s"}, 125), ({"scale_down_delay": "30s"}, 90)],
)
def test_the_last_replica_goes_after_a_quiet_window_and_what_is_added_to_it(fields, seconds):
    assert follow([0.001] + [0] * 200, **fields).index(0) == seconds


def test_scale_down_delay_keeps_the_largest_recent_size():
    sizes = follow([210] * 20 + [70] * 60, start=3, window=6, scale_down_delay=30)
    assert set(sizes[:50]) == {3} and sizes[-1] == 1


def test_missing_samples_are_not_zero_load():
    assert set(follow([280] * 60 + [None] * 600, start=4)) == {4}
    assert set(follow([None] * 100, start=4)) == {4}


def test_a_few_quiet_samples_after_a_gap_do_not_stand_for_the_whole_window():
    sizes = follow([280] * 60 + [None] * 100 + [0] * 70, start=4)
    assert set(sizes[:210]) == {4} and sizes[-1] == 0


def test_a_waiting_request_wakes_a_service_before_any_sample_shows_it():
    assert decide(Autoscaling(), [], Scale(0), ready=0, in_use=True, now=0).replicas == 1


def test_an_open_stream_keeps_a_service_that_follows_rps():
    scaling, quiet = Autoscaling(metric="rps"), [Sample(1000, 1000, 0)]
    assert decide(scaling, quiet, Scale(1), ready=1, in_use=True, now=1000).replicas == 1
    assert decide(scaling, quiet, Scale(1), ready=1, in_use=False, now=1000).replicas == 0


def test_a_size_without_history_is_held_for_a_window():
    scaling = Autoscaling()
    held = Scale.assumed(4, scaling, now=1000)
    sizes = [
        decide(scaling, [Sample(now, 1000, 0)], held, ready=4, in_use=False, now=now).replicas
        for now in (1059, 1060)
    ]
    assert sizes == [4, 2]


def test_the_wait_for_a_replacement_doubles_up_to_five_minutes():
    assert [back_off(failures) for failures in (1, 2, 3, 4, 11, 10**6)] == [0, 1, 2, 4, 300, 300]


@settings(max_examples=40)
@given(
    loads=st.lists(st.none() | st.floats(0, 5000), min_size=2, max_size=40),
    fewest=st.integers(0, 3),
    most=st.integers(3, 40),
    window=st.integers(1, 10),
)
def test_any_load_keeps_the_bounds_and_never_loses_more_than_half(loads, fewest, most, window):
    sizes = follow(loads, start=3, min_scale=fewest, max_scale=most, window=window)
    assert all(fewest <= size <= most for size in sizes)
    assert all(after >= before // 2 for before, after in pairwise(sizes))
    assert all(size for load, size in zip(loads, sizes, strict=True) if load and load > 1e-3)
