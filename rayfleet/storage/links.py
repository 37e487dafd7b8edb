"""Where the links of a tree lead."""

from collections.abc import Iterable, Mapping

from rayfleet.storage.manifests import Entry

_MOST_LINKS_FOLLOWED = 40  # as in Linux


def outer_links(entries: Iterable[Entry]) -> set[str]:
    """Give the paths of the links that leave their tree, by themselves or by way of other links."""
    targets = {entry.path: entry.target for entry in entries if entry.kind == "link"}
    return {path for path in targets if _leaves(path, targets)}


def _leaves(link: str, targets: Mapping[str, str]) -> bool:
    reached = link.split("/")[:-1]
    ahead = [link.rpartition("/")[2]]  # the next name is the last
    followed = 0
    while ahead and followed <= _MOST_LINKS_FOLLOWED:
        name = ahead.pop()
        if name == "..":
            if not reached:
                return True
            reached.pop()
        elif target := targets.get("/".join([*reached, name])):
            if target.startswith("/"):
                return True
            followed += 1
            ahead += reversed(target.split("/"))
        elif name not in ("", "."):
            reached.append(name)
    return False
