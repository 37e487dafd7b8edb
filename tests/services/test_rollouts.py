"""How versions prove themselves and are given up, on the real scheduler and in the test's own time."""

from dataclasses import replace

import pytest

from rayfleet.specs.service import ServiceSpec
from rayfleet_actors.head.services.deployment import Deployment
from rayfleet_actors.head.services.records import SHELF, Record, Version, load_record
from rayfleet_actors.head.services.views import service_view
from rayfleet_actors.protocol.gateway import EndpointStatus, Traffic
from rayfleet_actors.protocol.messages import Submitter
from rigs.world import World

FOR_EVER = float("inf")


class Rig:
    """Each replica is ready from its start, and lives for its version's lifetime."""

    def __init__(self, replicas=1):
        self.world = World()
        self.replicas = replicas
        self.lifetimes = {}
        self.started = {}
        self.never_ready = set()
        self.record = Record("model", None, 0, "sealed", "digest")
        self.service = None

    def deploy(self, lifetime=FOR_EVER, **fields):
        record = self.service.record.copy() if self.service else self.record
        scaling = {"min_scale": self.replicas, "max_scale": self.replicas}
        spec = ServiceSpec.parse({"name": "model", "command": "serve", "autoscaling": scaling, **fields})
        record.versions += 1
        record.trial = Version(record.versions, spec, None, Submitter(), self.world.now)
        self.lifetimes[record.versions] = lifetime
        self.service = self.service or Deployment(self.world.scheduler, record, self.world.now)
        self.service.change(record, self.world.now)

    def restart(self):
        record = load_record("model", self.world.store.shelf(SHELF).get("model"))
        self.service = Deployment(self.world.scheduler, record, self.world.now)

    def run(self, seconds, step=1):
        for _ in range(seconds // step):
            self.world.now += step - 1
            self.world.run(1)
            self.service.reconcile(Traffic(self._endpoints(), 0, 0, 0, []), self.world.now)
        return service_view(self.service.replicas, "http://gateway", None)

    def _endpoints(self):
        endpoints = {}
        for vm, key in self.world.processes():
            age = self.world.now - self.started.setdefault(key.action, self.world.now)
            slot = self.service.record.slots[key.action]
            if age >= self.lifetimes[slot.version]:
                self.world.exit(vm, key, 1)
            elif slot.retired_at is None:
                is_ready = key.action not in self.never_ready
                endpoints[f"{key.action}/{key.number}"] = EndpointStatus(is_ready, 0, ready_for=age)
        return endpoints

    def running(self):
        return sorted(self.service.record.slots[key.action].version for _, key in self.world.processes())


@pytest.fixture
def rig():
    rig = Rig()
    rig.deploy()
    assert rig.run(30)["state"] == "ready"
    return rig


def test_a_new_version_serves_only_once_it_has_stayed_ready(rig):
    rig.deploy()
    view = rig.run(8)
    assert (view["version"], view["reason"]) == (1, "version 2 is ready, and must stay so for 10s")
    assert (rig.run(12)["version"], rig.running()) == (2, [2])


def test_a_version_that_answers_and_dies_seconds_later_never_serves(rig):
    [good] = rig.started
    rig.deploy(lifetime=7)
    view = rig.run(60)
    assert "version 2 lost 3 replicas in a row" in view["failure"]
    assert [each["id"] for each in view["instances"]] == [good]


def test_a_version_that_crashes_soon_after_it_took_over_is_rolled_back_also_across_a_restart(rig):
    rig.deploy(lifetime=30, auth="none")
    view = rig.run(25)
    assert (view["version"], view["auth"], rig.running()) == (2, "none", [2])
    rig.restart()

    view = rig.run(120)

    assert (view["state"], view["version"], view["auth"], rig.running()) == ("ready", 1, "token", [1])
    assert "version 2 lost 3 replicas in a row" in view["failure"]


def test_a_version_that_was_steady_is_not_rolled_back(rig):
    rig.deploy()
    rig.run(80)
    rig.lifetimes[2] = 1
    assert (rig.run(60)["version"], len(rig.service.record.kept_versions)) == (2, 1)


def test_a_crash_loop_ends_and_a_new_deployment_mends_it_without_delay(rig):
    rig.lifetimes[1] = 1
    assert rig.run(1800, step=10)["failure"] is None
    view = rig.run(3600, step=10)
    assert (view["state"], len(rig.started), rig.running()) == ("failed", 20, [])
    assert "lost 20 replicas in a row" in rig.service.replicas.route().refusal

    rig.deploy()
    assert rig.run(30)["state"] == "ready"


def test_replicas_that_crash_rarely_are_replaced_for_ever(rig):
    rig.lifetimes[1] = 90
    assert rig.run(3600, step=10)["failure"] is None
    assert len(rig.started) > 20


def test_replicas_that_crash_together_count_once():
    rig = Rig(replicas=4)
    rig.deploy(cpus=0.1)
    rig.run(30)
    rig.deploy(cpus=0.1)
    rig.run(30)
    for vm, key in rig.world.processes():
        rig.world.exit(vm, key, 1)
    assert (rig.run(20)["failure"], rig.running()) == (None, [2] * 4)


def test_a_handover_that_gets_no_further_is_undone_at_its_deadline():
    rig = Rig(replicas=2)
    rig.deploy(cpus=0.1)
    rig.run(30)
    rig.deploy(cpus=0.1)
    while rig.run(1)["version"] == 1:
        pass
    rig.never_ready.add(list(rig.service.record.slots)[-1])
    assert rig.run(500, step=10)["state"] == "updating"

    view = rig.run(200, step=10)

    assert "version 2 got no further replica ready within its progress_deadline" in view["failure"]
    assert rig.running() == [1, 1]


def test_a_replica_that_kills_its_nodes_gets_no_successor(rig):
    for _ in range(10):
        for vm, _ in rig.world.processes():
            rig.world.destroy(vm)
        view = rig.run(40)
    assert "may be what kills its nodes" in view["failure"]
    assert (len(rig.started), rig.world.workers()) == (1, [])


def test_times_stored_before_the_clock_was_set_back_put_off_no_deadline(rig):
    rig.deploy()
    rig.never_ready.add(list(rig.service.record.slots)[-1])
    record = rig.service.record
    record.trial = replace(record.trial, deployed_at=rig.world.now + 900)
    rig.run(1)
    rig.restart()
    assert "was not ready within" in rig.run(610, step=10)["failure"]
