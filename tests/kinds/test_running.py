"""Kinds on the real scheduler, agent and Docker engine, with images made from this machine's programs."""

import io
import socket
import uuid
from contextlib import contextmanager
from pathlib import Path
from shutil import which

import httpx
import pytest

import rayfleet
from rayfleet.specs.kinds import built_in_kinds
from rayfleet_provider.setup import lifecycle
from rigs.catalog import HEAD, worker_type
from rigs.fleet import InProcessFleet, free_port
from rigs.images import docker, image
from rigs.needs import need
from rigs.registry import registry as private_registry
from rigs.waiting import until

pytestmark = pytest.mark.slow

PLATFORM = Path(__file__).parents[2] / "cluster_configs/vision-platform.yaml"
BATCH = [
    *("model_train", "model_eval", "model_export", "data_preparation", "data_processing", "data_split"),
    *("dataset_annotation", "dataset_augmentation", "synthetic_dataset_generation", "synthetic_data_setup"),
    "resource_clone",
]
SERVERS = {
    **dict.fromkeys(("model_deploy", "deploy_aggregator", "augmentation_server", "streaming_gateway")),
    "facial_recognition": 8081,
    "lpr": 8082,
    "inference_ws": 8102,
    "video_storage": 8106,
    "inference_tracker": 8110,
    "fs_streaming": 3000,
    "analytics": 3001,
}
# Says its name, and on a port if it is given one.
STAND_IN = """
echo "$NAME"
[ -n "$SERVE" ] || exit 0
trap exit TERM
mkdir /www; echo "$NAME" > /www/api
httpd -f -p "$SERVE" -h /www & wait
"""
# The host's ports and volumes are not the tests' to take, so each action is given its own.
VOLUME = f"rayfleet-test-{uuid.uuid4().hex[:12]}"


@pytest.fixture(scope="module")
def stand_in():
    with image(files={"/run.sh": STAND_IN}, programs=["printenv"], command=["sh", "/run.sh"]) as name:
        yield name


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, stand_in):
    kinds = lifecycle.check(PLATFORM)["provider"]["fleet"]["kinds"]
    settings = {"kinds": kinds, "docker_socket": True, "disk_threshold": 1, "linger": "10m"}
    types = (HEAD, worker_type("big", [80], cpus=64, memory_gib=256, max_workers=1))
    try:
        with (
            InProcessFleet(tmp_path_factory.mktemp("fleet"), types, settings) as rig,
            rayfleet.connect(rig.url, token=rig.token) as connected,
        ):
            yield connected
    finally:
        docker("volume", "rm", VOLUME, check=False)


@contextmanager
def running(fleet, **fields):
    action = fleet.submit(**fields)
    try:
        until(lambda: action.view["healthy"] or action.state == "failed", "its health check")
        assert action.state == "running", action.reason
        yield action
    finally:
        action.stop()
        action.wait(120)


def answer(port):
    try:
        return httpx.get(f"http://127.0.0.1:{port}/api", trust_env=False).text.strip()
    except httpx.TransportError:
        return None


def test_redis_answers_on_the_node_alone_and_keeps_its_data(fleet):
    need(which("redis-server"), "apt-get install redis-server")
    port = free_port()

    def ask(request):
        with socket.create_connection(("127.0.0.1", port), timeout=60) as connection:
            connection.sendall(request + b"\r\n")
            return connection.recv(100)

    with image(programs=["redis-server", "redis-cli"]) as name:
        own = {"ports": [f"127.0.0.1:{port}:6379"], "volumes": [f"{VOLUME}:/data"]}
        check = built_in_kinds()["redis"].health_check.dump() | {"interval": 0.2}
        with running(fleet, kind="redis", image=name, health_check=check, **own) as action:
            assert ask(b"SET colour teal") == b"+OK\r\n"
            assert docker("port", action.view["container"]) == f"6379/tcp -> 127.0.0.1:{port}"
        with running(fleet, kind="redis", image=name, health_check=check, **own):
            assert ask(b"GET colour") == b"$4\r\nteal\r\n"


def test_jupyters_token_reaches_its_user_and_nothing_else(fleet, stand_in):
    check = built_in_kinds()["jupyter"].health_check.dump() | {"interval": 0.2}
    env = {"NAME": "notebook", "SERVE": 8888}
    with running(fleet, kind="jupyter", image=stand_in, env=env, health_check=check) as action:
        printed = io.BytesIO()
        assert action.exec(["printenv", "JUPYTER_TOKEN"], stdout=printed) == 0

        token = printed.getvalue().decode().strip()
        assert len(token) == 48
        assert token not in str([action.view, list(action.logs()), list(fleet.events())])
        assert action.view["ports"][0]["address"].startswith("127.0.0.1:")


@pytest.fixture
def registry(tmp_path):
    with private_registry(tmp_path) as address:
        yield address


def test_image_build_builds_the_code_logs_in_and_pushes(fleet, registry, tmp_path):
    code = tmp_path / "code"
    code.mkdir()
    (code / "Dockerfile").write_text("FROM scratch\nCOPY weights /weights\n")
    (code / "weights").write_text(VOLUME)
    fleet.set_secret("REGISTRY_PASSWORD", "two words")
    target = f"{registry}/team/app:v2"

    with image(programs=["docker"]) as builder:
        env = {"IMAGE": target, "REGISTRY_USER": "ci", "DOCKER_BUILDKIT": 0}
        action = fleet.submit(
            kind="image_build", image=builder, code=code, env=env, secrets="REGISTRY_PASSWORD"
        )
        result = action.wait(180)
        docker("rmi", target, check=False)

    assert result.state == "succeeded", (result.reason, list(action.logs()))
    tags = httpx.get(f"http://{registry}/v2/team/app/tags/list", auth=("ci", "two words"), trust_env=False)
    assert tags.json()["tags"] == ["v2"]


def test_each_batch_kind_of_the_vision_platform_runs_to_its_end(fleet, stand_in):
    actions = fleet.submit_many({"kind": name, "image": stand_in, "env": {"NAME": name}} for name in BATCH)

    assert [(action.wait(180).state, *action.logs()) for action in actions] == [
        ("succeeded", name) for name in BATCH
    ]
    assert actions[0].gpus[0]["memory_mib"] == 16384


def test_each_server_kind_of_the_vision_platform_is_kept_running_on_its_port(fleet, stand_in):
    kinds = lifecycle.check(PLATFORM)["provider"]["fleet"]["kinds"]
    assert set(kinds) == {"batch", "server", *BATCH, *SERVERS}
    specs = []
    for name, port in SERVERS.items():
        assert kinds[name].get("ports") == (port and [f"0.0.0.0:{port}:{port}"])
        ports = [f"127.0.0.1::{port}"] if port else []
        volumes = [f"{VOLUME}:/videos"] if "volumes" in kinds[name] else []
        env = {"NAME": name, "SERVE": port or 80}
        specs.append({"kind": name, "image": stand_in, "env": env, "ports": ports, "volumes": volumes})

    actions = fleet.submit_many(specs)
    try:
        for action, (name, port) in zip(actions, SERVERS.items(), strict=True):
            view = action.wait(180, until="running").view
            assert (view["state"], view["spec"]["keep_running"]) == ("running", True), view["reason"]
            assert [each["port"] for each in view["ports"]] == ([port] if port else [])
            for each in view["ports"]:
                assert until(lambda each=each: answer(each["host_port"])) == name
    finally:
        for action in actions:
            action.stop()
        fleet.wait(actions, timeout=180)
