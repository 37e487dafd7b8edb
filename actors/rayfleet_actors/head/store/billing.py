"""Records how long each machine was rented, and reads the bill back."""

import json
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

from rayfleet.planning.pricing.cost import Line, Rental, Stay, bill_in_steps
from rayfleet.planning.steps import Steps, gathered, let_go
from rayfleet.protocol.exchange import CloudReport, Machine
from rayfleet.protocol.views import CostLine, CostView
from rayfleet.specs.action import DEFAULT_PROJECT
from rayfleet_actors.head.config import FleetConfig
from rayfleet_actors.head.store.database import Store
from rayfleet_actors.head.store.rows import LABELS

# A rental is stamped this often, so one that ends while the scheduler is down is billed this much too long.
_STAMP_EVERY = 60
_PAGE = 100


def record_rentals(store: Store, config: FleetConfig, cloud: CloudReport, holders: Mapping[str, str]) -> None:
    """Open, prolong and close rentals, so that they match the cloud's listing.

    `holders` says which machines work for the "fleet", which for plain "ray", and which are kept "warm".
    A rental has one holder.
    """
    unrecorded = {machine.id: machine for machine in cloud.machines if not machine.stopped}
    for row, node, seen_at, holder in store.rows(
        "SELECT rowid, node, seen_at, holder FROM rentals WHERE open"
    ):
        machine = unrecorded.pop(node, None)
        if holder is None and node in holders:  # its boot is charged to whom it was rented for
            holder = holders[node]
            store.write("UPDATE rentals SET holder = ? WHERE rowid = ?", (holder, row))
        if cloud.listed_at <= seen_at:
            continue
        if machine is None:
            _close_rental(store, row, min(cloud.listed_at, seen_at + _STAMP_EVERY))
        elif holders.get(node, holder) != holder:
            _close_rental(store, row, cloud.listed_at)
            unrecorded[node] = machine
        elif cloud.listed_at - seen_at >= _STAMP_EVERY:
            store.write("UPDATE rentals SET seen_at = ? WHERE rowid = ?", (cloud.listed_at, row))
    for machine in unrecorded.values():
        offer = config.catalog.get(machine.type)
        _open_rental(store, machine, offer.price if offer else None, cloud.listed_at, holders.get(machine.id))


def _close_rental(store: Store, row: int, end: float) -> None:
    store.write("UPDATE rentals SET open = 0, seen_at = ? WHERE rowid = ?", (end, row))


def _open_rental(
    store: Store, machine: Machine, price: float | None, listed_at: float, holder: str | None
) -> None:
    ((billed_until,),) = store.rows("SELECT max(seen_at) FROM rentals WHERE node = ?", (machine.id,))
    start = max(machine.launched_at or listed_at, billed_until or 0)
    store.write(
        "INSERT INTO rentals VALUES (?, ?, ?, ?, ?, 1, ?)",
        (machine.id, machine.type, price, start, max(listed_at, start), holder),
    )


def cost_view(store: Store, now: float, by: str = "action", since: float | None = None) -> Steps[CostView]:
    """Make the bill up to `now`. It reaches back as far as the history is kept."""
    since = max(since or 0.0, store.shelf("meta").number("pruned_until") or 0.0)
    ((hourly_now,),) = store.rows("SELECT total(price) FROM rentals WHERE open")
    rentals = yield from gathered(_rentals(store, now), _PAGE)
    seen: set[object] = set()
    stays = _stays(store, now, since, seen, with_labels=by.startswith("label:"))
    split = yield from bill_in_steps(rentals, stays, by, since)
    others = [line for line in (split.plain_ray, split.warm) if line.node_hours]
    lines = yield from gathered(map(_line, chain(split.lines, others, [split.idle])), _PAGE)
    yield from let_go(seen)
    yield from let_go(split.lines)
    return CostView(
        by=by,
        lines=lines,
        total=split.total.dollars or 0.0,
        whole_card_total=split.total.whole_card_dollars or 0.0,
        unpriced_types=sorted({one.type for one in rentals if one.price is None and one.end > since}),
        hourly_now=hourly_now,
    )


def _rentals(store: Store, now: float) -> Iterator[Rental]:
    sql = "SELECT rowid, node, type, price, started_at, seen_at, open, holder FROM rentals WHERE rowid > ?"
    for row in _paged(store, f"{sql} ORDER BY rowid", start=(0,)):
        node, type, price, start, seen_at, is_open, holder = row
        end = now if is_open else seen_at
        yield Rental(node, type, price, start, end, plain_ray=holder == "ray", warm=holder == "warm")


def _stays(store: Store, now: float, since: float, seen: set[object], with_labels: bool) -> Iterator[Stay]:
    """Read the attempts that still run, then the ended ones, then those of removed actions.

    The scheduler goes on between pages, but an attempt only ever moves forward in that order. So none is
    missed, and `seen` keeps any from counting twice.
    """
    columns = "action, parent, node, placed_at, a.ended_at, share, whole_share, project"
    kept = (
        f"{columns}, {LABELS if with_labels else 'NULL'} FROM attempts AS a CROSS JOIN actions ON id = action"
    )
    removed = f"{columns}, {'labels' if with_labels else 'NULL'} FROM removed_attempts AS a"
    running = f"SELECT a.rowid, {kept} WHERE a.ended_at IS NULL AND a.rowid > ? ORDER BY a.rowid"
    by_end = "WHERE (a.ended_at, a.rowid) > (?, ?) ORDER BY a.ended_at, a.rowid"
    rows = chain(
        _paged(store, running, start=(0,)),
        _paged(store, f"SELECT a.ended_at, a.rowid, {kept} {by_end}", start=(since, 0)),
        _paged(store, f"SELECT a.rowid, {removed} WHERE a.rowid > ? ORDER BY a.rowid", start=(0,)),
    )
    for action, parent, node, start, ended_at, share, whole_share, project, labels in rows:
        end = now if ended_at is None else min(ended_at, now)
        if (action, start, end) not in seen:
            seen.add((action, start, end))
            payer = parent or action
            yield Stay(
                payer, node, start, end, share, whole_share, project or DEFAULT_PROJECT, _labels(labels)
            )


def _paged(store: Store, sql: str, start: tuple[float, ...]) -> Iterator[tuple[Any, ...]]:
    """Run a query page by page. Its first columns are the position that its parameters continue from."""
    width = len(start)
    while page := store.rows(f"{sql} LIMIT {_PAGE}", start):
        yield from (row[width:] for row in page)
        start = page[-1][:width]


def _labels(text: str | None) -> dict[str, str]:
    """Read an action's labels, but for any that a bad row has as something other than text."""
    if text is None:
        return {}
    return {name: value for name, value in json.loads(text).items() if isinstance(value, str)}


def totals_by_type(store: Store, now: float) -> tuple[dict[str, float], dict[str, float]]:
    """Give dollars an hour now, and dollars so far. It reads rentals alone, so is quicker than the bill."""
    rows = store.rows(
        "SELECT type, sum(price * open), sum(price * max(iif(open, ?, seen_at) - started_at, 0)) / 3600 "
        "FROM rentals WHERE price IS NOT NULL GROUP BY type",
        (now,),
    )
    return {type: hourly for type, hourly, _ in rows}, {type: spent for type, _, spent in rows}


def _line(line: Line) -> CostLine:
    return CostLine(key=line.name, dollars=line.dollars, whole_card_dollars=line.whole_card_dollars)
