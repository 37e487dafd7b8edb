"""The supervisor outlives upgrades, so it meets agents of other releases, and they meet it."""

import json
import os
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

import rayfleet_actors
from rayfleet_actors.agent import node as node_module
from rayfleet_actors.agent.supervisor import protocol, supervision
from rayfleet_actors.agent.supervisor.folders import NodeFolder, short_path
from rayfleet_actors.agent.supervisor.protocol import ORDERS, PING, PROTOCOL
from rayfleet_actors.agent.teardown import supervisor_pid, teardown
from rayfleet_actors.protocol.messages import AttemptKey
from rigs import first_release
from rigs.agent import Node, pids_of, unique_sleep
from rigs.waiting import until

PACKAGES = Path(rayfleet_actors.__file__).parents[1]
GATE = "until [ -e go ]; do sleep 0.02; done"

# It leaves two attempts running. The second has the spec that its scheduler gave for `auto` with `all`.
FIRST_RELEASE_AGENT = """
import dataclasses, json, os, pathlib, sys
from rigs.agent import AttemptKey, Node
state, command, defaults = json.loads(sys.argv[1])
node = Node(pathlib.Path(state), defaults=defaults).__enter__()
plain = node.order(command, key=AttemptKey("plain", 1), secrets={"KEY": "hunter22"})
auto = node.order(command, key=AttemptKey("auto", 1), slices=[node.slice(2048, card) for card in (0, 1)])
auto = dataclasses.replace(auto, spec=auto.spec.model_copy(update={"gpu_memory": 2048, "gpus": -1}))
node.apply(launch=[plain, auto])
node.printed(plain.key, "before"), node.printed(auto.key, "before")
os._exit(0)
"""


def pid_of_supervisor(state):
    return supervisor_pid(NodeFolder(state))


def as_first_release(program, *arguments):
    path = os.pathsep.join([first_release.python_path(), str(first_release.sources() / "tests")])
    command = [sys.executable, "-P", "-c", program, json.dumps(arguments)]
    return subprocess.check_output(command, env=os.environ | {"PYTHONPATH": path}, text=True, timeout=200)


def start_supervisor(state, packages, start=supervision._START):
    NodeFolder(state).create()
    subprocess.run([sys.executable, "-I", "-S", "-c", start, packages, state], check=True)
    return until(lambda: pid_of_supervisor(state))


def altered_packages(folder, file, old, new):
    """This release's supervisor, with the one change that makes it another release's."""
    relative = "rayfleet_actors/agent/supervisor"
    shutil.copytree(PACKAGES / relative, folder / relative, ignore=shutil.ignore_patterns("__pycache__"))
    (folder / "rayfleet_actors/protocol").symlink_to(PACKAGES / "rayfleet_actors/protocol")
    source = folder / relative / file
    assert old in source.read_text()
    source.write_text(source.read_text().replace(old, new))
    return folder


@contextmanager
def line_to_supervisor(state):
    """Yields the greeting, and a function that sends a line and gives the answer."""
    with socket.socket(socket.AF_UNIX) as line, short_path(NodeFolder(state).supervisor_socket) as address:
        line.settimeout(60)
        line.connect(address)
        with line.makefile("rb") as answers:

            def ask(order):
                line.sendall((order if isinstance(order, bytes) else json.dumps(order).encode()) + b"\n")
                return json.loads(answers.readline())

            yield json.loads(answers.readline()), ask


@pytest.fixture
def state(tmp_path):
    yield tmp_path / "node"
    assert teardown(tmp_path / "node") == []


def test_the_supervisor_says_what_it_can_do_and_no_order_ends_it_or_its_actions(node):
    key = node.running(node.launch(sleep := unique_sleep())).key
    name = f"{key.action}.1"
    node.close_agent()
    attach = {"do": "attach", "socket": "", "request": "", "secrets": [], "log_bytes": 1}
    wrong = [
        *(b"", b"{", b"\xff", b"[]", b"[" * 9000, {}, {"do": ["end"], "name": name}, {"do": "end"}),
        {"do": "exit", "name": name},
        {"do": "end", "name": name},
        {"do": "end", "name": name, "grace": "soon"},
        {"do": "spawn", "name": "other.1"},
        {"do": "spawn", "name": name},
        attach | {"name": name},
    ]

    with line_to_supervisor(node.state) as (greeting, ask):
        assert greeting["protocol"] == PROTOCOL
        assert set(greeting["abilities"]) > {*ORDERS, PING, protocol.SPAWN_ON_TERMINAL}
        assert ask({"do": "freeze", "name": name}) == {
            "name": name,
            "do": "freeze",
            "refused": "ValueError: there is no such order",
        }
        assert all(ask(order)["refused"] for order in wrong)

    node.start_agent()
    assert pid_of_supervisor(node.state) == greeting["pid"]
    assert node.running(key) and until(lambda: pids_of(sleep))
    assert node.stop(key).exit_code == 143


def test_a_refused_order_fails_its_own_attempt_with_the_cause(state, tmp_path):
    packages = altered_packages(tmp_path / "release", "jobs.py", 'order["tag"]', 'order["label"]')
    start_supervisor(state, packages)

    with Node(state) as node:
        status = node.run("true")

    assert status.outcome == "launch_failed" and "refused to spawn it (KeyError: 'label')" in status.reason


