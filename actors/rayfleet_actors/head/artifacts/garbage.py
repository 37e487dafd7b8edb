"""Decides what nothing names any more, and takes it out of the catalog. Synchronous, as the inventory is.

A tree is dropped, then its contents, and then each object that is left in no tree is doomed. Only when the
copy knows of that is the object deleted, and last of all its row.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager

from rayfleet.errors import Unavailable
from rayfleet_actors.head.artifacts.inventory import (
    BATCH,
    RESUMABLE,
    TRANSFER_KEPT,
    UPLOAD_KEPT,
    Inventory,
    pages,
)
from rayfleet_actors.head.store.catalog import ObjectRow, TreeRow

_LATE_DELETION = 60.0  # seconds for which a request that got no answer may still be carried out


def tree_is_due(tree: TreeRow, now: float, pressed: bool) -> bool:
    """Say whether a tree may go if nothing names it. `pressed` is for when room is short."""
    awaited = UPLOAD_KEPT if pressed else RESUMABLE
    was_used = tree.used_at > 0 and tree.used_at + TRANSFER_KEPT > now
    is_awaited = tree.committed_at > 0 and tree.committed_at + awaited > now
    return not (was_used or is_awaited)


def object_is_due(row: ObjectRow, now: float, pressed: bool) -> bool:
    """Say whether an object may go if it is in no tree, and nobody's code."""
    return row.kept_until <= now and (pressed or row.wanted_until <= now)


class Garbage:
    """Only one caller at a time may go through these steps."""

    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self._catalog = inventory.catalog
        self._deleting: set[str] = set()
        self._in_doubt: dict[str, float] = {}  # until when

    def drop_trees(self, pressed: bool) -> Iterator[None]:
        for page in pages(self._catalog.trees):
            self.drop_unnamed(page, pressed)
            yield

    def drop_unnamed(self, trees: Sequence[TreeRow], pressed: bool = False) -> None:
        now = self._inventory.now()
        due = [tree.id for tree in trees if tree_is_due(tree, now, pressed)]
        if unnamed := self._unspared(due, self._catalog.named_trees):
            with self._inventory.store.transaction():
                for tree in unnamed:
                    self._catalog.drop_tree(tree)

    def doom_objects(self, pressed: bool) -> Iterator[None]:
        yield from self._empty_loose_trees()
        for page in pages(self._catalog.in_no_tree):
            now = self._inventory.now()
            due = [row.name for row in page if row.state != "doomed" and object_is_due(row, now, pressed)]
            if unnamed := self._unspared(due, self._catalog.named_as_code):
                self._catalog.doom(unnamed)
            yield

    def _unspared(self, names: list[str], named: Callable[[list[str]], set[str]]) -> list[str]:
        unnamed = set(names) - named(names)
        if not unnamed:
            return []
        is_spared = self._inventory.spared()
        return sorted(name for name in unnamed if not is_spared(name))

    def _empty_loose_trees(self) -> Iterator[None]:
        """Let go of the contents of trees that were dropped, or whose commit broke off."""
        after = ""
        while loose := self._catalog.loose_trees(after, BATCH):
            with self._inventory.store.transaction():
                after = self._empty_some(loose) or after
            yield

    def _empty_some(self, loose: list[str]) -> str | None:
        """Do one batch of work, and name the last tree that needs no more."""
        is_spared = self._inventory.spared()
        left = BATCH
        done = None
        for tree in loose:
            if not is_spared(tree):
                objects = [row.name for row in self._catalog.contents(tree, "", left)]
                self._catalog.remove_contents(tree, objects)
                left -= len(objects)
                if left == 0:
                    break
                self._catalog.forget_loose(tree)
            done = tree
        return done

    @contextmanager
    def deleting(self, names: Collection[str]) -> Iterator[list[ObjectRow]]:
        """Give the objects that are still doomed, and forget them once the caller has deleted them."""
        self._inventory.store.check_writable()  # a sealed head's folder is being saved
        rows = self._catalog.objects(names).values()
        doomed = [row for row in rows if row.state == "doomed" and not self._inventory.is_pinned(row.name)]
        self._deleting = {row.name for row in doomed}
        try:
            yield doomed
        except Unavailable:
            now = self._inventory.now()
            self._in_doubt = {name: until for name, until in self._in_doubt.items() if until > now}
            self._in_doubt.update(dict.fromkeys(self._deleting, now + _LATE_DELETION))
            raise
        else:
            self._catalog.forget(self._deleting)
        finally:
            self._deleting = set()

    def is_deleting(self, names: Collection[str]) -> bool:
        """Say whether one of these is being deleted. Raises Unavailable if that cannot be known."""
        now = self._inventory.now()
        if self._in_doubt and any(self._in_doubt.get(name, 0) > now for name in names):
            raise Unavailable("The bucket may still be deleting some of this data; try again in a minute.")
        return not self._deleting.isdisjoint(names)
