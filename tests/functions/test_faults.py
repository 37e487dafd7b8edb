"""Workers that die or cannot start, and clients, connections and schedulers that go away."""

import concurrent.futures as futures
import ctypes
import os
import resource
import signal
from dataclasses import replace

import pytest

import rayfleet
from rayfleet.client.functions import dialing, launching, link, worker
from rayfleet_actors.agent import node
from rigs.catalog import HEAD, worker_type
from rigs.fleet import InProcessFleet
from rigs.functions import Gate
from rigs.nvml import FakeCard, FakeNvml
from rigs.relay import Relay
from rigs.waiting import until

pytestmark = pytest.mark.slow


@pytest.fixture
def gate(tmp_path):
    gate = Gate(tmp_path / "gate")
    yield gate
    gate.open()


@pytest.fixture(scope="module")
def rented(tmp_path_factory):
    """A fleet whose workers run on nodes that can be lost."""
    types = [HEAD, worker_type("small", [16], max_workers=3)]
    settings = {"memory_threshold": 1, "disk_threshold": 1, "linger": "0s"}
    with (
        InProcessFleet(tmp_path_factory.mktemp("rented"), types, settings) as rig,
        rayfleet.connect(rig.url, token=rig.token) as rig.fleet,
    ):
        yield rig


def test_a_call_that_kills_its_worker_fails_alone_with_the_cause(fleet, tmp_path):
    ran = tmp_path / "ran"

    def work(number):
        with open(ran, "a") as file:
            file.write(f"{number}\n")
        if number == 150:
            print("last words")
            os._exit(7)
        return number

    with fleet.executor(1) as pool:
        calls = [pool.submit(work, number) for number in range(300)]
        error = calls.pop(150).exception()
        assert [call.result() for call in calls] == [*range(150), *range(151, 300)]

    assert isinstance(error, rayfleet.WorkerDied)
    assert (error.action, error.reason_code, error.exit_code) == (pool.workers[0].id, "command_failed", 7)
    assert "exited with code 7" in str(error) and "last words" in str(error)
    assert ran.read_text().split() == list(map(str, range(300)))


def test_a_call_that_overruns_its_slice_fails_with_that_and_the_pool_goes_on(tmp_path, gate, monkeypatch):
    monkeypatch.setattr(node, "SAMPLE_SECONDS", 0.05)
    head = replace(worker_type("head", [16], max_workers=0, head=True), simulated=False)
    settings = {"memory_threshold": 1, "disk_threshold": 1, "overrun_grace": "0.1s", "gpu_limit": "soft"}
    with (
        FakeNvml(tmp_path, [FakeCard()]) as nvml,
        InProcessFleet(tmp_path, [head], settings, max_workers=0) as rig,
        rayfleet.connect(rig.url, token=rig.token).executor(1, gpu_memory="2GiB") as pool,
    ):
        greedy = pool.submit(gate.pass_through)
        behind = pool.submit(abs, -1)
        gate.reached_by(1)
        nvml.hold(gate.pids[0], 6000)

        assert (greedy.exception().reason_code, behind.result()) == ("overrun", 1)
        assert "2GiB" in str(greedy.exception())


def test_a_crash_in_c_code_says_where_it_was(fleet):
    def read_nowhere():
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(0)

    with fleet.executor(1) as pool:
        message = str(pool.submit(read_nowhere).exception())
    assert "exited with code 139" in message and "in read_nowhere" in message


def test_retries_repeat_a_call_that_killed_its_worker(fleet, gate):
    gate.open()
    count = gate.pass_through
    with fleet.executor(1, retries=1) as pool:
        error = pool.submit(lambda: (count(), os.kill(os.getpid(), signal.SIGKILL))).exception()
    assert (error.exit_code, len(gate.pids)) == (128 + signal.SIGKILL, 2)


def test_a_call_whose_worker_is_stopped_says_so(fleet, gate):
    with fleet.executor(1) as pool:
        call = pool.submit(gate.pass_through)
        gate.reached_by(1)
        pool.workers[0].stop()
        assert call.exception().reason_code == "stop_requested"


def test_a_failing_initializer_breaks_the_pool_with_its_exception(fleet):
    with fleet.executor(2, initializer=int, initargs=["no number"]) as pool:
        calls = [pool.submit(abs, number) for number in range(2)]
        for call in calls:
            with pytest.raises(futures.BrokenExecutor, match="The initializer raised ValueError") as raised:
                call.result()
        assert isinstance(raised.value.__cause__, ValueError)
        with pytest.raises(rayfleet.BrokenPool, match="no number"):
            pool.submit(abs, 1)
    assert all(each.state in ("stopped", "failed") for each in pool.workers)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"workdir": "/no/such/folder"}, "did not start: workdir /no/such/folder"),
        ({"initializer": os._exit, "initargs": [9]}, "did not start: exited with code 9"),
    ],
)
def test_a_worker_that_cannot_start_breaks_the_pool_with_the_cause(fleet, fields, cause):
    with fleet.executor(1, **fields) as pool, pytest.raises(rayfleet.BrokenPool, match=cause):
        pool.submit(abs, 1).result()


