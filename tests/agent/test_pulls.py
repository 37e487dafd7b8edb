"""Pulls by the real engine from a real registry, which a proxy makes fail."""

import base64
import json
import os
import uuid

import pytest
from docker import APIClient

from rayfleet_actors.agent.launchers.containers import pulls, user_settings
from rigs.agent import Node
from rigs.images import docker, image
from rigs.registry import PASSWORD, USER, faulty_proxy, registry
from rigs.waiting import until

pytestmark = pytest.mark.slow

LOGIN = {"REGISTRY_USER": USER, "REGISTRY_PASSWORD": PASSWORD}


def push(name):
    assert "digest" in APIClient().push(name, auth_config={"username": USER, "password": PASSWORD})


@pytest.fixture(scope="module")
def stocked(tmp_path_factory):
    """A registry with the image team/app:v1. The engine keeps its layer, so that a pull is quick."""
    with (
        registry(tmp_path_factory.mktemp("registry")) as address,
        image(f"{address}/team/app:v1", files={"/id": uuid.uuid4().hex}) as name,
    ):
        push(name)
        yield address


@pytest.fixture
def proxy(stocked):
    with faulty_proxy(stocked) as proxy:
        proxy.image = f"{proxy.address}/team/app:v1"
        yield proxy
        docker("rmi", "-f", proxy.image, check=False)


@pytest.fixture
def settings(tmp_path, monkeypatch):
    """The folder of the docker command's files, which is also searched for programs."""
    folder = tmp_path / "docker"
    folder.mkdir()
    monkeypatch.setenv("DOCKER_CONFIG", str(folder))
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    return folder


@pytest.fixture
def node(tmp_path, proxy, settings, monkeypatch):
    monkeypatch.setattr(pulls, "FIRST_PAUSE", 0.01)
    with Node(tmp_path / "node", defaults={"image": proxy.image, "pull": "always"}) as node:
        yield node


def store_login(settings, proxy, password):
    login = base64.b64encode(f"{USER}:{password}".encode()).decode()
    (settings / "config.json").write_text(json.dumps({"auths": {proxy.address: {"auth": login}}}))
    return login


def on_manifests(fault):
    return lambda request: fault if "/manifests/" in request.path else None


def is_repeating(status):
    return ": try " in (status.reason or "")


def reasons(node, key):
    return [status.reason for status in node.history[key] if is_repeating(status)]


def test_a_pull_is_repeated_after_each_failure_that_may_pass_and_shows_the_present_one(node, proxy):
    proxy.is_public = True
    causes = {429: "toomanyrequests", 503: "503", 502: "502", 500: "500", "reset": "reset"}
    proxy.fault = on_manifests(429)
    key = node.launch("echo ran")

    for fault, cause in causes.items():
        proxy.fault = on_manifests(fault)
        until(lambda cause=cause: any(cause in each.partition("after")[2] for each in reasons(node, key)))
    proxy.fault = lambda _: None

    assert (node.ended(key).exit_code, node.log(key)) == (0, "ran\n")


@pytest.mark.parametrize("status", [429, 503])
def test_the_actions_log_in_is_tried_when_the_registry_turns_the_node_away(node, proxy, settings, status):
    limited = store_login(settings, proxy, "one that has pulled too much")
    proxy.fault = lambda request: status if limited in request.headers.get("Authorization", "") else None

    ended = node.run("true", secrets=LOGIN)

    assert ended.exit_code == 0 and proxy.faults and not reasons(node, ended.key)


def test_a_build_keeps_its_log_in_from_a_busy_registry_that_it_is_not_for(node, proxy, monkeypatch):
    monkeypatch.setattr(pulls, "PATIENCE", 0)
    proxy.is_public, pings = True, []
    proxy.fault = lambda request: pings.append(request) if request.path == "/v2/" else 429

    node.run("true", secrets=LOGIN, env={"IMAGE": "elsewhere.example.com/app"})
    tries_of_the_build = len(pings)
    node.run("true", secrets=LOGIN)

    assert len(pings) - tries_of_the_build == 2 * tries_of_the_build


