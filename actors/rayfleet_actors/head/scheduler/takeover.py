"""A head that was restored from the copy takes over the workers, and what they know that the copy does not.

The copy lacks the last moments of the old head. An action that it shows as waiting may already run, so
nothing is placed or rented until every worker has reported.
"""

from typing import cast

from rayfleet.protocol.views import EndingCode
from rayfleet_actors.head.scheduler.actions.dispatch import Dispatch
from rayfleet_actors.head.scheduler.actions.inputs import Inputs, StartingData
from rayfleet_actors.head.scheduler.actions.lifecycle import Lifecycle
from rayfleet_actors.head.scheduler.actions.owner import Actions
from rayfleet_actors.head.scheduler.actions.queue import Queue
from rayfleet_actors.head.scheduler.actions.reasons import Reason
from rayfleet_actors.head.scheduler.books import Books
from rayfleet_actors.head.scheduler.nodes.owner import Nodes
from rayfleet_actors.head.scheduler.nodes.sightings import Sightings
from rayfleet_actors.head.scheduler.nodes.transitions import sentence_for
from rayfleet_actors.head.store import removal
from rayfleet_actors.head.store.keepsakes import Keepsake
from rayfleet_actors.head.store.records import Action, Intent
from rayfleet_actors.protocol.messages import AttemptStatus, Report

_KEY = "taking_over_since"
_MOST_NAMED = 3


