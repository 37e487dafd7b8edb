"""Packing outputs, and unpacking what users send without trusting it."""

import asyncio
import lzma
import os
import shutil
import stat
import tarfile
import threading
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import IO, NamedTuple, TypeVar

from rayfleet.specs.units import MIB, format_mib
from rayfleet_actors.agent.launchers.launcher import LaunchFailed

MOST_CODE_BYTES = 20 * 2**30
MOST_CODE_FILES = 1_000_000
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError)
_T = TypeVar("_T")


async def in_thread(work: Callable[[threading.Event], _T]) -> _T:
    """When cancelled, sets the event and waits for the thread, so that it writes nothing afterwards."""
    cancelled = threading.Event()
    future = asyncio.ensure_future(asyncio.to_thread(work, cancelled))
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        cancelled.set()
        with suppress(Exception):
            await future
        raise


class _Entry(NamedTuple):
    name: str
    mode: int = 0o644
    content: IO[bytes] | None = None  # None for a folder or a link
    link: str | None = None
    changed_at: float | None = None


def _tar_entries(file: IO[bytes]) -> Iterator[_Entry]:
    with tarfile.open(fileobj=file) as archive:
        for member in archive:
            if member.isdir() or member.issym():
                yield _Entry(member.name, link=member.linkname if member.issym() else None)
            elif member.isreg() or member.islnk():  # a hard link becomes a copy
                yield _Entry(member.name, member.mode, archive.extractfile(member), None, member.mtime)


def _zip_entries(file: IO[bytes]) -> Iterator[_Entry]:
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            name, mode = member.filename.replace("\\", "/"), member.external_attr >> 16
            if name.startswith("__MACOSX/"):
                continue
            with archive.open(member) as content:
                if stat.S_ISLNK(mode):
                    yield _Entry(name, link=os.fsdecode(content.read(4096)))
                else:
                    yield _Entry(name, mode, None if name.endswith("/") else content)


def _inside(root: str, path: str) -> bool:
    return (os.path.realpath(path) + "/").startswith(root + "/")


def unpack(
    file: IO[bytes],
    folder: str,
    cancelled: threading.Event,
    *,
    own: bool = False,
    most_bytes: int = MOST_CODE_BYTES,
    most_files: int = MOST_CODE_FILES,
) -> None:
    """A zip or a tar. The action's `own` outputs have no cap, and keep links that lead elsewhere."""
    root = os.path.realpath(folder)
    file.seek(0)
    entries = _zip_entries if file.read(4) in (b"PK\x03\x04", b"PK\x05\x06") else _tar_entries
    file.seek(0)
    room, links, size = shutil.disk_usage(root).free, {}, 0
    most_bytes = room if own else min(most_bytes, room)
    try:
        for count, entry in enumerate(entries(file), 1):
            if count > most_files and not own:
                raise LaunchFailed(f"the archive holds over {most_files:,} files; send fewer")
            if entry.name.startswith("/") or ".." in entry.name.split("/"):
                raise LaunchFailed(f"the archive's {entry.name[:200]!r} lies outside its folder; remove it")
            path = os.path.normpath(os.path.join(root, entry.name))
            if entry.link is not None:
                links[path] = entry.link  # made last, so that nothing is written through one
                continue
            os.makedirs(os.path.dirname(path) if entry.content else path, exist_ok=True)
            if entry.content:
                with open(path, "wb") as copy:
                    while not cancelled.is_set() and (block := entry.content.read(MIB)):
                        if (size := size + len(block)) > most_bytes:
                            cap = format_mib(most_bytes // MIB)
                            raise LaunchFailed(f"the archive unpacks to over {cap}, more than a node takes")
                        copy.write(block)
                os.chmod(path, 0o755 if entry.mode & 0o100 else 0o644)
                if entry.changed_at:
                    with suppress(OverflowError, ValueError):
                        os.utime(path, (entry.changed_at, entry.changed_at))
            if cancelled.is_set():
                return
        _make_links(root, links, own)
    except LaunchFailed:
        raise
    except (*_DAMAGE, KeyError, ValueError) as error:
        raise LaunchFailed(f"it is not a whole zip or tar archive ({str(error).splitlines()[0]})") from None


def _make_links(root: str, links: dict[str, str], own: bool) -> None:
    def refuse(path: str) -> LaunchFailed:
        name = os.path.relpath(path, root)[:200]
        return LaunchFailed(f"the archive's link {name!r} leads outside its folder; remove it")

    for path, target in links.items():
        if not _inside(root, os.path.dirname(path)):
            raise refuse(path)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        os.symlink(target, path)
    for path in () if own else links:  # only now, as one link may lead through another
        if not _inside(root, path):
            raise refuse(path)


def lift_only_folder(folder: str) -> None:
    """An archive that holds one folder, as GitHub's do, stands for that folder's content."""
    names = os.listdir(folder)
    if len(names) == 1 and os.path.isdir(only := f"{folder}/{names[0]}") and not os.path.islink(only):
        os.rename(only, f"{folder}.lifted")
        os.replace(f"{folder}.lifted", folder)


class _Parts:
    def __init__(self, send: Callable[[bytes], None], size: int) -> None:
        self.rest, self._send, self._size = bytearray(), send, size

    def write(self, data: bytes) -> None:
        self.rest += data
        while len(self.rest) >= self._size:
            self._send(bytes(self.rest[: self._size]))
            del self.rest[: self._size]


def pack(folder: str, send: Callable[[bytes], None], part_bytes: int) -> tuple[bytes, list[str]]:
    """Sends a tar in parts, needing no disk. Returns its last part, and the names that could not be read."""
    parts, unreadable = _Parts(send, part_bytes), []
    with tarfile.open(fileobj=parts, mode="w|", bufsize=2**16) as archive:  # type: ignore[call-overload]
        for parent, folders, files in os.walk(
            folder, onerror=lambda error: unreadable.append(error.filename)
        ):
            for path in (os.path.join(parent, name) for name in sorted(folders + files)):
                archive.inodes.clear()  # so that a hard link is packed as a file
                mode = os.lstat(path).st_mode
                if stat.S_ISREG(mode) and not os.access(path, os.R_OK):
                    unreadable.append(path)
                elif stat.S_ISREG(mode) or stat.S_ISDIR(mode) or stat.S_ISLNK(mode):
                    archive.add(path, os.path.relpath(path, folder), recursive=False)
    return bytes(parts.rest), [os.path.relpath(path, folder) for path in unreadable]
