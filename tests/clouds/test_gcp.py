import json
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import google.auth.exceptions
import pytest
from ray.autoscaler.node_launch_exception import NodeLaunchException

from rayfleet.protocol.catalog import CardOffer, NoticeSource, read_catalog
from rayfleet_provider.clouds.gcp import GcpCloud
from rayfleet_provider.errors import BadConfig, Denied, Unreachable
from rigs.ec2_gce_fleet import CLUSTER, Head, cluster_file, down, prepared
from rigs.gce import TOKEN
from rigs.needs import need

pytestmark = pytest.mark.slow

TWO_T4S = {
    "machineType": "n1-standard-8",
    "guestAccelerators": [{"acceleratorType": "nvidia-tesla-t4", "acceleratorCount": 2}],
}


def head_with(gce, **node_config):
    return Head(gce, cluster_file(gce, gce.node_config | node_config))


def test_a_vm_that_is_listed_and_then_answers_404_counts_as_gone(gce):
    head = Head(gce)
    vanished, other = head.add(2)
    head.nodes()
    del gce.vms[vanished]

    head.provider.set_node_tags(vanished, {"ray-node-status": "up-to-date"})
    head.provider.terminate_nodes([vanished])

    assert head.nodes() == [other]
    assert head.provider.is_terminated(vanished)
    assert len(head.add()) == 1


@pytest.mark.parametrize("scheduling", [[{"preemptible": True}], {"provisioningModel": "SPOT"}])
def test_a_preempted_vm_is_no_capacity_and_does_not_linger(gce, scheduling):
    head = Head(
        gce, cluster_file(gce, gce.node_config | {"scheduling": scheduling}, cache_stopped_nodes=True)
    )
    [node] = head.add()
    head.nodes()

    gce.preempt(node)

    assert head.nodes() == []
    assert not gce.alive()


def test_eight_threads_each_get_their_own_reply(gce):
    head = Head(gce)
    nodes = head.add(8)
    # Passes only with eight requests in flight together, which one connection cannot carry.
    gce.before["instances.get"] = threading.Barrier(8, timeout=60).wait

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda node: head.provider.set_node_tags(node, {"own-name": node}), nodes))

    assert [gce.vms[node]["labels"]["own-name"] for node in nodes] == nodes


def test_a_label_write_that_meets_a_stale_fingerprint_loses_no_label(gce):
    head = Head(gce)
    [node] = head.add()

    def someone_else_writes_first():
        del gce.before["instances.setLabels"]
        gce.relabel(node, gce.vms[node]["labels"] | {"theirs": "kept"})

    gce.before["instances.setLabels"] = someone_else_writes_first
    head.provider.set_node_tags(node, {"ours": "written"})

    assert gce.calls["instances.setLabels"] == 2
    assert gce.vms[node]["labels"].items() >= {
        ("theirs", "kept"),
        ("ours", "written"),
        ("ray-node-type", "worker"),
    }


def test_a_delete_that_never_finishes_delays_nothing_and_is_tried_again(gce):
    head = Head(gce)
    [stuck] = head.add()
    gce.takes["instances.delete"] = float("inf")
    head.provider.terminate_nodes([stuck])
    gce.takes.clear()

    others = head.add(2)
    assert head.nodes() == others
    head.provider.terminate_nodes(others)
    assert (gce.alive(), gce.clock.elapsed) == ({stuck}, 0)

    gce.clock.sleep(301)
    head.nodes()
    assert not gce.alive()


def test_a_creation_that_never_finishes_has_a_deadline_and_rents_no_second_vm(gce):
    head = Head(gce)
    gce.takes["instances.insert"] = float("inf")

    with pytest.raises(NodeLaunchException, match="did not finish within 300 s"):
        head.add()

    assert head.nodes() == sorted(gce.vms)
    assert len(gce.vms) == 1


def test_an_underscore_in_the_clusters_name_stays_out_of_instance_names(gce):
    [node] = Head(gce).add()

    assert node.startswith("ray-team-a-worker-")
    assert gce.vms[node]["labels"]["ray-cluster-name"] == "team_a"


