"""Runs the steps of `up` and `down` that must know the store, which `rayfleet_actors.ending` has."""

import json
import os
import shlex
import sys
from collections.abc import Iterable
from typing import Any

from rayfleet_provider.errors import CloudError
from rayfleet_provider.node.shell import NodeShell
from rayfleet_provider.node.streaming import Command, stream

MODULE = "rayfleet_actors.ending"
SILENCE_SECONDS = 120
_HERE_SECONDS = 3600


def command(*arguments: object) -> str:
    return shlex.join(["python", "-P", "-m", MODULE, *map(str, arguments)])


def run_on(shell: NodeShell, script: str, feed: Iterable[bytes] = ()) -> Any:
    """Run a script on the head, and give the JSON of its last line."""
    return _answer(shell.stream(script, silence=SILENCE_SECONDS, feed=feed))


def run_here(*arguments: str | os.PathLike[str]) -> Any:
    """Run a step on this machine. The provider may not import the code that reads a store."""
    words = [sys.executable, "-P", "-m", MODULE, *map(str, arguments)]
    return _answer(stream(Command(words, "this machine", {}), _HERE_SECONDS, ()))


def _answer(output: Iterable[bytes]) -> Any:
    last_line = b"".join(output).rstrip().rpartition(b"\n")[2]
    try:
        return json.loads(last_line)
    except ValueError:
        raise CloudError(f"the answer was {last_line[:200].decode(errors='replace')!r}") from None
