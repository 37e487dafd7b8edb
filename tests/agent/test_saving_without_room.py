"""What an agent does with outputs that cannot be saved."""

import os
import time

import pytest

from rayfleet.errors import NotFound
from rayfleet_actors.agent.saving import sending
from rayfleet_actors.agent.supervisor.folders import read_record
from rigs.agent import Node
from rigs.saving import SAVE, restart, waiting
from rigs.sdk import one_node_fleet
from rigs.waiting import until

pytestmark = pytest.mark.usefixtures("haste")
slow = pytest.mark.slow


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
