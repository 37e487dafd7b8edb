"""A start that fails for the node's fault says so, and so does the node. An action's faults stay its own."""

import errno
import os
import resource
import signal
import socket
import ssl
import subprocess
import threading

import pytest

from rayfleet_actors.agent import fitness, guards, monitor
from rayfleet_actors.agent import node as node_module
from rayfleet_actors.agent.errors import blames_the_node
from rayfleet_actors.agent.inputs import origins
from rayfleet_actors.agent.launchers.process import _Process
from rayfleet_actors.agent.supervisor import supervision
from rayfleet_actors.agent.supervisor.folders import NodeFolder, supervisor_pid
from rayfleet_actors.agent.workspace import places
from rayfleet_actors.protocol.data import Input
from rigs.agent import Node
from rigs.disks import fill, small_disk
from rigs.waiting import until

MIB = 2**20


@pytest.fixture(autouse=True)
def frequent_checks(monkeypatch):
    monkeypatch.setattr(node_module, "CHECK_SECONDS", 0.05)


@pytest.fixture
def disk(tmp_path):
    with small_disk(tmp_path / "disk", 8 * MIB) as disk:
        yield disk


def remount(disk, mode):
    subprocess.run(["mount", "-o", f"remount,bind,{mode}", disk], check=True)


def test_on_a_read_only_disk_every_start_is_the_nodes_fault_and_it_is_closed_until_that_is_mended(
    disk, monkeypatch
):
    # The kernel turns a failing disk read-only under its writers. A remount wants them gone.
    monkeypatch.setattr(node_module.Forgotten, "_open", lambda _: os.open(os.devnull, os.O_WRONLY))
    state = disk / "node"
    (state / "agent").mkdir(parents=True)
    for name in ("supervisor.log", "supervisor.lock"):
        (state / "agent" / name).symlink_to(disk.parent / name)
    with Node(state) as node:
        writer = node.running(node.launch("until ! touch $RAYFLEET_OUTPUT_DIR; do sleep 0.05; done; exit 3"))
        until(lambda: subprocess.run(["mount", "-o", "remount,bind,ro", disk]).returncode == 0)

        statuses = [node.run("true"), node.run("true", code=node.head.upload({"a": "b"}))]

        assert [status.outcome for status in statuses] == ["node_fault"] * 2
        assert "Read-only file system" in statuses[0].reason
        assert (node.ended(writer.key).outcome, node.ended(writer.key).exit_code) == ("node_fault", 3)
        until(lambda: "Read-only file system" in (node.status.problem or ""))
        remount(disk, "rw")
        until(lambda: node.status.problem is None)
        assert node.output("echo well") == "well\n"


def test_a_disk_that_a_stranger_has_filled_is_the_nodes_fault(disk):
    with Node(disk / "node", disk_threshold=1) as node:
        filling = fill(disk)

        for status in (node.run("true"), node.run("true", code=node.head.upload({"a": "b"}))):
            assert status.outcome == "node_fault" and "No space left" in status.reason
        until(lambda: "No space left" in (node.status.problem or ""))
        filling.unlink()
        until(lambda: node.status.problem is None)


def test_an_action_that_fills_the_disk_by_itself_is_to_blame(disk):
    with Node(disk / "node") as node:
        status = node.run("head -c 9000000 /dev/zero > $RAYFLEET_OUTPUT_DIR/large")
        assert (status.outcome, status.exit_code) == ("exited", 1)
        node.apply(forget=[status.key])
        until(lambda: not list(disk.rglob("large")))

        status = node.run("true", code=node.head.upload({"large": os.urandom(9 * MIB).hex()}))

        assert status.outcome == "launch_failed" and "No space left" in status.reason


@pytest.mark.parametrize(
    ("error", "outcome"),
    [
        *((OSError(code, "bad"), "node_fault") for code in (errno.EIO, errno.EMFILE, errno.ENOMEM)),
        (RuntimeError("can't start new thread"), "node_fault"),
        (OSError(errno.ENAMETOOLONG, "bad"), "launch_failed"),
    ],
)
def test_the_kind_of_an_error_decides_whose_it_is(node, monkeypatch, error, outcome):
    def fail(*_):
        raise error

    monkeypatch.setattr(places, "make_folders", fail)

    assert node.run("true").outcome == outcome


def test_that_holds_through_the_words_that_the_fetch_of_an_input_adds(node, monkeypatch):
    def fail(*_, **__):
        raise OSError(errno.EIO, "bad")

    monkeypatch.setattr(origins, "download", fail)

    status = node.run("true", inputs=[Input("data", tree=node.head.store({"a": b"b"}))])

    assert status.outcome == "node_fault" and status.reason.startswith("input data: ")


