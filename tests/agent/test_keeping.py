"""`keep_on_failure`, for processes and containers."""

from pathlib import Path

import pytest

from rayfleet_actors.agent.teardown import teardown
from rayfleet_actors.protocol.messages import AttemptKey
from rigs.agent import pids_of, unique_sleep
from rigs.images import image
from rigs.waiting import until

SECRET = "hf_correct-horse"
FAIL = 'echo clue > clue; echo 7 > "$RAYFLEET_OUTPUT_DIR/step"; echo ran; exit 3'
LOOK = ["sh", "-c", 'cat clue; echo "$OWN $TOKEN $CUDA_VISIBLE_DEVICES"']


def kept(node, key):
    return node.wait(key, lambda status: status.kept_until, "the keeping")


def launch_failure(node, command=FAIL, **fields):
    given = {"env": {"OWN": "own"}, "secrets": {"TOKEN": SECRET}, "slices": [node.slice(1024)]}
    return node.launch(command, **{"keep_on_failure": "1h", **given, **fields})


def test_a_failure_is_saved_at_once_and_stays_open_through_a_restart_until_it_is_stopped(either):
    sleep = f"/bin/{unique_sleep()}"
    key = launch_failure(either, stop_grace="10m")
    before = kept(either, key)
    seen = f"clue\nown {SECRET} {either.status.cards[0].uuid}\n".encode()

    assert (before.phase, before.outcome, before.exit_code) == ("running", "exited", 3)
    assert either.head.files_of(key.action) == {"step": b"7\n"}
    assert either.talk(key, command=LOOK) == (seen, b"", 0)

    either.close_agent()
    either.start_agent()
    assert kept(either, key).kept_until == before.kept_until
    assert either.talk(key, command=LOOK) == (seen, b"", 0)
    mend = f'echo 8 > "$RAYFLEET_OUTPUT_DIR/step"; trap "" TERM; {sleep} >/dev/null 2>&1 &'
    either.talk(key, command=["sh", "-c", mend])
    until(lambda: pids_of(sleep))
    ended = either.stop(key)

    assert (ended.outcome, ended.exit_code, ended.kept_until) == ("exited", 3, None)
    assert either.log(key) == "ran\n"
    assert either.head.files_of(key.action) == {"step": b"8\n"}
    assert not pids_of(sleep)
    files = [path for path in either.state.rglob("*") if path.is_file()]
    assert not any(SECRET.encode() in path.read_bytes() for path in files)


def test_it_ends_by_itself_when_its_time_is_up(either):
    ended = either.ended(launch_failure(either, keep_on_failure=0.1))

    assert (ended.outcome, ended.exit_code, ended.notices) == ("exited", 3, [])


def test_a_success_a_timeout_a_stop_and_a_failed_start_are_not_kept(node):
    stopped = launch_failure(node, "trap 'exit 1' TERM; echo up; sleep 600")
    others = [launch_failure(node, "true"), launch_failure(node, "sleep 600", timeout=0.1)]
    others.append(launch_failure(node, ["no-such-program"]))
    node.printed(stopped, "up")

    assert node.stop(stopped).outcome == "stopped"
    assert [node.ended(key).outcome for key in others] == ["exited", "timeout", "launch_failed"]


def test_one_that_fails_while_no_agent_is_there_is_kept_with_all_but_its_secrets(node):
    sleep = unique_sleep()
    gate = 'until [ -e "$RAYFLEET_OUTPUT_DIR/go" ]; do sleep 0.02; done'
    key = launch_failure(node, f"{sleep} & {gate}; {FAIL}")
    node.running(key)
    until(lambda: pids_of(sleep))
    job = node.agent._attempts[key].job
    node.close_agent()
    Path(job.workspace.outputs, "go").touch()
    until(lambda: '"exit"' in (node.state / f"agent/attempts/{job.name}/record").read_text())
    node.start_agent()

    assert "without its secrets" in kept(node, key).notices[-1]
    assert node.talk(key, command=LOOK)[0].startswith(b"clue\nown  ")


def test_after_a_restart_of_its_node_it_ends_with_its_own_failure(either):
    key = launch_failure(either)
    kept(either, key)
    either.close_agent()
    teardown(either.state)
    either.start_agent()

    ended = either.ended(key)
    assert (ended.outcome, ended.exit_code) == ("exited", 3)
    assert "could not be kept open" in ended.notices[0]


def test_a_half_written_checkpoint_is_not_taken_for_whole_at_the_end(node):
    key = launch_failure(node, 'printf "PK\\003\\004 cut" > "$RAYFLEET_OUTPUT_DIR/model.pt"; exit 3')
    kept(node, key)
    saved = node.head.files_of(key.action)
    node.stop(key)

    assert "model.pt" not in saved
    assert node.head.files_of(key.action) == saved


@pytest.mark.slow
def test_a_kept_container_runs_its_command_when_it_is_restarted(containers):
    first = launch_failure(containers, "echo ran; exit 3")
    container = kept(containers, first).container
    containers.stop(first)
    again = AttemptKey(first.action, 2)
    launch_failure(containers, "echo ran; exit 3", key=again, same_container=True)

    assert kept(containers, again).container == container
    assert containers.log(again) == "ran\n"


@pytest.mark.slow
def test_a_container_keeps_a_variable_that_sh_might_drop_and_says_that_it_cannot_be_kept(containers):
    with image(changes=["ENV discovery.type=single"]) as name:
        key = launch_failure(containers, ["env"], image=name)
        ended = containers.ended(key)

    assert "discovery.type=single\n" in containers.log(key)
    assert "keep_on_failure does not apply" in ended.notices[0]


@pytest.mark.slow
def test_a_kept_containers_user_can_still_write_and_its_ports_can_be_reached(containers):
    key = launch_failure(containers, 'echo 7 > "$RAYFLEET_OUTPUT_DIR/step"; exit 3', user="1000")
    kept(containers, key)
    serve = 'cd "$RAYFLEET_OUTPUT_DIR"; echo 8 > step; busybox httpd -p 8080 >/dev/null 2>&1'

    assert containers.talk(key, command=["sh", "-c", serve]) == (b"", b"", 0)
    assert containers.talk(key, b"GET /step HTTP/1.0\r\n\r\n", port=8080)[0].endswith(b"\r\n\r\n8\n")
