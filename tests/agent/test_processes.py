"""The agent's protocol, and what holds for processes alone."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from rayfleet.errors import NotFound
from rayfleet_actors.agent.supervisor.family import TAG_LIMIT
from rayfleet_actors.agent.supervisor.folders import NodeFolder
from rayfleet_actors.agent.teardown import supervisor_pid
from rayfleet_actors.protocol.messages import Orders, StaleSession, StreamTarget, Submitter
from rigs.agent import Node, pids_of, unique_sleep
from rigs.waiting import until

SAVE = 'echo result > "$RAYFLEET_OUTPUT_DIR/out"'


def test_a_repeated_launch_runs_once_even_after_it_is_forgotten_by_an_earlier_agent(node, tmp_path):
    launch = node.order(f"echo x >> {tmp_path}/runs")
    node.apply(launch=[launch, launch])
    node.ended(launch.key)
    node.apply(launch=[launch])
    node.apply(forget=[launch.key])
    node.close_agent()
    node.start_agent()
    assert node.statuses == {}

    node.apply(launch=[launch])

    assert node.ended(launch.key).outcome == "launch_failed"
    assert (tmp_path / "runs").read_text() == "x\n"


def test_a_stop_that_overtakes_its_launch_keeps_it_from_running(node, tmp_path):
    launch = node.order(f"touch {tmp_path}/ran")

    node.apply(stop=[launch.key])
    node.apply(launch=[launch])

    assert (node.ended(launch.key).outcome, node.ended(launch.key).started_at) == ("stopped", None)
    assert "ran" not in node.output(f"ls {tmp_path}").split()


def test_calls_of_an_older_session_are_refused(node):
    node.call(node.agent.attach("newer", {}))

    for call in (node.agent.poll(node.session, 0), node.agent.apply(node.session, Orders())):
        with pytest.raises(StaleSession):
            node.call(call)


def test_forgetting_stops_a_live_attempt_and_removes_its_files(node):
    key = node.launch(f"mkdir -p a/b; chmod 0 a; {SAVE}; echo up; {(sleep := unique_sleep())}")
    until(lambda: pids_of(sleep))

    node.apply(forget=[key])

    until(lambda: not list(node.state.glob("agent/*/action-*")))
    assert not pids_of(sleep)


def test_a_start_that_waits_for_the_head_can_be_stopped_and_is_unknown_to_the_next_agent(node):
    code = node.head.upload({"file": "text"})
    node.head.down = True
    stopped, interrupted = node.launch("true", code=code), node.order("cat file", code=code)
    node.apply(launch=[interrupted])
    node.wait(interrupted.key, lambda status: status.reason == "fetching its code")

    assert node.stop(stopped).outcome == "stopped"
    node.close_agent()
    node.start_agent()
    assert interrupted.key not in node.statuses

    node.head.down = False
    node.apply(launch=[interrupted])
    assert node.log(node.ended(interrupted.key).key) == "text"


def test_an_attempt_ends_only_once_a_restarting_head_has_all_of_its_outputs(node):
    node.head.down = True
    key = node.launch('cd "$RAYFLEET_OUTPUT_DIR"; head -c 9000000 /dev/zero > big; ln big same; mkfifo pipe')
    until(lambda: node.head.refusals >= 2)
    node.close_agent()
    node.start_agent()
    assert node.running(key)

    node.head.down = False

    assert node.ended(key).exit_code == 0
    assert node.head.files_of(key.action) == dict.fromkeys(("big", "same"), bytes(9_000_000))


def test_a_loud_action_keeps_its_newest_lines_within_the_cap(tmp_path):
    with Node(tmp_path, retention={"log_size": "1MiB"}) as node:
        key = node.run("seq 400000").key
        assert sum(path.stat().st_size for path in tmp_path.glob("agent/attempts/*/*.log")) <= 2**20
        node.close_agent()
        node.logs.clear(), node.offsets.clear()
        node.start_agent()
        node.ended(key)

    whole = "".join(f"{number}\n" for number in range(1, 400001))
    assert node.offsets[key] == len(whole)
    assert whole.endswith(node.log(key)) and len(node.log(key)) >= 2**20 * 3 / 4


def test_a_log_that_the_disk_refuses_costs_the_action_nothing(node):
    gate = "until [ -e go ]; do sleep 0.01; done"
    key = node.launch(f"{gate}; seq 100000; exit 6")
    node.running(key)
    (node.state / f"agent/attempts/{key.action}.1/0.log").symlink_to("/dev/full")

    node.talk(key, command=["touch", "go"])

    assert node.ended(key).exit_code == 6 and "disk was full" in node.ended(key).notices[0]


def test_on_the_local_cloud_an_action_without_code_gets_its_submitters_folder_and_path(tmp_path, var_tmp):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/where").write_text("#!/bin/sh\npwd")
    (tmp_path / "bin/where").chmod(0o755)
    typed = Submitter(str(tmp_path), f"{tmp_path}/bin:/usr/bin:/bin")

    with Node(tmp_path / "local") as node:
        assert node.output(["where"], submitter=typed) == f"{tmp_path}\n"
        assert node.output(["./where"], submitter=typed, workdir="bin") == f"{tmp_path}/bin\n"
        assert f"workdir {tmp_path}/gone: No such" in node.run("true", submitter=typed, workdir="gone").reason
    with Node(tmp_path / "rented", local_cloud=False) as node:
        assert node.run(["where"], submitter=typed).exit_code == 127
        assert node.output("ls -A; pwd", submitter=typed).startswith(f"{var_tmp}/rayfleet-test/")


def test_a_command_starts_with_default_signals_and_none_of_the_supervisors_files(node):
    status = dict(line.split(":\t") for line in node.output(["cat", "/proc/self/status"]).splitlines())

    assert int(status["SigBlk"], 16) == int(status["SigIgn"], 16) % 2**31 == 0  # above are glibc's own
    assert node.output(["ls", "/proc/self/fd"]).split() == ["0", "1", "2", "3"]


def test_a_command_that_cannot_be_run_says_why(node, tmp_path):
    (tmp_path / "plain").write_text("text")

    assert node.run([f"{tmp_path}/plain"]).exit_code == 126
    assert "one string" in node.run(["python train.py"]).reason


def test_a_child_that_drops_its_tag_is_still_known_by_its_parent(node):
    script = f"import os, resource; resource.setrlimit({TAG_LIMIT}, (-1, -1)); os.setsid(); "
    script += f"os.execvp('sleep', {(sleep := unique_sleep()).split()})"
    key = node.launch(f'{sys.executable} -S -c "{script}" & wait')
    until(lambda: pids_of(sleep))

    node.stop(key)

    assert not pids_of(sleep)


def test_a_state_folder_with_a_long_and_odd_name_works(tmp_path):
    report = (
        "from rayfleet.client.progress import report; assert report(7, 'epoch 1', loss=0.5, bad=float('nan'))"
    )
    with Node(tmp_path / ("é 'x' " * 25)) as node:
        status = node.run([sys.executable, "-c", f"{report}; assert report(accuracy=1)"])

    metrics = {"loss": 0.5, "accuracy": 1}
    assert status.progress == {
        "step": 7,
        "message": "epoch 1",
        "metrics": metrics,
        "not_finite": {"bad": "NaN"},
    }


def connect_for_progress(node):
    line = socket.socket(socket.AF_UNIX)
    line.settimeout(60)
    folder = os.open(node.state / "agent/progress", os.O_PATH)
    line.connect(f"/proc/self/fd/{folder}/progress.sock")
    os.close(folder)
    return line


def post_progress(node, token, body, path="/progress"):
    with connect_for_progress(node) as line:
        head = f"POST {path} HTTP/1.1\r\nAuthorization: Bearer {token}\r\nContent-Length: {len(body)}"
        line.sendall(f"{head}\r\n\r\n{body}".encode())
        return int(line.recv(100).split()[1])


def test_progress_is_taken_from_the_plainest_clients_while_another_stalls(node):
    key = node.printed(node.launch("echo ${RAYFLEET_PROGRESS_TOKEN#?}; sleep 600"), "\n").key
    token = "~" + node.log(key).strip()  # whole, it would be masked
    requests = {
        f"POST /progress HTTP/1.0\r\nauthorization:{token} \r\ncontent-length:2\r\n\r\n{{}}": 200,
        f"POST /progress HTTP/1.1\r\nAuthorization: Bearer {token}\r\nContent-Length: 2\r\n\r\n{{}}\n": 200,
        f"POST /progress HTTP/1.1\r\nAuthorization: Bearer {token}\r\nContent-Length: two\r\n\r\n{{}}": 400,
        "POST /progress HTTP/1.1\r\nAuthorization: Bearer é.é\r\n\r\n": 401,
        "GET /progress HTTP/1.1\r\n\r\n": 404,
    }

    with connect_for_progress(node) as stalled:
        stalled.sendall(b"POST /prog")
        for request, status in requests.items():
            with connect_for_progress(node) as line, line.makefile("rb") as answer:
                line.sendall(request.encode())
                line.shutdown(socket.SHUT_WR)  # as `nc -N` does
                assert answer.read().startswith(b"HTTP/1.1 %d " % status)


def test_a_progress_token_serves_its_own_live_attempt_and_nothing_else(node):
    mine = node.launch("echo ${RAYFLEET_PROGRESS_TOKEN#?}; sleep 600", secrets={"KEY": "hunter22"})
    other = node.launch("sleep 600")
    node.printed(mine, "\n")
    token = "~" + node.log(mine).strip()
    wrong = ["[]", "{", '{"step": 1.5}', '{"metrics": {"a": "1"}}', '{"message": "\\ud800"}', "[" * 9000]

    assert post_progress(node, token, '{"message": "key hunter22"}') == 200
    assert post_progress(node, token.replace(mine.action, other.action), "{}") == 401
    assert post_progress(node, token, "{}", "/actions") == 404
    assert post_progress(node, token, " " * 20000) == 413
    assert [post_progress(node, token, body) for body in wrong] == [400] * len(wrong)
    assert node.stop(mine).progress["message"] == "key ***" and node.stop(other).progress is None
    assert post_progress(node, token, "{}") == 401


def test_a_port_is_given_to_one_action_at_a_time(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as stranger:
        taken = stranger.getsockname()[1]
        with Node(tmp_path, ports=f"{taken}-{taken}") as node:
            assert f"{taken} is in use" in node.run("true", ports=[taken]).reason
            assert "widen provider.fleet.ports.range" in node.run("true", replica=True).reason
            stranger.close()
            holder = node.running(node.launch("sleep 600", replica=True)).key
            node.close_agent()
            node.start_agent()
            assert node.run("true", ports=[taken]).outcome == "launch_failed"
            node.stop(holder)
            assert node.output("echo $PORT", replica=True) == f"{taken}\n"
            assert "give 80 alone" in node.run("true", ports=["8080:80"]).reason


def test_a_stream_that_nobody_reads_is_closed(node):
    key = node.running(node.launch("sleep 600")).key
    stream = node.call(node.agent.open_stream(key, StreamTarget((sleep := unique_sleep()).split())))
    until(lambda: pids_of(sleep))

    node.call(node.agent._streams.close_idle(now=float("inf")))

    assert not pids_of(sleep)
    with pytest.raises(NotFound):
        node.call(node.agent.read_stream(stream, 0))


def test_the_supervisor_leaves_once_it_has_neither_an_agent_nor_an_action(node):
    node.run("true")
    node.close_agent()

    until(lambda: supervisor_pid(NodeFolder(node.state)) is None)


def test_workspaces_go_on_the_disk_with_most_room_and_leave_with_the_node(tmp_path, monkeypatch):
    (big := tmp_path / "big").mkdir()
    real = shutil.disk_usage
    monkeypatch.setenv("RAYFLEET_WORKSPACE_DISKS", f"/proc:{big}")
    monkeypatch.setattr(
        "shutil.disk_usage",
        lambda path: real(path)._replace(free=2**50) if str(big) in str(path) else real(path),
    )

    with Node(tmp_path / "node", local_cloud=False) as node:
        key = node.run("touch made").key
        assert list(big.glob(f"*/{key.action}.1.*/work/made"))
    assert list(big.iterdir()) == []


WITHOUT_ROOT = """
import os, pathlib, resource, sys, tempfile
resource.setrlimit(resource.RLIMIT_RTTIME, (200_000, 200_000))
from rigs.agent import *
from rigs.without_root import give_up_root
with tempfile.TemporaryDirectory() as warm, Node(pathlib.Path(warm, "node")) as node:
    node.run("true")  # loads every module while this Python can still be read
give_up_root()
with tempfile.TemporaryDirectory(dir="/tmp") as state, Node(pathlib.Path(state, "node")) as node:
    key = node.launch(f"(setsid env -i {(sleep := unique_sleep())} &); id -u; sleep 600")
    node.printed(key, "65534"), until(lambda: pids_of(sleep)), node.stop(key)
    print(pids_of(sleep))
"""


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0, reason="every other test has just run without root")
def test_fleeing_children_are_ended_without_root_and_where_real_time_is_capped():
    env = {"PYTHONPATH": str(Path(__file__).parents[1]), "PATH": os.defpath}

    assert subprocess.check_output([sys.executable, "-c", WITHOUT_ROOT], env=env, timeout=200) == b"[]\n"
