"""The far end of `scp -O`, which few images have a program for.

asyncssh has one, but it drops a file's mode without -p, skips links in folders, and expands no `~`.
"""

import asyncio
import errno
import os
import posixpath
import re
import shlex
import stat
from typing import NamedTuple

from rayfleet_actors.agent.ssh.calls import SystemCalls, os_error
from rayfleet_actors.agent.ssh.channels import Reader, Writer, send
from rayfleet_actors.agent.ssh.files import PIECE_BYTES, Files, Status
from rayfleet_actors.agent.ssh.inside import Inside
from rayfleet_actors.agent.ssh.shell import process_id, start_shell

_COMMAND = re.compile(r"scp((?: +-[dfpqrtv]+)+) +(?:-- +)?(\S.*)", re.DOTALL)
_TIMES = re.compile(rb"T(\d{1,18}) \d+ (\d{1,18}) \d+\n")
_ENTRY = re.compile(rb"([CD])([0-7]{3,4}) (\d{1,18}) ([^/\0\n]+)\n")
_FINE = b"\0"
_PROBLEM = b"\1"
_MOST_DEPTH = 100
_MOST_PATH_BYTES = 2**22


class Request(NamedTuple):
    flags: str
    paths: str  # as typed for a shell


class _Broken(Exception):
    """The client has gone, has given up, or does not speak the protocol."""


def request_in(command: str) -> Request | None:
    """Recognise the command that an scp client sends. Any other use of scp is the shell's."""
    match = _COMMAND.fullmatch(command)
    if match and ("f" in match[1]) != ("t" in match[1]):
        return Request(match[1], match[2])
    return None


async def serve(request: Request, inside: Inside, reader: Reader, writer: Writer) -> int:
    """Carry out a copy, and give its exit code."""
    paths = await _expanded(request.paths, inside)
    async with await SystemCalls.start(inside) as calls:
        side = _Sender if "f" in request.flags else _Receiver
        copy = side(request.flags, Files(calls), reader, writer)
        try:
            await copy.run(paths)
        except (_Broken, asyncio.IncompleteReadError):
            return 1
        return int(copy.has_failed)


async def _expanded(paths: str, inside: Inside) -> list[bytes]:
    """Have the attempt's shell expand the paths, as the client expects. Without one, only split them."""
    printed = bytearray()
    async with await start_shell(inside, f"printf '%s\\0' {paths}") as shell:
        await shell.write(b"")
        if await process_id(shell) is None:
            return _split(paths)
        while not (piece := await shell.read()).closed:
            printed += piece.out
            if len(printed) > _MOST_PATH_BYTES:
                raise OSError(errno.E2BIG, "too many paths; copy their folder")
    return bytes(printed).split(b"\0")[:-1]


def _split(paths: str) -> list[bytes]:
    try:
        return [os.fsencode(word) for word in shlex.split(paths)]
    except ValueError:
        return []


class _Copy:
    def __init__(self, flags: str, files: Files, reader: Reader, writer: Writer) -> None:
        self._flags = flags
        self._files = files
        self._reader = reader
        self._writer = writer
        self.has_failed = False

    def _report(self, path: bytes, cause: str | OSError) -> None:
        """Tell the client what went wrong. The copy goes on with the next file."""
        self.has_failed = True
        text = cause if isinstance(cause, str) else cause.strerror or str(cause)
        line = b"scp: %s: %s" % (path, text.encode(errors="replace"))
        self._writer.write(_PROBLEM + line.replace(b"\n", b" ") + b"\n")

    async def _client_agrees(self) -> bool:
        answer = await self._reader.readexactly(1)
        if answer == _FINE:
            return True
        if answer != _PROBLEM:
            raise _Broken
        await self._reader.readline()
        self.has_failed = True
        return False


