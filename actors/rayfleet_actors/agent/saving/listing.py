"""Lists an attempt's outputs, under the paths that they have in a snapshot."""

import os
import posixpath
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from rayfleet.storage.manifests import Entry
from rayfleet.storage.scanning import Found, Scan, Unreadable, joined, scan
from rayfleet.storage.snapshots import OUTPUT_DIR, WORKING_FOLDER, moved_target
from rayfleet_actors.agent.workspace.patterns import SET_ASIDE, Patterns


@dataclass(frozen=True)
class Folders:
    """Where an attempt's outputs are on the node."""

    outputs: str
    work: str | None = None
    patterns: Sequence[str] = ()  # what to keep of the working folder
    inputs: Collection[str] = ()  # their names in it
    moves: Mapping[str, str] = field(default_factory=dict)  # of links' targets, into their stored form

    @property
    def are_bare(self) -> bool:
        """Whether a glance shows that there is nothing to save. It is cheap enough for the loop."""
        return not (self.work and self.patterns) and is_empty(self.outputs)


def is_empty(folder: str) -> bool:
    try:
        with os.scandir(folder) as entries:
            return not any(entries)
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)


def list_outputs(folders: Folders) -> Scan:
    def as_stored(found: Found) -> Found:
        return found._replace(target=moved_target(found.target, folders.moves)) if found.target else found

    listed = _list_both(folders)
    return replace(listed, found=list(map(as_stored, listed.found)))


def _list_both(folders: Folders) -> Scan:
    kept = _scan(folders.outputs, OUTPUT_DIR, lambda found: found.path != SET_ASIDE)
    if not (folders.work and folders.patterns):
        return kept
    patterns = Patterns(folders.patterns)

    def may_be_named(found: Found) -> bool:
        name = inner(found.path)
        return patterns.may_match_below(name) if found.kind == "folder" else patterns.matches(name)

    work = list_working_folder(folders, may_be_named)
    named = (found.path for found in work.found if patterns.matches(inner(found.path)))
    return joined([kept, only(work, named)])


def list_working_folder(folders: Folders, keep: Callable[[Found], bool]) -> Scan:
    """List what `keep` accepts of the working folder, and never the inputs."""
    assert folders.work
    inputs = set(folders.inputs)
    return _scan(folders.work, WORKING_FOLDER, lambda found: inner(found.path) not in inputs and keep(found))


def _scan(folder: str, top: str, keep: Callable[[Found], bool]) -> Scan:
    bare = Scan([Found(top, folder, "folder")])
    try:
        return scan(folder, top, keep=keep) if os.path.isdir(folder) else bare
    except FileNotFoundError:
        return bare
    except OSError as error:
        return replace(bare, unreadable=[Unreadable(folder, error.strerror or str(error))])


def only(listed: Scan, paths: Iterable[str]) -> Scan:
    """Keep these paths, and the folders that lead to them."""
    chosen: set[str] = set()
    for path in paths:
        while path and path not in chosen:
            chosen.add(path)
            path = posixpath.dirname(path)
    return replace(listed, found=[found for found in listed.found if found.path in chosen])


def is_kept_whole(found: Found, patterns: Patterns) -> bool:
    """Whether this is a folder with all that it has, and not one that only leads to what is kept."""
    if found.kind != "folder" or not found.inode:  # a top folder that is gone is listed with none
        return False
    return is_within(found.path, OUTPUT_DIR) or patterns.matches(inner(found.path))


def inner(path: str) -> str:
    """Give a snapshot's path as the action knows it, without the folder at the top."""
    return path.partition("/")[2]


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(f"{folder}/")


def differs(found: Found, saved: Entry | None) -> bool:
    """Whether something is new, or was written since it was saved. A new owner or mode does not count."""
    if saved is None or (saved.kind, saved.target) != (found.kind, found.target):
        return True
    return found.kind == "file" and (saved.size, saved.modified_ns) != (found.size, found.modified_ns)


def written_at(found: Found) -> float:
    """Say when something was last written. Its own time may have been set, even to the future."""
    return min(found.modified_ns, found.changed_ns) / 1e9


def unmatched(patterns: Sequence[str], listed: Scan) -> list[str]:
    """Find the patterns that name nothing in a listing."""
    names = [inner(found.path) for found in listed.found if is_within(found.path, WORKING_FOLDER)]
    return [pattern for pattern in patterns if not any(map(Patterns([pattern]).matches, names))]
