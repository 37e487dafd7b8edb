"""What an agent saves of real programs at their end, however that comes."""

import json
import os
import random
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from rayfleet_actors.agent.launchers.containers import copying
from rayfleet_actors.agent.saving import quiet, saver, unasked, writers
from rayfleet_actors.agent.supervisor.folders import NodeFolder
from rayfleet_actors.agent.teardown import supervisor_pid
from rayfleet_actors.protocol.data import Input
from rayfleet_actors.protocol.messages import AttemptKey, Submitter
from rigs import checkpointers
from rigs.images import image
from rigs.saving import ASIDE, OUT, SAVE, job_of, retry, waiting
from rigs.waiting import until

pytestmark = pytest.mark.usefixtures("haste")
slow = pytest.mark.slow


# At the end.


def test_both_folders_are_saved_without_the_inputs_and_a_pattern_that_matched_nothing_is_named(either):
    given = [Input("data", either.head.store({"set.ckpt": "given"}))]
    command = f"mkdir out; echo 1 > out/a; echo 2 > b.ckpt; echo 3 > other; {SAVE}"

    status = either.run(command, inputs=given, outputs=["out", "**/*.ckpt", "modle"])

    snapshot = either.head.snapshots[status.key.action]
    paths = [entry.path for entry in either.head.manifest_of(snapshot).entries if entry.kind == "file"]
    assert sorted(paths) == ["outputs/out", "work/b.ckpt", "work/out/a"]
    assert snapshot.final and snapshot.places and not (snapshot.unasked or status.outputs_lost)
    assert status.notices == ["`outputs` names 'modle', but nothing in its working folder matched that"]


@slow
def test_an_attempt_that_empties_its_outputs_has_empty_ones(node):
    first = node.run(SAVE).key

    node.ended(retry(node, first, f"{OUT}; rm out"))

    assert node.head.files_of(first.action) == {} and node.head.snapshots[first.action].attempt == 2


@slow
def test_an_attempt_with_no_data_or_that_never_started_saves_nothing(node):
    first = node.run(SAVE).key
    node.head.down = True
    assert node.run("true").exit_code == 0 and node.head.refusals == 0
    node.head.down = False

    assert node.ended(retry(node, first, ["no-such-program"])).outcome == "launch_failed"

    assert [each.attempt for each in node.head.saved[first.action]] == [1]


@slow
def test_what_resume_from_brought_stays_among_the_outputs_although_they_do_not_name_it(node):
    first = node.run("mkdir out; echo 1 > out/a", outputs=["out"]).key

    second = node.run("echo 2 > out/b", snapshot=node.head.snapshots[first.action], resume_from="x").key

    assert node.head.files_of(second.action) == {"out/a": b"1\n", "out/b": b"2\n"}


@slow
def test_an_attempt_that_the_first_release_began_is_saved(node):
    released = Path(__file__).parents[1] / "formats/node-1/agent/attempts/reported.1/record"
    first, exit = map(json.loads, released.read_text().split("\n")[1:3])
    workspace = node.state / "agent/workspaces/old.1"
    node.close_agent()
    Path(f"{workspace}.outputs").mkdir()
    Path(f"{workspace}.outputs/model").write_text("weights")
    (node.state / "agent/attempts/old.1").mkdir()
    record = first | exit | {"workspace": str(workspace), "started_at": 1.0}
    (node.state / "agent/attempts/old.1/record").write_text(json.dumps(record))

    node.start_agent()

    assert node.ended(AttemptKey("old", 1)).exit_code == 3
    assert node.head.files_of("old") == {"model": b"weights"}


@slow
def test_an_attempt_whose_record_cannot_be_read_keeps_what_its_outputs_named(node):
    key = node.printed(node.launch("echo 1 > model; echo up; sleep 600", outputs=["model"]), "up").key
    node.close_agent()
    (node.state / f"agent/attempts/{key.action}.1/record").write_text("rubbish")
    node.head.repository.room = 0

    node.start_agent()
    waiting(node, key)
    node.head.repository.room = None

    assert node.ended(key).outcome == "lost" and node.head.files_of(key.action) == {"model": b"1\n"}


# Kills.


