"""Finding and ending exactly one node's processes, on a machine that also runs others.

Every command on a node starts with its soft RLIMIT_LOCKS set to a number that stands for the node. Linux has
not enforced that limit since 2.4, it needs no privilege, and unlike a variable, a session or a parent it
survives `env -i`, `setsid` and double forks. A variable stands in where the limit cannot be set.
"""

import contextlib
import hashlib
import os
import time
from collections.abc import Callable

import psutil

MARK_VARIABLE = "RAYFLEET_NODE_MARK"
_LOWEST_MARK = 2**56


def mark_of(cluster_name: str, node_id: str) -> int:
    digest = hashlib.sha256(f"{cluster_name}/{node_id}".encode()).digest()
    return _LOWEST_MARK + int.from_bytes(digest[:7])


def marking(mark: int) -> str:
    """Bash that marks the shell, and so all that it starts."""
    return f"ulimit -S -x {mark} 2>/dev/null; export {MARK_VARIABLE}={mark}; "


def bears(pid: int, mark: int) -> bool:
    try:
        process = psutil.Process(pid)
        limit = process.rlimit(psutil.RLIMIT_LOCKS)[0]
        marked = limit == mark if limit >= _LOWEST_MARK else process.environ().get(MARK_VARIABLE) == str(mark)
        return marked and process.status() != psutil.STATUS_ZOMBIE
    except (psutil.Error, OSError):
        return False


def marked_processes(mark: int) -> list[psutil.Process]:
    """Without this process and its ancestors."""
    spared = {os.getpid(), *(parent.pid for parent in psutil.Process().parents())}
    found = []
    for pid in psutil.pids():
        if pid not in spared and bears(pid, mark):
            with contextlib.suppress(psutil.Error):
                found.append(psutil.Process(pid))
    return found


def kill_all(find: Callable[[], list[psutil.Process]], timeout: float = 30) -> list[psutil.Process]:
    """Kill until none is found, since one may fork meanwhile. Returns those that would not die."""
    deadline = time.monotonic() + timeout
    while (found := find()) and time.monotonic() < deadline:
        for process in found:
            with contextlib.suppress(psutil.Error):
                process.kill()
        time.sleep(0.02)
    return found
