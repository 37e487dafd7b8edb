"""Carries an SSH client's bytes to the server in an action's agent, and back."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress

from rayfleet.client.action import Action
from rayfleet.client.older_heads import WITH_TERMINALS, require_newer_head
from rayfleet.client.streams import Stream
from rayfleet.errors import Conflict, InvalidInput, NotFound, Unavailable
from rayfleet.protocol.views import ENDED_STATES

_MOST_AHEAD_BYTES = 2**21


def check_open_to_ssh(action: Action) -> None:
    """Say in plain words why ssh would fail, which itself says only that the connection was closed."""
    require_newer_head(action._session, "SSH", WITH_TERMINALS)
    view = action.view
    id = view["id"]
    if view["state"] in ENDED_STATES:
        raise Conflict(f"Action {id} has ended ({view['state']}). To run it again: rayfleet restart {id}")
    if view["state"] != "running":
        reason = f": {view['reason']}" if view["reason"] else ""
        raise Conflict(
            f"Action {id} is {view['state']}{reason}. First run: rayfleet wait {id} --until running"
        )


def carry_ssh(
    action: Action, source: int, write: Callable[[bytes], object], say: Callable[[bytes], object]
) -> int:
    """Pass on what is read from a descriptor, until either side ends. `say` gets why the far side did."""
    stream = _open(action)
    stream.feed(_ReadAhead(source).take)
    code = None
    with suppress(NotFound, Unavailable):
        code = stream.receive(write, say)
    if code is None:
        raise Unavailable(
            f"The connection to {action.id} was cut off, by the network or by a restart of the scheduler "
            "or the node's agent. Connect again."
        )
    return code


def _open(action: Action) -> Stream:
    try:
        return Stream(action._session, action._path, {"ssh": True})
    except InvalidInput:  # an older agent passes over the field, and then misses a command or a port
        raise Conflict(
            f"The node of {action.id} runs a rayfleet that is too old for SSH. Use `rayfleet exec`, "
            f"or move the action to a newer node with: rayfleet restart {action.id}"
        ) from None


class _ReadAhead:
    """Reads on while a request is under way, or each round trip would carry only what a pipe holds."""

    def __init__(self, source: int) -> None:
        self._source = source
        self._unsent = bytearray()
        self._has_ended = False
        self._changed = threading.Condition()
        threading.Thread(target=self._read_all, daemon=True).start()

    def take(self, _usual_size: int) -> bytes:
        """Wait for input, and give all that there is. It is empty at the end."""
        with self._changed:
            self._changed.wait_for(lambda: self._unsent or self._has_ended)
            data = bytes(self._unsent)
            self._unsent.clear()
            self._changed.notify_all()
        return data

    def _read_all(self) -> None:
        while not self._has_ended:
            try:
                data = os.read(self._source, _MOST_AHEAD_BYTES // 8)
            except OSError:
                data = b""
            with self._changed:
                self._unsent += data
                self._has_ended = not data
                self._changed.notify_all()
                self._changed.wait_for(lambda: len(self._unsent) < _MOST_AHEAD_BYTES)
