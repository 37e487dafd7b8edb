"""How an action tells the fleet of its progress. It needs only the standard library."""

import json
import math
import os
import socket
from contextlib import closing
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException
from typing import SupportsFloat, SupportsIndex

_MOST_MESSAGE = 1000
_PATIENCE = 2.0


def report(
    step: SupportsIndex | None = None,
    message: str | None = None,
    metrics: dict[str, SupportsFloat] | None = None,
    **more_metrics: SupportsFloat,
) -> bool:
    """Show a step, a message and metrics in `rayfleet show`. What is left out keeps its last value.

    Returns whether the node took it. Outside an action, or while the node's agent restarts, that is False;
    nothing is raised, as a report is never worth a run. A metric that is not finite is left out.
    """
    path = os.environ.get("RAYFLEET_PROGRESS_SOCKET")
    token = os.environ.get("RAYFLEET_PROGRESS_TOKEN")
    if not (path and token):
        return False
    numbers = {str(name): float(value) for name, value in ((metrics or {}) | more_metrics).items()}
    news: dict[str, object] = {"metrics": {name: n for name, n in numbers.items() if math.isfinite(n)}}
    if step is not None:
        news["step"] = int(step)
    if message is not None:
        news["message"] = str(message)[:_MOST_MESSAGE]
    try:
        with closing(_AgentConnection(path)) as connection:
            connection.request("POST", "/progress", json.dumps(news), {"Authorization": f"Bearer {token}"})
            with connection.getresponse() as response:
                return response.status == HTTPStatus.OK
    except (OSError, HTTPException, ValueError):  # the last is for a token that no header can carry
        return False


class _AgentConnection(HTTPConnection):
    """An HTTP connection to the agent's socket file."""

    def __init__(self, path: str) -> None:
        super().__init__("localhost")
        self._folder, self._name = os.path.split(path)

    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(_PATIENCE)
        folder = os.open(self._folder, os.O_RDONLY)  # the path itself may be too long for an address
        try:
            self.sock.connect(f"/proc/self/fd/{folder}/{self._name}")
        finally:
            os.close(folder)
