"""An executor beside the standard library's: waiting, mapping, cancelling and shutting down."""

import asyncio
import concurrent.futures as futures
import itertools
import os
import signal

import pytest

from rayfleet.client.functions import link
from rigs.functions import Gate, output_of
from rigs.waiting import until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def pool(rig):
    with rig.fleet.executor(2) as pool:
        yield pool


@pytest.fixture
def gate(tmp_path):
    gate = Gate(tmp_path / "gate")
    yield gate
    gate.open()


def test_wait_and_as_completed_see_results_failures_and_cancellations(pool, gate):
    assert isinstance(pool, futures.Executor)
    slow = pool.submit(gate.pass_through)
    quick = pool.submit(abs, -1)
    failing = pool.submit(int, "x")

    assert failing in futures.wait([slow, quick, failing], return_when=futures.FIRST_EXCEPTION).done
    finished = futures.as_completed([slow, quick])
    assert next(finished) is quick
    assert slow.cancel()
    assert list(finished) == [slow]


def test_map_keeps_the_order_and_stops_at_the_shortest_iterable(pool):
    expected = [a * b for a, b in zip(range(3000), itertools.count(5), strict=False)]
    for chunksize in (1, 7):
        assert (
            list(pool.map(lambda a, b: a * b, range(3000), itertools.count(5), chunksize=chunksize))
            == expected
        )


