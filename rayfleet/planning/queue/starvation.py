"""Keeps a large request from waiting for ever behind small ones.

Small actions may overtake one that does not fit, as that fills gaps. Once it has been overtaken for long
enough, room is kept for it: on the nodes likely to be free soonest, or by emptying nodes that are of no use
to it so that the limits allow a type that is.
"""

import heapq
from collections.abc import Iterable

from rayfleet.planning.lanes import Lane, Ticket, rank
from rayfleet.planning.model import Preemption
from rayfleet.planning.placement.ledger import Booking, Host
from rayfleet.planning.pricing.market import Stock
from rayfleet.planning.queue.clearing import ends_by_itself, hosts_to_replace, may_preempt, soonest_room, stop
from rayfleet.planning.state import KeptRoom, State

PATIENCE = 20.0  # seconds from first being overtaken
_PATIENCE_WITH_A_NODE_COMING = 600.0
_REVIEW_INTERVAL = 1.0
_MOST_KEPT = 8  # tickets with kept room at once, besides those that preempt
_MOST_LANES_REVIEWED = 16


class Guard:
    def __init__(self, state: State) -> None:
        self._state = state
        self._started: dict[tuple[int, str], Ticket] = {}  # the youngest of each priority and project
        self._review_at = -float("inf")

    def note_start(self, lane: Lane, ticket: Ticket) -> None:
        key = (lane.priority, lane.project)
        self._started[key] = max(ticket, self._started.get(key, ticket), key=_order_of_arrival)

    def review(self, now: float) -> list[Preemption]:
        """About once a second, reconsider the room that is kept, and keep some for lanes that starve."""
        if self._review_at - _REVIEW_INTERVAL <= now < self._review_at:
            return []
        self._review_at = now + _REVIEW_INTERVAL
        for lane, kept in list(self._state.kept.items()):
            self._reconsider(lane, kept, now)
        for lane in self._first_few(self._starving(now)):
            if self._may_keep_room(lane):
                self._keep_room(lane, now)
        return self._replace_at_once(now)

    def _starving(self, now: float) -> list[Lane]:
        """Note which lanes have just been overtaken, and list those whose patience has run out."""
        state = self._state
        last_started = max((rank(state.ledger, ticket) for ticket in self._started.values()), default=None)
        self._started.clear()
        starving = []
        for lane in state.queue.front():
            if lane.passed_at is None:
                if last_started is not None and state.rank(lane) < last_started:
                    lane.passed_at = now
            elif now - lane.passed_at >= (_PATIENCE_WITH_A_NODE_COMING if lane.covered else PATIENCE):
                starving.append(lane)
        return starving

    def _first_few(self, lanes: Iterable[Lane]) -> list[Lane]:
        """Choose the first in rank of the lanes that have no room kept yet."""
        state = self._state
        without_room = (lane for lane in lanes if lane not in state.kept)
        return heapq.nsmallest(_MOST_LANES_REVIEWED, without_room, key=state.rank)

    def _may_keep_room(self, lane: Lane) -> bool:
        """Kept room stands idle, so among lanes that could use the same nodes only a few may have any."""
        state = self._state
        peers = {
            other: kept
            for other, kept in state.kept.items()
            if other.priority >= lane.priority and not kept.preempting
        }
        if lane.project in state.settings.quotas and any(other.project == lane.project for other in peers):
            return False
        rivals = sum(
            any(host.hardware.suits_any(lane.needs) for host in state.hosts_of(kept))
            for kept in peers.values()
        )
        return len(peers) < _MOST_KEPT and rivals < max(1, len(state.ledger.hosts) // 4)

    def _keep_room(self, lane: Lane, now: float) -> None:
        """Keep what the lane lacks: quota, else room on ready nodes, else room within the limits."""
        state = self._state
        kept = KeptRoom(now, quota_mib=state.least_mib(lane), review_at=now + PATIENCE)
        if state.exceeds_quota(lane):
            if self._has_quota_beside_clusters(lane):
                state.keep_room(lane, kept)
        elif clearing := soonest_room(state, lane, now):
            kept.promises = clearing.promises
            kept.quota_mib = sum(promise.gpu_mib for promise in clearing.promises)
            state.keep_room(lane, kept)
        elif not self._any_replacing():
            drains = hosts_to_replace(state, lane, ends_by_itself)
            if drains is not None:
                kept.drains = drains
                kept.replacing = True
                state.keep_room(lane, kept)

    def _has_quota_beside_clusters(self, lane: Lane) -> bool:
        state = self._state
        held_mib = sum(
            booking.gpu_mib
            for booking in state.ledger.bookings.values()
            if booking.request.project == lane.project and not ends_by_itself(booking)
        )
        return held_mib + state.least_mib(lane) <= state.settings.quotas[lane.project]

    def _reconsider(self, lane: Lane, kept: KeptRoom, now: float) -> None:
        state = self._state
        if not all(map(self._attainable, kept.promises)):
            state.stop_keeping(lane)
            state.queue.fresh[lane] = None
        elif kept.preempting:
            return
        elif kept.replacing:
            self._reconsider_drains(lane, kept, now)
        elif not kept.promises:
            if not state.exceeds_quota(lane):  # it has its quota by now, and needs room
                self._renew(lane, now)
        elif now >= kept.review_at:
            self._look_for_sooner_room(lane, kept, now)

    def _reconsider_drains(self, lane: Lane, kept: KeptRoom, now: float) -> None:
        if lane.covered:  # its node is on its way, so no more need be emptied
            no_drains = KeptRoom(
                kept.since, quota_mib=kept.quota_mib, replacing=True, review_at=now + PATIENCE
            )
            self._state.keep_room(lane, no_drains)
        elif now >= kept.review_at:
            self._renew(lane, now)

    def _look_for_sooner_room(self, lane: Lane, kept: KeptRoom, now: float) -> None:
        """Keep other room instead, if the actions in the way there are under half as old."""
        state = self._state
        # Ever rarer, so that room is at last kept for longer than any passing action runs.
        kept.review_at = now + (now - kept.since)
        ages = (now - booking.since for host in state.hosts_of(kept) for booking in host.bookings.values())
        oldest_age = max(ages, default=0)
        state.lift(lane)
        other = soonest_room(state, lane, now)
        if other and other.oldest_age(now) < oldest_age / 2:
            moved = KeptRoom(kept.since, other.promises, quota_mib=kept.quota_mib, review_at=kept.review_at)
            state.keep_room(lane, moved)
        state.enforce(lane)

    def _renew(self, lane: Lane, now: float) -> None:
        self._state.stop_keeping(lane)
        self._keep_room(lane, now)

    def _attainable(self, promise: Booking) -> bool:
        """Say whether the promised cards would have the room, were every action on their node to end."""
        host = self._state.ledger.hosts.get(promise.node)
        if host is None or not host.open or promise not in host.promises:
            return False
        grant = host.grant_of(promise.slices)
        if len(grant) < len(promise.slices):  # a card has gone
            return False
        emptied = host.room_without({*host.bookings.values(), *host.promises})
        if promise.request.need.whole:
            return all(emptied.free[at] >= emptied.whole_at[at] for at, _ in grant)
        return all(emptied.free[at] >= mib for at, mib in grant)

    def _any_replacing(self) -> bool:
        return any(kept.replacing for kept in self._state.kept.values())

    def _replace_at_once(self, now: float) -> list[Preemption]:
        """Have nodes that are empty, or may be emptied, make way for a type that a limit keeps out."""
        state = self._state
        any_to_empty = state.ledger.empty or state.ledger.preemptible
        if not any_to_empty or not state.queue.lanes or self._any_replacing():
            return []
        stock = state.stock()
        for lane in self._first_few(lane for lane in state.queue.front() if not lane.covered):
            if drains := self._hosts_to_preempt(lane, stock):
                victims = [booking for host in drains for booking in host.bookings.values()]
                stopped = stop(state, victims, lane)
                state.keep_room(lane, KeptRoom(now, drains=drains, replacing=True, review_at=now + PATIENCE))
                return stopped
        return []

    def _hosts_to_preempt(self, lane: Lane, stock: Stock) -> list[Host] | None:
        state = self._state
        limits = {stock.limit(offer) for need in lane.needs for offer in state.market.offers_for(need)}
        # Only the limits that all types share are eased by giving back a node of another type.
        if not limits & {"workers", "dollars"} or state.exceeds_quota(lane):
            return None
        return hosts_to_replace(state, lane, lambda one: one.leaving or may_preempt(state, lane, one))


def _order_of_arrival(ticket: Ticket) -> tuple[float, int]:
    return ticket.submitted_at, ticket.number
