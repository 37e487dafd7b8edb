"""What an attempt made in its working folder, though `outputs` does not name it."""

import itertools
import os
import posixpath
from typing import NamedTuple

from rayfleet.specs.units import MIB, counted, format_bytes
from rayfleet.storage.scanning import Found, Scan
from rayfleet_actors.agent.saving.contents import is_named_as_weights
from rayfleet_actors.agent.saving.listing import Folders, inner, list_working_folder, only, written_at
from rayfleet_actors.agent.workspace.patterns import SET_ASIDE, Patterns

MOST_BYTES = 1024 * MIB
MOST_FILES = 10_000
_MOST_LOOKED_AT = 500_000
_WORTH_A_NOTICE = MIB
_CACHES = ("__pycache__", "node_modules", "site-packages", ".egg-info")
_MARKS_OF_A_CACHE = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG")
_UNEXPANDED = ("$RAYFLEET_OUTPUT_DIR", "${RAYFLEET_OUTPUT_DIR}", "$(RAYFLEET_OUTPUT_DIR)")


class Rescue(NamedTuple):
    kept: Scan
    notice: str


def made_since(folders: Folders, moment: float) -> tuple[Scan, list[Found]]:
    """List the working folder, and give the files in it that were written since, and are not outputs."""
    patterns = Patterns(folders.patterns)
    looked_at = itertools.count()

    def may_be_made(found: Found) -> bool:
        if _is_cache(found) or patterns.matches(inner(found.path)):
            return False
        # A data set that it unpacked must not keep its true outputs from being saved.
        return next(looked_at) < _MOST_LOOKED_AT

    listed = list_working_folder(folders, may_be_made)
    return listed, [found for found in listed.found if found.kind == "file" and written_at(found) >= moment]


def _is_cache(found: Found) -> bool:
    name = posixpath.basename(found.path)
    if name.startswith("."):  # tools keep their caches under such names, and their credentials
        return True
    if found.kind != "folder":
        return False
    marks = (f"{found.source}/{mark}" for mark in _MARKS_OF_A_CACHE)
    return name.endswith(_CACHES) or any(map(os.path.lexists, marks))


def _share_room(made: list[Found], rescued_at: float) -> tuple[list[Found], list[Found]]:
    """Give the newest files that fit, and the rest. Those that an earlier rescue has seen come first."""

    def precedence(found: Found) -> tuple[bool, float]:
        return written_at(found) <= rescued_at, written_at(found)

    kept: list[Found] = []
    left: list[Found] = []
    room = MOST_BYTES
    for found in sorted(made, key=precedence, reverse=True):
        if found.size <= room and len(kept) < MOST_FILES:
            room -= found.size
            kept.append(found)
        else:
            left.append(found)
    return kept, left


def rescue(listed: Scan, made: list[Found], rescued_at: float) -> Rescue:
    """Choose what to keep for an action that kept nothing itself."""
    kept, left = _share_room(made, rescued_at)
    sentences = ["it kept no outputs"]
    if kept:
        sentences[0] += f", so what it wrote to its working folder was saved: {_summary(kept)}"
    if left:
        limit = f"{format_bytes(MOST_BYTES)} and {MOST_FILES:,} files"
        sentences.append(f"Beyond the limit of {limit}, this was not saved: {_summary(left)}")
    sentences.append(_advice(made))
    return Rescue(only(listed, (found.path for found in kept)), ". ".join(sentences))


def spare(made: list[Found], rescued_at: float) -> tuple[list[Found], str]:
    """Choose what to set aside, with a notice, when outputs have come only after a rescue."""
    kept, _ = _share_room(made, rescued_at)
    notice = f"it was given outputs while it was kept, so its other files went to {inner(SET_ASIDE)}/"
    return kept, f"{notice}: {_summary(kept)}"


def left_behind(made: list[Found]) -> str | None:
    """Word a notice for an action that kept some outputs, if what it did not keep may matter."""
    if sum(found.size for found in made) < _WORTH_A_NOTICE and not any(map(is_named_as_weights, made)):
        return None
    return f"what it wrote beside its outputs was not saved: {_summary(made)}. {_advice(made)}"


def _summary(files: list[Found]) -> str:
    largest = sorted(files, key=lambda found: -found.size)[:3]
    names = ", ".join(repr(inner(found.path)[:200]) for found in largest)
    more = f" and {counted(len(files) - len(largest), 'more file')}" if len(files) > len(largest) else ""
    return f"{names}{more} ({format_bytes(sum(found.size for found in files))})"


def _advice(made: list[Found]) -> str:
    if any(inner(found.path).startswith(_UNEXPANDED) for found in made):
        return (
            "$RAYFLEET_OUTPUT_DIR was not expanded: in a list, write $(RAYFLEET_OUTPUT_DIR), "
            "or name a folder in `outputs`"
        )
    return "Name such files in `outputs`, so that they are saved as it runs and a retry finds them"
