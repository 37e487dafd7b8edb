"""A service's whole life on a real Ray cluster."""

import json

import httpx
import pytest
import yaml

from rigs.cluster import is_listening
from rigs.load import Load
from rigs.shared import no_workers
from rigs.waiting import until

pytestmark = pytest.mark.cluster

PATIENCE = 180
SCALING = {"initial_scale": 0, "max_scale": 3, "target": 2, "target_utilization": 100, "window": "3s"}


def share_the_card_with_a_neighbour(fleet, model):
    neighbour = fleet.services.deploy(model("neighbour", {"VERSION": "next door"}, min_scale=1))
    assert httpx.get(neighbour.url, timeout=PATIENCE).json()["name"] == "next door"
    [card] = [card for node in fleet.nodes() for card in node["gpus"]]
    assert card["reserved_mib"] == 4 * 2048
    neighbour.delete()


def lose_the_scheduler(cluster, service, load):
    replicas = load.seen("replica")
    cluster.head.kill_one("ray::SchedulerActor")
    count = len(load.answers)
    until(lambda: load.seen("replica", since=count) == replicas, "answers meanwhile", PATIENCE)
    assert {each["id"] for each in service.wait(PATIENCE)["instances"]} == replicas


def lose_the_scheduler_during_an_update(cluster, fleet, model):
    rolling = fleet.services.deploy(model(env={"VERSION": "two"}, auth="token", **SCALING))
    cluster.head.kill_one("ray::SchedulerActor")
    view = rolling.wait(PATIENCE)
    assert (view["version"], view["replicas"]) == (2, 3)
    until(lambda: len(fleet.actions("running")) == 3, "the old replicas to stop", PATIENCE)


def test_load_takes_a_service_from_zero_to_three_and_back_with_no_failed_request(
    shared_cluster, shared_fleet, model, tmp_path
):
    cluster = shared_cluster
    fleet = shared_fleet
    earlier = {action.id for action in fleet.actions()}
    file = tmp_path / "model.yaml"
    file.write_text(yaml.safe_dump(model(auth="token", **SCALING)))
    cluster.rayfleet("service", "deploy", "-f", file)
    shown = json.loads(cluster.rayfleet("service", "show", "model", "--json").stdout)
    assert (shown["replicas"], cluster.workers()) == (0, [])
    service = fleet.services.get("model")
    assert httpx.get(shown["url"]).status_code == 401

    with Load(shown["url"], clients=8, seconds=0.2, headers=service.headers) as load:
        until(lambda: len(load.seen("replica")) == 3, "three replicas to answer", PATIENCE)
        assert len(cluster.workers()) == 1
        share_the_card_with_a_neighbour(fleet, model)
        lose_the_scheduler(cluster, service, load)
        lose_the_scheduler_during_an_update(cluster, fleet, model)
    assert load.seen("name") == {"one", "two"}

    cluster.head.kill_one("ray::GatewayActor").wait(PATIENCE)
    until(lambda: is_listening(cluster.connection.gateway_port), "the gateway's return", PATIENCE)
    assert httpx.get(shown["url"], headers=service.headers, timeout=PATIENCE).json()["name"] == "two"

    no_workers(cluster)
    assert (service.refresh()["state"], service.info["instances"]) == ("idle", [])
    replicas = [action for action in fleet.actions() if action.id not in earlier]
    assert {replica.wait().state for replica in replicas} == {"stopped"}
