"""An attempt's files, as its own processes see them. No path is ever resolved or opened on the node."""

import errno
import os
import posixpath
import struct
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from typing import NamedTuple

from rayfleet_actors.agent.ssh.calls import BUFFER_BYTES, Answer, SystemCalls, os_error

PIECE_BYTES = BUFFER_BYTES // 2
# Linux has the same numbers for these on every architecture.
_WORKING_FOLDER = -100
_NO_FOLLOW = 0x100
_REMOVE_FOLDER = 0x200
_EMPTY_PATH = 0x1000
_LONGEST_PATH = 4096
_LISTING_BYTES = 8192  # of names at a time
_MOST_ENTRIES = 250_000  # of one folder, whose list is in the agent's memory
_FILE_STATUS = struct.Struct("=7q")
_DISK_STATUS = struct.Struct("=7QQ3Q")
_ENTRY = struct.Struct("=QqHB")  # its name follows


class Status(NamedTuple):
    mode: int
    links: int
    user: int
    group: int
    size: int
    read_at: int
    changed_at: int


class DiskStatus(NamedTuple):
    type: int
    block_size: int
    blocks: int
    free_blocks: int
    available_blocks: int
    files: int
    free_files: int
    id: int
    longest_name: int
    fragment_size: int
    flags: int


# Where a method takes a `Target`, that is a path or an open file's descriptor.
Target = bytes | int


def _at(target: Target, follow: bool) -> tuple[int, bytes, int]:
    """Give the folder, the path and the flags by which the calls that end in `at` name a target."""
    if isinstance(target, int):
        return target, b"", _EMPTY_PATH
    return _WORKING_FOLDER, target, 0 if follow else _NO_FOLLOW


def _names_in(listing: bytes) -> Iterator[bytes]:
    start = 0
    while start < len(listing):
        length = max(_ENTRY.unpack_from(listing, start)[2], _ENTRY.size)
        yield listing[start + _ENTRY.size : start + length].partition(b"\0")[0]
        start += length


