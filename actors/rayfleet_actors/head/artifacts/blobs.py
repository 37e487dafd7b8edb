"""Uploaded code and the outputs of actions. They are files on the head; outputs may move on to a bucket."""

import asyncio
import hashlib
import logging
import os
import re
import shutil
import tempfile
import time
from collections.abc import AsyncIterable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from rayfleet.errors import Conflict, FleetError, InvalidInput, NewerFormat, NotFound, StoreError
from rayfleet.specs.action import UPLOADED_CODE, check_id
from rayfleet.specs.settings import FleetSettings
from rayfleet.storage import buckets
from rayfleet.storage.files import private_folder, replace_file
from rayfleet_actors.protocol.messages import CHUNK_BYTES, AttemptKey

_log = logging.getLogger(__name__)
_UNUSED_CODE_KEPT = 3600.0  # code is uploaded before the action that names it exists
_UPLOAD_WAIT = 20.0  # then the attempt ends, and the upload goes on
_RESERVE_BYTES = 64 * 2**20  # of the disk, left for the store
_FORMAT = 1  # of the folder's layout, and part of its name
_OUTPUTS_FILE = re.compile(r"([^@]+)@([0-9]+)@([^@]+)@([0-9]+)@\.(tar|url)")


class Outputs(NamedTuple):
    """One saved version of an action's outputs. Its file's name says all this, so a listing finds it."""

    action: str
    attempt: int
    version: str
    size: int
    suffix: str  # `tar` is the archive itself; `url` has its address in a bucket

    @property
    def file_name(self) -> str:
        return f"{self.action}@{self.attempt}@{self.version}@{self.size}@.{self.suffix}"

    @classmethod
    def named(cls, file_name: str) -> "Outputs | None":
        """Read a file's name. Gives None for a file that is not ours."""
        match = _OUTPUTS_FILE.fullmatch(file_name)
        if match is None:
            return None
        action, attempt, version, size, suffix = match.groups()
        return cls(action, int(attempt), version, int(size), suffix)