def test_map_gives_each_result_or_exception_in_its_turn(pool, gate):
    hold = gate.pass_through
    results = pool.map(lambda number: 1 // hold(0) if number else "first", range(2))
    assert next(results) == "first"
    gate.open()
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_map_with_a_buffersize_takes_an_endless_iterable(pool):
    assert list(itertools.islice(pool.map(abs, itertools.count(), buffersize=4), 10)) == list(range(10))


def test_a_map_that_times_out_cancels_the_calls_that_have_not_begun(fleet, gate):
    with fleet.executor(1) as pool:
        results = pool.map(gate.pass_through, range(5), timeout=0)
        gate.reached_by(1)
        with pytest.raises(TimeoutError):
            next(results)
        gate.open()
    assert len(gate.pids) == 1


def test_calls_that_were_sent_ahead_do_not_wait_behind_a_long_one(pool, gate, tmp_path):
    both = Gate(tmp_path / "both")
    warming = [pool.submit(both.pass_through) for _ in range(2)]
    both.reached_by(2)
    both.open()
    futures.wait(warming)
    list(pool.map(abs, range(200)))  # so that calls are expected to be short
    hold = gate.pass_through

    calls = [pool.submit(lambda number: number or hold(0), number) for number in range(300)]

    assert [call.result(60) for call in calls[1:]] == list(range(1, 300))
    assert calls[0].running()


def test_cancelling_interrupts_a_running_call_and_keeps_its_worker_warm(fleet, gate, tmp_path):
    hold = gate.pass_through

    def tidy():
        try:
            hold()
        finally:
            (tmp_path / "tidied").touch()

    with fleet.executor(1) as pool:
        running = pool.submit(tidy)
        queued = pool.submit(hold)
        gate.reached_by(1)
        assert (running.running(), queued.running()) == (True, False)

        assert queued.cancel() and running.cancel()

        assert running.cancelled() and not running.running()
        assert [pool.submit(os.getpid).result()] == gate.pids
        assert (tmp_path / "tidied").exists()


def test_a_call_that_ignores_its_cancellation_is_killed_and_the_initializer_runs_again(
    fleet, gate, monkeypatch, capsys
):
    monkeypatch.setattr(link, "GRACE_SECONDS", 0.2)
    hold = gate.pass_through
    with fleet.executor(1, initializer=print, initargs=["loaded"]) as pool:
        deaf = pool.submit(lambda: (signal.signal(signal.SIGINT, signal.SIG_IGN), hold()))
        gate.reached_by(1)
        deaf.cancel()

        assert pool.submit(os.getpid).result() not in gate.pids
        assert len(pool.workers) == 1
    assert capsys.readouterr().out == "loaded\n" * 2
    assert not os.path.exists(f"/proc/{gate.pids[0]}")


def test_timeout_limits_each_call_and_not_its_worker(fleet, gate):
    with fleet.executor(1, timeout="1s") as pool:
        error = pool.submit(gate.pass_through).exception()
    assert isinstance(error, TimeoutError) and "interrupted after 1s" in str(error)
    assert [(worker.state, worker.view["spec"].get("timeout")) for worker in pool.workers] == [
        ("succeeded", None)
    ]


def test_asyncio_awaits_and_cancels_calls(pool, gate):
    async def main():
        loop = asyncio.get_running_loop()
        held = [loop.run_in_executor(pool, gate.pass_through) for _ in range(2)]
        await asyncio.to_thread(gate.reached_by, 2)
        for each in held:
            each.cancel()
        return await loop.run_in_executor(pool, divmod, 7, 2)

    assert asyncio.run(main()) == (3, 1)


def test_shutdown_with_cancel_futures_lets_the_running_call_finish(fleet, gate):
    pool = fleet.executor(1)
    running, queued = (pool.submit(gate.pass_through, "done") for _ in range(2))
    gate.reached_by(1)

    pool.shutdown(wait=False, cancel_futures=True)

    assert queued.cancelled() and running.running()
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(abs, 1)
    gate.open()
    pool.shutdown()
    assert running.result(0) == "done"
    assert [worker.state for worker in pool.workers] == ["succeeded"]


def test_a_program_that_never_shuts_down_waits_for_its_calls_at_exit(program, fleet):
    assert output_of(program("fleet.executor(name='left').submit(print, 'ran')")) == "ran\n"
    assert [worker.state for worker in fleet.actions(name="left")] == ["succeeded"]


@pytest.mark.parametrize(
    "waiting",
    [
        "with pool: pool.submit(work).result()",
        "with pool: pool.submit(work)",
        "pool.submit(work).result()",
    ],
)
def test_ctrl_c_ends_the_program_and_its_workers(program, fleet, waiting):
    script = f"""
    import os, time
    pool = fleet.executor(1)
    def work():
        print(os.environ["RAYFLEET_ACTION_ID"])
        time.sleep(600)
    {waiting}
    """
    process = program(script)
    worker = fleet.action(process.stdout.readline().strip())

    process.send_signal(signal.SIGINT)

    assert process.wait(60) == -signal.SIGINT
    assert worker.wait(60).reason_code == "stop_requested"


def test_ctrl_c_in_a_map_cancels_its_calls_and_leaves_the_pool_warm(program):
    script = """
    import os, time
    def work(_):
        print(os.getpid())
        time.sleep(600)
    with fleet.executor(1) as pool:
        try:
            results = pool.map(work, range(9))
            print("waiting")
            list(results)
        except KeyboardInterrupt:
            print(pool.submit(os.getpid).result())
    """
    process = program(script)
    lines = {process.stdout.readline(), process.stdout.readline()}
    process.send_signal(signal.SIGINT)
    assert {output_of(process), "waiting\n"} == lines


def test_workers_start_as_the_backlog_needs_end_when_idle_and_start_again(fleet, gate):
    with fleet.executor(3, idle=0.3) as pool:
        assert pool.workers == []
        calls = [pool.submit(gate.pass_through) for _ in range(2)]
        gate.reached_by(2)
        assert len(pool.workers) == 2
        calls += [pool.submit(gate.pass_through) for _ in range(3)]
        gate.reached_by(3)
        assert len(pool.workers) == 3
        gate.open()

        assert {result.state for result in fleet.wait(pool.workers, 60)} == {"succeeded"}
        assert all(call.done() for call in calls)
        assert pool.submit(abs, -1).result() == 1
        assert len(pool.workers) == 4


def test_an_executor_that_is_dropped_ends_its_workers(fleet):
    pool = fleet.executor(1)
    call = pool.submit(os.getenv, "RAYFLEET_ACTION_ID")
    del pool
    until(lambda: fleet.action(call.result()).state == "succeeded")
