"""A script's own classes and functions, in calls that pickle them again or start processes."""

import os
import subprocess
import sys
import textwrap

import pytest

from rigs.functions import output_of
from rigs.repository import write_files
from rigs.waiting import until

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_call_can_pickle_what_the_script_defines_and_give_it_to_processes(program, method):
    process = program(f"""
        import dataclasses, functools, multiprocessing, pickle

        @dataclasses.dataclass
        class Settings:
            rate: float

        def square(number):
            return number**2

        @functools.cache
        def cube(number):
            return number**3

        def in_processes(function):
            with multiprocessing.get_context("{method}").Pool(1) as processes:
                return processes.map(function, [2, 3])

        with fleet.executor(1) as pool:
            print(pickle.loads(pool.submit(pickle.dumps, Settings(0.1)).result()))
            print(pool.submit(lambda: in_processes(square)).result())
            print(*pool.map(in_processes, [square, cube]))
    """)

    assert output_of(process).splitlines() == ["Settings(rate=0.1)", "[4, 9]", "[4, 9] [8, 27]"]


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_fresh_process_finds_what_the_script_defines(program, method):
    process = program(f"""
        import dataclasses, multiprocessing, sys, threading
        from concurrent.futures import ProcessPoolExecutor

        FACTOR = 2
        offset = 0

        def processes(**options):
            return ProcessPoolExecutor(1, multiprocessing.get_context("{method}"), **options)

        @dataclasses.dataclass
        class Score:
            value: int

        def set_offset():
            global offset
            offset = 100

        def prepare():
            global kept, unpicklable
            unpicklable = threading.Lock()
            kept = processes(initializer=set_offset)
            kept.submit(Score, 0).result()

        def scale(score):
            return Score(score.value * FACTOR + offset)

        def in_a_new_one(function, *arguments):
            with processes() as new:
                return new.submit(function, *arguments).result()

        def folder():
            return sys.path[0]

        with fleet.executor(1, initializer=prepare) as pool:
            print(pool.submit(lambda: kept.submit(scale, Score(1)).result()).result())
            FACTOR = 3
            print(*pool.map(lambda score: in_a_new_one(scale, score), [Score(1)]))
            print(pool.submit(in_a_new_one, in_a_new_one, scale, Score(2)).result())
            print(pool.submit(in_a_new_one, folder).result())
    """)

    *scores, folder = output_of(process).splitlines()

    assert scores == ["Score(value=102)", "Score(value=3)", "Score(value=6)"]
    until(lambda: not os.path.exists(folder))


def test_a_name_stays_with_its_latest_definition_or_with_the_initializer(program):
    process = program("""
        class Model:
            version = 1

        old = Model()

        class Model:
            version = 2

        def predict():
            return "placeholder"

        def load():
            global predict
            predict = lambda: "loaded"

        with fleet.executor(1, initializer=load) as pool:
            print(*pool.submit(lambda given: (given.version, Model.version), old).result())
            print(pool.submit(predict).result(), pool.submit(lambda: predict()).result())
    """)

    assert output_of(process).splitlines() == ["1 2", "placeholder loaded"]


def test_an_instance_with_slots_travels_both_ways(program):
    process = program("""
        import dataclasses

        @dataclasses.dataclass(slots=True)
        class Score:
            value: float

        def make_its_own():
            class Local:
                __slots__ = ("value",)
            local = Local()
            local.value = 3
            return local

        with fleet.executor(1) as pool:
            print(pool.submit(lambda given: Score(given.value + 1), Score(1)).result())
            print(pool.submit(make_its_own).result().value)
    """)

    assert output_of(process).splitlines() == ["Score(value=2)", "3"]


def test_a_forked_child_that_leaves_the_call_does_not_answer_for_it(program):
    process = program("""
        import os, sys

        def fork(end):
            if os.fork() == 0:
                return end()
            return os.waitstatus_to_exitcode(os.wait()[1])

        with fleet.executor(1) as pool:
            print(*pool.map(fork, [lambda: sys.exit(3), lambda: "the child's", lambda: 1 / 0]))
    """)

    assert output_of(process) == "3 0 1\n"


def test_a_script_in_a_package_imports_relatively_and_is_not_run_again_by_spawn(rig, tmp_path):
    script = """
        import multiprocessing, rayfleet
        from concurrent.futures import ProcessPoolExecutor

        def work():
            from .maths import square
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as processes:
                return processes.submit(square, 3).result(), __file__

        __file__ = "/only/on/the/laptop.py"
        with rayfleet.connect().executor(1, code=".") as pool:
            print(*pool.submit(work).result())
    """
    files = {"app/run.py": textwrap.dedent(script), "app/maths.py": "def square(number): return number**2"}
    command = [sys.executable, "-m", "app.run"]
    options = {"cwd": write_files(tmp_path, files), "env": os.environ | rig.environment}

    process = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)

    assert process.stdout == "9 /only/on/the/laptop.py\n", process.stderr


def test_a_cached_function_that_is_the_initializer_keeps_its_cache(program):
    process = program("""
        import functools

        @functools.cache
        def model():
            print("loading")
            return 3

        with fleet.executor(1, initializer=model) as pool:
            print(*list(pool.map(lambda number: model() * number, [1, 2])))
    """)

    assert output_of(process).splitlines() == ["loading", "3 6"]
