"""Finds every process that an attempt started, without root or cgroups.

A process can leave its group, its session, its parent and its environment behind, but it keeps its resource
limits. So each attempt gets a value of its own for the limit on real-time scheduling, as a tag; at over a
hundred thousand years it limits nothing. A process that resets its limits is still known by its parent.
"""

import hashlib
import os
import resource
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

# Some desktops cap the first; Linux does not enforce the second.
_CARRIERS = (resource.RLIMIT_RTTIME, resource.RLIMIT_RSS)
TAG_LIMIT = _CARRIERS[resource.getrlimit(_CARRIERS[0])[1] != resource.RLIM_INFINITY]
_ATTEMPT_BITS = 34


def node_prefix(mark: str) -> int:
    return 1 << 28 | int(mark[:7], 16)


def tag_of(mark: str, attempt: str) -> int:
    digest = int.from_bytes(hashlib.blake2s(attempt.encode(), digest_size=8).digest())
    return node_prefix(mark) << _ATTEMPT_BITS | digest % (1 << _ATTEMPT_BITS)


class _Stat(NamedTuple):
    parent: int
    dead: bool


def _stat(pid: int) -> _Stat | None:
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            fields = file.read(1024).rpartition(b")")[2].split()
        return _Stat(int(fields[1]), fields[0] in b"ZX" and int(fields[17]) <= 1)
    except (OSError, IndexError):
        return None


def _limits(pid: int) -> list[int] | None:
    """None for another user's process."""
    try:
        return [resource.prlimit(pid, kind)[0] for kind in _CARRIERS]
    except PermissionError:
        return None
    except OSError:
        return []


def _published_limits(pid: int) -> list[int]:
    """Slower, but also of a process that became another user's, as by sudo."""
    with suppress(OSError), open(f"/proc/{pid}/limits") as file:
        values = [line.split()[3] for line in file if line.startswith(("Max realtime t", "Max resident"))]
        return [int(value) for value in values if value.isdigit()]
    return []


class _Seen(NamedTuple):
    inode: int  # of its folder in /proc, which changes when its id is reused
    tag: int
    ours: bool  # this user's


class Families:
    def __init__(self, mark: str, supervisor: int | None = None) -> None:
        self._prefix = node_prefix(mark)
        self.supervisor = supervisor  # it wears each tag for a moment, to hand it down
        self._seen: dict[int, _Seen] = {}

    def scan(self) -> dict[int, list[int]]:
        """The living processes of this node's attempts, by tag."""
        before, me = self._seen, os.getpid()
        now: dict[int, _Seen] = {}
        families: dict[int, list[int]] = {}
        with os.scandir("/proc") as entries:
            for entry in entries:
                if not entry.name.isdigit() or (pid := int(entry.name)) == self.supervisor:
                    continue
                seen = before.get(pid)
                if seen is None or seen.inode != entry.inode():
                    seen = _Seen(entry.inode(), self._inherited_tag(pid, now), _limits(pid) is not None)
                elif seen.ours and not seen.tag and (tag := self._tag_among(_limits(pid))):
                    seen = seen._replace(tag=tag)  # a command beside an attempt tags itself once it runs
                now[pid] = seen
                # The supervisor's dead children count until it reaps them: one may have forked during
                # this scan. Others' may never be reaped, as under a container's first process.
                stat = _stat(pid) if seen.tag else None
                if stat and (not stat.dead or stat.parent == me == self.supervisor):
                    families.setdefault(seen.tag, []).append(pid)
        self._seen = now
        return families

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
            pid = stat.parent if (stat := _stat(pid)) else 0
        return 0


def groups_of(pids: Iterable[int]) -> set[int]:
    """An attempt begins in a session of its own, so these hold nobody else."""
    groups = set()
    for pid in pids:
        with suppress(ProcessLookupError):
            groups.add(os.getpgid(pid))
    return groups - {0, 1, os.getpgrp()}


def signal_all(pids: Iterable[int], number: int) -> list[int]:
    """Returns those that we are not allowed to signal."""
    refused = []
    for pid in pids:
        try:
            os.kill(pid, number)
        except ProcessLookupError:
            pass
        except PermissionError:
            refused.append(pid)
    return refused
