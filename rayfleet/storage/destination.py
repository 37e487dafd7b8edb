"""The folder or file that a download fills. A file gets its name only when it is whole.

No link is ever followed below the top: folders are made first, in place of any link, and links last.
"""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from rayfleet.errors import Conflict
from rayfleet.storage.manifests import WHOLE, Entry, Piece, digest_of
from rayfleet.storage.platforms import KEEPS_MODES, open_unfollowed, read_at

_DRAFT_SUFFIX = ".rayfleet-part"


class Destination:
    def __init__(self, top: Path, entries: Iterable[Entry], read_only: bool, keep_times: bool) -> None:
        self._top = str(top)
        # A tree that was made of an unfinished download has drafts among its own files.
        self._like_drafts = {self.path_of(entry) for entry in entries if entry.path.endswith(_DRAFT_SUFFIX)}
        self._read_only = read_only
        self._keep_times = keep_times

    def path_of(self, entry: Entry) -> str:
        return path_in(self._top, entry)

    def draft_of(self, entry: Entry) -> str:
        """Name the place where a file grows. It is the same in every run, so that the next can go on."""
        draft = self.path_of(entry)
        while True:
            folder, slash, name = draft.rpartition("/")
            draft = f"{folder}{slash}.{digest_of(os.fsencode(f'{name}/{entry.path}'))[:24]}{_DRAFT_SUFFIX}"
            if draft not in self._like_drafts:
                return draft

    def make_folder(self, entry: Entry) -> None:
        path = self.path_of(entry)
        status = status_of(path)
        if status and stat.S_ISDIR(status.st_mode):
            if status.st_mode & 0o700 != 0o700:
                os.chmod(path, stat.S_IMODE(status.st_mode) | 0o700)
            return
        if status:
            os.unlink(path)
        os.mkdir(path)

    def present(self, entry: Entry) -> os.stat_result | None:
        """Look at the file that has an entry's name now, if there is one."""
        status = status_of(self.path_of(entry))
        if status and stat.S_ISDIR(status.st_mode):
            raise Conflict(
                f"{self.path_of(entry)} is a folder, where a {entry.kind} belongs. "
                "Move it away, or choose another destination."
            )
        return status if status and stat.S_ISREG(status.st_mode) else None

    def write_whole(self, entry: Entry, data: bytes | memoryview) -> None:
        draft = self.draft_of(entry)
        try:
            descriptor = _create(draft)
        except FileExistsError:
            os.unlink(draft)
            descriptor = _create(draft)
        try:
            _write_and_close(descriptor, data, 0)
            self.publish(entry, draft)
        except OSError:
            os.unlink(draft)
            raise

    def resume_draft(self, entry: Entry) -> bool:
        """Tell whether an earlier run left a draft that can be used. Any other is removed."""
        draft = self.draft_of(entry)
        status = status_of(draft)
        if status is None:
            return False
        if stat.S_ISREG(status.st_mode) and status.st_nlink == 1 and status.st_size <= entry.size:
            os.chmod(draft, 0o600)
            return True
        os.unlink(draft)
        return False

    def write_part(self, entry: Entry, start: int, data: bytes | memoryview) -> None:
        descriptor = open_unfollowed(self.draft_of(entry), os.O_WRONLY | os.O_CREAT)
        _write_and_close(descriptor, data, start)

    def publish(self, entry: Entry, draft: str) -> None:
        self.set_attributes(entry, draft)
        os.replace(draft, self.path_of(entry))

    def share(self, entry: Entry, other: str) -> bool:
        """Make a hard link to another tree's file with this content, if neither can be written to."""
        status = status_of(other)
        if not (self._read_only and status and status.st_size == entry.size):
            return False
        if not self.has_attributes(entry, status):
            return False
        try:
            os.link(other, self.path_of(entry))
        except OSError:  # the name is taken, or the file is on another disk, or has too many names
            return False
        return True

    def make_link(self, entry: Entry) -> None:
        path = self.path_of(entry)
        self.present(entry)
        with suppress(FileNotFoundError):
            os.unlink(path)
        os.symlink(entry.target, path)
        if self._has_time(entry):
            os.utime(path, ns=(entry.modified_ns, entry.modified_ns), follow_symlinks=False)

    def has_attributes(self, entry: Entry, status: os.stat_result) -> bool:
        has_time = not self._has_time(entry) or status.st_mtime_ns == entry.modified_ns
        has_mode = not KEEPS_MODES or status.st_mode == stat.S_IFREG | self._mode(entry)
        return has_time and has_mode

    def set_attributes(self, entry: Entry, path: str) -> None:
        with suppress(PermissionError):  # some disks keep no modes, and a folder may be someone else's
            if KEEPS_MODES:
                os.chmod(path, self._mode(entry))
            if self._has_time(entry):
                os.utime(path, ns=(entry.modified_ns, entry.modified_ns))

    def _has_time(self, entry: Entry) -> bool:
        return self._keep_times and entry.modified_ns != 0

    def _mode(self, entry: Entry) -> int:
        if self._read_only:  # for everyone, as a container may run as another user
            return 0o555 if entry.kind == "folder" or entry.mode & 0o100 else 0o444
        return entry.mode & 0o777 | (0o700 if entry.kind == "folder" else 0o400)


def path_in(top: str | Path, entry: Entry) -> str:
    return str(top) if entry.path == WHOLE else f"{top}/{entry.path}"


def status_of(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def read_piece(path: str, start: int, piece: Piece) -> bytes | None:
    """Give a piece from a local file, or None if that has other bytes there."""
    try:
        descriptor = open_unfollowed(path, os.O_RDONLY)
        try:
            data = read_at(descriptor, start, piece.size)
        finally:
            os.close(descriptor)
    except OSError:
        return None
    return data if digest_of(data) == piece.digest else None


def _create(path: str) -> int:
    return open_unfollowed(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL)


def _write_and_close(descriptor: int, data: bytes | memoryview, start: int) -> None:
    try:
        if start:
            os.lseek(descriptor, start, os.SEEK_SET)
        written = 0
        while written < len(data):
            written += os.write(descriptor, memoryview(data)[written:])
    finally:
        os.close(descriptor)
