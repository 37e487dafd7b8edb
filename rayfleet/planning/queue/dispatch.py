"""One round of placement: goes through the lanes in order and books what fits."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice

from rayfleet.planning.lanes import FRONT, Lane
from rayfleet.planning.model import Need, Request, Round
from rayfleet.planning.needs import bulk
from rayfleet.planning.placement.ledger import Booking, Host
from rayfleet.planning.placement.room import Grant, seat, total
from rayfleet.planning.queue.clearing import preempt
from rayfleet.planning.queue.starvation import Guard
from rayfleet.planning.state import State, capped

_FEW_HOSTS = 8  # up to here, trying each is quicker than asking the policy in vain
_FEW_FAILURES = 32
_MOST_PREEMPTING = 64  # tickets at once
_MOST_FROM_BEHIND = 32  # lanes behind the front that are tried in one round
LONGEST_DECLINE = 300.0  # seconds from submission, after which an action takes any room
_SWEEP_LANES = 2048  # that are glanced at in each interval
_SWEEP_INTERVAL = 0.5


class Dispatcher:
    """A lane that did not fit is left alone until room is freed, and is then tried on that room only."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._guard = Guard(state)
        self._deferred: dict[Lane, None] = {}  # may preempt, once fewer others are doing so
        self._declined: dict[Lane, int] = {}  # wait for a cheaper node, since this version of the market
        self.earmarks: list[tuple[Host, dict[Lane, int]]] = []  # new nodes, and what they were rented for
        self._swept_at, self._sweep_from = -float("inf"), 0

    def place(self, now: float) -> Round:
        state = self._state
        result = Round(preemptions=self._guard.review(now))
        self._honour_earmarks(now, result)
        self._sweep(now)
        self._review_declined(now)
        while True:
            front = state.queue.front()
            if not (state.ledger.freed or state.queue.fresh):
                return result
            self._round(front, now, result)

    def _review_declined(self, now: float) -> None:
        """Try again those whose cheaper node may not be coming after all."""
        state = self._state
        for lane, version in list(self._declined.items()):
            if not lane.tickets:
                del self._declined[lane]
            elif version != state.market.version or not lane.covered or _out_of_patience(lane, now):
                del self._declined[lane]
                state.queue.fresh[lane] = None

    def _sweep(self, now: float) -> None:
        """Give the lanes behind the front their turn at room that the front cannot use."""
        queue = self._state.queue
        if len(queue.lanes) <= FRONT or 0 <= now - self._swept_at < _SWEEP_INTERVAL:
            return
        self._swept_at, front = now, queue.front()
        lanes = queue.stretch(self._sweep_from, _SWEEP_LANES)
        behind = (lane for lane in lanes if lane not in front)
        hopeful = self._hopeful(behind, {}, self._state.open_hosts(), set())[:_MOST_FROM_BEHIND]
        queue.fresh.update(dict.fromkeys(hopeful))
        self._sweep_from += lanes.index(hopeful[-1]) + 1 if len(hopeful) == _MOST_FROM_BEHIND else len(lanes)
        if self._sweep_from >= len(queue.lanes):
            self._sweep_from = 0

    def _honour_earmarks(self, now: float, result: Round) -> None:
        """Fill a new node as the purchase meant to, or it might not have rented enough."""
        state = self._state
        for host, load in self.earmarks:
            lowest = min(lane.priority for lane in load)
            if not state.ledger.has(host) or not host.open:
                continue
            if any(
                (lane.covered < len(lane.tickets) or (lane.priority > lowest and lane not in load))
                and any(host.hardware.holds(need) for need in lane.needs)
                for lane in state.queue.front()
            ):
                continue  # the node is contested, so the order of the queue decides
            for lane, count in load.items():
                for _ in range(min(count, len(lane.tickets))):
                    if (grant := host.room.fit(capped(lane.needs[0], state.allowance(lane)))) is None:
                        break
                    self._start(lane, [self._book(host, lane.first.requests[0], grant, now)], result)
        self.earmarks.clear()

    def _round(self, front: dict[Lane, None], now: float, result: Round) -> None:
        state, ledger = self._state, self._state.ledger
        freed, opened, fresh = ledger.freed, ledger.opened, state.queue.fresh
        if len(fresh) > FRONT:
            behind = islice((lane for lane in fresh if lane not in front), _MOST_FROM_BEHIND)
            fresh = dict.fromkeys([*(lane for lane in (*front, *state.holds) if lane in fresh), *behind])
        ledger.freed, ledger.opened, state.queue.fresh = False, {}, {}
        if freed:
            fresh.update((lane, None) for lane in self._deferred if lane.tickets)
            self._deferred.clear()
            for hold in state.holds.values():
                opened.update(dict.fromkeys(state.held_hosts(hold)))
        held = sorted(state.holds, key=lambda lane: (not state.holds[lane].preempting, state.rank(lane)))
        held.sort(key=lambda lane: -lane.priority)
        lanes = front | fresh if freed else fresh
        top = max((lane.priority for lane in lanes), default=0) if held else 0
        for lane in held:
            if lane.priority < top:
                state.lift(lane)
        hosts = [host for host in opened if host.open]
        stuck: set[Lane] = set()
        while True:
            hopeful = self._hopeful(lanes, fresh, hosts, stuck)
            started, failures = len(result.placements), 0
            for lane in self._in_order(hopeful, stuck):
                while held and held[0].priority >= lane.priority:
                    self._settle(held, freed, fresh, now, result)
                if not self._serve(lane, None if lane in fresh else hosts, now, result):
                    stuck.add(lane)
                    failures += len(result.placements) > started
                if failures > max(_FEW_FAILURES, len(hopeful) // 64):
                    break  # the room has shrunk, so ruling lanes out afresh beats trying each
            else:
                break
        while held:
            self._settle(held, freed, fresh, now, result)

    def _hopeful(
        self, lanes: Iterable[Lane], fresh: dict[Lane, None], hosts: list[Host], stuck: set[Lane]
    ) -> list[Lane]:
        """Cheaply rules out most of the lanes that the room on these hosts cannot help."""
        mib = max((max([0, *host.room.free]) for host in hosts), default=0)
        cpus = max((max(host.room.milli_cpus, 0) for host in hosts), default=-1)
        memory = max((max(host.room.memory_mib, 0) for host in hosts), default=-1)
        weakest, holds = min(self._state.ledger.preemptible, default=float("inf")), self._state.holds
        return [
            lane
            for lane in lanes
            if (
                (((need := lane.needs[0]).gpu_mib or abs(need.gpus)) <= mib or need.split)
                and need.milli_cpus <= cpus
                and need.memory_mib <= memory
            )
            or lane.over_quota
            or lane.priority > weakest
            or len(lane.needs) > 1
            or lane in fresh
            if lane not in stuck and lane not in holds
        ]

    def _in_order(self, lanes: Iterable[Lane], stuck: set[Lane]) -> Iterator[Lane]:
        """Yields the first lane in rank, again and again, until each is empty or stuck."""
        state = self._state
        by_project = defaultdict(list)
        for lane in lanes:
            if lane.tickets:
                by_project[lane.project].append((-lane.priority, *lane.first[:2], lane))
        for waiting in by_project.values():
            heapq.heapify(waiting)
        projects = [(state.rank(waiting[0][3]), project) for project, waiting in by_project.items()]
        heapq.heapify(projects)
        while projects:
            waiting = by_project[project := heapq.heappop(projects)[1]]
            yield (lane := heapq.heappop(waiting)[3])
            if lane.tickets and lane not in stuck and lane not in state.holds:
                heapq.heappush(waiting, (-lane.priority, *lane.first[:2], lane))
            if waiting:
                heapq.heappush(projects, (state.rank(waiting[0][3]), project))

    def _settle(
        self, held: list[Lane], freed: bool, fresh: dict[Lane, None], now: float, result: Round
    ) -> None:
        """Start, or go on holding for, the held lanes of the highest priority that is left."""
        state = self._state
        level = [lane for lane in held if lane.priority == held[0].priority]
        del held[: len(level)]
        for lane in level:
            state.apply(lane)
        later = {spot for lane in level for spot in state.holds[lane].spots}
        for lane in level:
            later.difference_update(state.holds[lane].spots)
            if not freed and lane not in fresh:
                continue
            hold = state.holds[lane]
            state.lift(lane)
            if bookings := self._book_spots(lane, later, now) or self._book_anywhere(lane, now):
                self._start(lane, bookings, result)
            elif hold.preempting and not any(
                one.leaving for host in state.held_hosts(hold) for one in host.bookings.values()
            ):
                state.drop_hold(lane)  # a higher priority took the room
                state.queue.fresh[lane] = None
            elif hold.preempting or not self._preempt(lane, None, now, result):
                state.apply(lane)

    def _serve(self, lane: Lane, hosts: list[Host] | None, now: float, result: Round) -> bool:
        """Start or make room for the lane's first ticket. Unless None, `hosts` alone can have room."""
        if lane.over_quota or len(lane.needs) > 1:
            hosts = None
        worth_asking = (
            hosts is None
            or len(hosts) > _FEW_HOSTS
            or any(host.room.fit(lane.needs[0]) is not None for host in hosts)
        )
        if worth_asking and self._declines(lane, now):
            self._declined[lane] = self._state.market.version
            return False
        if worth_asking and (bookings := self._book_anywhere(lane, now)):
            self._start(lane, bookings, result)
            return True
        return self._preempt(lane, hosts, now, result)

    def _declines(self, lane: Lane, now: float) -> bool:
        state = self._state
        if not state.outlook.long or _out_of_patience(lane, now):
            return False
        if state.exceeds_quota(lane) or (found := state.board.pick(lane.needs[0])) is None:
            return False
        host = found[0]
        if not host.releasable or host.node.type in lane.coming:
            return False
        return state.too_dear(lane, host.node.type, host.staying)

    def _preempt(self, lane: Lane, hosts: list[Host] | None, now: float, result: Round) -> bool:
        state = self._state
        if lane.priority <= min(state.ledger.preemptible, default=lane.priority):
            return False
        if state.exceeds_quota(lane):
            lane.over_quota = True
            return False
        if sum(hold.preempting for hold in state.holds.values()) >= _MOST_PREEMPTING:
            self._deferred[lane] = None
            return False
        stopped = preempt(state, lane, state.open_hosts() if hosts is None else hosts, now)
        result.preemptions.extend(stopped or ())
        return stopped is not None

    def _book_spots(self, lane: Lane, later: set[Booking], now: float) -> list[Booking]:
        """Book the very cards that were held. Spots promised `later` allowed for these, so they can wait."""
        state, bookings = self._state, list[Booking]()
        for spot in state.holds[lane].spots:
            if (host := state.ledger.hosts.get(spot.node)) is None or not host.open:
                return self._undo(bookings)
            room, cards = host.room_without(later), dict(host.grant_of(spot.slices))
            room.free = [mib if at in cards else 0 for at, mib in enumerate(room.free)]
            if (grant := room.fit(capped(spot.request.need, state.allowance(lane)))) is None:
                return self._undo(bookings)
            bookings.append(self._book(host, spot.request, grant, now))
        return bookings

    def _book_anywhere(self, lane: Lane, now: float) -> list[Booking]:
        state, requests = self._state, lane.first.requests
        lane.over_quota = state.exceeds_quota(lane)
        if lane.over_quota:
            return []
        if len(requests) == 1:
            found = self._pick(lane, requests[0].need)
            return [self._book(found[0], requests[0], found[1], now)] if found else []
        hosts = state.open_hosts()
        seats = [found for found in seat(lane.needs, [host.room for host in hosts]) if found]
        if len(seats) < len(requests):
            return []
        booked = {}
        for request in sorted(requests, key=lambda one: bulk(one.need), reverse=True):
            if not (found := self._pick(lane, request.need)):
                break
            booked[request.id] = self._book(found[0], request, found[1], now)
        else:
            return [booked[request.id] for request in requests]
        # The policy, choosing for one member at a time, left no room for another.
        self._undo(booked.values())
        allowance = state.allowance(lane)
        if allowance is not None and sum(total(grant) for _, grant in seats) > allowance:
            lane.over_quota = True
            return []
        return [
            self._book(hosts[at], one, grant, now) for one, (at, grant) in zip(requests, seats, strict=True)
        ]

    def _pick(self, lane: Lane, need: Need) -> tuple[Host, Grant] | None:
        found, allowance = self._state.board.pick(need), self._state.allowance(lane)
        if found and allowance is not None and total(found[1]) > allowance:
            found = self._state.board.pick(capped(need, allowance))
            lane.over_quota = found is None
        return found

    def _book(self, host: Host, request: Request, grant: Grant, now: float) -> Booking:
        self._state.ledger.book(booking := host.booking(request, grant, now))
        return booking

    def _undo(self, bookings: Iterable[Booking]) -> list[Booking]:
        for booking in bookings:
            self._state.ledger.unbook(booking.request.id)
        return []

    def _start(self, lane: Lane, bookings: list[Booking], result: Round) -> None:
        state = self._state
        self._guard.note_start(lane, lane.first)
        state.drop_hold(lane)
        state.queue.remove(lane, lane.first)
        for booking in bookings:
            host = state.ledger.hosts[booking.node]
            host.changed_at = booking.since
            state.outlook.note_start(booking)
            result.placements.append(host.placement(booking))


def _out_of_patience(lane: Lane, now: float) -> bool:
    return now - lane.first.submitted_at >= LONGEST_DECLINE