def test_a_supervisor_that_is_short_of_descriptors_refuses_new_actions_and_keeps_its_own(node):
    key = node.running(node.launch("sleep 600")).key
    resource.prlimit(supervisor_pid(NodeFolder(node.state)), resource.RLIMIT_NOFILE, (16, 16))

    status = node.run("true")

    assert (status.outcome, status.exit_code) == ("node_fault", None) and "Too many open" in status.reason
    assert node.stop(key).exit_code == 143


def test_a_fork_that_fails_is_the_nodes_fault_and_a_file_that_cannot_run_is_not(tmp_path, monkeypatch):
    refusing = (
        "import os; spawn = os.posix_spawnp\n"
        "def refuse(name, *rest, **options):\n"
        f"    if name == 'true': raise OSError({errno.EAGAIN}, 'Resource temporarily unavailable')\n"
        "    return spawn(name, *rest, **options)\n"
        "os.posix_spawnp = refuse\n"
    )
    monkeypatch.setattr(supervision, "_START", refusing + supervision._START)
    with Node(tmp_path / "node") as node:
        assert node.run(["true"]).outcome == "node_fault"
        assert node.run(["/etc/passwd"]).outcome == "launch_failed"


def test_a_node_whose_supervisor_does_not_start_is_closed_until_one_does(node, monkeypatch):
    key = node.running(node.launch("sleep 600")).key
    with monkeypatch.context() as broken:
        broken.setattr(supervision, "_START", "raise SystemExit")
        broken.setattr(supervision, "_TRIES", 2)
        os.kill(supervisor_pid(NodeFolder(node.state)), signal.SIGKILL)
        node.ended(key)

        status = node.run("true")

        assert status.outcome == "node_fault" and "supervisor does not start" in status.reason
        until(lambda: "supervisor does not start" in (node.status.problem or ""))
    until(lambda: "supervisor" not in (node.status.problem or ""))
    assert node.output("echo well") == "well\n"


def test_a_loss_is_told_before_the_outputs_are_saved(node):
    key = node.launch("echo a > $RAYFLEET_OUTPUT_DIR/a; echo ready; sleep 600")
    node.printed(key, "ready")
    node.head.down = True

    os.kill(supervisor_pid(NodeFolder(node.state)), signal.SIGKILL)

    assert node.wait(key, lambda status: status.outcome == "lost").phase == "running"
    node.head.down = False
    assert node.ended(key).outcome == "lost"


def test_a_range_with_no_free_port_is_the_nodes_fault(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with Node(tmp_path / "node", ports={"range": f"{port}-{port}"}) as node:
            assert node.run("true", replica=True).outcome == "node_fault"


@pytest.mark.parametrize(
    ("owner", "work", "problem"),
    [(fitness, "_write_to_each", "has not taken a write"), (node_module.Tracker, "_node", "be measured")],
)
def test_a_node_whose_disk_or_driver_hangs_is_closed_meanwhile(tmp_path, monkeypatch, owner, work, problem):
    monkeypatch.setattr(fitness, "PROBE_SECONDS", 0.2)
    monkeypatch.setattr(monitor, "HUNG_SECONDS", 0.2)
    monkeypatch.setattr(node_module, "SAMPLE_SECONDS", 0.05)
    answers = threading.Event()
    real = getattr(owner, work)
    with Node(tmp_path / "node", disk_threshold=1, memory_threshold=1) as node:
        monkeypatch.setattr(owner, work, lambda *arguments: answers.wait(60) and real(*arguments))

        until(lambda: problem in (node.status.problem or ""))
        answers.set()
        until(lambda: node.status.problem is None)


def test_a_start_that_hangs_fails_with_what_it_was_doing(node, monkeypatch):
    run = _Process.run
    monkeypatch.setattr(_Process, "run", lambda self, _, *rest: run(self, ["sleep", "600"], *rest))
    monkeypatch.setattr(guards, "STALLED_SECONDS", 0.3)

    status = node.run("true", requirements=["anything"])

    assert status.outcome == "launch_failed"
    assert status.reason == "its start made no progress for 0.3s, while installing its requirements"


def test_a_broken_tls_connection_is_not_taken_for_a_broken_disk():
    hung_up = ssl.SSLSyscallError(ssl.SSL_ERROR_SYSCALL, "Some I/O error occurred")

    assert hung_up.errno == errno.EIO
    assert not blames_the_node(hung_up)
