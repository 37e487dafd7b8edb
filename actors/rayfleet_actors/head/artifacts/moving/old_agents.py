"""Takes outputs as agents of the first release send them: a tar, in parts. It is then imported as any is."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from rayfleet.errors import Conflict, FleetError, NoRoom, NotFound, StoreError
from rayfleet.specs.action_types import check_id
from rayfleet.storage.files import private_folder, sync_to_disk
from rayfleet_actors.head.artifacts import snapshots
from rayfleet_actors.head.artifacts.collector import Collector
from rayfleet_actors.head.artifacts.inventory import Inventory
from rayfleet_actors.head.artifacts.layout import OLD_DRAFTS, OLD_OUTPUTS, OldOutputs
from rayfleet_actors.head.artifacts.moving.mover import Mover
from rayfleet_actors.head.artifacts.moving.registration import register_outputs
from rayfleet_actors.head.artifacts.storeroom import Storeroom
from rayfleet_actors.protocol.messages import AttemptKey

_DRAFT_KEPT = 3600.0  # after its last part


class OldUploads:
    def __init__(
        self,
        inventory: Inventory,
        storeroom: Storeroom,
        collector: Collector,
        mover: Mover,
        is_taking_over: Callable[[], bool],
    ) -> None:
        self._inventory = inventory
        self._storeroom = storeroom
        self._collector = collector
        self._mover = mover
        self._is_taking_over = is_taking_over
        self._head = storeroom.head

    async def write(self, key: AttemptKey, offset: int, data: bytes, last: bool) -> None:
        """Add a part to an attempt's outputs. With the last part they replace the action's older ones."""
        draft = self._head / OLD_DRAFTS / f"{check_id(key.action)}@{key.number}"
        if not self._is_wanted(key):
            return
        if offset and not draft.exists() and self._is_saved(key):
            return  # the last part again, after a lost reply
        try:
            await self._collector.make_room_on_disk(len(data))
            await self._storeroom.run(_write, draft, offset, data, last)
            if last and self._is_wanted(key):
                await self._keep(key, draft, offset + len(data))
        except (OSError, NoRoom) as error:  # of all errors, such an agent tries again after this one
            draft.unlink(missing_ok=True)
            raise StoreError(f"The outputs could not be stored on the head. {error}") from None

    def _is_wanted(self, key: AttemptKey) -> bool:
        try:
            return snapshots.may_save(self._inventory, key, self._is_taking_over())
        except NotFound:
            return False

    def _is_saved(self, key: AttemptKey) -> bool:
        saved = self._inventory.references.snapshot(key.action)
        return saved is not None and saved.attempt == key.number

    async def _keep(self, key: AttemptKey, draft: Path, size: int) -> None:
        """Keep the tar whatever retention.size says: its agent would delete the only other copy."""
        self._inventory.store.check_writable()
        tar = OldOutputs(key.action, key.number, f"{time.time_ns():x}", size, "tar")
        replaced = self._inventory.references.snapshot(key.action)
        folder = private_folder(self._head / OLD_OUTPUTS)
        file = draft.rename(folder / tar.file_name)
        try:
            sync_to_disk(folder)
            register_outputs(self._inventory, self._head, [tar])
        except BaseException:
            file.unlink()
            raise
        if replaced:
            self._collector.let_go(replaced.tree)
        if not self._storeroom.is_on_disk:
            with suppress(FleetError):  # it stays on the head until the bucket takes it
                await self._mover.bring_in([tar.tree])

    def discard_abandoned(self) -> None:
        for draft in (self._head / OLD_DRAFTS).glob("*"):
            with suppress(FileNotFoundError):
                if draft.stat().st_mtime < time.time() - _DRAFT_KEPT:
                    draft.unlink()


def _write(draft: Path, offset: int, data: bytes, last: bool) -> None:
    private_folder(draft.parent)
    with open(os.open(draft, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
        if offset > file.seek(0, os.SEEK_END):
            raise Conflict("A part of the outputs is missing; send them again from the start.")
        file.truncate(file.seek(offset))
        file.write(data)
        if last:
            file.flush()
            os.fsync(file.fileno())
