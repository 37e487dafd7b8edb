"""Finds the ended actions that may be removed, and removes them from the store."""

from collections.abc import Iterable
from typing import NamedTuple

from rayfleet_actors.head.store.database import Store
from rayfleet_actors.head.store.rows import LABELS, json_field

ID_RESTS = 600  # seconds: an agent refuses for this long to run an attempt of the same id again

# The ended actions, with each group stood for by those of its members that ended last. Left out is what a
# live action reads, and the rest of its group: a group goes whole, as it may have to start again.
# A worker is left out too, as it goes with its parent, once all the parent's workers have ended.
_REMOVABLE = """
    WITH needed AS MATERIALIZED (
        SELECT DISTINCT source.id, source.group_id FROM inputs INDEXED BY inputs_by_source
        CROSS JOIN actions AS reader ON reader.id = inputs.action
        CROSS JOIN actions AS source ON source.id = inputs.source
        WHERE inputs.source NOT NULL AND reader.ended_at IS NULL
    )
    SELECT ended_at, seq, id, group_id FROM actions AS a INDEXED BY actions_by_end
    WHERE ended_at NOT NULL AND (ended_at, seq) > (?, ?)
    AND NOT EXISTS (
        SELECT 1 FROM actions WHERE group_id = a.group_id AND (ended_at IS NULL OR ended_at > a.ended_at)
    )
    AND (parent IS NULL OR group_id NOT NULL OR NOT EXISTS (SELECT 1 FROM actions WHERE id = a.parent))
    AND NOT EXISTS (SELECT 1 FROM actions WHERE parent = a.id AND ended_at IS NULL)
    AND id NOT IN (SELECT id FROM needed)
    AND (group_id IS NULL OR group_id NOT IN (SELECT group_id FROM needed WHERE group_id NOT NULL))
    ORDER BY ended_at, seq LIMIT ?
"""


class Ended(NamedTuple):
    at: float
    seq: int
    id: str
    group: str | None


class Standing(NamedTuple):
    """What decides whether an action may be removed, and what that would free."""

    id: str
    state: str
    ended_at: float | None
    group: str | None
    parent: str | None
    code: str | None
    snapshot: str | None  # its tree
    attempt: int | None  # the number of its present attempt; None if its record cannot be read


def removable(store: Store, limit: int, after: Ended | None = None) -> list[Ended]:
    """List the ended actions that nothing live needs, oldest first."""
    position = (after.at, after.seq) if after else (-1, 0)
    return list(map(Ended._make, store.rows(_REMOVABLE, (*position, limit))))


def standing(store: Store, action: str) -> Standing | None:
    rows = store.rows(
        "SELECT id, state, ended_at, group_id, parent, code, (SELECT tree FROM snapshots WHERE action = id), "
        f"{json_field('actions.record', 'number')} FROM actions WHERE id = ?",
        (action,),
    )
    return Standing(*rows[0]) if rows else None


def last_placed(store: Store, action: str) -> int:
    """Give the number of the last attempt that was given a node, or 0."""
    return int(store.rows("SELECT coalesce(max(number), 0) FROM attempts WHERE action = ?", (action,))[0][0])


def live_reader(store: Store, source: str) -> str | None:
    """Name a live action that has this one's outputs as an input."""
    rows = store.rows(
        "SELECT id FROM inputs CROSS JOIN actions ON id = action "
        "WHERE source = ? AND ended_at IS NULL LIMIT 1",
        (source,),
    )
    return rows[0][0] if rows else None


def drop(store: Store, actions: Iterable[str]) -> None:
    """Delete actions with their attempts, and thereby let go of their trees and code."""
    for id in actions:
        store.write("DELETE FROM actions WHERE id = ?", (id,))
        store.write("DELETE FROM attempts WHERE action = ?", (id,))
        store.write("DELETE FROM snapshots WHERE action = ?", (id,))
        store.write("DELETE FROM inputs WHERE action = ?", (id,))
        store.write("DELETE FROM namesakes WHERE action = ?", (id,))


def drop_early(store: Store, action: str) -> None:
    """Drop an action from the midst of the history. What the bill needs of its attempts stays."""
    store.write(
        "INSERT INTO removed_attempts SELECT action, node, placed_at, "
        f"coalesce(attempts.ended_at, actions.ended_at), share, whole_share, project, {LABELS}, parent "
        "FROM attempts JOIN actions ON id = action WHERE action = ? ORDER BY number",
        (action,),
    )
    drop(store, [action])


def id_rests_until(store: Store, action: str) -> float:
    """Say from when the id of a removed action may be used again. It is in the past for any other id."""
    ((ended_at,),) = store.rows("SELECT max(ended_at) FROM removed_attempts WHERE action = ?", (action,))
    return ended_at + ID_RESTS if ended_at else 0.0
