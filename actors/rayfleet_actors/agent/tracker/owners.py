"""Whose each process is. An attempt is charged for exactly what would be ended with it.

That is its family, as `supervisor.family` finds it, and whatever is in the cgroup of one of its containers.
"""

from collections.abc import Iterable, Mapping, Sequence

import psutil

from rayfleet_actors.agent.supervisor.family import Families
from rayfleet_actors.agent.tracker.cgroups import Cgroups
from rayfleet_actors.agent.tracker.model import Watch
from rayfleet_actors.protocol.messages import AttemptKey

Members = dict[AttemptKey, list[int]]


class Owners:
    def __init__(self, families: Families | None, cgroups: Cgroups) -> None:
        self._families = families
        self._cgroups = cgroups
        self._hidden: Mapping[str, AttemptKey] = {}
        self._in_hidden: dict[int, AttemptKey | None] = {}  # so each process's cgroup is read only once

    def members(self, watches: Sequence[Watch], hidden: Mapping[str, AttemptKey]) -> Members:
        """List the processes to measure one by one: families, and containers whose cgroup is `hidden`."""
        tags = {watch.key: watch.tag for watch in watches if watch.tag}
        # The CPU time of a dead process is its own until its parent has reaped it.
        families = self._families.scan(with_dead=True) if tags and self._families else {}
        members = {key: families.get(tag, []) for key, tag in tags.items()}
        for pid, key in self._scan_hidden(hidden).items():
            if key:
                members.setdefault(key, []).append(pid)
        return members

    def of(
        self, pids: Iterable[int], watches: Sequence[Watch], members: Members
    ) -> dict[int, AttemptKey | None]:
        """Name the owner of each process. None marks a stranger's; one that cannot be seen is left out."""
        known = {pid: key for key, family in members.items() for pid in family}
        containers = {container.id: watch.key for watch in watches for container in watch.containers}
        owners: dict[int, AttemptKey | None] = {}
        for pid in pids:
            if pid in known:
                owners[pid] = known[pid]
            elif membership := self._cgroups.membership(pid):
                owners[pid] = _owner_by_cgroup(membership, containers)
        return owners

    def _scan_hidden(self, hidden: Mapping[str, AttemptKey]) -> dict[int, AttemptKey | None]:
        before = self._in_hidden if hidden == self._hidden else {}
        self._hidden = hidden
        self._in_hidden = {}
        for pid in psutil.pids() if hidden else ():
            if pid in before:
                self._in_hidden[pid] = before[pid]
            else:
                self._in_hidden[pid] = _owner_by_cgroup(self._cgroups.membership(pid), hidden)
        return self._in_hidden


def _owner_by_cgroup(membership: str, containers: Mapping[str, AttemptKey]) -> AttemptKey | None:
    return next((key for container, key in containers.items() if container in membership), None)
