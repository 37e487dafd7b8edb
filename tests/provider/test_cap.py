"""max_hourly_cost binds whatever Ray's autoscaler asks the provider for."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml
from ray._private.event import event_logger
from ray.autoscaler.node_launch_exception import NodeLaunchException
from ray.core.generated.event_pb2 import Event

from rayfleet.protocol.catalog import NodeType, read_catalog
from rayfleet.specs.fields import InvalidFields
from rayfleet_provider.cloud import State
from rayfleet_provider.errors import Throttled, Unreachable
from rayfleet_provider.setup import cap, prepare
from rigs.autoscaler import Head
from rigs.cluster import example
from rigs.waiting import until

CATALOG = {
    "head": NodeType("head", 1, None, price=0.5, head=True).dump(),
    "small": NodeType("small", 1, None, price=1.0).dump(),
    "big": NodeType("big", 1, None, price=2.0).dump(),
    "unpriced": NodeType("unpriced", 1, None).dump(),
}
SETTINGS = {"catalog": CATALOG, "fleet": {"max_hourly_cost": 2.5}}


@pytest.fixture
def head(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYFLEET_STATE_DIR", str(tmp_path))
    monkeypatch.setenv("HOME", str(tmp_path))
    head = Head(tmp_path)
    head.start(**SETTINGS)
    head.listing()
    return head


def is_refused(head, type, count=1):
    try:
        head.launch(count, type)
    except NodeLaunchException as refusal:
        assert refusal.category == "cost_cap"
        return True
    return False


def test_a_batch_is_cut_to_the_cap_and_the_type_is_rented_again_as_soon_as_there_is_money(head):
    assert is_refused(head, "small", 5)
    assert head.listing() == ["m1", "m2"]
    assert "$3.50 an hour" in head.report.capped["small"] and head.report.shortages == {}

    head.provider.terminate_nodes(["m1"])
    head.listing()

    assert not is_refused(head, "small")
    assert head.report.capped == {}


def test_a_refusal_costs_no_call_needs_no_scheduler_and_is_shown_only_while_ray_asks(head):
    (head.state / "holds.json").unlink()

    assert is_refused(head, "unpriced")
    assert head.cloud.calls["launch"] == 0 and "fleet.prices" in head.report.capped["unpriced"]

    head.listing(after=31)
    assert head.report.capped == {}


def test_a_launch_that_is_under_way_or_not_yet_listed_has_its_money(head):
    head.cloud.lag = 60
    released = threading.Event()
    head.cloud.faults["launch"] = released.wait
    with ThreadPoolExecutor() as threads:
        first = threads.submit(head.launch, 1, "big")
        until(lambda: head.cloud.calls["launch"])
        head.cloud.faults.clear()
        was_refused = is_refused(head, "small")
        released.set()
        first.result()

    head.listing(after=10)
    assert was_refused and is_refused(head, "small")


def test_a_launch_whose_reply_was_lost_has_its_money_once(head):
    head.cloud.lost_replies, head.cloud.lag = 1, 100
    with pytest.raises(NodeLaunchException, match="connection broke"):
        head.launch(type="big")
    assert is_refused(head, "small")

    head.listing(after=20)
    head.cloud.faults["launch"] = Throttled("slow down")
    with pytest.raises(NodeLaunchException, match="slow down"):
        head.launch(type="big")
    head.cloud.faults.clear()
    assert is_refused(head, "small")

    head.listing(after=20)
    assert not is_refused(head, "big")
    assert list(head.cloud.machines) == ["m1"]


def test_the_money_for_a_launch_that_never_arrived_is_free_after_five_minutes(head):
    head.cloud.faults["launch"] = Unreachable("no answer")
    with pytest.raises(NodeLaunchException):
        head.launch(type="big")
    head.cloud.faults.clear()

    head.listing(after=299)
    assert is_refused(head, "small")
    head.listing(after=2)
    assert not is_refused(head, "small")


def test_a_stopped_machine_costs_nothing_and_is_resumed_only_within_the_cap(head):
    head.joined()
    head.order(stop=["m1"])
    head.listing()
    head.listing()
    assert not is_refused(head, "big")

    head.order(resume=["m1"])

    assert is_refused(head, "small")
    assert head.states() == {"m1": State.STOPPED, "m2": State.RUNNING}


def test_a_new_cap_binds_without_a_restart_and_outlasts_damage_to_the_file(head):
    file = head.state / "ray_bootstrap_config.yaml"
    provider = {"catalog": CATALOG, "fleet": {"max_hourly_cost": 1.5}}
    file.write_text(yaml.safe_dump({"cluster_name": "demo", "provider": provider}))
    assert is_refused(head, "big")

    file.write_text("")

    assert is_refused(head, "big") and not is_refused(head, "small")


def test_ray_jobs_are_told_of_a_refusal_but_not_each_time_that_ray_asks(head, monkeypatch):
    monkeypatch.setattr(event_logger, "_event_logger", {})
    monkeypatch.setattr(logging.getLogger("_ray_event_logger"), "handlers", [])
    events = event_logger.get_event_logger(Event.SourceType.AUTOSCALER, head.state)  # as Ray's monitor does

    for _ in range(5):
        assert is_refused(head, "unpriced")
        head.listing(after=5)

    events.logger.handlers[0].close()
    (line,) = (head.state / "events/event_AUTOSCALER.log").read_text().splitlines()
    assert "max_hourly_cost" in event_logger.parse_event(line).message


def test_up_asks_ray_for_no_more_min_workers_than_the_cap_allows(capsys):
    types = {name: {"node_config": {"cpus": 1}, "min_workers": 2} for name in ("dear", "cheap")}
    fleet = {"prices": {"dear": 2, "cheap": 0.5}, "max_hourly_cost": 3}

    cluster = prepare.fill_out(example(types=types, fleet=fleet, max_workers=4))

    for name, count in {"dear": 1, "cheap": 2}.items():
        assert cluster["available_node_types"][name]["min_workers"] == count
        assert read_catalog(cluster)[name].min_workers == count
    assert "allows only 1 of the 2 min_workers of type dear" in capsys.readouterr().err


def test_a_head_that_alone_passes_the_cap_is_refused():
    cap.check_head(SETTINGS)
    with pytest.raises(InvalidFields, match=r"head alone costs \$0.50"):
        cap.check_head({"catalog": CATALOG, "fleet": {"max_hourly_cost": 0.4}})
