"""What the scheduler and an agent say to each other about inputs and outputs."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Input:
    """One of an action's inputs: a stored tree, or else a URL."""

    name: str
    tree: str | None = None
    url: str | None = None
    is_snapshot: bool = False  # the tree is another action's outputs, and is shown merged
    size: int = 0  # in bytes; 0 if it is not known

    @property
    def cache_key(self) -> str:
        """How a node names it in `NodeStatus.cached`."""
        return self.tree or self.url or ""
