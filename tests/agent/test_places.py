"""An action's attempts find their folders at the same absolute paths, and start from its snapshot."""

import fcntl
import os
import shutil
import signal

import pytest

from rayfleet_actors.agent import moving_in
from rayfleet_actors.agent.supervisor.folders import NodeFolder
from rayfleet_actors.agent.teardown import supervisor_pid, teardown
from rayfleet_actors.agent.workspace import uploaded_code
from rayfleet_actors.protocol.data import Input
from rayfleet_actors.protocol.messages import AttemptKey
from rigs.agent import Node
from rigs.disks import small_disk
from rigs.repository import noise, write_files
from rigs.snapshots import snapshot_of
from rigs.waiting import until

slow = pytest.mark.slow
FIRST, SECOND, THIRD = (AttemptKey("train", number) for number in (1, 2, 3))
WHERE = 'for each in "$PWD" "$RAYFLEET_OUTPUT_DIR" "$PWD/in/a"; do echo "$each"; realpath "$each"; done'


def with_input(node):
    return [Input("in", node.head.store({"a": "a"}))]


def places_of(node, key):
    return node.agent._attempts[key].job.places


def tidy(node):
    node.call(node.agent._cleaner.tidy())


def test_paths_and_real_paths_are_the_same_on_nodes_whose_state_lies_elsewhere(tmp_path, var_tmp):
    seen = []
    for key, state in ((FIRST, "alice/node-1"), (SECOND, "bob/deeper/node-2")):
        with Node(tmp_path / state, local_cloud=False) as node:
            seen.append(node.output(WHERE, key=key, inputs=with_input(node)))

    place = f"{var_tmp}/rayfleet-test/train"
    assert seen[0] == seen[1]
    assert set(seen[0].split()) == {f"{place}/work", f"{place}/outputs", f"{place}/work/in/a"}
    assert list(var_tmp.iterdir()) == []


@slow
def test_real_paths_on_a_data_disk_hold_on_a_node_that_lacks_the_disk(tmp_path, var_tmp, monkeypatch):
    with small_disk(tmp_path / "mnt/data", 2**40) as data:
        monkeypatch.setenv("RAYFLEET_WORKSPACE_DISKS", str(data))
        with Node(tmp_path / "one/node", local_cloud=False) as node:
            first = node.output(WHERE, key=FIRST, inputs=with_input(node)).split()
            places = places_of(node, FIRST)
    shutil.rmtree(tmp_path / "mnt")
    monkeypatch.setenv("RAYFLEET_WORKSPACE_DISKS", "")
    given, real = first[::2], first[1::2]

    with Node(tmp_path / "two/node", local_cloud=False) as node:
        snapshot = snapshot_of(node.head, tmp_path / "saved", places=places)
        second = node.output(["realpath", *real], key=SECOND, inputs=with_input(node), snapshot=snapshot)

        assert all(path.startswith(str(data)) for path in real)
        assert second.split() == given
        assert set(places_of(node, SECOND)) == set(places)
    assert not (tmp_path / "mnt").exists() and list(var_tmp.iterdir()) == []


def test_a_retry_starts_clean_and_outlives_the_removal_of_the_earlier_attempt(node):
    first = node.output('touch left "$RAYFLEET_OUTPUT_DIR/left"; pwd', key=FIRST)
    node.launch('ls . "$RAYFLEET_OUTPUT_DIR" | grep left; echo mine > mine; pwd; sleep 600', key=SECOND)
    node.printed(SECOND, first)

    node.apply(forget=[FIRST])
    until(lambda: not list(node.state.glob("agent/workspaces/train.1.*")))
    tidy(node)

    assert node.log(SECOND) == first
    assert node.talk(SECOND, command=["cat", f"{first.strip()}/mine"])[0] == b"mine\n"


@slow
@pytest.mark.parametrize("state_survives", [True, False])
def test_a_dead_nodes_files_are_not_seen_on_the_next_and_its_end_takes_nothing(tmp_path, state_survives):
    with Node(tmp_path / "dead") as dead, Node(tmp_path / "next") as following:
        dead.launch('echo old > "$RAYFLEET_OUTPUT_DIR/old"; echo $$; exec sleep 600', key=FIRST)
        dead.printed(FIRST, "\n")
        dead.close_agent()
        os.kill(supervisor_pid(NodeFolder(dead.state)), signal.SIGKILL)
        os.kill(int(dead.log(FIRST)), signal.SIGKILL)
        if not state_survives:
            shutil.rmtree(dead.state)

        following.launch('cd "$RAYFLEET_OUTPUT_DIR"; ls; touch new; pwd; sleep 600', key=SECOND)
        following.printed(SECOND, "\n")
        assert following.log(SECOND) == f"{tmp_path}/rayfleet-test/train/outputs\n"
        if state_survives:
            dead.start_agent()
            assert dead.ended(FIRST).outcome == "lost"
            assert dead.head.files_of("train") == {"old": b"old\n"}
            dead.apply(forget=[FIRST])
            dead.close_agent()
        teardown(dead.state)

        assert os.listdir(f"{tmp_path}/rayfleet-test/train/outputs") == ["new"]
    assert not (tmp_path / "rayfleet-test").exists()