def test_an_unreachable_zone_fails_the_listing_only_if_it_is_in_our_region(gce):
    head = Head(gce)
    nodes = head.add()

    gce.unreachable.add("europe-west4-a")
    assert head.nodes() == nodes
    gce.unreachable.add("us-central1-a")
    with pytest.raises(Unreachable):
        head.nodes()


def test_down_finds_vms_in_a_zone_that_has_left_the_file_but_spares_a_namesake(gce):
    Head(gce).add()
    labels = {"ray-cluster-name": CLUSTER, "ray-node-type": "worker"}
    gce.add_vm("of-plain-ray", "us-central1-a", labels)
    gce.add_vm("other-region", "europe-west4-a", labels | {"rayfleet-launch": "key"})
    gce.provider["availability_zone"] = "us-central1-c"

    down(gce)

    assert gce.alive() == {"of-plain-ray", "other-region"}


def test_a_zone_that_lacks_the_card_gives_way_to_the_next(gce):
    gce.not_offered.add(("us-central1-a", "nvidia-tesla-t4"))

    [node] = head_with(gce, **TWO_T4S).add()

    assert gce.vms[node]["guestAccelerators"][0]["acceleratorType"].startswith("zones/us-central1-b/")


def test_a_missing_image_is_the_files_fault_and_no_other_zone_is_tried(gce):
    gce.refuse("instances.insert", 404, "notFound", "The resource 'images/typo' was not found")

    with pytest.raises(NodeLaunchException, match="images/typo") as raised:
        Head(gce).add()

    assert (raised.value.category, gce.calls["instances.insert"]) == ("bad_config", 1)


def test_a_new_disk_ends_with_its_vm_and_an_attached_one_does_not(gce):
    new = {"boot": True, "initializeParams": {"sourceImage": "image", "diskType": "pd-ssd"}}

    [node] = head_with(gce, disks=[new, {"source": "data"}]).add()

    boot, data = gce.vms[node]["disks"]
    assert (boot["autoDelete"], boot["initializeParams"]["diskType"]) == (
        True,
        "zones/us-central1-a/diskTypes/pd-ssd",
    )
    assert data == {"source": "data"}


def test_a_template_gives_the_cards_and_keeps_its_own_settings(gce):
    scheduling = {"provisioningModel": "SPOT", "onHostMaintenance": "TERMINATE"}
    gce.templates["trainer"] = TWO_T4S | {"disks": [{"boot": True}], "scheduling": scheduling}
    cluster = prepared(cluster_file(gce, {"sourceInstanceTemplate": "global/instanceTemplates/trainer"}))

    [node] = Head(gce, cluster).add()

    assert (len(read_catalog(cluster)["gpu"].cards), read_catalog(cluster)["gpu"].spot) == (2, True)
    assert (gce.vms[node]["scheduling"], gce.vms[node]["disks"]) == (scheduling, [{"boot": True}])


@pytest.mark.parametrize(
    ("node_config", "cards"),
    [
        (TWO_T4S, [CardOffer("T4", 16384)] * 2),
        ({"machineType": "a2-ultragpu-2g"}, [CardOffer("A100", 81920)] * 2),
        ({"machineType": "zones/us-central1-a/machineTypes/n2-standard-8"}, []),
        (
            TWO_T4S | {"guestAccelerators": [{"acceleratorType": "nvidia-z9", "acceleratorCount": 1}]},
            [CardOffer("Z9", None)],
        ),
    ],
)
def test_cards_come_from_the_machine_type_or_its_accelerators_and_no_price_is_invented(
    gce, node_config, cards
):
    offering = GcpCloud(gce.provider, CLUSTER).describe(node_config)

    assert (list(offering.cards), offering.price, offering.notice) == (cards, None, None)


def test_a_spot_type_names_the_metadata_server_for_its_notice(gce):
    offering = GcpCloud(gce.provider, CLUSTER).describe(TWO_T4S | {"scheduling": [{"preemptible": True}]})

    assert (offering.cpus, offering.memory_mib, offering.spot) == (8, 32768, True)
    assert offering.notice == NoticeSource("gcp", gce.url)


def test_an_unknown_machine_type_is_named(gce):
    with pytest.raises(BadConfig, match="no machineType n9-huge in us-central1-a, us-central1-b"):
        GcpCloud(gce.provider, CLUSTER).describe({"machineType": "n9-huge"})


