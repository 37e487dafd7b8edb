import pytest
from hypothesis import given
from hypothesis import strategies as st

from rayfleet_actors.head.pools.kubernetes import causes
from rayfleet_actors.head.pools.kubernetes.logs import Cursor, Reading
from rigs.sdk import one_node_fleet
from rigs.waiting import until

NOON, LATER = "2030-01-01T12:00:00Z", "2030-01-01T12:00:09Z"


def stamped(lines):
    return b"".join(b"2030-01-01T12:00:00.%09dZ %s\n" % line for line in lines)


@given(
    lines=st.lists(st.tuples(st.integers(1, 4), st.binary(max_size=5).filter(lambda b: b"\n" not in b))),
    breaks=st.lists(st.integers(0, 400), max_size=4),
    size=st.integers(1, 90),
)
def test_a_log_broken_off_anywhere_goes_on_without_loss_or_repeats(lines, breaks, size):
    whole, cursor, read = stamped(lines), Cursor(), b""
    for end in [*breaks, len(whole)]:
        reading = Reading(cursor)
        read += b"".join(reading.feed(whole[:end][at : at + size]) for at in range(0, end, size))
        cursor = reading.cursor
        assert not reading.missed

    assert read == b"".join(text + b"\n" for _, text in lines)


def test_a_log_that_was_rotated_meanwhile_goes_on_and_says_so():
    before = Reading(Cursor())
    before.feed(stamped([(1, b"a long first line")]))
    after = Reading(before.cursor)

    assert (after.feed(stamped([(3, b"third")])), after.missed) == (b"third\n", True)


def test_a_nodes_time_zone_and_the_kubelets_complaints_do_not_show():
    reading = Reading(Cursor())

    assert (
        reading.feed(b"2030-01-01T14:00:05.5+02:00 hi\nunable to retrieve container logs for x://1")
        == b"hi\n"
    )
    assert reading.query["sinceTime"] == "2030-01-01T12:00:03Z"


def ended(code, reason="Error", finished=LATER):
    state = {"terminated": {"exitCode": code, "reason": reason, "finishedAt": finished}}
    return {"containerStatuses": [{"name": "main", "state": state}]}


def disrupted(reason, at):
    condition = {"type": "DisruptionTarget", "status": "True", "reason": reason, "lastTransitionTime": at}
    return {"conditions": [condition]}


@pytest.mark.parametrize(
    ("status", "outcome"),
    [
        (ended(0) | disrupted("PreemptionByScheduler", NOON), "lost"),
        (ended(0, finished=NOON) | disrupted("EvictionByEvictionAPI", LATER), "exited"),
        (ended(137, finished=NOON) | disrupted("TerminationByKubelet", LATER), "lost"),
        (ended(137) | {"phase": "Failed", "reason": "Evicted"}, "overrun"),
        (ended(137, "ContainerStatusUnknown"), "lost"),
        (ended(0, "OOMKilled"), "exited"),
        (ended(255, "Unknown"), "lost"),
        ({"phase": "Failed", "reason": "UnexpectedAdmissionError"}, "lost"),
    ],
)
def test_a_command_is_blamed_only_for_what_it_did(status, outcome):
    assert causes.ending({"metadata": {}, "status": status}).outcome == outcome


@pytest.mark.slow
@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "has no kubeconfig at"), ("token: [hunter2", "not valid YAML"), ("", "cannot be used")],
)
def test_a_missing_or_broken_kubeconfig_shows_in_nodes_and_holds_nothing_else_up(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "config").write_text(content)
    with one_node_fleet(tmp_path, kubernetes={"kubeconfig": str(tmp_path / "config")}) as rig:
        action = rig.fleet.submit(pool="kubernetes", image="train")

        until(lambda: cause in action.why(), "the cause")
        assert cause in rig.fleet.nodes()[-1]["reason"]
        assert "hunter2" not in action.why()
        assert rig.fleet.services.list() == []
        assert rig.fleet.submit(["true"]).wait(timeout=60).state == "succeeded"
