"""Finds every process that an attempt started, without root or cgroups. It serves killing and measuring.

A process can leave its group, its session, its parent and its environment behind, but it keeps its resource
limits. So each attempt gets a value of its own for the limit on real-time scheduling, as a tag; at over a
hundred thousand years it limits nothing. A process that resets its limits is still known by its parent.
"""

import hashlib
import os
import resource
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

# Some desktops cap the first; Linux does not enforce the second.
_CARRIERS = (resource.RLIMIT_RTTIME, resource.RLIMIT_RSS)
_REAL_TIME_IS_CAPPED = resource.getrlimit(resource.RLIMIT_RTTIME)[1] != resource.RLIM_INFINITY
TAG_LIMIT = resource.RLIMIT_RSS if _REAL_TIME_IS_CAPPED else resource.RLIMIT_RTTIME
_ATTEMPT_BITS = 34


def node_prefix(mark: str) -> int:
    return 1 << 28 | int(mark[:7], 16)


def tag_of(mark: str, attempt: str) -> int:
    """Return an attempt's tag. Processes outlive upgrades with it, so the formula must never change."""
    digest = int.from_bytes(hashlib.blake2s(attempt.encode(), digest_size=8).digest())
    return node_prefix(mark) << _ATTEMPT_BITS | digest % (1 << _ATTEMPT_BITS)


class _Stat(NamedTuple):
    parent: int
    dead: bool
    birth: int


def _stat(pid: int) -> _Stat | None:
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            fields = file.read(1024).rpartition(b")")[2].split()
        state = fields[0]
        threads = int(fields[17])  # a process whose first thread has ended looks like a zombie too
        return _Stat(parent=int(fields[1]), dead=state in b"ZX" and threads <= 1, birth=int(fields[19]))
    except (OSError, IndexError):
        return None


def birth_of(pid: int) -> int | None:
    """Give the tick of the boot at which a process began, or None if it does not live."""
    stat = _stat(pid)
    return stat.birth if stat and not stat.dead else None


def _limits(pid: int) -> list[int] | None:
    """Read the limits that may carry a tag. Returns None for another user's process."""
    try:
        return [resource.prlimit(pid, kind)[0] for kind in _CARRIERS]
    except PermissionError:
        return None
    except OSError:
        return []


def _published_limits(pid: int) -> list[int]:
    """Read the same from /proc. That is slower, but works after a process has changed user, as by sudo."""
    with suppress(OSError), open(f"/proc/{pid}/limits") as file:
        values = [line.split()[3] for line in file if line.startswith(("Max realtime t", "Max resident"))]
        return [int(value) for value in values if value.isdigit()]
    return []


class _Seen(NamedTuple):
    inode: int  # of its folder in /proc, which changes when its id is reused
    tag: int
    ours: bool  # this user's
    at: float  # when it was first seen, by the monotonic clock


class Families:
    """The processes of one node's attempts. Once a process is known as an attempt's, it stays so."""

    def __init__(self, mark: str, supervisor: int | None = None) -> None:
        self._prefix = node_prefix(mark)
        self.supervisor = supervisor  # it wears each tag for a moment, to hand it down
        self._seen: dict[int, _Seen] = {}

    def scan(self, *, with_dead: bool = False, since: float = 0.0) -> dict[int, list[int]]:
        """List the living processes by tag. `with_dead` adds those that their parent has yet to reap.

        A caller that needs only the attempts begun `since` a monotonic time is spared the older processes.
        """
        before = self._seen
        now: dict[int, _Seen] = {}
        families: dict[int, list[int]] = {}
        with os.scandir("/proc") as entries:
            for entry in entries:
                if not entry.name.isdigit():
                    continue
                pid = int(entry.name)
                if pid == self.supervisor:
                    continue
                seen = now[pid] = self._identify(pid, entry.inode(), before.get(pid), now, since)
                if seen.tag and (with_dead or self._is_alive(pid)):
                    families.setdefault(seen.tag, []).append(pid)
        self._seen = now
        return families

    def _identify(
        self, pid: int, inode: int, earlier: _Seen | None, others: dict[int, _Seen], since: float
    ) -> _Seen:
        if earlier is None or earlier.inode != inode:
            return _Seen(inode, self._inherited_tag(pid, others), _limits(pid) is not None, time.monotonic())
        if earlier.tag or not earlier.ours or earlier.at < since:
            return earlier
        tag = self._tag_among(_limits(pid))  # a command beside an attempt tags itself once it runs
        return earlier._replace(tag=tag) if tag else earlier

    def _is_alive(self, pid: int) -> bool:
        stat = _stat(pid)
        if stat is None:
            return False
        # The supervisor's dead children count until it reaps them: one may have forked during this scan.
        # Others' may never be reaped, as under a container's first process.
        return not stat.dead or stat.parent == self.supervisor == os.getpid()

    def _tag_among(self, limits: list[int] | None) -> int:
        for limit in limits or ():
            if limit >> _ATTEMPT_BITS == self._prefix:
                return limit
        return 0

    def _inherited_tag(self, pid: int, seen: dict[int, _Seen]) -> int:
        while pid and pid != self.supervisor:
            if pid in seen:
                return seen[pid].tag
            if tag := self._tag_among(_limits(pid) or _published_limits(pid)):
                return tag
            stat = _stat(pid)
            pid = stat.parent if stat else 0
        return 0


def signal_all(pids: Iterable[int], number: int) -> list[int]:
    """Signal each process that is still there. Returns those that we are not allowed to signal."""
    refused = []
    for pid in pids:
        try:
            os.kill(pid, number)
        except ProcessLookupError:
            pass
        except PermissionError:
            refused.append(pid)
    return refused
