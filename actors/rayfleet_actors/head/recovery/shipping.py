"""Writes the store's parts to the bucket. Every call blocks.

A shipment counts only if no successor is found after it. A successor takes its epoch before it reads the
copy, so it then finds all that ever counted.
"""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path

from rayfleet.errors import Unavailable
from rayfleet.protocol import copies, epochs
from rayfleet.protocol.copies import Kind, Part
from rayfleet.protocol.epochs import Epoch
from rayfleet.storage.objects import Objects
from rayfleet_actors.head.recovery import packing
from rayfleet_actors.head.store import copying
from rayfleet_actors.head.store.journal import Commit

_SCRATCH = ".copying-"


class Superseded(Unavailable):
    """The copy is no longer this head's to write, so the head must stop. Trying again cannot help."""


class RolledBack(Superseded):
    """The store lacks commits that this same head has shipped."""


def replaced_by(successor: str) -> Superseded:
    return Superseded(
        f"This head has been replaced by {successor}. Connect to that one, and end this machine. "
        "If that head is gone too, `rayfleet up` has this one take over from the copy."
    )


class Shipper:
    def __init__(self, objects: Objects, epoch: Epoch, store_file: Path) -> None:
        self._objects = objects
        self._epoch = epoch
        self._store_file = store_file
        self._is_closed = False

    def close(self) -> None:
        """Keep a call that is still on its thread from shipping the next scheduler's commits.

        That scheduler would find the copy ahead of its store, as if the store had been rolled back.
        """
        self._is_closed = True

    def check_in_charge(self) -> None:
        if successor := epochs.successor(self._objects, self._epoch):
            raise replaced_by(successor)

    def check_not_behind(self, commits: int) -> None:
        """Refuse a store that has fewer commits than the copy, as after its disk was rolled back."""
        self.check_in_charge()
        own = [part for part in copies.list_parts(self._objects) if part.epoch_id == self._epoch.id]
        if any(part.last > commits for part in own):
            raise RolledBack(
                f"This head's store is older than its copy in {self._objects}. "
                "Run `rayfleet up`, which restores the copy."
            )

    def ship_changes(self, commits: Sequence[Commit]) -> None:
        part = self._part(commits[0].number, commits[-1].number, "changes")
        self._objects.write(part.name, packing.pack_changes(commits))
        self.check_in_charge()

    def ship_whole(self) -> Part:
        self.check_in_charge()
        # The record is missing if someone has emptied the bucket, and another's if a cluster began there.
        recorded = epochs.create(self._objects, self._epoch)
        if recorded.id != self._epoch.id:
            raise replaced_by(recorded.describe())
        with self._packed_store() as (number, packed):
            if self._is_closed:
                raise Unavailable("The scheduler has stopped.")
            whole = self._part(number, number, "whole")
            self._objects.write(whole.name, packed)
        self.check_in_charge()
        return whole

    def drop_covered(self, whole: Part) -> None:
        parts = copies.list_parts(self._objects)
        self.check_in_charge()
        self._objects.delete([part.name for part in parts if part.is_covered_by(whole)])

    def _part(self, first: int, last: int, kind: Kind) -> Part:
        return Part(self._epoch.number, self._epoch.id, first, last, kind)

    @contextmanager
    def _packed_store(self) -> Iterator[tuple[int, bytes | Path]]:
        with (
            _scratch_folder(self._store_file.parent) as scratch,
            copying.frozen(self._store_file, scratch) as (number, content),
        ):
            if scratch is None or isinstance(content, BytesIO):
                memory = BytesIO()
                packing.pack_whole(content, memory)
                yield number, memory.getvalue()
            else:
                with (scratch / "packed").open("wb") as file:
                    packing.pack_whole(content, file)
                yield number, scratch / "packed"


@contextmanager
def _scratch_folder(head: Path) -> Iterator[Path | None]:
    """Make a folder for drafts, or give None if the disk is too full even for that."""
    try:
        folder = Path(tempfile.mkdtemp(prefix=_SCRATCH, dir=head))
    except OSError:
        yield None
        return
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def discard_drafts(head: Path) -> None:
    """Remove what a killed scheduler left half packed."""
    for folder in head.glob(f"{_SCRATCH}*"):
        shutil.rmtree(folder, ignore_errors=True)
