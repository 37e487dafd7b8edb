"""Whose memory is on a card. No I/O."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from rayfleet_actors.agent.tracker.cards import Card
from rayfleet_actors.agent.tracker.model import Watch
from rayfleet_actors.protocol.messages import AttemptKey


@dataclass(frozen=True)
class Shares:
    """Sizes are MiB."""

    used: dict[AttemptKey, int] = field(default_factory=dict)  # at least this much
    unsure: set[AttemptKey] = field(default_factory=set)  # these may hold more
    utilization: dict[AttemptKey, float] = field(default_factory=dict)
    foreign: int | None = None


def share_out(card: Card, watches: Sequence[Watch], owners: Mapping[int, AttemptKey | None]) -> Shares:
    """`owners` has each pid that can be seen from here; None marks a stranger's."""
    slices = {w.key: s["memory_mib"] for w in watches for s in w.slices if s["uuid"] == card.uuid}
    processes = card.reading.processes
    if card.used is None:
        return Shares(unsure=set(slices))

    used: dict[AttemptKey, int] = {}
    unsure: set[AttemptKey] = set()
    strangers = 0
    for pid, mib in (processes or {}).items():
        if (owner := owners.get(pid)) is None:
            strangers += (mib or 0) if pid in owners else 0
        elif mib is None:
            unsure.add(owner)
        else:
            used[owner] = used.get(owner, 0) + mib
    if processes is None or any(pid not in owners for pid in processes):
        unsure |= slices.keys() - used.keys()
    elif not processes and card.used > card.total - card.capacity:
        unsure |= slices.keys()  # from inside a container some drivers list no process at all
    used = dict.fromkeys(slices.keys() - unsure, 0) | used

    # What cannot be traced may be the attempts' own, up to their slices: it must not be counted twice.
    room = sum(max(0, slices.get(key, 0) - used.get(key, 0)) for key in unsure)
    untraced = max(0, card.used - sum(used.values()) - strangers - room)
    trespass = sum(mib for key, mib in used.items() if key not in slices)
    foreign = strangers + untraced + trespass

    utilization: dict[AttemptKey, float] = {}
    for pid, percent in card.reading.process_utilization.items():
        if owner := owners.get(pid):
            utilization[owner] = min(100.0, utilization.get(owner, 0.0) + percent)
    return Shares(used, unsure, utilization, foreign)
