"""Ends this node's actions, containers and supervisor: `python -m rayfleet_actors.agent.teardown`."""

import fcntl
import os
import shutil
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

from rayfleet.storage.files import state_folder
from rayfleet_actors.agent.supervisor.family import Families, signal_all
from rayfleet_actors.agent.supervisor.folders import NodeFolder

_PATIENCE = 20


def supervisor_pid(folder: NodeFolder) -> int | None:
    """The number in the file is believed only while the file is locked."""
    with suppress(FileNotFoundError, ValueError), open(folder.supervisor_lock) as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return int(lock.read())
    return None


def teardown(state: Path) -> list[str]:
    """Returns what could not be ended."""
    folder, problems = NodeFolder(state), []
    try:
        families = Families(folder.mark, supervisor_pid(folder))
    except FileNotFoundError:
        return []  # no agent has run here
    deadline = time.monotonic() + _PATIENCE
    # The supervisor goes first, so that a later agent finds the attempts lost, and not failed.
    while True:
        pids = [*filter(None, [supervisor_pid(folder)])]
        pids += [pid for family in families.scan().values() for pid in family]
        if signal_all(pids, signal.SIGKILL) == pids or time.monotonic() > deadline:
            problems += [f"process {pid} does not end" for pid in pids]
            break
        time.sleep(0.01)
    if os.path.exists(folder.used_docker):
        from rayfleet_actors.agent.launchers.containers.leftovers import remove_everything  # slow to import

        problems += remove_everything(folder)
    for link in Path(folder.other_disks).glob("*"):
        shutil.rmtree(link.readlink(), ignore_errors=True)
        link.unlink()
    return problems


if __name__ == "__main__":
    sys.exit("\n".join(teardown(state_folder())) or None)
