"""What the provider relies on, asked of every cloud."""

import contextlib
import json
import uuid
from dataclasses import dataclass

import pytest
from ray.autoscaler.node_launch_exception import NodeLaunchException

from rayfleet_provider import FleetProvider
from rayfleet_provider.cloud import CLUSTER_TAG, State
from rayfleet_provider.clouds import cloud_class
from rayfleet_provider.errors import NoCapacity
from rigs import hosts
from rigs.aws import aws_rig
from rigs.cluster import temporary_home
from rigs.gcp import gcp_rig, tpu_rig
from rigs.memory_cloud import worker_tags
from rigs.waiting import until

pytestmark = pytest.mark.slow


class LocalRig:
    def __init__(self, home):
        self.provider, self.node_config = {"cloud": "local"}, {"cpus": 2}
        self._clusters = home / ".rayfleet" / "clusters"

    def alive(self):
        return {file.parent.name for file in self._clusters.glob("*/nodes/*/node.json")}

    def out_of_capacity(self, out):
        self.node_config["out_of_capacity"] = out


@contextlib.contextmanager
def local_rig():
    with temporary_home() as home:
        yield LocalRig(home)


class SshRig:
    def __init__(self, network):
        self._hosts = network.hosts
        addresses = [host.address for host in network.hosts]
        self.provider = {"cloud": "ssh", "access": {"auth": network.auth, "hosts": addresses, "ports": {}}}
        self.node_config = {"hosts": addresses}

    def _claims(self):
        return [host.home / ".rayfleet" / "claims" / f"host{host.folder.name}.json" for host in self._hosts]

    def alive(self):
        return {json.loads(file.read_text())["id"] for file in self._claims() if file.exists()}

    def out_of_capacity(self, out):
        for file in self._claims():
            file.parent.mkdir(parents=True, exist_ok=True)
            stranger = {"format": 1, "id": "theirs", "tags": {CLUSTER_TAG: "strangers"}}
            file.write_text(json.dumps(stranger)) if out else file.unlink(missing_ok=True)


@contextlib.contextmanager
def ssh_rig():
    with hosts.network(3) as network:
        yield SshRig(network)


RIGS = {"local": local_rig, "ssh": ssh_rig, "aws": aws_rig, "gcp": gcp_rig, "tpu": tpu_rig}


@pytest.fixture(scope="module", params=RIGS)
def rig(request):
    with RIGS[request.param]() as made:
        yield made


@dataclass
class Clusters:
    rig: object

    def cloud(self, name="ours"):
        """As a new process would have it, knowing nothing yet."""
        return cloud_class(self.rig.provider["cloud"])(self.rig.provider, name)

    def launch(self, cloud, count=1, key=None):
        config, key = self.rig.node_config, key or str(uuid.uuid4())
        tags = {**worker_tags("small"), CLUSTER_TAG: cloud.cluster_name, "rayfleet-launch": key}
        return cloud.launch(config, tags, count, zone=cloud.zones(config)[0], key=key)

    def listed(self, name="ours"):
        return {each.id: each for each in self.cloud(name).instances() if each.state is not State.ENDING}

    def wait_for(self, node_id, state):
        def reached():
            if hasattr(clock := getattr(self.rig, "clock", None), "sleep"):
                clock.sleep(10)
            found = self.listed().get(node_id)
            return found if found and found.state is state else None

        return until(reached, f"{node_id} to be {state}")


@pytest.fixture
def clusters(rig):
    clusters = Clusters(rig)
    yield clusters
    rig.out_of_capacity(False)
    for name in ("ours", "theirs"):
        cloud = clusters.cloud(name)
        if left := [each.id for each in cloud.instances() if each.state is not State.ENDING]:
            cloud.terminate(left)
    assert rig.alive() == set()


def test_a_machine_is_listed_with_its_tags_and_address_until_it_is_terminated(clusters):
    cloud = clusters.cloud()
    [launched] = clusters.launch(cloud)

    cloud.tag(launched.id, {"ray-node-status": "up-to-date", "extra": "1"})
    running = clusters.wait_for(launched.id, State.RUNNING)
    assert running.private_ip
    expected = {
        "ray-node-status": "up-to-date",
        "extra": "1",
        "ray-user-node-type": "small",
        CLUSTER_TAG: "ours",
    }
    assert expected.items() <= running.tags.items()

    cloud.terminate([launched.id])
    cloud.terminate([launched.id])
    assert clusters.listed() == {}
    assert cloud.calls


def test_repeating_a_launch_with_its_key_finds_the_same_machines(clusters):
    key = str(uuid.uuid4())
    first = {each.id for each in clusters.launch(clusters.cloud(), 2, key)}
    second = {each.id for each in clusters.launch(clusters.cloud(), 2, key)}

    assert first == second == set(clusters.listed())
    assert len(clusters.rig.alive()) == len(first)


def test_a_shortage_is_typed_and_leaves_no_machine(clusters):
    clusters.rig.out_of_capacity(True)

    with pytest.raises(NoCapacity):
        clusters.launch(clusters.cloud())
    with pytest.raises(NodeLaunchException) as refusal:
        FleetProvider(clusters.rig.provider, "ours").create_node(
            clusters.rig.node_config, worker_tags("small"), 1
        )

    assert refusal.value.category == "no_capacity"
    assert clusters.listed() == {}


def test_a_machine_that_can_stop_comes_back_with_its_id_and_tags(clusters):
    cloud = clusters.cloud()
    [launched] = clusters.launch(cloud)
    if not clusters.wait_for(launched.id, State.RUNNING).can_stop:
        assert clusters.rig.provider["cloud"] == "ssh" or "acceleratorType" in clusters.rig.node_config
        return

    cloud.stop([launched.id])
    clusters.wait_for(launched.id, State.STOPPED)
    assert FleetProvider(clusters.rig.provider, "ours").non_terminated_nodes({}) == []
    cloud.resume(launched.id)

    assert clusters.wait_for(launched.id, State.RUNNING).tags["ray-user-node-type"] == "small"


def test_down_finds_every_machine_of_its_cluster_stopped_ones_too_and_no_other(clusters):
    [theirs] = clusters.launch(clusters.cloud("theirs"))
    FleetProvider(clusters.rig.provider, "ours").create_node(
        clusters.rig.node_config, worker_tags("small"), 2
    )
    first, _ = clusters.listed().values()
    if first.can_stop:
        clusters.wait_for(first.id, State.RUNNING)
        clusters.cloud().stop([first.id])

    provider = FleetProvider(clusters.rig.provider, "ours")
    doomed = provider.nodes_for_teardown({"ray-node-type": "worker"})
    provider.terminate_nodes([*doomed, theirs.id])

    assert len(doomed) == 2
    assert clusters.listed() == {}
    assert list(clusters.listed("theirs")) == [theirs.id]
