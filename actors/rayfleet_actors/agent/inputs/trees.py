"""Walks over the files of a cached input, which may be a folder or a single file. Every call blocks."""

import errno
import hashlib
import os
import shutil
import stat
import threading
from collections.abc import Iterator
from contextlib import suppress
from operator import attrgetter

from rayfleet.storage.transfers import Cancelled

READ_ONLY = 0o555
_CANNOT_LINK = (errno.EPERM, errno.EMLINK, errno.EXDEV, errno.ENOTSUP, errno.ENOSYS)


def _is_folder(path: str) -> bool:
    return stat.S_ISDIR(os.lstat(path).st_mode)


def _walk(top: str) -> Iterator[tuple[str, int, list[os.DirEntry[str]]]]:
    """Yield each folder's path below the top, a descriptor of it and its entries, in a fixed order."""
    waiting = [""]
    while waiting:
        path = waiting.pop()
        descriptor = os.open(top + path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            with os.scandir(descriptor) as found:
                entries = sorted(found, key=attrgetter("name"))
            waiting += [f"{path}/{entry.name}" for entry in entries if entry.is_dir(follow_symlinks=False)]
            yield path, descriptor, entries
        finally:
            os.close(descriptor)


def fingerprint(top: str) -> str | None:
    """Digest the names, sizes, modes and times in a tree, which any write changes. None if it is unreadable.

    Times of last change are left out, as a new hard link changes them too.
    """
    digest = hashlib.sha256()
    try:
        if not _is_folder(top):
            return _describe("", os.lstat(top))
        for path, _, entries in _walk(top):
            lines = [_describe(entry.name, entry.stat(follow_symlinks=False)) for entry in entries]
            digest.update(os.fsencode("\0".join([path, *lines, ""])))
    except OSError:
        return None
    return digest.hexdigest()


def _describe(name: str, status: os.stat_result) -> str:
    if stat.S_ISDIR(status.st_mode):
        return name
    return f"{name}/{status.st_size}/{status.st_mode}/{status.st_mtime_ns}"


def link_tree(source: str, target: str, cancelled: threading.Event) -> None:
    """Make a tree of new read-only folders, with hard links to the source's files."""
    if not _is_folder(source):
        _link_file(source, target)
        return
    os.mkdir(target)
    for path, descriptor, entries in _walk(source):
        if cancelled.is_set():
            raise Cancelled("The start was cancelled.")
        folder = target + path
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                os.mkdir(f"{folder}/{entry.name}")
                continue
            try:
                os.link(entry.name, f"{folder}/{entry.name}", src_dir_fd=descriptor, follow_symlinks=False)
            except OSError:
                _link_file(f"{source}{path}/{entry.name}", f"{folder}/{entry.name}")
        os.chmod(folder, READ_ONLY)


def _link_file(source: str, target: str) -> None:
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError as error:
        if error.errno not in _CANNOT_LINK:
            raise
        shutil.copy2(source, target, follow_symlinks=False)


def move_tree(source: str, target: str) -> None:
    """Rename a read-only folder, which takes the right to write to it."""
    os.chmod(source, 0o755)
    os.rename(source, target)
    os.chmod(target, READ_ONLY)


def bytes_on_disk(top: str) -> int:
    """Measure a folder as `du` does, counting a file with several names once."""
    total = 0
    seen: set[int] = set()
    with suppress(OSError):
        for _, _, entries in _walk(top):
            for entry in entries:
                if entry.inode() not in seen:
                    seen.add(entry.inode())
                    total += entry.stat(follow_symlinks=False).st_blocks * 512
    return total
