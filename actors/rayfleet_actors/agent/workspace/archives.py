"""Packing outputs, and unpacking what users send without trusting it."""

import asyncio
import os
import shutil
import stat
import tarfile
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import IO, TypeVar

from rayfleet.specs.units import MIB, format_mib
from rayfleet.storage import archives
from rayfleet_actors.agent.errors import LaunchFailed

MOST_CODE_BYTES = 20 * 2**30
MOST_CODE_FILES = 1_000_000
_T = TypeVar("_T")


async def in_thread(work: Callable[[threading.Event], _T]) -> _T:
    """Do work in a thread. If cancelled, set its event and wait, so that it writes nothing afterwards."""
    cancelled = threading.Event()
    future = asyncio.ensure_future(asyncio.to_thread(work, cancelled))
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        cancelled.set()
        with suppress(Exception):
            await future
        raise


def unpack(
    file: IO[bytes],
    folder: str,
    cancelled: threading.Event,
    *,
    own: bool = False,
    most_bytes: int = MOST_CODE_BYTES,
    most_files: int = MOST_CODE_FILES,
) -> None:
    """Unpack code into a workspace. An action's `own` outputs may fill the disk and link elsewhere."""
    room = shutil.disk_usage(folder).free
    most_bytes = room if own else min(most_bytes, room)
    rules = archives.Rules(most_bytes, None if own else most_files, links_may_leave=own, keep_modes=False)
    try:
        archives.unpack(file, folder, rules, cancelled)
    except archives.ArchiveTooLarge:
        cap = format_mib(most_bytes // MIB)
        raise LaunchFailed(f"the archive unpacks to over {cap}, more than a node takes") from None
    except archives.DamagedArchive as error:
        raise LaunchFailed(f"it is not a whole zip or tar archive ({error})") from None
    except archives.BadArchive as error:
        raise LaunchFailed(str(error)) from None


def lift_only_folder(folder: str) -> None:
    """Replace a folder by the one folder in it, if that is all it has, as with GitHub's archives."""
    names = os.listdir(folder)
    if len(names) != 1:
        return
    only = f"{folder}/{names[0]}"
    if os.path.isdir(only) and not os.path.islink(only):
        os.rename(only, f"{folder}.lifted")
        os.replace(f"{folder}.lifted", folder)


class _Parts:
    """A file that sends what is written to it, in parts of one size."""

    def __init__(self, send: Callable[[bytes], None], size: int) -> None:
        self.rest = bytearray()
        self._send = send
        self._size = size

    def write(self, data: bytes) -> None:
        self.rest += data
        while len(self.rest) >= self._size:
            self._send(bytes(self.rest[: self._size]))
            del self.rest[: self._size]


def pack(folder: str, send: Callable[[bytes], None], part_bytes: int) -> tuple[bytes, list[str]]:
    """Send a tar in parts, using no disk. Returns its last part, and the names that could not be read."""
    parts = _Parts(send, part_bytes)
    unreadable: list[str] = []
    tree = os.walk(folder, onerror=lambda error: unreadable.append(error.filename))
    with tarfile.open(fileobj=parts, mode="w|", bufsize=2**16) as archive:  # type: ignore[call-overload]
        for parent, folders, files in tree:
            for name in sorted(folders + files):
                path = os.path.join(parent, name)
                archive.inodes.clear()  # so that a hard link is packed as a file
                mode = os.lstat(path).st_mode
                if stat.S_ISREG(mode) and not os.access(path, os.R_OK):
                    unreadable.append(path)
                elif stat.S_ISREG(mode) or stat.S_ISDIR(mode) or stat.S_ISLNK(mode):
                    archive.add(path, os.path.relpath(path, folder), recursive=False)
    return bytes(parts.rest), [os.path.relpath(path, folder) for path in unreadable]