def test_a_worker_with_another_python_breaks_the_pool_and_names_both(fleet, monkeypatch):
    real = launching.OWN_PYTHON
    monkeypatch.setattr(launching, "RUN_PROGRAM", f"import sys; sys.argv[1] = '3.9'; {launching.RUN_PROGRAM}")
    with fleet.executor(1) as pool:
        error = pool.submit(abs, 1).exception()
    assert f"The worker has Python {real}, and the client has 3.9" in str(error)


def test_a_worker_that_cannot_be_reached_breaks_the_pool(fleet, monkeypatch):
    monkeypatch.setattr(dialing, "FIRST_PATIENCE", 0.2)
    monkeypatch.setattr(launching, "RUN_PROGRAM", "import time; time.sleep(600)")
    with fleet.executor(1) as pool, pytest.raises(rayfleet.BrokenPool, match="head cannot reach its port"):
        pool.submit(abs, 1).result()


def test_restarts_of_the_scheduler_and_the_agent_neither_lose_nor_repeat_a_call(rig, fleet, gate, capsys):
    hold = gate.pass_through
    with fleet.executor(1) as pool:
        call = pool.submit(lambda: (print("before"), hold(), print("meanwhile"), os.getpid())[-1])
        gate.reached_by(1)
        rig.restart_agent("head-0")
        rig.stop_scheduler()
        gate.open()
        later = pool.submit(os.getpid)
        rig.start_scheduler()

        assert [call.result()] == [later.result()] == gate.pids
    assert capsys.readouterr().out == "before\nmeanwhile\n"


def test_connections_that_break_in_the_middle_of_messages_lose_and_repeat_nothing(rig, tmp_path):
    ran = tmp_path / "ran"

    def work(number, data):
        with open(ran, "a") as file:
            file.write(f"{number}\n")
        return data[::-1]

    data = [os.urandom(size) for size in (10, 3_000_000, 70_000, 0, 1_500_000)]
    with (
        Relay(rig.port, cut_after=1_000_003) as relay,
        rayfleet.connect(relay.url, token=rig.token).executor(1) as pool,
    ):
        assert list(pool.map(work, range(5), data)) == [each[::-1] for each in data]
    assert ran.read_text().split() == list("01234") and relay.cuts >= 4


def test_a_connection_that_goes_silent_is_replaced(rig, gate, monkeypatch):
    with Relay(rig.port) as relay, rayfleet.connect(relay.url, token=rig.token).executor(1) as pool:
        call = pool.submit(gate.pass_through, "done")
        gate.reached_by(1)
        monkeypatch.setattr(link, "SILENT_SECONDS", 1.0)
        relay.silence(b"GET /files/tunnels/")
        gate.open()
        assert (call.result(), len(gate.pids)) == ("done", 1)


def test_a_call_on_a_lost_node_is_repeated_within_a_bound(rented, gate, monkeypatch):
    monkeypatch.setattr(worker, "MOST_LOSSES", 1)
    with rented.fleet.executor(1, gpu_memory="2GiB") as pool:
        doomed, behind = (pool.submit(gate.pass_through, "done") for _ in range(2))
        for count in (1, 2):
            gate.reached_by(count)
            rented.lose_node(until(lambda: pool.workers[0].node))
            until(lambda count=count: pool.workers[0].attempt > count, "the loss to be noticed")
        error = doomed.exception()
        gate.open()

        assert behind.result() == "done"
    assert error.reason_code in ("node_lost", "attempt_lost") and "lost its worker 2 times" in str(error)
    assert len(gate.pids) == 3


def test_a_call_is_not_repeated_if_its_fields_say_so(rented, gate):
    with rented.fleet.executor(1, gpu_memory="2GiB", on_node_loss="fail") as pool:
        call = pool.submit(gate.pass_through)
        gate.reached_by(1)
        rented.lose_node(pool.workers[0].node)
        assert call.exception().reason_code in ("node_lost", "attempt_lost")


def test_a_sleeping_laptops_workers_end_and_its_calls_go_on_when_it_wakes(rig, program, fleet, tmp_path):
    script = f"""
    import os, time
    def work():
        print(os.environ["RAYFLEET_ACTION_ID"])
        while not os.path.exists({str(tmp_path / "open")!r}):
            time.sleep(0.01)
    fleet.executor(1).submit(work).result()
    """
    process = program(script)
    first = fleet.action(process.stdout.readline().strip())

    process.send_signal(signal.SIGSTOP)  # its connections stay open, as a sleeper's do

    def has_lapsed():
        rig.call(rig.scheduler.keep, first.id, 0)  # as if its minute were over
        return first.state == "stopped"

    until(has_lapsed, every=0.2)
    assert first.reason_code == "lease_expired"
    (tmp_path / "open").touch()
    process.send_signal(signal.SIGCONT)

    assert process.stdout.readline().strip() not in ("", first.id)
    assert process.wait(60) == 0
