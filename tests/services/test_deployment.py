"""One service's decisions, at times that the test chooses."""

import logging

import pytest

from rayfleet.errors import StoreError
from rayfleet.specs.service import ServiceSpec
from rayfleet_actors.head.services.deployment import Deployment, News
from rayfleet_actors.head.services.records import SHELF, Record, Version, load_record
from rayfleet_actors.head.services.views import service_view
from rayfleet_actors.head.stored import Unreadable
from rayfleet_actors.protocol.gateway import Load, Traffic
from rayfleet_actors.protocol.messages import Submitter
from rigs.disks import accept_events, refuse_events
from rigs.world import World

QUIET = Traffic({}, in_flight=0, queued=0, idle_since=0, load=[])


def record_with(**autoscaling):
    spec = ServiceSpec.parse({"name": "model", "command": "serve", "autoscaling": autoscaling})
    return Record(
        "model", None, 0, "sealed", "digest", trial=Version(1, spec, None, Submitter(), 0), versions=1
    )


def deployed(world, **autoscaling):
    record = record_with(**autoscaling)
    service = Deployment(world.scheduler, record, now=0)
    service.change(record, 0, News("deployed", record.latest))
    return service


def restarted(world):
    return Deployment(world.scheduler, load_record("model", world.store.shelf(SHELF).get("model")), now=0)


def failure_of(service):
    return service_view(service.replicas, "http://gateway", None)["failure"]


def test_a_failure_is_shown_only_once_a_restart_would_show_it_too():
    world = World()
    service = deployed(world, progress_deadline=10)

    refuse_events(world.store)
    with pytest.raises(StoreError):
        service.reconcile(QUIET, now=11)
    assert (failure_of(service), failure_of(restarted(world))) == (None, None)

    accept_events(world.store)
    service.reconcile(QUIET, now=12)
    assert "not ready within its progress_deadline" in failure_of(service)
    assert failure_of(restarted(world)) == failure_of(service)


def test_scaling_is_logged_with_the_load_behind_it(caplog):
    caplog.set_level(logging.INFO, "rayfleet_actors.head.services")
    service = deployed(World(), initial_scale=0, max_scale=3, target=2, target_utilization=100)
    service.reconcile(QUIET, now=1)

    service.reconcile(Traffic({}, in_flight=0, queued=8, idle_since=2, load=[Load(2, 1, 8, 8)]), now=2)

    assert caplog.messages == [
        "Service model, version 1: deployed",
        "Service model, version 1: serving",
        "Service model scales from 0 to 3: its concurrency is 8.0 now and 8.0 over its window, "
        "against 2 a replica (0 requests in flight, 8 queued; bounds 0 to 3)",
    ]


def test_a_stored_spec_that_new_input_could_not_be_still_gets_its_replicas():
    world = World()
    stored = record_with().dump() | {"added_later": True}
    stored["trial"]["spec"] |= {"env": {"RAYFLEET_ACTION_ID": "refused today"}, "added_later": True}
    world.store.shelf(SHELF).put("model", stored)

    restarted(world).reconcile(QUIET, now=1)

    [replica] = world.scheduler.actions()
    assert replica["spec"]["env"] == {"RAYFLEET_ACTION_ID": "refused today"}


@pytest.mark.parametrize(
    ("stored", "cause"),
    [
        (None, "not a JSON object"),
        (record_with().dump() | {"trial": None}, "it has no version"),
        (record_with().dump() | {"slots": {"a": 7}}, "slots.a"),
        (record_with().dump() | {"trial": record_with().trial.dump() | {"spec": []}}, "trial.spec"),
    ],
)
def test_a_damaged_record_is_refused_with_its_name_and_without_its_token(stored, cause):
    with pytest.raises(Unreadable, match=f"of the service model cannot be read .*{cause}") as refusal:
        load_record("model", stored)
    assert "sealed" not in str(refusal.value)
