"""Decides when a pending action may be planned: its dependencies, its group, its pause and its size."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from rayfleet.planning.model import Need, Request
from rayfleet.planning.needs import need_of, resized
from rayfleet.protocol.views import ReasonCode
from rayfleet.specs.action import DEFAULT_PROJECT, ActionSpec
from rayfleet.specs.units import format_seconds
from rayfleet_actors.head.scheduler.actions.cluster_line import ClusterLine, LineNotes, cluster_of
from rayfleet_actors.head.scheduler.actions.dependencies import Dependencies, DependencyNotes
from rayfleet_actors.head.scheduler.actions.inputs import Inputs, StartingData
from rayfleet_actors.head.scheduler.actions.owner import Actions
from rayfleet_actors.head.scheduler.actions.reasons import blame_dependency
from rayfleet_actors.head.scheduler.actions.sweeps import SweepNotes, Sweeps
from rayfleet_actors.head.scheduler.books import Books
from rayfleet_actors.head.store.records import Action

LONGEST_PAUSE = 60  # seconds, before an action is tried again
LONGEST_STANDING_BACK = 3600  # the same for one that was lost, while its neighbours are tried alone
_MOST_NAMED = 3


@dataclass
class QueueNotes:
    """What is noted of the pending actions. It outlives a failed transaction, but for what that touched."""

    admitted: set[str] = field(default_factory=set)
    resting: dict[str, float] = field(default_factory=dict)  # when the pause before its retry ends
    planned: dict[str, Need] = field(default_factory=dict)  # those in the planner's queue, as they entered it
    pinned: dict[str, str] = field(default_factory=dict)  # the one node that an action asks for
    for_pools: dict[str, Action] = field(default_factory=dict)
    leases: set[str] = field(default_factory=set)
    dependencies: DependencyNotes = field(default_factory=DependencyNotes)
    sweeps: SweepNotes = field(default_factory=SweepNotes)
    clusters: LineNotes = field(default_factory=LineNotes)


class Queue:
    def __init__(self, books: Books, actions: Actions, inputs: Inputs, notes: QueueNotes) -> None:
        self._books = books
        self._actions = actions
        self._inputs = inputs
        self._dependencies = Dependencies(books, actions, notes.dependencies)
        self._sweeps = Sweeps(books, notes.sweeps)
        self._clusters = ClusterLine(books, notes.clusters)
        self.notes = notes
        self.planned = notes.planned
        self.pinned = notes.pinned
        self.for_pools = notes.for_pools
        # What the present transaction has changed. Each is entered before anything that could fail.
        self.touched: set[str] = set()
        self.touched_profiles: set[str] = set()

    def commit(self) -> None:
        self.touched = set()
        self.touched_profiles = set()

    def admit(self, action: Action) -> Action | None:
        """Take in a pending action, unless it depends on one that has ended badly, which is returned."""
        self.touched.add(action.id)
        if ruined := self._dependencies.follow(action):
            return ruined
        if action.not_before > self._books.now():
            longest = LONGEST_STANDING_BACK if action.setbacks.losses else LONGEST_PAUSE
            # It is further off only if the clock has been set back.
            until = min(action.not_before, self._books.now() + longest)
            self.notes.resting[action.id] = self._books.clock.steady_at(until)
        if action.lease or action.of_executor:
            self.notes.leases.add(action.id)
        self.notes.admitted.add(action.id)
        self._offer(action)
        return None

    def withdraw(self, action: Action) -> None:
        """Take an action out of the queue. Its group leaves the planner too, so no part of it starts."""
        self.touched.add(action.id)
        if action.id in self.planned:
            for member in self._actions.members(action):
                self._unplan(member.id)
        self.forget(action.id)

    def _unplan(self, id: str) -> None:
        self.touched.add(id)
        self._books.planner.withdraw(id)
        self.planned.pop(id, None)
        self._sweeps.leave(id)

    def forget(self, id: str) -> None:
        """Drop all that is noted of one action."""
        notes = self.notes
        self._unplan(id)
        self._dependencies.forget(id)
        self._clusters.leave(id)
        notes.admitted.discard(id)
        notes.leases.discard(id)
        notes.for_pools.pop(id, None)
        notes.pinned.pop(id, None)
        notes.resting.pop(id, None)

    def take_back(self, id: str, stored: Action | None) -> None:
        """Forget an action that a failed transaction has touched. `stored` is how the store has it."""
        self.forget(id)
        self._dependencies.take_state(id, has_succeeded=stored is None or stored.state == "succeeded")

    def dependents_of(self, action: Action) -> Iterator[Action]:
        """Find the pending actions that wait for it."""
        return self._live(self._dependencies.held_by(action.id))

    def let_through_by(self, revived: Action) -> list[Action]:
        """List the pending actions that the success of an action, which now runs again, had let through."""
        return list(self._live(self._dependencies.after_revival(revived.id)))

    def _live(self, ids: Iterable[str]) -> Iterator[Action]:
        return (self._actions.live[id] for id in ids)

    def after_end(self, ended: Action) -> list[Action]:
        """Let its dependents go on if it succeeded. Otherwise they are returned, to be stopped."""
        if ended.state != "succeeded":
            return list(self.dependents_of(ended))
        helped = self._dependencies.after_success(ended.id)
        self.touched.update(helped)
        for action in self._live(helped):
            self._offer(action)
        return []

    def wake(self) -> None:
        """Offer to the planner the actions whose pause is over."""
        now = self._books.clock.steady()
        for id in [id for id, until in self.notes.resting.items() if until <= now]:
            self.touched.add(id)
            del self.notes.resting[id]
            self._offer(self._actions.live[id])
        self._clusters.look_at_the_placed()

    def let_clusters_pass(self) -> None:
        """Hand to the planner the actions with `ray` for whose workers there is room."""
        passed = self._clusters.let_pass()
        self.touched.update(passed)
        for action in self._live(passed):
            self._books.planner.enqueue(self._plan(action))

    def explain(self, action: Action) -> tuple[ReasonCode, str]:
        """Say what a pending action waits for, as a code and a sentence."""
        now = self._books.clock.steady()
        if self._books.pauses:
            return next(iter(self._books.pauses.items()))
        if action.id in self.planned:
            waiting = self._books.planner.explain(action.id, now)
            return waiting.code, waiting.sentence
        if self._clusters.is_waiting(action.id):
            return "no_room", self._clusters.explain()
        if self._dependencies.is_blocked(action.id):
            named, count = self._dependencies.awaited(action.id, _MOST_NAMED)
            more = f" and {count - len(named)} more" if count > len(named) else ""
            return "dependency", f"Waiting for {', '.join(named)}{more} to succeed."
        if action.id in self.notes.resting:
            pause = format_seconds(max(round(self.notes.resting[action.id] - now), 1))
            return "retry_pause", f"Trying again in {pause}, after {action.reason}."
        # Loading writes nothing, so these two are ended only by the first transaction after it.
        if defect := action.defect:
            return "unreadable_record", f"It is about to fail: {defect}."
        if ruined := self._dependencies.ruined_for(action):
            reason = blame_dependency(ruined)
            return reason.code, f"It is about to be stopped: {reason.sentence}."
        group = f"group {action.spec.group!r}" if action.spec.group else "its group"
        return "group", f"Waiting for the rest of {group} to be ready."

    def request(self, action: Action, spec: ActionSpec, need: Need) -> Request:
        return Request(
            action.id,
            need,
            self._books.clock.steady_at(action.submitted_at),
            spec.project or DEFAULT_PROJECT,
            spec.priority,
            spec.preemptible,
            action.group_id,
            order=action.seq,
            profile=spec.sizing_profile,
            returns=action.worker is None,
            in_cluster=bool(action.worker or spec.ray),
        )

    def trial(self, action: Action, spec: ActionSpec, data: StartingData | None) -> Request:
        """Make the request of an action that is not queued, to try on the planner."""
        return self.request(action, spec, self.need(action, spec, data))

    def need(self, action: Action, spec: ActionSpec, data: StartingData | None = None) -> Need:
        """Work out what to ask the planner for. Give `data` if the action's is not stored yet."""
        is_unsized = spec.gpu_memory == "auto" and not action.grown_mib
        need = self._sweeps.need(spec) if is_unsized else need_of(spec, action.grown_mib)
        return self._completed(need, action, spec, data)

    def _completed(self, need: Need, action: Action, spec: ActionSpec, data: StartingData | None) -> Need:
        """Add what the spec alone does not tell: its data, and whom it must stay apart from."""
        if need.gpus and action.worker:
            need = replace(need, team=action.parent, apart=action.worker.apart)
        elif need.gpus and action.rank is not None:
            need = replace(need, team=action.parent or action.id, apart=True)
        datasets = self._inputs.datasets(action, spec, data)
        return replace(need, data=datasets) if datasets else need

    def planned_need(self, id: str) -> Need:
        """Give the need that the planner has for an action now."""
        sweep = self._sweeps.of(id)
        return resized(self.planned[id], sweep.need) if sweep else self.planned[id]

    def largest_slice(self, spec: ActionSpec) -> int | None:
        return self._sweeps.largest_slice(spec)

    def learn_peak(self, profile: str, peak_mib: int) -> None:
        """Remember a successful run's peak, and resize those of its profile that still wait."""
        self._sweeps.remember(profile, peak_mib)
        self.resize(profile)

    def resize(self, profile: str) -> None:
        self.touched_profiles.add(profile)
        loose = self._sweeps.resize(profile)
        self.touched.update(loose)
        for action in self._live(loose):
            self.withdraw(action)
            self.admit(action)

    def _offer(self, action: Action) -> None:
        """Hand an action, with its group, to the planner or its pool, once all of them are ready."""
        if not self._is_ready(action) or action.id in self.planned:
            return
        members = self._actions.members(action)
        if not all(map(self._is_ready, members)):
            return
        spec = action.spec
        if spec.pool:
            self.for_pools[action.id] = action
        elif spec.ray and (cluster := cluster_of(action, self.trial(action, spec, None))):
            self._clusters.join(action, cluster)
        else:
            self._books.planner.enqueue(*map(self._plan, members))

    def _plan(self, action: Action) -> Request:
        self.touched.add(action.id)
        spec = action.spec
        if spec.node and spec.node not in self._books.config.catalog:
            self.pinned[action.id] = spec.node
        if spec.gpu_memory != "auto" or action.grown_mib or not spec.sizing_profile:
            self.planned[action.id] = self.need(action, spec)
            return self.request(action, spec, self.planned[action.id])
        sweep = self._sweeps.join(action.id, spec, spec.sizing_profile)
        self.planned[action.id] = self._completed(sweep.need, action, spec, None)
        request = self.request(action, spec, self.planned[action.id])
        return request if action.id in sweep.loose else replace(request, sweep=sweep)

    def _is_ready(self, action: Action) -> bool:
        return (
            action.id in self.notes.admitted
            and not self._dependencies.is_blocked(action.id)
            and action.id not in self.notes.resting
        )
