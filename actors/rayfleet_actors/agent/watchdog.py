"""Powers a rented machine off once it has had neither a head nor a live action for a set time.

python -m rayfleet_actors.agent.watchdog --head HOST:PORT --after SECONDS -- COMMAND...

With outputs that no head has taken, it waits RAYFLEET_KEEP_UNSAVED seconds if that is longer. It is a
variable, as the watchdog of an older release would refuse an option.
"""

import argparse
import fcntl
import os
import socket
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import tenacity

from rayfleet.errors import NewerFormat
from rayfleet.storage.files import state_folder
from rayfleet.storage.versions import Format
from rayfleet_actors.agent.supervisor.family import Families
from rayfleet_actors.agent.supervisor.faults import Faults
from rayfleet_actors.agent.supervisor.folders import NodeFolder, read_record, supervisor_pid
from rayfleet_actors.agent.workspace.workspaces import Workspace

_ORDERS = Format("watchdog's file")
_LONGEST_PAUSE = 15.0
_LOCK_TRIES = 40


def _reachable(head: str) -> bool:
    host, _, port = head.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
    except OSError:
        return False
    return True


def _busy(folder: NodeFolder) -> bool:
    with suppress(FileNotFoundError):
        families = Families(folder.mark, supervisor_pid(folder)).scan()
        if set().union(*families.values()) - Faults(folder).stuck:  # a stuck one is no reason to pay
            return True
    if os.path.exists(folder.used_docker):
        from rayfleet_actors.agent.launchers.containers.leftovers import any_running  # slow to import

        return any_running(folder)
    return False


def _has_unsaved_outputs(folder: NodeFolder) -> bool:
    """Tell whether an attempt has left outputs. Its end is recorded only once those are saved."""
    names = os.listdir(folder.attempts) if os.path.isdir(folder.attempts) else []
    for name in names:
        with suppress(OSError, KeyError, TypeError, AttributeError):
            record = read_record(folder.attempt(name))
            if record.get("ended"):
                continue
            if record["spec"].get("outputs") or os.listdir(Workspace(record["workspace"]).outputs):
                return True
    return False


def _patience(folder: NodeFolder, orders: dict[str, Any]) -> float:
    for_outputs = orders["keep_unsaved"] if _has_unsaved_outputs(folder) else 0
    return float(max(orders["after"], for_outputs))


def _address(text: str) -> str:
    host, _, port = text.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 65536):
        raise argparse.ArgumentTypeError("write it like 10.0.0.5:6379")
    return text


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--head", required=True, type=_address, metavar="HOST:PORT")
    parser.add_argument("--after", required=True, type=float, metavar="SECONDS")
    parser.add_argument("command", nargs="+")
    orders = vars(parser.parse_args(arguments))
    orders["keep_unsaved"] = float(os.environ.get("RAYFLEET_KEEP_UNSAVED") or 0)
    state = state_folder()
    # A node that is set up again may have a new head, of which the watchdog already there must hear.
    _ORDERS.write(state / "watchdog.json", orders)
    with open(state / "watchdog.lock", "w") as lock:
        try:
            _take(lock)
        except tenacity.RetryError:
            return
        _watch(state, orders)


@tenacity.retry(
    retry=tenacity.retry_if_exception_type(BlockingIOError),
    wait=tenacity.wait_fixed(0.05),
    stop=tenacity.stop_after_attempt(_LOCK_TRIES),
)
def _take(lock: IO[str]) -> None:
    """Become the node's one watchdog. It takes a few tries if the one before has just been killed."""
    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _watch(state: Path, orders: dict[str, Any]) -> None:
    needed_at = time.monotonic()
    while True:
        with suppress(NewerFormat, OSError, ValueError):  # the last orders that could be read stand
            orders = orders | _ORDERS.read(state / "watchdog.json")
        if _reachable(orders["head"]) or _busy(NodeFolder(state)):
            needed_at = time.monotonic()
        elif time.monotonic() - needed_at >= _patience(NodeFolder(state), orders):
            with suppress(OSError, subprocess.TimeoutExpired):
                if subprocess.run(orders["command"], timeout=300).returncode == 0:
                    return
        time.sleep(min(_LONGEST_PAUSE, max(0.05, orders["after"] / 10)))


if __name__ == "__main__":
    main()
