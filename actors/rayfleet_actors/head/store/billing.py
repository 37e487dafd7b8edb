"""Records how long each machine was rented, and reads the bill back."""

import json

from rayfleet.planning.pricing.cost import Line, Rental, Stay, bill
from rayfleet.protocol.exchange import CloudReport
from rayfleet.protocol.views import CostLine, CostView
from rayfleet.specs.action import DEFAULT_PROJECT
from rayfleet_actors.head.config import FleetConfig
from rayfleet_actors.head.store.database import Store
from rayfleet_actors.head.store.rows import LABELS

# So a machine that vanished while the scheduler was down is billed a minute too long at most.
_STAMP_EVERY = 60


def record_rentals(store: Store, config: FleetConfig, cloud: CloudReport) -> None:
    running = {machine.id: machine for machine in cloud.machines if not machine.stopped}
    for row, node, seen_at in store.rows("SELECT rowid, node, seen_at FROM rentals WHERE open"):
        if cloud.listed_at <= seen_at:
            running.pop(node, None)
        elif running.pop(node, None) is None:
            end = min(cloud.listed_at, seen_at + _STAMP_EVERY)
            store.write("UPDATE rentals SET open = 0, seen_at = ? WHERE rowid = ?", (end, row))
        elif cloud.listed_at - seen_at >= _STAMP_EVERY:
            store.write("UPDATE rentals SET seen_at = ? WHERE rowid = ?", (cloud.listed_at, row))
    for machine in running.values():
        ((billed_until,),) = store.rows("SELECT max(seen_at) FROM rentals WHERE node = ?", (machine.id,))
        start = max(machine.launched_at or cloud.listed_at, billed_until or 0)
        offer = config.catalog.get(machine.type)
        store.write(
            "INSERT INTO rentals VALUES (?, ?, ?, ?, ?, 1)",
            (machine.id, machine.type, offer and offer.price, start, max(cloud.listed_at, start)),
        )


def cost_view(store: Store, now: float, by: str = "action", since: float | None = None) -> CostView:
    """It reaches back as far as the history is kept."""
    since = max(since or 0.0, store.shelf("meta").get("pruned_until") or 0.0)
    rows = store.rows(
        "SELECT node, type, price, started_at, iif(open, ?, seen_at), open FROM rentals", (now,)
    )
    rentals = [Rental(*row[:-1]) for row in rows if row[4] > since]
    stays = [
        Stay(action, node, start, end, share, whole, project or DEFAULT_PROJECT, json.loads(labels))
        for action, node, start, end, share, whole, project, labels in store.rows(
            "SELECT action, node, placed_at, coalesce(attempts.ended_at, ?) AS until, share, whole_share, "
            f"project, {LABELS} FROM attempts JOIN actions ON id = action "
            "WHERE until > ?",
            (now, since),
        )
    ]
    split = bill(rentals, stays, by, since)
    return CostView(
        by=by,
        lines=[_line(line) for line in (*split.lines, split.idle)],
        total=split.total.dollars or 0.0,
        whole_card_total=split.total.whole_card_dollars or 0.0,
        unpriced_types=sorted({rental.type for rental in rentals if rental.price is None}),
        hourly_now=sum(row[2] or 0.0 for row in rows if row[-1]),
    )


def totals_by_type(store: Store, now: float) -> tuple[dict[str, float], dict[str, float]]:
    """Dollars an hour now, and dollars so far. From the rentals alone, so much cheaper than the bill."""
    rows = store.rows(
        "SELECT type, sum(price * open), sum(price * (iif(open, ?, seen_at) - started_at)) / 3600 "
        "FROM rentals WHERE price IS NOT NULL GROUP BY type",
        (now,),
    )
    return {type: hourly for type, hourly, _ in rows}, {type: spent for type, _, spent in rows}


def _line(line: Line) -> CostLine:
    return CostLine(key=line.name, dollars=line.dollars, whole_card_dollars=line.whole_card_dollars)
