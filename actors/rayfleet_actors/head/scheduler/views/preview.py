"""What a batch would launch and cost, worked out on a copy of the planner."""

from collections import Counter

from rayfleet.planning.model import Claim, Request
from rayfleet.planning.planner import Planner
from rayfleet.planning.steps import Steps, gathered, pieces
from rayfleet.protocol.views import DryRunView
from rayfleet.specs.data import source_actions
from rayfleet_actors.head.scheduler.actions.intake import Batch
from rayfleet_actors.head.scheduler.actions.links import Entry, units_of
from rayfleet_actors.head.scheduler.actions.owner import Actions
from rayfleet_actors.head.scheduler.actions.queue import Queue
from rayfleet_actors.head.scheduler.actions.worker_specs import first_workers
from rayfleet_actors.head.scheduler.books import Books
from rayfleet_actors.head.store.records import Action

_PLACED_AT_A_TIME = 4  # actions or groups


def preview(books: Books, actions: Actions, queue: Queue, batch: Batch) -> Steps[DryRunView]:
    in_pools = 0
    waiting = []
    ready = []
    for entry in batch.new:
        if entry.spec.pool:
            in_pools += 1
        elif _is_blocked(entry.action, actions):
            awaited = [*entry.spec.after, *source_actions(entry.spec.inputs).values()]
            waiting.append(f"Waiting for {', '.join(awaited[:3])} to succeed; not in these figures.")
        else:
            ready.append(entry)
        yield
    planner = yield from books.planner.for_trial()
    now = books.clock.steady()
    units = yield from gathered(_requests(queue, batch, members) for members in units_of(ready).values())
    for entry in ready:
        units += _workers_of(queue, batch, entry)
        yield
    placed = yield from _place(planner, units, now)
    launches = yield from _launches(planner, now)
    unplaced = (request.id for unit in units for request in unit if request.id not in placed)
    waiting += yield from gathered(planner.why(id, now) for id in unplaced)
    return DryRunView(
        launches=dict(launches),
        hourly_cost=_hourly_cost(books, launches),
        start_now=in_pools + sum(request.id in placed for unit in units for request in unit),
        waiting=waiting,
    )


def _is_blocked(action: Action, actions: Actions) -> bool:
    return any(other is None or other.state != "succeeded" for other in map(actions.find, action.after))


def _requests(queue: Queue, batch: Batch, members: list[Entry]) -> list[Request]:
    return [queue.trial(action, spec, batch.data.get(action.id)) for action, spec, _ in members]


def _workers_of(queue: Queue, batch: Batch, parent: Entry) -> list[list[Request]]:
    """Make a unit of each of the least workers of an action's Ray cluster."""
    data = batch.data.get(parent.action.id)
    return [[queue.trial(one, one.spec, data)] for one in first_workers(parent.action, parent.spec)]


def _place(planner: Planner, units: list[list[Request]], now: float) -> Steps[set[str]]:
    """Queue and place a few units at a time, in the order in which the queue would serve them."""
    placed: set[str] = set()
    for piece in pieces(_in_order_of_service(units), _PLACED_AT_A_TIME):
        for unit in piece:
            if not any(planner.booked(request.id) for request in unit):  # else it was submitted meanwhile
                planner.enqueue(*unit)
        placed.update(placement.id for placement in planner.place(now).placements)
        yield
    return placed


def _in_order_of_service(units: list[list[Request]]) -> list[list[Request]]:
    """Put the highest priority first. Within a priority, the projects take turns."""
    earlier: Counter[tuple[int, str]] = Counter()

    def turn(unit: list[Request]) -> tuple[int, int]:
        priority = max(request.priority for request in unit)
        earlier[priority, unit[0].project] += 1
        return -priority, earlier[priority, unit[0].project]

    return sorted(units, key=turn)


def _launches(planner: Planner, now: float) -> Steps[Counter[str]]:
    """Let the planner buy until it needs no more, and count its purchases by type."""
    launches: Counter[str] = Counter()
    while types := planner.purchase(now).claim:
        for type in types:
            launches[type] += 1
            planner.add_claim(Claim(f"{type}-{launches[type]}", type))
        yield
    return launches


def _hourly_cost(books: Books, launches: Counter[str]) -> float | None:
    prices = [books.config.catalog[type].price for type in launches.elements()]
    return None if None in prices else sum(price or 0.0 for price in prices)
