"""An in-process fleet for actions that have `ray`, in which only the action's own Ray is real."""

import io
from contextlib import contextmanager

from rayfleet.protocol.catalog import CardOffer, NodeType
from rayfleet.protocol.views import ENDED_STATES
from rigs.fleet import InProcessFleet
from rigs.sdk import _connected
from rigs.waiting import until

PATIENCE = 150


@contextmanager
def fleet_with_two_cards(folder, *, simulated=True, **settings):
    """A head with two 16 GiB cards, which runs everything. Cards that are not simulated are NVML's."""
    cards = (CardOffer("T4", 16384),) * 2
    head = NodeType("head", 16, 32768, cards, price=0.0, head=True, simulated=simulated)
    # This machine's own load must not keep actions waiting.
    settings = {"memory_threshold": 1, "disk_threshold": 1, **settings}
    with _connected(InProcessFleet(folder, [head], settings, max_workers=0)) as rig:
        yield rig


def log_of(action):
    return "\n".join(action.logs())


def while_it_runs(action, condition, what):
    """Wait for a condition, and fail with the action's log if that ends first or time runs out."""

    def met():
        view = action.view
        value = condition()
        assert value or view["state"] not in ENDED_STATES, view["reason"]
        return value

    try:
        return until(met, what, timeout=PATIENCE, every=0.2)
    except AssertionError as failure:
        failure.add_note(log_of(action))
        raise


def printed(action, text):
    while_it_runs(action, lambda: text in log_of(action), f"{text!r} in the log")


def succeeded(action):
    """Wait for its end, and give its log."""
    while_it_runs(action, lambda: action.view["state"] == "succeeded", "its success")
    return log_of(action)


def live_workers(action):
    return [part for part in action.view["parts"] if part["state"] not in ENDED_STATES]


def beside(action, *command):
    """Run a command by `exec`, and give what it printed."""
    output, errors = io.BytesIO(), io.BytesIO()
    code = action.exec(command, stdin=io.BytesIO(), stdout=output, stderr=errors)
    assert code == 0, errors.getvalue().decode()
    return output.getvalue().decode().strip()
