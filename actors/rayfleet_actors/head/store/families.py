"""Finds the actions that are part of another: the workers of its Ray cluster, and its further ranks."""

from collections.abc import Container
from typing import NamedTuple

from rayfleet.planning.pricing.cost import attempt_cost
from rayfleet_actors.head.store import removal
from rayfleet_actors.head.store.database import Store
from rayfleet_actors.head.store.rows import json_field

ENDED_WORKERS_KEPT = 100  # for each action

_IS_WORKER = "parent NOT NULL AND group_id IS NULL"
_BY_PARENT = "actions INDEXED BY actions_by_parent"
_MEMBER = ", ".join(
    ["id", *(json_field("record", name) for name in ("number", "rank", "worker.number")), "ended_at NOT NULL"]
)


class Member(NamedTuple):
    id: str
    role: str
    attempt: int  # its latest
    has_ended: bool


def members_of(store: Store, action: str) -> list[Member]:
    """List the group that an action is in, or else the head and the workers of its Ray clusters."""
    rows = store.rows("SELECT group_id, coalesce(parent, id) FROM actions WHERE id = ?", (action,))
    if not rows:
        return []
    ((group, head),) = rows
    test, values = ("group_id = ?", [group]) if group else ("id = ? OR parent = ?", [head, head])
    rows = store.rows(f"SELECT {_MEMBER} FROM actions WHERE {test} ORDER BY seq", values)
    members = []
    for place, (id, attempt, rank, worker, has_ended) in enumerate(rows):
        if group:
            role = f"rank {place if rank is None else rank}"
        else:
            role = "head" if id == head else f"worker {worker}"
        members.append(Member(id, role, attempt if isinstance(attempt, int) else 1, bool(has_ended)))
    return members


def parts_of(store: Store, parent: str) -> dict[str, float | None]:
    """Give the end of each of an action's parts, by id, in the order in which they were made."""
    return dict(store.rows(f"SELECT id, ended_at FROM {_BY_PARENT} WHERE parent = ? ORDER BY seq", (parent,)))


def live_workers(store: Store, parent: str | None = None) -> list[str]:
    """List the workers, of one action or of all, that had not ended before this transaction."""
    test = f"{_IS_WORKER} AND ended_at IS NULL"
    if parent is None:
        rows = store.rows(f"SELECT id FROM actions INDEXED BY live_workers WHERE {test} ORDER BY seq")
    else:
        rows = store.rows(f"SELECT id FROM {_BY_PARENT} WHERE parent = ? AND {test} ORDER BY seq", (parent,))
    return [id for (id,) in rows]


def count_ended_workers(store: Store) -> int:
    return int(store.rows(f"SELECT count(ended_at) FROM {_BY_PARENT} WHERE {_IS_WORKER}")[0][0])


def cost_of_parts(store: Store, parent: str, now: float) -> float | None:
    """Add up what an action's parts have cost, those that were dropped too. None if a price is unknown."""
    rows = store.rows(
        "SELECT price, share, coalesce(attempts.ended_at, ?) - placed_at "
        f"FROM {_BY_PARENT} CROSS JOIN attempts ON action = id WHERE parent = ?",
        (now, parent),
    )
    costs = [attempt_cost(*row) for row in rows]
    costs += [cost for (cost,) in store.rows("SELECT dropped_cost FROM actions WHERE id = ?", (parent,))]
    return None if None in costs else sum(cost or 0.0 for cost in costs)


def drop_old_workers(store: Store, now: float, spared: Container[str], most: int) -> list[str]:
    """Drop all but the latest ended workers of each action. Their cost stays with it, and in the bill."""
    crowded = store.rows(
        f"SELECT parent FROM {_BY_PARENT} WHERE {_IS_WORKER} GROUP BY parent HAVING count(ended_at) > ?",
        (ENDED_WORKERS_KEPT,),
    )
    dropped: list[str] = []
    for (parent,) in crowded:
        older = store.rows(
            f"SELECT id, ended_at FROM {_BY_PARENT} WHERE parent = ? AND ended_at NOT NULL "
            "ORDER BY ended_at DESC LIMIT -1 OFFSET ?",
            (parent, ENDED_WORKERS_KEPT),
        )
        for id, ended_at in older:
            if len(dropped) < most and id not in spared and ended_at < now - removal.ID_RESTS:
                _drop_worker(store, parent, id)
                dropped.append(id)
    return dropped


def _drop_worker(store: Store, parent: str, id: str) -> None:
    for row in store.rows("SELECT price, share, ended_at - placed_at FROM attempts WHERE action = ?", (id,)):
        cost = attempt_cost(*row)
        store.write("UPDATE actions SET dropped_cost = dropped_cost + ? WHERE id = ?", (cost, parent))
    removal.drop_early(store, id)
