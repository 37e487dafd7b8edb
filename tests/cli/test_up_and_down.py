"""All of `init`, `up` and `down` but Ray's part, which the end-to-end tests run."""

from pathlib import Path

import pytest

from rayfleet.errors import FleetError
from rayfleet.formats import connection
from rayfleet_provider import setup
from rayfleet_provider.setup import lifecycle
from rayfleet_provider.setup.ending import FORCE_VARIABLE
from rigs.nvml import FakeCard, FakeNvml

RAYS_OWN = """\
cluster_name: team  # ours
max_workers: 1
provider: {type: aws, region: us-east-1}
auth: {ssh_user: ubuntu}
head_node_type: head
available_node_types:
  head: {node_config: {InstanceType: m5.large}, resources: {}}
"""


@pytest.fixture
def ray_calls(monkeypatch):
    calls = []

    def run_ray(arguments, cluster, progress, variables=None):
        calls.append((arguments[0], cluster))
        if arguments == ["down"] and not variables[FORCE_VARIABLE] and Path("unsaved").exists():
            raise FleetError("Could not save the head")
        name = cluster["cluster_name"]
        connection.Connection(name, "local", 1, 1, 1, None).save()
        connection.cluster_file(name).write_text(setup.example())

    monkeypatch.setattr(lifecycle, "_run_ray", run_ray)
    return calls


def test_init_writes_a_valid_file_and_keeps_one_that_was_edited(cli):
    cli("init")
    assert lifecycle.check("cluster.yaml")["provider"]["cloud"] == "local"
    Path("cluster.yaml").write_text("mine")

    assert "--force" in cli.error("init")
    assert Path("cluster.yaml").read_text() == "mine"
    cli("init", "--force")
    assert Path("cluster.yaml").read_text() == cli("init", "-").stdout


def test_init_converts_rays_file_onto_stdout_and_says_what_changed(cli):
    result = cli("init", "--from", "-", input=RAYS_OWN)

    assert "cloud: aws" in result.stdout
    assert "# ours" in result.stdout
    assert "Changed provider" in result.stderr


def test_up_asks_before_it_spends_money(cli, ray_calls):
    cli("init", "--from", "-", "aws.yaml", input=RAYS_OWN)

    assert "on aws" in cli("up", "aws.yaml", input="n\n", code=1).stderr
    assert "add -y" in cli.error("up", "aws.yaml", input="")
    assert ray_calls == []
    cli("up", "aws.yaml", "-y")
    assert [operation for operation, _ in ray_calls] == ["up"]


def test_a_mistake_in_a_cluster_file_is_found_before_anything_starts(cli, ray_calls):
    Path("bad.yaml").write_text("max_worker: 1\n" + setup.example())

    assert "bad.yaml, line 1: max_worker: unknown field" in cli.error("up", "bad.yaml", "-y")
    assert ray_calls == []


def test_up_without_a_file_offers_this_machines_cards(cli, ray_calls, tmp_path):
    with FakeNvml(tmp_path, [FakeCard(24576, "NVIDIA A10G")]):
        assert "1 card" in cli("up").stderr

    [card] = ray_calls[0][1]["available_node_types"]["head"]["node_config"]["gpus"]
    assert "A10G" in card["model"]


def test_down_asks_and_then_ends_the_cluster_last_brought_up(cli, ray_calls):
    cli("init")
    cli("up", "cluster.yaml")

    cli("down", input="n\n", code=1)
    cli("down", input="y\n")

    assert [operation for operation, _ in ray_calls] == ["up", "down"]


def test_down_exits_with_1_if_it_cannot_save_and_asks_before_it_is_forced(cli, ray_calls):
    cli("init")
    cli("up", "cluster.yaml")
    Path("unsaved").touch()

    assert "is down" not in cli("down", "-y", code=1).stderr
    forced = cli("down", "--force", input="y\n").stderr

    assert "even if its results cannot be saved" in forced and "is down" in forced
