"""The columns of an action and an attempt, and SQL that reads their JSON without failing on a bad row."""

from typing import NamedTuple

from rayfleet.protocol.views import State


class ActionRow(NamedTuple):
    seq: int
    id: str
    service: str | None
    group_id: str | None
    parent: str | None
    state: State
    ended_at: float | None
    spec: str
    record: str


class AttemptRow(NamedTuple):
    number: int
    node: str
    placed_at: float
    ended_at: float | None
    share: float
    whole_share: float
    price: float | None
    record: str


def valid_json(column: str) -> str:
    """Give SQL for a JSON column, or `{}` where it is malformed: one such row would fail a whole query."""
    return f"iif(json_valid({column}), {column}, '{{}}')"


def json_field(column: str, name: str) -> str:
    """Give SQL for one field of a JSON column, which is NULL where the column is malformed."""
    return f"json_extract({valid_json(column)}, '$.{name}')"


# The labels of a row of `actions`, as the text of a JSON object.
LABELS = (
    f"iif(json_type({valid_json('spec')}, '$.labels') = 'object', json_extract(spec, '$.labels'), '{{}}')"
)
