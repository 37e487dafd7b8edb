"""Records how long each machine was rented, and reads the bill back."""

import json

from rayfleet.planning.pricing.cost import Line, Rental, Stay, bill
from rayfleet.protocol.exchange import CloudReport, Machine
from rayfleet.protocol.views import CostLine, CostView
from rayfleet.specs.action import DEFAULT_PROJECT
from rayfleet_actors.head.config import FleetConfig
from rayfleet_actors.head.store.database import Store
from rayfleet_actors.head.store.rows import LABELS

# A rental is stamped this often, so one that ends while the scheduler is down is billed this much too long.
_STAMP_EVERY = 60


def record_rentals(store: Store, config: FleetConfig, cloud: CloudReport) -> None:
    """Open, prolong and close rentals, so that they match the cloud's listing."""
    unrecorded = {machine.id: machine for machine in cloud.machines if not machine.stopped}
    for row, node, seen_at in store.rows("SELECT rowid, node, seen_at FROM rentals WHERE open"):
        is_running = unrecorded.pop(node, None) is not None
        if cloud.listed_at <= seen_at:
            continue
        if not is_running:
            end = min(cloud.listed_at, seen_at + _STAMP_EVERY)
            store.write("UPDATE rentals SET open = 0, seen_at = ? WHERE rowid = ?", (end, row))
        elif cloud.listed_at - seen_at >= _STAMP_EVERY:
            store.write("UPDATE rentals SET seen_at = ? WHERE rowid = ?", (cloud.listed_at, row))
    for machine in unrecorded.values():
        offer = config.catalog.get(machine.type)
        _open_rental(store, machine, offer.price if offer else None, cloud.listed_at)


def _open_rental(store: Store, machine: Machine, price: float | None, listed_at: float) -> None:
    ((billed_until,),) = store.rows("SELECT max(seen_at) FROM rentals WHERE node = ?", (machine.id,))
    start = max(machine.launched_at or listed_at, billed_until or 0)
    store.write(
        "INSERT INTO rentals VALUES (?, ?, ?, ?, ?, 1)",
        (machine.id, machine.type, price, start, max(listed_at, start)),
    )


def cost_view(store: Store, now: float, by: str = "action", since: float | None = None) -> CostView:
    """Make the bill. It reaches back as far as the history is kept."""
    since = max(since or 0.0, store.shelf("meta").number("pruned_until") or 0.0)
    rentals = _rentals(store, now, since)
    split = bill(rentals, _stays(store, now, since), by, since)
    open_prices = store.rows("SELECT price FROM rentals WHERE open AND price NOT NULL")
    return CostView(
        by=by,
        lines=[_line(line) for line in (*split.lines, split.idle)],
        total=split.total.dollars or 0.0,
        whole_card_total=split.total.whole_card_dollars or 0.0,
        unpriced_types=sorted({rental.type for rental in rentals if rental.price is None}),
        hourly_now=sum(price for (price,) in open_prices),
    )


def _rentals(store: Store, now: float, since: float) -> list[Rental]:
    sql = "SELECT node, type, price, started_at, iif(open, ?, seen_at) AS until FROM rentals WHERE until > ?"
    return [Rental(*row) for row in store.rows(sql, (now, since))]


def _stays(store: Store, now: float, since: float) -> list[Stay]:
    rows = store.rows(
        "SELECT action, node, placed_at, coalesce(attempts.ended_at, ?) AS until, share, whole_share, "
        f"project, {LABELS} FROM attempts JOIN actions ON id = action WHERE until > ? "
        "UNION ALL SELECT action, node, placed_at, ended_at, share, whole_share, project, labels "
        "FROM removed_attempts WHERE ended_at > ?",
        (now, since, since),
    )
    return [
        Stay(action, node, start, end, share, whole, project or DEFAULT_PROJECT, _labels(labels))
        for action, node, start, end, share, whole, project, labels in rows
    ]


def _labels(text: str) -> dict[str, str]:
    """Read an action's labels, but for any that a bad row has as something other than text."""
    return {name: value for name, value in json.loads(text).items() if isinstance(value, str)}


def totals_by_type(store: Store, now: float) -> tuple[dict[str, float], dict[str, float]]:
    """Give dollars an hour now, and dollars so far. It reads rentals alone, so is quicker than the bill."""
    rows = store.rows(
        "SELECT type, sum(price * open), sum(price * (iif(open, ?, seen_at) - started_at)) / 3600 "
        "FROM rentals WHERE price IS NOT NULL GROUP BY type",
        (now,),
    )
    return {type: hourly for type, hourly, _ in rows}, {type: spent for type, _, spent in rows}


def _line(line: Line) -> CostLine:
    return CostLine(key=line.name, dollars=line.dollars, whole_card_dollars=line.whole_card_dollars)
