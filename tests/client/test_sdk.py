import http.client
import io
import os
import pickle
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import numpy
import pytest

import rayfleet
from rayfleet.client.http import HttpTransport
from rayfleet.client.session import Unreachable
from rigs.fleet import free_port
from rigs.sdk import once_there, one_node_fleet
from rigs.waiting import until


@pytest.fixture
def requests(monkeypatch):
    """The method and path of each that the SDK sends."""
    seen, send = [], HttpTransport.send

    def recording(self, method, target, *rest):
        seen.append(f"{method} {target.partition('?')[0]}")
        return send(self, method, target, *rest)

    monkeypatch.setattr(HttpTransport, "send", recording)
    return seen


def lose_one_reply(monkeypatch, ending):
    send, lost = HttpTransport.send, []

    def losing(self, method, target, *rest):
        reply = send(self, method, target, *rest)
        if method == "POST" and target.endswith(ending) and not lost:
            lost.append(reply)
            raise Unreachable("The reply was lost.", sent=True)
        return reply

    monkeypatch.setattr(HttpTransport, "send", losing)


def test_an_action_runs_its_code_on_a_slice_and_its_outputs_come_back(fleet, tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/train.sh").write_text("echo one; echo two; echo 0.9 > $RAYFLEET_OUTPUT_DIR/score")

    action = fleet.submit(command=["sh", "train.sh"], gpu_memory="6GiB", code=tmp_path / "code")

    assert list(action.logs(follow=True)) == ["one", "two"]
    result = action.wait(timeout=60)
    assert (result.state, result.exit_code, result.node) == ("succeeded", 0, "head-0")
    assert [card["memory_mib"] for card in result.gpus] == [6144]
    assert action.download(tmp_path / "results") == [tmp_path / "results/score"]
    assert (tmp_path / "results/score").read_text() == "0.9\n"


def test_an_action_and_its_result_say_by_a_code_why_it_ended(fleet):
    action = fleet.submit("exit 3")

    assert action.wait(60).reason_code == action.reason_code == "command_failed"


def test_pythons_own_values_serve_as_keywords(fleet, tmp_path, monkeypatch):
    monkeypatch.setenv("COLOUR", "teal")
    first = fleet.submit("true")

    second = fleet.submit(
        (Path("/bin/sh"), "-c", 'echo "$COLOUR $0 $PWD"', numpy.int64(3)),
        workdir=tmp_path,
        timeout=timedelta(minutes=2),
        env=["COLOUR"],
        labels={"rate": numpy.float32(0.5)},
        after=first,
    )

    assert list(second.logs(follow=True)) == [f"teal 3 {tmp_path}"]
    assert second.view["spec"]["timeout"] == 120
    assert second.view["spec"]["after"] == [first.id]
    assert fleet.actions(labels={"rate": 0.5}) == [second]


@pytest.mark.parametrize(
    ("fields", "kind", "words"),
    [
        ({"gpu_mem": "1GiB"}, rayfleet.InvalidInput, "did you mean 'gpu_memory'"),
        ({"gpu_memory": 6}, rayfleet.InvalidInput, "write 6GiB"),
        ({"gpu_memory": "100GiB"}, rayfleet.ActionTooLarge, "16GiB"),
        ({"code": "no/such/folder"}, rayfleet.InvalidInput, "no/such/folder is not a folder"),
        ({"env": {"A": object()}}, rayfleet.InvalidInput, "give text"),
        ({"cpus": float("nan")}, rayfleet.InvalidInput, "cannot be sent"),
    ],
)
def test_a_bad_action_refuses_its_whole_batch_with_the_cause(fleet, fields, kind, words):
    before = fleet.counts()
    with pytest.raises(kind, match=words):
        fleet.submit_many([{"command": "true"}, {"command": "true", **fields}])
    assert fleet.counts() == before


def test_a_submit_whose_reply_is_lost_is_still_one_action(fleet, monkeypatch):
    lose_one_reply(monkeypatch, "/v1/actions")
    action = fleet.submit("true", name="once")
    assert fleet.actions(name="once") == [action]


def test_a_restart_whose_reply_is_lost_is_not_sent_again(fleet, monkeypatch):
    action = fleet.submit("echo $WORD", env={"WORD": "old"})
    action.wait(60)
    lose_one_reply(monkeypatch, "/restart")

    with pytest.raises(rayfleet.Unavailable, match="may have taken effect"):
        action.restart(env={"WORD": "new"})

    assert action.wait(60).attempt == 2
    assert list(action.logs()) == ["old", "new"]


def test_a_sweep_uploads_its_folder_once_and_is_awaited_in_one_request(
    fleet, tmp_path, requests, monkeypatch
):
    monkeypatch.setattr("rayfleet.client.waiting.POLL", 60)
    (tmp_path / "sweep.sh").write_text("exit $1")
    actions = [fleet.submit(["sh", "sweep.sh", code], code=tmp_path) for code in range(4)]

    assert [result.exit_code for result in fleet.wait(actions)] == [0, 1, 2, 3]
    assert len([request for request in requests if request.startswith("PUT")]) == 1
    assert requests.count("POST /v1/wait") == 1


def test_a_wait_that_times_out_says_where_the_action_stands_and_leaves_it_running(fleet, tmp_path):
    action, shown = fleet.submit("sleep 600"), []
    assert action.wait(60, until="running").state == "running"

    with pytest.raises(TimeoutError, match=f"{action.id} is still running"):
        fleet.wait([action], "50ms", progress=shown.extend)

    assert shown[-1].state == action.state == "running"
    with pytest.raises(rayfleet.Conflict, match="no outputs yet"):
        action.download(tmp_path)


def test_followed_logs_cross_attempts_and_a_restart_of_the_scheduler_byte_for_byte(rig, fleet, tmp_path):
    then = r'printf "\251 $RAYFLEET_ATTEMPT\n"; [ $RAYFLEET_ATTEMPT = 2 ]'
    action = fleet.submit(r"printf 'caf\303'; " + once_there(tmp_path / "go", then), retries=1)
    chunks = action.log_bytes(follow=True)
    first = next(chunks)

    with ThreadPoolExecutor() as pool:
        rest, result = pool.submit(b"".join, chunks), pool.submit(action.wait, 120)
        rig.stop_scheduler()
        (tmp_path / "go").touch()
        rig.start_scheduler()

    assert (first + rest.result()).decode() == "café 1\ncafé 2\n"
    assert result.result().state == "succeeded"
    assert list(action.logs(attempt=1)) == ["café 1"]


def test_a_long_log_arrives_whole_and_tail_gives_its_last_lines(fleet):
    action = fleet.submit("seq 800000")
    action.wait(120)
    numbers = [str(number) for number in range(1, 800001)]

    assert list(action.logs()) == numbers
    for lines in (1, 3, 100000):
        assert list(action.logs(tail=lines)) == numbers[-lines:]
    assert list(action.logs(tail=0)) == []


def test_a_listing_goes_through_every_page_and_finds_a_name_with_a_slash(fleet, monkeypatch):
    monkeypatch.setattr("rayfleet.client.fleet.MOST_PAGE", 2)
    actions = fleet.submit_many({"command": "true", "project": "pages", "name": f"a/{n}"} for n in range(5))

    assert fleet.actions(project="pages") == actions
    assert fleet.actions(project="pages", limit=3) == actions[:3]
    assert fleet.action("a/3") == fleet.action(actions[3].id[:8]) == actions[3]


def test_events_are_followed_in_order(fleet):
    action, states = fleet.submit("true"), []
    for event in fleet.events(follow=True):
        if event["subject"] == action.id:
            states.append(event["data"]["state"])
            if states[-1] == "succeeded":
                break
    assert states[0] == "pending"
    assert "starting" in states


def test_a_fleet_can_be_shared_by_threads_and_pickled(fleet):
    with ThreadPoolExecutor(8) as pool:
        actions = list(pool.map(lambda n: fleet.submit(["echo", n]), range(8)))
        assert list(pool.map(lambda action: list(action.logs(True)), actions)) == [[str(n)] for n in range(8)]
    assert pickle.loads(pickle.dumps(actions[0])).wait(60).state == "succeeded"


def test_a_secret_reaches_its_action_and_shows_nowhere_else(rig, fleet):
    fleet.set_secret("HUB", "hf_the-value")
    action = fleet.submit('printf %s "$HUB" | rev', secrets=["HUB"])

    assert list(action.logs(follow=True)) == ["hf_the-value"[::-1]]
    assert "hf_the-value" not in repr([action.view, fleet.secrets(), list(fleet.events())])
    # Not in Python, as the folders of earlier actions vanish during the search.
    search = subprocess.run(["grep", "-rlsF", "hf_the-value", rig.folder], capture_output=True, text=True)
    assert search.stdout == ""
    fleet.delete_secret("HUB")
    assert fleet.secrets() == []


def test_exec_passes_input_both_outputs_and_the_exit_code(fleet):
    action, out, err = fleet.submit("sleep 600"), io.BytesIO(), io.BytesIO()
    action.wait(60, until="running")
    data = os.urandom(2**20)

    code = action.exec(
        "cat; echo $RAYFLEET_ACTION_ID >&2; exit 7", stdin=io.BytesIO(data), stdout=out, stderr=err
    )

    assert (code, err.getvalue()) == (7, f"{action.id}\n".encode())
    assert out.getvalue() == data


def test_a_forwarded_port_reaches_the_action(fleet):
    port = free_port()
    echo = (
        f"import socket; server = socket.create_server(('127.0.0.1', {port})); print('up', flush=True)\n"
        "while True:\n peer = server.accept()[0]\n"
        " peer.sendall(peer.makefile('rb').read().upper()); peer.close()"
    )
    action = fleet.submit([sys.executable, "-c", echo])
    until(lambda: list(action.logs()) and action.state == "running")

    with action.port_forward(port) as forward:
        for word in (b"one", b"two"):
            with socket.create_connection(("127.0.0.1", forward.port), timeout=60) as peer:
                peer.sendall(word)
                peer.shutdown(socket.SHUT_WR)
                assert peer.makefile("rb").read() == word.upper()
    forward.wait()


def test_a_rotated_log_says_how_much_is_missing(tmp_path):
    with one_node_fleet(tmp_path, retention={"log_size": "1MiB"}) as rig:
        action = rig.fleet.submit("for n in $(seq 12); do seq 40000; sleep 0.05; done")
        action.wait(120)
        chunks = list(action.log_bytes())
        assert list(action.logs(tail=1)) == ["40000"]

    notices = [chunk for chunk in chunks if b"bytes of this log were dropped" in chunk]
    kept = sum(len(chunk) for chunk in chunks if chunk not in notices)
    written = 12 * sum(len(f"{number}\n") for number in range(1, 40001))
    assert 0 < kept == written - sum(int(notice.split()[1]) for notice in notices) < written


@pytest.mark.parametrize(
    ("call", "fix"),
    [
        (lambda fleet: fleet.cost(since="7d"), "datetime"),
        (lambda fleet: fleet.actions(labels="sweep=lr"), "dict"),
        (lambda fleet: fleet.submit({"command": "true"}), "keywords"),
    ],
)
def test_an_argument_of_the_wrong_type_is_refused_with_the_fix(fleet, call, fix):
    with pytest.raises(rayfleet.InvalidInput, match=fix):
        call(fleet)


def test_one_variable_needs_no_list_and_an_action_stands_for_its_id(fleet, monkeypatch):
    monkeypatch.setenv("MINE", "mine")

    action = fleet.submit("echo $MINE", env="MINE")

    assert list(fleet.action(action).logs(follow=True)) == ["mine"]


def test_a_ctrl_c_that_falls_as_a_reply_is_closed_is_not_lost(fleet, monkeypatch):
    """Python drops whatever a finalizer raises, so none may be left to close a reply."""
    close = http.client.HTTPResponse.close
    test_thread = threading.current_thread()

    def interrupted_close(response):
        close(response)
        if threading.current_thread() is test_thread:
            raise KeyboardInterrupt

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(http.client.HTTPResponse, "close", interrupted_close)
        fleet.nodes()

    assert len(fleet.nodes()) == 1
