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
    """Drop one batch of what is past the limits. The caller removes the logs and outputs of the result."""
    oldest = now - limits.age
    actions = _drop_actions(store, limits, now)
    attempts = _drop_attempts(store, oldest)
    _note_pruned_until(store, [*actions.values(), *attempts.values()])
    _prune_small_records(store, oldest)
    _prune_events(store, limits, oldest)
    return Pruned(list(actions), list(attempts))


def _drop_actions(store: Store, limits: Retention, now: float) -> dict[str, float]:
    """Drop ended actions that are too old or too many. A group goes whole, as it may have to start again."""
    ((ended,),) = store.rows("SELECT count(*) FROM actions WHERE ended_at NOT NULL")
    surplus = ended - limits.actions
    earliest = store.rows(
        "SELECT id, ended_at, group_id FROM actions AS a WHERE ended_at NOT NULL AND NOT EXISTS "
        "(SELECT 1 FROM actions WHERE group_id = a.group_id AND (ended_at IS NULL OR ended_at > a.ended_at)) "
        "ORDER BY ended_at LIMIT ?",
        (BATCH,),
    )
    doomed: dict[str, float] = {}
    for id, at, group in earliest:
        is_too_old = at < now - limits.age
        is_surplus = len(doomed) < surplus and at < now - _LEAST_AGE
        if is_too_old or is_surplus:
            members = store.rows("SELECT id, ended_at FROM actions WHERE group_id = ?", (group,))
            doomed.update(members or [(id, at)])
    for id in doomed:
        store.write("DELETE FROM actions WHERE id = ?", (id,))
        store.write("DELETE FROM attempts WHERE action = ?", (id,))
    return doomed


def _drop_attempts(store: Store, oldest: float) -> dict[AttemptKey, float]:
    """Drop old attempts, but never an action's present one. Returns when each ended."""
    rows = store.rows(
        "SELECT action, number, attempts.ended_at FROM attempts JOIN actions ON id = action "
        f"WHERE attempts.ended_at < ? AND number < {json_field('actions.record', 'number')} LIMIT ?",
        (oldest, BATCH),
    )
    doomed = {AttemptKey(action, number): at for action, number, at in rows}
    for key in doomed:
        store.write("DELETE FROM attempts WHERE action = ? AND number = ?", key)
    return doomed


def _note_pruned_until(store: Store, endings: list[float]) -> None:
    """Record from when the history is whole, which is as far back as the bill can reach."""
    if endings:
        meta = store.shelf("meta")
        meta.put("pruned_until", max(meta.number("pruned_until") or 0, *endings))


def _prune_small_records(store: Store, oldest: float) -> None:
    store.write("DELETE FROM rentals WHERE NOT open AND seen_at < ?", (oldest,))
    store.write("DELETE FROM shelves WHERE shelf = 'operations' AND CAST(value AS REAL) < ?", (oldest,))
    store.write(
        "DELETE FROM shelves WHERE rowid IN "
        "(SELECT rowid FROM shelves WHERE shelf = 'peaks' ORDER BY rowid DESC LIMIT -1 OFFSET ?)",
        (_MOST_PROFILES,),
    )


def _prune_events(store: Store, limits: Retention, oldest: float) -> None:
    """Drop events that are too old or too many. Only age drops one that a publisher has yet to deliver."""
    ((low, high),) = store.rows("SELECT (SELECT min(number) FROM events), (SELECT max(number) FROM events)")
    if low is None:
        return
    delivered = min(store.shelf("cursors").loaded(int).values(), default=high)
    last_surplus = min(delivered, high - limits.actions * _EVENTS_AN_ACTION)
    batch_end = min(low + BATCH * _EVENTS_AN_ACTION, high)
    store.write(
        "DELETE FROM events WHERE number < ? AND (at < ? OR number <= ?)", (batch_end, oldest, last_surplus)
    )
