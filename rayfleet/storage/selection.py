"""Chooses a part of a tree by patterns."""

from collections.abc import Sequence

from rayfleet.errors import InvalidInput
from rayfleet.storage.manifests import Manifest


def only(manifest: Manifest, globs: Sequence[str]) -> Manifest:
    """Keep what matches, and the folders that lead to it. With no patterns, keep everything.

    They are read as in `.gitignore`: one without a slash matches at any depth, one that matches a folder
    takes all inside it, and one that begins with `!` leaves out what those before it took.
    """
    if not globs:
        return manifest
    import pathspec

    try:
        patterns = pathspec.GitIgnoreSpec.from_lines(map(_as_line, globs))
    except ValueError as error:
        raise InvalidInput(f"A pattern cannot be read: {error}. Write it as in .gitignore.") from None
    chosen: set[str] = set()
    for entry in manifest.entries:
        if patterns.match_file(f"{entry.path}/" if entry.kind == "folder" else entry.path):
            path = entry.path
            while path and path not in chosen:
                chosen.add(path)
                path = path.rpartition("/")[0]
    return manifest.with_entries(entry for entry in manifest.entries if entry.path in chosen)


def _as_line(glob: str) -> str:
    if glob.startswith("./"):
        return glob[1:]
    return f"\\{glob}" if glob.startswith("#") else glob
