"""Whether a request could ever start, were the fleet doing nothing else."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from rayfleet.planning.model import ALL_CARDS, Need
from rayfleet.planning.needs import describe, describe_cpus
from rayfleet.planning.placement.ledger import Host
from rayfleet.planning.placement.room import UNMEASURED, Hardware, seat
from rayfleet.planning.pricing.packing import cheapest
from rayfleet.planning.state import State, rationed
from rayfleet.specs.units import format_mib

_ADD_A_TYPE = "Ask for less, or add a larger node type to the cluster file."


def refusal(state: State, needs: Sequence[Need], project: str) -> str | None:
    quota = state.settings.quotas.get(project)
    least = 0
    for need, count in Counter(needs).items():
        if problem := _too_large(state, need) or _too_dear(state, need):
            return problem
        least += count * state.market.sound.least_mib(need)
    if quota is not None and least > quota:
        return (
            f"It takes at least {format_mib(least)} of GPU memory, but the quota of project {project!r} is "
            f"{format_mib(quota)}. Ask for less, or raise provider.fleet.quotas in the cluster file."
        )
    if len(needs) == 1:
        return None
    if (problem := _too_many(state, needs)) or quota is None:
        return problem
    if _too_many(state, rationed(needs, [state.market.sound.least_mib(need) for need in needs], quota)):
        return (
            f"The limits allow too few cards small enough for the group to stay within the "
            f"{format_mib(quota)} quota of project {project!r}. Ask for gpu_memory, or raise the quota."
        )
    return None


def largest_slice(state: State, need: Need) -> int | None:
    anything = replace(need, gpu_mib=1, split=False)
    sizes = [_most_on_each(one, need) for one in _hardware(state, need) if one.holds(anything)]
    largest = max(sizes, default=0)
    return largest if 0 < largest < UNMEASURED else None


def _hardware(state: State, need: Need) -> list[Hardware]:
    """The types on offer, and the nodes that only their own name, or no type, stands for."""
    market = state.market.sound
    types = [offer.hardware for offer in (*market.offers.values(), market.head) if offer]
    named = [
        replace(market.offers[claim.type].hardware, names=(claim.name,))
        for claim in market.claims.values()
        if claim.name is not None and claim.name == need.node and claim.type in market.offers
    ]
    hosts = [host for host in state.ledger.hosts.values() if market.takes_actions(host.node)]
    return types + named + [_mended(state, host) for host in hosts]


def _mended(state: State, host: Host) -> Hardware:
    """A faulty node may recover, so it counts as what its type should be."""
    market = state.market.sound
    offer = market.head if host.node.head else market.offers.get(host.node.type)
    return replace(offer.hardware, names=host.hardware.names) if host.fault and offer else host.hardware


def _too_large(state: State, need: Need) -> str | None:
    if state.market.sound.holding(need):
        return None
    machines = _hardware(state, need)
    if any(one.holds(need) for one in machines):
        return None
    if not machines:
        return "The cluster has no node type that takes actions. Add a worker type to the cluster file."
    if not (allowed := [one for one in machines if one.admits(Need(node=need.node))]):
        types = ", ".join(dict.fromkeys(one.type for one in machines))
        return (
            f"node is {need.node!r}, but no node or node type of that name takes actions. "
            f"Give a node that `rayfleet nodes` shows as ready, or one of the types {types}."
        )
    if not (allowed := [one for one in allowed if one.admits(Need(node=need.node, spot=need.spot))]):
        asked = "true, but no" if need.spot else "false, but every"
        return (
            f"spot is {asked} node type that it may use is a spot type. "
            "Leave spot out, or add a suitable type to the cluster file."
        )
    return _too_large_for(need, allowed)


def _too_large_for(need: Need, machines: list[Hardware]) -> str:
    where = "on offer" if need.node is None and need.spot is None else "that it may use"
    if need.gpus or need.models:
        if not any(any(one.sizes) for one in machines):
            return f"It needs a GPU, but no node {where} has a card. Add a node type that has one."
        if not (matching := [one for one in machines if one.cards_for(need)]):
            models = ", ".join(sorted({model for one in machines for model in one.models}))
            asked = " or ".join(need.models)
            return f"gpu_model is {asked}, but the cards {where} are {models}. Choose among them."
        machines = matching
    cards_only = replace(need, milli_cpus=0, memory_mib=0)
    if not (fitting := [one for one in machines if one.holds(cards_only)]):
        return f"{_cards_too_small(need, machines, where)} {_ADD_A_TYPE}"
    where += " with such cards" if need.gpus else ""
    most = max(fitting, key=lambda one: one.milli_cpus)
    if need.milli_cpus > most.milli_cpus:
        return (
            f"cpus is {need.milli_cpus / 1000:g}, but the largest node {where} has "
            f"{describe_cpus(most.milli_cpus)} (node type {most.type!r}). {_ADD_A_TYPE}"
        )
    most = max((one for one in fitting if one.milli_cpus >= need.milli_cpus), key=lambda one: one.memory_mib)
    return (
        f"memory is {format_mib(need.memory_mib)}, but the largest node {where} that has the CPUs holds "
        f"{format_mib(most.memory_mib)} (node type {most.type!r}). {_ADD_A_TYPE}"
    )


def _cards_too_small(need: Need, machines: list[Hardware], where: str) -> str:
    most = max(machines, key=lambda one: len(one.cards_for(need)))
    if need.gpus > (count := len(most.cards_for(need))):
        return f"gpus is {need.gpus}, but the largest node {where} has {count} (node type {most.type!r})."
    asked = f"gpu_memory is {format_mib(need.gpu_mib or 0)}"
    if need.split:
        most = max(machines, key=lambda one: sum(one.sizes[at] for at in one.cards_for(need)))
        size = format_mib(sum(most.sizes[at] for at in most.cards_for(need)))
        return f"{asked}, but one node's cards hold {size} together at most (node type {most.type!r})."
    most = max(machines, key=lambda one: _most_on_each(one, need))
    size = format_mib(_most_on_each(most, need))
    if need.gpus == 1:
        would_split = any(one.holds(replace(need, split=True)) for one in machines)
        hint = " With split: true it would fit across one node's cards." if would_split else ""
        return f"{asked}, but the largest card {where} holds {size} (node type {most.type!r}).{hint}"
    return (
        f"{asked}, but the largest such set of cards {where} holds {size} on each (node type {most.type!r})."
    )


def _most_on_each(hardware: Hardware, need: Need) -> int:
    sizes = sorted((hardware.sizes[at] for at in hardware.cards_for(need)), reverse=True)
    count = len(sizes) if need.gpus == ALL_CARDS else max(need.gpus, 1)
    return sizes[count - 1] if 0 < count <= len(sizes) else 0


def _too_dear(state: State, need: Need) -> str | None:
    market = state.market.sound
    offers, stock = market.holding(need), market.whole_stock()
    if not offers or any(stock.limit(offer) is None for offer in offers):
        return None
    if (market.head and market.head.hardware.holds(need)) or any(
        state.ledger.types[one.name] for one in offers
    ):
        return None
    offer = offers[0]
    start = f"The cheapest node type that holds {describe(need)} is {offer.name!r}"
    if stock.limit(offer) == "unpriced":
        return f"{start}, whose price is unknown, which max_hourly_cost forbids. Add it to fleet.prices."
    if stock.limit(offer) == "dollars":
        return (
            f"{start} at ${offer.type.price:.2f} an hour, but max_hourly_cost leaves only "
            f"${max(stock.dollars, 0):.2f} for it. Ask for less, or raise max_hourly_cost."
        )
    return f"{start}, but the min_workers of other types use up max_workers ({market.max_workers}). Raise it."


def _too_many(state: State, needs: Sequence[Need]) -> str | None:
    market, named = state.market.sound, {need.node for need in needs}
    fixed = [
        _mended(state, host)
        for host in state.ledger.hosts.values()
        if not host.node.head and (host.node.type not in market.offers or named & set(host.hardware.names))
    ]
    heads = [_mended(state, host) for host in state.ledger.hosts.values() if host.node.head]
    fixed += (heads or [market.head.hardware]) if market.head else []
    seats = seat(needs, [one.empty() for one in fixed])
    rest = Counter(need for need, found in zip(needs, seats, strict=True) if found is None)
    plan = cheapest(market, market.whole_stock(), list(rest), list(rest.values()))
    if not (left := sum(plan.left)) or plan.cut_short:
        return None
    limits = "max_workers" if market.max_hourly_cost is None else "max_workers and max_hourly_cost"
    return (
        f"The group's {len(needs)} actions must run at once, but the most that {limits} allow holds "
        f"{len(needs) - left} of them. Make the group smaller, or raise the limits in the cluster file."
    )
