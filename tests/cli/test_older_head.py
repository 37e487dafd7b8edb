"""This CLI and SDK, against the real scheduler, API and agents of the first release."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import rayfleet
from rayfleet.protocol.views import ENDED_STATES
from rigs import first_release

pytestmark = pytest.mark.slow

OLDER_FLEET = """
import json, pathlib, sys
from rigs.fleet import InProcessFleet
with InProcessFleet(pathlib.Path.cwd(), fleet={"memory_threshold": 1, "disk_threshold": 1}) as rig:
    print(json.dumps(rig.environment), flush=True)
    sys.stdin.read()
"""
OLDER_JOB = """
import pickle, sys, rayfleet
fleet = rayfleet.connect()
action = fleet.submit("true")
action.wait(60)
with fleet.reserve(gpu_memory="4GiB", timeout=60) as lease:
    pickle.dump((fleet, action, lease), sys.stdout.buffer)
    sys.stdout.flush()
    sys.stdin.read()
"""
OLDER_TASK = """
import pickle, sys
fleet, action, lease = pickle.load(sys.stdin.buffer)
print(action.wait(60).state, fleet.action(lease).gpus == lease.gpus)
lease.release()
"""


@pytest.fixture(scope="module")
def older_fleet(tmp_path_factory):
    path = os.pathsep.join([first_release.python_path(), str(first_release.sources() / "tests")])
    with subprocess.Popen(
        [sys.executable, "-c", OLDER_FLEET],
        cwd=tmp_path_factory.mktemp("fleet"),
        env=os.environ | {"PYTHONPATH": path},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as process:
        yield json.loads(process.stdout.readline())


@pytest.fixture(autouse=True)
def connected(older_fleet, cli, monkeypatch):
    for name, value in older_fleet.items():
        monkeypatch.setenv(name, value)


def test_the_commands_show_as_unknown_what_the_head_does_not_send(cli):
    cli("run", "--id", "old", "--gpu-memory", "4GiB", "exit 3", code=3)
    assert cli.json("restart", "old")[0]["reason_code"] is None

    [ended] = cli.json("wait", "old", code=1)

    assert [view["reason_code"] for view in (ended, *ended["attempts"])] == [None, None, None]
    assert cli.json("ps", "-a")[0]["reason_code"] is None
    assert cli.json("why", "old")["reason_code"] is None
    assert "earlier" in cli.out("show", "old")
    assert "reason code" not in cli.out("show", "old")
    assert "failed" in cli.out("events", "old")
    assert "old" in cli.out("cost")
    assert {node["protocol"] for node in cli.json("nodes")} == {None}
    assert "protocol" not in cli.out("nodes")


def test_the_sdk_gives_none_for_a_reason_code_that_the_head_does_not_send():
    with rayfleet.connect() as fleet:
        action = fleet.submit("sleep 600", gpu_memory="4GiB")
        assert action.reason_code is None
        action.stop()
        assert action.reason_code is None

        result = action.wait(60)

    assert (result.state, result.reason_code) == ("stopped", None)


def test_outputs_are_fetched_from_it_whole_or_in_part(cli):
    script = "cd $RAYFLEET_OUTPUT_DIR; mkdir out; echo weights > out/model.pt; echo text > log"
    assert "rayfleet get kept FOLDER" in cli("run", "--id", "kept", script).stderr

    assert sorted(cli.out("get", "kept", "all").split()) == ["all/log", "all/out/model.pt"]
    assert cli.out("get", "kept", "some", "--only", "*.pt") == "some/out/model.pt"
    assert Path("some/out/model.pt").read_text() == "weights\n"
    assert "rayfleet get kept FOLDER" in cli.out("show", "kept")


@pytest.mark.parametrize(
    "line",
    [
        "submit --input . true",
        "submit --input https://127.0.0.1/a true",
        "submit --output out true",
        "submit --dry-run --sync off true",
        "submit --resume-from live true",
        "submit --script true",
        "submit echo $(RAYFLEET_ATTEMPT)",
        "submit --env PATH=/opt/bin:$PATH true",
        "restart live --resumes",
        "restart live --downstream",
        "stop live --discard-outputs",
        "rm --all --yes",
    ],
)
def test_what_it_does_not_know_is_refused_with_the_fix(cli, line):
    cli("submit", "--id", "live", "sleep 600")

    assert "upgrade the head" in cli.error(*line.split())

    view = cli.json("show", "live")
    assert (view["attempt"], view["ended_at"], view["saved"]) == (1, None, None)


def test_a_task_can_use_what_a_job_of_the_first_release_hands_it(tmp_path):
    with subprocess.Popen(
        [sys.executable, "-c", OLDER_JOB],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": first_release.python_path()},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as job:
        fleet, action, lease = pickle.load(job.stdout)
        with fleet:
            assert action.wait(60).state == "succeeded"
            assert fleet.action(lease).gpus == lease.gpus
            lease.release()
            assert fleet.action(lease).wait(60).state in ENDED_STATES


def test_a_task_of_the_first_release_can_use_what_a_job_hands_it(tmp_path):
    with rayfleet.connect() as fleet, fleet.reserve(gpu_memory="4GiB", timeout=60) as lease:
        printed = subprocess.check_output(
            [sys.executable, "-c", OLDER_TASK],
            input=pickle.dumps((fleet, fleet.submit("true"), lease)),
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": first_release.python_path()},
        )

        assert printed == b"succeeded True\n"
        assert fleet.action(lease).wait(60).state in ENDED_STATES


def test_terminals_are_refused_with_the_advice_to_upgrade(cli, monkeypatch):
    monkeypatch.setattr("os.isatty", lambda descriptor: True)
    id = cli.out("submit", "--", "true")

    for words in (["shell"], ["run", "-it", "--", "cat"], ["exec", "-it", id]):
        assert "upgrade the head" in cli.error(*words)
