"""Holds back an action with `ray` while the limits would leave no room for its workers.

A head starts long before it asks for workers. Left alone, the heads of a sweep would take all CPUs, and
then wait for their workers for ever. So would two clusters that each got half of their least workers.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from rayfleet.errors import ActionTooLarge
from rayfleet.planning.model import Need, Request
from rayfleet.planning.needs import need_of
from rayfleet.specs.units import counted
from rayfleet_actors.head.scheduler.actions.worker_specs import first_workers
from rayfleet_actors.head.scheduler.books import Books
from rayfleet_actors.head.store.records import Action
from rayfleet_actors.protocol.messages import AttemptKey

_TRIED_AT_ONCE = 32  # each trial is a search of the planner's
_NO_PROJECT = ""  # so no quota applies


class Cluster(NamedTuple):
    """What a Ray cluster needs if it is to get anywhere. Clusters that ask for the same are equal."""

    project: str
    priority: int
    preemptible: bool
    head: Need
    worker: Need
    least_workers: int

    def needs(self, is_newcomer: bool) -> list[Need]:
        """One that may have no workers may also never want a card, so it keeps none from a newcomer."""
        if self.least_workers or is_newcomer:
            return [self.head, *[self.worker] * max(self.least_workers, 1)]
        return [self.head, Need(milli_cpus=self.worker.milli_cpus, memory_mib=self.worker.memory_mib)]


def cluster_of(action: Action, head: Request) -> Cluster | None:
    """Describe an action's cluster, unless that can have no workers."""
    spec = action.spec
    workers = first_workers(action, spec, at_least=1)
    if spec.ray is None or not workers:
        return None
    return Cluster(
        head.project,
        head.priority,
        head.preemptible,
        replace(head.need, data=()),
        need_of(workers[0].spec),
        spec.ray.least_workers,
    )


@dataclass
class LineNotes:
    waiting: dict[str, tuple[int, Cluster]] = field(default_factory=dict)  # each with its action's `seq`
    passed: dict[str, Cluster] = field(default_factory=dict)  # those that are in the planner's queue


class ClusterLine:
    def __init__(self, books: Books, notes: LineNotes) -> None:
        self._books = books
        self._notes = notes
        self._placed: dict[AttemptKey, Cluster | None] = {}  # as at the last look
        self._has_news = True

    def join(self, action: Action, cluster: Cluster) -> None:
        self._notes.waiting[action.id] = action.seq, cluster
        self._has_news = True

    def leave(self, id: str) -> None:
        self._notes.waiting.pop(id, None)
        if self._notes.passed.pop(id, None):
            self._has_news = True

    def is_waiting(self, id: str) -> bool:
        return id in self._notes.waiting

    def explain(self) -> str:
        others = len(self._notes.passed) + sum(map(bool, self._placed.values()))
        return (
            f"Beside {counted(others, 'other Ray cluster')}, the limits would leave no room for its workers. "
            "It waits for one of those to end; to run more at once, raise max_workers, the cap or the quota."
        )

    def look_at_the_placed(self) -> None:
        """Note which clusters have started or ended. It goes through all attempts, so call it sparingly."""
        if not self._notes.waiting:
            self._placed = {}
            return
        heads = {
            action.key: action
            for contact in self._books.contacts.values()
            for action, attempt in contact.attempts()
            if attempt.crew
        }
        if heads.keys() != self._placed.keys():
            self._placed = {key: self._placed.get(key) or self._booked(head) for key, head in heads.items()}
            self._has_news = True

    def _booked(self, head: Action) -> Cluster | None:
        request = self._books.planner.booked(head.id)
        return cluster_of(head, request) if request else None

    def let_pass(self) -> list[str]:
        """Name those that may be planned now. A later one overtakes one for which there is no room."""
        notes = self._notes
        if not (notes.waiting and self._has_news):
            return []
        self.look_at_the_placed()
        placed = list(filter(None, self._placed.values()))
        passed: list[str] = []
        refused: set[Cluster] = set()
        for id, cluster in self._in_order([*placed, *notes.passed.values()]):
            if len(passed) + len(refused) >= _TRIED_AT_ONCE:
                break
            if cluster not in refused and self._has_room(cluster, placed):
                del notes.waiting[id]
                notes.passed[id] = cluster
                passed.append(id)
            else:
                refused.add(cluster)
        self._has_news = bool(passed)
        return passed

    def _in_order(self, present: Iterable[Cluster]) -> list[tuple[str, Cluster]]:
        """Put the highest priority first. Within a priority, the project with the fewest clusters leads."""
        counts = Counter(cluster.project for cluster in present)
        turns = []
        for id, (seq, cluster) in sorted(self._notes.waiting.items(), key=lambda item: item[1][0]):
            counts[cluster.project] += 1
            turns.append(((-cluster.priority, counts[cluster.project], seq), id, cluster))
        return [(id, cluster) for _, id, cluster in sorted(turns)]

    def _has_room(self, newcomer: Cluster, placed: Iterable[Cluster]) -> bool:
        """Count only the clusters that it could neither preempt nor overtake in the planner's queue."""
        others = [one for one in placed if one.priority >= newcomer.priority or not one.preemptible]
        others += [one for one in self._notes.passed.values() if one.priority >= newcomer.priority]
        of_its_project = [one for one in others if one.project == newcomer.project]
        is_within_limits = self._could_run(newcomer, others, _NO_PROJECT)
        return is_within_limits and self._could_run(newcomer, of_its_project, newcomer.project)

    def _could_run(self, newcomer: Cluster, others: Sequence[Cluster], project: str) -> bool:
        if not others:  # if it cannot run even alone, the planner fails it with the cause
            return True
        needs = newcomer.needs(is_newcomer=True)
        needs += [need for other in others for need in other.needs(is_newcomer=False)]
        try:
            self._books.planner.check(*(Request("trial", need, 0.0, project) for need in needs))
        except ActionTooLarge:
            return False
        return True
