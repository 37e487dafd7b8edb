"""The provider of a head that may have been replaced."""

from contextlib import suppress
from types import SimpleNamespace
from unittest import mock

import pytest
from ray.autoscaler.node_launch_exception import NodeLaunchException

from rayfleet.protocol import epochs
from rayfleet.protocol.epochs import Epoch, Tenure
from rayfleet.protocol.exchange import CloudReport, MachineOrders
from rayfleet_provider import FleetProvider, tags
from rayfleet_provider.autoscale import upkeep
from rayfleet_provider.autoscale.fence import Fence, NotInCharge
from rayfleet_provider.setup.runner import FleetRunner
from rigs.heads import MemoryObjects
from rigs.memory_cloud import MemoryCloud, worker_tags

JOINED = worker_tags("small") | {tags.STATUS: tags.UP_TO_DATE}


class HeldBack(Exception):
    pass


class Head:
    def __init__(self, state, monkeypatch):
        self.state = state
        self.cloud = MemoryCloud()
        self.objects = MemoryObjects({})
        self.add_head()
        self.worker = self.cloud.launch({}, JOINED, 1, zone="a", key="worker")[0].id
        monkeypatch.setenv("RAYFLEET_STATE_DIR", str(state))
        monkeypatch.setattr(Fence, "of", lambda cloud, state: Fence(cloud, self.objects, state, self.now))
        config = {"cloud": "memory", "on_head": True}
        self.provider = FleetProvider(config, "demo", cloud=self.cloud, clock=self.now)

    def now(self):
        return self.cloud.now

    def add_head(self):
        key = f"head-{len(self.cloud.machines)}"
        self.cloud.launch({}, {tags.KIND: tags.HEAD, tags.TYPE: "head"}, 1, zone="a", key=key)

    def record_epoch(self, number):
        return epochs.create(self.objects, Epoch(number, f"id{number}", f"head-{number}", "h", "o", 0))

    def take_charge(self):
        Tenure(str(self.objects), self.record_epoch(1), in_charge=True).write(self.state)

    def list_for_autoscaler(self, meanwhile=None):
        """Give the listing, or None if it is held back. `meanwhile` happens while it is."""

        def pause(seconds):
            if meanwhile is None:
                raise HeldBack
            meanwhile()

        with suppress(HeldBack), mock.patch.object(upkeep, "time", SimpleNamespace(sleep=pause)):
            listed = self.provider.non_terminated_nodes({})
            self.provider.upkeep.wait()
            return listed
        return None


@pytest.fixture
def head(tmp_path, monkeypatch):
    return Head(tmp_path, monkeypatch)


def test_a_replaced_head_changes_no_machine_though_its_scheduler_has_not_looked(head):
    head.take_charge()
    MachineOrders().write(head.state)
    assert head.list_for_autoscaler()
    provider = head.provider
    runner = FleetRunner(None, provider.cloud, lambda: provider.instance(head.worker))
    before = dict(head.cloud.machines)

    head.record_epoch(2)  # in the middle of the autoscaler's pass

    with pytest.raises(NotInCharge, match="replaced by head-2"):
        provider.terminate_node(head.worker)
    with pytest.raises(NodeLaunchException):
        provider.create_node({}, worker_tags("small"), 1)
    with pytest.raises(NotInCharge):
        runner.run("ray stop")
    with suppress(NotInCharge):
        provider.set_node_tags(head.worker, {tags.STATUS: tags.UPDATE_FAILED})
    MachineOrders(terminate=[head.worker]).write(head.state)
    head.objects.is_cut = True
    assert head.list_for_autoscaler() is None
    assert head.cloud.machines == before


def test_a_new_head_only_reports_until_its_scheduler_has_taken_charge_and_then_spares_the_workers(head):
    lost = head.cloud.launch({}, JOINED, 1, zone="a", key="lost")[0].id

    def restore_for_an_hour():
        assert head.worker in [machine.id for machine in CloudReport.read(head.state).machines]
        head.cloud.now += 3600
        head.cloud.terminate([lost])
        head.take_charge()

    assert head.list_for_autoscaler(meanwhile=restore_for_an_hour) == ["m1", head.worker]

    head.provider.terminate_node(head.worker)
    assert head.worker in head.cloud.machines


def test_without_the_bucket_the_only_head_still_gives_machines_back(head):
    head.take_charge()
    head.objects.is_cut = True
    MachineOrders(terminate=[head.worker]).write(head.state)

    assert head.list_for_autoscaler()
    assert head.worker not in head.cloud.machines


def test_without_the_bucket_one_of_two_heads_changes_nothing_until_it_answers_again(head):
    head.take_charge()
    head.objects.is_cut = True
    head.add_head()
    MachineOrders(terminate=[head.worker]).write(head.state)

    assert head.list_for_autoscaler() is None
    assert head.worker in head.cloud.machines

    head.objects.mend()
    head.cloud.now += 11
    assert head.list_for_autoscaler()
    assert head.worker not in head.cloud.machines


def test_a_damaged_record_of_the_epoch_keeps_no_machine_from_ending_and_lifts_no_fence(head):
    head.take_charge()
    head.list_for_autoscaler()
    (head.state / epochs.TENURE_FILE).write_text("")
    MachineOrders(terminate=[head.worker]).write(head.state)

    head.list_for_autoscaler()
    assert head.worker not in head.cloud.machines

    head.record_epoch(2)
    assert head.list_for_autoscaler() is None
