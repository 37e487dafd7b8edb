"""Decides when a pending action may be planned: its dependencies, its group, its pause and its size."""

from collections import defaultdict
from dataclasses import replace

from rayfleet.planning.model import Need, Request
from rayfleet.planning.needs import need_of
from rayfleet.planning.placement import sizing
from rayfleet.protocol.views import ReasonCode
from rayfleet.specs.action import DEFAULT_PROJECT, ActionSpec
from rayfleet.specs.units import format_seconds
from rayfleet_actors.head.scheduler.actions.inputs import Inputs, StartingData
from rayfleet_actors.head.scheduler.actions.owner import Actions
from rayfleet_actors.head.scheduler.actions.reasons import blame_dependency
from rayfleet_actors.head.scheduler.books import Books
from rayfleet_actors.head.store.records import Action

_MOST_NAMED = 3


class Queue:
    def __init__(self, books: Books, actions: Actions, inputs: Inputs) -> None:
        self._books = books
        self._actions = actions
        self._inputs = inputs
        self._peaks = books.store.shelf("peaks")
        self._admitted: set[str] = set()
        self._blockers: dict[str, list[str]] = {}  # by action: the dependencies that have yet to succeed
        self._dependents: dict[str, dict[str, Action]] = defaultdict(dict)
        self._resting: dict[str, float] = {}  # by action: when the pause before its retry ends
        self._learning: dict[str, dict[str, Action]] = defaultdict(dict)  # `auto` actions, by profile
        self.planned: dict[str, Need] = {}  # those in the planner's queue
        self.pinned: dict[str, str] = {}  # the one node that an action asks for
        self.for_pools: dict[str, Action] = {}

    def admit(self, action: Action) -> Action | None:
        """Take in a pending action, unless it depends on one that has ended badly, which is returned."""
        dependencies = self._dependencies(action)
        if ruined := _first_ruined(dependencies):
            return ruined
        for dependency in dependencies:
            if dependency.state != "succeeded":
                self._blockers.setdefault(action.id, []).append(dependency.id)
                self._dependents[dependency.id][action.id] = action
        if action.not_before > self._books.now():
            self._resting[action.id] = self._books.clock.steady_at(action.not_before)
        self._admitted.add(action.id)
        self._offer(action)
        return None

    def _dependencies(self, action: Action) -> list[Action]:
        """Find what it waits for. One that the history has dropped is no obstacle."""
        return [found for found in map(self._actions.find, action.after) if found]

    def withdraw(self, action: Action) -> None:
        """Take an action out of the queue. Its group leaves the planner too, so no part of it starts."""
        if action.id in self.planned:
            for member in self._actions.members(action):
                self._books.planner.withdraw(member.id)
                self.planned.pop(member.id, None)
        self.forget(action)

    def forget(self, action: Action) -> None:
        """Drop all that is noted of an action which the planner no longer queues."""
        self._admitted.discard(action.id)
        self.planned.pop(action.id, None)
        self.for_pools.pop(action.id, None)
        self.pinned.pop(action.id, None)
        self._resting.pop(action.id, None)
        for blocker in self._blockers.pop(action.id, ()):
            self._dependents.get(blocker, {}).pop(action.id, None)
        profile = action.spec.sizing_profile if self._learning else None
        if profile in self._learning:
            self._learning[profile].pop(action.id, None)
            if not self._learning[profile]:
                del self._learning[profile]

    def dependents_of(self, action: Action) -> list[Action]:
        """List the pending actions that wait for it."""
        return list(self._dependents.get(action.id, {}).values())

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
        """Offer to the planner the actions whose pause is over."""
        now = self._books.clock.steady()
        for id in [id for id, until in self._resting.items() if until <= now]:
            del self._resting[id]
            self._offer(self._actions.live[id])

    def explain(self, action: Action) -> tuple[ReasonCode, str]:
        """Say what a pending action waits for, as a code and a sentence."""
        now = self._books.clock.steady()
        if self._books.pauses:
            return next(iter(self._books.pauses.items()))
        if action.id in self.planned:
            waiting = self._books.planner.explain(action.id, now)
            return waiting.code, waiting.sentence
        if blockers := self._blockers.get(action.id):
            unnamed = len(blockers) - _MOST_NAMED
            more = f" and {unnamed} more" if unnamed > 0 else ""
            return "dependency", f"Waiting for {', '.join(blockers[:_MOST_NAMED])}{more} to succeed."
        if action.id in self._resting:
            pause = format_seconds(max(round(self._resting[action.id] - now), 1))
            return "retry_pause", f"Trying again in {pause}, after {action.reason}."
        # Loading writes nothing, so these two are ended only by the first transaction after it.
        if defect := action.defect:
            return "unreadable_record", f"It is about to fail: {defect}."
        if ruined := _first_ruined(self._dependencies(action)):
            reason = blame_dependency(ruined)
            return reason.code, f"It is about to be stopped: {reason.sentence}."
        return "group", f"Waiting for the rest of group {action.spec.group!r} to be ready."

    def request(self, action: Action, spec: ActionSpec, need: Need) -> Request:
        submitted_at = self._books.clock.steady_at(action.submitted_at)
        project = spec.project or DEFAULT_PROJECT
        return Request(
            action.id, need, submitted_at, project, spec.priority, spec.preemptible, action.group_id
        )

    def need(self, action: Action, spec: ActionSpec, data: StartingData | None = None) -> Need:
        """Work out what to ask the planner for. Give `data` if the action's is not stored yet."""
        need = self._sized_need(action, spec)
        datasets = self._inputs.datasets(action, spec, data)
        return replace(need, data=datasets) if datasets else need

    def _sized_need(self, action: Action, spec: ActionSpec) -> Need:
        """This is where `gpu_memory: auto` gets its size."""
        if spec.gpu_memory != "auto":
            return need_of(spec)
        if action.grown_mib:
            return need_of(spec, action.grown_mib)
        peaks = self._peaks_of(spec.sizing_profile or "")
        return need_of(spec, sizing.auto_size(peaks, spec.gpu_memory_guess, self.largest_slice(spec)))

    def largest_slice(self, spec: ActionSpec) -> int | None:
        """Give the most memory that any card could give to this spec."""
        return self._books.planner.largest_slice(replace(need_of(spec, 1), gpu_mib=1))

    def learn_peak(self, profile: str, peak_mib: int) -> None:
        """Remember a successful run's peak, and resize those of its profile that still wait."""
        self._peaks.put(profile, [*self._peaks_of(profile), peak_mib][-sizing.RUNS_REMEMBERED :])
        for action in list(self._learning.get(profile, {}).values()):
            if self.planned.get(action.id) not in (None, self.need(action, action.spec)):
                self.withdraw(action)
                self.admit(action)

    def _peaks_of(self, profile: str) -> list[int]:
        """Read a profile's peaks. What cannot be read is simply learnt again."""
        stored = self._peaks.get(profile)
        if not isinstance(stored, list):
            return []
        return [peak for peak in stored if isinstance(peak, int) and peak > 0]

    def _offer(self, action: Action) -> None:
        """Hand an action, with its group, to the planner or its pool, once all of them are ready."""
        if not self._is_ready(action):
            return
        members = self._actions.members(action)
        if not all(map(self._is_ready, members)):
            return
        if action.spec.pool:
            self.for_pools[action.id] = action
        else:
            self._books.planner.enqueue(*map(self._plan, members))

    def _plan(self, action: Action) -> Request:
        spec = action.spec
        self.planned[action.id] = self.need(action, spec)
        if spec.node and spec.node not in self._books.config.catalog:
            self.pinned[action.id] = spec.node
        if spec.gpu_memory == "auto" and spec.sizing_profile:
            self._learning[spec.sizing_profile][action.id] = action
        return self.request(action, spec, self.planned[action.id])

    def _is_ready(self, action: Action) -> bool:
        return (
            action.id in self._admitted
            and not self._blockers.get(action.id)
            and action.id not in self._resting
        )


def _first_ruined(dependencies: list[Action]) -> Action | None:
    for dependency in dependencies:
        if dependency.state in ("failed", "stopped"):
            return dependency
    return None