def test_pulling_is_given_up_after_a_time_unless_the_action_is_kept_running(node, proxy, monkeypatch):
    monkeypatch.setattr(pulls, "PATIENCE", 0)
    proxy.is_public, proxy.fault = True, on_manifests(503)

    once = node.run("true")
    kept = node.launch("true", keep_running=True)
    node.wait(kept, lambda status: ": try 3 " in (status.reason or ""))
    proxy.fault = lambda _: None

    assert once.outcome == "launch_failed" and "after trying for" in once.reason and "503" in once.reason
    assert node.ended(kept).exit_code == 0


def test_what_cannot_pass_fails_at_once_whatever_the_image_is_called(node, proxy):
    denied = node.run("true", secrets=LOGIN | {"REGISTRY_PASSWORD": "wrong"}, keep_running=True)
    absent = node.run("true", secrets=LOGIN, image=f"{proxy.address}/timeout/unavailable:503")

    assert denied.outcome == "launch_failed" and "REGISTRY_PASSWORD" in denied.reason
    assert absent.outcome == "launch_failed" and "not found" in absent.reason
    assert not reasons(node, denied.key) and not reasons(node, absent.key)


def test_a_pull_that_stalls_within_a_layer_is_dropped_and_repeated(node, proxy, stocked, monkeypatch):
    with image(f"{stocked}/team/app:new", files={"/id": uuid.uuid4().hex}) as name:
        push(name)
    proxy.image = f"{proxy.address}/team/app:new"
    monkeypatch.setattr(pulls, "STALL_SECONDS", 1)
    proxy.is_public, proxy.fault = True, lambda request: "stall" if "/blobs/" in request.path else None

    key = node.launch("true", image=proxy.image)
    until(lambda: proxy.faults and any("nothing came for" in each for each in reasons(node, key)))
    proxy.fault = lambda _: None

    assert node.ended(key).exit_code == 0


def test_a_stop_does_not_wait_for_a_stalled_pull(node, proxy):
    proxy.is_public, proxy.fault = True, on_manifests("stall")
    key = node.launch("true")
    until(lambda: proxy.faults)

    assert node.stop(key).outcome == "stopped"


def test_a_log_in_that_is_renewed_or_removed_holds_for_the_next_pull(node, proxy, settings):
    store_login(settings, proxy, "expired")
    assert node.run("true").outcome == "launch_failed"

    docker("login", "-u", USER, "--password-stdin", proxy.address, input=PASSWORD.encode())
    assert node.run("true").exit_code == 0

    docker("logout", proxy.address)
    assert node.run("true").outcome == "launch_failed"


def test_a_credential_helper_is_asked_and_one_that_hangs_or_is_missing_is_done_without(
    node, proxy, settings, monkeypatch
):
    (settings / "config.json").write_text(json.dumps({"credHelpers": {proxy.address: "test"}}))
    helper = settings / "docker-credential-test"
    answer = json.dumps({"Username": USER, "Secret": PASSWORD})

    missing = node.run("true", secrets=LOGIN)
    helper.write_text(f"#!/bin/sh\n[ \"$1 $(cat)\" = 'get {proxy.address}' ] && echo '{answer}'\n")
    helper.chmod(0o755)
    helped = node.run("true")
    helper.write_text("#!/bin/sh\nexec sleep 600\n")
    monkeypatch.setattr(user_settings, "_HELPER_SECONDS", 0.1)
    hanging = node.run("true", secrets=LOGIN)

    assert [each.exit_code for each in (missing, helped, hanging)] == [0, 0, 0]
    assert "docker-credential-test" in missing.notices[0] and "timed out" in hanging.notices[0]
    assert not helped.notices
