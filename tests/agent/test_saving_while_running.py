"""What an agent saves of real programs as they run, and when they ask."""

import os
import re
import shutil
import threading
from pathlib import Path

import pytest

import rayfleet
from rayfleet.storage import uploading
from rayfleet_actors.agent.saving import quiet, sending
from rigs.agent import Node
from rigs.images import image
from rigs.needs import need
from rigs.saving import OUT, SAVE, has_saved, job_of, noticed, python, restart, retry
from rigs.waiting import until

pytestmark = pytest.mark.usefixtures("haste")
slow = pytest.mark.slow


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
