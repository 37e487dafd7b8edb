"""Lists a folder or a file that is to be stored, without reading its contents."""

import os
import posixpath
import stat
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from rayfleet.errors import LimitExceeded
from rayfleet.storage import manifests
from rayfleet.storage.manifests import WHOLE, Kind
from rayfleet.storage.platforms import changed_ns, mode_of, slashed


class Found(NamedTuple):
    path: str  # in the tree
    source: str  # on this machine
    kind: Kind
    mode: int = 0o755
    size: int = 0
    modified_ns: int = 0
    changed_ns: int = 0
    inode: int = 0
    target: str = ""  # of a link


class Unreadable(NamedTuple):
    source: str
    reason: str


@dataclass(frozen=True)
class Scan:
    found: list[Found] = field(default_factory=list)  # a folder comes before what it contains
    unreadable: list[Unreadable] = field(default_factory=list)  # these are not in `found`
    began_ns: int = field(default_factory=time.time_ns)

    @property
    def size(self) -> int:
        return sum(found.size for found in self.found)


def scan(
    root: str | Path,
    prefix: str = "",
    *,
    follow_outer_links: bool = False,
    keep: Callable[[Found], bool] | None = None,
) -> Scan:
    """List what is in a folder, or a single file. Raises OSError if the root itself cannot be read.

    With a prefix, the root is listed under that path, after the folders that lead to it. A root that is a
    link is followed. Other links are listed as they are, unless `follow_outer_links` has those that leave the
    folder replaced by what they point to. `keep` can leave out an entry, and with a folder all inside it.
    Sockets, pipes and devices are left out.
    """
    walk = _Walk(follow_outer_links, keep)
    source = os.path.realpath(root)
    status = os.stat(source)
    walk.scan.found.extend(Found(folder, "", "folder") for folder in _folders_above(prefix))
    if stat.S_ISDIR(status.st_mode):
        walk.add_root(source, prefix, status)
    elif stat.S_ISREG(status.st_mode):
        os.close(os.open(source, os.O_RDONLY))
        walk.scan.found.append(_found(prefix or WHOLE, source, "file", status))
    else:
        raise OSError(0, "It is neither a file nor a folder", str(root))
    return walk.scan


def joined(scans: Iterable[Scan]) -> Scan:
    """Make one scan of several. Of two entries with the same path, the first is kept."""
    parts = list(scans)
    by_path: dict[str, Found] = {}
    for part in parts:
        for found in part.found:
            by_path.setdefault(found.path, found)
    _check_count(len(by_path), "These folders have")
    unreadable = dict.fromkeys(item for part in parts for item in part.unreadable)
    began_ns = min((part.began_ns for part in parts), default=time.time_ns())
    return Scan(list(by_path.values()), list(unreadable), began_ns)


class _Top(NamedTuple):
    """The root, or a folder that a followed link has brought in."""

    source: str
    path: str


class _Pending(NamedTuple):
    found: Found
    tops: tuple[_Top, ...]  # those that it lies in, from the outermost


