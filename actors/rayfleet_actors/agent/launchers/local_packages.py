"""Digests the local files that `requirements` name, so that other edits of the code install nothing again."""

import hashlib
import os
import posixpath
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from rayfleet.errors import InvalidInput
from rayfleet.formats.text import decode, read_bounded
from rayfleet.specs.action import UPLOADED_CODE
from rayfleet.specs.requirements import logical_lines, read_line
from rayfleet.specs.units import MIB
from rayfleet_actors.agent.launchers.launcher import Job

_MOST_LISTS = 100
_MOST_FILES = 100_000
_LEFT_BY_TOOLS = (".git", "__pycache__", ".egg-info")


def local_contents(job: Job, text: str, folder: str) -> list[str]:
    """Give a word for each local file or folder that pip will read, which changes when that does. Blocks.

    `text` is the list for pip, and `folder` is where pip sees the code.
    """
    try:
        return list(_Contents(job, folder).of_list(text, folder))
    except (InvalidInput, OSError):
        return [job.workspace.path]  # no other attempt has this, so pip runs, and says what is wrong


class _Contents:
    def __init__(self, job: Job, folder: str) -> None:
        self._job = job
        self._folder = folder
        self._lists_read = 0

    def of_list(self, text: str, beside: str) -> Iterator[str]:
        """Follow a list, which is in the folder `beside`, and the lists that it includes."""
        for _, line in logical_lines(text):
            for path, role in read_line(line):
                if role == "editable":
                    yield self._job.workspace.path  # it will point into this very workspace
                elif role == "package":
                    yield self._of_tree(posixpath.join(self._folder, path))
                elif role == "find_links":
                    places = {posixpath.join(start, path) for start in (beside, self._folder)}
                    yield from map(self._of_tree, sorted(places))
                else:
                    yield from self._of_included(posixpath.join(beside, path))

    def _of_included(self, path: str) -> Iterator[str]:
        self._lists_read += 1
        if self._lists_read > _MOST_LISTS:
            raise InvalidInput("the lists include each other")
        if file := self._on_the_node(path):
            text = decode(read_bounded(file, MIB))
            yield text
            yield from self.of_list(text, posixpath.dirname(path))

    def _of_tree(self, path: str) -> str:
        path = posixpath.normpath(path)
        code = self._job.launch.spec.code or ""
        if PurePosixPath(self._folder).is_relative_to(path):
            # The working folder also has inputs and outputs, which are no part of a package.
            return code if UPLOADED_CODE.fullmatch(code) else self._job.workspace.path
        top = self._on_the_node(path)
        if top is None:
            return "in the image"
        # An attempt's own files are all new, and a store of wheels elsewhere may be too large to read.
        is_own = top.is_relative_to(self._job.workspace.work) or top.is_relative_to(self._job.places[0])
        digest = hashlib.sha256()
        for count, file in enumerate(_files_in(top)):
            if count > _MOST_FILES:
                raise InvalidInput("the folder is too large to be compared")
            digest.update(repr((str(file.relative_to(top)), _state_of(file, by_content=is_own))).encode())
        return digest.hexdigest()

    def _on_the_node(self, path: str) -> Path | None:
        if not self._job.launch.spec.image:
            return Path(path)
        inside = PurePosixPath(posixpath.normpath(path))
        if not inside.is_relative_to(self._folder):
            return None
        return Path(self._job.workspace.work, inside.relative_to(self._folder))


def _files_in(top: Path) -> Iterator[Path]:
    if top.is_file():
        yield top
    seen = set()
    for parent, folders, files in os.walk(top, followlinks=True):
        real = os.path.realpath(parent)
        if real in seen:  # a link has led back
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.endswith(_LEFT_BY_TOOLS))
        yield from (file for name in sorted(files) if (file := Path(parent, name)).is_file())


def _state_of(file: Path, by_content: bool) -> object:
    if not by_content:
        status = file.stat()
        return status.st_size, status.st_mtime_ns
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()