@slow
def test_a_live_attempt_keeps_its_place_while_its_successor_waits_or_goes_elsewhere(tmp_path, monkeypatch):
    with Node(tmp_path / "cut-off") as cut_off, Node(tmp_path / "next") as following:
        cut_off.running(cut_off.launch("sleep 600", key=FIRST))
        with monkeypatch.context() as patch:
            patch.setattr(moving_in, "PATIENCE", 0)
            impatient = following.run("pwd", key=SECOND, stop_grace=0)
        following.launch("pwd", key=THIRD)
        following.wait(THIRD, lambda status: status.reason == "waiting for its earlier attempt to end")

        cut_off.stop(FIRST)

        assert following.ended(THIRD).notices == []
        assert following.log(THIRD) == f"{tmp_path}/rayfleet-test/train/work\n"
        assert following.log(SECOND) == f"{tmp_path}/rayfleet-test/train.2/work\n"
        assert "the attempt train.1 is using that path" in impatient.notices[0]


@slow
def test_resume_from_makes_the_sources_paths_hold_but_never_takes_them_from_it(node, tmp_path):
    source = f"{tmp_path}/rayfleet-test/train"
    saved = write_files(tmp_path / "saved", {"outputs/step": "saved"})
    (saved / "work").mkdir()
    (saved / "work/latest").symlink_to(f"{source}/outputs/step")
    snapshot = snapshot_of(node.head, saved, attempt=0, places=[source])
    read = f"cat latest {source}/outputs/step"

    assert node.output(read, snapshot=snapshot) == "savedsaved"

    node.printed(
        node.launch('echo -n live > "$RAYFLEET_OUTPUT_DIR/step"; echo up; sleep 600', key=FIRST), "up"
    )
    beside = node.run(read, snapshot=snapshot)
    assert node.log(beside.key) == "savedlive"
    assert f"absolute paths into {source} do not lead to its folders" in beside.notices[0]


@slow
def test_outputs_are_found_after_the_action_has_removed_its_whole_folder_and_made_them_again(node):
    remake = 'cd /; rm -r "${RAYFLEET_OUTPUT_DIR%/outputs}"; mkdir -p "$RAYFLEET_OUTPUT_DIR"'

    node.output(f'{remake}; echo model > "$RAYFLEET_OUTPUT_DIR/model"', key=FIRST)

    assert node.head.files_of("train") == {"model": b"model\n"}


@slow
def test_a_place_that_is_no_workspace_is_not_made(node, tmp_path):
    places = [f"{tmp_path}/elsewhere/file", "relative/rayfleet-test/a", "/proc/rayfleet-test/a"]

    status = node.run("true", snapshot=snapshot_of(node.head, tmp_path / "saved", places=places))

    assert status.exit_code == 0 and len(status.notices) == 3
    assert not (tmp_path / "elsewhere").exists()


@slow
@pytest.mark.parametrize("trap", ["link", "open"])
def test_a_folder_that_someone_else_could_have_made_is_not_used(tmp_path, var_tmp, trap):
    if trap == "link":
        (var_tmp / "rayfleet-test").symlink_to(write_files(tmp_path / "theirs", {}))
    else:
        write_files(var_tmp / "rayfleet-test", {}).chmod(0o777)

    with Node(tmp_path / "node", local_cloud=False) as node:
        assert node.output("pwd -P", key=FIRST) == f"{var_tmp}/rayfleet-test-{os.geteuid()}/train/work\n"


@slow
def test_the_folder_of_places_is_locked_against_systemds_aging(node, tmp_path):
    folder = os.open(tmp_path / "rayfleet-test", os.O_RDONLY)

    with pytest.raises(BlockingIOError):
        fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
    os.close(folder)


def test_a_snapshot_replaces_what_the_code_has_and_keeps_its_times(either, tmp_path):
    files = {"outputs/step": "7", "work/out/model": "new", "work/was-folder": "file", "work/was-file/a": "a"}
    saved = write_files(
        tmp_path / "saved", files | {"work/in/a": "x", "outputs/rayfleet-interrupted/half": ""}
    )
    os.utime(saved / "work/out/model", (0, 1_000_000))
    (saved / "work/out/model").chmod(0o750)
    code = either.head.upload({"out/model": "old", "out/stays": "stays", "was-folder/a": "", "was-file": ""})
    look = 'ls "$RAYFLEET_OUTPUT_DIR"; cat out/* was-folder was-file/a in/a; stat -c " %Y %a" out/model'

    seen = either.output(look, code=code, inputs=with_input(either), snapshot=snapshot_of(either.head, saved))

    assert seen == "step\nnewstaysfileaa 1000000 750\n"


@slow
def test_files_that_were_kept_unasked_come_back_only_by_resume_from(node, tmp_path):
    def listing(attempt):
        files = {"work/made": ""}
        return node.output(
            "ls", snapshot=snapshot_of(node.head, tmp_path / "saved", files, attempt, unasked=True)
        )

    assert (listing(attempt=1), listing(attempt=0)) == ("", "made\n")


@slow
def test_outputs_that_cannot_be_restored_fail_the_start_and_are_not_replaced(tmp_path):
    with small_disk(tmp_path / "disk", 2**22) as disk, Node(disk / "node") as node:
        snapshot = snapshot_of(node.head, tmp_path / "saved", {"outputs/model": noise(2**23)})

        status = node.run("true", snapshot=snapshot)

        assert status.outcome == "launch_failed"
        assert "its outputs cannot be restored: it needs 8MiB of disk" in status.reason
        assert node.head.snapshots == {}


@slow
def test_uploaded_code_comes_in_parts_and_is_checked(node, monkeypatch):
    code = node.head.upload({"a": "whole"})
    name = code.removeprefix("sha256:")
    archive = node.head.repository.objects[name]
    node.head.repository.objects[name] = archive[:-1]
    assert "code: its stored copy is damaged" in node.run("true", code=code).reason
    node.head.repository.objects[name] = archive

    monkeypatch.setattr(uploaded_code, "PART_BYTES", len(archive) // 2)

    assert node.output("cat a", code=code) == "whole"
