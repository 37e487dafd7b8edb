"""What a batch would launch and cost, worked out on a copy of the planner."""

import copy
from collections import Counter, defaultdict

from rayfleet.planning.model import Claim, Request
from rayfleet.protocol.views import DryRunView
from rayfleet_actors.head.scheduler.actions.intake import Batch
from rayfleet_actors.head.scheduler.actions.queue import Queue, request_for
from rayfleet_actors.head.scheduler.books import Books


def preview(books: Books, queue: Queue, batch: Batch) -> DryRunView:
    planner, now = copy.deepcopy(books.planner), books.now()
    units: dict[str, list[Request]] = defaultdict(list)
    waiting, start_now = [], 0
    for action, spec in batch.new:
        if spec.pool:
            start_now += 1
        elif any((other := books.find(id)) is None or other.state != "succeeded" for id in action.after):
            waiting.append(f"Waiting for {', '.join(spec.after[:3])} to succeed; not in these figures.")
        else:
            units[action.group_id or action.id].append(request_for(action, spec, queue.need(action, spec)))
    for requests in units.values():
        planner.enqueue(*requests)
    placed = {placement.id for placement in planner.place(now).placements}
    launches: Counter[str] = Counter()
    while types := planner.purchase(now).claim:
        for type in types:
            launches[type] += 1
            planner.add_claim(Claim(f"{type}-{launches[type]}", type))
    ids = [request.id for requests in units.values() for request in requests]
    prices = [books.config.catalog[type].price for type in launches.elements()]
    return DryRunView(
        launches=dict(launches),
        hourly_cost=None if None in prices else sum(price or 0.0 for price in prices),
        start_now=start_now + len(placed.intersection(ids)),
        waiting=waiting + [planner.why(id, now) for id in ids if id not in placed],
    )
