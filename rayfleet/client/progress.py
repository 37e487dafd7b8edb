"""How an action reports its progress and has its outputs saved. It needs only the standard library."""

import json
import os
import socket
import sys
import time
from contextlib import closing
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException
from typing import SupportsFloat, SupportsIndex

from rayfleet.errors import FleetError, WaitTimeout

_MOST_MESSAGE = 1000
_PATIENCE = 2.0
_RETRY_SECONDS = 0.2


def report(
    step: SupportsIndex | None = None,
    message: str | None = None,
    metrics: dict[str, SupportsFloat] | None = None,
    **more_metrics: SupportsFloat,
) -> bool:
    """Show a step, a message and metrics in `rayfleet show`. What is left out keeps its last value.

    Returns whether the node took it. Outside an action, or while the node's agent restarts, that is False;
    nothing is raised, as a report is never worth a run. A metric may be NaN or infinite.
    """
    path = os.environ.get("RAYFLEET_PROGRESS_SOCKET")
    token = os.environ.get("RAYFLEET_PROGRESS_TOKEN")
    if not (path and token):
        return False
    numbers = {str(name): float(value) for name, value in ((metrics or {}) | more_metrics).items()}
    news: dict[str, object] = {"metrics": numbers}
    if step is not None:
        news["step"] = int(step)
    if message is not None:
        news["message"] = str(message)[:_MOST_MESSAGE]
    try:
        with closing(AgentConnection(path, _PATIENCE)) as connection:
            connection.request("POST", "/progress", json.dumps(news), {"Authorization": f"Bearer {token}"})
            with connection.getresponse() as response:
                return response.status == HTTPStatus.OK
    except (OSError, HTTPException, ValueError):  # the last is for a token that no header can carry
        return False


def checkpoint(timeout: float | None = None) -> bool:
    """Save the action's outputs as they are now, and return True once they are safe.

    Call it when they are whole: with several ranks, after all have written their part. It waits while the
    node's agent or the scheduler restarts. Outside an action it does nothing, and returns False.
    Raises FleetError if they cannot be saved, and WaitTimeout after `timeout` seconds.
    """
    path = os.environ.get("RAYFLEET_PROGRESS_SOCKET")
    token = os.environ.get("RAYFLEET_PROGRESS_TOKEN")
    if not (path and token):
        return False
    if not os.path.isdir(os.path.dirname(path)):
        raise FleetError(f"The node's agent cannot be reached from here, as {path} is not there. Mount it.")
    deadline = None if timeout is None else time.monotonic() + timeout
    while True:
        patience = None if deadline is None else max(deadline - time.monotonic(), _RETRY_SECONDS)
        if _ask_for_checkpoint(path, token, patience):
            return True
        if deadline is not None and time.monotonic() >= deadline:
            raise WaitTimeout(f"The outputs were not saved within {timeout:g} seconds. The save goes on.")
        time.sleep(_RETRY_SECONDS)


def _ask_for_checkpoint(path: str, token: str, patience: float | None) -> bool:
    """Ask once. Returns False if the agent is away, leaves or takes too long."""
    try:
        with closing(AgentConnection(path, patience)) as connection:
            connection.request("POST", "/checkpoint", b"", {"Authorization": f"Bearer {token}"})
            with connection.getresponse() as response:
                status = response.status
                text = response.read().decode(errors="replace")
    except (PermissionError, ValueError) as error:
        raise FleetError(f"The node's agent cannot be asked to save the outputs: {error}.") from None
    except (OSError, HTTPException):
        return False
    if status == HTTPStatus.NOT_FOUND:
        raise FleetError("This node's rayfleet cannot save on request. Run `rayfleet up` to upgrade it.")
    if status == HTTPStatus.UNAUTHORIZED:
        raise FleetError("The outputs were not saved, as RAYFLEET_PROGRESS_TOKEN is not a live attempt's.")
    if status != HTTPStatus.OK:
        raise FleetError(text)
    return True


class AgentConnection(HTTPConnection):
    """An HTTP connection to the agent's socket file."""

    def __init__(self, path: str, patience: float | None) -> None:
        super().__init__("localhost")
        self._patience = patience
        self._folder, self._name = os.path.split(path)

    def connect(self) -> None:
        if sys.platform != "linux":
            raise PermissionError("only a process on the node can reach its agent")
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(self._patience)
        folder = os.open(self._folder, os.O_RDONLY)  # the path itself may be too long for an address
        try:
            self.sock.connect(f"/proc/self/fd/{folder}/{self._name}")
        finally:
            os.close(folder)
