"""How an action tells the fleet of its progress. It needs only the standard library."""

import json
import math
import os
import socket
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
    body = json.dumps(news)
    head = f"POST /progress HTTP/1.1\r\nAuthorization: Bearer {token}\r\nContent-Length: {len(body)}"
    try:
        return _send(path, f"{head}\r\n\r\n{body}".encode()).startswith(b"HTTP/1.1 200")
    except OSError:
        return False


def _send(path: str, request: bytes) -> bytes:
    folder = os.open(os.path.dirname(path), os.O_RDONLY)  # the path itself may be too long for an address
    try:
        with socket.socket(socket.AF_UNIX) as line:
            line.settimeout(_PATIENCE)
            line.connect(f"/proc/self/fd/{folder}/{os.path.basename(path)}")
            line.sendall(request)
            return line.recv(4096)
    finally:
        os.close(folder)
