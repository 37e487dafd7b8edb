"""Judges what an attempt was in the middle of writing when it ended, so that no retry resumes from that."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from rayfleet.storage.manifests import Entry
from rayfleet.storage.scanning import Found, Scan
from rayfleet_actors.agent.saving import contents
from rayfleet_actors.agent.saving.checkpoints import WRITTEN_LAST, checkpoint_around, is_temporary, series_of
from rayfleet_actors.agent.saving.listing import differs, inner, is_within, written_at
from rayfleet_actors.agent.saving.quiet import Watcher
from rayfleet_actors.agent.saving.writers import Writers
from rayfleet_actors.agent.workspace.patterns import SET_ASIDE

_TICK = 0.02  # a file's time may be this much earlier than the write
_NEARLY = 0.99
_MOST_SEQUELS = 100  # the latest files of a folder
_NUMBERS = re.compile(r"[0-9]+")


@dataclass(frozen=True)
class End:
    """How an attempt's processes came to their end."""

    by: Literal["success", "failure", "term", "kill"]  # the last is anything that leaves them no say
    at: float | None = None
    ordered_at: float | None = None
    writers: Writers | None = None  # just before the first signal


@dataclass(frozen=True)
class Verdict:
    kept: Scan
    aside: list[Found]
    torn: str | None = None  # one of the paths that were half written
    goes_back: bool = False  # the rest is no state to resume from, so the saved one stands instead


def judge(listed: Scan, saved: Mapping[str, Entry], end: End, watcher: Watcher) -> Verdict:
    """Decide what of an ended attempt's outputs the next one is to find."""
    if end.by == "success":
        return Verdict(listed, [])
    evidence = _Evidence(listed, saved, end, watcher)
    torn = evidence.torn_paths()
    doubted = set().union(*map(evidence.written_with, torn))
    kept = [evidence.tidied(found) for found in listed.found if found.path not in doubted]
    lost_series = set(map(series_of, doubted)) - {series_of(found.path) for found in kept}
    goes_back = any(path in doubted or series_of(path) in lost_series for path in saved if doubted)
    if goes_back:
        doubted = {found.path for found in listed.found if differs(found, saved.get(found.path))}
    aside = [found for found in listed.found if found.path in doubted and found.kind != "folder"]
    return Verdict(replace(listed, found=kept), aside, min(torn, default=None), goes_back)


def moved_aside(files: list[Found]) -> list[Found]:
    """Give files their paths in the folder for half-written ones, after the folders that lead to them."""
    moved: dict[str, Found] = {}
    for found in files:
        names = f"{SET_ASIDE}/{inner(found.path)}".split("/")
        folders = ["/".join(names[:count]) for count in range(1, len(names))]
        path = "/".join(names)
        if path in moved or any(moved[folder].kind != "folder" for folder in folders if folder in moved):
            folders = [SET_ASIDE]
            path = f"{SET_ASIDE}/{len(moved)}.work"  # the output folder has taken its name
        moved |= {folder: Found(folder, "", "folder") for folder in folders}
        moved[path] = found._replace(path=path)
    return list(moved.values())