@slow
@pytest.mark.parametrize("how", ["stop", "kill", "lose the supervisor"])
def test_writers_of_each_kind_that_are_killed_at_seeded_moments_can_resume(node, monkeypatch, how):
    monkeypatch.setattr(quiet, "LEAST_SETTLING", 1.5)
    monkeypatch.setattr(quiet, "_LONG_TO_SHORT", 2)
    chance = random.Random(how)
    keys = {
        kind: node.launch([sys.executable, "-I", checkpointers.__file__, kind, "0.05"], sync=0.1)
        for kind in checkpointers.WRITERS
    }

    until(lambda: len(node.head.snapshots) == len(keys))

    for key in keys.values():
        Path(job_of(node, key).workspace.outputs).with_name("go").touch()
        node.printed(key, f"at {chance.randint(2, 3)}.{chance.randrange(3)};")
        if how == "kill":
            os.kill(int(node.log(key).split()[0]), signal.SIGKILL)
        elif how == "stop":
            node.apply(stop=[key])
    if how == "lose the supervisor":
        os.kill(supervisor_pid(NodeFolder(node.state)), signal.SIGKILL)

    for kind, key in keys.items():
        node.ended(key)
        for snapshot in node.head.saved[key.action]:
            files = node.head.files_in(snapshot)
            found = {path: data for path, data in files.items() if not path.startswith(ASIDE)}
            assert checkpointers.resume(kind, found) >= 1 and found["loss.csv"].endswith(b"\n")


@slow
def test_a_file_that_is_torn_by_a_stop_is_set_aside_and_the_retry_finds_the_saved_one(either, monkeypatch):
    monkeypatch.setattr(writers, "_pids_in", lambda _: [])  # as an agent that is not root sees a container
    first = either.run(f"{OUT}; echo whole > last.ckpt").key
    key = retry(either, first, f"{OUT}; (printf half; echo up >&2; sleep 600) > last.ckpt")

    status = either.stop(either.printed(key, "up").key)

    assert either.head.files_of(key.action) == {"last.ckpt": b"whole\n", f"{ASIDE}last.ckpt": b"half"}
    assert status.outputs_lost and "while it wrote 'last.ckpt'" in status.notices[0]
    last = either.ended(retry(either, key, f"{OUT}; cat *")).key
    assert either.log(last) == "whole\n"


@slow
def test_a_program_that_saves_on_term_keeps_that_although_it_then_dies_of_the_signal(either):
    first = either.run(f"{OUT}; head -c 90000 /dev/zero > last.ckpt").key
    save = "head -c 50000 /dev/zero > last.ckpt; trap - TERM; kill $$"
    key = retry(either, first, f"{OUT}; trap '{save}' TERM; echo up; sleep 600 & wait")

    status = either.stop(either.printed(key, "up").key)

    assert either.head.files_of(key.action) == {"last.ckpt": bytes(50000)}
    assert not (status.outputs_lost or status.notices)


# Unasked.


@slow
def test_an_action_that_kept_nothing_has_the_files_that_it_made_kept_but_no_caches(either):
    code = either.head.upload({"train.py": "same", "config": "old"})
    caches = "mkdir __pycache__ .cache env; touch __pycache__/a .cache/b env/pyvenv.cfg .netrc"

    status = either.run(f"mkdir out; echo 1 > out/model; echo 2 > config; {caches}", code=code)

    assert either.head.files_of(status.key.action) == {"out/model": b"1\n", "config": b"2\n"}
    assert either.head.snapshots[status.key.action].unasked and "`outputs`" in status.notices[0]


@slow
def test_a_file_that_is_written_in_the_very_tick_of_the_start_is_kept(node, monkeypatch):
    seconds, nanoseconds = 1_700_000_000, 123_456_836  # the two ways to make a float of this disagree
    stopped_clock = SimpleNamespace(
        clock_gettime=lambda _: seconds + nanoseconds * 1e-9,
        clock_gettime_ns=lambda _: seconds * 10**9 + nanoseconds,
    )
    monkeypatch.setattr(saver, "time", stopped_clock)

    status = node.run(f"echo 1 > model; touch -d @{seconds}.{nanoseconds} model")

    assert node.head.files_of(status.key.action) == {"model": b"1\n"}


