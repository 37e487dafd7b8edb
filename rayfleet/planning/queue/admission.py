"""Whether a request could ever start, were the fleet doing nothing else.

Each check returns a refusal that names the cause and the fix, or None. All of them judge by the `sound`
market, since a faulty node may recover and must never make a request impossible.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from rayfleet.planning.model import ALL_CARDS, Need
from rayfleet.planning.needs import data_mib, describe, describe_cpus
from rayfleet.planning.placement.ledger import Host
from rayfleet.planning.placement.room import UNMEASURED, Hardware, unseated
from rayfleet.planning.pricing.packing import cheapest
from rayfleet.planning.state import State, rationed
from rayfleet.specs.units import format_mib

_ADD_A_TYPE = "Ask for less, or add a larger node type to the cluster file."


def refusal(state: State, needs: Sequence[Need], project: str) -> str | None:
    """Say why these needs, which start together, never could."""
    least = 0
    for need, count in Counter(needs).items():
        if problem := _too_large(state, need) or _too_dear(state, need):
            return problem
        least += count * state.market.sound.least_mib(need)
    quota = state.settings.quotas.get(project)
    if quota is not None and least > quota:
        return (
            f"It takes at least {format_mib(least)} of GPU memory, but the quota of project {project!r} is "
            f"{format_mib(quota)}. Ask for less, or raise provider.fleet.quotas in the cluster file."
        )
    if len(needs) == 1:
        return None
    return _too_many(state, needs) or _too_many_for_quota(state, needs, project)


def largest_slice(state: State, need: Need) -> int | None:
    """Give the most `gpu_mib` that the need could have, or None while a card's size is unknown."""
    smallest = replace(need, gpu_mib=1, split=False)
    sizes = [_most_on_each(one, need) for one in _candidates(state, need) if one.suits(smallest)]
    largest = max(sizes, default=0)
    return largest if 0 < largest < UNMEASURED else None


def _candidates(state: State, need: Need) -> list[Hardware]:
    """List all that the need might run on: the types on offer, a coming node that it names, and the nodes."""
    market = state.market.sound
    types = [offer.hardware for offer in (*market.offers.values(), market.head) if offer]
    named = [
        replace(market.offers[claim.type].hardware, names=(claim.name,))
        for claim in market.claims.values()
        if claim.name is not None and claim.name == need.node and claim.type in market.offers
    ]
    nodes = [_mended(state, host) for host in state.ledger.hosts.values() if market.takes_actions(host.node)]
    return types + named + nodes


def _mended(state: State, host: Host) -> Hardware:
    """Give a node's hardware; for a faulty node, which may recover, what its type should have."""
    market = state.market.sound
    offer = market.head if host.node.head else market.offers.get(host.node.type)
    if host.fault and offer:
        return replace(offer.hardware, names=host.hardware.names)
    return host.hardware


def _too_large(state: State, need: Need) -> str | None:
    if state.market.sound.offers_for(need):
        return None
    candidates = _candidates(state, need)
    if any(one.suits(need) for one in candidates):
        return None
    if not candidates:
        return "The cluster has no node type that takes actions. Add a worker type to the cluster file."
    return _nothing_suits(need, candidates)


def _nothing_suits(need: Need, candidates: list[Hardware]) -> str:
    """Narrow the candidates down by one field after another, and blame the field that leaves none."""
    named = [one for one in candidates if one.admits(Need(node=need.node))]
    if not named:
        types = ", ".join(dict.fromkeys(one.type for one in candidates))
        return (
            f"node is {need.node!r}, but no node or node type of that name takes actions. "
            f"Give a node that `rayfleet nodes` shows as ready, or one of the types {types}."
        )
    allowed = [one for one in named if one.admits(Need(node=need.node, spot=need.spot))]
    if not allowed:
        asked = "true, but no" if need.spot else "false, but every"
        return (
            f"spot is {asked} node type that it may use is a spot type. "
            "Leave spot out, or add a suitable type to the cluster file."
        )
    return _too_small(need, allowed)


def _too_small(need: Need, allowed: list[Hardware]) -> str:
    where = "on offer" if need.node is None and need.spot is None else "that it may use"
    if need.gpus or need.models:
        matching = [one for one in allowed if one.cards_for(need)]
        if not matching:
            return _no_such_cards(need, allowed, where)
        allowed = matching
    cards_only = replace(need, milli_cpus=0, memory_mib=0, data=())
    fitting = [one for one in allowed if one.suits(cards_only)]
    if not fitting:
        return f"{_cards_too_small(need, allowed, where)} {_ADD_A_TYPE}"
    if need.gpus:
        where += " with such cards"
    if with_the_rest := [one for one in fitting if one.suits(replace(need, data=()))]:
        return _too_little_disk(need, with_the_rest, where)
    return f"{_too_few_cpus_or_memory(need, fitting, where)} {_ADD_A_TYPE}"


def _no_such_cards(need: Need, allowed: list[Hardware], where: str) -> str:
    if not any(any(one.sizes) for one in allowed):
        return f"It needs a GPU, but no node {where} has a card. Add a node type that has one."
    models = ", ".join(sorted({model for one in allowed for model in one.models}))
    return f"gpu_model is {' or '.join(need.models)}, but the cards {where} are {models}. Choose among them."


