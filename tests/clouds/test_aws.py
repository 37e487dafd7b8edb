import base64
from unittest import mock

import pytest
from ray.autoscaler.node_launch_exception import NodeLaunchException

from rayfleet.protocol.catalog import CardOffer, NoticeSource, read_catalog
from rayfleet_provider.clouds.aws import AwsCloud
from rayfleet_provider.errors import BadConfig, Denied, NoCapacity, QuotaExceeded
from rigs.aws import aws_rig
from rigs.ec2 import NEWEST_IMAGE
from rigs.ec2_gce_fleet import CLUSTER, Head, cluster_file, down, prepared, worker_tags

pytestmark = pytest.mark.slow

SPOT = {"InstanceMarketOptions": {"MarketType": "spot"}}


def subnets(ec2):
    return {
        each["AvailabilityZone"][-1]: each["SubnetId"] for each in ec2.client().describe_subnets()["Subnets"]
    }


def describe(ec2, **node_config):
    return AwsCloud(ec2.provider, CLUSTER).describe(ec2.node_config | node_config)


def test_down_ends_1050_instances_though_a_call_takes_1000(ec2):
    ec2.crowd(1050, worker_tags() | {"ray-cluster-name": CLUSTER})

    down(ec2)

    assert not ec2.alive()
    assert ec2.calls["TerminateInstances"] == 2


def test_one_instance_that_has_vanished_does_not_save_the_others_of_its_batch(ec2):
    cloud = AwsCloud(ec2.provider, CLUSTER)
    nodes = ec2.crowd(64, {"ray-cluster-name": CLUSTER})
    cloud.instances()
    ec2.forget(nodes[40])

    cloud.terminate(nodes)

    assert not ec2.alive()
    assert ec2.calls["TerminateInstances"] <= 14


def test_an_instance_too_new_to_be_known_is_still_terminated(ec2):
    head, ec2.lag = Head(ec2), 20

    head.provider.terminate_nodes(head.add(2))

    assert not ec2.alive()


def test_an_instance_that_is_still_stopping_is_waited_for_before_it_is_started(ec2):
    head, ec2.stop_takes = Head(ec2), 20
    [node] = head.add()
    head.provider.cloud.stop([node])

    head.provider.cloud.resume(node)

    assert ec2.instances("running") == [node]


def test_a_spot_worker_is_terminated_even_where_stopped_nodes_are_kept(ec2):
    head = Head(ec2, cluster_file(ec2, ec2.node_config | SPOT))
    [node] = head.add()
    head.provider.set_node_tags(node, {"ray-node-status": "up-to-date"})

    head.provider.terminate_nodes([node])

    assert not ec2.alive()


def test_a_worker_that_powers_off_is_terminated_but_a_head_keeps_its_disk(ec2):
    head = Head(ec2)
    [worker] = head.add()
    head.provider.create_node(ec2.node_config, worker_tags() | {"ray-node-type": "head"}, 1)
    [head_id] = ec2.alive() - {worker}

    for node in (worker, head_id):
        ec2.power_off(node)

    assert ec2.alive() == {head_id}


def test_the_users_tags_are_kept_but_cannot_hide_an_instance_from_its_cluster(ec2):
    tags = [{"Key": "team", "Value": "vision"}, {"Key": "ray-cluster-name", "Value": "other"}]
    node_config = ec2.node_config | {"TagSpecifications": [{"ResourceType": "instance", "Tags": tags}]}

    [node] = Head(ec2, cluster_file(ec2, node_config)).add()

    expected = {"team": "vision", "ray-cluster-name": CLUSTER, "Name": f"ray-{CLUSTER}-worker"}
    assert ec2.tags(node).items() >= expected.items()


@pytest.mark.parametrize(
    ("status", "code", "error"),
    [
        (500, "InsufficientInstanceCapacity", NoCapacity),
        (400, "Unsupported", NoCapacity),
        (400, "SpotMaxPriceTooLow", NoCapacity),
        (400, "InsufficientFreeAddressesInSubnet", NoCapacity),
        (400, "VcpuLimitExceeded", QuotaExceeded),
        (400, "MaxSpotInstanceCountExceeded", QuotaExceeded),
        (401, "AuthFailure", Denied),
        (400, "RequestExpired", Denied),
        (400, "InvalidAMIID.NotFound", BadConfig),
    ],
)
def test_a_refusal_that_repeating_cannot_mend_costs_one_call(ec2, status, code, error):
    ec2.refuse("RunInstances", status, code)

    with pytest.raises(error, match=code):
        AwsCloud(ec2.provider, CLUSTER).launch(ec2.node_config, {}, 1, zone="us-east-1a", key="key")

    assert ec2.calls == {"RunInstances": 1}


