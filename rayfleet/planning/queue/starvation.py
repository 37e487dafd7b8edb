"""Small actions fill gaps, until one that they overtook has waited long enough to have room kept for it."""

import heapq

from rayfleet.planning.lanes import Lane, Ticket, rank
from rayfleet.planning.model import Preemption
from rayfleet.planning.placement.ledger import Host
from rayfleet.planning.queue.clearing import hosts_to_replace, may_preempt, soonest_spots, stop
from rayfleet.planning.state import Hold, State

PATIENCE = 20.0  # seconds from first being overtaken
_PATIENCE_WITH_A_NODE_COMING = 600.0
_REVIEW_INTERVAL = 1.0
_MOST_HOLDS = 8
_MOST_LANES_REVIEWED = 16


class Guard:
    def __init__(self, state: State) -> None:
        self._state = state
        self._started: dict[tuple[int, str], Ticket] = {}  # the youngest of each priority and project
        self._review_at = -float("inf")

    def note_start(self, lane: Lane, ticket: Ticket) -> None:
        key = lane.priority, lane.project
        self._started[key] = max(ticket, self._started.get(key, ticket), key=lambda one: one[:2])

    def review(self, now: float) -> list[Preemption]:
        if self._review_at - _REVIEW_INTERVAL <= now < self._review_at:
            return []
        self._review_at = now + _REVIEW_INTERVAL
        state = self._state
        last = max((rank(state.ledger, ticket) for ticket in self._started.values()), default=None)
        self._started.clear()
        for lane, hold in list(state.holds.items()):
            self._reconsider(lane, hold, now)
        starving = []
        for lane in state.queue.front():
            if lane.passed_at is None:
                if last is not None and state.rank(lane) < last:
                    lane.passed_at = now
            elif now - lane.passed_at >= (_PATIENCE_WITH_A_NODE_COMING if lane.covered else PATIENCE):
                starving.append(lane)
        unheld = (lane for lane in starving if lane not in state.holds)
        for lane in heapq.nsmallest(_MOST_LANES_REVIEWED, unheld, key=state.rank):
            if self._may_hold(lane):
                self._keep_room(lane, now)
        return self._replace_at_once(now)

    def _may_hold(self, lane: Lane) -> bool:
        """Held room stands idle, so among lanes that could use the same nodes only a few may hold any."""
        state = self._state
        holds = [(other, hold) for other, hold in state.holds.items() if other.priority >= lane.priority]
        holds = [(other, hold) for other, hold in holds if not hold.preempting]
        if lane.project in state.settings.quotas and any(other.project == lane.project for other, _ in holds):
            return False
        rivals = sum(
            any(host.hardware.holds(need) for host in state.held_hosts(hold) for need in lane.needs)
            for _, hold in holds
        )
        return len(holds) < _MOST_HOLDS and rivals < max(1, len(state.ledger.hosts) // 4)

    def _keep_room(self, lane: Lane, now: float) -> None:
        state = self._state
        hold = Hold(now, quota_mib=state.least_mib(lane), review_at=now + PATIENCE)
        if state.exceeds_quota(lane):
            state.hold(lane, hold)
        elif found := soonest_spots(state, lane, now):
            hold.spots = found[0]
            hold.quota_mib = sum(spot.gpu_mib for spot in hold.spots)
            state.hold(lane, hold)
        elif not self._replacing() and (drains := hosts_to_replace(state, lane, lambda _: True)) is not None:
            hold.drains, hold.replacing = drains, True
            state.hold(lane, hold)

    def _reconsider(self, lane: Lane, hold: Hold, now: float) -> None:
        state, hosts = self._state, self._state.ledger.hosts
        if hold.spots and not self._attainable(hold):
            state.drop_hold(lane)
            state.queue.fresh[lane] = None
        elif hold.preempting:
            return
        elif not hold.spots and not hold.replacing:
            if not state.exceeds_quota(lane):
                self._renew(lane, now)
        elif hold.replacing and lane.covered:
            state.hold(
                lane, Hold(hold.since, quota_mib=hold.quota_mib, replacing=True, review_at=now + PATIENCE)
            )
        elif now >= hold.review_at and hold.replacing:
            self._renew(lane, now)
        elif now >= hold.review_at:
            # Ever rarer, so that room is at last kept for longer than any passing action runs.
            hold.review_at = now + (now - hold.since)
            waited = max(
                (now - one.since for spot in hold.spots for one in hosts[spot.node].bookings.values()),
                default=0,
            )
            state.lift(lane)
            if (found := soonest_spots(state, lane, now)) and found[1] < waited / 2:
                state.hold(
                    lane, Hold(hold.since, found[0], quota_mib=hold.quota_mib, review_at=hold.review_at)
                )
            state.apply(lane)

    def _renew(self, lane: Lane, now: float) -> None:
        self._state.drop_hold(lane)
        self._keep_room(lane, now)

    def _attainable(self, hold: Hold) -> bool:
        for spot in hold.spots:
            host = self._state.ledger.hosts.get(spot.node)
            if host is None or not host.open or spot not in host.promises:
                return False
            emptied = host.room_without({*host.bookings.values(), *host.promises})
            grant = host.grant_of(spot.slices)
            wanted = [(at, emptied.whole_at[at] if spot.request.need.whole else mib) for at, mib in grant]
            if len(grant) < len(spot.slices) or any(emptied.free[at] < mib for at, mib in wanted):
                return False
        return True

    def _replacing(self) -> bool:
        return any(hold.replacing for hold in self._state.holds.values())

    def _replace_at_once(self, now: float) -> list[Preemption]:
        """Nodes that are empty, or may be emptied, make way for a type that a limit keeps out."""
        state = self._state
        if not (state.ledger.empty or state.ledger.preemptible) or not state.queue.lanes or self._replacing():
            return []
        stock = state.stock()
        unserved = (lane for lane in state.queue.front() if not lane.covered and lane not in state.holds)
        for lane in heapq.nsmallest(_MOST_LANES_REVIEWED, unserved, key=state.rank):
            limits = {stock.limit(offer) for need in lane.needs for offer in state.market.holding(need)}
            if not limits & {"workers", "dollars"} or state.exceeds_quota(lane):
                continue
            if drains := self._preemptible_hosts(lane):
                stopped = stop(state, [one for host in drains for one in host.bookings.values()], lane)
                state.hold(lane, Hold(now, drains=drains, replacing=True, review_at=now + PATIENCE))
                return stopped
        return []

    def _preemptible_hosts(self, lane: Lane) -> list[Host] | None:
        state = self._state
        return hosts_to_replace(state, lane, lambda one: one.leaving or may_preempt(state, lane, one))
