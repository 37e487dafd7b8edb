"""Finding and ending exactly one node's processes, on a machine that also runs others.

Every command on a node starts with its soft RLIMIT_LOCKS set to a number that stands for the node. Linux has
not enforced that limit since 2.4, it needs no privilege, and unlike a variable, a session or a parent it
survives `env -i`, `setsid` and double forks. A variable stands in where the limit cannot be set.
"""

import contextlib
import hashlib
import os
import sys
from collections.abc import Callable

import psutil
import tenacity

MARK_VARIABLE = "RAYFLEET_NODE_MARK"
_LOWEST_MARK = 2**56


def mark_of(cluster_name: str, node_id: str) -> int:
    digest = hashlib.sha256(f"{cluster_name}/{node_id}".encode()).digest()
    return _LOWEST_MARK + int.from_bytes(digest[:7])


def marking(mark: int) -> str:
    """Make the bash that marks the shell, and so all that it starts."""
    return f"ulimit -S -x {mark} 2>/dev/null; export {MARK_VARIABLE}={mark}; "


def bears(pid: int, mark: int) -> bool:
    """Tell whether a process is alive and has the mark."""
    try:
        process = psutil.Process(pid)
        limit = 0
        if sys.platform == "linux":
            limit = process.rlimit(psutil.RLIMIT_LOCKS)[0]
        has_limit = limit >= _LOWEST_MARK
        marked = limit == mark if has_limit else process.environ().get(MARK_VARIABLE) == str(mark)
        return marked and process.status() != psutil.STATUS_ZOMBIE
    except (psutil.Error, OSError):
        return False


def marked_processes(mark: int) -> list[psutil.Process]:
    """List the processes that bear the mark, but for this one and its ancestors."""
    spared = {os.getpid(), *(parent.pid for parent in psutil.Process().parents())}
    found = []
    for pid in psutil.pids():
        if pid not in spared and bears(pid, mark):
            with contextlib.suppress(psutil.Error):
                found.append(psutil.Process(pid))
    return found


def kill_all(find: Callable[[], list[psutil.Process]], timeout: float = 30) -> list[psutil.Process]:
    """Kill until none is found, since one may fork meanwhile. Returns those that would not die."""
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_result(bool),
        before_sleep=_kill_found,
        wait=tenacity.wait_fixed(0.02),
        stop=tenacity.stop_after_delay(timeout),
        retry_error_callback=_found,
    )
    return retrying(find)


def _found(search: tenacity.RetryCallState) -> list[psutil.Process]:
    assert search.outcome is not None
    found: list[psutil.Process] = search.outcome.result()
    return found


def _kill_found(search: tenacity.RetryCallState) -> None:
    for process in _found(search):
        with contextlib.suppress(psutil.Error):
            process.kill()