@slow
def test_a_retry_starts_without_unasked_files_and_does_not_lose_them(node):
    first = node.run("echo 1 > model; echo 1 > log").key

    second = node.ended(retry(node, first, "ls; echo 2 > log")).key
    node.ended(retry(node, second, f"{OUT}; mkdir bare"))

    assert node.log(second) == "" and node.head.files_of(first.action) == {"model": b"1\n", "log": b"2\n"}


@slow
def test_the_notice_names_an_unexpanded_variable_and_what_is_beyond_the_limit(node, monkeypatch):
    monkeypatch.setattr(unasked, "MOST_BYTES", 1024)
    program = [
        "sh",
        "-c",
        'mkdir "$0"; echo 1 > "$0/small"; head -c 2048 /dev/zero > big',
        "$RAYFLEET_OUTPUT_DIR",
    ]

    status = node.run(program)

    assert node.head.files_of(status.key.action) == {"$RAYFLEET_OUTPUT_DIR/small": b"1\n"}
    assert "not saved: 'big' (2KiB)" in status.notices[0] and "was not expanded" in status.notices[0]


@slow
def test_a_model_that_is_left_beside_the_outputs_is_named(node):
    status = node.run(f"echo 1 > model-$KEY.pt; {SAVE}", secrets={"KEY": "hunter2"})

    assert node.head.files_of(status.key.action) == {"out": b"result\n"}
    assert "not saved: 'model-***.pt'" in status.notices[0]


@slow
@pytest.mark.parametrize("workdir", ["/", "/app"])
def test_what_a_container_added_to_its_images_folder_is_kept_unasked_but_none_of_its_mounts(node, workdir):
    inputs = [Input("data/raw", node.head.store({"a": "a"}))]
    command = "mkdir out .cache /rayfleet/outputs/d; echo m > out/model.pt; echo d > data/made"

    with image(files={"/app/tool": "", "/etc/old": ""}, changes=[f"WORKDIR {workdir}"]) as name:
        status = node.run(f"{command}; touch .cache/x /etc/new", image=name, inputs=inputs)

    assert node.head.files_of(status.key.action) == {"out/model.pt": b"m\n", "data/made": b"d\n"}
    assert "it kept no outputs" in status.notices[0]


@slow
def test_what_is_too_large_to_copy_out_of_a_container_unasked_is_named(containers, monkeypatch):
    monkeypatch.setattr(copying, "_MOST_RESCUED_BYTES", 2**20)

    status = containers.run("head -c 9000000 /dev/zero > large; echo s > small")

    assert containers.head.files_of(status.key.action) == {"small": b"s\n"}
    assert "such as 'large', was too large" in status.notices[0]


@slow
def test_outputs_that_are_only_a_link_into_the_working_folder_do_not_cost_the_model(node):
    key = node.run("mkdir run-7; echo m > run-7/model; ln -s run-7 out", outputs=["out"]).key

    assert node.head.files_of(key.action) == {"run-7/model": b"m\n"}
    entries = node.head.manifest_of(node.head.snapshots[key.action]).entries
    assert [(entry.path, entry.target) for entry in entries if entry.target] == [("work/out", "run-7")]


@slow
def test_restored_files_keep_their_modes_in_the_snapshots_of_a_container(containers):
    first = containers.run(f"{OUT}; umask 077; mkdir d; touch d/key changed").key

    key = containers.ended(retry(containers, first, f"{OUT}; chmod 640 changed")).key

    entries = containers.head.manifest_of(containers.head.snapshots[key.action]).entries
    modes = {entry.path: entry.mode for entry in entries if "/" in entry.path}
    assert modes == {"outputs/d": 0o700, "outputs/d/key": 0o600, "outputs/changed": 0o640}


@slow
def test_nothing_is_kept_unasked_of_a_replica_or_from_the_submitters_own_folder(node, tmp_path):
    (tmp_path / "home").mkdir()

    node.output("echo 1 > model", submitter=Submitter(str(tmp_path / "home")))
    node.output("echo 1 > model", replica=True)

    assert node.head.snapshots == {}
