"""Finds the processes that Ray has started for a lease, and makes them a family like an action's.

Every release's `lease.options` has put the lease and its node in their variables. Once such a process bears
the lease's tag, it is measured and ended like any other attempt's, and so is all that it starts.
"""

import os
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from rayfleet_actors.agent.launchers.visitors import give_tag
from rayfleet_actors.agent.supervisor.family import birth_of

_YOUNG_SECONDS = 60.0  # a worker of Ray's gets its variables by an `exec`, some time after its start
# Only CUDA opens these: on most machines, on a Jetson, and in WSL. NVML does without them.
_CUDA_DEVICES = ("/dev/nvidia-uvm", "/dev/nvmap", "/dev/dxg")


class _Seen(NamedTuple):
    inode: int  # of its folder in /proc, which changes when its id is reused
    born_at: float  # in seconds since the boot
    action: str | None


class Claims:
    """Which action of this node each process says that it belongs to. All of this blocks."""

    def __init__(self, node_id: str) -> None:
        self._node_id = node_id
        self._seen: dict[int, _Seen] = {}

    def of(self, pid: int) -> str | None:
        try:
            variables = psutil.Process(pid).environ()
        except (psutil.Error, OSError):
            return None
        is_of_this_node = variables.get("RAYFLEET_NODE_ID") == self._node_id
        return variables.get("RAYFLEET_ACTION_ID") if is_of_this_node else None

    def scan(self) -> dict[int, str]:
        """Look at every process. An old one's variables are not read again."""
        now = time.clock_gettime(time.CLOCK_BOOTTIME)
        seen = {}
        with os.scandir("/proc") as entries:
            for entry in entries:
                if entry.name.isdigit():
                    seen[int(entry.name)] = self._look(int(entry.name), entry.inode(), now)
        self._seen = seen
        return {pid: each.action for pid, each in seen.items() if each.action}

    def _look(self, pid: int, inode: int, now: float) -> _Seen:
        earlier = self._seen.get(pid)
        if earlier is None or earlier.inode != inode:
            born_at = (birth_of(pid) or 0) / os.sysconf("SC_CLK_TCK")
            return _Seen(inode, born_at, self.of(pid))
        if earlier.action is None and now - earlier.born_at < _YOUNG_SECONDS:
            return earlier._replace(action=self.of(pid))
        return earlier


def enlist(pid: int, tag: int, cgroup: str | None, taken: Collection[int]) -> None:
    """Give a process and its descendants the tag and the cgroup, but for those that are `taken`."""
    _enlist_one(pid, tag, cgroup)  # first, so that a child that comes meanwhile inherits both
    with suppress(psutil.Error):
        for child in psutil.Process(pid).children(recursive=True):
            if child.pid not in taken:
                _enlist_one(child.pid, tag, cgroup)


def _enlist_one(pid: int, tag: int, cgroup: str | None) -> None:
    give_tag(pid, tag)
    if cgroup:
        move(pid, Path(cgroup))


def move(pid: int, cgroup: Path) -> None:
    with suppress(OSError):  # it may have ended
        (cgroup / "cgroup.procs").write_text(str(pid))


def with_cuda_open(pids: Iterable[int]) -> set[int]:
    """Select the processes that have started CUDA. That shows at once, and also where NVML lists none."""
    return {pid for pid in pids if any(target in _CUDA_DEVICES for target in _open_files(pid))}


def _open_files(pid: int) -> list[str]:
    targets = []
    with suppress(OSError):
        for number in os.listdir(f"/proc/{pid}/fd"):
            with suppress(OSError):
                targets.append(os.readlink(f"/proc/{pid}/fd/{number}"))
    return targets
