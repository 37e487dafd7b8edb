"""Puts a snapshot back into a workspace. Every call blocks."""

import os
import threading
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from rayfleet.storage.downloading import download
from rayfleet.storage.manifests import Entry, Manifest
from rayfleet.storage.repository import Source
from rayfleet.storage.snapshots import LINKED_TOP, OUTPUT_DIR, WORKING_FOLDER, moved_target
from rayfleet.storage.transfers import OnProgress, Progress
from rayfleet_actors.agent.workspace import layout
from rayfleet_actors.agent.workspace.patterns import SET_ASIDE
from rayfleet_actors.agent.workspace.places import folders_at
from rayfleet_actors.agent.workspace.workspaces import remove_tree


class Target(NamedTuple):
    outputs: str
    working_folder: str | None
    workdir: str  # where the attempt starts, as it sees that
    inputs: Sequence[str]  # their names, at which nothing is restored
    places: Sequence[str]  # the attempt's own comes first
    within: str | None  # as in `layout.make_folders`


def _part_of(snapshot: Manifest, top: str, left_out: Sequence[str]) -> Manifest:
    """Give one of a snapshot's two folders as a tree of its own, without what is in the way of some paths."""
    start = f"{top}/"
    below = tuple(f"{path}/" for path in left_out)
    above = {str(folder) for path in left_out for folder in PurePosixPath(path).parents}
    inner = (
        entry._replace(path=entry.path.removeprefix(start))
        for entry in snapshot.entries
        if entry.path.startswith(start)
    )
    return snapshot.with_entries(
        entry
        for entry in inner
        if not f"{entry.path}/".startswith(below) and (entry.kind == "folder" or entry.path not in above)
    )


def work_of(snapshot: Manifest, inputs: Sequence[str]) -> Manifest:
    return _part_of(snapshot, WORKING_FOLDER, inputs)


def restore(
    snapshot: Manifest, target: Target, source: Source, progress: OnProgress, cancelled: threading.Event
) -> None:
    parts = {target.outputs: _part_of(snapshot, OUTPUT_DIR, [SET_ASIDE.removeprefix(f"{OUTPUT_DIR}/")])}
    if target.working_folder:
        parts[target.working_folder] = work_of(snapshot, target.inputs)
    total = sum(part.summary.size for part in parts.values())
    moves = _moves_to(target)
    earlier = 0

    def tell(news: Progress) -> None:
        progress(Progress(earlier + news.done, total, news.moved))

    for folder, part in parts.items():
        _clear_clashes(part, folder, target.within)
        download(
            part.with_entries(_retargeted(entry, moves) for entry in part.entries),
            source,
            Path(folder),
            keep_times=True,
            keep_outer_links=True,
            progress=tell,
            cancelled=cancelled.is_set,
        )
        earlier += part.summary.size


def _clear_clashes(part: Manifest, folder: str, within: str | None) -> None:
    """Let the snapshot win where the code has a folder for its file, or a link for its folder."""
    for entry in part.entries:
        path = f"{folder}/{entry.path}"
        if entry.kind == "folder":
            layout.make_folders(*os.path.split(path), within)
        elif os.path.isdir(path):
            remove_tree(path)


def _moves_to(target: Target) -> dict[str, str]:
    """Lead links into the snapshot, or into earlier workspaces, to this one. That needs no alias."""
    own, *earlier = map(folders_at, target.places)
    moves = {old: new for folders in earlier for old, new in zip(folders, own, strict=True)}
    outputs, _ = own
    return moves | {f"{LINKED_TOP}/{OUTPUT_DIR}": outputs, f"{LINKED_TOP}/{WORKING_FOLDER}": target.workdir}


def _retargeted(entry: Entry, moves: dict[str, str]) -> Entry:
    return entry._replace(target=moved_target(entry.target, moves)) if entry.kind == "link" else entry
