"""Fetches an action's saved outputs. Whatever they contain, nothing lands outside the folder."""

import os
import stat
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO

from rayfleet.client.output_archives import fetch_archive, unpack_archive
from rayfleet.client.session import Session
from rayfleet.client.storage import keeping, open_repository
from rayfleet.client.transfers import Meter, OnTransfer, TransferProgress
from rayfleet.errors import Conflict, FleetError, InvalidInput, NotFound
from rayfleet.protocol.views import LIVE_STATES, ActionView, SavedView
from rayfleet.storage import downloading, names, selection
from rayfleet.storage.manifests import Manifest
from rayfleet.storage.repository import Source
from rayfleet.storage.snapshots import merged

_MOST_RENAMINGS_SHOWN = 5


class NoMatch(NotFound):
    """There are outputs, but none that the patterns choose."""


@dataclass(frozen=True)
class Origin:
    """Where outputs come from: a cluster, or the history that `down` has saved."""

    source: Source
    view: Callable[[str], ActionView]  # as the action is now
    # Opens an action's outputs as the tar that the first release stored. A folder has room for it.
    archive: Callable[[str, Path], AbstractContextManager[IO[bytes] | None]]


@dataclass(frozen=True)
class Fetched:
    view: ActionView  # its `saved` is what was fetched
    files: list[Path]


@contextmanager
def cluster_origin(session: Session, view: Callable[[str], ActionView]) -> Iterator[Origin]:
    with open_repository(session) as repository:
        yield Origin(repository, view, lambda id, folder: fetch_archive(session, id, folder))


def why_no_outputs(view: ActionView) -> str:
    if view["state"] not in LIVE_STATES:
        return f"{view['id']} left no outputs. It wrote nothing to $RAYFLEET_OUTPUT_DIR or its `outputs`."
    if view["unsaved_until"]:
        return f"The outputs of {view['id']} cannot be saved yet. See why with: rayfleet show {view['id']}"
    return (
        f"{view['id']} is {view['state']}, and has saved no outputs yet. "
        "They are saved as its `sync` says, and when an attempt ends."
    )


def download(
    origin: Origin, view: ActionView, folder: Path, only: Sequence[str], progress: OnTransfer | None
) -> Fetched:
    """Put the action's latest outputs in the folder, or those of them that `only` chooses."""
    try:
        view, manifest = _latest(origin, view)
        if manifest and view["saved"]:
            whole = merged(manifest)
            chosen = _fitted(_chosen(whole, only, view["id"]), whole, folder)
            files = _from_tree(origin.source, view["id"], view["saved"], chosen, folder, progress)
        else:
            files = _from_archive(origin, view["id"], folder, only) if view["has_outputs"] else []
    except OSError as error:
        raise InvalidInput(
            f"Cannot write {error.filename or folder}: {error.strerror}. Choose another folder."
        ) from None
    return Fetched(view, files)


def _latest(origin: Origin, view: ActionView) -> tuple[ActionView, Manifest | None]:
    """Read the manifest of the action's outputs, unless they are no tree."""
    while saved := view["saved"]:
        try:
            return view, downloading.read_manifest(origin.source, saved["tree"])
        except FleetError as error:
            if saved["bytes"] and not saved["files"]:  # the first release's, which could not be imported
                break
            if not isinstance(error, NotFound):
                raise
            view = origin.view(view["id"])  # a newer snapshot may have just replaced it
            if view["saved"] and view["saved"]["tree"] == saved["tree"]:
                raise
    return view, None


def _chosen(manifest: Manifest, only: Sequence[str], id: str) -> Manifest:
    chosen = selection.only(manifest, only)
    if only and manifest.entries and not chosen.entries:
        paths = [entry.path for entry in manifest.entries if entry.kind != "folder"]
        examples = f" It has such as {', '.join(paths[:3])}." if paths else ""
        raise NoMatch(f"No output of {id} matches {' or '.join(map(repr, only))}.{examples}")
    return chosen


def _fitted(chosen: Manifest, whole: Manifest, folder: Path) -> Manifest:
    """Give the outputs under names that the folder can hold, and say what differs."""
    fitted = names.fit(chosen, whole, folder, names.Disk.of(folder))
    _warn_of(fitted.left_out)
    for old, new in islice(fitted.renamed.items(), _MOST_RENAMINGS_SHOWN):
        warnings.warn(f"The output {old!r} is saved as {new!r}, as its name cannot be had here", stacklevel=4)
    if len(fitted.renamed) > _MOST_RENAMINGS_SHOWN:
        more = len(fitted.renamed) - _MOST_RENAMINGS_SHOWN
        warnings.warn(f"The same goes for {more:,} more", stacklevel=4)
    return fitted.manifest


def _from_tree(
    source: Source, id: str, saved: SavedView, manifest: Manifest, folder: Path, progress: OnTransfer | None
) -> list[Path]:
    _refuse_to_displace(manifest, folder)
    meter = Meter(TransferProgress("Fetching", f"the outputs of {id}", 0, manifest.summary.size), progress)
    with keeping(source) as trees:
        trees.append(saved["tree"])
        result = downloading.download(manifest, source, folder, progress=lambda now: meter.note(id, now.done))
    left_out = set(result.left_out)
    _warn_of(result.left_out)
    made = (entry for entry in manifest.entries if entry.kind != "folder" and entry.path not in left_out)
    return [folder / entry.path for entry in made]


def _refuse_to_displace(manifest: Manifest, folder: Path) -> None:
    """A newer version of a file replaces it. A folder is no version of the user's file with its name."""
    for entry in manifest.entries:
        path = folder / entry.path
        if entry.kind == "folder" and os.path.lexists(path) and stat.S_ISREG(path.lstat().st_mode):
            raise Conflict(
                f"{path} is a file, where a folder belongs. Move it away, or choose another place."
            )


def _from_archive(origin: Origin, id: str, folder: Path, only: Sequence[str]) -> list[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    with origin.archive(id, folder) as archive:
        if archive is None:
            return []
        disk = names.Disk.of(folder)

        def choose(listed: Manifest) -> Manifest:
            chosen = _chosen(listed, only, id)
            _refuse_unfit_names(chosen, folder, disk)
            return chosen

        files, left_out = unpack_archive(archive, folder, choose if only or disk != names.Disk() else None)
    _warn_of(left_out)
    return files


def _refuse_unfit_names(listed: Manifest, folder: Path, disk: names.Disk) -> None:
    """The first release's tar is unpacked as it is, so nothing in it can be renamed."""
    if unfit := names.renamings(listed.entries, folder, disk):
        raise Conflict(
            f"{folder} cannot hold the name of the output {next(iter(unfit))!r}. "
            "Leave it out with --only '!NAME', or upgrade the head, after which it is renamed."
        )


def _warn_of(left_out: Sequence[str]) -> None:
    for name in left_out:
        warnings.warn(f"An output was left out: {name!r} is not a file inside the folder", stacklevel=5)
