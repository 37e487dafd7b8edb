"""Folders such as `checkpoint-500`, which a program fills file by file, and resumes from the highest of."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

WRITTEN_LAST = "trainer_state.json"  # by Hugging Face's Trainer
_FOLDER = re.compile(
    r"(.*?/[a-z_.-]*(?:checkpoint|ckpt|chkpt|step|epoch|iter|snapshot)[-_=]?)([0-9]+)/", re.I | re.S
)
_DIGITS = re.compile(r"[0-9]+")
_TEMPORARY = re.compile(r"\.?tmp.*|temp[._-].*|.*\.(te?mp|part|partial|incomplete)([._-].*)?", re.I | re.S)
_REMEMBERED = 3  # of each series


class Unfinished(NamedTuple):
    folder: str
    is_first: bool  # so there is none to compare it with, and it may well be finished


def series_of(path: str) -> str:
    """Give what the paths of a numbered series have in common."""
    return _DIGITS.sub("#", path)


def is_temporary(path: str) -> bool:
    """Whether a file is named as one that gets its true name once it is whole."""
    return bool(_TEMPORARY.fullmatch(path.rpartition("/")[2]))


def checkpoint_around(path: str) -> str | None:
    """Name the checkpoint's folder that a path lies in."""
    match = _FOLDER.match(path)
    return match[0].removesuffix("/") if match else None


class Checkpoints:
    """Learns what a finished checkpoint has from the one before it, even once that has been deleted."""

    def __init__(self) -> None:
        self._known: dict[str, dict[int, Counter[str]]] = defaultdict(dict)

    def unfinished(self, entries: Iterable[tuple[str, str]]) -> list[Unfinished]:
        """Learn from these paths and their kinds, and find each series whose latest may be unfinished."""
        found = []
        for series, folders in _contents(entries).items():
            known = self._known[series]
            for (number, _), names in folders.items():
                if not names < known.get(number, Counter()):  # else it is being deleted
                    known[number] = names
            number, folder = max(folders)
            names = folders[number, folder]
            previous = max((other for other in known if other < number), default=None)
            has_all = previous is not None and names >= known[previous]
            if not (has_all or WRITTEN_LAST in names):
                found.append(Unfinished(folder, is_first=previous is None))
            self._known[series] = {other: known[other] for other in sorted(known)[-_REMEMBERED:]}
        return found


def _contents(entries: Iterable[tuple[str, str]]) -> dict[str, dict[tuple[int, str], Counter[str]]]:
    """Count the files of each checkpoint by their series, as ranks and steps are in their names."""
    contents: dict[str, dict[tuple[int, str], Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    for path, kind in entries:
        if match := _FOLDER.match(f"{path}/" if kind == "folder" else path):
            names = contents[match[1]][int(match[2]), match[0].removesuffix("/")]
            if kind != "folder" and not is_temporary(path):
                names[series_of(path[match.end() :])] += 1
    return contents
