"""One sentence on what a queued request waits for."""

from bisect import bisect_left
from dataclasses import replace

from rayfleet.planning.lanes import Lane, Ticket
from rayfleet.planning.model import Need
from rayfleet.planning.needs import describe, describe_cards, describe_cpus
from rayfleet.planning.placement.ledger import Host
from rayfleet.planning.pricing.market import Offer, Stock
from rayfleet.planning.state import Hold, State
from rayfleet.specs.units import format_mib, format_seconds

_MOST_HOSTS_SEARCHED = 256


def why(state: State, id: str, now: float) -> str:
    if booking := state.ledger.bookings.get(id):
        return f"It has its place on node {booking.node}."
    if (found := state.queue.find(id)) is None:
        return "It is not waiting for a place."
    lane, ticket = found
    ahead = bisect_left(lane.tickets, ticket)
    subject = "It" if len(lane.needs) == 1 else f"Its group of {len(lane.needs)}"
    sentence = _cause(state, lane, ticket, id, ahead, now)
    behind = (
        f"; {ahead:,} like it {'is' if ahead == 1 else 'are'} ahead" if ahead >= max(lane.covered, 1) else ""
    )
    return f"{subject} {sentence}{behind}."


def _cause(state: State, lane: Lane, ticket: Ticket, id: str, ahead: int, now: float) -> str:
    hold = state.holds.get(lane)
    if lane.over_quota or state.exceeds_quota(lane):
        return _quota(state, lane)
    if ahead < lane.covered and lane.coming:
        return _coming(state, lane)
    if hold and (hold.spots or hold.drains):
        return _held(hold, now)
    if (allowance := state.allowance(lane)) is not None and (ahead + 1) * state.least_mib(lane) > allowance:
        return _quota(state, lane)
    need = next(request.need for request in ticket.requests if request.id == id)
    lack = _lack(state, need) if len(lane.needs) == 1 else "starts together, and there is not room for all"
    return f"{lack}, and {_no_more_nodes(state, need, now)}"


def _coming(state: State, lane: Lane) -> str:
    sentence = f"is waiting for a new node of type {' or '.join(lane.coming)} to start"
    short = [one.name for one in state.market.holding(lane.needs[0]) if one.name in state.market.shortages]
    return f"{sentence}, as {_shortage(state, short[0])}" if short else sentence


def _shortage(state: State, type: str) -> str:
    return f"type {type} cannot be launched at present ({state.market.shortages[type]})"


def _quota(state: State, lane: Lane) -> str:
    quota, held = state.settings.quotas[lane.project], state.ledger.gpu_mib[lane.project]
    return (
        f"is held by the quota of project {lane.project!r}, which is using {format_mib(held)} "
        f"of its {format_mib(quota)} of GPU memory"
    )


def _held(hold: Hold, now: float) -> str:
    if hold.drains:
        nodes = ", ".join(host.node.id for host in hold.drains)
        return (
            f"is waiting for node {nodes} to empty and make way, within the limits, for a type that holds it"
        )
    nodes = ", ".join(dict.fromkeys(spot.node for spot in hold.spots))
    if hold.preempting:
        return f"is waiting for the actions preempted for it on node {nodes} to stop"
    kept = format_seconds(max(now - hold.since, 0))
    return f"is waiting for actions on node {nodes} to end, where room has been kept for it for {kept}"


def _lack(state: State, need: Need) -> str:
    hosts: list[Host] = []
    for host in state.ledger.hosts.values():
        if state.market.takes_actions(host.node) and host.hardware.admits(need):
            hosts.append(host)
            if len(hosts) == _MOST_HOSTS_SEARCHED:
                break
    able = [host for host in hosts if host.hardware.holds(need)]
    if not able:
        for host in hosts if need.gpus else ():
            if card := next((card for card in host.node.cards if card.unusable), None):
                return f"cannot use card {card.index} of node {host.node.id} ({card.unusable})"
        return f"needs {describe(need)}, which no running node has"
    for host in able:
        if host.room_without(host.promises).fit(need) is not None:
            if not host.open:
                return f"would fit on node {host.node.id}, but that is {host.node.closed or 'being emptied'}"
            if host.promises:
                owner = host.promises[0].request.id
                return f"would fit on node {host.node.id}, but that room is kept for {owner}"
    able = [host for host in able if host.open] or able
    cards = replace(need, milli_cpus=0, memory_mib=0)
    if not (roomy := [host for host in able if host.room.fit(cards) is not None]):
        return _lack_of_cards(need, able)
    if (cpus := max(max(host.room.milli_cpus for host in roomy), 0)) < need.milli_cpus:
        return _short("CPUs", describe_cpus(need.milli_cpus), f"{cpus / 1000:g}")
    memory = max(
        max(host.room.memory_mib, 0) for host in roomy if max(host.room.milli_cpus, 0) >= need.milli_cpus
    )
    if memory < need.memory_mib:
        return _short("memory", format_mib(need.memory_mib), format_mib(memory))
    return "is about to be placed"


def _short(resource: str, needed: str, free: str) -> str:
    return f"is short of {resource}: it needs {needed} and the most free is {free}"


def _lack_of_cards(need: Need, hosts: list[Host]) -> str:
    cards = [(host, at) for host in hosts for at in host.hardware.cards_for(need)]
    free = format_mib(max(max(host.room.free[at] for host, at in cards), 0))
    sentence = (
        f"is short of GPU memory: it needs {describe_cards(need)} and the most free on a card is {free}"
    )
    host, at = max(cards, key=lambda card: card[0].node.cards[card[1]].foreign_mib)
    if (card := host.node.cards[at]).foreign_mib:
        sentence += (
            f" (processes outside the fleet hold {format_mib(card.foreign_mib)} "
            f"of card {card.index} on node {host.node.id})"
        )
    return sentence


def _no_more_nodes(state: State, need: Need, now: float) -> str:
    offers, stock = state.market.holding(need), state.stock()
    if (paused := _paused(state, need, now)) and all(stock.limit(offer) for offer in offers):
        return paused
    if not offers:
        return f"it may only run on node {need.node}" if need.node else "no node that holds it can be added"
    limits = dict.fromkeys(filter(None, (_limit(state, stock, offer) for offer in offers)))
    if any(stock.limit(offer) is None for offer in offers):
        return "; ".join([*limits, "no node has been claimed for it yet"][-3:])
    return "no node can be added: " + "; ".join(list(limits)[:3])


def _paused(state: State, need: Need, now: float) -> str | None:
    usable = {offer.name for offer in state.market.holding(need)}
    for offer in state.market.sound.holding(need):
        streak = state.market.streaks.get(offer.name)
        if streak and streak.paused_until is not None and offer.name not in usable:
            pause = format_seconds(max(streak.paused_until - now, 0))
            return (
                f"type {offer.name} is not tried again for {pause}, "
                f"as its last nodes were faulty ({streak.node.id} had {streak.fault})"
            )
    return None


def _limit(state: State, stock: Stock, offer: Offer) -> str | None:
    market = state.market
    match stock.limit(offer):
        case "shortage":
            return _shortage(state, offer.name)
        case "type":
            return f"type {offer.name} is at its max_workers of {offer.type.max_workers}"
        case "workers":
            return f"the cluster is at its max_workers of {market.max_workers}"
        case "unpriced":
            return f"type {offer.name} has no known price, which max_hourly_cost requires"
        case "dollars":
            return f"type {offer.name} would pass the max_hourly_cost of ${market.max_hourly_cost:.2f}"
    return None
