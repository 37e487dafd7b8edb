"""What goes to a worker and comes back: functions, values, exceptions and prints."""

import ctypes
import os
import subprocess
import sys
import threading

import numpy
import pytest

import rayfleet
from rayfleet.client.functions import packing
from rigs.functions import Gate, output_of
from rigs.waiting import until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def pool(rig):
    with rig.fleet.executor(1, gpu_memory="3GiB") as pool:
        yield pool


def test_a_closure_runs_on_a_slice_of_an_ordinary_action(pool):
    factor = 7

    def work(number, *, plus):
        return number * factor + plus, os.environ["RAYFLEET_ACTION_ID"], os.environ["RAYFLEET_GPU_MEMORY_MIB"]

    assert pool.submit(work, 5, plus=1).result() == (36, pool.workers[0].id, "3072")
    assert pool.workers[0].state == "running"


def test_arrays_travel_as_they_were_at_submission_and_stay_writable(pool):
    array = numpy.arange(100_000.0).reshape(1000, 100)
    expected = array * 2
    futures = [pool.submit(lambda given: given.__imul__(2), each) for each in (array, array.T, array[::3])]
    array[:] = 0

    results = [future.result() for future in futures]

    assert all(map(numpy.array_equal, results, (expected, expected.T, expected[::3])))
    assert results[0].flags.writeable


def test_a_result_of_hundreds_of_mib_comes_back(pool):
    count = 200 * 2**20 // 8
    result = pool.submit(numpy.arange, count).result()
    assert result.sum() == count * (count - 1) // 2


def test_each_call_of_a_map_gets_the_function_as_it_was(pool):
    weights = numpy.zeros(50_000)
    assert list(pool.map(lambda step: weights.__iadd__(step)[0], [1, 2, 3])) == [1, 2, 3]


def test_a_call_or_a_result_over_the_limit_names_the_limit(fleet, monkeypatch):
    monkeypatch.setattr(packing, "MOST_BYTES", 2**20)
    with fleet.executor(1) as pool:
        with pytest.raises(rayfleet.LimitExceeded, match="take 3 MiB, and the limit is 1 MiB"):
            pool.submit(len, bytes(3 * 2**20)).result()
        with pytest.raises(ValueError, match="takes 3 MiB, and the limit is 1 MiB"):
            pool.submit(bytes, 3 * 2**20).result()


def test_what_cannot_be_pickled_fails_only_its_own_call(pool):
    class Sealed:
        def __reduce__(self):
            return int, ("no number",)

    with pytest.raises(TypeError, match="cannot pickle"):
        pool.submit(id, threading.Lock()).result()
    with pytest.raises(TypeError, match="its result cannot be pickled"):
        pool.submit(lambda: threading.Lock()).result()
    with pytest.raises(ValueError, match="its result cannot be unpickled here"):
        pool.submit(Sealed).result()
    with pytest.raises(ValueError, match="no number"):
        pool.submit(id, Sealed()).result()
    assert pool.submit(abs, -1).result() == 1


def test_an_exception_has_its_type_and_its_remote_traceback(pool):
    def load():
        try:
            {}["weights"]
        except KeyError as error:
            raise FileNotFoundError(2, "No such file", "model.pt") from error

    error = pool.submit(load).exception()

    assert (type(error), error.errno, error.filename) == (FileNotFoundError, 2, "model.pt")
    remote = str(error.__cause__)
    assert "KeyError: 'weights'" in remote and "raise FileNotFoundError(2," in remote
    assert pool.workers[0].id in remote and "runner" not in remote


def test_an_exception_that_pickle_cannot_carry_keeps_its_type_and_message(pool):
    class TwoArguments(Exception):
        def __init__(self, step, loss):
            super().__init__(f"loss {loss} at step {step}")
            self.step = step

    class Worded(Exception):
        def __init__(self, step):
            super().__init__(f"diverged at {step}")

    class Locked(Exception):
        def __init__(self, step):
            super().__init__("stuck")
            self.lock = threading.Lock()
            self.step = step

    def fail(kind, *arguments):
        raise kind(*arguments)

    errors = [
        pool.submit(fail, *each).exception() for each in [(TwoArguments, 3, 9), (Worded, 3), (Locked, 3)]
    ]

    assert list(map(type, errors)) == [TwoArguments, Worded, Locked]
    assert list(map(str, errors)) == ["loss 9 at step 3", "diverged at 3", "stuck"]
    assert errors[0].step == errors[2].step == 3


def test_sys_exit_is_an_exception_like_any_other(pool):
    assert pool.submit(sys.exit, 3).exception().code == 3
    assert len(pool.workers) == 1


def test_modules_come_from_code_and_their_errors_get_a_stand_in_here(fleet, tmp_path):
    (tmp_path / "only_there.py").write_text(
        "class Full(MemoryError): ...\ndef run(): raise Full('2 GiB short')"
    )
    with fleet.executor(1, code=tmp_path) as pool:
        error = pool.submit(lambda: __import__("only_there").run()).exception()
        missing = pool.submit(until, None).exception()

    assert isinstance(error, MemoryError)
    assert (type(error).__module__, type(error).__name__, str(error)) == ("only_there", "Full", "2 GiB short")
    assert isinstance(missing, ModuleNotFoundError) and "its folder as `code`" in missing.__notes__[0]


def test_prints_of_python_c_and_children_come_before_the_result_and_are_logged(pool, capsys):
    def talk():
        print("from Python", "é")
        print("a warning", file=sys.stderr)
        ctypes.CDLL(None).printf(b"from C\n")
        subprocess.run(["printf", "no end of line"])

    pool.submit(talk).result()

    assert capsys.readouterr() == ("from Python é\nfrom C\nno end of line", "a warning\n")
    until(lambda: all(text in "\n".join(pool.workers[0].logs()) for text in ("from C", "a warning")))


def test_prints_stream_while_the_call_runs(pool, capsys, tmp_path):
    gate = Gate(tmp_path)
    hold = gate.pass_through
    future = pool.submit(lambda: (print("step 1...", end=""), hold()))
    until(lambda: capsys.readouterr().out == "step 1...")
    gate.open()
    future.result()


def test_c_code_that_prints_much_while_it_holds_the_interpreter_does_not_hang(pool, capsys):
    pool.submit(lambda: ctypes.PyDLL(None).puts(b"x" * 500_000)).result()
    assert capsys.readouterr().out == "x" * 500_000 + "\n"


def test_a_scripts_functions_classes_and_globals_work_as_in_a_process_pool(program):
    script = """
    import dataclasses, enum, functools, os, sys

    model = None
    cache = {}
    rate = 1

    class Mode(enum.Enum):
        FAST = 1

    class Registry:
        tokenizer = None

    @dataclasses.dataclass
    class Score:
        value: int
        mode: Mode

        def scaled(self):
            return self.value * rate

    @functools.cache
    def weights():
        print("loading")
        return 1000

    def load(size):
        global model
        model = size * rate
        cache["extra"] = 20
        Registry.tokenizer = 300
        weights()

    def predict(registry):
        return Score((model + cache["extra"] + registry.tokenizer + weights()) * rate, Mode.FAST)

    with fleet.executor(1, initializer=load, initargs=[4]) as pool:
        first = pool.submit(predict, Registry()).result()
        rate = 2
        [second] = pool.map(predict, [Registry()])
    rate = 3
    print(first == Score(1324, Mode.FAST), second.value, second.scaled(), model, "ray" in sys.modules)
    """
    assert output_of(program(script)) == "loading\nTrue 2648 7944 None False\n"
