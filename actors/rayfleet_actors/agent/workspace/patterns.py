"""Which paths of the working folder an action's `outputs` name."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

# The folder in which a snapshot has what a kill left half written. It is not restored, and never saved again.
SET_ASIDE = "outputs/rayfleet-interrupted"
_ANY_DEPTH = "**"


class Patterns:
    """Paths and globs, read as a shell reads them: `*` stays within one name, and `**` spans folders."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self._parts = [() if pattern == "." else tuple(pattern.split("/")) for pattern in patterns]
        self._as_typed = tuple(f"{pattern}/" for pattern in patterns)

    def matches(self, path: str) -> bool:
        """Whether a pattern names this path, or a folder above it."""
        if f"{path}/".startswith(self._as_typed):  # the usual case, which needs no globbing
            return True
        return any(len(parts) in _positions(parts, path) for parts in self._parts)

    def may_match_below(self, folder: str) -> bool:
        return any(_positions(parts, folder) for parts in self._parts)


def _positions(parts: tuple[str, ...], path: str) -> set[int]:
    """Follow a path through a pattern. Gives each number of the pattern's parts that it can have used up."""
    positions = _past_empty_matches(parts, {0})
    for name in filter(None, path.split("/")):
        if len(parts) in positions:
            break
        staying = {at for at in positions if parts[at] == _ANY_DEPTH}
        # A name such as `run[1]` also stands for itself.
        moving = {at + 1 for at in positions if name == parts[at] or fnmatchcase(name, parts[at])}
        positions = _past_empty_matches(parts, staying | moving)
    return positions


def _past_empty_matches(parts: tuple[str, ...], positions: set[int]) -> set[int]:
    for at, part in enumerate(parts):
        if part == _ANY_DEPTH and at in positions:
            positions.add(at + 1)
    return positions
