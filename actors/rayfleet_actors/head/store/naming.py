"""Lets a word mean its user's own action before anyone else's."""

from rayfleet.errors import Conflict
from rayfleet_actors.head.store.database import Store
from rayfleet_actors.head.store.rows import json_field

WHOLE_ID = "id:"  # before an id, so that no name hides it

_USER = json_field("record", "user")
_OWN_NAMED = f"name = ? AND {_USER} IS ?"
_LIVE = (
    f"SELECT id FROM actions INDEXED BY actions_live_by_name WHERE {_OWN_NAMED} AND ended_at IS NULL LIMIT 3"
)
_LATEST = f"SELECT id FROM actions INDEXED BY actions_by_name WHERE {_OWN_NAMED} ORDER BY seq DESC LIMIT 1"


def own_first(store: Store, reference: str, user: str | None) -> str:
    """Give the id of the user's action with this id or name, or else the word to look up among all."""
    if not reference.isprintable():
        return reference
    if store.rows(f"SELECT 1 FROM actions WHERE id = ? AND {_USER} IS ?", (reference, user)):
        return reference
    named = _own_named(store, reference, user)
    if len(named) > 1:
        raise Conflict(f"{reference!r} fits several actions ({', '.join(named)}); give a whole id.")
    if named:
        return named[0]
    id = reference.removeprefix(WHOLE_ID)
    return id if store.rows("SELECT 1 FROM actions WHERE id = ?", (id,)) else reference


def _own_named(store: Store, name: str, user: str | None) -> list[str]:
    """Find the user's live actions of this name, or else their latest one."""
    live = store.rows(_LIVE, (name, user))
    rows = live or store.rows(_LATEST, (name, user))
    return [id for (id,) in rows]