class Blobs:
    def __init__(self, state: Path, settings: FleetSettings) -> None:
        _refuse_newer_layout(state)
        root = state / f"blobs-{_FORMAT}"
        self._code = private_folder(root / "code")
        self._outputs = private_folder(root / "outputs")
        self._drafts = private_folder(root / "drafts")
        self._storage = settings.storage
        self._uploads: dict[Outputs, asyncio.Task[None]] = {}
        self._latest: dict[str, Outputs] = {}
        found = map(Outputs.named, os.listdir(self._outputs))
        for outputs in sorted(filter(None, found)):
            if older := self._latest.get(outputs.action):  # a crash came between two steps
                (self._outputs / older.file_name).unlink()
            self._latest[outputs.action] = outputs

    def has_code(self, digest: str) -> bool:
        try:
            os.utime(self._code_file(digest))  # in use, so not to be pruned
        except (FileNotFoundError, InvalidInput):
            return False
        return True

    async def write_code(self, digest: str, parts: AsyncIterable[bytes]) -> None:
        target = self._code_file(digest)
        content = hashlib.sha256()
        with _stored("The code"), tempfile.NamedTemporaryFile(dir=self._drafts) as draft:
            async for part in parts:
                self._check_room(len(part))
                content.update(part)
                await asyncio.to_thread(draft.write, part)
            if not digest.endswith(content.hexdigest()):
                raise InvalidInput("The upload does not match its SHA-256; send it again.")
            draft.flush()
            await asyncio.to_thread(os.fsync, draft.fileno())
            with suppress(FileExistsError):
                os.link(draft.name, target)

    async def read_code(self, digest: str, offset: int) -> bytes:
        try:
            return await asyncio.to_thread(_read, self._code_file(digest), offset)
        except FileNotFoundError:
            raise NotFound("The action's code is no longer on the head; submit it again.") from None

    def prune_code(self, keep: set[str]) -> None:
        """Remove the code that nothing uses, and the uploads that were abandoned."""
        kept = {self._code_file(digest) for digest in keep if UPLOADED_CODE.fullmatch(digest)}
        for file in [*self._code.iterdir(), *self._drafts.iterdir()]:
            with suppress(FileNotFoundError):
                if file not in kept and file.stat().st_mtime < time.time() - _UNUSED_CODE_KEPT:
                    file.unlink()

    def has_outputs(self, action: str) -> bool:
        return action in self._latest

    def outputs(self, action: str) -> Outputs | None:
        return self._latest.get(action)

    async def read_outputs(self, action: str, offset: int) -> bytes:
        while True:
            outputs = self._latest.get(action)
            if outputs is None or offset >= outputs.size:
                return b""
            file = self._outputs / outputs.file_name
            try:
                if outputs.suffix == "tar":
                    return await asyncio.to_thread(_read, file, offset)
                length = min(CHUNK_BYTES, outputs.size - offset)
                return await asyncio.to_thread(buckets.read, file.read_text(), offset, length)
            except FileNotFoundError:
                if self._latest.get(action) == outputs:  # else it has just moved to the bucket
                    raise NotFound(f"The outputs of {action} were removed from the head's disk.") from None

    async def write_outputs(self, key: AttemptKey, offset: int, data: bytes, last: bool) -> None:
        """Add a part to an attempt's outputs. With the last part they replace the action's older ones."""
        draft = self._drafts / f"{check_id(key.action)}@{key.number}"
        size = offset + len(data)
        if self._is_superseded(key):
            return  # from a node that was cut off and has been replaced
        if offset and not draft.exists() and self._is_saved(key, size):
            return  # the last part again, after a lost reply
        with _stored("The outputs"):
            await self._write_part(draft, offset, data, last)
            if not last or self._is_superseded(key):
                return
            outputs = Outputs(key.action, key.number, f"{time.time_ns():x}", size, "tar")
            draft.rename(self._outputs / outputs.file_name)
        older = self._latest.get(key.action)
        self._latest[key.action] = outputs
        if older:
            await self._remove(older)
        if self._storage:
            await asyncio.wait([self._upload_task(outputs)], timeout=_UPLOAD_WAIT)

    def _is_superseded(self, key: AttemptKey) -> bool:
        latest = self._latest.get(key.action)
        return latest is not None and latest.attempt > key.number

    def _is_saved(self, key: AttemptKey, size: int) -> bool:
        latest = self._latest.get(key.action)
        return latest is not None and latest.attempt == key.number and latest.size == size

    async def _write_part(self, draft: Path, offset: int, data: bytes, last: bool) -> None:
        try:
            self._check_room(len(data))
            await asyncio.to_thread(_write, draft, offset, data, last)
        except OSError:
            draft.unlink(missing_ok=True)
            raise

    async def drop_outputs(self, actions: Iterable[str]) -> None:
        dropped = [self._latest.pop(action) for action in self._latest.keys() & set(actions)]
        for outputs in dropped:
            await self._remove(outputs)

    async def move_to_storage(self, pause: float = 60) -> None:
        """Keep moving outputs to the bucket. They stay on the head for as long as it does not take them."""
        while self._storage:
            on_the_head = [outputs for outputs in self._latest.values() if outputs.suffix == "tar"]
            for outputs in on_the_head:
                await self._upload_task(outputs)
            await asyncio.sleep(pause)

    def _upload_task(self, outputs: Outputs) -> "asyncio.Task[None]":
        if outputs not in self._uploads:
            self._uploads[outputs] = asyncio.create_task(self._upload(outputs))
            self._uploads[outputs].add_done_callback(lambda _: self._uploads.pop(outputs))
        return self._uploads[outputs]

    async def _upload(self, outputs: Outputs) -> None:
        file = self._outputs / outputs.file_name
        moved = outputs._replace(suffix="url")
        url = f"{self._storage}/{outputs.action}/attempt-{outputs.attempt}-{outputs.version}.tar"
        try:
            if self._latest.get(outputs.action) != outputs:
                return
            await asyncio.to_thread(buckets.upload, url, file)
            replace_file(self._outputs / moved.file_name, url.encode(), durable=True)
        except (FleetError, OSError) as error:
            _log.warning("The outputs of %s stay on the head for now. %s", outputs.action, error)
            return
        if self._latest.get(outputs.action) == outputs:
            self._latest[outputs.action] = moved
            await self._remove(outputs)
        else:
            await self._remove(moved)

    async def _remove(self, outputs: Outputs) -> None:
        file = self._outputs / outputs.file_name
        if outputs.suffix == "url":
            try:
                await asyncio.to_thread(buckets.delete, file.read_text())
            except (FleetError, OSError) as error:
                _log.warning("Old outputs of %s are left in the bucket. %s", outputs.action, error)
        await asyncio.to_thread(file.unlink, missing_ok=True)

    def _code_file(self, digest: str) -> Path:
        if not UPLOADED_CODE.fullmatch(digest):
            raise InvalidInput(f"{digest[:80]!r} is not sha256: and 64 hex digits")
        return self._code / f"{digest.removeprefix('sha256:')}.tar.gz"

    def _check_room(self, size: int) -> None:
        if shutil.disk_usage(self._drafts).free < size + _RESERVE_BYTES:
            raise OSError(0, "its disk is nearly full")


def _refuse_newer_layout(state: Path) -> None:
    """Refuse a later release's folder. Passing over it would make its outputs seem lost."""
    for folder in state.glob("blobs-*"):
        number = folder.name.removeprefix("blobs-")
        if number.isdecimal() and int(number) > _FORMAT:
            raise NewerFormat(f"The folder of code and outputs {folder}", int(number), _FORMAT)


@contextmanager
def _stored(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreError(
            f"{what} could not be stored on the head: {error.strerror}. "
            "Free some space there, or shorten fleet.retention."
        ) from None


def _read(file: Path, offset: int) -> bytes:
    with file.open("rb") as content:
        content.seek(offset)
        return content.read(CHUNK_BYTES)


def _write(draft: Path, offset: int, data: bytes, last: bool) -> None:
    with open(os.open(draft, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
        if offset > file.seek(0, os.SEEK_END):
            raise Conflict("A part of the outputs is missing; send them again from the start.")
        file.truncate(file.seek(offset))
        file.write(data)
        if last:
            file.flush()
            os.fsync(file.fileno())