class _Evidence:
    def __init__(self, listed: Scan, saved: Mapping[str, Entry], end: End, watcher: Watcher) -> None:
        self._listed = listed
        self._saved = saved
        self._end = end
        self._watcher = watcher
        self._short, long = watcher.settling
        changed = [found for found in listed.found if differs(found, saved.get(found.path))]
        # A large process takes seconds to die. An end that nobody saw may have followed the last write.
        struck_at = end.ordered_at if end.by == "term" else end.at
        self._at = struck_at or max(map(written_at, changed), default=0)
        recent = [found for found in changed if self._age(found) < long]
        self._logs = watcher.logs.among(recent, presume=True)
        self._recent = [found for found in recent if found.path not in self._logs]
        files = sorted((entry for entry in saved.values() if entry.kind == "file"), key=_saved_at)
        self._last_of_series = {series_of(entry.path): entry for entry in files}
        self._saved_in: dict[str, list[Entry]] = defaultdict(list)
        for entry in self._last_of_series.values():
            self._saved_in[posixpath.dirname(entry.path)].append(entry)
        self._blanks = {found.path for found in self._recent if self._is_blank(found)}
        last_files = (found.path for found in listed.found if found.path.endswith(f"/{WRITTEN_LAST}"))
        self._finished = {posixpath.dirname(path) for path in last_files}
        self._latest: dict[str, float] = defaultdict(float)
        for found in listed.found:
            series = series_of(found.path)
            self._latest[series] = max(self._latest[series], written_at(found))

    def torn_paths(self) -> set[str]:
        files = [found for found in self._recent if found.kind == "file" and not contents.is_sturdy(found)]
        torn = {found.path for found in files if self._is_cut_short(found) or self._lacks_its_sequel(found)}
        entries = ((found.path, found.kind) for found in self._listed.found)
        for folder, is_first in self._watcher.checkpoints.unfinished(entries):
            written = [found for found in self._recent if is_within(found.path, folder)]
            if not written or any(map(self._is_its_own_doing, written)):
                continue
            if not is_first or (self._end.by != "failure" and min(map(self._age, written)) < self._short):
                torn.add(folder)
        return torn

    def written_with(self, path: str) -> set[str]:
        """Name all that belongs to the same checkpoint as a half-written file."""
        if checkpoint := checkpoint_around(f"{path}/"):
            return {found.path for found in self._listed.found if is_within(found.path, checkpoint)}
        folder, name = posixpath.split(path)
        if is_temporary(path) or path in self._blanks:
            return {path}
        numbers = _NUMBERS.findall(name)
        return {path} | {
            found.path
            for found in self._recent
            if found.kind != "folder"
            and posixpath.dirname(found.path) == folder
            and _NUMBERS.findall(posixpath.basename(found.path)) == numbers
            and self._age(found) < self._short
            and not self._is_its_own_doing(found)
        }

    def tidied(self, found: Found) -> Found:
        """Leave out the half of a row that a table's writer did not live to finish."""
        writers = self._end.writers
        was_cut = found.path in self._logs and writers and self._was_abandoned(found, writers)
        return contents.to_last_row(found) if was_cut else found

    def _age(self, found: Found) -> float:
        return self._at - written_at(found)

    def _is_its_own_doing(self, found: Found) -> bool:
        """Whether this was written by a program that had been told to end, and that chose its moment."""
        end = self._end
        if end.by != "term" or (end.writers and not end.writers.outlives_term):
            return False
        return written_at(found) >= (end.ordered_at or 0) - _TICK

    def _was_abandoned(self, found: Found, writers: Writers) -> bool:
        if self._end.by == "kill":
            return writers.has_open(found) and written_at(found) < writers.at
        return writers.would_abandon(found)

    def _earlier(self, found: Found) -> Entry | None:
        return self._saved.get(found.path) or self._last_of_series.get(series_of(found.path))

    def _is_blank(self, found: Found) -> bool:
        """Whether a file is empty, with no sign that it should have had more."""
        earlier = self._earlier(found)
        return not (found.size or (earlier and earlier.size) or contents.is_named_as_weights(found))

    def _is_cut_short(self, found: Found) -> bool:
        whole = contents.is_whole(found)
        if whole is not None or self._end.by == "failure" or checkpoint_around(found.path) in self._finished:
            return whole is False
        earlier = self._earlier(found)
        earlier_size = earlier.size if earlier else 0
        writers = self._end.writers
        if writers and self._was_abandoned(found, writers):
            return not (self._is_blank(found) and found.path.endswith(".txt"))  # a log, not yet flushed
        # A marker is empty for good, and a new file of a series is whole at the size of the one before.
        if self._is_blank(found) or (earlier and earlier.path != found.path and earlier.size == found.size):
            return False
        if writers and writers.has_open(found) and self._end.by == "term":
            return found.size < earlier_size * _NEARLY  # its handler may have left at once
        was_seen_closed = writers is not None and written_at(found) < writers.at - _TICK
        if was_seen_closed or self._is_its_own_doing(found) or self._age(found) >= self._short:
            return False
        return found.size == 0 or max(found.size, earlier_size) >= contents.ONE_WRITE_BYTES

    def _lacks_its_sequel(self, found: Found) -> bool:
        """Whether the end came before a file that followed this one when they were last saved."""
        earlier = self._earlier(found)
        if earlier is None or self._end.by == "failure" or checkpoint_around(found.path):
            return False
        if self._age(found) >= self._short or self._is_its_own_doing(found):
            return False
        for other in self._saved_in[posixpath.dirname(earlier.path)][-_MOST_SEQUELS:]:
            pause = _saved_at(other) - _saved_at(earlier)
            is_sequel = _TICK < pause < self._short and not contents.is_named_as_log(other.path)
            is_behind = self._latest[series_of(other.path)] < written_at(found)
            if is_sequel and is_behind and other.path not in self._logs and self._age(found) < 2 * pause + 1:
                return True
        return False


def _saved_at(entry: Entry) -> float:
    return entry.modified_ns / 1e9
