"""A snapshot is an action's outputs at one moment: a tree with two folders at its top."""

from dataclasses import dataclass, field

from rayfleet.storage.manifests import Manifest

OUTPUT_DIR = "outputs"  # what was in $RAYFLEET_OUTPUT_DIR
WORKING_FOLDER = "work"  # what was kept of the working folder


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
    """Give a snapshot as people and later actions see it, with its two folders laid over each other."""
    inner = (entry._replace(path=entry.path.partition("/")[2]) for entry in manifest.entries)
    return manifest.with_entries({entry.path: entry for entry in inner if entry.path}.values())
