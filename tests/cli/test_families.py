"""The commands, for an action with further ranks or with Ray workers."""

import os
import pty

import pytest

import rayfleet
from rayfleet.cli.warmth import keep_warm_by_default
from rigs.waiting import until


def test_run_follows_every_rank_and_the_other_commands_take_them_for_one_action(cli, rig, tmp_path):
    script = 'echo "I am $RANK"; printf unfinished; echo $RANK | tee shard-$RANK > common'
    fields = ("--nodes", 2, "--id", "pair", "--label", "t=pair", "--output", "shard-*", "--output", "common")

    streamed = cli.out("run", *fields, "--script", script).splitlines()

    expected = [f"[rank {rank}] {text}" for rank in "01" for text in (f"I am {rank}", "unfinished")]
    assert sorted(streamed) == expected
    assert cli.out("logs", "--group", "pair-rank-1").splitlines() == expected
    assert cli.out("logs", "--group", "--tail", 1, "pair").splitlines() == expected[1::2]
    assert [view["id"] for view in cli.json("wait", "--label", "t=pair")] == ["pair"]
    assert "rank 1 of pair" in cli.out("ps", "-a", "--label", "t=pair")
    assert "rank 1 (" in cli.out("show", "pair")

    assert "--group adds" in cli("get", "pair", "first").stderr
    cli("get", "--group", "pair", "all")
    assert sorted(os.listdir("first")) == ["common", "shard-0"]
    assert sorted(os.listdir("all")) == ["common", "shard-0", "shard-1"]
    assert (tmp_path / "all" / "common").read_text() == "0\n"

    assert "is part of pair" in cli.error("rm", "--yes", "pair-rank-1")
    assert cli.out("rm", "--yes", "pair") == "pair"
    assert cli.json("ps", "-a", "--label", "t=pair") == []


@pytest.mark.slow
def test_run_exits_with_the_code_of_the_rank_that_failed_and_why_quotes_its_log(cli, rig):
    script = 'if [ $RANK = 1 ]; then echo "bad batch"; exit 7; fi; sleep 600'

    result = cli("run", "--nodes", 2, "--id", "broken", "--script", script, code=7)

    assert "broken failed" in result.stderr
    assert cli.out("why", "broken").endswith("bad batch")


def test_a_followed_line_comes_whole_and_the_stream_outlives_the_scheduler(cli, rig, tmp_path):
    script = f"echo first; printf half; until [ -e {tmp_path}/go ]; do sleep 0.05; done; echo ' and half'"
    with rayfleet.connect() as fleet:
        action = fleet.submit(script=script, nodes=2)
        lines = action.logs(follow=True, group=True)
        assert {next(lines), next(lines)} == {"[rank 0] first", "[rank 1] first"}
        until(lambda: "half" in action.logs(), "the unfinished line")

        rig.restart_scheduler()
        (tmp_path / "go").touch()

        assert sorted(lines) == ["[rank 0] half and half", "[rank 1] half and half"]


def test_the_group_has_no_attempts_of_its_own(cli, rig):
    assert "--group or --attempt" in cli.error("logs", "--group", "--attempt", 1, "any")


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "keep_warm"), [((), 300), (("--keep-warm", "0"), 0)])
def test_a_run_by_hand_keeps_its_node_warm_and_says_so(cli, spawn, flags, keep_warm):
    name = f"by-hand-{keep_warm}"
    controller, terminal = pty.openpty()
    try:
        process = spawn("run", "--name", name, *flags, "--", "true", stdin=terminal, stdout=terminal)
        _, said = process.communicate(timeout=120)
    finally:
        os.close(controller)
        os.close(terminal)

    assert cli.json("show", name)["spec"]["keep_warm"] == keep_warm
    assert (b"--keep-warm 0 turns that off" in said) == bool(keep_warm)


def test_a_run_in_a_script_or_against_an_older_head_keeps_nothing_warm(cli, rig, monkeypatch):
    cli("run", "--name", "scripted", "--", "true")
    assert "keep_warm" not in cli.json("show", "scripted")["spec"]

    spec = {"command": "true"}
    with rayfleet.connect() as fleet:
        for stream in ("sys.stdin", "sys.stdout"):
            monkeypatch.setattr(f"{stream}.isatty", lambda: True)
        assert keep_warm_by_default(fleet, dict(spec))
        fleet._about["protocol"] = 4
        assert keep_warm_by_default(fleet, spec) is None
    assert spec == {"command": "true"}
