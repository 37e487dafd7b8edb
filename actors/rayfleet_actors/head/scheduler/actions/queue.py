"""Decides when a pending action may be planned: its dependencies, its group, its pause and its size."""

from collections import defaultdict
from dataclasses import replace

from rayfleet.planning.model import Need, Request
from rayfleet.planning.needs import need_of
from rayfleet.planning.placement import sizing
from rayfleet.specs.action import DEFAULT_PROJECT, ActionSpec
from rayfleet.specs.units import format_seconds
from rayfleet_actors.head.scheduler.books import Books
from rayfleet_actors.head.store.records import Action


def request_for(action: Action, spec: ActionSpec, need: Need) -> Request:
    project = spec.project or DEFAULT_PROJECT
    return Request(
        action.id, need, action.submitted_at, project, spec.priority, spec.preemptible, action.group_id
    )


class Queue:
    def __init__(self, books: Books) -> None:
        self._books = books
        self._peaks = books.store.shelf("peaks")
        self._admitted: set[str] = set()
        self._blockers: dict[str, list[str]] = {}
        self._dependents: dict[str, dict[str, Action]] = defaultdict(dict)
        self._resting: dict[str, Action] = {}
        self._learning: dict[str, dict[str, Action]] = defaultdict(dict)  # `auto` actions, by profile
        self.planned: dict[str, Need] = {}  # those in the planner's queue
        self.pinned: dict[str, str] = {}  # the one node that an action asks for
        self.for_pools: dict[str, Action] = {}

    def admit(self, action: Action) -> Action | None:
        """Take in a pending action, unless it depends on one that has ended badly, which is returned."""
        dependencies = [found for id in action.after if (found := self._books.find(id))]
        for dependency in dependencies:
            if dependency.state in ("failed", "stopped"):
                return dependency
        for dependency in dependencies:
            if dependency.state != "succeeded":
                self._blockers.setdefault(action.id, []).append(dependency.id)
                self._dependents[dependency.id][action.id] = action
        if action.not_before > self._books.now():
            self._resting[action.id] = action
        self._admitted.add(action.id)
        self._offer(action)
        return None

    def withdraw(self, action: Action) -> None:
        """Its group leaves the planner's queue with it, so that no part of it starts."""
        if action.id in self.planned:
            for member in self._books.members(action):
                self._books.planner.withdraw(member.id)
                self.planned.pop(member.id, None)
        self.forget(action)

    def forget(self, action: Action) -> None:
        self._admitted.discard(action.id)
        self.planned.pop(action.id, None)
        self.for_pools.pop(action.id, None)
        self.pinned.pop(action.id, None)
        self._resting.pop(action.id, None)
        for blocker in self._blockers.pop(action.id, ()):
            self._dependents.get(blocker, {}).pop(action.id, None)
        if self._learning and (profile := action.spec.sizing_profile) in self._learning:
            self._learning[profile].pop(action.id, None)
            if not self._learning[profile]:
                del self._learning[profile]

    def after_end(self, ended: Action) -> list[Action]:
        """Let its dependents go on if it succeeded. Otherwise they are returned, to be stopped."""
        dependents = list(self._dependents.pop(ended.id, {}).values())
        if ended.state != "succeeded":
            return dependents
        for action in dependents:
            self._blockers[action.id].remove(ended.id)
            self._offer(action)
        return []

    def wake(self) -> None:
        now = self._books.now()
        for action in [action for action in self._resting.values() if action.not_before <= now]:
            del self._resting[action.id]
            self._offer(action)

    def why(self, action: Action) -> str:
        now = self._books.now()
        if action.id in self.planned:
            return self._books.planner.why(action.id, now)
        if blockers := self._blockers.get(action.id):
            more = f" and {len(blockers) - 3} more" if len(blockers) > 3 else ""
            return f"Waiting for {', '.join(blockers[:3])}{more} to succeed."
        if action.id in self._resting:
            pause = format_seconds(max(round(action.not_before - now), 1))
            return f"Trying again in {pause}, after {action.reason}."
        return f"Waiting for the rest of group {action.spec.group!r} to be ready."

    def need(self, action: Action, spec: ActionSpec) -> Need:
        if spec.gpu_memory != "auto":
            return need_of(spec)
        peaks = self._peaks.get(spec.sizing_profile or "") or []
        size = action.grown_mib or sizing.auto_size(peaks, spec.gpu_memory_guess, self.largest_slice(spec))
        return need_of(spec, size)

    def largest_slice(self, spec: ActionSpec) -> int | None:
        return self._books.planner.largest_slice(replace(need_of(spec, 1), gpu_mib=1))

    def learn_peak(self, profile: str, peak_mib: int) -> None:
        """Remember a successful run's peak, and resize those of its profile that still wait."""
        self._peaks.put(profile, [*(self._peaks.get(profile) or []), peak_mib][-sizing.RUNS_REMEMBERED :])
        for action in list(self._learning.get(profile, {}).values()):
            if self.planned.get(action.id) not in (None, self.need(action, action.spec)):
                self.withdraw(action)
                self.admit(action)

    def _offer(self, action: Action) -> None:
        if not self._is_ready(action):
            return
        members = self._books.members(action)
        if not all(map(self._is_ready, members)):
            return
        if action.spec.pool:
            self.for_pools[action.id] = action
            return
        requests = []
        for member in members:
            spec = member.spec
            self.planned[member.id] = self.need(member, spec)
            requests.append(request_for(member, spec, self.planned[member.id]))
            if spec.node and spec.node not in self._books.config.catalog:
                self.pinned[member.id] = spec.node
            if spec.gpu_memory == "auto" and spec.sizing_profile:
                self._learning[spec.sizing_profile][member.id] = member
        self._books.planner.enqueue(*requests)

    def _is_ready(self, action: Action) -> bool:
        return (
            action.id in self._admitted
            and not self._blockers.get(action.id)
            and action.id not in self._resting
        )
