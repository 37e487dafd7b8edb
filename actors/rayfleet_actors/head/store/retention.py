"""Drops the oldest history, a batch at a time, so that the store and the logs stay bounded."""

from dataclasses import dataclass

from rayfleet.specs.settings import Retention
from rayfleet_actors.head.store.database import Store
from rayfleet_actors.head.store.rows import json_field
from rayfleet_actors.protocol.messages import AttemptKey

BATCH = 1000
_EVENTS_AN_ACTION = 10
_LEAST_AGE = 600  # an agent refuses for this long to run an attempt of the same id again
_MOST_PROFILES = 10_000


@dataclass(frozen=True)
class Pruned:
    actions: list[str]
    attempts: list[AttemptKey]  # old ones, of actions that are kept


def prune(store: Store, limits: Retention, now: float) -> Pruned:
    oldest = now - limits.age
    ((ended,),) = store.rows("SELECT count(*) FROM actions WHERE ended_at NOT NULL")
    # A group is kept or dropped whole, as it may have to start again.
    first = store.rows(
        "SELECT id, ended_at, group_id FROM actions AS a WHERE ended_at NOT NULL AND NOT EXISTS "
        "(SELECT 1 FROM actions WHERE group_id = a.group_id AND (ended_at IS NULL OR ended_at > a.ended_at)) "
        "ORDER BY ended_at LIMIT ?",
        (BATCH,),
    )
    doomed: list[tuple[str, float]] = []
    for id, at, group in first:
        if at < oldest or (len(doomed) < ended - limits.actions and at < now - _LEAST_AGE):
            members = store.rows("SELECT id, ended_at FROM actions WHERE group_id = ?", (group,))
            doomed += [member for member in members or [(id, at)] if not group or member not in doomed]
    for id, _ in doomed:
        store.write("DELETE FROM actions WHERE id = ?", (id,))
        store.write("DELETE FROM attempts WHERE action = ?", (id,))
    attempts = store.rows(
        "SELECT action, number, attempts.ended_at FROM attempts JOIN actions ON id = action "
        f"WHERE attempts.ended_at < ? AND number < {json_field('actions.record', 'number')} LIMIT ?",
        (oldest, BATCH),
    )
    for action, number, _ in attempts:
        store.write("DELETE FROM attempts WHERE action = ? AND number = ?", (action, number))
    if doomed or attempts:
        meta = store.shelf("meta")
        meta.put("pruned_until", max(meta.get("pruned_until") or 0, *(row[-1] for row in doomed + attempts)))
    store.write("DELETE FROM rentals WHERE NOT open AND seen_at < ?", (oldest,))
    store.write("DELETE FROM shelves WHERE shelf = 'operations' AND CAST(value AS REAL) < ?", (oldest,))
    store.write(
        "DELETE FROM shelves WHERE rowid IN "
        "(SELECT rowid FROM shelves WHERE shelf = 'peaks' ORDER BY rowid DESC LIMIT -1 OFFSET ?)",
        (_MOST_PROFILES,),
    )
    _prune_events(store, limits, oldest)
    return Pruned([id for id, _ in doomed], [AttemptKey(action, number) for action, number, _ in attempts])


def _prune_events(store: Store, limits: Retention, oldest: float) -> None:
    """Only age drops an event that a publisher, with a cursor in that shelf, has yet to deliver."""
    ((low, high),) = store.rows("SELECT (SELECT min(number) FROM events), (SELECT max(number) FROM events)")
    if low is not None:
        delivered = min((cursor for _, cursor in store.shelf("cursors").items()), default=high)
        surplus = min(delivered, high - limits.actions * _EVENTS_AN_ACTION)
        store.write(
            "DELETE FROM events WHERE number < ? AND (at < ? OR number <= ?)",
            (min(low + BATCH * _EVENTS_AN_ACTION, high), oldest, surplus),
        )
