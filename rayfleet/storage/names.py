"""Fits a tree that was made on Linux to a disk that cannot hold all its names, so that no file is lost.

Windows forbids some signs and names. There and on macOS, `Model.pt` and `model.pt` are usually one file.
"""

import os
import posixpath
import re
import sys
import tempfile
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from rayfleet.storage.links import ends_of_links
from rayfleet.storage.manifests import Entry, Manifest, digest_of

_NOT_UNICODE = re.compile("[\ud800-\udfff]")  # how Python reads the bytes of a name that is not UTF-8
_NOT_ON_WINDOWS = re.compile(
    r"""
    [\x00-\x1f<>:"\\|?*\ud800-\udfff] | [. ]\Z
    | \A(con|conin\$|conout\$|prn|aux|nul|(com|lpt)[0-9¹²³])(?=\ *(\.|\Z))  # devices, whatever follows a dot
    | (?=~[0-9]{1,2}(\.[^.]{1,3})?\Z)(?<=\A[^.]{6})  # Windows makes such second names for long ones
    """,
    re.IGNORECASE | re.VERBOSE,
)
_LONGEST_STEM = 200  # in bytes, which leaves room for the mark and the suffix
_LONGEST_SUFFIX = 16


@dataclass(frozen=True)
class Disk:
    """What a folder can hold."""

    folds: bool = False  # it takes names that differ in case, or in how an accent is encoded, for the same
    forbidden: re.Pattern[str] | None = None
    has_links: bool = True

    @classmethod
    def of(cls, folder: Path) -> "Disk":
        """Try a folder out. Any system may have mounted a disk of another kind."""
        if sys.platform == "win32":
            return cls(folds=True, forbidden=_NOT_ON_WINDOWS, has_links=False)  # links take a privilege
        return cls(_folds(folder), _NOT_UNICODE if sys.platform == "darwin" else None)

    def forbids(self, name: str) -> bool:
        return bool(self.forbidden and self.forbidden.search(name))

    def key(self, name: str) -> str:
        """Give what two names share if they may be one file."""
        return unicodedata.normalize("NFD", name).upper().casefold() if self.folds else name


def _folds(folder: Path) -> bool:
    existing = next(place for place in (folder, *folder.absolute().parents) if place.exists())
    # A disk that folds reads names as UTF-8, whatever the locale can encode.
    ending, *variants = (os.fsdecode(text.encode()) for text in ("a\u00e9", "A\u00e9", "ae\u0301"))
    try:
        with tempfile.NamedTemporaryFile(dir=existing, prefix=".rayfleet-", suffix=f"-{ending}") as probe:
            stem = probe.name.removesuffix(ending)
            return any(os.path.exists(stem + variant) for variant in variants)
    except (OSError, UnicodeError):
        return True  # to assume so loses nothing


@dataclass(frozen=True)
class Fitted:
    manifest: Manifest
    renamed: dict[str, str]  # the new path of each entry whose own name had to change
    left_out: list[str]  # links for which the disk has no stand-in


def fit(chosen: Manifest, whole: Manifest, folder: Path, disk: Disk) -> Fitted:
    """Rename what the folder cannot hold beside all else. Without links, a link to a file becomes a copy.

    `chosen` is all or part of `whole`. A name that is already in the folder keeps its place, so another
    download finds its files where the first has put them.
    """
    if disk == Disk() or chosen.is_single_file:
        return Fitted(chosen, {}, [])
    paths = _new_paths(chosen.entries, folder, disk)
    renamed = _renamed(paths)
    ends = ends_of_links(whole.entries)
    files = {entry.path: entry for entry in whole.entries if entry.kind == "file"}
    entries = []
    left_out = []
    for entry in chosen.entries:
        placed = entry._replace(path=paths[entry.path])
        end = ends.get(entry.path)
        if entry.kind != "link" or (disk.has_links and not renamed):
            entries.append(placed)
        elif disk.has_links and end in paths:
            entries.append(placed._replace(target=_way(placed.path, paths[end])))
        elif end in files:
            entries.append(files[end]._replace(path=placed.path))
        else:
            left_out.append(entry.path)
    return Fitted(whole.with_entries(entries), renamed, left_out)


def renamings(entries: Iterable[Entry], folder: Path, disk: Disk) -> dict[str, str]:
    """Give the new path of each entry whose own name the folder cannot hold."""
    return _renamed(_new_paths(entries, folder, disk))


def _renamed(paths: dict[str, str]) -> dict[str, str]:
    return {old: new for old, new in paths.items() if posixpath.basename(old) != posixpath.basename(new)}


def _way(link: str, end: str) -> str:
    return posixpath.relpath(f"/{end}", posixpath.dirname(f"/{link}"))


def _new_paths(entries: Iterable[Entry], folder: Path, disk: Disk) -> dict[str, str]:
    """Give the path that each entry gets in the folder."""
    names_in: dict[str, dict[str, None]] = defaultdict(dict)  # a folder comes before those that it contains
    for entry in entries:
        parent = ""
        for name in entry.path.split("/"):  # a tar need not list its folders
            if name not in ("", ".", ".."):
                names_in[parent][name] = None
                parent = f"{parent}/{name}" if parent else name
    paths = {"": ""}
    for parent, names in names_in.items():
        present = _listing(folder / paths[parent])
        for name, new_name in _new_names(names, present, disk).items():
            paths[posixpath.join(parent, name)] = posixpath.join(paths[parent], new_name)
    return paths


def _listing(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []


def _new_names(names: Iterable[str], present: list[str], disk: Disk) -> dict[str, str]:
    """Name the entries of one folder. Of those that would be one file, the first there keeps its name."""
    holders = {disk.key(name): name for name in present}
    exactly = set(present)
    new_names = {}
    for name in names:
        holder = holders.setdefault(disk.key(name), name)
        is_free = holder == name or name in exactly
        new_names[name] = name if is_free and not disk.forbids(name) else _stand_in(name, disk)
    return new_names


def _stand_in(name: str, disk: Disk) -> str:
    """Make a name that only this one gets, and that keeps its suffix: `12:30.log` gives `12_30~MARK.log`."""
    mark = digest_of(name.encode(errors="surrogateescape"))[:8]
    stem, suffix = posixpath.splitext(disk.forbidden.sub("_", name) if disk.forbidden else name)
    if len(suffix.encode(errors="replace")) > _LONGEST_SUFFIX:
        stem += suffix
        suffix = ""
    short_stem = stem.encode(errors="replace")[:_LONGEST_STEM].decode(errors="ignore")
    return f"{short_stem}~{mark}{suffix}"