class Takeover:
    def __init__(
        self,
        books: Books,
        actions: Actions,
        inputs: Inputs,
        queue: Queue,
        lifecycle: Lifecycle,
        dispatch: Dispatch,
        nodes: Nodes,
        seen: Sightings,
    ) -> None:
        self._books = books
        self._actions = actions
        self._inputs = inputs
        self._queue = queue
        self._lifecycle = lifecycle
        self._dispatch = dispatch
        self._nodes = nodes
        self._seen = seen
        self._meta = books.store.shelf("meta")
        self._since = self._meta.number(_KEY)
        self._heard: set[str] = set()  # the machines that have reported
        if self.is_going_on:
            self._pause_for([])

    @property
    def is_going_on(self) -> bool:
        return self._since is not None

    def begin(self) -> None:
        self._since = self._books.now()
        self._meta.put(_KEY, self._since)
        self._pause_for([])
        self._books.decisions.note("taking over the workers of an earlier head")

    def follow(self) -> None:
        """Claim the workers that the copy has not heard of, and end the takeover once all have reported."""
        if self._since is None:
            return
        # It begins anew after a restart, like a worker's silence.
        began_at = self._books.clock.started_at("taking over")
        is_listed = self._seen.has_listing_since(began_at)
        self._claim_unknown_workers()
        silent = self._silent_workers()
        if self._is_overdue(began_at) or (is_listed and not silent):
            self._end()
        else:
            self._pause_for(silent)

    def _is_overdue(self, began_at: float) -> bool:
        """A worker has `join_timeout` to rejoin, and as long again for its agent to answer.

        It is then ended, and its actions wait for the cloud's word, as always.
        """
        settings = self._books.config.settings
        waited = self._books.clock.steady() - began_at
        return waited > 2 * settings.join_timeout + settings.lost_node_timeout

    def _claim_unknown_workers(self) -> None:
        for machine in self._seen.machines.values():
            if not (machine.head or machine.stopped):
                self._claim(machine.type, machine.id, machine.private_ip)
        # While the cloud gives no listing, Ray already counts the idle time of those that have rejoined.
        for ray_node in self._seen.ray_nodes.values():
            if ray_node.alive and self._seen.cloud is None:
                self._claim(ray_node.type, ray_node.machine, ray_node.ip)

    def _claim(self, type_name: str, machine: str, ip: str | None) -> None:
        type = self._books.config.catalog.get(type_name)
        if type and type.claimable and not type.head and not self._nodes.on(machine):
            self._nodes.adopt(type_name, machine, ip)

    def _silent_workers(self) -> list[str]:
        running = {id for id, machine in self._seen.machines.items() if not machine.stopped}
        return sorted(id for id in running - self._heard if self._nodes.on(id))

    def _pause_for(self, silent: list[str]) -> None:
        sentence = "This head has replaced a lost one, and starts nothing until the workers have reported."
        if silent:
            sentence += (
                f" It waits for {', '.join(silent[:_MOST_NAMED])}; "
                "`rayfleet nodes delete` gives up on one that will not return."
            )
        self._books.pauses["taking_over"] = sentence

    def _end(self) -> None:
        self._since = None
        self._meta.delete(_KEY)
        del self._books.pauses["taking_over"]
        for action in list(self._actions.live.values()):
            if action.group_id:
                self._mend_group(action)
        self._books.decisions.note("took over the workers of an earlier head")

    def _mend_group(self, action: Action) -> None:
        """Do not leave a member waiting for others that ended, or whose launch was lost, meanwhile."""
        size = int(action.placed.env.get("RAYFLEET_GROUP_SIZE", 0)) if action.placed else 0
        members = self._actions.members(action)
        culprit = next((member for member in members if member.state in ("failed", "stopped")), None)
        if culprit and action.placed and action.placed.intent is None:
            self._lifecycle.end_group_of(culprit)
        elif len(members) < size:
            sentence = "the rest of its group was lost with the old head; submit the group again"
            self._lifecycle.interrupt(action, "fail", Reason("group_member_failed", sentence))
        elif action.state == "pending":
            self._lifecycle.regroup(action)

    def adopt(self, node: str, report: Report) -> None:
        """Take in the attempts of an agent's first report that are newer than the store."""
        if not self.is_going_on:
            return
        self._heard.add(node)
        for status in sorted(report.attempts, key=lambda status: status.key):
            known = self._actions.find(status.key.action)
            keepsake = self._read(status) if self._is_news(status, known) else None
            if keepsake and not self._was_removed(keepsake.action):
                self._adopt_with_its_fate(keepsake, known)
                self._drain_if_leaving(node, keepsake.action)
            elif known and known.state == "pending" and status.phase == "ended" and not status.keepsake:
                self._actions.skip_number(known, status.key.number)  # it was stopped before its launch came

    def _is_news(self, status: AttemptStatus, known: Action | None) -> bool:
        """Whether the store has never seen this attempt placed, nor any later one."""
        if known is None or known.number < status.key.number:
            return True
        if known.number == status.key.number:
            return known.attempt is None
        return (
            status.phase != "ended" and removal.last_placed(self._books.store, known.id) < status.key.number
        )

    def _was_ended_unplaced(self, known: Action, number: int) -> bool:
        """Whether it was ended after this attempt's launch, in the belief that it was waiting."""
        if known.attempt or known.ended_at is None:
            return False
        return known.number >= number or known.ended_at >= (self._since or 0)

    def _adopt_with_its_fate(self, keepsake: Keepsake, known: Action | None) -> None:
        """A stop or a restart of an action that only seemed to wait now applies to its attempt."""
        action = keepsake.action
        if known and self._was_ended_unplaced(known, action.number):
            intent: Intent = "stop" if known.state == "stopped" else "fail"
            reason = Reason(cast(EndingCode, known.reason_code), known.reason or "")
            self._adopt(keepsake, known)
            self._lifecycle.interrupt(action, intent, reason)
        elif known and known.number > action.number:
            self._adopt(keepsake._replace(inputs=self._inputs.rows(known)), known)
            self._actions.replace_spec(action, known.spec_json, same_container=False, changed=True)
            self._lifecycle.interrupt(action, "restart", Reason("restart_requested", "restarted on request"))
        else:
            self._adopt(keepsake, known)

    def _was_removed(self, action: Action) -> bool:
        removed_at = removal.id_rests_until(self._books.store, action.id) - removal.ID_RESTS
        return action.submitted_at <= removed_at

    def _read(self, status: AttemptStatus) -> Keepsake | None:
        if status.keepsake is None:
            return None
        try:
            return Keepsake.load(status.keepsake)
        except ValueError as error:
            self._books.decisions.note(f"cannot adopt action {status.key.action}: {error}")
            return None

    def _adopt(self, keepsake: Keepsake, known: Action | None) -> None:
        action = keepsake.action
        assert action.attempt
        had_succeeded = known is not None and known.state == "succeeded"
        if known:
            self._make_pending(known)
        self._actions.adopt(action, known)
        self._dispatch.restore(action, action.attempt)
        self._inputs.store(action.id, StartingData(keepsake.inputs, keepsake.snapshot))
        if had_succeeded:
            self._lifecycle.hold_back_dependents(action)

    def _drain_if_leaving(self, machine: str, action: Action) -> None:
        node = self._nodes.on(machine)
        if node and node.leaving:
            reason = Reason("node_drained", f"node {machine} is {sentence_for(node)}")
            self._lifecycle.interrupt(action, "requeue", reason)

    def _make_pending(self, known: Action) -> None:
        """Catch up with what must have happened before a later attempt began."""
        if known.state == "pending":
            self._queue.withdraw(known)
        elif known.placed:
            reason = Reason("attempt_lost", "how it ended was lost with the old head")
            self._actions.close_attempt(known, None, *reason, exit_code=None)
            self._actions.queue_again(known, "requeued", *reason)
        else:
            self._actions.queue_again(known, "revived", "restart_requested", "restarted under the old head")