class Files:
    """Every method raises OSError as the call of its kind would."""

    def __init__(self, calls: SystemCalls) -> None:
        self._calls = calls
        self._call = calls.call

    async def open(self, path: bytes, flags: int, mode: int = 0o666) -> int:
        flags |= os.O_NONBLOCK | os.O_NOCTTY  # or a named pipe would hold up all that follows
        return (await self._call("openat", _WORKING_FOLDER, path, flags, mode)).result

    async def close(self, file: int) -> None:
        await self._call("close", file)

    @asynccontextmanager
    async def opened(self, path: bytes, flags: int, mode: int = 0o666) -> AsyncIterator[int]:
        file = await self.open(path, flags, mode)
        try:
            yield file
        except Exception:  # not when it is cancelled, as the deputy is then being ended
            await self.close(file)
            raise
        await self.close(file)

    async def read(self, file: int, offset: int, size: int) -> bytes:
        """Read this much, or up to the file's end."""
        data = b""
        while len(data) < size:
            wanted = min(size - len(data), PIECE_BYTES)
            piece = (await self._call("pread64", file, Answer, wanted, offset + len(data))).answer
            if not piece:
                break
            data += piece
        return data

    async def write(self, file: int, offset: int, data: bytes) -> None:
        written = 0
        while written < len(data):
            piece = data[written : written + PIECE_BYTES]
            size = (await self._call("pwrite64", file, piece, len(piece), offset + written)).result
            if not size:
                raise os_error(errno.EIO)
            written += size

    async def sync(self, file: int) -> None:
        await self._call("fsync", file)

    async def status(self, target: Target, follow: bool = True) -> Status:
        folder, path, flags = _at(target, follow)
        reply = await self._call("newfstatat", folder, path, Answer, flags)
        return Status(*_FILE_STATUS.unpack(reply.answer))

    async def status_if_there(self, path: bytes, follow: bool = True) -> Status | None:
        try:
            return await self.status(path, follow)
        except FileNotFoundError:
            return None

    async def disk_status(self, target: Target) -> DiskStatus:
        reply = await self._call("fstatfs" if isinstance(target, int) else "statfs", target, Answer)
        return DiskStatus(*_DISK_STATUS.unpack_from(reply.answer))

    async def entries(self, path: bytes) -> list[tuple[bytes, Status]]:
        """List a folder, with `.` and `..`. Links are not followed."""
        found = []
        async with self.opened(path, os.O_RDONLY | os.O_DIRECTORY) as folder:
            while listing := (await self._call("getdents64", folder, Answer, _LISTING_BYTES)).answer:
                found += await self._with_statuses(folder, list(_names_in(listing)))
                if len(found) > _MOST_ENTRIES:
                    raise OSError(errno.E2BIG, f"The folder has over {_MOST_ENTRIES:,} entries; use rsync")
        return found

    async def _with_statuses(self, folder: int, names: list[bytes]) -> list[tuple[bytes, Status]]:
        cases = [(folder, name, Answer, _NO_FOLLOW) for name in names]
        found = []
        for name, reply in zip(names, await self._calls.call_for_each("newfstatat", cases), strict=True):
            if reply.result == 0:
                found.append((name, Status(*_FILE_STATUS.unpack(reply.answer))))
            elif reply.result != -errno.ENOENT:  # only what has just been removed may be left out
                raise os_error(-reply.result)
        return found

    async def set_size(self, target: Target, size: int) -> None:
        await self._call("ftruncate" if isinstance(target, int) else "truncate", target, size)

    async def set_mode(self, target: Target, mode: int) -> None:
        if isinstance(target, int):
            await self._call("fchmod", target, mode)
        else:
            await self._call("fchmodat", _WORKING_FOLDER, target, mode)

    async def set_owner(self, target: Target, user: int, group: int, follow: bool = True) -> None:
        folder, path, flags = _at(target, follow)
        await self._call("fchownat", folder, path, user, group, flags)

    async def set_times(self, target: Target, read_at: int, changed_at: int, follow: bool = True) -> None:
        times = struct.pack("=4q", read_at, 0, changed_at, 0)
        if isinstance(target, int):
            await self._call("utimensat", target, 0, times, 0)
        else:
            await self._call("utimensat", _WORKING_FOLDER, target, times, 0 if follow else _NO_FOLLOW)

    async def make_folder(self, path: bytes, mode: int = 0o777) -> None:
        await self._call("mkdirat", _WORKING_FOLDER, path, mode)

    async def remove_folder(self, path: bytes) -> None:
        await self._call("unlinkat", _WORKING_FOLDER, path, _REMOVE_FOLDER)

    async def remove(self, path: bytes) -> None:
        await self._call("unlinkat", _WORKING_FOLDER, path, 0)

    async def rename(self, old: bytes, new: bytes) -> None:
        await self._call("renameat", _WORKING_FOLDER, old, _WORKING_FOLDER, new)

    async def make_hard_link(self, old: bytes, new: bytes) -> None:
        await self._call("linkat", _WORKING_FOLDER, old, _WORKING_FOLDER, new, 0)

    async def make_link(self, text: bytes, path: bytes) -> None:
        await self._call("symlinkat", text, _WORKING_FOLDER, path)

    async def read_link(self, path: bytes) -> bytes:
        return (await self._call("readlinkat", _WORKING_FOLDER, path, Answer, _LONGEST_PATH)).answer

    async def real_path(self, path: bytes) -> bytes:
        """Resolve a path, of which the last name need not exist yet."""
        try:
            return await self._real_path_of_existing(path or b".")
        except FileNotFoundError:
            folder, name = posixpath.split(path.rstrip(b"/"))
            return posixpath.join(await self._real_path_of_existing(folder or b"."), name)

    async def _real_path_of_existing(self, path: bytes) -> bytes:
        async with self.opened(path, os.O_PATH) as file:
            return await self.read_link(b"/proc/self/fd/%d" % file)
