"""No wait of a node is endless, and none depends on its clock."""

import os
import signal
import time

import pytest

from rayfleet.errors import NoRoom
from rayfleet_actors.agent import node as node_module
from rayfleet_actors.agent import watchdog
from rayfleet_actors.agent.launchers.containers import running
from rayfleet_actors.agent.supervisor import protocol, pulse, supervision
from rayfleet_actors.agent.supervisor.folders import NodeFolder, supervisor_pid
from rigs.agent import Node, free_port, pids_of, unique_sleep
from rigs.freezer import frozen
from rigs.waiting import until

HOUR = 3600


@pytest.fixture
def impatient(tmp_path, monkeypatch):
    """Gives a function that makes a node. A supervisor that is only slow must still not be killed."""
    monkeypatch.setattr(protocol, "KILL_PATIENCE", 0.5)
    monkeypatch.setattr(pulse, "BEAT_SECONDS", 0.05)
    monkeypatch.setattr(pulse, "LATE_SECONDS", 0.1)
    monkeypatch.setattr(running, "_LOOK_SECONDS", 0.1)
    monkeypatch.setattr(node_module, "SAMPLE_SECONDS", 0.05)
    return lambda **options: Node(tmp_path / "node", disk_threshold=1, memory_threshold=1, **options)


def supervisor_of(node):
    return supervisor_pid(NodeFolder(node.state))


def before_the_supervisor(monkeypatch, code):
    monkeypatch.setattr(supervision, "_START", f"{code}\n{supervision._START}")


def test_a_process_that_cannot_die_ends_its_attempt_and_faults_the_node_until_it_has(impatient, defaults):
    with impatient(defaults=defaults) as node:
        key = node.launch(
            f"echo a > $RAYFLEET_OUTPUT_DIR/a; exec {(sleep := unique_sleep())}", stop_grace=0.1
        )
        node.running(key)

        with frozen(until(lambda: pids_of(sleep))[0]):
            status = node.stop(key)

            assert status.outcome == "stopped" and "survived KILL" in status.notices[0]
            assert node.head.files_of(key.action) == {"a": b"a\n"}
            assert f"of {key.action} does not die" in until(lambda: node.status.fault)
            node.close_agent(), node.start_agent()
            assert node.status.fault
            assert defaults or not watchdog._busy(NodeFolder(node.state))
        until(lambda: node.status.fault is None)
        assert node.output("echo well") == "well\n"


def test_so_does_one_that_is_left_behind_by_a_command_that_has_exited(impatient, defaults):
    with impatient(defaults=defaults) as node:
        sleep = unique_sleep()
        key = node.launch(f"{sleep} & until [ -e go ]; do sleep 0.02; done", stop_grace=0.1)
        node.running(key)

        with frozen(until(lambda: pids_of(sleep))[0]):
            node.talk(key, command=["touch", "go"])

            assert (node.ended(key).outcome, node.ended(key).exit_code) in [("exited", 0), ("lost", None)]
            until(lambda: node.status.fault)


def test_the_agent_keeps_the_deadline_for_an_older_supervisor_that_has_none(impatient, monkeypatch):
    before_the_supervisor(
        monkeypatch,
        "import json; loads = json.loads; json.loads = lambda line: loads(line) | {'kill_patience': 'inf'}",
    )
    with impatient() as node:
        key = node.running(node.launch((sleep := unique_sleep()).split(), stop_grace=0)).key

        with frozen(until(lambda: pids_of(sleep))[0]):
            assert node.stop(key).outcome == "stopped"
            until(lambda: node.status.fault)


def test_a_stopped_supervisor_is_woken_and_nothing_is_lost_even_as_the_agent_starts(impatient):
    with impatient() as node:
        key = node.running(node.launch("until [ -e go ]; do sleep 0.02; done; echo done")).key
        supervisor = supervisor_of(node)
        node.close_agent()
        os.kill(supervisor, signal.SIGSTOP)
        node.start_agent()
        node.running(key)
        os.kill(supervisor, signal.SIGSTOP)

        node.talk(key, command=["touch", "go"])

        assert (node.ended(key).exit_code, node.log(key), supervisor_of(node)) == (0, "done\n", supervisor)


def test_a_supervisor_that_hangs_closes_the_node_and_is_then_replaced(impatient, monkeypatch):
    before_the_supervisor(
        monkeypatch,
        "import os, time; chdir = os.chdir\n"
        "os.chdir = lambda path: time.sleep(600) if path == '/proc' else chdir(path)",
    )
    with impatient() as node:
        bystander = node.running(node.launch(sleep := unique_sleep())).key
        hung = supervisor_of(node)
        cause = node.launch("true", workdir="/proc")
        until(lambda: "does not answer" in (node.status.problem or ""))

        with monkeypatch.context() as patch:
            patch.setattr(pulse, "SILENT_SECONDS", 0.2)
            patch.setattr(protocol, "KILL_PATIENCE", 60)
            assert [node.ended(key).outcome for key in (bystander, cause)] == ["lost", "lost"]

        assert not pids_of(sleep)
        assert node.output("echo well") == "well\n" and supervisor_of(node) != hung
        until(lambda: (node.status.problem, node.status.fault) == (None, None))


