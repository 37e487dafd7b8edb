"""What the first release pickled, as a Ray task on a node that still has it does, opens in this one."""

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


@pytest.fixture(scope="module")
def pickles():
    output = subprocess.check_output(
        [sys.executable, "-c", PICKLING, *ERRORS],
        cwd=first_release.sources(),
        env=os.environ | {"PYTHONPATH": first_release.python_path()},
    )
    return pickle.loads(output)


@pytest.mark.parametrize(
    ("name", "caught_as"), [*((name, name) for name in ERRORS), ("StoreError", "Unavailable")]
)
def test_an_error_of_the_first_release_is_caught_by_its_class(pickles, name, caught_as):
    error = pickle.loads(pickles[name])

    assert isinstance(error, getattr(rayfleet, caught_as))
    assert (type(error).__name__, str(error)) == (name, "why")


def test_a_result_of_the_first_release_has_no_reason_code(pickles):
    result = pickle.loads(pickles["Result"])

    assert (result.id, result.state, result.reason_code) == ("a", "failed", None)
