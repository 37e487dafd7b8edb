"""What a node does for an action that has `ray`, short of running Ray."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import httpx
import pytest

from rayfleet.errors import InvalidInput
from rayfleet_actors.protocol.messages import AttemptKey
from rayfleet_actors.protocol.workers import WantedWorker, WorkerOf, WorkerStatus
from rigs.agent import Node
from rigs.repository import write_files
from rigs.sdk import fleet_without_capacity
from rigs.waiting import until

RAY = {"workers": "0-2"}
# In place of Ray's start: a head goes on to its command, and a worker stays.
NO_RAY = """#!/bin/sh
case "$2" in --rayfleet-*) ;; *) exec sh -c "$1" ;; esac
case "$RAYFLEET_RAY" in *'"head": null'*) exec sleep 600 ;; esac
"""


@pytest.fixture
def node(tmp_path):
    with Node(tmp_path / "node") as node:
        yield node


@pytest.fixture
def no_ray(tmp_path):
    python = tmp_path / "python"
    python.write_text(NO_RAY)
    python.chmod(0o755)
    return str(python)


def ask(node, key, subject, body):
    node.running(key)
    variables, _, _ = node.talk(
        key, command=["printenv", "RAYFLEET_PROGRESS_SOCKET", "RAYFLEET_PROGRESS_TOKEN"]
    )
    socket, token = variables.decode().split()
    folder = os.open(os.path.dirname(socket), os.O_PATH)
    transport = httpx.HTTPTransport(uds=f"/proc/self/fd/{folder}/{os.path.basename(socket)}", verify=False)
    with httpx.Client(transport=transport, headers={"authorization": f"Bearer {token}"}) as http:
        answer = http.post(f"http://agent/ray/{subject}", content=body)
    os.close(folder)
    return answer


def start_worker(node, no_ray, number, **fields):
    order = node.order([no_ray], **fields)
    node.apply(launch=[replace(order, worker_of=WorkerOf("parent", "127.0.0.1:1", number))])
    return order.key


@pytest.mark.parametrize(
    ("packages", "words"),
    [
        ({}, "has none. Add ray[default] to the action's requirements"),
        (
            {"ray/__init__.py": "", "ray-2.9.3.dist-info/METADATA": "Name: ray\nVersion: 2.9.3\n"},
            "needs Ray 2.40 or later",
        ),
        (
            {"ray/__init__.py": "raise OSError('broken')", "ray-2.50.dist-info/METADATA": "Version: 2.50\n"},
            "OSError: broken",
        ),
    ],
    ids=["missing", "too old", "broken"],
)
def test_without_a_usable_ray_the_command_does_not_run_and_the_log_says_why(node, tmp_path, packages, words):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    search_path = {"PYTHONPATH": str(write_files(tmp_path / "packages", packages))}

    status = node.run([f"{tmp_path}/bare/bin/python", "-c", "print('it ran')"], ray=RAY, env=search_path)

    assert status.exit_code == 1
    assert words in node.log(status.key)
    assert "it ran" not in node.log(status.key)


def test_a_missing_command_is_named_before_ray_is_started(node):
    status = node.run(["no such program"], ray=RAY)

    assert status.exit_code == 127
    assert node.log(status.key) == "rayfleet: command not found: no such program; check its name and PATH\n"


def test_ranks_that_met_on_one_card_are_told_how_to_part(node, no_ray):
    status = node.run([no_ray, "echo 'Duplicate GPU detected : rank 1 and rank 0'; exit 3"], ray=RAY)

    assert status.exit_code == 3
    assert "set ray.share_cards: false" in status.reason


def test_a_container_on_the_bridge_is_refused_before_anything_is_rented(tmp_path):
    with fleet_without_capacity(tmp_path) as rig, pytest.raises(InvalidInput, match="add network: host"):
        rig.fleet.submit("python tune.py", image="rayproject/ray", ray=RAY)


def test_a_head_alone_may_ask_for_workers_and_only_for_well_formed_ones(node, no_ray):
    wishes = []

    async def set_workers(key, wish):
        wishes.append((key, wish))
        return [WorkerStatus(1, "its-id", "pending")]

    node.head.set_workers = set_workers
    head = node.launch([no_ray, "sleep 600"], ray=RAY)
    worker = start_worker(node, no_ray, 1)
    one = '[{"number": 1, "apart": true}]'

    assert ask(node, worker, "workers", one).status_code == 409
    for body in ("", "{}", '[{"number": "x"}]', "[" * 5000, json.dumps([{"number": 1}] * 257)):
        assert ask(node, head, "workers", body).status_code == 400
    assert ask(node, head, "workers", one).json()[0]["action"] == "its-id"

    ((key, wish),) = wishes
    assert (key, wish.workers) == (head, [WantedWorker(1, apart=True)])
    assert wish.address == node.running(head).ports[0]["address"]


def test_the_heads_paths_lead_to_a_worker_while_any_is_left_and_yield_to_the_heads_next_attempt(
    node, no_ray, tmp_path
):
    place = tmp_path / "rayfleet-test" / "parent"
    of_another = place.with_name("another")
    code = node.head.upload({"model.py": "weights"})
    workers = [start_worker(node, no_ray, number, code=code) for number in (1, 2, 3)]
    for worker in workers:
        assert ask(node, worker, "places", json.dumps([str(place), str(of_another)])).status_code == 200
    assert not os.path.lexists(of_another)

    for worker in workers[:2]:
        node.stop(worker)
        assert (place / "work" / "model.py").read_text() == "weights"

    again = node.run([no_ray, "pwd -P"], ray=RAY, key=AttemptKey("parent", 2))
    assert node.log(again.key).split()[-1] == str(place / "work")
    assert again.notices == []
    node.stop(workers[2])
    assert not os.path.lexists(place)


def test_a_node_that_is_torn_down_leaves_no_link_to_rays_folder(tmp_path):
    # Its Ray never finishes starting.
    packages = {
        "ray/__init__.py": "import time; time.sleep(600)",
        "ray-2.50.dist-info/METADATA": "Version: 2.50\n",
    }
    search_path = {"PYTHONPATH": str(write_files(tmp_path / "packages", packages))}
    with Node(tmp_path / "node") as node:
        key = node.launch([sys.executable, "-c", ""], ray=RAY, env=search_path)
        node.running(key)
        settings, _, _ = node.talk(key, command=["printenv", "RAYFLEET_RAY"])
        link = json.loads(settings)["temp"]
        until(lambda: os.path.islink(link), "the link")

    assert not os.path.lexists(link)
