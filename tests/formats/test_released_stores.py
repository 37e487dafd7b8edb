"""What a release has stored opens whole in every later one."""

import json
import os
import shutil
import sqlite3
import sys
import tarfile
from contextlib import closing
from pathlib import Path

import httpx
import pytest

import rayfleet
from rayfleet.formats import connection
from rayfleet_actors.backup import open_history
from rayfleet_actors.gateway.server import Gateway
from rayfleet_actors.head.access.secrets import Secrets
from rayfleet_actors.head.access.tokens import Tokens
from rayfleet_actors.head.pools.kubernetes.jobs import record_of
from rayfleet_actors.head.pools.kubernetes.ownership import Owner
from rayfleet_actors.head.store import backup
from rayfleet_actors.head.store.database import STORE_FILE
from rayfleet_actors.protocol.messages import AttemptKey
from rayfleet_provider.cloud import State
from rayfleet_provider.clouds.local import LocalCloud
from rayfleet_provider.clouds.ssh import SshCloud
from rigs.agent import Node
from rigs.fleet import InProcessFleet
from rigs.world import World

HERE = Path(__file__).parent


def write_store(path, name="store-1.sql"):
    with closing(sqlite3.connect(path)) as file:
        file.executescript((HERE / name).read_text().replace("PROGRAMS", os.path.dirname(sys.executable)))


def test_a_store_of_format_1_opens_with_its_queue_history_nodes_secrets_and_tokens(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYFLEET_SECRET_KEY", "the key of the format test")
    write_store(tmp_path / STORE_FILE)
    world = World(folder=tmp_path)
    world.now, scheduler = 1118.0, world.scheduler

    done, running, waiting = scheduler.actions()
    assert (done["state"], done["labels"], done["peak"]) == (
        "succeeded",
        {"a": "b"},
        {"card_memory_mib": 3000},
    )
    assert (running["state"], running["user"], running["gpus"][0]["memory_mib"]) == ("running", "ci", 6144)
    assert waiting["reason"] == "Waiting for running to succeed."
    assert [(node["id"], node["name"]) for node in scheduler.nodes()] == [("small-4", "dev")]
    assert scheduler.cost()["total"] == pytest.approx(0.53 * 116 / 3600)
    assert scheduler.events(0)[-1]["data"]["state"] == "succeeded"
    assert Secrets(world.store, tmp_path).values(["HF_TOKEN"]) == {"HF_TOKEN": "value of the secret"}
    assert [(view["user"], view["role"]) for view in Tokens(world.store, None).views()] == [("ci", "submit")]


@pytest.mark.slow
def test_a_service_of_format_1_wakes_for_its_old_token(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYFLEET_SECRET_KEY", "the key of the format test")
    token = "rfs_2f8ac4f28de7a7f5223c69e3892442150aa7e8e10414f167"
    rig = InProcessFleet(tmp_path, gateway=Gateway(0, tmp_path))
    (folder := rig.state / backup.HEAD_FOLDER).mkdir(parents=True)
    write_store(folder / STORE_FILE, "service-1.sql")

    with rig, rayfleet.connect(rig.url, token=rig.token) as fleet:
        [service] = fleet.services.list()
        view = service.refresh()
        assert (view["name"], view["state"], service.token) == ("files", "idle", token)
        assert (view["spec"]["env"], view["spec"]["autoscaling"]["window"]) == ({"MODE": "fast"}, 65)
        assert httpx.get(f"{service.url}/").status_code == 401
        answer = httpx.get(f"{service.url}/", headers={"Authorization": f"Bearer {token}"}, timeout=120)
        assert answer.status_code == 200


def test_an_archive_of_format_1_is_read_here_and_restored_on_a_new_head(tmp_path):
    write_store(tmp_path / "saved")
    with tarfile.open(archive := tmp_path / backup.RESTORE_FILE, "w") as tar:
        tar.add(tmp_path / "saved", "fleet.db")

    with open_history(archive) as history:
        assert [action["id"] for action in history.actions()] == ["done", "running", "waiting"]
    backup.restore(tmp_path)
    assert len(World(folder=tmp_path / backup.HEAD_FOLDER).scheduler.actions()) == 3


def test_a_node_of_format_1_reports_its_attempts_with_their_logs_and_exit_codes(tmp_path):
    state = shutil.copytree(HERE / "node-1", tmp_path / "node")
    for record in state.rglob("record"):
        record.write_text(record.read_text().replace("STATE", str(state)))
    reported, ended_with_no_agent = AttemptKey("reported", 1), AttemptKey("unseen", 2)

    with Node(state) as node:
        assert (node.ended(reported).exit_code, node.log(reported)) == (3, "trained\n")
        status = node.ended(ended_with_no_agent)
        assert (status.outcome, status.exit_code, node.log(status.key)) == ("exited", 5, "before\nafter\n")


def test_a_connection_of_format_1_still_leads_to_its_head(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYFLEET_HOME", str(tmp_path))
    (folder := tmp_path / "clusters" / "lab").mkdir(parents=True)
    shutil.copy(HERE / "connection-1.json", folder / "connection.json")

    access = connection.SshAccess("192.0.2.7", "ubuntu", "~/.ssh/lab.pem")
    assert connection.last() == connection.Connection("lab", "aws", 8270, 8280, 8265, "the token", access)


def test_a_claim_of_format_1_keeps_its_machine_in_its_own_cluster(tmp_path, monkeypatch):
    (claims := tmp_path / ".rayfleet" / "claims").mkdir(parents=True)
    shutil.copy(HERE / "ssh-claim-1.json", claims / f"{os.uname().nodename}.json")
    ssh = tmp_path / "ssh"  # runs the remote command here
    ssh.write_text('#!/bin/sh\nfor last; do :; done; exec sh -c "$last"\n')
    ssh.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("HOME", str(tmp_path))
    provider = {"access": {"auth": {"ssh_user": "ubuntu"}, "hosts": ["gpu-box"]}}

    [machine] = SshCloud(provider, "lab").instances()
    assert (machine.id, machine.tags["ray-user-node-type"]) == ("gpu-box-3fa2c1", "gpu")
    assert SshCloud(provider, "another").instances() == []


def test_a_local_node_of_format_1_is_still_listed(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYFLEET_HOME", str(tmp_path))
    (folder := tmp_path / "clusters/lab/nodes/local-5e1f09ab").mkdir(parents=True)
    shutil.copy(HERE / "local-node-1.json", folder / "node.json")

    [node] = LocalCloud({"cloud": "local"}, "lab").instances()
    assert (node.id, node.state, node.tags["ray-node-type"]) == (folder.name, State.RUNNING, "head")


def test_a_kubernetes_job_of_format_1_is_found_again():
    job, owner = json.loads((HERE / "kubernetes-job-1.json").read_text()), Owner("lab", "0123")

    assert owner.made(job) and record_of(job, owner) == (AttemptKey("train", 2), 7200, [])
