import subprocess

import pytest
from ray.autoscaler.node_launch_exception import NodeLaunchException

from rayfleet.protocol.catalog import read_catalog
from rayfleet_provider.clouds.gcp import GcpCloud
from rigs.ec2_gce_fleet import CLUSTER, Head, cluster_file, down, prepared, worker_tags

pytestmark = pytest.mark.slow

RUNTIME = {"runtimeVersion": "tpu-ubuntu2204-base"}


class Recorder:
    """Stands where Ray's runners expect the `subprocess` module."""

    def __init__(self):
        self.commands = []
        self.failing_host = None

    def check_call(self, command, **_):
        self.commands.append(text := " ".join(command))
        if command[0] == "rsync" and f"@{self.failing_host}:" in text:
            raise subprocess.CalledProcessError(23, command)

    def check_output(self, command, **_):
        self.check_call(command)
        return b""

    def on(self, address):
        return "\n".join(command for command in self.commands if f"@{address} " in command)


def slice_runner(tpu, recorder, node_config=None, internal=False):
    head = Head(tpu, cluster_file(tpu, node_config))
    [node] = head.add()
    auth = {"ssh_user": "ubuntu", "ssh_private_key": "key"}
    return head.provider.get_command_runner("", node, auth, CLUSTER, recorder, internal)


@pytest.mark.parametrize(
    ("accelerator", "resources"),
    [
        ({"acceleratorType": "v4-16"}, {"TPU": 4, "TPU-v4-16-head": 1}),
        ({"acceleratorType": "v5litepod-8"}, {"TPU": 8, "TPU-v5litepod-8-head": 1}),
        ({"acceleratorConfig": {"type": "V4", "topology": "2x2x4"}}, {"TPU": 4, "TPU-v4-32-head": 1}),
    ],
)
def test_a_tpu_type_offers_its_chips_and_the_head_resource_to_plain_ray_work(gce, accelerator, resources):
    cluster = prepared(cluster_file(gce, accelerator | RUNTIME))

    assert cluster["available_node_types"]["gpu"]["resources"].items() >= resources.items()
    assert not read_catalog(cluster)["gpu"].claimable
    assert Head(gce, cluster).add() == list(gce.tpus)


def test_only_zones_that_have_tpus_are_asked_for_them(gce):
    gce.tpu_zones = {"us-central1-b"}
    head = Head(gce, prepared(cluster_file(gce, {"acceleratorType": "v4-8"} | RUNTIME)))

    assert head.add() == head.nodes()
    assert "roles/tpu.admin" in {binding["role"] for binding in gce.policy["bindings"]}
    assert gce.calls["nodes.create"] == 1


def test_a_tpu_can_be_the_head(tpu):
    cluster = prepared(cluster_file(tpu))
    node_config = cluster["head_node"] | cluster["available_node_types"]["head"]["node_config"]

    Head(tpu, cluster).provider.create_node(node_config, worker_tags() | {"ray-node-type": "head"}, 1)

    assert [node["serviceAccount"]["email"] for node in tpu.tpus.values()] == list(tpu.accounts)


def test_a_preempted_tpu_is_no_capacity_and_is_deleted(tpu):
    head = Head(tpu)
    [node] = head.add()

    tpu.tpus[node]["state"] = "PREEMPTED"

    assert head.nodes() == []
    assert not tpu.alive()


def test_a_slow_creation_that_fails_after_its_reply_was_lost_moves_to_the_next_zone(tpu):
    tpu.takes["nodes.create"] = 200
    tpu.no_capacity.add("us-central1-a")
    tpu.lose_reply("nodes.create")

    [node] = Head(tpu).add()

    assert "/us-central1-b/" in tpu.tpus[node]["name"]


def test_a_quota_is_told_from_throttling_though_both_are_429(tpu):
    head = Head(tpu)
    tpu.refuse("nodes.create", 429, "RESOURCE_EXHAUSTED", "Quota exceeded for 'Requests per minute'", times=2)
    head.add()
    tpu.refuse("nodes.create", 429, "RESOURCE_EXHAUSTED", "Quota limit 'TPUV4' has been exceeded. Limit: 0.")

    with pytest.raises(NodeLaunchException) as raised:
        head.add()

    assert (raised.value.category, tpu.calls["nodes.create"]) == ("quota", 3 + 2)


def test_down_finds_tpus_after_their_type_has_left_the_file(tpu):
    Head(tpu).add()
    del tpu.provider["tpu_zones"]

    down(tpu)

    assert not tpu.alive()


def test_a_project_without_the_tpu_api_is_asked_only_once(gce):
    gce.refuse("nodes.list", 403, "PERMISSION_DENIED", "Cloud TPU API has not been used in this project.")
    cloud = GcpCloud(gce.provider, CLUSTER)

    assert cloud.instances() == cloud.instances() == []
    assert gce.calls["nodes.list"] == 2  # one for each zone


@pytest.mark.parametrize(
    "accelerator", [{"acceleratorType": "v4-32"}, {"acceleratorConfig": {"type": "V4", "topology": "2x2x4"}}]
)
def test_a_command_runs_on_every_host_and_only_the_first_gets_the_head_resource(tpu, accelerator):
    recorder = Recorder()
    runner = slice_runner(tpu, recorder, accelerator | RUNTIME, internal=True)

    runner.run("ray start", environment_variables={"RAY_OVERRIDE_RESOURCES": {"TPU": 4, "TPU-v4-32-head": 1}})

    [node] = tpu.tpus.values()
    ran = [recorder.on(host["ipAddress"]) for host in node["networkEndpoints"]]
    assert ["ray start" in text for text in ran] == [True] * 4
    assert ["TPU-v4-32-head" in text for text in ran] == [True, False, False, False]


def test_a_copy_that_fails_on_one_host_of_a_slice_is_an_error(tpu, tmp_path):
    recorder = Recorder()
    runner = slice_runner(tpu, recorder)
    [node] = tpu.tpus.values()
    recorder.failing_host = node["networkEndpoints"][1]["accessConfig"]["externalIp"]

    with pytest.raises(Exception, match=r"rsync|SSH command failed"):
        runner.run_rsync_up(str(tmp_path), "/code")