@pytest.mark.slow
def test_the_first_releases_attempts_are_adopted_and_its_supervisor_is_replaced_once_empty(state, defaults):
    as_first_release(
        FIRST_RELEASE_AGENT, str(state), f"echo before; {GATE}; echo after $KEY; exit 5", defaults
    )
    old = pid_of_supervisor(state)
    plain, auto = AttemptKey("plain", 1), AttemptKey("auto", 1)
    assert '"gpus": -1' in (state / "agent/attempts/auto.1/record").read_text()

    with Node(state, defaults=defaults) as node:
        node.running(plain), node.running(auto)
        assert node.output("echo new") == "new\n"
        assert node.stop(node.running(node.launch("sleep 600")).key).outcome == "stopped"
        node.talk(plain, command=["touch", "go"])
        assert (node.ended(plain).exit_code, node.log(plain)) == (5, "before\nafter ***\n")
        assert pid_of_supervisor(state) == old

        node.talk(auto, command=["touch", "go"])

        assert (node.ended(auto).exit_code, node.log(auto)) == (5, "before\nafter\n")
        assert node.output("echo next") == "next\n"
        assert pid_of_supervisor(state) not in (None, old)
    assert (state / "agent/supervisor.log").read_text() == ""


def test_an_empty_supervisor_of_the_first_release_is_replaced_as_the_agent_starts(state):
    start = supervision._START.replace("agent.supervisor.daemon", "agent.supervisor")
    old = start_supervisor(state, first_release.sources() / "actors", start)

    with Node(state) as node:
        assert pid_of_supervisor(state) not in (None, old)
        assert node.output("echo new") == "new\n"


@pytest.mark.slow
def test_an_order_that_the_first_releases_supervisor_does_not_know_is_never_sent(state):
    as_first_release(FIRST_RELEASE_AGENT, str(state), "echo before; sleep 600", {})
    old = pid_of_supervisor(state)

    with Node(state) as node:
        with pytest.raises(supervision.SupervisorOutdated, match="cannot freeze"):
            node.call(node.agent._supervision.begin("freeze", "plain.1", print))

        assert node.stop(AttemptKey("plain", 1)).exit_code == 143
        assert node.running(AttemptKey("auto", 1)) and pid_of_supervisor(state) == old


@pytest.mark.slow
def test_an_older_supervisor_fails_only_an_action_with_tty_and_can_still_keep_a_failure(state):
    as_first_release(FIRST_RELEASE_AGENT, str(state), "echo before; sleep 600", {})

    with Node(state) as node:
        refused = node.run("true", tty=True)
        key = node.launch("exit 3", keep_on_failure="1h")
        node.wait(key, lambda status: status.kept_until)

        assert refused.outcome == "launch_failed" and "cannot hold a terminal" in refused.reason
        assert node.talk(key, command=["echo", "inside"]) == (b"inside\n", b"", 0)
        assert node.stop(key).exit_code == 3


def test_a_node_takes_no_new_action_until_a_supervisor_that_lacks_an_ability_is_replaced(
    state, tmp_path, monkeypatch
):
    packages = altered_packages(tmp_path / "release", "daemon.py", '"attach": self._on_attach,', "")
    old = start_supervisor(state, packages)
    monkeypatch.setattr(node_module, "SAMPLE_SECONDS", 0.05)
    monkeypatch.setattr(protocol, "ORDERS", ("spawn", "end"))  # as that release's own agent has them
    with Node(state, disk_threshold=1, memory_threshold=1) as node:
        key = node.running(node.launch("sleep 600")).key
        node.close_agent()
        monkeypatch.setattr(protocol, "ORDERS", ORDERS)
        node.start_agent()
        assert "cannot attach" in node.status.problem and pid_of_supervisor(state) == old

        node.stop(key)

        until(lambda: node.status.problem is None and pid_of_supervisor(state) not in (None, old))


def test_a_supervisor_of_a_later_release_is_kept(state, tmp_path):
    packages = altered_packages(
        tmp_path / "release", "protocol.py", f"PROTOCOL = {PROTOCOL}", "PROTOCOL = 99"
    )
    later = start_supervisor(state, packages)

    with Node(state) as node:
        assert [node.output("echo ran") for _ in range(2)] == ["ran\n"] * 2
        assert pid_of_supervisor(state) == later


@pytest.mark.slow
def test_an_agent_of_the_first_release_can_still_use_this_supervisor(state):
    ours = start_supervisor(state, PACKAGES)
    with line_to_supervisor(state):  # or it might tire of waiting for its first agent
        as_first_release(FIRST_RELEASE_AGENT, str(state), "echo before; sleep 600", {})

    assert pid_of_supervisor(state) == ours


def test_the_supervisor_imports_nothing_heavy():
    program = "import sys; sys.path.append(sys.argv[1]); import rayfleet_actors.agent.supervisor.daemon; "
    command = [sys.executable, "-I", "-S", "-c", program + "print(*sys.modules)", PACKAGES]

    loaded = set(subprocess.check_output(command, text=True).split())

    assert not loaded & {"asyncio", "dataclasses", "logging", "pathlib", "subprocess", "rayfleet"}
