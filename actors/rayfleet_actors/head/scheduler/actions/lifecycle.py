"""Every change of an action's state.

pending -> starting: it is placed.              starting -> running: its agent says so.
starting, running -> succeeded, failed, stopped: its attempt has ended, and its resources are free.
any -> pending: a retry, a requeue or a restart, as the next attempt.
"""

from collections import deque

from rayfleet.planning.placement import sizing
from rayfleet.protocol.views import State
from rayfleet.specs.units import format_mib
from rayfleet_actors.head.scheduler.actions.queue import Queue
from rayfleet_actors.head.scheduler.books import Books
from rayfleet_actors.head.store.records import Action, Attempt, Intent
from rayfleet_actors.protocol.messages import AttemptStatus

_STEADY_SECONDS = 60  # an attempt that lasted this long is followed by the next without a pause
_LONGEST_PAUSE = 60
_STRENGTH: dict[Intent | None, int] = {None: 0, "requeue": 1, "fail": 2, "stop": 3, "restart": 3}


class Lifecycle:
    def __init__(self, books: Books, queue: Queue) -> None:
        self._books = books
        self._queue = queue
        self._ended: deque[Action] = deque()

    def admit(self, action: Action) -> None:
        if dependency := self._queue.admit(action):
            self._end(action, "stopped", _blame(dependency, "which it depends on"))

    def interrupt(self, action: Action, intent: Intent, reason: str) -> None:
        """End a live action, or its attempt. A placed one holds its resources until its agent confirms."""
        attempt = action.placed
        if attempt is None:
            if action.state == "pending" and intent in ("stop", "fail"):
                self._end(action, "stopped" if intent == "stop" else "failed", reason)
        elif _STRENGTH[intent] >= max(_STRENGTH[attempt.intent], 1):
            attempt.intent, attempt.reason, action.reason = intent, reason, f"stopping: {reason}"
            self._books.save(action)
            if action.lease:
                self.finish(action, AttemptStatus(action.key, "ended", "stopped"))
            else:
                self._books.orders(attempt.node).stop.append(action.key)

    def restart(self, action: Action, reason: str) -> None:
        for member in self._books.members(action):
            member.retries_used = member.quick_ends = 0
            member.not_before = 0.0
            if member.placed:
                self.interrupt(member, "restart", reason)
            elif member.state == "pending":
                self._books.save(member)
                self._readmit(member)
            else:
                self._again(member, reason)

    def vacate(self, action: Action, reason: str) -> None:
        """Its node is about to be taken away."""
        self.interrupt(action, "fail" if action.spec.on_node_loss == "fail" else "requeue", reason)

    def give_up_on_vanished_nodes(self) -> None:
        """What is placed on, or asks for, a node or pool that the fleet no longer has would wait for ever."""
        books = self._books
        known = {*books.config.pools, *(name for h in books.holds.values() for name in (h.machine, h.name))}
        for node in sorted(books.contacts.keys() - known):
            for action in list(books.contacts[node].actions.values()):
                self.lose(action, f"{node} is no longer part of the cluster")
            del books.contacts[node]
        for id, node in [(id, node) for id, node in self._queue.pinned.items() if node not in known]:
            self.interrupt(books.live[id], "fail", f"node {node}, which it asks for, is gone")

    def rule_out(self, action: Action, reason: str) -> None:
        """The planner has dropped it as impossible; but a node that is only stopped may come back."""
        if self._books.hold_on(self._queue.pinned.get(action.id, "")) and action.state == "pending":
            self._readmit(action)
        else:
            self.interrupt(action, "fail", reason)

    def _readmit(self, action: Action) -> None:
        self._queue.withdraw(action)
        self.admit(action)

    def lose(self, action: Action, reason: str) -> None:
        self.finish(action, AttemptStatus(action.key, "ended", "lost", reason))

    def finish(self, action: Action, status: AttemptStatus) -> None:
        attempt, books = action.placed, self._books
        assert attempt is not None
        finished_first = status.outcome == "exited" and status.exit_code == 0
        if finished_first and not (
            attempt.intent == "restart" or action.group_id or action.spec.keep_running
        ):
            attempt.intent = None
        if attempt.intent is None:
            attempt.reason = status.reason or f"exited with code {status.exit_code}"
        attempt.ended_at, attempt.exit_code = books.now(), status.exit_code
        books.history.save_attempt(action.id, attempt)
        books.planner.release(action.id, attempt.ended_at)
        contact = books.contact(attempt.node)
        del contact.actions[action.id]
        contact.busy_at = attempt.ended_at
        action.same_container = action.same_container and attempt.intent == "restart"
        self._decide(action, attempt, status)

    def _decide(self, action: Action, attempt: Attempt, status: AttemptStatus) -> None:
        spec, reason = action.spec, attempt.reason or ""
        if attempt.intent == "stop":
            self._end(action, "stopped", reason)
        elif attempt.intent == "fail" or action.lease:
            self._end(action, "failed", reason)
        elif attempt.intent:
            self._retry(action, reason)
        elif status.outcome in ("lost", "gpu_lost"):
            if spec.on_node_loss == "fail":
                self._end(action, "failed", reason)
            else:
                self._retry(action, reason, pause=True)
        elif status.outcome in ("overrun", "gpu_out_of_memory") and self._grow(action, attempt):
            self._retry(action, f"{reason}; retrying with {format_mib(action.grown_mib or 0)}")
        elif spec.keep_running and status.outcome not in ("launch_failed", "timeout"):
            self._retry(action, reason, pause=True)
        elif status.outcome == "exited" and status.exit_code == 0:
            if spec.sizing_profile and (peak := attempt.peak.get("card_memory_mib")):
                self._queue.learn_peak(spec.sizing_profile, peak)
            self._end(action, "succeeded", reason)
        elif action.retries_used < spec.retries:
            action.retries_used += 1
            self._retry(action, reason, pause=True)
        else:
            self._end(action, "failed", reason)

    def _grow(self, action: Action, attempt: Attempt) -> bool:
        if action.spec.gpu_memory != "auto" or not attempt.slices:
            return False
        held = min(slice["memory_mib"] for slice in attempt.slices)
        largest = self._queue.largest_slice(action.spec)
        size = sizing.larger_size(held, attempt.peak.get("card_memory_mib"), largest)
        action.grown_mib = size or action.grown_mib
        return size is not None

    def _retry(self, action: Action, reason: str, pause: bool = False) -> None:
        if pause and action.attempt:
            now = self._books.now()
            action.quick_ends = (
                action.quick_ends + 1 if now - action.attempt.placed_at < _STEADY_SECONDS else 0
            )
            if action.quick_ends > 1:
                action.not_before = now + min(2 ** min(action.quick_ends - 2, 10), _LONGEST_PAUSE)
        self._again(action, reason)
        for member in self._books.members(action):
            together = f"{action.id}, of its group, starts again"
            if member.state == "succeeded":
                self._again(member, together)
            elif member.placed and member.placed.intent is None:
                self.interrupt(member, "requeue", together)

    def _again(self, action: Action, reason: str) -> None:
        released_others = action.state == "succeeded"
        action.number += 1
        action.attempt = None
        self._books.set_state(action, "pending", reason)
        self.admit(action)
        for other in list(self._books.live.values()) if released_others else ():
            if action.id in other.after and other.state == "pending":
                self._readmit(other)

    def _end(self, action: Action, state: State, reason: str) -> None:
        if action.state == "pending":
            self._queue.withdraw(action)
        self._books.set_state(action, state, reason)
        self._ended.append(action)

    def settle(self) -> None:
        """Pass each ending on to dependents and groups. A loop, since a pipeline may be very long."""
        while self._ended:
            ended = self._ended.popleft()
            if ended.id in self._books.live:  # its group has revived it
                continue
            for dependent in self._queue.after_end(ended):
                self.interrupt(dependent, "stop", _blame(ended, "which it depends on"))
            if ended.state != "succeeded" and ended.group_id:
                for member in self._books.members(ended):
                    if not (member.placed and member.placed.intent == "stop"):
                        self.interrupt(member, "stop", _blame(ended, "of its group"))


def _blame(other: Action, relation: str) -> str:
    return f"{other.id}, {relation}, {'failed' if other.state == 'failed' else 'was stopped'}"
