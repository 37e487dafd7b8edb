"""Makes and stops the workers of an action's Ray cluster, as the head of that cluster wishes."""

from dataclasses import replace

from rayfleet.errors import Conflict, InvalidInput, LimitExceeded, Unavailable
from rayfleet.specs.ray_cluster import MOST_WORKERS
from rayfleet_actors.head.scheduler.actions.inputs import Inputs, StartingData
from rayfleet_actors.head.scheduler.actions.lifecycle import Lifecycle
from rayfleet_actors.head.scheduler.actions.owner import Actions
from rayfleet_actors.head.scheduler.actions.part_names import cluster_key, worker_id
from rayfleet_actors.head.scheduler.actions.queue import Queue
from rayfleet_actors.head.scheduler.actions.reasons import Reason
from rayfleet_actors.head.scheduler.actions.worker_failures import head_of
from rayfleet_actors.head.scheduler.actions.worker_specs import new_worker
from rayfleet_actors.head.scheduler.books import Books
from rayfleet_actors.head.store.ray_records import Crew, Worker
from rayfleet_actors.head.store.records import Action
from rayfleet_actors.protocol.messages import AttemptKey
from rayfleet_actors.protocol.workers import WantedWorker, WorkerStatus, WorkersWish

_MOST_NAMED = 2 * MOST_WORKERS  # each may be named beside the ended one that it replaces
_LONGEST_ADDRESS = 300
_HIGHEST_NUMBER = 10**9


class Workers:
    def __init__(
        self, books: Books, actions: Actions, inputs: Inputs, queue: Queue, lifecycle: Lifecycle
    ) -> None:
        self._books = books
        self._actions = actions
        self._inputs = inputs
        self._queue = queue
        self._lifecycle = lifecycle

    def check(self, key: AttemptKey, wish: WorkersWish) -> Action:
        """Check a wish, and give the action whose it is. Nothing is changed."""
        parent = self._actions.live.get(key.action)
        if not (parent and parent.placed and parent.key == key):
            if "taking_over" in self._books.pauses:
                raise Unavailable("This head has replaced a lost one, and has yet to hear of that attempt.")
            raise Conflict(f"Attempt {key.number} of {key.action} is over, and may have no workers.")
        if parent.placed.crew is None:
            raise Conflict(f"{key.action} has no Ray cluster of its own; give it `ray`.")
        _check_shape(wish)
        ray = parent.spec.ray
        if ray and not parent.placed.intent:  # else it gets no new ones, and its spec may be the next one's
            named = (self._actions.find(worker_id(parent, wanted.number)) for wanted in wish.workers)
            count = sum(worker is None or worker.ended_at is None for worker in named)
            if count > ray.most_workers:
                raise LimitExceeded(f"It asks for {count} workers, but ray.workers is {ray.workers}.")
        return parent

    def is_granted(self, parent: Action, wish: WorkersWish) -> bool:
        """Say whether granting the wish would change nothing."""
        return _crew_of(parent).named == _numbers_in(wish) and not self._lacking(parent, wish)

    def grant(self, parent: Action, wish: WorkersWish) -> None:
        crew = replace(_crew_of(parent), named=_numbers_in(wish))
        self._actions.set_crew(parent, crew)
        for worker in self._actions.workers(parent.id):
            if head_of(self._actions, worker) and worker.worker and worker.worker.number not in crew.named:
                self._lifecycle.dismiss(worker, Reason("worker_retired", "its cluster no longer needs it"))
        cluster = cluster_key(parent)
        for wanted in self._lacking(parent, wish):
            self._add(parent, Worker(cluster, wanted.number, wish.address, wanted.apart, crew.round))

    def _lacking(self, parent: Action, wish: WorkersWish) -> list[WantedWorker]:
        """List those that are to be made. Nothing is rented for an attempt that is stopping or has failed."""
        assert parent.placed
        if parent.placed.intent or parent.placed.kept:
            return []
        return [one for one in wish.workers if self._actions.find(worker_id(parent, one.number)) is None]

    def _add(self, parent: Action, worker: Worker) -> None:
        crew = _crew_of(parent)
        now = self._books.now()
        action = new_worker(parent, parent.spec, worker, now)
        if crew.not_before > now:
            action = replace(action, not_before=crew.not_before, reason=crew.cause)
        self._actions.add(action, action.spec)
        self._inputs.store(action.id, StartingData(self._inputs.rows(parent)))
        self._lifecycle.admit(action)

    def statuses(self, parent: Action, wish: WorkersWish) -> list[WorkerStatus]:
        return [self._status(worker_id(parent, wanted.number), wanted.number) for wanted in wish.workers]

    def _status(self, id: str, number: int) -> WorkerStatus:
        worker = self._actions.find(id)
        if worker is None:
            return WorkerStatus(number, id, "pending", "Its cluster is being stopped.")
        reason = self._queue.explain(worker)[1] if worker.state == "pending" else worker.reason
        return WorkerStatus(number, id, worker.state, reason)

    def stop_orphans(self) -> None:
        """Stop the workers whose parent's attempt has gone without an ending, as with a lost head."""
        if "taking_over" in self._books.pauses:  # their parents may yet be adopted
            return
        for worker in self._actions.workers():
            if head_of(self._actions, worker) is None:
                reason = Reason("parent_ended", f"the attempt of {worker.parent} that it was part of is over")
                self._lifecycle.dismiss(worker, reason)

    def named(self) -> set[str]:
        """Give the ids of the workers that any cluster still names."""
        return {
            worker_id(action, number)
            for contact in self._books.contacts.values()
            for action, attempt in contact.attempts()
            if attempt.crew
            for number in attempt.crew.named
        }


def _crew_of(parent: Action) -> Crew:
    assert parent.placed
    return parent.placed.crew or Crew()


def _numbers_in(wish: WorkersWish) -> tuple[int, ...]:
    return tuple(sorted(wanted.number for wanted in wish.workers))


def _check_shape(wish: WorkersWish) -> None:
    numbers = _numbers_in(wish)
    if len(numbers) > _MOST_NAMED:
        raise LimitExceeded(f"A wish names at most {_MOST_NAMED} workers; leave out those that have ended.")
    if len(set(numbers)) < len(numbers) or not all(0 <= number <= _HIGHEST_NUMBER for number in numbers):
        raise InvalidInput(f"Each worker needs a number of its own, from 0 to {_HIGHEST_NUMBER}.")
    address = wish.address
    if numbers and not (0 < len(address) <= _LONGEST_ADDRESS and address.isprintable()):
        raise InvalidInput("Workers need the address of their cluster, as HOST:PORT.")