def test_the_bootstrap_makes_rays_account_key_and_network_through_faults(gce, home):
    gce.refuse("subnetworks.list", 429, "rateLimitExceeded", times=2)
    too_new = "Service account ray-autoscaler-sa-v1@test-project.iam.gserviceaccount.com does not exist."
    gce.refuse("projects.setIamPolicy", 400, "INVALID_ARGUMENT", too_new, times=1)

    cluster = prepared(cluster_file(gce, TWO_T4S))

    assert [account["email"] for account in cluster["head_node"]["serviceAccounts"]] == list(gce.accounts)
    assert "roles/compute.admin" in {binding["role"] for binding in gce.policy["bindings"]}
    assert cluster["auth"]["ssh_private_key"].startswith(str(home))
    assert gce.project_metadata["items"][0]["value"].startswith("ubuntu:ssh-rsa ")
    assert len(Head(gce, cluster).add()) == 1


def test_with_a_bucket_the_heads_account_may_sign_as_itself_and_a_refusal_only_warns(gce, home, capsys):
    def bring_up():
        file = cluster_file(gce, TWO_T4S)
        file["provider"] = file["provider"] | {"fleet": {"storage": "gs://team/fleet"}}
        prepared(file)

    gce.refuse("serviceAccounts.setIamPolicy", 403, "PERMISSION_DENIED", times=1)
    bring_up()
    assert "passes through the head" in capsys.readouterr().err
    bring_up()
    bring_up()

    [(email, policy)] = gce.account_policies.items()
    role = "roles/iam.serviceAccountTokenCreator"
    assert policy["bindings"] == [{"role": role, "members": [f"serviceAccount:{email}"]}]


def test_a_mistyped_project_is_not_created(gce):
    cluster = cluster_file(gce, project_id="test-projcet")

    with pytest.raises(Denied, match=r"provider\.project_id 'test-projcet' does not exist"):
        GcpCloud(cluster["provider"], CLUSTER).bootstrap(cluster)

    assert gce.calls == {"projects.get": 1}


def test_the_head_uses_its_own_account_and_not_the_users_token(gce):
    cluster = GcpCloud(gce.provider, CLUSTER).prepare_for_head(cluster_file(gce))

    assert "gcp_credentials" not in cluster["provider"]
    assert len(Head(gce, cluster).add()) == 1


def test_missing_credentials_say_how_to_log_in(gce):
    del gce.provider["gcp_credentials"]
    missing = mock.patch(
        "google.auth.default", side_effect=google.auth.exceptions.DefaultCredentialsError("None.")
    )

    with missing, pytest.raises(Denied, match="gcloud auth application-default login"):
        GcpCloud(gce.provider, CLUSTER).instances()


@pytest.mark.parametrize("has_account", [True, False])
@pytest.mark.parametrize("rig", ["gce", "tpu"], indirect=True)
def test_an_orphan_deletes_itself_or_else_shuts_down(rig, has_account, tmp_path):
    need(shutil.which("curl"), "apt-get install curl")
    [node] = Head(rig).add()
    stored = (rig.vms | rig.tpus)[node]["metadata"]
    stored = {item["key"]: item["value"] for item in stored["items"]} if rig.vms else stored
    rig.metadata = {f"attributes/{key}": value for key, value in stored.items()}
    if has_account:
        rig.metadata["service-accounts/default/token"] = json.dumps({"access_token": TOKEN, "expires_in": 60})
    # Nothing else is on the PATH, so the only `sudo` is a recorder and there is no `shutdown`.
    (tools := tmp_path / "bin").mkdir()
    for name in ("sh", "curl", "sed"):
        (tools / name).symlink_to(shutil.which(name))
    (tools / "sudo").write_text('#!/bin/sh\necho "sudo $*"\n')
    (tools / "sudo").chmod(0o755)

    environment = {"PATH": str(tools), "GCE_METADATA_HOST": rig.environment["GCE_METADATA_HOST"]}
    printed = subprocess.check_output(GcpCloud.power_off, env=environment, text=True)

    assert (rig.alive(), printed) == ((set(), "") if has_account else ({node}, "sudo -n shutdown -h now\n"))
