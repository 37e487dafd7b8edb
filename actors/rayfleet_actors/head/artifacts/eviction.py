"""Works out which ended actions must go to free some bytes. It changes nothing."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from rayfleet.specs.action import UPLOADED_CODE
from rayfleet_actors.head.artifacts.garbage import object_is_due, tree_is_due
from rayfleet_actors.head.artifacts.inventory import BATCH, Inventory, pages
from rayfleet_actors.head.store import removal
from rayfleet_actors.head.store.catalog import ObjectRow
from rayfleet_actors.head.store.history import History

FRESH = 3600.0  # seconds for which the results of an ended action are never removed for room

Unit = tuple[str, ...]  # an action, or all of a group


class Eviction:
    """Lets go of the oldest actions on paper, until enough bytes are left without a name.

    Bytes may be shared, so it counts down the names of each tree and object. An action whose bytes all stay
    for the sake of others is not chosen.
    """

    def __init__(self, inventory: Inventory, needed: int) -> None:
        self._inventory = inventory
        self._catalog = inventory.catalog
        self._needed = needed
        self._is_spared = inventory.spared()
        self._tree_names: dict[str, int] = {}  # how many are left
        self._object_names: dict[str, int] = {}
        self._holders: dict[str, set[str]] = defaultdict(set)  # the trees that have let go of each object
        self._freeing: set[str] = set()  # the trees and the code whose going frees something
        self._considered: dict[Unit, list[str]] = {}  # with their trees and code
        self.freed = 0

    @property
    def chosen(self) -> dict[Unit, list[str]]:
        """Those that are to go, oldest first, each with its trees and code."""
        return {unit: held for unit, held in self._considered.items() if not self._freeing.isdisjoint(held)}

    def plan(self) -> Iterator[None]:
        """Yields after each small piece of work."""
        for unit in self._candidates():
            if unit not in self._considered:
                yield from self._consider(unit)
            if self.freed >= self._needed:
                return
            yield

    def _candidates(self) -> Iterator[Unit]:
        store = self._inventory.store
        latest = self._inventory.now() - FRESH
        last = None
        while page := removal.removable(store, BATCH, last):
            for last in page:
                if last.at > latest:
                    return
                yield tuple(History(store).group(last.group)) if last.group else (last.id,)

    def _consider(self, unit: Unit) -> Iterator[None]:
        members = [member for id in unit if (member := removal.standing(self._inventory.store, id))]
        snapshots = [member.snapshot for member in members if member.snapshot]
        if not all(map(self._is_due, snapshots)):
            return  # someone is fetching them
        inputs = [row.tree for id in unit for row in self._inventory.references.inputs(id) if row.tree]
        uploaded = [member.code for member in members if member.code and UPLOADED_CODE.fullmatch(member.code)]
        code = [digest.removeprefix("sha256:") for digest in uploaded]
        self._considered[unit] = [*snapshots, *inputs, *code]
        for row in filter(None, map(self._catalog.object, code)):
            self._let_go_of_object(row, holder=row.name)
        for tree in (*snapshots, *inputs):
            yield from self._let_go_of_tree(tree)

    def _is_due(self, id: str) -> bool:
        tree = self._catalog.tree(id)
        return tree is None or tree_is_due(tree, self._inventory.now(), pressed=True)

    def _let_go_of_tree(self, tree: str) -> Iterator[None]:
        if tree not in self._tree_names:
            self._tree_names[tree] = self._catalog.names_of_tree(tree)
        self._tree_names[tree] -= 1
        if self._tree_names[tree] != 0 or self._is_spared(tree) or not self._is_due(tree):
            return
        for page in pages(partial(self._catalog.contents, tree)):
            for row in page:
                self._let_go_of_object(row, holder=tree)
            yield

    def _let_go_of_object(self, row: ObjectRow, holder: str) -> None:
        if row.name not in self._object_names:
            self._object_names[row.name] = row.trees + self._catalog.names_of_code(row.name)
        self._object_names[row.name] -= 1
        self._holders[row.name].add(holder)
        is_due = object_is_due(row, self._inventory.now(), pressed=True)
        if self._object_names[row.name] == 0 and is_due and not self._is_spared(row.name):
            self.freed += row.size
            self._freeing |= self._holders.pop(row.name)
