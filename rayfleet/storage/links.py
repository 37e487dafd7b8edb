"""Where the links of a tree lead."""

from collections.abc import Iterable, Mapping

from rayfleet.storage.manifests import Entry

_MOST_LINKS_FOLLOWED = 40  # as in Linux
_NOWHERE = "\0"  # the end of a loop, which is no entry's path


def outer_links(entries: Iterable[Entry]) -> set[str]:
    """Give the paths of the links that leave their tree, by themselves or by way of other links."""
    return {path for path, end in ends_of_links(entries).items() if end is None}


def ends_of_links(entries: Iterable[Entry]) -> dict[str, str | None]:
    """Give the path in the tree at which each link ends, or None if it leaves. Nothing need be there."""
    targets = {entry.path: entry.target for entry in entries if entry.kind == "link"}
    return {path: _end_of(path, targets) for path in targets}


def _end_of(link: str, targets: Mapping[str, str]) -> str | None:
    reached = link.split("/")[:-1]
    ahead = [link.rpartition("/")[2]]  # the next name is the last
    followed = 0
    while ahead and followed <= _MOST_LINKS_FOLLOWED:
        name = ahead.pop()
        if name == "..":
            if not reached:
                return None
            reached.pop()
        elif target := targets.get("/".join([*reached, name])):
            if target.startswith("/"):
                return None
            followed += 1
            ahead += reversed(target.split("/"))
        elif name not in ("", "."):
            reached.append(name)
    return _NOWHERE if ahead else "/".join(reached)