class _Walk:
    def __init__(self, follow_outer_links: bool, keep: Callable[[Found], bool] | None) -> None:
        self.scan = Scan()
        self._follow_outer_links = follow_outer_links
        self._keep = keep

    def add_root(self, source: str, path: str, status: os.stat_result) -> None:
        root = _Pending(_found(path, source, "folder", status), (_Top(source, path),))
        pending = self._contents(root)
        if path:
            self.scan.found.append(root.found)
        while pending:
            item = pending.pop()
            if self._keep and not self._keep(item.found):
                continue
            try:
                pending += self._open(item)
            except OSError as error:
                self._pass_over(item.found.source, error)
            else:
                self.scan.found.append(item.found)
            _check_count(len(self.scan.found), f"{source} has")

    def _open(self, item: _Pending) -> list[_Pending]:
        """Give what is inside an entry. Raises OSError if it cannot be read."""
        found = item.found
        if found.kind == "folder":
            return self._contents(item)
        if found.kind == "file" and not _is_readable(found):
            os.close(os.open(found.source, os.O_RDONLY))  # for the reason
        return []

    def _contents(self, folder: _Pending) -> list[_Pending]:
        """List a folder, last name first."""
        path_start = f"{folder.found.path}/" if folder.found.path else ""
        source_start = os.path.join(folder.found.source, "")
        contents = []
        for name in sorted(os.listdir(folder.found.source), reverse=True):
            try:
                if item := self._look_at(path_start + name, source_start + name, folder.tops):
                    contents.append(item)
            except OSError as error:
                self._pass_over(source_start + name, error)
        return contents

    def _look_at(self, path: str, source: str, tops: tuple[_Top, ...]) -> _Pending | None:
        status = os.lstat(source)
        if stat.S_ISREG(status.st_mode):
            return _Pending(_found(path, source, "file", status), tops)
        if stat.S_ISDIR(status.st_mode):
            return _Pending(_found(path, source, "folder", status), tops)
        if not stat.S_ISLNK(status.st_mode):
            return None
        link = _found(path, source, "link", status)._replace(target=slashed(os.readlink(source)))
        return self._follow(link, tops) if self._follow_outer_links else _Pending(link, tops)

    def _follow(self, link: Found, tops: tuple[_Top, ...]) -> _Pending | None:
        """Keep a link whose end is in the tree, and else give what it points to."""
        end = os.path.realpath(link.source)
        for top in reversed(tops):
            if Path(end).is_relative_to(top.source):
                return _Pending(link._replace(target=_inner_target(link, end, top)), tops)
        if any(Path(top.source).is_relative_to(end) for top in tops):
            raise OSError(0, f"It is a link to {end}, which contains the link itself")
        if not os.path.exists(end):
            raise OSError(0, f"It is a link to {end}, which cannot be found")
        return self._look_at(link.path, end, (*tops, _Top(end, link.path)))

    def _pass_over(self, source: str, error: OSError) -> None:
        if not isinstance(error, FileNotFoundError | NotADirectoryError):  # else it has just been removed
            self.scan.unreadable.append(Unreadable(source, error.strerror or str(error)))


def _is_readable(file: Found) -> bool:
    return file.mode & 0o444 == 0o444 or os.access(file.source, os.R_OK)


def _inner_target(link: Found, end: str, top: _Top) -> str:
    """Give a link's own text if that holds wherever the tree is put, and else the direct way to its end."""
    if Path(link.source).is_relative_to(top.source) and not os.path.isabs(link.target):
        folder = slashed(os.path.relpath(os.path.dirname(link.source), top.source))
        named = posixpath.normpath(posixpath.join(folder, link.target))
        is_plain = posixpath.normpath(link.target) == link.target.removeprefix("./").rstrip("/")
        if is_plain and named.split("/")[0] != "..":
            return link.target
    end_path = posixpath.join("/", top.path, slashed(os.path.relpath(end, top.source)))
    return posixpath.relpath(end_path, posixpath.dirname(f"/{link.path}"))


def _found(path: str, source: str, kind: Kind, status: os.stat_result) -> Found:
    size = status.st_size if kind == "file" else 0
    mode = 0o777 if kind == "link" else mode_of(source, status) & 0o777
    return Found(path, source, kind, mode, size, status.st_mtime_ns, changed_ns(status), status.st_ino)


def _folders_above(path: str) -> list[str]:
    names = path.split("/")
    return ["/".join(names[:count]) for count in range(1, len(names))]


def _check_count(count: int, subject: str) -> None:
    if count > manifests.MOST_ENTRIES:
        raise LimitExceeded(
            f"{subject} more than {manifests.MOST_ENTRIES:,} files and folders, which is the most that "
            "can be stored together. Pack the small ones into archives."
        )
