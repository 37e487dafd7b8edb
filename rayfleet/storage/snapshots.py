"""A snapshot is an action's outputs at one moment: a tree with two folders at its top."""

import posixpath
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count

from rayfleet.storage.manifests import Entry, Manifest

OUTPUT_DIR = "outputs"  # what was in $RAYFLEET_OUTPUT_DIR
WORKING_FOLDER = "work"  # what was kept of the working folder
# An absolute link into one of the two folders is stored as if they lay here, wherever the attempt had them.
LINKED_TOP = "/rayfleet/snapshot"
_MOST_NAME_BYTES = 255


@dataclass(frozen=True)
class Snapshot:
    tree: str
    size: int  # of its files, in bytes
    files: int
    attempt: int  # that saved it, or 0 if it came by `resume_from`
    taken_at: float  # when the files were in this state
    sequence: int = 0  # rises within an attempt, even across restarts of its agent
    final: bool = False  # taken after the attempt's processes had ended
    unasked: bool = False  # the action kept no outputs, so these are the files that it made
    places: list[str] = field(default_factory=list)  # the absolute paths that its workspaces have had


def merged(manifest: Manifest) -> Manifest:
    """Give a snapshot as people and later actions see it, with its two folders laid over each other.

    Folders of the same name become one. On any other clash the entry of $RAYFLEET_OUTPUT_DIR keeps the name,
    and that of the working folder gets `.work` added. Links to the snapshot's own entries follow them, and
    become relative.
    """
    new_paths = _merged_paths(manifest)
    entries: dict[str, Entry] = {}
    for entry in sorted(manifest.entries, key=lambda entry: not entry.path.startswith(OUTPUT_DIR)):
        if path := new_paths[entry.path]:
            target = _merged_target(entry, new_paths) if entry.kind == "link" else ""
            entries.setdefault(path, entry._replace(path=path, target=target))
    return manifest.with_entries(entries.values())


def _merged_paths(manifest: Manifest) -> dict[str, str]:
    """Give each entry's path in the merged tree. The two folders themselves have an empty one."""
    start = f"{OUTPUT_DIR}/"
    kinds = {
        entry.path[len(start) :]: entry.kind for entry in manifest.entries if entry.path.startswith(start)
    }
    taken = {entry.path.partition("/")[2] for entry in manifest.entries}
    new_paths: dict[str, str] = {}
    for entry in manifest.entries:
        folder, _, name = entry.path.rpartition("/")
        if not folder and entry.kind == "folder":
            new_paths[entry.path] = ""
            continue
        path = posixpath.join(new_paths.get(folder, ""), name)
        is_shared_folder = entry.kind == "folder" and kinds.get(path) == "folder"
        if path in kinds and not entry.path.startswith(start) and not is_shared_folder:
            path = next(other for other in _other_names(path) if other not in taken)
            taken.add(path)
        new_paths[entry.path] = path
    return new_paths


def _other_names(path: str) -> Iterator[str]:
    folder, name = posixpath.split(path)
    for number in count(1):
        suffix = ".work" if number == 1 else f".work-{number}"
        while len((name + suffix).encode(errors="surrogateescape")) > _MOST_NAME_BYTES:
            name = name[:-1]
        yield posixpath.join(folder, name + suffix)


def moved_target(target: str, moves: Mapping[str, str]) -> str:
    """Give a link's target once some absolute folders are elsewhere. The innermost of them counts."""
    around = (folder for folder in moves if f"{target}/".startswith(f"{folder}/"))
    folder = max(around, key=len, default=None)
    return target if folder is None else moves[folder] + target.removeprefix(folder)


def _merged_target(link: Entry, new_paths: dict[str, str]) -> str:
    """Give the way from a link to its end in the merged tree. One that ends elsewhere stays as it is."""
    end = posixpath.normpath(posixpath.join(posixpath.dirname(link.path), link.target))
    end = end.removeprefix(f"{LINKED_TOP}/")
    known = end
    while known not in new_paths:  # the rest of the way may lie behind another link
        known = known.rpartition("/")[0]
        if not known:
            return link.target
    new_end = posixpath.normpath(f"/{new_paths[known]}{end[len(known) :]}".replace("//", "/"))
    new_folder = posixpath.dirname(f"/{new_paths[link.path]}")
    way = posixpath.relpath(new_end, new_folder)
    still_holds = posixpath.normpath(link.target) == way
    return link.target if still_holds else way
