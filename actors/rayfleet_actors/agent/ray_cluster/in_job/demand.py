"""What a Ray cluster waits for, and what follows from that. Ray's autoscaler decides how many workers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

Bundle = dict[str, float]
_GIB = 2**30
_FIXES = {
    "GPU": "A worker has one GPU if `ray` has a gpu_memory, and never more; size that instead.",
    "CPU": "Raise ray.cpus.",
    "memory": "Raise ray.memory.",
}


class Demand(NamedTuple):
    tasks: list[Bundle]  # and actors: each shape that waits
    groups: list[list[Bundle]]  # the placement groups that wait
    requested: list[tuple[Bundle, int]]  # by `request_resources`, whether or not it is met
    joined: set[str]  # the names of the nodes that Ray has seen

    @property
    def is_empty(self) -> bool:
        return not (self.tasks or self.groups or any(count for _, count in self.requested))

    @property
    def has_group_of_gpus(self) -> bool:
        return any(sum(bundle.get("GPU", 0) > 0 for bundle in group) > 1 for group in self.groups)

    @property
    def requested_gpus(self) -> float:
        return sum(bundle.get("GPU", 0) * count for bundle, count in self.requested)


def unmeetable(
    demand: Demand, head: Mapping[str, int], worker: Mapping[str, int], most: int
) -> Iterator[str]:
    """Explain each part of the demand that no number of workers within the bounds would meet."""
    bundles = [*demand.tasks, *(bundle for bundle, _ in demand.requested)]
    bundles += [bundle for group in demand.groups for bundle in group]
    for bundle in bundles:
        if _lacking(bundle, head) and (name := _lacking(bundle, worker)):
            fix = _FIXES.get(name, "Ask Ray for CPU, GPU and memory alone; ray.gpu_model chooses the card.")
            yield f"Ray waits for {_worded(bundle)}, but a worker has {_worded(worker)}. {fix}"
    for group in demand.groups:
        for name in _FIXES:
            wanted = sum(bundle.get(name, 0) for bundle in group)
            possible = head[name] + most * worker[name]
            if worker[name] and wanted > possible:
                yield (
                    f"Ray waits for {_worded({name: wanted})} at once, but with all its workers "
                    f"it has {_worded({name: possible})}. Raise ray.workers."
                )


def _lacking(bundle: Bundle, node: Mapping[str, int]) -> str | None:
    """Name a resource of which a node has too little. Those that Ray itself adds to nodes do not count."""
    for name, amount in sorted(bundle.items()):
        is_rays_own = name.startswith("node:") or "_group_" in name or name == "bundle"
        if not is_rays_own and amount > node.get(name, 0):
            return name
    return None


def _worded(resources: Mapping[str, float]) -> str:
    parts = [
        f"{amount / _GIB:.3g} GiB of memory" if name == "memory" else f"{amount:g} {name[:60]}"
        for name, amount in sorted(resources.items())
        if name != "object_store_memory"
    ]
    return ", ".join(parts)
