"""What holds for processes and containers alike, on the real Docker engine."""

import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from rayfleet.errors import Conflict
from rayfleet_actors.agent import node as node_module
from rayfleet_actors.agent.supervisor.folders import NodeFolder
from rayfleet_actors.agent.teardown import supervisor_pid, teardown
from rayfleet_actors.protocol.messages import AttemptKey, StreamTarget
from rigs.agent import Node, free_port, pids_of, unique_sleep
from rigs.waiting import until

SECRET = "hf_correct-horse"
SERVE = 'mkdir -p w; echo hello > w/ok; exec busybox httpd -f -h w -p "$LISTEN:$PORT"'


@pytest.fixture(autouse=True)
def _frequent_samples(monkeypatch):
    monkeypatch.setattr(node_module, "SAMPLE_SECONDS", 0.1)


def listen(node):
    return {"LISTEN": "0.0.0.0" if node.defaults else "127.0.0.1"}


def test_an_action_gets_its_cards_by_uuid_and_nothing_private_of_the_agents(tmp_path, defaults, monkeypatch):
    for name in ("RAY_AUTH_TOKEN", "RAYFLEET_TOKEN", "AWS_SECRET_ACCESS_KEY", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.setenv(name, "private")
    with Node(tmp_path, defaults=defaults) as node:
        slices = [node.slice(4096, card=1)]
        log = node.output(["env"], key=AttemptKey("train", 3), slices=slices, env={"TEXT": "a $b 'c' ü"})

    env = dict(line.split("=", 1) for line in log.splitlines())
    assert "private" not in env.values()
    assert env["CUDA_VISIBLE_DEVICES"] == node.status.cards[1].uuid
    assert [env[f"RAYFLEET_{name}"] for name in ("ACTION_ID", "ATTEMPT", "NODE_ID")] == [
        "train",
        "3",
        "node-1",
    ]
    assert (env["RAYFLEET_GPU_MEMORY_MIB"], env["PYTHONUNBUFFERED"]) == ("4096", "1")
    assert 0 < float(env["XLA_CLIENT_MEM_FRACTION"]) < 0.25
    assert env["TEXT"] == "a $b 'c' ü"


def test_each_way_of_ending_has_its_outcome_and_exit_code(either):
    card = [either.slice(1024)]
    keys = [
        either.launch("exit 3"),
        either.launch("kill -INT $$; sleep 9"),
        either.launch("echo 'torch.OutOfMemoryError: CUDA out of memory.'; exit 1", slices=card),
        either.launch("echo 'CUDA out of memory, so halving the batch'", slices=card),
    ]
    slow = either.launch(["sleep", "600"], timeout=0.2)
    missing = either.run(["no-such-program"])

    assert [(status.outcome, status.exit_code) for status in map(either.ended, keys)] == [
        ("exited", 3),
        ("exited", 130),
        ("gpu_out_of_memory", 1),
        ("exited", 0),
    ]
    assert either.ended(slow).outcome == "timeout" and "0.2s" in either.ended(slow).reason
    assert missing.exit_code == 127 and "no-such-program" in missing.reason


def test_a_stop_leaves_no_child_not_even_one_that_fled_and_ignores_term(either):
    sleep = unique_sleep()
    fled = f"(setsid env -i /bin/sh -c 'trap \"\" TERM; {sleep}' &)"
    key = either.launch(f"{sleep} & setsid {sleep} & {fled}; wait", stop_grace=0.3)
    neighbour = either.launch(other := unique_sleep())
    until(lambda: len(pids_of(sleep)) == 3 and pids_of(other))

    assert either.stop(key).outcome == "stopped"
    assert pids_of(sleep) == []
    assert either.running(neighbour) and pids_of(other)


def test_what_a_command_leaves_behind_is_gone_before_it_has_ended(either):
    sleep = unique_sleep()
    key = either.launch(f"(setsid env -i {sleep} &); until [ -e go ]; do sleep 0.02; done")
    either.running(key), until(lambda: pids_of(sleep))

    either.talk(key, command=["touch", "go"])

    assert either.ended(key).exit_code == 0
    assert pids_of(sleep) == []


def test_a_child_of_the_shell_gets_the_grace_to_save_and_the_next_attempt_finds_it(either):
    save = 'sleep 0.3; mkdir "$RAYFLEET_OUTPUT_DIR/a"; echo 7 > "$RAYFLEET_OUTPUT_DIR/a/step"; exit'
    child = 'trap "$SAVE" TERM; echo ready; while :; do sleep 0.05; done'
    key = either.launch(f"sh -c '{child}'; echo not reached", env={"SAVE": save})
    either.printed(key, "ready")

    either.stop(key)

    assert either.head.files_of(key.action) == {"a/step": b"7\n"}
    assert "not reached" not in either.log(key)
    again = AttemptKey(key.action, 2)
    saved = either.head.snapshots[key.action]
    assert either.output('cat "$RAYFLEET_OUTPUT_DIR/a/step"', key=again, snapshot=saved) == "7\n"


def test_uploaded_code_is_the_workdir_and_is_fetched_once(either):
    code = either.head.upload({"run.sh": "#!/bin/sh\ncat sub/data; echo x >> sub/data", "sub/data": "one"})
    keys = [either.launch(["./run.sh"], code=code), either.launch(["cat", "data"], code=code, workdir="sub")]

    assert [either.log(either.ended(key).key) for key in keys] == ["one", "one"]
    assert either.head.code_reads == 1


def test_a_log_keeps_any_bytes_and_streams_without_a_newline(either):
    key = either.launch(r"printf '\377\000\r50%%'; sleep 600")

    either.printed(key, "50%")
    assert either.logs[key] == b"\xff\x00\r50%"


def test_a_secret_is_given_to_the_action_but_is_in_no_log_argument_or_file(either):
    pieces = 'printf %s "${TOKEN%horse}"; sleep 0.1; echo horse'
    key = either.launch(f'echo "$TOKEN"; {pieces}; echo done; sleep 600', secrets={"TOKEN": SECRET})
    either.printed(key, "done")

    assert either.log(key) == "***\n***\ndone\n"
    files = [path for path in either.state.rglob("*") if path.is_file()]
    assert files and not any(SECRET.encode() in path.read_bytes() for path in files)
    assert SECRET not in subprocess.check_output(["ps", "-eww", "-o", "args"], text=True, errors="replace")


def test_a_new_agent_finds_actions_with_their_logs_secrets_and_exit_codes(either):
    gate = 'until [ -e "$RAYFLEET_OUTPUT_DIR/go" ]; do sleep 0.02; done'
    sleep = unique_sleep()
    ends = either.launch(f"{sleep} & echo before; {gate}; echo after; exit 5")
    stays = either.launch("echo up; sleep 600", secrets={"TOKEN": SECRET})
    either.printed(ends, "before"), either.printed(stays, "up"), until(lambda: pids_of(sleep))
    started_at = either.running(stays).started_at

    outputs = either.agent._attempts[ends].job.workspace.outputs
    either.close_agent()
    Path(outputs, "go").touch()
    until(lambda: not pids_of(sleep))
    either.start_agent()

    assert (either.ended(ends).outcome, either.ended(ends).exit_code) == ("exited", 5)
    assert either.log(ends) == "before\nafter\n"
    assert either.running(stays).started_at == started_at
    assert either.talk(stays, command=["sh", "-c", "echo $TOKEN"])[0] == f"{SECRET}\n".encode()
    assert either.stop(stays).outcome == "stopped"


def test_a_stop_goes_on_under_the_next_agent(either):
    key = either.launch("trap 'echo told' TERM; echo up; while :; do sleep 0.05; done", stop_grace=0.5)
    either.printed(key, "up")
    either.apply(stop=[key])

    either.close_agent()
    either.start_agent()

    assert (either.ended(key).outcome, either.ended(key).exit_code) == ("stopped", 137)


DOOMED_AGENT = """
import ast, pathlib, sys, time
from rigs.agent import Node, AttemptKey
state, command, fields, first, count = ast.literal_eval(sys.argv[1])
node = Node(pathlib.Path(state), defaults=fields).__enter__()
node.run("true")
print(flush=True)
for number in range(first, first + count):
    node.launch(command, key=AttemptKey(f"a{number}", 1))
time.sleep(600)
"""


@pytest.mark.slow
def test_killing_the_agent_at_any_point_loses_nothing_and_starts_nothing_twice(tmp_path, defaults):
    command = f'echo "$RAYFLEET_ACTION_ID" | tee -a {tmp_path}/starts; exit 4'
    fields = defaults and defaults | {"volumes": [f"{tmp_path}:{tmp_path}"]}
    count, longest, chance = (2, 0.3, random.Random(1)) if defaults else (30, 0.04, random.Random(1))
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    for turn in range(3):
        orders = repr((str(tmp_path / "node"), command, fields, turn * count, count))
        with subprocess.Popen([sys.executable, "-c", DOOMED_AGENT, orders], stdout=-1, env=env) as agent:
            assert agent.stdout.readline()
            time.sleep(chance.uniform(0, longest))
            agent.kill()

    with Node(tmp_path / "node", defaults=fields) as node:
        keys = [node.launch(command, key=AttemptKey(f"a{number}", 1)) for number in range(3 * count)]
        assert [node.ended(key).exit_code for key in keys] == [4] * len(keys)
        assert [node.log(key) for key in keys] == [f"{key.action}\n" for key in keys]
    assert sorted((tmp_path / "starts").read_text().split()) == sorted(key.action for key in keys)


def test_a_killed_supervisor_leaves_no_action_running_unseen(either):
    later = "until [ -e go ]; do sleep 0.02; done; while sleep 0.02; do echo later $TOKEN; done"
    key = either.launch(f"setsid {(sleep := unique_sleep())} & {later}", secrets={"TOKEN": SECRET})
    either.running(key), until(lambda: pids_of(sleep))

    os.kill(supervisor_pid(NodeFolder(either.state)), signal.SIGKILL)

    if either.defaults:  # a container does not depend on it
        either.talk(key, command=["touch", "go"])
        assert "may be missing" in either.printed(key, "later ***").notices[0]
        assert either.stop(key).outcome == "stopped"
    else:
        assert either.ended(key).outcome == "lost"
    assert pids_of(sleep) == []
    assert either.output("echo next") == "next\n"


def test_teardown_ends_its_own_node_alone_and_a_later_agent_finds_the_action_lost(either, tmp_path):
    with Node(tmp_path / "other-fleet/node", defaults=either.defaults) as other:
        key = either.launch(f"setsid {(ours := unique_sleep())} & wait")
        other.launch(theirs := unique_sleep(), key=key)
        either.running(key), until(lambda: pids_of(ours) and pids_of(theirs))
        either.close_agent()

        assert teardown(either.state) == []

        assert not pids_of(ours) and supervisor_pid(NodeFolder(either.state)) is None
        assert pids_of(theirs)
    either.start_agent()
    assert either.ended(key).outcome == "lost"


def test_a_command_runs_beside_an_action_and_does_not_outlive_its_stream_or_the_action(either):
    key = either.launch("sleep 600", env={"WHO": "me"})
    either.running(key)

    command = ["sh", "-c", 'cat; echo "$WHO" >&2; exit 9']
    assert either.talk(key, b"\xffin", command=command) == (b"\xffin", b"me\n", 9)
    assert either.talk(key, command=["no-such-program"])[2] in (126, 127)

    closed, left = unique_sleep(), unique_sleep()
    opened = [either.agent.open_stream(key, StreamTarget(each.split())) for each in (closed, left)]
    streams = [either.call(opening) for opening in opened]
    until(lambda: pids_of(closed) and pids_of(left))
    either.call(either.agent.close_stream(streams[0]))
    until(lambda: not pids_of(closed))
    either.stop(key)
    assert not pids_of(left)
    with pytest.raises(Conflict, match="not running"):
        either.talk(key, command=["true"])


def test_a_replica_gets_a_port_is_found_healthy_and_is_reached_through_a_stream(either):
    key = either.launch(SERVE, replica=True, env=listen(either))
    port = either.running(key).ports[0]
    assert 20000 <= port["host_port"] <= 29999 and port["address"] == f"127.0.0.1:{port['host_port']}"
    fetch = ["busybox", "wget", "-qO-", "-Y", "off", f"http://{port['address']}/ok"]
    until(lambda: subprocess.run(fetch, capture_output=True).stdout == b"hello\n")

    assert either.talk(key, b"GET /ok HTTP/1.0\r\n\r\n", port=port["port"])[0].endswith(b"hello\n")
    with pytest.raises(Conflict, match="does not listen"):
        either.talk(key, port=free_port())


def test_an_action_that_stops_answering_its_health_check_is_ended(either):
    port = free_port()
    check = {"port": port, "path": "/ok", "interval": 0.1, "failures": 2}
    key = either.launch(SERVE, env=listen(either) | {"PORT": port}, ports=[port], health_check=check)
    silent = either.launch("sleep 600", health_check=check | {"port": free_port(), "start_period": 0})
    failing = either.launch(
        "sleep 600", health_check={"command": "echo no; false", "interval": 0.1, "start_period": 0}
    )
    either.wait(key, lambda status: status.healthy)

    either.talk(key, command=["rm", "w/ok"])

    assert [either.ended(each).outcome for each in (key, silent, failing)] == ["unhealthy"] * 3
    assert "2 times" in either.ended(key).reason and "404" in either.ended(key).reason
    assert "nothing listens" in either.ended(silent).reason
    assert "exit code 1: no" in either.ended(failing).reason


@pytest.mark.slow
def test_use_is_measured_and_its_peak_outlives_the_agent(either):
    key = either.launch("x=$(head -c 30000000 /dev/zero | tr '\\0' x); sleep 600; echo $x", stop_grace=1)
    peak = either.wait(key, lambda status: (status.usage.get("memory_mib") or 0) >= 28).peak["memory_mib"]

    either.close_agent()
    either.start_agent()

    assert either.stop(key).peak["memory_mib"] >= peak
