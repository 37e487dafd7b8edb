"""What an agent saves of real programs: as they run, when they ask, and at their end."""

import json
import os
import random
import re
import shutil
import signal
import sys
import threading
import time
from pathlib import Path

import pytest

import rayfleet
from rayfleet.errors import NotFound
from rayfleet.storage import uploading
from rayfleet_actors.agent.launchers.containers import copying
from rayfleet_actors.agent.saving import at_the_end, quiet, sending, unasked, writers
from rayfleet_actors.agent.supervisor.folders import NodeFolder, read_record
from rayfleet_actors.agent.teardown import supervisor_pid
from rayfleet_actors.protocol.data import Input
from rayfleet_actors.protocol.messages import AttemptKey, Submitter
from rigs import checkpointers
from rigs.agent import Node
from rigs.images import image
from rigs.needs import need
from rigs.sdk import one_node_fleet
from rigs.waiting import until

slow = pytest.mark.slow
OUT = 'cd "$RAYFLEET_OUTPUT_DIR"'
SAVE = f"{OUT}; echo result > out"
ASIDE = "rayfleet-interrupted/"


@pytest.fixture(autouse=True)
def haste(monkeypatch):
    """Shortens the waits that decide nothing in a test."""
    monkeypatch.setattr(quiet, "LEAST_SETTLING", 0.1)
    monkeypatch.setattr(at_the_end, "FIRST_RETRY_SECONDS", 0.05)


def job_of(node, key):
    return node.agent._attempts[key].job


def has_saved(node, key, files):
    def is_so():
        return key.action in node.head.snapshots and node.head.files_of(key.action) == files

    until(is_so, f"a snapshot with {list(files)}")


def noticed(node, key, text):
    def matching(status):
        return [each for each in status.notices if text in each]

    return matching(node.wait(key, matching, f"a notice with {text!r}"))[0]


def retry(node, key, command, **fields):
    node.apply(forget=[key])
    snapshot = node.head.snapshots[key.action]
    return node.launch(command, key=AttemptKey(key.action, key.number + 1), snapshot=snapshot, **fields)


def python(*lines):
    return [sys.executable, "-uc", "\n".join(["import os, time, rayfleet", *lines])]


def waiting(node, key):
    return node.wait(key, lambda status: status.unsaved_until, "the wait for room")


def restart(node):
    node.close_agent()
    node.start_agent()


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


# While it runs.


@slow
def test_only_what_changed_is_read_and_sent_even_by_a_later_agent(either, monkeypatch):
    key = either.launch(f"{OUT}; head -c 3000000 /dev/urandom > big; echo up; sleep 600", sync=0.1)
    either.printed(key, "up")
    folder = Path(job_of(either, key).workspace.outputs)
    big = {"big": (folder / "big").read_bytes()}
    has_saved(either, key, big)
    until((either.state / f"agent/attempts/{key.action}.1/saved").exists)
    read = set()
    real = uploading._Upload._read
    monkeypatch.setattr(uploading._Upload, "_read", lambda *both: read.add(both[1].file.path) or real(*both))
    either.head.repository.reset_counts()
    restart(either)

    (folder / "small").write_text("new")
    has_saved(either, key, big | {"small": b"new"})
    either.stop(key)

    assert read == {"outputs/small"} and either.head.repository.sent < 2000
    assert either.head.snapshots[key.action].final


@slow
def test_an_unchanged_folder_costs_no_call_and_sync_off_saves_only_at_the_end(node, monkeypatch):
    off = node.printed(node.launch(f"{SAVE}; echo up; sleep 600", sync="off"), "up").key
    key = retry(node, node.run(SAVE).key, "sleep 600", sync=0.1)
    node.running(key)
    looks = []
    real = sending.Sender.is_saved
    monkeypatch.setattr(sending.Sender, "is_saved", lambda *both: looks.append(1) or real(*both))
    node.head.down = True

    until(lambda: len(looks) >= 4)

    assert node.head.refusals == 0 and off.action not in node.head.snapshots


