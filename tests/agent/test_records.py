"""A record that is damaged, or of a newer format, costs its own attempt and nothing else."""

import json
import os
import signal
from pathlib import Path

import pytest

from rayfleet_actors.agent import records
from rayfleet_actors.agent.launchers.containers import labels
from rayfleet_actors.agent.launchers.containers.kept import workspace_of
from rayfleet_actors.agent.supervisor.folders import NodeFolder, add_to_record, begin_record
from rayfleet_actors.agent.teardown import supervisor_pid
from rayfleet_actors.protocol.messages import AttemptKey
from rigs.agent import pids_of, unique_sleep
from rigs.waiting import until

SAVE = 'echo result > "$RAYFLEET_OUTPUT_DIR/out"'
RELEASED = Path(__file__).parents[1] / "formats/node-1/agent/attempts/reported.1/record"
FIRST, EXIT, ENDED = map(json.loads, RELEASED.read_text().split("\n")[1:4])


def record_of(node, key):
    return node.state / f"agent/attempts/{key.action}.{key.number}/record"


def make_newer(record):
    record.write_text(record.read_text().replace('"format": 1', '"format": 99'))


def replace_by_a_folder(record):
    record.unlink()
    record.mkdir()


def test_a_keepsake_comes_back_by_attach_alone_also_from_a_later_agent_and_an_ended_attempt(node):
    running = node.running(node.launch("sleep 600", keepsake="not JSON \udcff"))
    ended = node.run("true", keepsake='{"id": 1}')
    assert (running.keepsake, ended.keepsake) == (None, None)
    node.close_agent()

    node.start_agent()

    kept = [
        [each.keepsake for each in node.history[key] if each.keepsake] for key in (running.key, ended.key)
    ]
    assert kept == [["not JSON \udcff"], ['{"id": 1}']]


def test_a_newer_record_costs_its_attempt_which_is_ended_and_keeps_its_outputs(either):
    sleep = unique_sleep()
    on_term = "trap 'echo told > \"$RAYFLEET_OUTPUT_DIR/last\"; exit' TERM"
    key = either.launch(f"{on_term}; {SAVE}; echo up; {sleep} & wait")
    neighbour = either.running(either.launch("sleep 600")).key
    either.printed(key, "up"), until(lambda: pids_of(sleep))
    either.close_agent()
    make_newer(record_of(either, key))

    either.start_agent()

    status = either.ended(key)
    assert status.outcome == "lost" and f"{key.action}.1 has format 99" in status.reason
    assert not pids_of(sleep)
    assert either.head.files_of(key.action) == {"out": b"result\n", "last": b"told\n"}
    assert either.log(key) == "up\n"
    assert either.running(neighbour) and either.output("echo next") == "next\n"


def test_however_a_record_is_damaged_its_attempt_is_lost_and_the_agent_starts(node):
    damages = [
        lambda record: record.write_bytes(b"\xff\x00 rubbish"),
        lambda record: record.write_text(record.read_text()[:60]),
        lambda record: record.write_text(""),
        lambda record: add_to_record(record.parent, spec={"command": 5}),
        Path.unlink,
        replace_by_a_folder,
    ]
    sleep = unique_sleep()
    keys = [node.launch(f"{SAVE}; exec {sleep}") for _ in damages]
    until(lambda: len(pids_of(sleep)) == len(keys))
    node.close_agent()
    for key, damage in zip(keys, damages, strict=True):
        damage(record_of(node, key))
    (node.state / "agent/attempts/stray").touch()

    node.start_agent()

    assert [node.ended(key).outcome for key in keys] == ["lost"] * len(keys)
    assert [node.head.files_of(key.action) for key in keys] == [{"out": b"result\n"}] * len(keys)
    assert not pids_of(sleep)


def test_the_processes_of_an_unreadable_attempt_are_ended_without_its_supervisor_too(node):
    key = node.launch(f"setsid {(sleep := unique_sleep())} & wait")
    until(lambda: pids_of(sleep))
    node.close_agent()
    os.kill(supervisor_pid(NodeFolder(node.state)), signal.SIGKILL)
    make_newer(record_of(node, key))

    node.start_agent()

    assert node.ended(key).outcome == "lost" and not pids_of(sleep)


