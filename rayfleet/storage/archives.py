"""Unpacks a tar or a zip archive so that nothing lands outside its folder.

The libraries extract files and folders. Links are made here, after everything else, for three reasons:
zipfile knows no links; tarfile's filter judges each link before the later ones exist, which can redirect
it; and where tarfile cannot make a link, it extracts the link's target without any filter.
"""

import errno
import io
import lzma
import os
import posixpath
import stat
import threading
import zipfile
import zlib
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from backports import tarfile  # the tarfile of Python 3.11.2, which Debian 12 has, lacks filters

from rayfleet.errors import FleetError

_ZIP_SIGNATURES = (b"PK\x03\x04", b"PK\x05\x06")
_DAMAGE = (
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    LookupError,
    RuntimeError,  # zipfile's, for a password or an unknown compression
    ValueError,
)
_COPY_BYTES = 2**20
_LONGEST_LINK = 4096
_LATEST_TIME = 2**62  # a later one overflows the system's call


class BadArchive(FleetError):
    """The archive was not unpacked to its end. What came before the fault is still in the folder."""


class DamagedArchive(BadArchive):
    """The file is cut short, corrupt, or no archive at all. The message is the library's cause."""


class ArchiveTooLarge(BadArchive):
    """The archive unpacks to more than `Rules.most_bytes`."""


@dataclass(frozen=True)
class Rules:
    """What an archive may contain, and how much of its metadata is kept. Owners and setuid never are."""

    most_bytes: int | None = None
    most_files: int | None = None
    links_may_leave: bool = False  # a link may lead outside the folder; nothing is written through it
    keep_modes: bool = True  # otherwise all may read every file, and only the executable bit is kept
    keep_times: bool = True
    only: Collection[str] | None = None  # the names to unpack, if not all
    # Is told the name of each unsafe or special entry, which is then skipped. Without it, an unsafe entry
    # raises BadArchive.
    left_out: Callable[[str], None] | None = None


def unpack(
    file: IO[bytes], folder: str | Path, rules: Rules, cancelled: threading.Event | None = None
) -> list[Path]:
    """Unpack into an existing folder, replacing files of the same name. Returns the files and links made.

    Once `cancelled` is set, it soon returns an empty list. Raises BadArchive, or OSError from the disk.
    """
    file.seek(0)
    is_zip = file.read(4) in _ZIP_SIGNATURES
    file.seek(0)
    source = _Cancellable(file, cancelled or threading.Event())
    unpacking = _Unpacking(os.path.realpath(folder), rules)
    try:
        if is_zip:
            unpacking.extract_zip(source)
        else:
            unpacking.extract_tar(source)
        unpacking.make_links()
    except _Cancelled:
        return []
    except _DAMAGE as error:
        raise DamagedArchive(str(error).partition("\n")[0]) from error
    return [Path(folder, name) for name in unpacking.made]


class _Cancelled(Exception):
    pass


class _Cancellable(io.BufferedIOBase):
    """A file whose reads fail once an event is set, which stops a library even within one large entry."""

    def __init__(self, file: IO[bytes], cancelled: threading.Event) -> None:
        self._file = file
        self._cancelled = cancelled

    def read(self, size: int | None = -1) -> bytes:
        if self._cancelled.is_set():
            raise _Cancelled
        return self._file.read(-1 if size is None else size)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def tell(self) -> int:
        return self._file.tell()

    def seekable(self) -> bool:
        return True


