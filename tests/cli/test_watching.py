"""What a person sees of an action: its progress bars, metrics, restarts and last words."""

import json
import math
import sys

import pytest

import rayfleet
from rigs.sdk import once_there
from rigs.waiting import until


@pytest.fixture
def fleet(rig):
    with rayfleet.connect() as fleet:
        yield fleet


def test_a_progress_bar_is_followed_and_tailed_by_its_redraws(cli, fleet, tmp_path):
    bar = r"echo start; seq 20000 | tr '\n' '\r'"
    action = fleet.submit(f"{bar}; {once_there(tmp_path / 'go', 'echo done')}")

    assert "20000" in action.logs(follow=True)
    assert cli("logs", action.id, "--tail", 2).stdout_bytes == b"19999\r20000\r"
    (tmp_path / "go").touch()
    action.wait(60)
    assert list(action.logs(tail=2)) == ["20000", "done"]


def test_a_replicas_progress_bar_is_followed_and_tailed_by_its_redraws(fleet):
    loading = r"seq 2000 | tr '\n' '\r'; sleep 600"
    service = fleet.services.deploy({"name": "loading", "command": loading, "autoscaling": {"min_scale": 1}})

    assert "1999" in (line.text for line in service.logs(follow=True))
    assert [line.text for line in service.logs(tail=3)] == ["1998", "1999"]  # the last may not be whole yet
    service.delete()


def test_a_wait_after_a_restart_is_for_the_new_attempt(cli, fleet, tmp_path):
    action = fleet.submit(
        f"trap '' TERM; echo deaf; {once_there(tmp_path / '$RAYFLEET_ATTEMPT')}", stop_grace=600
    )
    next(action.logs(follow=True))

    cli("restart", action.id)

    assert "stopping" in cli("wait", action.id, "--until", "running", "--timeout", "0.2s", code=124).stderr
    assert "restarting" in cli.error("exec", action.id, "--", "true")
    (tmp_path / "1").touch()
    [view] = cli.json("wait", action.id, "--until", "running")
    assert (view["attempt"], view["state"]) == (2, "running")
    (tmp_path / "2").touch()


def test_a_wait_after_a_restart_is_for_the_new_attempts_of_a_whole_group(fleet):
    group = fleet.submit_many([{"command": "sleep 600", "group": "pair"}] * 2)
    fleet.wait(group, 60, until="running")

    group[0].restart()

    assert [result.attempt for result in fleet.wait(group, 60, until="running")] == [2, 2]


def test_a_metric_that_is_not_finite_shows_and_outlasts_the_scheduler(cli, rig, fleet):
    reports = "report(loss=1, lr=-1e999); report(loss=float('nan'), lr=0.5, norm=1e999, huge=1e305)"
    action = fleet.submit([sys.executable, "-c", f"from rayfleet import report; {reports}"])
    action.wait(60)
    rig.restart_scheduler()

    shown = json.loads(cli.out("show", action.id, "--json"), parse_constant=pytest.fail)["progress"]

    assert shown == {"metrics": {"lr": 0.5, "huge": 1e305}, "not_finite": {"loss": "NaN", "norm": "Infinity"}}
    assert "loss=NaN, norm=Infinity, lr=0.5" in cli.out("show", action.id)
    metrics = fleet.action(action.id).metrics
    assert math.isnan(metrics["loss"]) and (metrics["norm"], metrics["lr"]) == (math.inf, 0.5)


def test_why_quotes_the_end_of_a_failed_actions_log_and_no_other(cli, fleet):
    fleet.set_secret("KEY", "first-line\nsecond-line")
    failed = fleet.submit("seq 100; echo bad key $KEY; exit 3", secrets=["KEY"])
    fine = fleet.submit("echo fine")
    fleet.wait([failed, fine], 60)

    said = cli.out("why", failed.id)

    assert said == failed.why() and said.startswith("It failed")
    assert said.endswith("\n  100\n  bad key ***") and "\n  50\n" not in said
    assert cli.json("why", failed.id)["log"][-1] == "bad key ***"
    assert "\n" not in fine.why()


def test_show_gives_a_script_once(cli, fleet):
    shown = cli.out("show", fleet.submit(script="echo one\necho two").id)

    assert shown.count("echo two") == 1 and "\nscript " in shown


class TestAmongSeveralUsers:
    @pytest.fixture
    def ann(self, fleet):
        return self.connected(fleet, "ann")

    @pytest.fixture
    def bob(self, fleet):
        return self.connected(fleet, "bob")

    @staticmethod
    def connected(fleet, user):
        token = fleet.create_token(user)["token"]
        member = rayfleet.connect(token=token)
        member.token = token
        return member

    def test_filters_choose_a_members_own_actions(self, cli, ann, bob, monkeypatch):
        hers = ann.submit("sleep 600", labels={"sweep": "own"})
        his = bob.submit("sleep 600", labels={"sweep": "own"})
        monkeypatch.setenv("RAYFLEET_TOKEN", bob.token)

        assert cli.out("restart", "-l", "sweep=own") == his.id
        stopping = cli("stop", "--all")
        assert stopping.stdout.split() == [his.id] and "1 action of other users" in stopping.stderr
        assert [view["id"] for view in cli.json("wait", "-l", "sweep=own", code=1)] == [his.id]
        assert hers.wait(60, until="running").attempt == 1
        hers.stop()
        hers.wait(60)
        assert cli.out("rm", "-l", "sweep=own", "-y") == his.id

    def test_a_refusal_for_one_named_action_does_not_spare_the_next(self, cli, ann, bob, monkeypatch):
        hers = ann.submit("sleep 600")
        his = bob.submit("sleep 600")
        monkeypatch.setenv("RAYFLEET_TOKEN", bob.token)

        refused = cli("stop", hers.id, his.id, code=1)

        assert "belongs to ann" in refused.stderr and bob.action(his.id).state == "stopped"
        hers.stop()

    def test_a_word_means_the_callers_own_action_first(self, cli, ann, bob, monkeypatch):
        ann.submit("echo hers > $RAYFLEET_OUTPUT_DIR/f; echo hers", id="train").wait(60)
        his = bob.submit("echo his > $RAYFLEET_OUTPUT_DIR/f; echo his", name="train")
        reader = bob.submit("cat data/f", inputs={"data": "action:train"}, after=["train"])
        monkeypatch.setenv("RAYFLEET_TOKEN", bob.token)

        assert [result.id for result in bob.wait(["train", reader], 60)] == [his.id, reader.id]
        assert list(reader.logs()) == ["his"]
        assert (cli.out("logs", "train"), cli.out("logs", "id:train")) == ("his", "hers")
        assert ann.action("train").id == "train"

    def test_an_action_that_was_listed_is_never_taken_for_the_callers_namesake(self, cli, fleet, ann):
        hers = ann.submit("sleep 600", id="tune", labels={"whose": "hers"})
        own = fleet.submit("sleep 600", name="tune")

        assert cli.out("stop", "-l", "whose=hers") == "tune"
        until(lambda: hers.state == "stopped", "the end of hers")
        assert fleet.delete([hers]) == ["tune"]
        assert own.wait(60, until="running").state == "running"
