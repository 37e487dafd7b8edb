"""A failure that is kept is saved twice, and the second save must cost nothing of the first."""

import shutil

import pytest

from rayfleet_actors.agent.launchers.containers import copying
from rayfleet_actors.agent.saving import unasked
from rayfleet_actors.agent.teardown import teardown
from rigs.waiting import until

OUT = '"$RAYFLEET_OUTPUT_DIR"'
WEIGHTS = "head -c 50000 /dev/zero"
A_TICK = "sleep 0.05"  # of the clock of files, within which a look cannot tell that one was closed before


def kept_after(node, command, **fields):
    key = node.launch(f"{command}; exit 3", keep_on_failure="1h", **fields)
    node.wait(key, lambda status: status.kept_until, "the keeping")
    return key


def run_in(node, key, command):
    assert node.talk(key, command=["sh", "-c", command])[2] == 0


def sizes_after_stop(node, key):
    node.stop(key)
    return {path: len(content) for path, content in node.head.files_of(key.action).items()}


def test_what_was_whole_at_the_failure_or_was_closed_since_is_whole_at_the_end(either):
    key = kept_after(either, f"{WEIGHTS} > {OUT}/last.bin")
    run_in(either, key, f"{WEIGHTS} > {OUT}/mended.bin; {A_TICK}")

    assert sizes_after_stop(either, key) == {"last.bin": 50000, "mended.bin": 50000}


def test_a_file_that_the_end_cuts_short_goes_back_to_what_the_failure_left(node):
    key = kept_after(node, f"{WEIGHTS} > {OUT}/model.bin")
    rewrite = f"exec 3> {OUT}/model.bin; printf half >&3; {A_TICK}; sleep 600 >/dev/null 2>&1 &"
    run_in(node, key, rewrite)

    assert sizes_after_stop(node, key) == {"model.bin": 50000, "rayfleet-interrupted/model.bin": 4}


def test_rescued_files_are_set_aside_for_an_output_that_comes_later(node):
    key = kept_after(node, "echo trained > model.bin")
    run_in(node, key, f"echo why > {OUT}/note")

    assert sizes_after_stop(node, key) == {"note": 4, "rayfleet-interrupted/model.bin": 8}


def test_newer_files_do_not_crowd_rescued_ones_out(node, monkeypatch):
    monkeypatch.setattr(unasked, "MOST_FILES", 1)
    key = kept_after(node, "echo trained > model.bin")
    run_in(node, key, f"{A_TICK}; echo scratch > newer")

    assert sizes_after_stop(node, key) == {"model.bin": 8}


@pytest.mark.slow
def test_a_wait_for_room_is_over_once_the_failure_is_saved(node):
    node.head.repository.room = 0
    key = node.launch(f"echo result > {OUT}/out; exit 3", keep_on_failure="1h")
    node.wait(key, lambda status: status.unsaved_until)
    node.head.repository.room = None
    until(lambda: node.statuses[key].kept_until)

    node.close_agent()
    node.start_agent()

    assert node.wait(key, lambda status: status.kept_until).unsaved_until is None


def test_a_node_that_comes_back_without_the_folders_leaves_what_the_failure_saved(node):
    key = kept_after(node, f"echo result > {OUT}/out")
    workspace = node.agent._attempts[key].job.workspace
    node.close_agent()
    teardown(node.state)
    for folder in (workspace.outputs, workspace.work):
        shutil.rmtree(folder, ignore_errors=True)
    node.start_agent()

    node.ended(key)
    assert node.head.files_of(key.action) == {"out": b"result\n"}


@pytest.mark.slow
def test_what_was_rescued_from_a_container_is_saved_with_its_changes_if_they_fit(containers, monkeypatch):
    monkeypatch.setattr(copying, "_MOST_RESCUED_BYTES", 20_000)
    monkeypatch.setattr(copying, "_PART_BYTES", 1000)
    key = kept_after(containers, "mkdir runs; echo a > runs/a; echo trained > model.bin")
    run_in(containers, key, f"echo mended again > model.bin; {WEIGHTS} > runs/large")

    assert sizes_after_stop(containers, key) == {"model.bin": 13, "runs/a": 2}


@pytest.mark.slow
def test_what_was_rescued_from_a_container_is_known_to_the_next_agent(containers):
    key = kept_after(containers, "echo trained > model.bin")
    containers.close_agent()
    containers.start_agent()
    containers.wait(key, lambda status: status.kept_until)
    run_in(containers, key, f"echo why > {OUT}/note")

    assert sizes_after_stop(containers, key) == {"note": 4, "rayfleet-interrupted/model.bin": 8}
