"""The library's bytes. Every call that blocks runs in a thread of its own pool, and never on the loop."""

import asyncio
import logging
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import ParamSpec, TypeVar

from rayfleet.errors import FleetError, NoRoom, NotFound
from rayfleet.specs.storage import StorageSettings
from rayfleet.storage.files import private_folder, sync_to_disk
from rayfleet.storage.folder_objects import FolderObjects
from rayfleet.storage.objects import Objects
from rayfleet_actors.head.artifacts.disk import LEFT_BY_DATA
from rayfleet_actors.head.artifacts.layout import DATA_FOLDER, object_name
from rayfleet_actors.head.store.catalog import ObjectRow

_THREADS = 16
_LOOKUPS_AT_ONCE = 8  # of one call, which leaves threads for the others

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

logger = logging.getLogger(__name__)


class Storeroom:
    def __init__(self, head: Path, storage: StorageSettings | None, cluster: str) -> None:
        self.head = head
        self.folder = FolderObjects(head / DATA_FOLDER)
        self.folder.discard_drafts()
        self.is_on_disk = storage is None
        self.objects: Objects = self.folder if storage is None else _open_storage(storage, cluster)
        self._bucket_at = cache(lambda url: _open_bucket(url, storage, cluster))
        self._threads = ThreadPoolExecutor(_THREADS, "library")

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def run(
        self, work: Callable[_Arguments, _Result], *arguments: _Arguments.args, **keywords: _Arguments.kwargs
    ) -> _Result:
        return await asyncio.wrap_future(self._threads.submit(work, *arguments, **keywords))

    def room_on_disk(self) -> int:
        """Give the bytes of data that the head's disk can still take. It may be negative."""
        return LEFT_BY_DATA.room(self.head)

    def check_room(self, size: int) -> None:
        """Refuse a file that would not leave the store its share of the head's disk."""
        if self.room_on_disk() < size:
            raise NoRoom(
                "The head's disk is nearly full. Delete ended actions with `rayfleet rm`, give the head a "
                "larger disk, or set fleet.storage to use a bucket."
            )

    async def sizes(self, names: Sequence[str]) -> dict[str, int]:
        """Look for objects, and give the sizes of those that are there."""

        def look_up(share: Sequence[str]) -> dict[str, int]:
            found = {name: self.objects.size(object_name(name)) for name in share}
            return {name: size for name, size in found.items() if size is not None}

        count = min(len(names), 1 if self.is_on_disk else _LOOKUPS_AT_ONCE)
        shares = await asyncio.gather(*(self.run(look_up, names[start::count]) for start in range(count)))
        return {name: size for share in shares for name, size in share.items()}

    # These block.

    def read(self, name: str, origin: str | None, offset: int = 0, size: int | None = None) -> bytes:
        if origin is not None:
            with suppress(NotFound):  # it may have just been moved in
                objects, key = self._place_of(origin)
                return objects.read(key, offset, size)
        return self.objects.read(object_name(name), offset, size)

    def take_in(self, name: str, file: Path) -> None:
        """Store a file as an object, and leave the file. On the head's disk that takes no room."""
        if not self.is_on_disk or not self._link(name, file):
            self.objects.write(object_name(name), file)

    def _link(self, name: str, file: Path) -> bool:
        target = self.folder.path(object_name(name))
        try:
            private_folder(target.parent)
            with suppress(FileExistsError):
                os.link(file, target)
            for path in (target, target.parent, self.folder.root, self.head):
                sync_to_disk(path)
        except OSError:  # the data folder may be a disk of its own
            return False
        return True

    def delete(self, rows: Sequence[ObjectRow]) -> None:
        self.objects.delete([object_name(row.name) for row in rows])
        for row in rows:
            if row.origin:
                self.delete_origin(row.origin)

    def delete_origin(self, origin: str) -> None:
        if origin.endswith(".url"):
            try:
                objects, key = self._place_of(origin)
                objects.delete([key])
            except NotFound:
                pass
            except FleetError as error:  # that bucket may be gone for good, and must not stop collection
                logger.warning("Old outputs are left in their bucket. %s", error)
        (self.head / origin).unlink(missing_ok=True)

    def _place_of(self, origin: str) -> tuple[Objects, str]:
        """Find the bytes of a file in the head's folder. A `.url` file has their address in a bucket."""
        head = FolderObjects(self.head)
        if not origin.endswith(".url"):
            return head, origin
        scheme, _, rest = head.read(origin).decode().partition("://")
        bucket, _, key = rest.partition("/")
        return self._bucket_at(f"{scheme}://{bucket}"), key


def _open_storage(storage: StorageSettings, cluster: str) -> Objects:
    from rayfleet.storage.opening import open_storage  # loads obstore

    return open_storage(storage, cluster)


def _open_bucket(url: str, storage: StorageSettings | None, cluster: str) -> Objects:
    from rayfleet.storage.opening import access_to, open_bucket

    return open_bucket(url, access_to(storage, cluster))
