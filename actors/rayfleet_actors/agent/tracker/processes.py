"""Which attempt each process belongs to, and what those processes use."""

import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import psutil

from rayfleet_actors.agent.tracker.model import Watch
from rayfleet_actors.protocol.messages import AttemptKey

_SHARED_EVERY = 10.0  # seconds; finding a process's shared pages walks all of its page tables


@dataclass
class _Process:
    handle: psutil.Process
    parent: int
    session: int
    marked: AttemptKey | None  # what its environment says
    owner: AttemptKey | None = None
    shared_bytes: int = 0  # the part of its resident memory that is charged to others
    shared_at: float | None = None


class Processes:
    """A process is looked at once, when it appears; only the attempts' own are read again."""

    def __init__(self, node_id: str) -> None:
        self._node_id = node_id
        self._table: dict[int, _Process] = {}
        self._members: dict[AttemptKey, list[_Process]] = {}

    def refresh(self, watches: Sequence[Watch]) -> None:
        roots = {watch.pid: watch.key for watch in watches if watch.pid}
        pids = set(psutil.pids()) if roots else set()
        self._table = {
            pid: known
            for pid, known in self._table.items()
            if pid in pids and (known.owner is None or known.handle.is_running())  # a pid can be reused
        }
        for pid in pids - self._table.keys():
            with suppress(psutil.Error, OSError):
                self._table[pid] = self._look_at(pid)

        watched = set(roots.values())
        children, found = defaultdict(list), []
        for pid, process in self._table.items():
            children[process.parent].append(process)
            # An orphan has lost its parent, but seldom also its session and its environment.
            signs = (roots.get(pid), process.owner, roots.get(process.session), process.marked)
            process.owner = next((key for key in signs if key in watched), None)
            if process.owner:
                found.append(process)
        self._members = defaultdict(list)
        for process in found:  # grows as descendants are found
            assert process.owner
            self._members[process.owner].append(process)
            for child in children[process.handle.pid]:
                if child.owner is None:
                    child.owner = process.owner
                    found.append(child)

    def owner(self, pid: int) -> AttemptKey | None:
        return self._table[pid].owner if pid in self._table else None

    def measure(self, key: AttemptKey, now: float) -> tuple[float, int] | None:
        """CPU seconds so far, with those of children that have ended, and bytes of memory."""
        members = self._members.get(key, [])
        readings = []
        for process in members:
            with suppress(psutil.Error), process.handle.oneshot():
                times, resident = process.handle.cpu_times(), process.handle.memory_info().rss
                # Forked workers share most of their pages, which must count once.
                if len(members) > 1:
                    resident = max(0, resident - self._shared(process, now))
                seconds = times.user + times.system + times.children_user + times.children_system
                readings.append((seconds, resident))
        return (sum(cpu for cpu, _ in readings), sum(size for _, size in readings)) if readings else None

    def _shared(self, process: _Process, now: float) -> int:
        if process.shared_at is None or now - process.shared_at >= _SHARED_EVERY:
            process.shared_at = now
            with suppress(psutil.AccessDenied):
                memory = process.handle.memory_full_info()
                process.shared_bytes = max(0, memory.rss - memory.pss)
        return process.shared_bytes

    def _look_at(self, pid: int) -> _Process:
        handle, marked = psutil.Process(pid), None
        with suppress(psutil.Error, KeyError, ValueError):
            env = handle.environ()
            if env["RAYFLEET_NODE_ID"] == self._node_id:
                marked = AttemptKey(env["RAYFLEET_ACTION_ID"], int(env["RAYFLEET_ATTEMPT"]))
        return _Process(handle, handle.ppid(), os.getsid(pid), marked)
