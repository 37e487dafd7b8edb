"""Counts the failures of an attempt's workers, so that their replacements do not rent nodes for ever."""

from dataclasses import replace

from rayfleet_actors.head.scheduler.actions.owner import Actions
from rayfleet_actors.head.scheduler.actions.part_names import cluster_key
from rayfleet_actors.head.scheduler.actions.reasons import LOSSES, Reason
from rayfleet_actors.head.scheduler.books import Books
from rayfleet_actors.head.store.ray_records import Crew
from rayfleet_actors.head.store.records import Action

MOST_FAILURES = 5
_FIRST_PAUSE = 5  # seconds, after the second failure; it doubles with each further one
_STEADY_SECONDS = 600  # a worker that has run for this long shows that workers can run


def head_of(actions: Actions, worker: Action) -> Action | None:
    """Find a worker's parent, if the attempt of which it is part is still going on."""
    parent = actions.live.get(worker.parent or "")
    if parent and parent.placed and worker.worker and worker.worker.cluster == cluster_key(parent):
        return parent
    return None


class WorkerFailures:
    def __init__(self, books: Books, actions: Actions) -> None:
        self._books = books
        self._actions = actions

    def note_end(self, parent: Action, ended: Action) -> Reason | None:
        """Count a worker's end. Gives the reason to fail its parent, if that is one failure too many."""
        assert parent.placed
        assert ended.worker
        crew = parent.placed.crew or Crew()
        if self._has_worked(ended):
            crew = replace(crew, failures=0)
        is_news = ended.worker.number in crew.named and ended.worker.round >= crew.round
        if is_news and self._has_failed(ended):
            crew = self._after_failure(crew, ended)
        self._actions.set_crew(parent, crew)
        if crew.failures < MOST_FAILURES:
            return None
        return Reason(
            "workers_failed",
            f"its Ray workers failed {crew.failures} times in a row (last: {crew.cause}). "
            f"`rayfleet logs {ended.id}` has that worker's log",
        )

    def _has_worked(self, ended: Action) -> bool:
        started_at = ended.attempt.started_at if ended.attempt else None
        if started_at is None:
            return False
        return ended.reason_code == "worker_retired" or self._books.now() - started_at >= _STEADY_SECONDS

    def _has_failed(self, ended: Action) -> bool:
        """A worker has no end of its own, so to exit is to fail. A spot node or a bad one excuses it."""
        attempt = ended.attempt
        if ended.state == "stopped":
            return False
        if attempt and ended.reason_code == "node_fault":
            contact = self._books.contacts.get(attempt.node)
            return not (contact and contact.health.is_bad)
        return not (attempt and attempt.spot and ended.reason_code in LOSSES)

    def _after_failure(self, crew: Crew, ended: Action) -> Crew:
        assert ended.worker
        failures = crew.failures + 1
        pause = _FIRST_PAUSE * 2 ** (failures - 2) if failures > 1 else 0
        return replace(
            crew,
            failures=failures,
            round=crew.round + 1,
            not_before=self._books.now() + pause,
            cause=f"worker {ended.worker.number} ended: {(ended.reason or '').rstrip('.')}",
        )