def test_a_supervisor_that_cannot_even_be_killed_faults_the_node(impatient, monkeypatch):
    with impatient() as node:
        key = node.running(node.launch("sleep 600")).key

        with frozen(supervisor_of(node)), monkeypatch.context() as patch:
            patch.setattr(pulse, "SILENT_SECONDS", 0.2)

            assert node.ended(key).outcome == "lost"
            assert "its supervisor does not die" in until(lambda: node.status.fault)
            assert node.run("true").outcome == "node_fault"
        until(lambda: node.status.fault is None)
        assert node.output("echo well") == "well\n"


@pytest.fixture
def set_clock(tmp_path, monkeypatch):
    """Gives a function that moves the time of day, for the agent and for a supervisor that starts later."""
    offset = tmp_path / "offset"
    offset.write_text("0")
    real = time.time
    before_the_supervisor(
        monkeypatch,
        f"import time; real = time.time; time.time = lambda: real() + int(open({str(offset)!r}).read())",
    )

    def set_clock(seconds):
        (tmp_path / "next").write_text(str(seconds))
        (tmp_path / "next").replace(offset)
        monkeypatch.setattr(time, "time", lambda: real() + seconds)

    return set_clock


def restart(node, meanwhile):
    node.close_agent()
    meanwhile()
    node.start_agent()


def test_a_clock_that_is_set_back_delays_no_timeout_grace_or_health_check(set_clock, node):
    check = {"port": free_port(), "start_period": 1, "interval": 0.1, "failures": 1}
    timed = node.launch("sleep 600", timeout=1)
    checked = node.launch("sleep 600", health_check=check)
    deaf = node.launch("trap '' TERM; echo ready; sleep 600", stop_grace=1)
    node.printed(deaf, "ready")
    node.apply(stop=[deaf])

    restart(node, lambda: set_clock(-HOUR))

    assert [node.ended(key).outcome for key in (timed, checked, deaf)] == ["timeout", "unhealthy", "stopped"]


def test_a_clock_that_is_set_forward_cuts_none_short(set_clock, node, tmp_path):
    gate = f"echo ready; until [ -e {tmp_path}/go ]; do sleep 0.02; done"
    check = {"port": free_port(), "start_period": 600, "interval": 0.1, "failures": 1}
    timed = node.launch(gate, timeout=600, health_check=check)
    saving = node.launch(f"trap '' TERM; {gate}", stop_grace=600)
    node.printed(timed, "ready"), node.printed(saving, "ready")
    node.apply(stop=[saving])

    restart(node, lambda: set_clock(HOUR))

    node.output("sleep 0.4")  # in which a deadline that had passed would strike
    (tmp_path / "go").touch()  # from outside, as a command inside a stopping attempt gets TERM too
    assert [(node.ended(key).outcome, node.ended(key).exit_code) for key in (timed, saving)] == [
        ("exited", 0),
        ("stopped", 0),
    ]


@pytest.mark.parametrize(("step", "kept_for", "is_lost"), [(-HOUR, 1, True), (HOUR, 600, False)])
def test_unsaved_outputs_are_kept_for_their_time_whatever_the_clock_says(
    set_clock, tmp_path, haste, step, kept_for, is_lost
):
    refusals = []

    async def refuse(*_):
        refusals.append(True)
        raise NoRoom("The disk is full.")

    with Node(tmp_path / "node", retention={"unsaved": kept_for}) as node:
        node.head.offer_objects = refuse
        key = node.launch("echo a > $RAYFLEET_OUTPUT_DIR/a")
        node.wait(key, lambda status: status.unsaved_until)

        restart(node, lambda: (set_clock(step), refusals.clear()))

        if not is_lost:
            until(lambda: len(refusals) > 2)
            del node.head.offer_objects
        assert node.ended(key).outputs_lost == is_lost


def test_a_running_actions_outputs_are_saved_on_time_after_the_clock_is_set_back(set_clock, node, haste):
    key = node.launch("echo a > $RAYFLEET_OUTPUT_DIR/a; sleep 600", sync=0.2)
    until(lambda: node.head.saved[key.action])

    restart(node, lambda: set_clock(-HOUR))
    node.running(key)
    node.talk(key, command=["sh", "-c", "echo b > $RAYFLEET_OUTPUT_DIR/a"])

    until(lambda: node.head.files_of(key.action) == {"a": b"b\n"})
