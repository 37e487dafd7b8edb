"""`rm`, `restart --downstream`, and outputs that cannot be saved."""

from pathlib import Path

import pytest

import rayfleet
from rayfleet.cli import reports
from rigs.sdk import one_node_fleet
from rigs.views import with_data
from rigs.waiting import until

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("rig")]


@pytest.fixture(scope="module")
def shared_rig(tmp_path_factory):
    with one_node_fleet(tmp_path_factory.mktemp("fleet"), retention={"size": "8MiB"}) as rig:
        yield rig


def writing(size):
    return f"head -c {size} /dev/urandom > $RAYFLEET_OUTPUT_DIR/model"


def test_rm_says_what_would_go_and_deletes_only_once_that_is_confirmed(cli, rig):
    cli("run", "--id", "doomed", "--name", "tuning", writing("2M"))
    kept = rig.call(rig.runtime.library.usage).kept

    said = cli.error("rm", "doomed")
    assert "This deletes 1 action, with logs and 2MiB of outputs" in said
    assert "doomed (tuning): succeeded, 2MiB in 1 file" in said
    assert "add -y" in said
    cli("rm", "doomed", input="n\n", code=1)
    assert cli.json("show", "doomed")["has_outputs"]

    assert cli.out("rm", "doomed", input="y\n").endswith("doomed")

    assert "no action" in cli.error("show", "doomed")
    assert rig.call(rig.runtime.library.usage).kept <= kept - 2 * 2**20


def test_rm_by_label_spares_the_live_and_by_id_refuses_them(cli):
    live = cli.out("submit", "--label", "sweep=rm", "sleep 600")
    cli("run", "--id", "over", "--label", "sweep=rm", "true")

    assert f"rayfleet stop {live}" in cli.error("rm", "over", live, "--yes")
    assert cli.json("rm", "--label", "sweep=rm", "--yes") == ["over"]

    assert cli.out("ps", "--all", "--quiet", "--label", "sweep=rm") == live
    assert "Say which actions" in cli.error("rm", "--yes")


def test_rm_refuses_an_action_whose_outputs_a_live_one_needs(cli):
    cli("run", "--id", "needed", writing(10))
    reader = cli.out("submit", "--input", "action:needed", "sleep 600")

    assert f"{reader} needs the outputs of needed" in cli.error("rm", "needed", "--yes")


@pytest.mark.parametrize("chosen", [1, 3])
def test_restart_downstream_runs_the_rest_of_a_pipeline_once(cli, tmp_path, chosen):
    Path("steps.yaml").write_text(f"""
        - {{name: a, command: cp {tmp_path}/mended $RAYFLEET_OUTPUT_DIR}}
        - {{name: b, command: cat a/mended, inputs: action:a}}
        - {{name: c, command: "true", after: b}}
    """)
    ids = cli.out("submit", "-f", "steps.yaml").split()
    cli("wait", *ids, code=1)
    Path("mended").write_text("at last")

    assert cli.out("restart", *ids[:chosen], "--downstream").split() == ids

    assert [len(view["attempts"]) for view in cli.json("wait", *ids)] == [2, 1, 1]
    assert cli.out("logs", ids[1]) == "at last"


def test_outputs_that_do_not_fit_keep_their_node_visibly_until_they_are_discarded(cli):
    id = cli.out("submit", writing("20M"))
    until(lambda: cli.json("show", id)["unsaved_until"], "the refusal of its outputs")

    assert "its node is kept for them until 20" in cli.out("ps")
    assert f"rayfleet stop --discard-outputs {id}" in cli.out("show", id)
    assert "cannot be saved yet" in cli("get", id, "results").stderr

    [view] = cli.json("stop", "--discard-outputs", id)
    assert view["ended_at"]
    assert (view["unsaved_until"], view["has_outputs"]) == (None, False)


def test_show_says_how_old_the_outputs_are_and_what_a_loss_cost(cli, rig, monkeypatch):
    action = rig.fleet.submit("true")
    monkeypatch.setattr(reports, "view_of", lambda *_: with_data(action.wait(60).view))

    shown = cli.out("show", action.id)

    assert "1.5GiB in 12 files, 1h" in shown
    assert "attempt 1: 4m10s of work ($0.25)" in shown


def test_an_action_deletes_itself_once_it_has_ended(rig):
    action = rig.fleet.submit("sleep 600")
    with pytest.raises(rayfleet.Conflict, match="stop"):
        action.delete()
    action.stop()
    action.wait(60)

    action.delete()

    with pytest.raises(rayfleet.NotFound):
        rig.fleet.action(action)
