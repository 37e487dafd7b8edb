"""Objects as private files in a folder. obstore's LocalStore neither waits for the disk nor sets modes."""

import errno
import os
import shutil
import stat
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from rayfleet.errors import Conflict, FleetError, InvalidInput, NoRoom, NotFound
from rayfleet.storage.files import private_folder, sync_to_disk
from rayfleet.storage.objects import Listed

_DRAFTS = ".drafts"
_ABSENT = (FileNotFoundError, NotADirectoryError, IsADirectoryError)


class FolderObjects:
    def __init__(self, root: Path) -> None:
        self.root = root

    def __str__(self) -> str:
        return str(self.root)

    def path(self, name: str) -> Path:
        """Give the file that holds an object, whether or not it exists."""
        parts = name.split("/")
        if {"", ".", "..", _DRAFTS} & set(parts) or "\0" in name:
            raise InvalidInput(f"{name!r} cannot be the name of a stored object.")
        return self.root.joinpath(*parts)

    def read(self, name: str, offset: int = 0, size: int | None = None) -> bytes:
        with self._explained("read", name):
            try:
                with self.path(name).open("rb") as file:
                    file.seek(offset)
                    return file.read(size)
            except _ABSENT:
                raise NotFound(f"There is no {name} in {self.root}.") from None

    def write(self, name: str, data: bytes | Path) -> None:
        with self._explained("write", name), self._draft(data) as draft:
            path = self._prepared_path(name)
            os.replace(draft, path)
            sync_to_disk(path.parent)

    def move_in(self, name: str, file: Path) -> None:
        """Store a finished file as `write` does, but take the file itself instead of copying it."""
        with self._explained("write", name):
            path = self._prepared_path(name)
            file.chmod(0o600)
            sync_to_disk(file)
            try:
                os.replace(file, path)
            except OSError as error:
                if error.errno != errno.EXDEV:
                    raise
                self.write(name, file)
                file.unlink()
            sync_to_disk(path.parent)

    def create(self, name: str, data: bytes) -> None:
        with self._explained("write", name), self._draft(data) as draft:
            path = self._prepared_path(name)
            try:
                os.link(draft, path)
            except FileExistsError:
                raise Conflict(f"{path} exists already.") from None
            sync_to_disk(path.parent)

    def size(self, name: str) -> int | None:
        with self._explained("read", name):
            found = _status_of_file(self.path(name))
        return found.st_size if found else None

    def listing(self, prefix: str) -> Iterator[Listed]:
        prefix = prefix.rstrip("/")
        with self._explained("list", prefix):
            top = self.path(prefix) if prefix else self.root
            for folder, folders, files in os.walk(top, onerror=_raise_unless_absent):
                folders[:] = sorted(set(folders) - {_DRAFTS})
                for file in sorted(files):
                    path = Path(folder, file)
                    if found := _status_of_file(path):
                        name = path.relative_to(self.root).as_posix()
                        version = f"{found.st_ino:x}-{found.st_mtime_ns:x}-{found.st_size:x}"
                        yield Listed(name, found.st_size, version, found.st_mtime)

    def delete(self, names: Iterable[str]) -> None:
        for name in names:
            with self._explained("delete", name), suppress(*_ABSENT):
                self.path(name).unlink()

    def sign(self, method: Literal["GET", "PUT"], names: list[str], seconds: float) -> list[str] | None:
        return None

    def discard_drafts(self) -> None:
        """Remove what a killed process left half written. Call it only while nothing writes."""
        shutil.rmtree(self.root / _DRAFTS, ignore_errors=True)

    def _prepared_path(self, name: str) -> Path:
        path = self.path(name)
        _durable_folder(path.parent)
        return path

    @contextmanager
    def _draft(self, data: bytes | Path) -> Iterator[Path]:
        _durable_folder(self.root)
        descriptor, name = tempfile.mkstemp(dir=private_folder(self.root / _DRAFTS))
        draft = Path(name)
        try:
            with os.fdopen(descriptor, "wb") as file:
                if isinstance(data, Path):
                    shutil.copyfile(data, draft)
                else:
                    file.write(data)
                    file.flush()
                os.fsync(descriptor)
            yield draft
        finally:
            draft.unlink(missing_ok=True)

    @contextmanager
    def _explained(self, verb: str, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise NoRoom(
                    f"The disk of {self.root} is full. Make room with `rayfleet rm`, or set fleet.storage."
                ) from None
            raise FleetError(f"Cannot {verb} {name} in {self.root}: {error}.") from None


def _durable_folder(path: Path) -> None:
    """Make a folder whose own name outlasts a power cut, as its files are lost with it."""
    if not path.is_dir():
        _durable_folder(path.parent)
        path.mkdir(mode=0o700, exist_ok=True)
        sync_to_disk(path.parent)


def _status_of_file(path: Path) -> os.stat_result | None:
    try:
        found = path.stat()
    except _ABSENT:
        return None
    return found if stat.S_ISREG(found.st_mode) else None


def _raise_unless_absent(error: OSError) -> None:
    if not isinstance(error, _ABSENT):
        raise error
