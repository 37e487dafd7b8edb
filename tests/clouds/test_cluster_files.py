"""The examples, and files that a cloud would refuse."""

import pytest
import yaml

from rayfleet.protocol.catalog import read_catalog
from rayfleet.specs.fields import InvalidFields
from rayfleet_provider.setup import prepare
from rigs.aws import aws_rig
from rigs.ec2_gce_fleet import EXAMPLES, Head, prepared
from rigs.gcp import gcp_rig

pytestmark = pytest.mark.slow

GPU = "available_node_types.gpu.node_config"
EC2 = {"InstanceType": "g5.xlarge"}
VM = {"machineType": "g2-standard-8"}
TPU = {"acceleratorType": "v4-8", "runtimeVersion": "tpu-ubuntu2204-base"}


def example(name):
    return yaml.safe_load((EXAMPLES / f"{name}.yaml").read_text())


@pytest.mark.parametrize(
    ("name", "cards"),
    [
        ("aws", {"head": [], "t4-spot": ["T4"], "t4": ["T4"], "a10g": ["A10G"]}),
        ("gcp", {"head": [], "t4": ["T4"], "l4-spot": ["L4"], "l4": ["L4"]}),
        ("gcp-tpu", {"head": [], "one-host": [], "four-hosts": []}),
    ],
)
def test_an_example_passes_ray_ups_preparation_and_each_of_its_types_launches(name, cards):
    cluster = example(name)
    # The cap admits no type without a price, and the rig's price list has only a few.
    cluster["provider"].setdefault("fleet", {}).setdefault("prices", dict.fromkeys(cards, 1.0))
    region, project = cluster["provider"]["region"], cluster["provider"].get("project_id")
    with gcp_rig(region=region, project=project) if project else aws_rig(region=region) as rig:
        head = Head(rig, prepared(cluster))

        launched = [node for type_name in cards for node in head.add(type_name=type_name)]

        assert head.nodes() == sorted(launched)
        assert len(launched) == len(cards)
        catalog = read_catalog(head.cluster)
        assert {each.name: [card.model for card in each.cards] for each in catalog.values()} == cards


def refusal(name, node_config=None, provider=None, **fields):
    cluster = example(name) | fields
    cluster["provider"] |= {"fleet": {}} | (provider or {})
    if node_config is not None:
        cluster["available_node_types"]["gpu"] = {"node_config": node_config}
    with pytest.raises(InvalidFields) as raised:
        prepare.check(cluster)
    return str(raised.value)


@pytest.mark.parametrize(
    ("name", "node_config", "message"),
    [
        ("aws", {}, ".InstanceType: is required"),
        ("aws", {"instance_type": "g5.xlarge"}, "did you mean 'InstanceType'?"),
        ("aws", EC2 | {"SubnetIds": "subnet-1"}, ".SubnetIds: is 'subnet-1', but should be a list"),
        ("aws", EC2 | {"SubnetId": "subnet-1", "SubnetIds": ["subnet-2"]}, "keep only SubnetIds"),
        ("aws", EC2 | {"InstanceMarketOptions": {"SpotOptions": {"MaxPrice": 0.4}}}, "put it in quotes"),
        (
            "aws",
            EC2 | {"InstanceMarketOptions": {"SpotOptions": {"SpotInstanceType": "persistent"}}},
            "one-time",
        ),
        (
            "aws",
            EC2 | {"BlockDeviceMappings": [{"Ebs": {"VolumeSize": "1GB"}}]},
            "[0].Ebs.VolumeSize: is '1GB'",
        ),
        ("aws", EC2 | {"DisableApiTermination": True}, "would keep `down`"),
        ("aws", EC2 | {"SecurityGroups": ["default"]}, "as SecurityGroupIds"),
        ("aws", EC2 | {"NetworkInterfaces": [{"DeviceIndex": 0}]}, "needs both SubnetId and Groups"),
        ("gcp", {}, ".machineType: is required"),
        ("gcp", {"machineType": "t2a-standard-4"}, "not for Arm"),
        ("gcp", VM | {"scheduling": [{"preemtible": True}]}, "did you mean 'preemptible'?"),
        ("gcp", VM | {"labels": {"team": "Vision Lab"}}, "write vision_lab"),
        ("gcp", VM | {"guestAccelerators": [{"acceleratorType": "nvidia-l4"}]}, "and acceleratorCount"),
        ("gcp", VM | {"deletionProtection": True}, "would keep `down`"),
        ("gcp", {"acceleratorType": "v4-8"}, ".runtimeVersion: is required"),
        ("gcp", TPU | {"acceleratorType": "tpu"}, "Write acceleratorType: v5litepod-8"),
        ("gcp", TPU | {"acceleratorConfig": {"type": "V4", "topology": "2x2x1"}}, "cannot both be set"),
    ],
)
def test_a_node_config_that_cannot_work_is_refused_with_its_field_and_fix(name, node_config, message):
    text = refusal(name, node_config)

    assert text.startswith(GPU)
    assert message in text


@pytest.mark.parametrize(
    ("name", "provider", "message"),
    [
        ("aws", {"region": "Ohio"}, "provider.region: should name one AWS region"),
        ("aws", {"availability_zone": "us-west-2a"}, "'us-west-2a' is not in us-east-2"),
        ("aws", {"availability_zone": ["us-east-2a"]}, "commas between several zones"),
        ("aws", {"availability_zones": "us-east-2a"}, "did you mean 'availability_zone'?"),
        ("aws", {"aws_credentials": {"key": "x"}}, "aws_access_key_id"),
        ("aws", {"cloudwatch": {"agent": {}}}, "provider.cloudwatch: is not supported"),
        ("gcp", {"project_id": None}, "provider.project_id: is required"),
        ("gcp", {"availability_zone": "us-east1-b"}, "should name a zone of us-central1"),
        ("gcp", {"disable_node_updaters": True}, "remove it"),
    ],
)
def test_a_provider_section_that_cannot_work_is_refused(name, provider, message):
    assert message in refusal(name, provider=provider)


def test_an_own_key_on_ec2_needs_its_key_pairs_name():
    assert "node_config.KeyName: is required" in refusal("aws", auth={"ssh_private_key": "~/key.pem"})


def test_names_that_gce_cannot_keep_in_labels_are_refused_with_ones_that_it_can():
    types = {"ray.head.default": {"node_config": VM}}

    text = refusal(
        "gcp", cluster_name="Team.A", available_node_types=types, head_node_type="ray.head.default"
    )

    assert "write team_a" in text
    assert "write ray_head_default" in text
