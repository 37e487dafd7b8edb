"""The commands about the cluster, against the real scheduler, API and agents."""

import json
from pathlib import Path

import pytest

from rayfleet.formats import connection
from rayfleet.storage.files import private_folder
from rayfleet_actors.head.store import backup
from rayfleet_actors.protocol.versions import PROTOCOL
from rigs.fleet import InProcessFleet
from rigs.waiting import until


def test_nodes_draws_each_card_with_its_slices(cli, rig):
    id = cli.out("submit", "--gpu-memory", "4GiB", "--name", "train", "sleep", "600")
    cli("wait", id, "--until", "running")

    [line] = [line for line in cli.out("nodes").split("\n") if "train 4GiB" in line]
    head, small = cli.json("nodes")

    assert "▒" * 8 + "·" * 24 + "  4/16GiB" in line
    assert "simulated" in line
    assert (head["head"], small["gpus"][0]["reserved_mib"]) == (True, 4096)
    assert "add -y" in cli.error("nodes", "delete", small["id"], input="")


def test_nodes_gives_a_nodes_protocol_only_where_it_differs_from_the_heads(cli, rig, monkeypatch):
    cli("run", "--gpu-memory", "4GiB", "true")
    assert "protocol" not in cli.out("nodes")

    monkeypatch.setattr("rayfleet_actors.head.api.cluster.PROTOCOL", PROTOCOL + 1)

    [marked] = [line for line in cli.out("nodes").split("\n") if "protocol" in line]
    assert marked.startswith("small")
    assert marked.endswith(f"protocol {PROTOCOL} (the head has {PROTOCOL + 1})")


def test_a_named_node_is_added_used_and_deleted(cli, rig):
    cli("nodes", "add", "big", "--name", "box", "--for", "8h")
    cli("run", "--node", "box", "true")

    assert "kept for" in cli.out("nodes")
    [big] = [line for line in cli.out("nodes", "types").split("\n") if line.startswith("big")]
    assert "2 x simulated 24GiB" in big
    assert "2.00" in big
    cli("nodes", "delete", "box")
    until(lambda: all(node["type"] != "big" for node in cli.json("nodes")))


def test_a_stopped_node_offers_no_card_until_it_is_restarted(cli, rig):
    def state():
        return next(node["state"] for node in cli.json("nodes") if node["name"] == "spare")

    cli("nodes", "add", "big", "--name", "spare")
    until(lambda: state() == "ready")
    cli("nodes", "stop", "spare")
    until(lambda: state() == "stopped")

    up = [node for node in cli.json("nodes") if node["name"] != "spare"]
    totals = cli.out("nodes").split("\n")[-2]
    assert " and 1 stopped" in totals
    assert totals.startswith(f"{len(up)} node")
    assert f"on {sum(len(node['gpus']) for node in up) + 2} cards" not in totals
    cli("nodes", "restart", "spare")
    until(lambda: state() == "ready")
    cli("nodes", "delete", "spare")
    until(lambda: all(node["type"] != "big" for node in cli.json("nodes")))


def test_a_service_file_passes_a_bare_variable_and_is_shown_as_it_was_written(cli, rig, monkeypatch):
    file = "name: shown\ncommand: a\nenv: [MINE]\nautoscaling: {initial_scale: 0, target: 4, window: 1m5s}\n"
    Path("service.yaml").write_text(file)
    assert "service.yaml, line 1: env: MINE is not set" in cli.error(
        "service", "deploy", "-f", "service.yaml"
    )
    monkeypatch.setenv("MINE", "mine")

    cli("service", "deploy", "-f", "service.yaml")

    assert cli.json("service", "show", "shown")["spec"]["env"] == {"MINE": "mine"}
    shown = cli.out("service", "show", "shown")
    assert "target: 4\n" in shown
    assert "window: 1m5s" in shown
    assert "newer" not in shown
    cli("service", "delete", "shown")


def test_a_choice_that_matches_nothing_says_so(cli, rig):
    assert "No event matches" in cli("events", "misspelt").stderr
    assert "No live action matches" in cli("ps", "--label", "mis=spelt").stderr
    assert "No action matches" in cli("wait", "--state", "starting").stderr


def test_a_piped_secret_reaches_an_action_and_no_report(cli, rig):
    cli("secret", "set", "HF", input="hunter-22\r\n")

    assert cli.out("run", "--name", "secretive", "--secret", "TOKEN=HF", "echo ${#TOKEN}") == "9"
    assert "hunter" not in cli.out("show", "secretive") + cli.out("secret", "ls") + cli.out("events")
    assert "is empty" in cli.error("secret", "set", "HF", input="\n")
    cli("secret", "rm", "HF")
    assert cli.json("secret", "ls") == []


def test_a_token_has_its_role_until_it_is_revoked(cli, rig, monkeypatch):
    token = cli.out("token", "create", "viewer", "--role", "read-only", "--expires-in", "1d")
    assert "viewer" in cli.out("token", "ls")

    monkeypatch.setenv("RAYFLEET_TOKEN", token)
    cli("ps")
    assert "read-only" in cli("submit", "true", code=1).stderr
    monkeypatch.setenv("RAYFLEET_TOKEN", rig.token)

    revoked = cli("token", "revoke", "viewer", "--json")
    assert "1 token" in revoked.stderr
    assert [view["user"] for view in json.loads(revoked.stdout)] == ["viewer"]
    assert cli.json("token", "ls") == []


def test_events_of_an_action_come_in_order(cli, rig):
    cli("run", "--name", "eventful", "true")

    events = cli.json("events", "eventful", "--type", "action.state")

    assert [event["data"]["state"] for event in events] == ["pending", "starting", "running", "succeeded"]
    assert "succeeded" in cli.out("events", "eventful", "--after", events[-2]["number"])


def test_the_cluster_may_be_named_before_or_after_the_command(cli, rig, monkeypatch):
    monkeypatch.delenv("RAYFLEET_CLUSTER")

    assert cli.json("-c", rig.url, "nodes", "types") == cli.json("nodes", "types", "--cluster", rig.url)


def test_the_dashboard_opens_without_the_token_in_the_browsers_arguments(cli, rig, monkeypatch):
    opened = []
    monkeypatch.setenv("DISPLAY", ":99")
    monkeypatch.setattr("webbrowser.open", opened.append)

    assert cli.out("dashboard") == f"{rig.url}/#token={rig.token}"

    page = connection.cluster_folder("rig") / "dashboard.html"
    assert opened == [page.as_uri()]
    assert rig.token in page.read_text()
    assert page.stat().st_mode & 0o077 == 0
    assert cli.json("dashboard", "--no-open") == {"url": f"{rig.url}/#token={rig.token}"}


def test_cost_and_history_outlast_the_cluster(cli, tmp_path, monkeypatch):
    with InProcessFleet(tmp_path) as rig, monkeypatch.context() as connected:
        for name, value in rig.environment.items():
            connected.setenv(name, value)
        cli("run", "--name", "paid", "--project", "vision", "--gpu-memory", "4GiB", "sleep", "0.3")
        assert "paid" in cli.out("cost", "--since", "1h")
        archive = private_folder(connection.cluster_folder("rig")) / "backup.tar"
        backup.save(rig.state / backup.HEAD_FOLDER, archive, final=True)

    bill = cli.json("cost", "--by", "project")

    assert [line["key"] for line in bill["lines"]] == ["vision", "idle"]
    assert sum(line["dollars"] for line in bill["lines"]) == pytest.approx(bill["total"])
    assert "paid" in cli.out("cost", "--cluster", "rig")
    assert [view["name"] for view in cli.json("ps", "-a")] == ["paid"]
