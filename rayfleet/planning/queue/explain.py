"""Why a queued request waits, as a code for programs and one sentence for people.

Each function here finds one fact in the planner's state and returns its code together with its words.
"""

from bisect import bisect_left
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from rayfleet.planning.lanes import Lane, Ticket
from rayfleet.planning.model import Need, WaitCode, Waiting
from rayfleet.planning.needs import describe, describe_cards, describe_cpus
from rayfleet.planning.placement.ledger import Host
from rayfleet.planning.pricing.market import Limit, Offer
from rayfleet.planning.state import KeptRoom, State
from rayfleet.specs.units import format_mib, format_seconds

_MOST_HOSTS_SEARCHED = 256
_MOST_LIMITS_NAMED = 3


class _Cause(NamedTuple):
    code: WaitCode
    clause: str


def explain(state: State, id: str, now: float) -> Waiting:
    """Say what the request with this id waits for."""
    if booking := state.ledger.bookings.get(id):
        return Waiting("placed", f"It has its place on node {booking.node}.")
    found = state.queue.find(id)
    if found is None:
        return Waiting("not_queued", "It is not waiting for a place.")
    lane, ticket = found
    ahead = bisect_left(lane.tickets, ticket)
    cause = _cause(state, lane, ticket, id, ahead, now)
    subject = "It" if len(lane.needs) == 1 else f"Its group of {len(lane.needs)}"
    return Waiting(cause.code, f"{subject} {cause.clause}{_those_ahead(lane, ahead)}.")


def _those_ahead(lane: Lane, ahead: int) -> str:
    if ahead < max(lane.covered, 1):
        return ""
    verb = "is" if ahead == 1 else "are"
    return f"; {ahead:,} like it {verb} ahead"


def _cause(state: State, lane: Lane, ticket: Ticket, id: str, ahead: int, now: float) -> _Cause:
    if lane.over_quota or state.exceeds_quota(lane):
        return _quota(state, lane)
    if ahead < lane.covered and lane.coming:
        return _node_starting(state, lane)
    kept = state.kept.get(lane)
    if kept and (kept.promises or kept.drains):
        return _room_being_made(kept, now)
    if _quota_goes_to_those_ahead(state, lane, ahead):
        return _quota(state, lane)
    need = next(request.need for request in lane.requests_of(ticket) if request.id == id)
    return _no_place(state, lane, need, now)


def _quota_goes_to_those_ahead(state: State, lane: Lane, ahead: int) -> bool:
    allowance = state.allowance(lane)
    return allowance is not None and (ahead + 1) * state.least_mib(lane) > allowance


def _quota(state: State, lane: Lane) -> _Cause:
    quota = format_mib(state.settings.quotas[lane.project])
    used = format_mib(state.ledger.gpu_mib[lane.project])
    return _Cause(
        "quota",
        f"is held by the quota of project {lane.project!r}, "
        f"which is using {used} of its {quota} of GPU memory",
    )


def _node_starting(state: State, lane: Lane) -> _Cause:
    clause = f"is waiting for a new node of type {' or '.join(lane.coming)} to start"
    for offer in state.market.offers_for(lane.needs[0]):
        if offer.name in state.market.shortages:
            return _Cause("node_starting", f"{clause}, as {_shortage(state, offer.name)}")
    return _Cause("node_starting", clause)


def _shortage(state: State, type: str) -> str:
    return f"type {type} cannot be launched at present ({state.market.shortages[type]})"


def _room_being_made(kept: KeptRoom, now: float) -> _Cause:
    if kept.drains:
        nodes = ", ".join(host.node.id for host in kept.drains)
        return _Cause(
            "replacing_node",
            f"is waiting for node {nodes} to empty and make way, within the limits, for a type that holds it",
        )
    nodes = ", ".join(dict.fromkeys(promise.node for promise in kept.promises))
    if kept.preempting:
        return _Cause("preempting", f"is waiting for the actions preempted for it on node {nodes} to stop")
    so_far = format_seconds(max(now - kept.since, 0))
    return _Cause(
        "room_kept_for_it",
        f"is waiting for actions on node {nodes} to end, where room has been kept for it for {so_far}",
    )


