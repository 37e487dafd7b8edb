"""`rayfleet.report`, against the agent's server of each release and against servers that misbehave."""

import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

import rayfleet
from rigs import first_release

# Prints the variables of an attempt, and then each report that it takes.
SERVER = """
import asyncio, inspect, json, sys
from rayfleet_actors.agent.progress import NodeFolder, ProgressServer

def accept(name, news):
    print(json.dumps(news), flush=True)
    return True

async def checkpoint(name):
    return True

async def main():
    folder = NodeFolder("state")
    folder.create()
    can_save = "checkpoint" in inspect.signature(ProgressServer).parameters
    later = (checkpoint, None, None) if can_save else ()
    server = ProgressServer(folder, accept, *later)
    await server.start()
    print(json.dumps(server.environment("a.1")), flush=True)
    await asyncio.to_thread(sys.stdin.read)

asyncio.run(main())
"""


@pytest.fixture(scope="module", params=["this release", "the first release"])
def server(request, tmp_path_factory):
    older = {"PYTHONPATH": first_release.python_path()} if request.param == "the first release" else {}
    with subprocess.Popen(
        [sys.executable, "-c", SERVER],
        cwd=tmp_path_factory.mktemp("node"),
        env=os.environ | older,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as process:
        yield json.loads(process.stdout.readline()), process.stdout


@pytest.fixture
def next_report(server, monkeypatch):
    variables, reports = server
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    return lambda: json.loads(reports.readline())


def test_the_agent_takes_a_report(next_report):
    assert rayfleet.report(7, "époque 1", loss=0.5) is True
    assert next_report() == {"step": 7, "message": "époque 1", "metrics": {"loss": 0.5}}


@pytest.mark.parametrize("token", ["a.1.wrong", "two\nlines", "\u2603"])
def test_a_report_with_a_bad_token_is_false(next_report, monkeypatch, token):
    monkeypatch.setenv("RAYFLEET_PROGRESS_TOKEN", token)

    assert rayfleet.report(step=1) is False


@pytest.mark.parametrize("server", ["the first release"], indirect=True)
def test_a_checkpoint_on_a_node_of_the_first_release_says_to_upgrade(next_report):
    with pytest.raises(rayfleet.FleetError, match="rayfleet up"):
        rayfleet.checkpoint()


def test_a_report_that_is_too_large_is_false(next_report):
    assert rayfleet.report(metrics={"x" * 2**20: 1}) is False


@contextmanager
def answering(answer, folder, monkeypatch):
    """Serve one report with these bytes. Gives the future of its request."""

    def serve():
        line, _ = listener.accept()
        with line:
            request = b""
            while not request.endswith(b"}") and (more := line.recv(4096)):
                request += more
            line.sendall(answer)
        return request

    monkeypatch.chdir(folder)  # the whole path may be too long for an address
    monkeypatch.setenv("RAYFLEET_PROGRESS_SOCKET", f"{folder}/progress.sock")
    monkeypatch.setenv("RAYFLEET_PROGRESS_TOKEN", "token")
    with socket.socket(socket.AF_UNIX) as listener, ThreadPoolExecutor() as pool:
        listener.settimeout(60)
        listener.bind("progress.sock")
        listener.listen()
        yield pool.submit(serve)


def test_a_report_is_http_that_any_server_may_take(tmp_path, monkeypatch):
    with answering(b"HTTP/1.0 200 OK\r\n\r\n", tmp_path, monkeypatch) as request:
        assert rayfleet.report(step=1) is True

    assert b"\r\nHost: " in request.result()


@pytest.mark.parametrize("answer", [b"", b"not HTTP\r\n"])
def test_a_report_without_a_proper_answer_is_false(tmp_path, monkeypatch, answer):
    with answering(answer, tmp_path, monkeypatch):
        assert rayfleet.report(step=1) is False


def test_reporting_loads_only_the_standard_library():
    program = (
        "import sys; before = set(sys.modules); from rayfleet import report; "
        "print(*{name.partition('.')[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)"
    )

    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["rayfleet"]