def test_cards_cpus_memory_and_price_come_from_aws(ec2):
    ec2.prices["g4dn.12xlarge"] = 3.912

    offering = describe(ec2, InstanceType="g4dn.12xlarge")

    assert (offering.cpus, offering.memory_mib, offering.price) == (48, 192 * 1024, 3.912)
    assert offering.cards == (CardOffer("T4", 16384),) * 4
    assert (offering.spot, offering.notice) == (False, None)


def test_a_part_of_a_card_counts_as_one_small_card(ec2):
    assert describe(ec2, InstanceType="g6f.large").cards == (CardOffer("L4", 2861),)


def test_a_spot_type_costs_what_the_dearest_of_its_zones_asks(ec2):
    ec2.spot_prices = {
        (f"us-east-1{zone}", "g4dn.xlarge"): price for zone, price in zip("abc", (0.2, 0.3, 0.9), strict=True)
    }

    offering = describe(ec2, **SPOT)

    assert (offering.spot, offering.price, offering.notice) == (True, 0.3, NoticeSource("aws", ec2.url))


def test_a_price_that_may_not_be_read_is_unknown(ec2):
    ec2.refuse("GetProducts", 400, "AccessDeniedException")

    assert describe(ec2).price is None


def test_an_unknown_instance_type_stops_ray_up_before_anything_is_created(ec2, capsys):
    with pytest.raises(SystemExit):
        prepared(cluster_file(ec2, {"InstanceType": "g5.tiny"}))

    assert (
        "available_node_types.gpu.node_config: EC2 has no InstanceType 'g5.tiny'" in capsys.readouterr().err
    )
    assert not [name for name in ec2.calls if name.startswith("Create")]


def test_a_fresh_account_gets_rays_role_key_and_security_group(home):
    with aws_rig(role=False) as ec2, mock.patch("ray.autoscaler._private.aws.config.time"):
        cluster = prepared(cluster_file(ec2))
        [node] = Head(ec2, cluster).add()

        assert cluster["head_node"]["IamInstanceProfile"]["Arn"].endswith("/ray-autoscaler-v1")
        assert "arn:aws:iam::aws:policy/AmazonEC2FullAccess" in ec2.policies
        assert (home / ".ssh" / f"{ec2.instance(node).key_name}.pem").exists()
        assert [group.name for group in ec2.instance(node).security_groups] == [f"ray-autoscaler-{CLUSTER}"]


def test_subnet_id_is_used_and_never_another_subnet(ec2):
    wanted = subnets(ec2)["b"]
    head = Head(ec2, prepared(cluster_file(ec2, ec2.node_config | {"SubnetId": wanted})))
    [node] = head.add()
    ec2.no_capacity.add("us-east-1b")

    with pytest.raises(NodeLaunchException):
        head.add()

    assert ec2.instance(node).subnet_id == wanted
    assert {request["SubnetId"] for request in ec2.sent("RunInstances")} == {wanted}


def test_a_placement_zone_narrows_the_subnets(ec2):
    cluster = prepared(cluster_file(ec2, ec2.node_config | {"Placement": {"AvailabilityZone": "us-east-1b"}}))

    assert cluster["available_node_types"]["gpu"]["node_config"]["SubnetIds"] == [subnets(ec2)["b"]]


def test_network_interfaces_are_passed_on_alone(ec2):
    group = ec2.client().describe_security_groups()["SecurityGroups"][0]["GroupId"]
    interface = {"DeviceIndex": 0, "SubnetId": subnets(ec2)["a"], "Groups": [group]}

    Head(ec2, prepared(cluster_file(ec2, ec2.node_config | {"NetworkInterfaces": [interface]}))).add()

    [request] = ec2.sent("RunInstances")
    assert request["NetworkInterface.1.SubnetId"] == interface["SubnetId"]
    assert not request.keys() & {"SubnetId", "SecurityGroupId.1"}


def test_the_default_image_is_resolved_without_changing_what_ray_hashes(ec2):
    cluster = prepared(cluster_file(ec2, {"InstanceType": "g5.xlarge"}))

    [node] = Head(ec2, cluster).add()

    assert ec2.instance(node).image_id == NEWEST_IMAGE
    assert NEWEST_IMAGE not in str(cluster["available_node_types"]["gpu"])


def test_a_launch_template_gives_the_type_and_its_user_data_is_not_encoded_twice(ec2):
    data = {
        "InstanceType": "g5.xlarge",
        "ImageId": NEWEST_IMAGE,
        "UserData": base64.b64encode(b"hi").decode(),
    }
    ec2.client().create_launch_template(LaunchTemplateName="trainer", LaunchTemplateData=data)
    cluster = prepared(cluster_file(ec2, {"LaunchTemplate": {"LaunchTemplateName": "trainer", "Version": 1}}))

    Head(ec2, cluster).add()

    assert read_catalog(cluster)["gpu"].cards[0].model == "A10G"
    assert "UserData" not in ec2.sent("RunInstances")[0]
