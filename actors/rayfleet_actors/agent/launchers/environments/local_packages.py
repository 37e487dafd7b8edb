"""Digests the local files that `requirements` name, so that other edits of the code install nothing again."""

import hashlib
import os
import posixpath
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from rayfleet.errors import InvalidInput
from rayfleet.formats.projects import PYPROJECT, Lock, Project
from rayfleet.formats.text import decode, read_bounded
from rayfleet.specs.action import UPLOADED_CODE
from rayfleet.specs.requirements import logical_lines, read_line
from rayfleet.specs.units import MIB
from rayfleet_actors.agent.launchers.launcher import Job

_MOST_PATHS = 1000
_MOST_FILES = 100_000
_LEFT_BY_TOOLS = (".git", "__pycache__", ".egg-info", ".venv")
# What an editable package is installed from. Its modules are read where they are.
_METADATA = (PYPROJECT, "setup.py", "setup.cfg", "uv.toml", "*requirements*.*", "requirements/*", "VERSION*")


class LocalFiles:
    """Collects words that change when the files do. Paths are as uv sees them, and `add` blocks."""

    def __init__(self, job: Job, folder: str) -> None:
        self._job = job
        self._folder = folder
        self._seen: set[tuple[str, str]] = set()
        self.words: list[object] = []
        self.projects: list[Project] = []
        self.has_folders = False
        self.are_known = True

    def on_the_node(self, path: str) -> Path | None:
        """Find a path on the node. Gives None for one of an image's own."""
        if not self._job.launch.spec.image:
            return Path(path)
        inside = PurePosixPath(posixpath.normpath(path))
        if not inside.is_relative_to(self._folder):
            return None
        return Path(self._job.workspace.work, inside.relative_to(self._folder))

    def add(self, path: str, role: str) -> None:
        path = posixpath.normpath(posixpath.join(self._folder, path))
        place = self.on_the_node(path)
        if place is None or (path, role) in self._seen:
            return
        self._seen.add((path, role))
        try:
            if len(self._seen) > _MOST_PATHS:
                raise InvalidInput("too many files are named")
            self._add(path, place, role)
        except (InvalidInput, OSError):
            self.are_known = False  # so uv runs, and says what is wrong

    def add_lock(self, lock: Lock, folder: str) -> None:
        self.words.append(hashlib.sha256(lock.text.encode()).hexdigest())
        self.add(posixpath.join(folder, PYPROJECT), "project")
        for package in lock.local_packages:
            role = "editable" if package.kind in ("editable", "virtual") else "package"
            self.add(posixpath.join(folder, package.path), role)

    def _add(self, path: str, place: Path, role: str) -> None:
        if role in ("constraint", "requirement"):
            self._add_list(path, place)
        elif role == "project":
            self._add_metadata(place.parent)
            self._follow_sources(posixpath.dirname(path), place.parent)
        else:
            if role == "editable":
                self._add_editable(place)
            else:
                self._add_content(path, place)
            if role != "find_links" and place.is_dir():
                self.has_folders = True
                self._follow_sources(path, place)

    def _add_list(self, path: str, file: Path) -> None:
        text = decode(read_bounded(file, MIB))
        self.words.append(text)
        for _, line in logical_lines(text):
            for inner, role in read_line(line):
                is_beside = role in ("constraint", "requirement")
                self.add(posixpath.join(posixpath.dirname(path), inner) if is_beside else inner, role)

    def _add_editable(self, folder: Path) -> None:
        spec = self._job.launch.spec
        # Outside the attempt's own folder, the environment points at the package by its real path.
        is_moved = bool(spec.image) or self._is_own(folder.resolve())
        self.words.append(None if is_moved else str(folder.resolve()))
        self._add_metadata(folder)
        # A build may list the packages that it finds.
        for top in (folder, folder / "src"):
            self.words.append(sorted(file.parent.name for file in top.glob("*/__init__.py")))

    def _add_metadata(self, folder: Path) -> None:
        files = sorted(file for pattern in _METADATA for file in folder.glob(pattern))
        if (folder / PYPROJECT).is_file():
            project = Project.read(folder)
            keys = project.table("tool", "uv").get("cache-keys")
            listed = keys if isinstance(keys, list) else []
            patterns = [key.get("file") if isinstance(key, dict) else key for key in listed]
            files += project.matching(pattern for pattern in patterns if isinstance(pattern, str))
        self.words += [(str(file.relative_to(folder)), _digest_of(file)) for file in files if file.is_file()]

    def _follow_sources(self, path: str, folder: Path) -> None:
        if not (folder / PYPROJECT).is_file():
            return
        project = Project.read(folder)
        self.projects.append(project)
        for source, is_editable in project.local_sources():
            self.add(posixpath.join(path, source), "editable" if is_editable else "package")
        relatives = project.members()
        if workspace := project.workspace():  # which leads to the other members
            relatives.append(workspace.file.parent)
        for relative in relatives:
            self.add(posixpath.join(path, os.path.relpath(relative, folder)), "editable")

    def _add_content(self, path: str, top: Path) -> None:
        if PurePosixPath(self._folder).is_relative_to(path):
            # The working folder also has inputs and outputs, which are no part of a package.
            code = self._job.launch.spec.code or ""
            self.words.append(code)
            self.are_known &= UPLOADED_CODE.fullmatch(code) is not None
            return
        # An attempt's own files are all new, and a store of wheels elsewhere may be too large to read.
        state_of = _digest_of if self._is_own(top) else _size_and_time_of
        digest = hashlib.sha256()
        for file in files_in(top):
            digest.update(repr((str(file.relative_to(top)), state_of(file))).encode())
        self.words.append(digest.hexdigest())

    def _is_own(self, path: Path) -> bool:
        tops = (self._job.workspace.work, self._job.places[0])
        return any(path.is_relative_to(spelt) for top in tops for spelt in (top, os.path.realpath(top)))


def files_in(top: Path) -> Iterator[Path]:
    """List a package's files, without what tools leave there. Raises InvalidInput if they are too many."""
    if top.is_file():
        yield top
    seen = set()
    count = 0
    for parent, folders, files in os.walk(top, followlinks=True):
        real = os.path.realpath(parent)
        if real in seen:  # a link has led back
            folders.clear()
            continue
        seen.add(real)
        count += len(files)
        if count > _MOST_FILES:
            raise InvalidInput("the folder is too large to be compared")
        folders[:] = sorted(name for name in folders if not name.endswith(_LEFT_BY_TOOLS))
        yield from (file for name in sorted(files) if (file := Path(parent, name)).is_file())


def _digest_of(file: Path) -> object:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def _size_and_time_of(file: Path) -> object:
    status = file.stat()
    return status.st_size, status.st_mtime_ns