@slow
@pytest.mark.parametrize("write", ["cat ../next > w", "cp ../next w.tmp; mv w.tmp w"])
def test_a_job_that_checkpoints_during_every_upload_is_saved(node, write):
    # It has eight pieces, of which the last are read only after the first have been sent.
    size = 8 * 2**20
    key = node.running(node.launch("sleep 600", sync=0.1)).key
    folder = job_of(node, key).workspace.outputs
    steps = iter(range(1, 250))
    writing = threading.Lock()

    def checkpoint():
        with writing:
            if key.action not in node.head.snapshots:
                Path(folder, "../next").write_bytes(bytes([next(steps)]) * size)
                node.talk(key, command=["sh", "-c", f"{OUT}; {write}"])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rayfleet.storage.packing.PIECE_BYTES", size // 8)
        patch.setattr(uploading, "PIECE_BYTES", size // 8)
        patch.setattr("rayfleet.storage.transfers._THREADS", 1)
        node.head.before_put = checkpoint
        checkpoint()
        until(lambda: key.action in node.head.snapshots)

    weights = node.head.files_in(node.head.saved[key.action][0])["w"]
    assert weights == weights[:1] * size


@slow
def test_outputs_that_are_never_quiet_get_a_notice_which_goes_once_they_are_saved(either):
    write = "(while [ ! -e done ]; do printf x; sleep 0.05; done) > model.bin"
    key = either.launch(f"{OUT}; {write}; sleep 600", sync=0.1)

    notice = noticed(either, key, "'model.bin' is never left alone")
    assert "rayfleet.checkpoint()" in notice and key.action not in either.head.snapshots

    Path(job_of(either, key).workspace.outputs, "done").touch()
    either.wait(key, lambda status: not status.notices)
    assert "model.bin" in either.head.files_of(key.action)


@slow
def test_a_save_that_fails_as_it_runs_gives_a_notice_until_one_succeeds(node):
    node.head.repository.room = 0
    key = node.launch(f"{SAVE}; sleep 600", sync=0.1)
    noticed(node, key, "The storage is full")

    node.head.repository.room = None

    assert node.wait(key, lambda status: not status.notices).unsaved_until is None
    assert node.head.files_of(key.action) == {"out": b"result\n"}


@slow
def test_a_containers_private_files_are_opened_to_an_agent_that_is_not_root(containers, monkeypatch):
    real_open = os.open

    def is_private(path):
        return str(path).endswith("private") and not os.stat(path).st_mode & 0o004

    def open_as_another_user(path, *arguments, **keywords):
        if is_private(path):
            raise PermissionError(13, "Permission denied")
        return real_open(path, *arguments, **keywords)

    monkeypatch.setattr(os, "access", lambda path, *_, **__: os.path.exists(path) and not is_private(path))
    monkeypatch.setattr(os, "open", open_as_another_user)
    command = f"umask 077; echo 1 > a.private; {OUT}; echo 2 > b.private; sleep 600"

    key = containers.launch(command, sync=0.1, outputs=["*.private"])

    has_saved(containers, key, {"a.private": b"1\n", "b.private": b"2\n"})


@slow
def test_a_long_save_shows_its_progress(node, monkeypatch):
    monkeypatch.setattr(sending, "_SHOW_SECONDS", 0.05)
    shown = threading.Event()
    node.head.before_put = lambda: shown.wait(60)
    key = node.launch(f"{OUT}; head -c 2097152 /dev/zero > big")

    node.wait(key, lambda status: status.reason == "saving its outputs: 0B of 2MiB")
    shown.set()

    assert node.ended(key).reason is None


# On request.


def test_outside_an_action_a_checkpoint_does_nothing(monkeypatch):
    monkeypatch.delenv("RAYFLEET_PROGRESS_SOCKET", raising=False)

    assert rayfleet.checkpoint() is False


@slow
def test_ranks_that_ask_at_once_and_a_term_handler_get_their_checkpoints_without_settling(node, monkeypatch):
    monkeypatch.setattr(quiet, "LEAST_SETTLING", 1000)
    monkeypatch.setattr(quiet, "MOST_SETTLING", 1000)
    program = python(
        "import signal, threading",
        "def save(name):",
        "    open(f'{name}.pt', 'w').close()",
        "    os.write(1, f'{name} {rayfleet.checkpoint()};'.encode())",
        "signal.signal(signal.SIGTERM, lambda *_: save('term'))",
        "[threading.Thread(target=save, args=[rank]).start() for rank in range(4)]",
        "time.sleep(600)",
    )
    key = node.launch(program, outputs=["*.pt"], sync="off", stop_grace=600)
    for rank in range(4):
        node.printed(key, f"{rank} True;")
        assert f"{rank}.pt" in node.head.files_of(key.action)

    node.apply(stop=[key])

    node.printed(key, "term True;")
    assert len(node.head.files_of(key.action)) == 5


@slow
def test_a_checkpoint_rides_out_restarts_of_the_scheduler_and_the_agent(node):
    node.head.down = True
    key = node.launch(
        python("open('m', 'w').write('1')", "print(rayfleet.checkpoint())", "time.sleep(600)"), outputs=["m"]
    )
    until(lambda: node.head.refusals)
    restart(node)
    assert node.log(key) == ""

    node.head.down = False

    node.printed(key, "True")
    assert node.head.files_of(key.action) == {"m": b"1"}


@slow
@pytest.mark.parametrize(
    ("fault", "error"),
    [("room", "FleetError: The outputs were not saved: The storage is full."), ("down", "WaitTimeout: ")],
)
def test_a_checkpoint_that_cannot_be_saved_raises_its_cause(node, fault, error):
    node.head.repository.room = 0
    node.head.down = fault == "down"
    timeout = 0.3 if fault == "down" else None

    key = node.launch(python("open('m', 'w').write('1')", f"rayfleet.checkpoint({timeout})"), outputs=["m"])

    node.printed(key, f"rayfleet.{error}")


@slow
def test_a_container_asks_for_a_checkpoint_with_curl(tmp_path):
    need(shutil.which("curl"), "apt-get install curl")
    manual = (Path(__file__).parents[2] / "docs/reference/outputs.md").read_text()
    ask = re.search(r"^curl .*?/checkpoint$", manual, re.M | re.S)[0]
    volumes = [f"{folder}:{folder}:ro" for folder in ("/usr", "/lib", "/lib64") if os.path.isdir(folder)]
    with image() as busybox, Node(tmp_path / "node", defaults={"image": busybox}) as node:
        ask = ask.replace("curl", shutil.which("curl"), 1)
        key = node.launch(f"{SAVE}; {ask} && echo safe; sleep 600", volumes=volumes)

        node.printed(key, "safe")

        assert node.head.files_of(key.action) == {"out": b"result\n"}


@slow
def test_a_checkpoint_with_a_wrong_token_or_no_way_to_the_agent_raises(node, monkeypatch):
    monkeypatch.setenv("RAYFLEET_PROGRESS_TOKEN", "action-1.1.0")
    for socket, cause in [(node.agent._progress._socket, "not a live attempt's"), ("/no/where", "not there")]:
        monkeypatch.setenv("RAYFLEET_PROGRESS_SOCKET", socket)
        with pytest.raises(rayfleet.FleetError, match=cause):
            rayfleet.checkpoint()


# With no room.


@slow
def test_outputs_wait_for_room_with_a_deadline_that_outlives_the_agent(either):
    either.head.repository.room = 0
    key = either.launch(SAVE)
    before = waiting(either, key)
    assert before.unsaved_until == pytest.approx(time.time() + 86400, abs=600)
    assert all(part in before.reason for part in ("storage is full", " UTC", "--discard-outputs"))

    restart(either)
    assert (either.statuses[key].unsaved_until, waiting(either, key).reason) == (
        before.unsaved_until,
        before.reason,
    )
    either.head.repository.room = None

    status = either.ended(key)
    assert (status.outcome, status.exit_code, status.unsaved_until, status.reason) == (
        "exited",
        0,
        None,
        None,
    )
    assert either.head.files_of(key.action) == {"out": b"result\n"} and not status.outputs_lost


@slow
@pytest.mark.parametrize("by", ["retention.unsaved had passed", "its owner asked", "the scheduler had given"])
def test_outputs_that_are_given_up_make_no_success(tmp_path, monkeypatch, by):
    async def know_nothing(*_):
        raise NotFound("There is no such attempt.")

    with Node(tmp_path / "node", retention={"unsaved": 0.3 if "retention" in by else "1d"}) as node:
        if "scheduler" in by:
            monkeypatch.setattr(node.head, "save_snapshot", know_nothing)
        else:
            node.head.repository.room = 0
        key = node.launch(SAVE)
        if "owner" in by:
            node.apply(discard=[waiting(node, key).key])

        status = node.ended(key)

    assert (status.outcome, status.outputs_lost, status.unsaved_until) == ("launch_failed", True, None)
    assert by in status.reason and status.notices == [status.reason]


@slow
def test_an_attempt_that_is_forgotten_while_it_waits_is_not_kept(node):
    node.head.repository.room = 0
    key = waiting(node, node.launch(SAVE)).key

    node.apply(forget=[key])

    until(lambda: not (node.state / f"agent/attempts/{key.action}.1").exists())


@slow
def test_an_outage_of_the_bucket_is_waited_for_too(node, monkeypatch):
    monkeypatch.setattr(sending, "PATIENCE", 0.1)
    node.head.repository.breaks_after = 0
    key = node.launch(SAVE)
    assert "status 503" in waiting(node, key).reason

    node.head.repository.breaks_after = None

    assert node.ended(key).exit_code == 0 and node.head.files_of(key.action)


@slow
def test_no_deadline_passes_while_the_scheduler_is_away(tmp_path, monkeypatch):
    monkeypatch.setattr(sending, "PATIENCE", 0)
    monkeypatch.setattr("rayfleet_actors.agent.reports._LONGEST_SILENCE", 0)
    with Node(tmp_path / "node", retention={"unsaved": 0}) as node:
        node.head.down = True
        key = node.launch(SAVE)
        until(lambda: node.head.refusals >= 3)

        node.head.down = False

        assert node.ended(key).outcome == "exited" and node.head.files_of(key.action)


@slow
def test_many_attempts_that_end_while_the_agent_is_away_are_saved_and_sampling_goes_on(node, tmp_path):
    # More than the loop's own executor has threads.
    count = min(32, os.cpu_count() + 4) + 1
    keys = [node.launch(f"{SAVE}; until [ -e {tmp_path}/go ]; do sleep 0.1; done") for _ in range(count)]
    [node.running(key) for key in keys]
    node.close_agent()
    (tmp_path / "go").touch()
    until(lambda: all("exit" in read_record(f"{node.state}/agent/attempts/{key.action}.1") for key in keys))
    node.head.down = True

    node.start_agent()
    until(lambda: node.head.refusals >= count)
    node.call(node.agent._monitor.sample())
    node.head.down = False

    assert [node.ended(key).exit_code for key in keys] == [0] * count
    assert [node.head.files_of(key.action) for key in keys] == [{"out": b"result\n"}] * count


@slow
def test_in_a_whole_fleet_outputs_wait_until_rm_makes_room(tmp_path):
    write = 'head -c 1500000 /dev/urandom > "$RAYFLEET_OUTPUT_DIR/model"'
    with one_node_fleet(tmp_path, retention={"size": "2MiB"}) as rig:
        first = rig.fleet.submit(command=write)
        first.wait()
        second = rig.fleet.submit(command=write)
        until(lambda: rig.http.get(f"/v1/actions/{second.id}").json()["unsaved_until"])
        rig.restart_scheduler()

        rig.fleet.delete([first.id])

        assert second.wait().state == "succeeded"
        second.download(tmp_path / "got")
    assert (tmp_path / "got/model").stat().st_size == 1500000


# Unasked.


@slow
def test_an_action_that_kept_nothing_has_the_files_that_it_made_kept_but_no_caches(either):
    code = either.head.upload({"train.py": "same", "config": "old"})
    caches = "mkdir __pycache__ .cache env; touch __pycache__/a .cache/b env/pyvenv.cfg .netrc"

    status = either.run(f"mkdir out; echo 1 > out/model; echo 2 > config; {caches}", code=code)

    assert either.head.files_of(status.key.action) == {"out/model": b"1\n", "config": b"2\n"}
    assert either.head.snapshots[status.key.action].unasked and "`outputs`" in status.notices[0]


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