class _Sender(_Copy):
    async def run(self, paths: list[bytes]) -> None:
        if not await self._client_agrees():
            return
        if not paths:
            self._report(b"the path", "the action's shell cannot read it; mind its quotes")
        for path in paths:
            await self._send(path, depth=0)

    async def _send(self, path: bytes, depth: int) -> None:
        try:
            status = await self._files.status(path)
            if stat.S_ISREG(status.mode):
                await self._send_file(path, status)
            elif stat.S_ISDIR(status.mode) and "r" in self._flags:
                await self._send_folder(path, status, depth)
            else:
                self._report(path, "not a regular file")
        except OSError as error:
            self._report(path, error)

    async def _announce(self, kind: bytes, path: bytes, status: Status, size: int) -> bool:
        name = posixpath.basename(path.rstrip(b"/"))
        if name in (b"", b".", b".."):  # which the client would refuse
            name = posixpath.basename(await self._files.real_path(path))
        if b"\n" in name:
            self._report(path, "scp -O cannot copy a name with a line break; leave -O out")
            return False
        if "p" in self._flags:
            self._writer.write(b"T%d 0 %d 0\n" % (max(status.changed_at, 0), max(status.read_at, 0)))
            if not await self._client_agrees():
                return False
        self._writer.write(b"%s%04o %d %s\n" % (kind, stat.S_IMODE(status.mode), size, name))
        return await self._client_agrees()

    async def _send_folder(self, path: bytes, status: Status, depth: int) -> None:
        if depth >= _MOST_DEPTH:
            raise os_error(errno.ELOOP)
        entries = await self._files.entries(path)
        if not await self._announce(b"D", path, status, 0):
            return
        for name, _ in entries:
            if name not in (b".", b".."):
                await self._send(posixpath.join(path, name), depth + 1)
        self._writer.write(b"E\n")
        await self._client_agrees()

    async def _send_file(self, path: bytes, status: Status) -> None:
        async with self._files.opened(path, os.O_RDONLY) as file:
            if not await self._announce(b"C", path, status, status.size):
                return
            if failure := await self._send_bytes(file, status.size):
                self._report(path, failure)
            else:
                self._writer.write(_FINE)
            await self._client_agrees()

    async def _send_bytes(self, file: int, size: int) -> str | OSError | None:
        """Send exactly what was announced, if need be as zeros, and give what went wrong."""
        failure: str | OSError | None = None
        for offset in range(0, size, PIECE_BYTES):
            wanted = min(PIECE_BYTES, size - offset)
            data = b""
            try:
                data = await self._files.read(file, offset, wanted)
            except OSError as error:
                failure = failure or error
            if len(data) < wanted:
                failure = failure or "it became shorter while it was copied"
            await send(self._writer, data.ljust(wanted, b"\0"))
        return failure


class _Entry(NamedTuple):
    path: bytes
    mode: int
    size: int
    times: tuple[int, int] | None  # of its last reading and its last change


class _Receiver(_Copy):
    async def run(self, paths: list[bytes]) -> None:
        if len(paths) != 1:
            self._report(b" ".join(paths)[:200], "ambiguous target")
            return
        target = paths[0]
        try:
            found = await self._files.status_if_there(target)
        except OSError as error:
            self._report(target, error)
            return
        is_folder = found is not None and stat.S_ISDIR(found.mode)
        if "d" in self._flags and not is_folder:
            self._report(target, os_error(errno.ENOTDIR))
            return
        await self._receive_into(target, is_folder, depth=0)

    async def _receive_into(self, target: bytes, is_folder: bool, depth: int) -> None:
        """Take entries until the client leaves this folder, or ends."""
        times = None
        self._writer.write(_FINE)
        while (line := await self._reader.readline()) not in (b"", b"E\n"):
            if line.startswith(_PROBLEM):
                self.has_failed = True
            elif found := _TIMES.fullmatch(line):
                times = int(found[2]), int(found[1])
                self._writer.write(_FINE)
            elif (found := _ENTRY.fullmatch(line)) and found[4] != b"..":
                path = posixpath.join(target, found[4]) if is_folder else target
                await self._receive(found[1], _Entry(path, int(found[2], 8), int(found[3]), times), depth)
                times = None
            else:
                self._report(target, "protocol error")
                raise _Broken

    async def _receive(self, kind: bytes, entry: _Entry, depth: int) -> None:
        try:
            if kind == b"D":
                await self._receive_folder(entry, depth)
            else:
                await self._receive_file(entry)
            if entry.times:
                await self._files.set_times(entry.path, *entry.times)
            if "p" in self._flags:
                await self._files.set_mode(entry.path, entry.mode)
        except OSError as error:
            self._report(entry.path, error)
        else:
            self._writer.write(_FINE)

    async def _receive_folder(self, entry: _Entry, depth: int) -> None:
        if depth >= _MOST_DEPTH:
            raise os_error(errno.ELOOP)
        found = await self._files.status_if_there(entry.path)
        if found is None:
            await self._files.make_folder(entry.path, entry.mode | stat.S_IRWXU)
        elif not stat.S_ISDIR(found.mode):
            raise os_error(errno.ENOTDIR)
        await self._receive_into(entry.path, is_folder=True, depth=depth + 1)

    async def _receive_file(self, entry: _Entry) -> None:
        """Read all that the client sends, even after a write has failed, as the two must stay in step."""
        failure = None
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
        async with self._files.opened(entry.path, flags, entry.mode) as file:
            self._writer.write(_FINE)
            for offset in range(0, entry.size, PIECE_BYTES):
                data = await self._reader.readexactly(min(PIECE_BYTES, entry.size - offset))
                try:
                    await self._files.write(file, offset, data)
                except OSError as error:
                    failure = failure or error
            await self._client_agrees()
        if failure:
            raise failure
