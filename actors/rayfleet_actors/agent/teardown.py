"""Ends this node's actions, containers and supervisor: `python -m rayfleet_actors.agent.teardown`."""

import os
import signal
import sys
import time
from pathlib import Path

from rayfleet.storage.files import state_folder
from rayfleet_actors.agent.limiter.driver_cgroups import cgroups_of_node
from rayfleet_actors.agent.supervisor.family import Families, signal_all
from rayfleet_actors.agent.supervisor.folders import NodeFolder, supervisor_pid

_PATIENCE = 20


def _kill_all(folder: NodeFolder, families: Families) -> list[int]:
    """Kill processes until none is left, and return those that do not end."""
    deadline = time.monotonic() + _PATIENCE
    while True:
        # The supervisor goes first, so that a later agent finds the attempts lost, and not failed.
        supervisor = supervisor_pid(folder)
        pids = [supervisor] if supervisor else []
        for family in families.scan().values():
            pids += family
        refused = signal_all(pids, signal.SIGKILL)
        if refused == pids or time.monotonic() > deadline:
            return pids
        time.sleep(0.01)


def teardown(state: Path) -> list[str]:
    """End all that runs for the node with this state folder. Returns what could not be ended."""
    folder = NodeFolder(state)
    try:
        families = Families(folder.mark, supervisor_pid(folder))
    except FileNotFoundError:
        return []  # no agent has run here
    problems = [f"process {pid} does not end" for pid in _kill_all(folder, families)]
    if os.path.exists(folder.used_docker):
        from rayfleet_actors.agent.launchers.containers.leftovers import remove_everything  # slow to import

        problems += remove_everything(folder)
    if cgroups_of_node(folder.mark):
        from rayfleet_actors.agent.limiter.driver import lift_all  # slow to import

        lift_all(folder.mark)
    # The watchdog need not load these.
    from rayfleet_actors.agent.ray_cluster.temp import remove_links
    from rayfleet_actors.agent.workspace.workspaces import leave_machine

    remove_links(folder)
    leave_machine(folder)
    return problems


if __name__ == "__main__":
    sys.exit("\n".join(teardown(state_folder())) or None)
