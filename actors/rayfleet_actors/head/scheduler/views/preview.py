"""What a batch would launch and cost, worked out on a copy of the planner."""

import copy
from collections import Counter

from rayfleet.planning.model import Claim
from rayfleet.planning.planner import Planner
from rayfleet.protocol.views import DryRunView
from rayfleet.specs.data import source_actions
from rayfleet_actors.head.scheduler.actions.intake import Batch
from rayfleet_actors.head.scheduler.actions.links import Entry, units_of
from rayfleet_actors.head.scheduler.actions.owner import Actions
from rayfleet_actors.head.scheduler.actions.queue import Queue
from rayfleet_actors.head.scheduler.books import Books
from rayfleet_actors.head.store.records import Action


def preview(books: Books, actions: Actions, queue: Queue, batch: Batch) -> DryRunView:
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
    now = books.clock.steady()
    planner = copy.deepcopy(books.planner)
    queued = _enqueue(planner, queue, batch, ready)
    placed = {placement.id for placement in planner.place(now).placements}
    launches = _launches(planner, now)
    waiting += [planner.explain(id, now).sentence for id in queued if id not in placed]
    return DryRunView(
        launches=dict(launches),
        hourly_cost=_hourly_cost(books, launches),
        start_now=in_pools + len(placed.intersection(queued)),
        waiting=waiting,
    )


def _is_blocked(action: Action, actions: Actions) -> bool:
    return any(other is None or other.state != "succeeded" for other in map(actions.find, action.after))


def _enqueue(planner: Planner, queue: Queue, batch: Batch, entries: list[Entry]) -> list[str]:
    ids: list[str] = []
    for members in units_of(entries).values():
        requests = [
            queue.request(action, spec, queue.need(action, spec, batch.data.get(action.id)))
            for action, spec, _ in members
        ]
        planner.enqueue(*requests)
        ids += (member.action.id for member in members)
    return ids


def _launches(planner: Planner, now: float) -> Counter[str]:
    """Let the planner buy until it needs no more, and count its purchases by type."""
    launches: Counter[str] = Counter()
    while types := planner.purchase(now).claim:
        for type in types:
            launches[type] += 1
            planner.add_claim(Claim(f"{type}-{launches[type]}", type))
    return launches


def _hourly_cost(books: Books, launches: Counter[str]) -> float | None:
    prices = [books.config.catalog[type].price for type in launches.elements()]
    return None if None in prices else sum(price or 0.0 for price in prices)
