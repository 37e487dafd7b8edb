"""The catalog: which objects and trees are stored, and which objects each tree consists of.

A tree's row is written after all its contents and deleted before them, so a tree that has a row is whole.
In between it is listed as *loose*. Triggers count the trees of each object, and the bytes of all objects.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

from rayfleet_actors.head.store.database import Store

# An offered object may have arrived or not. A doomed one is about to be deleted, or already is.
ObjectState = Literal["offered", "present", "doomed"]

_GIVEN = "(SELECT value FROM json_each(?))"


class ObjectRow(NamedTuple):
    name: str
    size: int
    state: ObjectState
    trees: int  # how many contain it
    kept_until: float  # for a transfer that is under way
    wanted_until: float  # for an upload that may be resumed, unless room is short
    origin: str | None  # the file in the head's folder that has its bytes, until they are moved in


class TreeRow(NamedTuple):
    id: str
    manifest: str | None  # None for outputs of the first release, until they are imported
    size: int
    files: int
    used_at: float  # when someone last began or went on to fetch it
    committed_at: float  # 0 once the snapshot for which it was uploaded is saved


_OBJECTS = f"SELECT {', '.join(ObjectRow._fields)} FROM objects"
_TREES = f"SELECT {', '.join(TreeRow._fields)} FROM trees"


class Catalog:
    """Lists come a page at a time, in the order of their names and from after a given one."""

    def __init__(self, store: Store) -> None:
        self._store = store

    # Objects.

    def objects(self, names: Iterable[str]) -> dict[str, ObjectRow]:
        return {row.name: row for row in self._objects(f"WHERE name IN {_GIVEN}", _listed(names))}

    def object(self, name: str) -> ObjectRow | None:
        return next(iter(self._objects("WHERE name = ?", name)), None)

    def all_objects(self, after: str, limit: int) -> list[ObjectRow]:
        return self._objects("WHERE name > ? ORDER BY name LIMIT ?", after, limit)

    def in_no_tree(self, after: str, limit: int) -> list[ObjectRow]:
        return self._page("objects_in_no_tree", "trees = 0", after, limit)

    def offered(self, after: str, limit: int) -> list[ObjectRow]:
        return self._page("objects_offered", "state = 'offered'", after, limit)

    def doubted(self, tree: str, after: str, limit: int) -> list[ObjectRow]:
        """List a tree's objects that may have been lost."""
        clauses = (
            "INDEXED BY objects_offered WHERE state = 'offered' AND name > ? "
            "AND EXISTS (SELECT 1 FROM contents WHERE tree = ? AND object = name) ORDER BY name LIMIT ?"
        )
        return self._objects(clauses, after, tree, limit)

    def doomed(self, after: str, limit: int) -> list[ObjectRow]:
        return self._page("objects_doomed", "state = 'doomed'", after, limit)

    def elsewhere(self, after: str, limit: int) -> list[ObjectRow]:
        return self._page("objects_elsewhere", "origin IS NOT NULL", after, limit)

    def _page(self, index: str, test: str, after: str, limit: int) -> list[ObjectRow]:
        return self._objects(
            f"INDEXED BY {index} WHERE {test} AND name > ? ORDER BY name LIMIT ?", after, limit
        )

    def _objects(self, clauses: str, *values: str | int) -> list[ObjectRow]:
        return list(map(ObjectRow._make, self._store.rows(f"{_OBJECTS} {clauses}", values)))

    def stored_bytes(self) -> int:
        return int(self._store.rows("SELECT total FROM stored_bytes")[0][0])

    def expected_bytes(self, now: float) -> int:
        """Add up the objects of the uploads that are under way, but for those known to have arrived."""
        sql = (
            "SELECT total(size) FROM objects INDEXED BY objects_offered "
            "WHERE state = 'offered' AND kept_until > ?"
        )
        return int(self._store.rows(sql, (now,))[0][0])

    def offer(self, sizes: Mapping[str, int], kept_until: float, wanted_until: float) -> None:
        """Count one more upload that relies on these objects. Those that are not present become offered."""
        self._store.write(
            "INSERT INTO objects (name, size, state, offers, kept_until, wanted_until) "
            "SELECT key, value, 'offered', 1, ?2, ?3 FROM json_each(?1) WHERE true ON CONFLICT DO UPDATE SET "
            "offers = offers + 1, kept_until = max(kept_until, ?2), "
            "wanted_until = iif(state = 'present', wanted_until, ?3), "
            "size = iif(state = 'present', size, excluded.size), "
            "state = iif(state = 'present', state, 'offered')",
            (json.dumps(sizes), kept_until, wanted_until),
        )

    def withdraw_offer(self, names: Iterable[str]) -> None:
        """Count one upload less, as its tree now keeps these objects.

        An offer that was repeated or abandoned leaves the count too high, so the object waits out its time.
        """
        self._store.write(
            "UPDATE objects SET offers = max(offers - 1, 0), kept_until = iif(offers > 1, kept_until, 0), "
            f"wanted_until = 0 WHERE name IN {_GIVEN}",
            (_listed(names),),
        )

    def mark_present(self, sizes: Mapping[str, int], kept_until: float, wanted_until: float) -> None:
        self._store.write(
            "INSERT INTO objects (name, size, state, kept_until, wanted_until) "
            "SELECT key, value, 'present', ?2, ?3 FROM json_each(?1) WHERE true "
            "ON CONFLICT DO UPDATE SET state = 'present', size = excluded.size",
            (json.dumps(sizes), kept_until, wanted_until),
        )

    def keep_object(self, name: str, until: float) -> None:
        sql = "UPDATE objects SET kept_until = ?, offers = offers + 1 WHERE name = ?"
        self._store.write(sql, (until, name))

    def set_origin(self, name: str, origin: str | None, size: int) -> None:
        self._store.write("UPDATE objects SET origin = ?, size = ? WHERE name = ?", (origin, size, name))

    def lose_origin(self, name: str) -> None:
        """Have an object looked for in its own place from now on."""
        changes = "origin = NULL, state = iif(state = 'present', 'offered', state)"
        self._store.write(f"UPDATE objects SET {changes} WHERE name = ?", (name,))

    def doubt(self, names: Iterable[str]) -> None:
        sql = f"UPDATE objects SET state = 'offered' WHERE state = 'present' AND name IN {_GIVEN}"
        self._store.write(sql, (_listed(names),))

    def doubt_neighbours(self, object: str) -> None:
        """Take back that any object is present which shares a tree with this one."""
        self._store.write(
            "UPDATE objects SET state = 'offered' WHERE state = 'present' AND origin IS NULL AND name IN "
            "(SELECT object FROM contents WHERE tree IN (SELECT tree FROM contents WHERE object = ?))",
            (object,),
        )

    def doubt_all(self) -> None:
        """Take back that any object is present, but for those which have yet to be moved in."""
        self._store.write("UPDATE objects SET state = 'offered' WHERE state = 'present' AND origin IS NULL")

    def doom(self, names: Iterable[str]) -> None:
        self._store.write(f"UPDATE objects SET state = 'doomed' WHERE name IN {_GIVEN}", (_listed(names),))

    def forget(self, names: Iterable[str]) -> None:
        self._store.write(f"DELETE FROM objects WHERE name IN {_GIVEN}", (_listed(names),))

    # Trees.

    def tree(self, id: str) -> TreeRow | None:
        rows = self._store.rows(f"{_TREES} WHERE id = ?", (id,))
        return TreeRow(*rows[0]) if rows else None

    def trees(self, after: str, limit: int) -> list[TreeRow]:
        rows = self._store.rows(f"{_TREES} WHERE id > ? ORDER BY id LIMIT ?", (after, limit))
        return list(map(TreeRow._make, rows))

    def put_tree(self, tree: TreeRow) -> None:
        self._store.write("REPLACE INTO trees VALUES (?, ?, ?, ?, ?, ?)", tree)
        self._store.write("DELETE FROM loose_trees WHERE id = ?", (tree.id,))

    def drop_tree(self, id: str) -> None:
        self._store.write("DELETE FROM trees WHERE id = ?", (id,))
        self._store.write("INSERT OR IGNORE INTO loose_trees VALUES (?)", (id,))

    def set_times(self, id: str, used_at: float, committed_at: float) -> None:
        sql = "UPDATE trees SET used_at = ?, committed_at = ? WHERE id = ?"
        self._store.write(sql, (used_at, committed_at, id))

    def use_trees_of(self, object: str, now: float, unless_since: float) -> None:
        """Note that each tree with this object may be being fetched. Nothing is written if that is known."""
        stale = "used_at < ? AND id IN (SELECT tree FROM contents WHERE object = ?)"
        if self._store.rows(f"SELECT 1 FROM trees WHERE {stale} LIMIT 1", (unless_since, object)):
            self._store.write(f"UPDATE trees SET used_at = ? WHERE {stale}", (now, unless_since, object))

    # Their contents.

    def contents(self, tree: str, after: str, limit: int) -> list[ObjectRow]:
        clauses = "JOIN contents ON object = name WHERE tree = ? AND object > ? ORDER BY object LIMIT ?"
        return self._objects(clauses, tree, after, limit)

    def add_contents(self, tree: str, objects: Iterable[str]) -> None:
        if self.tree(tree) is None:
            self._store.write("INSERT OR IGNORE INTO loose_trees VALUES (?)", (tree,))
        sql = "INSERT OR IGNORE INTO contents SELECT ?, value FROM json_each(?)"
        self._store.write(sql, (tree, _listed(objects)))

    def remove_contents(self, tree: str, objects: Iterable[str]) -> None:
        sql = f"DELETE FROM contents WHERE tree = ? AND object IN {_GIVEN}"
        self._store.write(sql, (tree, _listed(objects)))

    def loose_trees(self, after: str, limit: int) -> list[str]:
        rows = self._store.rows("SELECT id FROM loose_trees WHERE id > ? ORDER BY id LIMIT ?", (after, limit))
        return [id for (id,) in rows]

    def forget_loose(self, tree: str) -> None:
        self._store.write("DELETE FROM loose_trees WHERE id = ?", (tree,))

    # Who names them.

    def names_of_tree(self, tree: str) -> int:
        """Count the snapshots and the inputs that are this tree."""
        sql = (
            "SELECT (SELECT count(*) FROM snapshots WHERE tree = ?1) "
            "+ (SELECT count(*) FROM inputs WHERE tree = ?1)"
        )
        return int(self._store.rows(sql, (tree,))[0][0])

    def names_of_code(self, object: str) -> int:
        """Count the actions whose code is this object."""
        sql = "SELECT count(*) FROM actions WHERE code = 'sha256:' || ?"
        return int(self._store.rows(sql, (object,))[0][0])

    def named_trees(self, trees: Iterable[str]) -> set[str]:
        return self._chosen(
            trees,
            "EXISTS (SELECT 1 FROM snapshots WHERE tree = value) "
            "OR EXISTS (SELECT 1 FROM inputs WHERE tree = value)",
        )

    def named_as_code(self, objects: Iterable[str]) -> set[str]:
        return self._chosen(objects, "EXISTS (SELECT 1 FROM actions WHERE code = 'sha256:' || value)")

    def _chosen(self, names: Iterable[str], test: str) -> set[str]:
        rows = self._store.rows(f"SELECT value FROM json_each(?) WHERE {test}", (_listed(names),))
        return {name for (name,) in rows}

    def actions_with_snapshot(self, tree: str) -> list[str]:
        return [id for (id,) in self._store.rows("SELECT action FROM snapshots WHERE tree = ?", (tree,))]


def _listed(names: Iterable[str]) -> str:
    return json.dumps(sorted(names))
