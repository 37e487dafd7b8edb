"""An action on a worker of a real cluster drives the fleet."""

import sys

import pytest

pytestmark = pytest.mark.cluster

PROGRAM = """
import rayfleet
child = rayfleet.connect().submit("echo made > $RAYFLEET_OUTPUT_DIR/file", gpu_memory="1GiB")
print(child.wait().state, child.download("got")[0].read_text().strip())
"""


def test_an_action_on_a_worker_submits_another_and_fetches_its_outputs(shared_fleet, tmp_path):
    parent = shared_fleet.submit([sys.executable, "-c", PROGRAM], gpu_memory="1GiB", workdir=str(tmp_path))

    assert parent.wait(300).state == "succeeded", parent.why()
    assert list(parent.logs()) == ["succeeded made"]
