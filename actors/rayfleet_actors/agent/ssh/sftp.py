"""SFTP on an attempt's files. asyncssh speaks the protocol, and every operation is the deputy's."""

import errno
import os
import stat
import sys
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any, NoReturn

import asyncssh
from asyncssh import SFTPAttrs, SFTPName, SFTPVFSAttrs
from asyncssh.sftp import run_sftp_server

from rayfleet_actors.agent.ssh.calls import os_error
from rayfleet_actors.agent.ssh.channels import Reader, Writer
from rayfleet_actors.agent.ssh.files import DiskStatus, Files, Status, Target

_VERSION = 3  # OpenSSH's
_OPEN_FLAGS = {
    asyncssh.FXF_APPEND: os.O_APPEND,
    asyncssh.FXF_CREAT: os.O_CREAT,
    asyncssh.FXF_TRUNC: os.O_TRUNC,
    asyncssh.FXF_EXCL: os.O_EXCL,
}


@dataclass(frozen=True)
class _OpenFile:
    descriptor: int  # the deputy's, which means nothing in this process

    def seek(self, offset: int, whence: int) -> int:
        """Tell asyncssh, which looks for holes in this way, that there are none."""
        return offset if whence == os.SEEK_DATA else sys.maxsize


def _attributes(status: Status) -> SFTPAttrs:
    latest = 2**32 - 1
    return SFTPAttrs(
        size=status.size,
        uid=status.user,
        gid=status.group,
        permissions=status.mode,
        nlink=status.links,
        atime=min(max(status.read_at, 0), latest),
        mtime=min(max(status.changed_at, 0), latest),
    )


def _disk_attributes(disk: DiskStatus) -> SFTPVFSAttrs:
    return SFTPVFSAttrs(
        bsize=disk.block_size,
        frsize=disk.fragment_size,
        blocks=disk.blocks,
        bfree=disk.free_blocks,
        bavail=disk.available_blocks,
        files=disk.files,
        ffree=disk.free_files,
        favail=disk.free_files,
        fsid=disk.id,
        flags=disk.flags & (os.ST_RDONLY | os.ST_NOSUID),
        namemax=disk.longest_name,
    )


def _mode(attrs: SFTPAttrs, usual: int) -> int:
    return usual if attrs.permissions is None else stat.S_IMODE(attrs.permissions)


async def serve(
    channel: "asyncssh.SSHServerChannel[bytes]", files: Files, reader: Reader, writer: Writer
) -> None:
    await run_sftp_server(SftpServer(channel, files), reader, writer, _VERSION)


class SftpServer(asyncssh.SFTPServer):
    def __init__(self, channel: "asyncssh.SSHServerChannel[bytes]", files: Files) -> None:
        super().__init__(channel)
        self._files = files

    def map_path(self, path: bytes) -> NoReturn:
        """Refuse. Each inherited operation begins here, and would act on the node's own files."""
        raise asyncssh.SFTPOpUnsupported("rayfleet does not offer this operation")

    def format_user(self, uid: int | None) -> str:
        return str(uid)  # the node's names are not a container's

    def format_group(self, gid: int | None) -> str:
        return str(gid)

    def exit(self) -> None:
        self.channel.exit(0)  # without a status, scp counts a whole copy as failed

    async def open(self, path: bytes, pflags: int, attrs: SFTPAttrs) -> _OpenFile:
        flags = sum(flag for asked, flag in _OPEN_FLAGS.items() if pflags & asked)
        if pflags & asyncssh.FXF_WRITE:
            flags |= os.O_RDWR if pflags & asyncssh.FXF_READ else os.O_WRONLY
        return _OpenFile(await self._files.open(path, flags, _mode(attrs, 0o666)))

    async def close(self, file_obj: Any) -> None:
        await self._files.close(file_obj.descriptor)

    async def read(self, file_obj: Any, offset: int, size: int) -> bytes:
        return await self._files.read(file_obj.descriptor, offset, size)

    async def write(self, file_obj: Any, offset: int, data: bytes) -> int:
        await self._files.write(file_obj.descriptor, offset, data)
        return len(data)

    async def fsync(self, file_obj: Any) -> None:
        await self._files.sync(file_obj.descriptor)

    async def stat(self, path: bytes) -> SFTPAttrs:
        return _attributes(await self._files.status(path))

    async def lstat(self, path: bytes) -> SFTPAttrs:
        return _attributes(await self._files.status(path, follow=False))

    async def fstat(self, file_obj: Any) -> SFTPAttrs:
        return _attributes(await self._files.status(file_obj.descriptor))

    async def statvfs(self, path: bytes) -> SFTPVFSAttrs:
        return _disk_attributes(await self._files.disk_status(path))

    async def fstatvfs(self, file_obj: Any) -> SFTPVFSAttrs:
        return _disk_attributes(await self._files.disk_status(file_obj.descriptor))

    async def setstat(self, path: bytes, attrs: SFTPAttrs) -> None:
        await self._change(path, attrs)

    async def fsetstat(self, file_obj: Any, attrs: SFTPAttrs) -> None:
        await self._change(file_obj.descriptor, attrs)

    async def lsetstat(self, path: bytes, attrs: SFTPAttrs) -> None:
        is_link = stat.S_ISLNK((await self._files.status(path, follow=False)).mode)
        if is_link and (attrs.size is not None or attrs.permissions is not None):
            raise asyncssh.SFTPOpUnsupported("a link has no size or mode of its own")
        await self._change(path, attrs, follow=False)

    async def _change(self, target: Target, attrs: SFTPAttrs, follow: bool = True) -> None:
        if attrs.size is not None:
            await self._files.set_size(target, attrs.size)
        if attrs.uid is not None and attrs.gid is not None:
            await self._files.set_owner(target, attrs.uid, attrs.gid, follow)
        if attrs.permissions is not None:
            await self._files.set_mode(target, stat.S_IMODE(attrs.permissions))
        if attrs.atime is not None and attrs.mtime is not None:
            await self._files.set_times(target, attrs.atime, attrs.mtime, follow)

    async def scandir(self, path: bytes) -> AsyncIterator[SFTPName[bytes]]:
        for name, status in await self._files.entries(path):
            yield SFTPName(name, attrs=_attributes(status))

    async def mkdir(self, path: bytes, attrs: SFTPAttrs) -> None:
        await self._files.make_folder(path, _mode(attrs, 0o777))

    async def rmdir(self, path: bytes) -> None:
        await self._files.remove_folder(path)

    async def remove(self, path: bytes) -> None:
        await self._files.remove(path)

    async def rename(self, oldpath: bytes, newpath: bytes) -> None:
        if await self._files.status_if_there(newpath, follow=False):  # the protocol's never replaces
            raise os_error(errno.EEXIST)
        await self._files.rename(oldpath, newpath)

    async def posix_rename(self, oldpath: bytes, newpath: bytes) -> None:
        await self._files.rename(oldpath, newpath)

    async def link(self, oldpath: bytes, newpath: bytes) -> None:
        await self._files.make_hard_link(oldpath, newpath)

    async def symlink(self, oldpath: bytes, newpath: bytes) -> None:
        await self._files.make_link(oldpath, newpath)

    async def readlink(self, path: bytes) -> bytes:
        return await self._files.read_link(path)

    async def realpath(self, path: bytes) -> bytes:
        return await self._files.real_path(path)
