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

    if globs[0].startswith("!"):
        globs = ["*", *globs]
    try:
        matchers = [pathspec.GitIgnoreSpec.from_lines([_as_line(glob)]).match_file for glob in globs]
    except ValueError as error:
        raise InvalidInput(f"A pattern cannot be read: {error}. Write it as in .gitignore.") from None
    latest_first = list(zip(globs, matchers, strict=True))[::-1]
    chosen: set[str] = set()
    for entry in manifest.entries:
        name = _on_one_line(f"{entry.path}/" if entry.kind == "folder" else entry.path)
        deciding = next((glob for glob, matches in latest_first if matches(name)), "!")
        path = "" if deciding.startswith("!") else entry.path
        while path and path not in chosen:
            chosen.add(path)
            path = path.rpartition("/")[0]
    return manifest.with_entries(entry for entry in manifest.entries if entry.path in chosen)


def _as_line(glob: str) -> str:
    line = _on_one_line(glob.removeprefix("!"))
    if line.startswith("./"):
        return line[1:] if line != "./" else "*"
    return f"\\{line}" if line.startswith(("#", "!")) else line


def _on_one_line(text: str) -> str:
    return text.replace("\n", "\0")  # pathspec's wildcards stop at a line break
