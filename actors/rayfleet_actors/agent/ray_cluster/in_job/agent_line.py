"""Calls the node's agent, over the socket on which an attempt reports its progress."""

from __future__ import annotations

import json
import os
import socket
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from typing import Any

_PATIENCE = 20


class NoAnswer(Exception):
    """The agent or the scheduler is restarting, or has refused."""


def ask(path: str, request: object) -> Any:
    headers = {"Authorization": f"Bearer {os.environ['RAYFLEET_PROGRESS_TOKEN']}"}
    try:
        with closing(HTTPConnection("agent")) as connection:
            connection.sock = _connected(os.environ["RAYFLEET_PROGRESS_SOCKET"])
            connection.request("POST", path, json.dumps(request).encode(), headers)
            response = connection.getresponse()
            text = response.read().decode()
    except (OSError, HTTPException) as error:
        raise NoAnswer(f"the node's agent does not answer ({error})") from None
    if response.status != 200:
        raise NoAnswer(text)
    return json.loads(text)


def _connected(path: str) -> socket.socket:
    # Through a descriptor of its folder, since the path may be longer than a socket's address can be.
    folder = os.open(os.path.dirname(path), os.O_PATH)
    line = socket.socket(socket.AF_UNIX)
    try:
        line.settimeout(_PATIENCE)
        line.connect(f"/proc/self/fd/{folder}/{os.path.basename(path)}")
    except OSError:
        line.close()
        raise
    finally:
        os.close(folder)
    return line
