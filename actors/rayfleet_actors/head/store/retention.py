"""Drops the oldest history, a batch at a time, so that the store and the logs stay bounded."""

from collections.abc import Container
from dataclasses import dataclass

from rayfleet.planning.placement.crowding import MOST_PROFILES
from rayfleet.protocol.views import ENDED_STATES
from rayfleet.specs.settings import Retention
from rayfleet_actors.head.store import families, removal
from rayfleet_actors.head.store.database import Store
from rayfleet_actors.head.store.history import History
from rayfleet_actors.head.store.rows import json_field
from rayfleet_actors.protocol.messages import AttemptKey

_BATCH = 100
_EVENTS_AN_ACTION = 10
_STRIDE = 10_000  # events; far fewer than the numbers that a restored head skips


@dataclass(frozen=True)
class Pruned:
    actions: list[str]
    attempts: list[AttemptKey]  # old ones, of actions that are kept
    is_partial: bool  # more may be past the limits


def prune(store: Store, limits: Retention, now: float, named_workers: Container[str] = ()) -> Pruned:
    """Drop one batch of what is past the limits. The caller removes the logs of the result.

    A worker that its cluster still names is kept, or it would be made again.
    """
    oldest = now - limits.age
    actions = _drop_actions(store, limits, now)
    # Looking for old attempts passes over those of old actions, so it waits until these are gone.
    attempts = _drop_attempts(store, oldest) if len(actions) < _BATCH else {}
    removed = _drop_removed_attempts(store, min(oldest, now - removal.ID_RESTS))
    _note_pruned_until(store, [*actions.values(), *attempts.values(), *removed])
    _prune_small_records(store, oldest)
    events = _prune_events(store, limits, oldest)
    workers = families.drop_old_workers(store, now, named_workers, _BATCH)
    is_partial = max(len(actions), len(attempts), len(workers), events / _EVENTS_AN_ACTION) >= _BATCH
    return Pruned([*actions, *workers], list(attempts), is_partial)


def _drop_actions(store: Store, limits: Retention, now: float) -> dict[str, float]:
    """Drop ended actions that are too old or too many. A group goes whole, as it may have to start again."""
    counts = History(store).counts()
    ended = sum(counts.get(state, 0) for state in ENDED_STATES)
    surplus = ended - families.count_ended_workers(store) - limits.actions
    doomed: dict[str, float] = {}
    parts: dict[str, float] = {}
    for at, _, id, group in removal.removable(store, _BATCH):
        its_parts = {part: end or at for part, end in families.parts_of(store, id).items()}
        last_end = max([at, *its_parts.values()])
        is_too_old = last_end < now - limits.age
        is_surplus = len(doomed) < surplus and last_end < now - removal.ID_RESTS
        if is_too_old or is_surplus:
            members = store.rows("SELECT id, ended_at FROM actions WHERE group_id = ?", (group,))
            doomed.update(members or [(id, at)])
            parts |= its_parts
        if len(parts) >= _BATCH:
            break
    doomed |= parts
    removal.drop(store, doomed)
    return doomed


def _drop_attempts(store: Store, oldest: float) -> dict[AttemptKey, float]:
    """Drop old attempts, but never an action's present one. Returns when each ended."""
    rows = store.rows(
        "SELECT action, number, attempts.ended_at FROM attempts JOIN actions ON id = action "
        f"WHERE attempts.ended_at < ? AND number < {json_field('actions.record', 'number')} LIMIT ?",
        (oldest, _BATCH),
    )
    doomed = {AttemptKey(action, number): at for action, number, at in rows}
    for key in doomed:
        store.write("DELETE FROM attempts WHERE action = ? AND number = ?", key)
    return doomed


def _drop_removed_attempts(store: Store, oldest: float) -> list[float]:
    """Drop what the bill has kept of actions that were removed early. Returns when the last of it ended."""
    ((last,),) = store.rows("SELECT max(ended_at) FROM removed_attempts WHERE ended_at < ?", (oldest,))
    if last is None:
        return []
    store.write("DELETE FROM removed_attempts WHERE ended_at < ?", (oldest,))
    return [last]


def _note_pruned_until(store: Store, endings: list[float]) -> None:
    """Record from when the history is whole, which is as far back as the bill can reach."""
    if endings:
        meta = store.shelf("meta")
        meta.put("pruned_until", max(meta.number("pruned_until") or 0, *endings))


def _prune_small_records(store: Store, oldest: float) -> None:
    store.write("DELETE FROM rentals WHERE NOT open AND seen_at < ?", (oldest,))
    store.write("DELETE FROM shelves WHERE shelf = 'operations' AND CAST(value AS REAL) < ?", (oldest,))
    for shelf in ("peaks", "utilization"):
        store.write(
            "DELETE FROM shelves WHERE rowid IN "
            "(SELECT rowid FROM shelves WHERE shelf = ? ORDER BY rowid DESC LIMIT -1 OFFSET ?)",
            (shelf, MOST_PROFILES),
        )


def _prune_events(store: Store, limits: Retention, oldest: float) -> int:
    """Drop events that are too old or too many, and count them.

    Only age drops one that a publisher has yet to deliver.
    """
    ((low, high),) = store.rows("SELECT (SELECT min(number) FROM events), (SELECT max(number) FROM events)")
    if low is None:
        return 0
    delivered = min(store.shelf("cursors").loaded(int).values(), default=high)
    last_surplus = min(delivered, _last_surplus_event(store, limits.actions * _EVENTS_AN_ACTION, low, high))
    batch_end = min(low + _BATCH * _EVENTS_AN_ACTION, high)
    sql = "DELETE FROM events WHERE number < ? AND (at < ? OR number <= ?) RETURNING number"
    return len(store.rows(sql, (batch_end, oldest, last_surplus)))


def _last_surplus_event(store: Store, most: int, low: int, high: int) -> int:
    """Count back from the latest event, as a restored head leaves a gap in their numbers. 0 if none is."""
    if high - low < most:
        return 0
    number = high
    for counted in range(0, most, _STRIDE):
        earlier = _event_before(store, number, min(_STRIDE, most - counted))
        if earlier is None:
            return 0
        number = earlier
    return number


def _event_before(store: Store, number: int, count: int) -> int | None:
    """Find the event that is `count` before this one. Only across a gap must the events be gone through."""
    rows = store.rows("SELECT number FROM events WHERE number = ?", (number - count,)) or store.rows(
        "SELECT number FROM events WHERE number <= ? ORDER BY number DESC LIMIT 1 OFFSET ?", (number, count)
    )
    return int(rows[0][0]) if rows else None
