"""Uploaded code: a tar.gz that is one object, and that reaches the library through the API."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import AsyncIterable
from contextlib import suppress
from pathlib import Path
from typing import IO

from rayfleet.errors import FleetError, InvalidInput, NoRoom, NotFound
from rayfleet.specs.action import UPLOADED_CODE
from rayfleet.storage.files import private_folder
from rayfleet_actors.head.artifacts.collector import Collector
from rayfleet_actors.head.artifacts.inventory import UPLOAD_KEPT, Inventory
from rayfleet_actors.head.artifacts.layout import DRAFTS_FOLDER
from rayfleet_actors.head.artifacts.storeroom import Storeroom
from rayfleet_actors.protocol.messages import CHUNK_BYTES


class Code:
    def __init__(self, inventory: Inventory, storeroom: Storeroom, collector: Collector) -> None:
        self._inventory = inventory
        self._storeroom = storeroom
        self._collector = collector
        self._drafts = storeroom.head / DRAFTS_FOLDER / "code"
        shutil.rmtree(self._drafts, ignore_errors=True)

    async def write(self, digest: str, parts: AsyncIterable[bytes]) -> None:
        name = _object_of(digest)
        try:
            with tempfile.NamedTemporaryFile(dir=private_folder(self._drafts)) as draft:
                if await self._receive(parts, draft) != name:
                    raise InvalidInput("The upload does not match its SHA-256; send it again.")
                await self._store(name, Path(draft.name))
        except OSError as error:
            raise NoRoom(
                f"The code could not be stored on the head: {error.strerror}. Free some space there, "
                "as with `rayfleet rm`."
            ) from None

    async def _receive(self, parts: AsyncIterable[bytes], draft: IO[bytes]) -> str:
        content = hashlib.sha256()

        def write(part: bytes) -> None:
            content.update(part)
            draft.write(part)
            draft.flush()

        async for part in parts:
            await self._collector.make_room_on_disk(len(part))
            await self._storeroom.run(write, part)
        return content.hexdigest()

    async def _store(self, name: str, draft: Path) -> None:
        sizes = {name: os.path.getsize(draft)}
        async with self._collector.sparing(sizes):
            await self._collector.make_room(sizes, already_on_disk=True)
            if self._inventory.offer(sizes, UPLOAD_KEPT):
                await self._storeroom.run(self._storeroom.take_in, name, draft)
                self._inventory.arrived(sizes)

    async def read_small(self, digest: str, most_bytes: int) -> bytes | None:
        """Read small code whole. Any trouble is left to a transfer, which notices a loss and is patient."""
        row = self._inventory.catalog.object(_object_of(digest))
        if row is None or row.state != "present" or row.size > min(most_bytes, CHUNK_BYTES):
            return None
        with suppress(FleetError):
            return await self._storeroom.run(self._storeroom.read, row.name, row.origin)
        return None

    async def read(self, digest: str, offset: int) -> bytes:
        row = self._inventory.catalog.object(_object_of(digest))
        try:
            if row is None:
                raise NotFound
            return await self._storeroom.run(self._storeroom.read, row.name, row.origin, offset, CHUNK_BYTES)
        except NotFound:
            raise NotFound("The action's code is no longer on the head; submit it again.") from None


def _object_of(digest: str) -> str:
    if not UPLOADED_CODE.fullmatch(digest):
        raise InvalidInput(f"{digest[:80]!r} is not sha256: and 64 hex digits")
    return digest.removeprefix("sha256:")