def _too_little_disk(need: Need, fitting: list[Hardware], where: str) -> str:
    largest = max(fitting, key=lambda one: one.disk_mib)
    return (
        f"Its inputs and saved outputs take {format_mib(data_mib(need))}, but the largest disk {where} has "
        f"{format_mib(largest.disk_mib)} for them (node type {largest.type!r}). "
        "Give a node type a larger disk or free some space, then run `rayfleet up`."
    )


def _too_few_cpus_or_memory(need: Need, fitting: list[Hardware], where: str) -> str:
    with_cpus = [one for one in fitting if one.milli_cpus >= need.milli_cpus]
    if not with_cpus:
        largest = max(fitting, key=lambda one: one.milli_cpus)
        return (
            f"cpus is {need.milli_cpus / 1000:g}, but the largest node {where} has "
            f"{describe_cpus(largest.milli_cpus)} (node type {largest.type!r})."
        )
    largest = max(with_cpus, key=lambda one: one.memory_mib)
    return (
        f"memory is {format_mib(need.memory_mib)}, but the largest node {where} that has the CPUs holds "
        f"{format_mib(largest.memory_mib)} (node type {largest.type!r})."
    )


def _cards_too_small(need: Need, allowed: list[Hardware], where: str) -> str:
    largest = max(allowed, key=lambda one: len(one.cards_for(need)))
    count = len(largest.cards_for(need))
    if need.gpus > count:
        return f"gpus is {need.gpus}, but the largest node {where} has {count} (node type {largest.type!r})."
    asked = f"gpu_memory is {format_mib(need.gpu_mib or 0)}"
    if need.split:
        largest = max(allowed, key=lambda one: _most_together(one, need))
        size = format_mib(_most_together(largest, need))
        return f"{asked}, but one node's cards hold {size} together at most (node type {largest.type!r})."
    largest = max(allowed, key=lambda one: _most_on_each(one, need))
    size = format_mib(_most_on_each(largest, need))
    of_type = f"(node type {largest.type!r})"
    if need.gpus != 1:
        return f"{asked}, but the largest such set of cards {where} holds {size} on each {of_type}."
    would_split = any(one.suits(replace(need, split=True)) for one in allowed)
    hint = " With split: true it would fit across one node's cards." if would_split else ""
    return f"{asked}, but the largest card {where} holds {size} {of_type}.{hint}"


def _most_together(hardware: Hardware, need: Need) -> int:
    return sum(hardware.sizes[at] for at in hardware.cards_for(need))


def _most_on_each(hardware: Hardware, need: Need) -> int:
    """Give the largest slice that each of the need's cards could have on this hardware."""
    sizes = sorted((hardware.sizes[at] for at in hardware.cards_for(need)), reverse=True)
    count = len(sizes) if need.gpus == ALL_CARDS else max(need.gpus, 1)
    return sizes[count - 1] if 0 < count <= len(sizes) else 0


def _too_dear(state: State, need: Need) -> str | None:
    """Refuse a need that suits only types of which the limits would never allow a node."""
    market = state.market.sound
    offers = market.offers_for(need)
    stock = market.whole_stock()
    if not offers or any(stock.limit(offer) is None for offer in offers):
        return None
    if market.head and market.head.hardware.suits(need):
        return None
    if any(state.ledger.types[offer.name] for offer in offers):  # one is up, whatever the limits say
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
    """Refuse a group for which the limits would never allow enough nodes at once."""
    market = state.market.sound
    to_rent_for = Counter(unseated(needs, [one.empty() for one in _not_for_rent(state, needs)]))
    plan = cheapest(market, market.whole_stock(), list(to_rent_for), list(to_rent_for.values()))
    left = sum(plan.left)
    if not left or plan.cut_short:
        return None
    limits = "max_workers" if market.max_hourly_cost is None else "max_workers and max_hourly_cost"
    how = ", on different cards" if any(need.apart and need.gpus for need in needs) else ""
    return (
        f"The group's {len(needs)} actions must run at once{how}, but the most that {limits} allow holds "
        f"{len(needs) - left} of them. Make the group smaller, or raise the limits in the cluster file."
    )


def _too_many_for_quota(state: State, needs: Sequence[Need], project: str) -> str | None:
    quota = state.settings.quotas.get(project)
    if quota is None:
        return None
    least = [state.market.sound.least_mib(need) for need in needs]
    if not _too_many(state, rationed(needs, least, quota)):
        return None
    return (
        f"The limits allow too few cards small enough for the group to stay within the "
        f"{format_mib(quota)} quota of project {project!r}. Ask for gpu_memory, or raise the quota."
    )


def _not_for_rent(state: State, needs: Sequence[Need]) -> list[Hardware]:
    """List what renting cannot stand for: workers that are named or of no type on offer, and the head."""
    market = state.market.sound
    named = {need.node for need in needs}
    workers = []
    heads = []
    for host in state.ledger.hosts.values():
        if host.node.head:
            heads.append(_mended(state, host))
        elif host.node.type not in market.offers or not named.isdisjoint(host.hardware.names):
            workers.append(_mended(state, host))
    if market.head is None:  # it takes no actions
        return workers
    return workers + (heads or [market.head.hardware])
