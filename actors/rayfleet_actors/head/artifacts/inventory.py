"""What is stored, and for how long. It is synchronous, with no thread or clock of its own.

Each method is one transaction. Work that grows with the data is a generator that yields after each batch,
and anything may happen in between, even a crash.
"""

import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from typing import NamedTuple, TypeVar

from rayfleet.errors import InvalidInput, StoreError
from rayfleet.specs.action import UPLOADED_CODE
from rayfleet.storage.manifests import Summary
from rayfleet_actors.head.store.catalog import Catalog, ObjectRow, TreeRow
from rayfleet_actors.head.store.database import Store
from rayfleet_actors.head.store.references import References

BATCH = 500  # rows, which is a few milliseconds of work

TRANSFER_KEPT = 600.0  # after its last sign of life
UPLOAD_KEPT = 3600.0  # for the submission that is to name it
RESUMABLE = 6 * 3600.0  # an upload that broke off or was never named, unless room is short
STRAYS_KEPT = 7 * 24 * 3600.0  # what the store never heard of, unless room is short
_NOTED_EVERY = 60.0  # a use is stored no more often

_Item = TypeVar("_Item")


class Usage(NamedTuple):
    kept: int  # bytes, with each object counted once
    limit: int | None


class Inventory:
    def __init__(self, store: Store, limit: int | None, clock: Callable[[], float] = time.time) -> None:
        self.store = store
        self.catalog = Catalog(store)
        self.references = References(store)
        self.now = clock
        self._limit = limit
        # Each gives what a part of the head names outside the catalog: trees, and code as `sha256:…`.
        self.keepers: list[Callable[[], Iterable[str]]] = []
        self._pins: dict[object, Collection[str]] = {}

    def usage(self) -> Usage:
        return Usage(self.catalog.stored_bytes(), self._limit)

    # What collection must spare, besides all that actions name.

    @contextmanager
    def pinned(self, names: Collection[str]) -> Iterator[None]:
        """Keep collection from starting on these objects and trees, while a call is at work on them."""
        key = object()
        self._pins[key] = names
        try:
            yield
        finally:
            del self._pins[key]

    def spared(self) -> Callable[[str], bool]:
        """Give a test for what is pinned or has a keeper. It is good until the caller yields."""
        kept = {name.rpartition(":")[2] for keeper in self.keepers for name in keeper()}
        return lambda name: name in kept or self.is_pinned(name)

    def is_pinned(self, name: str) -> bool:
        return any(name in names for names in self._pins.values())

    # Uploads.

    def unsure(self, sizes: Mapping[str, int]) -> dict[str, int]:
        """Choose the objects that were offered before, or doomed, and so may be there or not."""
        return {
            name: sizes[name] for name, row in self.catalog.objects(sizes).items() if row.state != "present"
        }

    def absent(self, sizes: Mapping[str, int]) -> dict[str, int]:
        """Choose the objects that are not known to be present."""
        present = {
            row.name: row.size for row in self.catalog.objects(sizes).values() if row.state == "present"
        }
        for name, size in present.items():
            if size != sizes[name]:
                raise InvalidInput(f"The object {name} has {size} bytes, not {sizes[name]}; upload it again.")
        return {name: size for name, size in sizes.items() if name not in present}

    def growth(self, sizes: Mapping[str, int]) -> int:
        """Say by how many bytes these objects would raise the usage."""
        return sum(sizes.values()) - sum(row.size for row in self.catalog.objects(sizes).values())

    def unexpected(self, sizes: Mapping[str, int]) -> int:
        """Add up the objects that are neither present nor on their way."""
        rows = self.catalog.objects(sizes).values()
        now = self.now()
        covered = {row.name for row in rows if row.state == "present" or _is_on_its_way(row, now)}
        return sum(size for name, size in sizes.items() if name not in covered)

    def offer(self, sizes: Mapping[str, int], kept: float = TRANSFER_KEPT) -> dict[str, int]:
        """Keep these objects for an upload, and give those that it must send."""
        absent = self.absent(sizes)
        now = self.now()
        self.catalog.offer(sizes, now + kept, now + RESUMABLE)
        return absent

    def arrived(self, sizes: Mapping[str, int], wanted: float = RESUMABLE) -> None:
        """Note objects that were seen in their place, while they were pinned and not being deleted."""
        if sizes:
            now = self.now()
            self.catalog.mark_present(sizes, now + TRANSFER_KEPT, now + wanted)

    def commit(self, manifest: str, summary: Summary, is_environment: bool = False) -> Iterator[None]:
        """Make a tree of objects that are present. The caller pins them and the tree meanwhile.

        The same content may come with another manifest. The tree then keeps the objects of both, as each
        uploader goes on from its own. It lets go of those that were lost, or it would never be whole again.
        """
        objects = [manifest, *summary.objects]
        yield from self.link(summary.tree, objects)
        earlier = self.catalog.tree(summary.tree)
        used_at = earlier.used_at if earlier else 0.0
        committed_at = self.now()
        if is_environment:  # it is dated back, so that it goes as soon as room is short
            committed_at = max(committed_at - UPLOAD_KEPT, earlier.committed_at if earlier else 0.0)
        with self.store.transaction():
            self.catalog.put_tree(
                TreeRow(summary.tree, manifest, summary.size, summary.files, used_at, committed_at)
            )
        for lost in pages(partial(self.catalog.doubted, summary.tree)):
            self.catalog.remove_contents(summary.tree, [row.name for row in lost])
            yield
        yield from self.withdraw(objects)

    def link(self, tree: str, objects: Iterable[str]) -> Iterator[None]:
        for batch in batches(objects):
            with self.store.transaction():
                self.catalog.add_contents(tree, batch)
            yield

    def withdraw(self, objects: Iterable[str]) -> Iterator[None]:
        """End the upload of these objects, so that they go as soon as their tree does."""
        for batch in batches(objects):
            self.catalog.withdraw_offer(batch)
            yield

    # Downloads. They go on even if the store cannot be written.

    def use_tree(self, id: str) -> TreeRow | None:
        """Look a tree up, and keep it for a transfer."""
        tree = self.catalog.tree(id)
        if tree and tree.used_at < self.now() - _NOTED_EVERY:
            with suppress(StoreError):
                self.catalog.set_times(id, self.now(), tree.committed_at)
        return tree

    def use_trees_of(self, object: str) -> None:
        with suppress(StoreError):
            self.catalog.use_trees_of(object, self.now(), unless_since=self.now() - _NOTED_EVERY)

    def use_object(self, name: str, kept: float) -> ObjectRow | None:
        """Look up an object that is present, and keep it for this long."""
        row = self.catalog.object(name)
        if row is None or row.state != "present":
            return None
        # Inside the scheduler's transaction, an action is about to name it.
        if row.kept_until < self.now() + kept - _NOTED_EVERY and not self.store.db.in_transaction:
            with suppress(StoreError):
                self.catalog.keep_object(name, self.now() + kept)
        return row

    def has_code(self, digest: str) -> bool:
        is_digest = UPLOADED_CODE.fullmatch(digest) is not None
        return is_digest and self.use_object(digest.removeprefix("sha256:"), UPLOAD_KEPT) is not None


def _is_on_its_way(row: ObjectRow, now: float) -> bool:
    return row.state == "offered" and row.kept_until > now


def batches(items: Iterable[_Item]) -> Iterator[list[_Item]]:
    rest = iter(items)
    while batch := list(islice(rest, BATCH)):
        yield batch


_Row = TypeVar("_Row", ObjectRow, TreeRow)


def pages(fetch: Callable[[str, int], Sequence[_Row]]) -> Iterator[Sequence[_Row]]:
    """Go through one of the catalog's lists. Each page is read only when it is asked for."""
    after = ""
    while page := fetch(after, BATCH):
        yield page
        after = page[-1][0]
