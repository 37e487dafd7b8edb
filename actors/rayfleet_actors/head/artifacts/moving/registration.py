"""Enters files in the catalog where they lie. They are then counted and collected as any object is.

Such a file is deleted before its row, so one without a row has never been entered.
"""

import logging
import os
from pathlib import Path

from rayfleet.storage.snapshots import Snapshot
from rayfleet_actors.head.artifacts.inventory import STRAYS_KEPT, Inventory, batches, pages
from rayfleet_actors.head.artifacts.layout import (
    DATA_FOLDER,
    DIGEST,
    OBJECTS,
    OLD_CODE,
    OLD_OUTPUTS,
    OldOutputs,
)
from rayfleet_actors.head.artifacts.storeroom import Storeroom
from rayfleet_actors.head.store import removal
from rayfleet_actors.head.store.catalog import TreeRow

_ON_DISK = "the head's disk"

logger = logging.getLogger(__name__)


def register_all(inventory: Inventory, storeroom: Storeroom) -> list[str]:
    """Enter all that is new. Gives the files that are left over from a move that was cut short."""
    files = _named_by_digest(storeroom.head, OLD_CODE, ".tar.gz")
    if not storeroom.is_on_disk:
        files |= _named_by_digest(storeroom.head, f"{DATA_FOLDER}/{OBJECTS}", "")
    _note_place(inventory, _ON_DISK if storeroom.is_on_disk else str(storeroom.objects))
    _check_origins(inventory, storeroom)
    left_over = []
    for batch in batches(files):
        known = inventory.catalog.objects(batch)
        moved = {name for name, row in known.items() if row.state == "present" and row.origin != files[name]}
        left_over += [files[name] for name in moved]
        new = [name for name in batch if name not in moved and not (name in known and known[name].origin)]
        if new:
            _register_files(inventory, storeroom.head, {name: files[name] for name in new})
    found = filter(None, map(OldOutputs.named, _listing(storeroom.head / OLD_OUTPUTS)))
    for tars in batches(sorted(found)):  # of one action's, the last is the latest
        known = inventory.catalog.objects(tar.tree for tar in tars)
        if new_tars := [tar for tar in tars if tar.tree not in known]:
            register_outputs(inventory, storeroom.head, new_tars)
    return left_over


def _note_place(inventory: Inventory, place: str) -> None:
    """If the storage has changed, an upload must not be told that an object is there before it was seen."""
    meta = inventory.store.shelf("meta")
    before = meta.get("objects_at") or _ON_DISK
    if before == place:
        return
    with inventory.store.transaction():
        inventory.catalog.doubt_all()
        meta.put("objects_at", place)
    if before != _ON_DISK:
        logger.warning(
            "The fleet's data was kept in %s, and is now looked for in %s. It is not moved: copy its folder "
            "`objects` over, or set fleet.storage back.",
            before,
            place,
        )


def _check_origins(inventory: Inventory, storeroom: Storeroom) -> None:
    """Forget a move whose file was lost with an earlier head, or lies in the right place after all."""
    for page in pages(inventory.catalog.elsewhere):
        files = [(row, row.origin) for row in page if row.origin and not OldOutputs.at(row.origin)]
        for row, origin in files:
            is_in_place = storeroom.is_on_disk and origin.startswith(f"{DATA_FOLDER}/")
            if is_in_place or not (storeroom.head / origin).exists():
                inventory.catalog.lose_origin(row.name)


def _register_files(inventory: Inventory, head: Path, origins: dict[str, str]) -> None:
    sizes = {name: (head / origin).stat().st_size for name, origin in origins.items()}
    with inventory.store.transaction():
        inventory.arrived(sizes)
        for name, origin in origins.items():
            inventory.catalog.set_origin(name, origin, sizes[name])


def register_outputs(inventory: Inventory, head: Path, tars: list[OldOutputs]) -> None:
    """Make each tar its action's snapshot, unless there is a later one. Its tree has no manifest yet."""
    with inventory.store.transaction():
        for tar in tars:
            action = removal.standing(inventory.store, tar.action)
            wanted_until = 0 if action else inventory.now() + STRAYS_KEPT
            inventory.catalog.mark_present({tar.tree: tar.size}, 0, wanted_until)
            inventory.catalog.set_origin(tar.tree, tar.origin, tar.size)
            saved = inventory.references.snapshot(tar.action)
            if action and (saved is None or (saved.attempt, saved.sequence) <= (tar.attempt, 0)):
                taken_at = action.ended_at or (head / tar.origin).stat().st_mtime
                _make_snapshot(inventory, tar, taken_at)


def _make_snapshot(inventory: Inventory, tar: OldOutputs, taken_at: float) -> None:
    inventory.catalog.add_contents(tar.tree, [tar.tree])
    inventory.catalog.put_tree(TreeRow(tar.tree, None, tar.size, files=0, used_at=0, committed_at=0))
    snapshot = Snapshot(tar.tree, tar.size, files=0, attempt=tar.attempt, taken_at=taken_at, final=True)
    inventory.references.put_snapshot(tar.action, snapshot)


def _named_by_digest(head: Path, folder: str, suffix: str) -> dict[str, str]:
    files = {name.removesuffix(suffix): name for name in _listing(head / folder) if name.endswith(suffix)}
    return {digest: f"{folder}/{name}" for digest, name in files.items() if DIGEST.fullmatch(digest)}


def _listing(folder: Path) -> list[str]:
    return os.listdir(folder) if folder.is_dir() else []
