"""Judges whether a running attempt's outputs are at rest, so that it could resume from them."""

import posixpath
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from rayfleet.storage.manifests import Entry
from rayfleet.storage.scanning import Found, Scan
from rayfleet_actors.agent.saving import contents
from rayfleet_actors.agent.saving.checkpoints import Checkpoints, series_of
from rayfleet_actors.agent.saving.listing import differs, is_kept_whole, is_within
from rayfleet_actors.agent.saving.rhythm import Rhythm, changed_at
from rayfleet_actors.agent.saving.writers import Writers
from rayfleet_actors.agent.workspace.patterns import Patterns

LEAST_SETTLING = 2.0
MOST_SETTLING = 10.0
_SYNCS_A_SETTLING = 30
_LONG_TO_SHORT = 6


class Settling(NamedTuple):
    """How long a file must have been left alone."""

    short: float
    long: float  # if it looks unfinished

    @classmethod
    def for_sync(cls, sync: float) -> "Settling":
        short = min(max(sync / _SYNCS_A_SETTLING, LEAST_SETTLING), MOST_SETTLING)
        return cls(short, short * _LONG_TO_SHORT)


class Unsettled(NamedTuple):
    seconds: float  # that it must yet be left alone
    path: str


@dataclass(frozen=True)
class Changes:
    """What has been written lately, and is not saved."""

    at: float
    files: list[Found]  # and folders and links, but no logs
    logs: set[str]
    unfinished: list[str]  # the folders of checkpoints


class Watcher:
    """Looks at one attempt's outputs again and again, and learns its habits."""

    def __init__(self, settling: Settling) -> None:
        self.settling = settling
        self.logs = contents.Logs()
        self.checkpoints = Checkpoints()
        self._rhythms: dict[str, Rhythm] = {}  # by series
        self._filled: set[str] = set()  # the files that had bytes at the last look
        self._emptied_ns: dict[str, int] = {}  # by path: when each was first seen to have lost them

    def begin(self) -> None:
        """Begin the looks of another save. The pauses since the last one were not watched."""
        habits = (series for series, rhythm in self._rhythms.items() if rhythm.is_habit)
        self._rhythms = {series: Rhythm(*self.settling, is_habit=True) for series in habits}
        self._emptied_ns = {}

    def changes(self, listed: Scan, saved: Mapping[str, Entry], patterns: Patterns) -> Changes:
        now = listed.began_ns / 1e9
        paths = {found.path for found in listed.found}
        thinned = {posixpath.dirname(path) for path in saved.keys() - paths}

        def counts(found: Found) -> bool:
            if found.path in thinned:
                return True
            is_only_a_way = found.kind == "folder" and not is_kept_whole(found, patterns)
            return differs(found, saved.get(found.path)) and not is_only_a_way

        dated = self._with_times_of_emptying(listed, saved)
        # A file from far in the future has not been touched since the clock was set back.
        recent = (found for found in dated if abs(now - changed_at(found)) < self.settling.long)
        changed = list(filter(counts, recent))
        logs = self.logs.among(changed) - self._emptied_ns.keys()
        files = [found for found in changed if found.path not in logs]
        self._note_writes(files, thinned, now)
        unfinished = self.checkpoints.unfinished((found.path, found.kind) for found in listed.found)
        return Changes(now, files, logs, [each.folder for each in unfinished])

    def too_recent(self, changes: Changes) -> Unsettled | None:
        """Find what has not settled, by times alone."""
        waits = {series: rhythm.settling_time(changes.at) for series, rhythm in self._rhythms.items()}

        def wait_for(found: Found) -> float:
            if any(is_within(found.path, folder) for folder in changes.unfinished):
                return self.settling.long
            if found.path in self._emptied_ns:  # a busy writer may be held up before its write
                return self.settling.short
            return waits[_series_of(found)]

        return _longest(changes, ((found, wait_for(found)) for found in changes.files))

    def unfinished(self, changes: Changes, writers: Writers | None) -> Unsettled | None:
        """Find what needs the long settling time, as it is open or lacks its end."""

        def wait_for(found: Found) -> float:
            if contents.is_sturdy(found):
                return 0
            whole = contents.is_whole(found)
            if whole is False or (writers and writers.has_open(found)):
                return self.settling.long
            return 0 if writers or whole else self.settling.short  # it might be open, unseen

        files = (found for found in changes.files if found.kind == "file")
        return _longest(changes, ((found, wait_for(found)) for found in files))

    def _with_times_of_emptying(self, listed: Scan, saved: Mapping[str, Entry]) -> list[Found]:
        """Date each emptied file from when that was seen. A truncation sets the size before the times."""

        def had_bytes(path: str) -> bool:
            was_seen_so = path in self._filled or path in self._emptied_ns
            return was_seen_so or (path in saved and saved[path].size > 0)

        def dated(found: Found) -> Found:
            seen_ns = self._emptied_ns.get(found.path, 0)
            return found._replace(changed_ns=seen_ns) if seen_ns > found.changed_ns else found

        empty = (found.path for found in listed.found if found.kind == "file" and not found.size)
        emptied = filter(had_bytes, empty)
        self._emptied_ns = {path: self._emptied_ns.get(path, listed.began_ns) for path in emptied}
        self._filled = {found.path for found in listed.found if found.size}
        return list(map(dated, listed.found))

    def _note_writes(self, files: list[Found], thinned: set[str], now: float) -> None:
        latest = {_series_of(found): found for found in sorted(files, key=changed_at)}
        self._rhythms = {series: self._rhythms.get(series) or Rhythm(*self.settling) for series in latest}
        for series, found in latest.items():
            self._rhythms[series].see(found, now, lost_entries=found.path in thinned)


def _series_of(found: Found) -> str:
    # The shards of one model, as in model-00001-of-00008, are no series of results.
    return found.path if "-of-" in found.path else series_of(found.path)


def _longest(changes: Changes, waits: Iterable[tuple[Found, float]]) -> Unsettled | None:
    left = [
        (found.kind != "folder", Unsettled(seconds, found.path))
        for found, wait in waits
        if (seconds := changed_at(found) + wait - changes.at) > 0
    ]
    return max(left)[1] if left else None  # a file says more to people than its folder
