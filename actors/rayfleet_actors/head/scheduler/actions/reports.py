"""Turns what agents report of their attempts into logs and changes of state."""

from rayfleet.errors import StoreError
from rayfleet_actors.head.artifacts.logs import Logs
from rayfleet_actors.head.scheduler.actions.dispatch import Dispatch
from rayfleet_actors.head.scheduler.actions.lifecycle import Lifecycle
from rayfleet_actors.head.scheduler.actions.owner import Actions
from rayfleet_actors.head.scheduler.actions.reasons import Reason, is_node_to_blame, reason_of
from rayfleet_actors.head.scheduler.books import Books, Contact
from rayfleet_actors.head.store.records import Action
from rayfleet_actors.protocol.messages import AttemptKey, AttemptStatus, LogChunk, Orders, Report
from rayfleet_actors.protocol.versions import missing_abilities

_LOG_CUT = "Part of its log is lost, as the head's disk was full."


class Reports:
    def __init__(
        self, books: Books, actions: Actions, lifecycle: Lifecycle, dispatch: Dispatch, logs: Logs
    ) -> None:
        self._books = books
        self._actions = actions
        self._lifecycle = lifecycle
        self._dispatch = dispatch
        self._logs = logs
        self._cut_logs: set[AttemptKey] = set()

    def attach(self, node: str, report: Report) -> None:
        """Compare all that an agent knows with all that it should, and mend the difference."""
        contact = self._books.contact(node)
        contact.attached = True
        contact.changed_at = self._books.clock.steady()
        self._books.clock.reset("silent", node)
        contact.orders = Orders()
        strays = [status for status in report.attempts if not contact.expects(status.key)]
        contact.strays = {status.key for status in strays}
        self._books.orders(node).stop.extend(status.key for status in strays if status.phase != "ended")
        known = {status.key for status in report.attempts}
        lacking = missing_abilities(report.node.abilities) if report.node else []
        for action in list(contact.actions.values()):
            self._catch_up(node, action, action.key in known, lacking)
        self.absorb(node, report)

    def _catch_up(self, node: str, action: Action, known: bool, lacking: list[str]) -> None:
        """Repeat the order that the agent may have missed for this action."""
        attempt = action.placed
        if attempt is None:
            return
        if action.lease and not known and not attempt.intent:
            self._introduce_lease(action, is_able=not lacking)
        elif not known and action.state == "running":
            self._lifecycle.lose(action, Reason("attempt_lost", f"node {node} no longer knows of it"))
        elif attempt.intent:
            self._books.orders(node).stop.append(action.key)
            if attempt.discard:
                self._books.orders(node).discard.append(action.key)
        elif not known and lacking:
            reason = Reason("node_outdated", f"the agent of node {node} lacks {', '.join(lacking)}")
            self._lifecycle.interrupt(action, "requeue", reason)
        elif not known:
            self._dispatch.launch(action)

    def _introduce_lease(self, action: Action, is_able: bool) -> None:
        """Tell an agent of a lease, which an earlier release may have granted. An older agent gets none."""
        if is_able:
            self._dispatch.launch(action)
        elif action.state == "starting":
            self._actions.start(action, self._books.now())

    def absorb(self, node: str, report: Report) -> None:
        """Take in what has changed on a node."""
        contact = self._books.contact(node)
        contact.heard_at = self._books.clock.steady()
        for chunk in report.logs:
            if contact.expects(chunk.key) or self._has_ended_on(node, chunk.key):
                self._keep_log(chunk)
                self._books.clock.reset("launch", chunk.key)
        for status in report.attempts:
            self._note_activity(contact, status)
            if action := contact.expects(status.key):
                self._follow(action, status)
            if status.phase == "ended" and not contact.expects(status.key):  # else its ending is held
                contact.strays.discard(status.key)
                contact.activities.pop(status.key, None)
                contact.orders.forget.append(status.key)

    def _note_activity(self, contact: Contact, status: AttemptStatus) -> None:
        """Put off the deadlines of a launch or a stop that is getting on, as with a pull or an upload."""
        activity = status.reason
        if contact.activities.get(status.key, activity) != activity:
            self._books.clock.reset("launch", status.key)
            self._books.clock.reset("stop", status.key)
        contact.activities[status.key] = activity

    def _has_ended_on(self, node: str, key: AttemptKey) -> bool:
        """Say whether this was its action's last attempt. A restored head may lack the end of its log."""
        action = self._actions.find(key.action)
        return bool(action and action.key == key and action.attempt and action.attempt.node == node)

    def _keep_log(self, chunk: LogChunk) -> None:
        try:
            self._logs.append(chunk.key, chunk.offset, chunk.data)
        except StoreError:
            self._cut_logs.add(chunk.key)  # the rest of the report matters more
        self._books.changes.actions.add(chunk.key.action)

    def _follow(self, action: Action, status: AttemptStatus) -> None:
        if status.phase == "starting" and action.state == "running":
            return  # a late copy of an earlier report
        notices = [*status.notices, _LOG_CUT] if status.key in self._cut_logs else status.notices
        self._actions.take_status(action, status, notices)
        if status.lease_variables and action.state == "starting":
            self._actions.add_variables(action, status.lease_variables)
        has_started = status.phase == "running" or status.started_at is not None
        if has_started and action.state == "starting":
            self._actions.start(action, status.started_at or self._books.now())
        if status.phase == "ended":
            self._cut_logs.discard(status.key)
            self._lifecycle.finish(action, status)
        else:
            self._actions.show_activity(action, status.reason)
            if status.kept_until:
                self._lifecycle.keep(action, status)
            if status.outcome and is_node_to_blame(reason_of(status)):
                self._lifecycle.excuse_peers(action)