@pytest.mark.slow
def test_an_unreadable_attempt_in_a_restarted_container_is_found_in_that_container(containers):
    sleep = unique_sleep()
    command = f"if [ -e /ran ]; then {SAVE}; {sleep}; fi; touch /ran"
    first = containers.run(command, key=AttemptKey("train", 1))
    containers.apply(forget=[first.key])
    key = containers.launch(command, key=AttemptKey("train", 2), same_container=True)
    until(lambda: pids_of(sleep))
    containers.close_agent()
    make_newer(record_of(containers, key))

    containers.start_agent()

    assert containers.ended(key).outcome == "lost" and not pids_of(sleep)
    assert containers.head.files_of("train") == {"out": b"result\n"}


def test_an_attempt_whose_record_was_never_written_is_unknown_and_can_be_ordered_again(node):
    key = AttemptKey("train", 1)
    node.close_agent()
    record_of(node, key).parent.mkdir()
    record_of(node, key).touch()

    node.start_agent()

    assert node.statuses == {} and node.output("echo ran", key=key) == "ran\n"


@pytest.mark.parametrize(
    "facts",
    [
        {"format": "one"},
        {"spec": None},
        {"slices": [{"uuid": "GPU-0"}]},
        {"ports": [[80]]},
        {"facts": {"secrets": []}},
        {"spec": {"image": "app"}},
        {"ending": ["paused", None]},
        {"exit": {"exit_code": 0}},
        {"ended": {"phase": "ended"}},
        {"started_at": "noon"},
    ],
)
def test_a_record_of_the_wrong_shape_is_refused_as_it_is_read(tmp_path, facts):
    begin_record(str(tmp_path), FIRST | facts)

    with pytest.raises(records.UnreadableRecord):
        records.load_record(str(tmp_path))


def test_a_record_is_not_judged_by_the_rules_for_new_input_and_may_have_gained_fields(tmp_path):
    spec = {"command": "true", "gpus": -1, "env": {"RAYFLEET_ACTION_ID": "x"}, "later": 1}
    progress = {"step": None, "metrics": {"tokens": 10**200}}
    ended = ENDED["ended"] | {"progress": progress, "later": 1}
    odd_name = os.fsdecode(b"/state/\xff")
    begin_record(
        str(tmp_path), FIRST | EXIT | {"spec": spec, "workspace": odd_name, "ended": ended, "later": 1}
    )

    record = records.load_record(str(tmp_path))

    assert (record.spec.gpus, record.workspace, record.ended.exit_code) == ("all", odd_name, 3)


@pytest.mark.parametrize(
    ("stored", "peak"),
    [
        ('[{"memory_mib": 7}, null]', {"memory_mib": 7}),
        ('{"format": 1, "peak": {"memory_mib": 7}, "progress": null}', {"memory_mib": 7}),
        ('{"format": 99, "peak": {"memory_mib": 7}}', {}),
        ("[5, 6]", {}),
        ("", {}),
    ],
)
def test_figures_of_either_release_are_read_and_others_count_as_none(tmp_path, stored, peak):
    (tmp_path / "figures").write_text(stored)

    assert records.load_figures(str(tmp_path)) == records.Figures(peak)


@pytest.mark.parametrize("label", ["{", "[]", '{"format": 1}', '{"format": 99, "workspace": "/elsewhere"}'])
def test_a_container_whose_label_cannot_be_read_is_not_reused_and_keeps_its_workspace(label):
    mounts = [{"Source": "/workspaces/a.1.outputs", "Destination": "/rayfleet/outputs"}]

    assert labels.Origin.from_labels({labels.FACTS: label}) is None
    assert workspace_of({"Labels": {labels.FACTS: label}, "Mounts": mounts}) == "/workspaces/a.1"


def test_a_containers_label_of_the_first_release_is_read():
    label = (
        '{"format": 1, "made_for": "a.1", "workspace": "/w/a.1", "ports": [[80, 20001, "127.0.0.1", "tcp"]], '
    )
    label += '"fingerprint": "f"}'

    origin = labels.Origin.from_labels({labels.FACTS: label})

    assert (origin.workspace, origin.ports[0].host_port, origin.to_label()) == ("/w/a.1", 20001, label)
