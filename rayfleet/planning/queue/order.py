"""Which lanes a round of placement tries, and in what order."""

import heapq
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator

from rayfleet.planning.lanes import Lane, Position, position_of
from rayfleet.planning.placement.ledger import Host
from rayfleet.planning.state import State


def hopeful_lanes(
    state: State, lanes: Iterable[Lane], hosts: list[Host], *, fresh: Container[Lane], stuck: Container[Lane]
) -> list[Lane]:
    """Rule out, cheaply, most of the lanes that the room on these hosts cannot help.

    Lanes that are stuck or have room kept for them are always left out.
    """
    possible = _may_start(state, lanes, hosts, fresh)
    return [lane for lane in possible if lane not in stuck and lane not in state.kept]


def _may_start(
    state: State, lanes: Iterable[Lane], hosts: list[Host], fresh: Container[Lane]
) -> Iterator[Lane]:
    most_mib, most_cpus, most_memory = _most_free(hosts)
    weakest = min(state.ledger.preemptible, default=float("inf"))
    for lane in lanes:
        need = lane.needs[0]
        cards_may_fit = (need.gpu_mib or abs(need.gpus)) <= most_mib or need.split
        if (
            (cards_may_fit and need.milli_cpus <= most_cpus and need.memory_mib <= most_memory)
            # The rest do not depend on the room of these hosts alone.
            or lane.over_quota
            or lane.priority > weakest
            or len(lane.needs) > 1
            or lane in fresh
        ):
            yield lane


def _most_free(hosts: list[Host]) -> tuple[int, int, int]:
    """Give the most GPU memory that is free on one card, and the most CPUs and memory on one host."""
    most_mib = max((max([0, *host.room.free]) for host in hosts), default=0)
    most_cpus = max((max(host.room.milli_cpus, 0) for host in hosts), default=-1)
    most_memory = max((max(host.room.memory_mib, 0) for host in hosts), default=-1)
    return most_mib, most_cpus, most_memory


def in_rank_order(state: State, lanes: Iterable[Lane], stuck: Container[Lane]) -> Iterator[Lane]:
    """Yield the lane that ranks first, again and again, until each is empty or stuck.

    A start changes its project's share, so the projects are ranked anew after each lane.
    """
    by_project: defaultdict[str, list[Position]] = defaultdict(list)
    for lane in lanes:
        if lane.tickets:
            by_project[lane.project].append(position_of(lane))
    for waiting in by_project.values():
        heapq.heapify(waiting)
    projects = [(state.rank(waiting[0].lane), project) for project, waiting in by_project.items()]
    heapq.heapify(projects)
    while projects:
        _, project = heapq.heappop(projects)
        waiting = by_project[project]
        lane = heapq.heappop(waiting).lane
        yield lane
        if lane.tickets and lane not in stuck and lane not in state.kept:
            heapq.heappush(waiting, position_of(lane))
        if waiting:
            heapq.heappush(projects, (state.rank(waiting[0].lane), project))
