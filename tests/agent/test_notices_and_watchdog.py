"""A machine that is taken back, or has lost its head."""

import os
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from dataclasses import replace

import pytest

from rayfleet.protocol.catalog import NoticeSource
from rayfleet_actors.agent import spot
from rigs.agent import SIMULATED, Node, web_server
from rigs.sdk import once_there
from rigs.waiting import until

pytestmark = pytest.mark.slow


def ec2_metadata(request, due):
    if (request.command, request.path) == ("PUT", "/latest/api/token"):
        return (200, b"token") if "X-aws-ec2-metadata-token-ttl-seconds" in request.headers else (400, b"")
    if request.headers["X-aws-ec2-metadata-token"] != "token":
        return 401, b""
    due = due and request.path == "/latest/meta-data/spot/instance-action"
    return (200, b'{"action": "terminate", "time": "2030-01-01T08:22:00Z"}') if due else (404, b"")


def gce_metadata(request, due):
    if request.headers["Metadata-Flavor"] != "Google":
        return 403, b""
    known = request.path == "/computeMetadata/v1/instance/preempted"
    return (200, b"TRUE" if due else b"FALSE") if known else (404, b"")


@pytest.mark.parametrize(
    ("style", "metadata", "words"),
    [("aws", ec2_metadata, "terminate this spot instance at 2030"), ("gcp", gce_metadata, "preempting")],
)
def test_a_spot_notice_is_reported_also_after_the_server_has_faltered(
    tmp_path, monkeypatch, style, metadata, words
):
    monkeypatch.setitem(spot.SECONDS_BETWEEN, style, 0.01)
    due, asked = threading.Event(), []

    def answer(request):
        asked.append(request)
        return (503, b"busy") if len(asked) < 3 else metadata(request, due.is_set())

    with (
        web_server(answer) as url,
        Node(tmp_path, node_type=replace(SIMULATED, notice=NoticeSource(style, url))) as node,
    ):
        until(lambda: len(asked) > 8)
        assert node.status.spot_notice is None

        due.set()

        assert words in until(lambda: node.status.spot_notice)


@contextmanager
def watchdog(state, port, recorder, **variables):
    command = [sys.executable, "-m", "rayfleet_actors.agent.watchdog", "--head", f"127.0.0.1:{port}"]
    command += ["--after", "0.2", "--", "touch", recorder]
    with subprocess.Popen(
        command, env=os.environ | {"RAYFLEET_STATE_DIR": str(state), **variables}
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def test_the_watchdog_waits_until_both_the_head_and_the_last_action_are_gone(either, tmp_path):
    recorder, head = tmp_path / "powered-off", socket.create_server(("127.0.0.1", 0))
    head.settimeout(60)
    with head, watchdog(either.state, head.getsockname()[1], recorder) as process:
        for _ in range(8):  # twice its time
            head.accept()[0].close()
        key = either.running(either.launch("sleep 600")).key
        head.close()
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(1)
        assert not recorder.exists()

        either.stop(key)

        assert process.wait(60) == 0 and recorder.exists()


def test_the_watchdog_spares_outputs_that_no_head_has_taken(tmp_path):
    recorder, go = tmp_path / "powered-off", tmp_path / "go"
    with Node(tmp_path / "node") as node:
        key = node.running(node.launch(once_there(go, "echo model > $RAYFLEET_OUTPUT_DIR/model"))).key
        node.close_agent()  # as Ray does when it loses its head
        go.touch()
        head = socket.create_server(("127.0.0.1", 0))
        head.settimeout(60)
        with (
            head,
            watchdog(node.state, head.getsockname()[1], recorder, RAYFLEET_KEEP_UNSAVED="600") as process,
        ):
            head.accept()[0].close()
            head.close()
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(1)

            node.start_agent()
            node.ended(key)

            assert process.wait(60) == 0 and recorder.exists()


@pytest.mark.parametrize("text", ['{"format": 99, "head": ["elsewhere"]}', "[]", "{}", "{"])
def test_the_watchdog_keeps_its_last_orders_when_their_file_cannot_be_read(tmp_path, text):
    recorder = tmp_path / "powered-off"
    head = socket.create_server(("127.0.0.1", 0))
    head.settimeout(60)
    with head, watchdog(tmp_path, head.getsockname()[1], recorder) as process:
        head.accept()[0].close()
        (tmp_path / "watchdog.json").write_text(text)

        head.close()

        assert process.wait(60) == 0 and recorder.exists()