def _no_place(state: State, lane: Lane, need: Need, now: float) -> _Cause:
    """Join what the running nodes lack to why no new one is coming.

    A plain lack of room is normal, so there the code names what keeps a new node away, if anything does.
    """
    if len(lane.needs) == 1:
        lack = _remembered_lack(state, need)
    else:
        how = ", each on cards of its own" if need.apart and need.gpus else ""
        lack = _Cause("no_room", f"starts together{how}, and there is not room for all")
    supply = _no_new_node(state, need, now)
    code = supply.code if lack.code == "no_room" else lack.code
    return _Cause(code, f"{lack.clause}, and {supply.clause}")


def _remembered_lack(state: State, need: Need) -> _Cause:
    """Go through the nodes only once for a list of many equal requests."""
    versions = (state.ledger.version, state.market.version)
    if versions != state.lacks_as_of:
        state.lacks_as_of = versions
        state.lacks.clear()
    if need not in state.lacks:
        state.lacks[need] = _lack(state, need)
    return _Cause(*state.lacks[need])


def _lack(state: State, need: Need) -> _Cause:
    """Say why no running node takes the need."""
    allowed = (
        host
        for host in state.ledger.hosts.values()
        if state.market.takes_actions(host.node) and host.hardware.admits(need)
    )
    hosts = list(islice(allowed, _MOST_HOSTS_SEARCHED))
    large_enough = [host for host in hosts if host.hardware.suits(need)]
    if not large_enough:
        return _none_large_enough(need, hosts)
    if withheld := _room_withheld(need, large_enough):
        return withheld
    open_hosts = [host for host in large_enough if host.open]
    return _lack_of_room(need, open_hosts or large_enough)


def _none_large_enough(need: Need, hosts: list[Host]) -> _Cause:
    if need.gpus:
        for host in hosts:
            for card in host.node.cards:
                if card.unusable:
                    clause = f"cannot use card {card.index} of node {host.node.id} ({card.unusable})"
                    return _Cause("card_unusable", clause)
    return _Cause("no_room", f"needs {describe(need)}, which no running node has")


def _room_withheld(need: Need, hosts: list[Host]) -> _Cause | None:
    """Find room that is free, but on a closed node or promised to another request."""
    for host in hosts:
        unpromised = host.room_without(host.promises) if host.promises else host.room
        if unpromised.fit(need) is None:
            continue
        would_fit = f"would fit on node {host.node.id}"
        if not host.open:
            return _Cause("node_closed", f"{would_fit}, but that is {host.node.closed or 'being emptied'}")
        if host.promises:
            owner = host.promises[0].request.id
            return _Cause("room_kept_for_another", f"{would_fit}, but that room is kept for {owner}")
    return None


def _lack_of_room(need: Need, hosts: list[Host]) -> _Cause:
    """Name the first of GPU memory, CPUs, memory and disk that the hosts have too little of."""
    cards_only = replace(need, milli_cpus=0, memory_mib=0, data=())
    with_cards = [host.room for host in hosts if host.room.fit(cards_only) is not None]
    if not with_cards and any(host.room.fit(replace(cards_only, team=None)) for host in hosts):
        return _Cause(
            "no_room", "may not share a card with the rest of its cluster, which is on all with room"
        )
    if not with_cards:
        return _Cause("no_room", _lack_of_cards(need, hosts))
    most_cpus = max(max(room.milli_cpus, 0) for room in with_cards)
    if most_cpus < need.milli_cpus:
        return _short_of("CPUs", describe_cpus(need.milli_cpus), f"{most_cpus / 1000:g}")
    with_cpus = [room for room in with_cards if max(room.milli_cpus, 0) >= need.milli_cpus]
    most_memory = max(max(room.memory_mib, 0) for room in with_cpus)
    if most_memory < need.memory_mib:
        return _short_of("memory", format_mib(need.memory_mib), format_mib(most_memory))
    with_memory = [room for room in with_cpus if max(room.memory_mib, 0) >= need.memory_mib]
    nearest = max(with_memory, key=lambda room: room.disk_mib - room.disk_for(need))
    if not nearest.has_disk_for(need):
        return _short_of("disk", format_mib(nearest.disk_for(need)), format_mib(max(nearest.disk_mib, 0)))
    return _Cause("about_to_start", "is about to be placed")


