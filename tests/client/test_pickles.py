"""Ray pickles what tasks raise and return, so this release and the first open each other's pickles."""

import os
import pickle
import subprocess
import sys

import pytest

import rayfleet
from rigs import first_release

ERRORS = [
    "ActionTooLarge",
    "Conflict",
    "FleetError",
    "InvalidInput",
    "LimitExceeded",
    "NotFound",
    "Unauthorized",
    "Unavailable",
    "WaitTimeout",
]
PICKLING = """
import pickle, sys, rayfleet
from rayfleet.specs.errors import StoreError
view = {"id": "a", "state": "failed", "attempts": [{"attempt": 1}]}
values = {name: getattr(rayfleet, name)("why") for name in sys.argv[1:]}
values |= {"StoreError": StoreError("why"), "Result": rayfleet.Result(view)}
pickle.dump({name: pickle.dumps(value) for name, value in values.items()}, sys.stdout.buffer)
"""
CATCHING = """
import pickle, sys, rayfleet
for name, error in pickle.load(sys.stdin.buffer).items():
    print(type(error) is getattr(rayfleet, name), error)
"""


def in_the_first_release(program, *arguments, input=None):
    return subprocess.check_output(
        [sys.executable, "-c", program, *arguments],
        input=input,
        cwd=first_release.sources(),
        env=os.environ | {"PYTHONPATH": first_release.python_path()},
    )


@pytest.fixture(scope="module")
def pickles():
    return pickle.loads(in_the_first_release(PICKLING, *ERRORS))


@pytest.mark.parametrize(
    ("name", "caught_as"), [*((name, name) for name in ERRORS), ("StoreError", "Unavailable")]
)
def test_an_error_of_the_first_release_is_caught_by_its_class(pickles, name, caught_as):
    error = pickle.loads(pickles[name])

    assert isinstance(error, getattr(rayfleet, caught_as))
    assert (type(error).__name__, str(error)) == (name, "why")


def test_the_first_release_catches_an_error_of_this_one_by_its_class():
    errors = {name: getattr(rayfleet, name)("why") for name in ERRORS}

    caught = in_the_first_release(CATCHING, input=pickle.dumps(errors))

    assert caught.decode().splitlines() == ["True why"] * len(ERRORS)


def test_a_result_of_the_first_release_has_no_reason_code(pickles):
    result = pickle.loads(pickles["Result"])

    assert (result.id, result.state, result.reason_code) == ("a", "failed", None)