class _Unpacking:
    """One archive on its way into one folder. Names are relative to that folder."""

    def __init__(self, root: str, rules: Rules) -> None:
        self.made: list[str] = []
        self._root = root
        self._rules = rules
        self._links: dict[str, str] = {}
        self._tar_members: dict[str, Any] = {}  # what a later hard link may refer to
        self._entries = 0
        self._bytes = 0

    def extract_tar(self, source: _Cancellable) -> None:
        with tarfile.open(fileobj=source, copybufsize=_COPY_BYTES) as archive:
            archive.extractall(self._root, filter=self._filter_tar_member)

    def _filter_tar_member(self, member: Any, root: str) -> Any:
        """Return the member as tarfile is to extract it, or None for tarfile to skip it."""
        if member.size < 0:  # tarfile would go back, and read the same header for ever
            raise tarfile.ReadError("an entry has a negative size")
        if member.islnk():  # a hard link becomes a copy
            original = self._tar_members[posixpath.normpath(member.linkname)]
            member = original.replace(name=member.name, deep=False)
        self._tar_members[posixpath.normpath(member.name)] = member

        if not (member.isreg() or member.isdir() or member.issym()):
            if self._rules.left_out:
                self._rules.left_out(member.name)
            return None
        name = self._admit(member.name, member.size, is_folder=member.isdir())
        if name is None:
            return None
        if member.issym():
            self._links[name] = member.linkname
            return None
        if member.isdir() and os.path.isdir(self._path(name)):
            return None  # a folder that is already there keeps its mode
        if member.isreg():
            self._make_way_for(name)
        safe = tarfile.data_filter(member.replace(name=name, deep=False), root)
        mode = self._mode(member.mode, is_folder=member.isdir())
        return safe.replace(mode=mode, mtime=self._time(member), deep=False)

    def extract_zip(self, source: _Cancellable) -> None:
        with zipfile.ZipFile(source) as archive:
            for member in archive.infolist():
                member.filename = member.filename.replace("\\", "/")  # as some Windows programs write it
                if not member.filename.startswith("__MACOSX/"):
                    self._extract_zip_member(archive, member)

    def _extract_zip_member(self, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> None:
        # zipfile yields no more than the size that an entry declares, so that size can be trusted.
        name = self._admit(member.filename, member.file_size, is_folder=member.is_dir())
        if name is None:
            return
        mode = member.external_attr >> 16
        if stat.S_ISLNK(mode):
            with archive.open(member) as content:
                self._links[name] = os.fsdecode(content.read(_LONGEST_LINK))
        elif member.is_dir():
            os.makedirs(self._path(name), exist_ok=True)
        else:
            self._make_way_for(name)
            member.filename = name
            os.chmod(archive.extract(member, self._root), self._file_mode(mode))

    def make_links(self) -> None:
        made = [name for name, target in self._links.items() if self._make_link(name, target)]
        for name in made:  # judged only now, as one link may lead through another
            if not self._may_lead_to(self._path(name)):
                os.unlink(self._path(name))
                self.made.remove(name)
                self._reject_link(name)

    def _make_link(self, name: str, target: str) -> bool:
        path = self._path(name)
        parent = os.path.dirname(path)
        displaces_for_nothing = os.path.lexists(path) and not self._may_lead_to(os.path.join(parent, target))
        if displaces_for_nothing or not self._is_inside(parent):
            self._reject_link(name)
            return False
        os.makedirs(parent, exist_ok=True)
        self._make_way_for(name)
        os.symlink(target, path)
        return True

    def _admit(self, given: str, size: int, *, is_folder: bool) -> str | None:
        """Check an entry against the rules. Returns its name in the folder, or None to skip it."""
        name = posixpath.normpath(given.lstrip("/"))
        if self._rules.only is not None and name not in self._rules.only:
            return None
        self._count(size)
        path = self._path(name)
        # A file replaces whatever has its name, even a link, so only its parent matters.
        lands_inside = self._is_inside(path if is_folder else os.path.dirname(path))
        looks_outside = given.startswith("/") or ".." in given.split("/")
        if name == ".." or not lands_inside or (looks_outside and not self._rules.left_out):
            self._reject(given, f"the archive's {given[:200]!r} lies outside its folder; remove it")
            return None
        return name

    def _count(self, size: int) -> None:
        self._entries += 1
        self._bytes += size
        most_files = self._rules.most_files
        if most_files is not None and self._entries > most_files:
            raise BadArchive(f"the archive holds over {most_files:,} files; send fewer")
        most_bytes = self._rules.most_bytes
        if most_bytes is not None and self._bytes > most_bytes:
            raise ArchiveTooLarge(f"the archive unpacks to over {most_bytes:,} bytes")

    def _make_way_for(self, name: str) -> None:
        """Remove an older file or link of this name, or the new content would be written through it."""
        Path(self._path(name)).unlink(missing_ok=True)
        self.made.append(name)

    def _mode(self, mode: int, *, is_folder: bool) -> int | None:
        if not is_folder:
            return self._file_mode(mode)
        return mode & 0o755 | 0o700 if self._rules.keep_modes else None

    def _file_mode(self, mode: int) -> int:
        if self._rules.keep_modes:
            return mode & 0o755 | 0o600
        return 0o755 if mode & stat.S_IXUSR else 0o644

    def _time(self, member: Any) -> float | None:
        """Return the time to give a file. Uploaded code has zero there, which stands for none."""
        is_usable = member.isreg() and 0 < abs(member.mtime) < _LATEST_TIME
        return member.mtime if is_usable and self._rules.keep_times else None

    def _path(self, name: str) -> str:
        return os.path.join(self._root, name)

    def _may_lead_to(self, path: str) -> bool:
        return self._rules.links_may_leave or self._is_inside(path)

    def _is_inside(self, path: str) -> bool:
        try:
            resolved = os.path.realpath(path, strict=True)
        except OSError as error:
            if error.errno == errno.ENAMETOOLONG:  # realpath follows no link beyond this, but the kernel does
                return False
            resolved = os.path.realpath(path)
        return Path(resolved).is_relative_to(self._root)

    def _reject_link(self, name: str) -> None:
        self._reject(name, f"the archive's link {name[:200]!r} leads outside its folder; remove it")

    def _reject(self, name: str, problem: str) -> None:
        if self._rules.left_out is None:
            raise BadArchive(problem)
        self._rules.left_out(name)
