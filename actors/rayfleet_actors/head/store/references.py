"""Which stored trees each action names, as its inputs and as its outputs. Collection spares them all."""

import json
from collections.abc import Iterable
from typing import NamedTuple

from rayfleet.storage.snapshots import Snapshot
from rayfleet_actors.head.store.database import Store


class InputRow(NamedTuple):
    name: str
    source: str | None  # the action whose outputs it is
    tree: str | None  # None for a URL, and for outputs until the first launch settles which they are
    size: int  # in bytes; 0 while it is not known


class References:
    def __init__(self, store: Store) -> None:
        self._store = store

    def tree_size(self, tree: str) -> int | None:
        """Give the bytes of a tree's files, or None if there is no such tree."""
        rows = self._store.rows("SELECT size FROM trees WHERE id = ?", (tree,))
        return rows[0][0] if rows else None

    def snapshot(self, action: str) -> Snapshot | None:
        rows = self._store.rows("SELECT record FROM snapshots WHERE action = ?", (action,))
        return Snapshot(**json.loads(rows[0][0])) if rows else None

    def put_snapshot(self, action: str, snapshot: Snapshot) -> None:
        row = (action, snapshot.tree, json.dumps(vars(snapshot)))
        self._store.write("REPLACE INTO snapshots VALUES (?, ?, ?)", row)

    def inputs(self, action: str) -> list[InputRow]:
        sql = "SELECT name, source, tree, size FROM inputs WHERE action = ? ORDER BY name"
        return list(map(InputRow._make, self._store.rows(sql, (action,))))

    def awaiting_outputs(self, source: str) -> set[str]:
        """Name the actions that are to read this one's outputs, and have not been given any yet."""
        sql = "SELECT action FROM inputs INDEXED BY inputs_by_source WHERE source = ? AND tree IS NULL"
        return {action for (action,) in self._store.rows(sql, (source,))}

    def put_inputs(self, action: str, inputs: Iterable[InputRow]) -> None:
        self._store.write("DELETE FROM inputs WHERE action = ?", (action,))
        for row in inputs:
            self._store.write("INSERT INTO inputs VALUES (?, ?, ?, ?, ?)", (action, *row))