def _short_of(resource: str, needed: str, free: str) -> _Cause:
    return _Cause("no_room", f"is short of {resource}: it needs {needed} and the most free is {free}")


def _lack_of_cards(need: Need, hosts: list[Host]) -> str:
    places = [(host, at) for host in hosts for at in host.hardware.cards_for(need)]
    most_free = max(max(host.room.free[at], 0) for host, at in places)
    clause = (
        f"is short of GPU memory: it needs {describe_cards(need)} "
        f"and the most free on a card is {format_mib(most_free)}"
    )
    cards = ((host.node, host.node.cards[at]) for host, at in places)
    node, card = max(cards, key=lambda pair: pair[1].foreign_mib)
    if card.foreign_mib:
        clause += (
            f" (processes outside the fleet hold {format_mib(card.foreign_mib)} "
            f"of card {card.index} on node {node.id})"
        )
    return clause


def _no_new_node(state: State, need: Need, now: float) -> _Cause:
    """Say why no node is on its way for the need. Of several limits, the code is the cheapest type's."""
    offers = state.market.offers_for(need)
    stock = state.stock()
    limits = [_limit(state, offer, limit) for offer in offers if (limit := stock.limit(offer))]
    clauses = list(dict.fromkeys(limit.clause for limit in limits))
    if len(limits) < len(offers):
        clauses.append("no node has been claimed for it yet")
        return _Cause("no_room", "; ".join(clauses[-_MOST_LIMITS_NAMED:]))
    if paused := _paused_type(state, need, now):
        return paused
    if limits:
        return _Cause(limits[0].code, "no node can be added: " + "; ".join(clauses[:_MOST_LIMITS_NAMED]))
    if need.node:
        return _Cause("no_room", f"it may only run on node {need.node}")
    return _Cause("no_room", "no node that holds it can be added")


def _paused_type(state: State, need: Need, now: float) -> _Cause | None:
    """Find a type that would suit the need, were it not paused for its faulty nodes."""
    usable = {offer.name for offer in state.market.offers_for(need)}
    for offer in state.market.sound.offers_for(need):
        streak = state.market.streaks.get(offer.name)
        if streak and streak.paused_until is not None and offer.name not in usable:
            pause = format_seconds(max(streak.paused_until - now, 0))
            return _Cause(
                "faulty_nodes",
                f"type {offer.name} is not tried again for {pause}, "
                f"as its last nodes were faulty ({streak.node.id} had {streak.fault})",
            )
    return None


def _limit(state: State, offer: Offer, limit: Limit) -> _Cause:
    market = state.market
    match limit:
        case "shortage":
            return _Cause("cloud_shortage", _shortage(state, offer.name))
        case "type":
            most = offer.type.max_workers
            return _Cause("max_workers", f"type {offer.name} is at its max_workers of {most}")
        case "workers":
            return _Cause("max_workers", f"the cluster is at its max_workers of {market.max_workers}")
        case "unpriced":
            clause = f"type {offer.name} has no known price, which max_hourly_cost requires"
            return _Cause("price_unknown", clause)
        case "dollars":
            clause = f"type {offer.name} would pass the max_hourly_cost of ${market.max_hourly_cost:.2f}"
            return _Cause("cost_cap", clause)
