"""Decides, from what Ray and the cloud report, which transition each node is due for."""

import math
from dataclasses import replace

from rayfleet.protocol.exchange import Shortage
from rayfleet.specs.units import format_seconds
from rayfleet_actors.head.scheduler.actions.lifecycle import Lifecycle
from rayfleet_actors.head.scheduler.books import Books, Contact
from rayfleet_actors.head.scheduler.cluster import RayNode
from rayfleet_actors.head.scheduler.errors import IllegalTransition
from rayfleet_actors.head.scheduler.nodes import standing
from rayfleet_actors.head.scheduler.nodes.owner import Nodes
from rayfleet_actors.head.scheduler.nodes.sightings import Sightings
from rayfleet_actors.head.store.records import Attempt, NodeRecord

_DEAD_GRACE = 10  # `ray up` restarts Ray on a node in less
_STALL_SECONDS = 60
_PAUSE_SECONDS = 15 * 60


class Supply:
    def __init__(self, books: Books, nodes: Nodes, seen: Sightings, lifecycle: Lifecycle) -> None:
        self._books = books
        self._config = books.config
        self._nodes = nodes
        self._seen = seen
        self._lifecycle = lifecycle
        self._loaded_at = books.now()

    def follow(self, set_aside: set[NodeRecord]) -> None:
        """Bring every node up to date with the latest sightings.

        A node whose transition is refused joins `set_aside`, and is skipped until its record changes.
        Otherwise it would roll back every tick, and no other node would ever be rented or released.
        """
        if self._nodes.some_unreadable:
            self._recover_nodes()
        if self._config.head_takes_actions:
            self._adopt_the_head()
        for node in [node for node in self._nodes if node not in set_aside]:
            try:
                self._follow(node.key)
            except IllegalTransition as error:
                set_aside.add(node)
                error.add_note(f"The node is left as it is. To end it, run: rayfleet nodes delete {node.key}")
                raise
        self._give_up_on_vanished_nodes()

    def _follow(self, key: str) -> None:
        # Following one node may change another, so each is looked up afresh.
        node = self._nodes.get(key)
        if node is None:
            return
        if node.phase == "claiming":
            self._follow_claim(node)
        elif node.in_service:
            self._follow_service(node)
        else:
            self._follow_departure(node)

    def _recover_nodes(self) -> None:
        """Make a new record for each machine that runs actions and has none, so that those go on."""
        for id, contact in list(self._books.contacts.items()):
            ray_node = self._seen.ray_nodes.get(id)
            sighting = ray_node or self._seen.machines.get(id)
            if sighting and contact.actions and not self._nodes.on(id):
                self._nodes.adopt(sighting.type, id, ray_node.ip if ray_node else None)

    def _adopt_the_head(self) -> None:
        for ray_node in self._seen.ray_nodes.values():
            type = self._config.catalog.get(ray_node.type)
            if ray_node.alive and type and type.head and not self._nodes.on(ray_node.machine):
                self._nodes.adopt(ray_node.type, ray_node.machine, ray_node.ip)

    def _give_up_on_vanished_nodes(self) -> None:
        if self._nodes.some_unreadable and self._seen.cloud is None:
            return  # the cloud's first listing may yet show a machine to recover
        known: set[str | None] = {*self._config.pools}
        for node in self._nodes:
            known.update((node.machine, node.name))
        self._lifecycle.give_up_on_vanished_nodes(known)

    # Nodes that wait for a machine.

    def _follow_claim(self, node: NodeRecord) -> None:
        if node.machine and self._seen.is_gone(node):
            self._nodes.move(node, "machine_vanished")
        elif node.type not in self._config.catalog:
            self._nodes.move(node, "type_outdated")
        elif host := self._seen.host_of_claim(node):
            self._take(node, host)
        elif node.machine:
            return  # it is restarting, and its disk is not ours to give up
        elif node.kept:
            self._review_keeping(node)
        elif node.name:
            self._nodes.move(node, "keeping_ended")
        elif self._has_stalled(node):
            self._nodes.move(node, "claim_stalled")

    def _has_stalled(self, node: NodeRecord) -> bool:
        last_progress = max(node.since, self._seen.booting_at.get(node.type, 0))
        return self._books.now() - last_progress > _STALL_SECONDS

    def _take(self, node: NodeRecord, host: RayNode) -> None:
        """Bind a placed claim. Ray places it where it likes, but a machine must go back to its own node."""
        rightful = self._nodes.on(host.machine)
        if node.machine == host.machine or (node.machine is None and rightful is None):
            self._nodes.bind(node, host.machine, host.ip, node.claim)
            return
        self._nodes.renew_claim(node)
        rightful = rightful or self._node_without_machine(node.type)
        if rightful is None:
            # While it idles it would take the new claim too, and the stopped machine would never start.
            self._nodes.add(replace(self._nodes.draft(node.type), machine=host.machine), "in_the_way")
        elif rightful.phase == "claiming":
            self._nodes.bind(rightful, host.machine, host.ip, node.claim)
        elif rightful.in_service:
            self._nodes.set_claim(rightful, node.claim)

    def _node_without_machine(self, type: str) -> NodeRecord | None:
        return next((node for node in self._nodes if node.type == type and node.machine is None), None)

    # Nodes in service.

    def _follow_service(self, node: NodeRecord) -> None:
        ray_node = self._seen.ray_nodes.get(node.machine or "")
        contact = self._nodes.contact(node)
        answers = ray_node is not None and ray_node.alive and contact.attached
        if not answers and (self._seen.is_gone(node) or self._seen.is_stopped(node)):
            self._nodes.move(node, "machine_lost")
        elif ray_node is None or not ray_node.alive:
            self._follow_missing(node, known_dead=ray_node is not None)
        else:
            if self._has_rejoined(node, ray_node):
                self._nodes.rejoin(node, ray_node.ip)
            self._follow_live(node, contact)

    def _has_rejoined(self, node: NodeRecord, ray_node: RayNode) -> bool:
        placed = self._seen.claims.get(node.claim)
        claim_left_behind = placed is not None and placed.ray_id != ray_node.ray_id
        return node.key in self._nodes.missing_since or claim_left_behind

    def _follow_live(self, node: NodeRecord, contact: Contact) -> None:
        """Follow a node that Ray sees."""
        if self._is_silent_too_long(node, contact):
            self._end_silent_node(node)
        elif contact.actions or contact.strays:
            contact.busy_at = self._books.now()
        elif contact.attached or "taking_over" not in self._books.pauses:  # else it may only seem empty
            self._follow_empty(node, contact)
        present = self._nodes.get(node.key)
        if present and present.in_service:
            self._review_keeping(present)

    def _is_silent_too_long(self, node: NodeRecord, contact: Contact) -> bool:
        """Whether to give up on its silent agent. Silence never costs a running action or unsaved outputs."""
        silent_for = 0 if contact.attached else self._books.now() - contact.changed_at
        if silent_for <= self._patience_with_silence() or standing.is_head(self._config, node):
            return False
        return all(attempt.intent and not self._holds_outputs(attempt) for _, attempt in contact.attempts())

    def _patience_with_silence(self) -> float:
        settings = self._config.settings
        if "taking_over" in self._books.pauses:  # it may run actions that this head has yet to hear of
            return max(settings.join_timeout, settings.lost_node_timeout)
        return settings.lost_node_timeout

    def _holds_outputs(self, attempt: Attempt) -> bool:
        """Whether its node has the only copy of outputs that nobody has given up."""
        return not attempt.discard and self._books.now() < (attempt.unsaved_until or 0)

    def _end_silent_node(self, node: NodeRecord) -> None:
        patience = format_seconds(self._patience_with_silence())
        if node.phase == "joining":
            cause = (
                f"the last node was ended, as its agent did not answer for {patience}; "
                "see worker-*.err in Ray's logs"
            )
            self._seen.paused[node.type] = Shortage(cause, self._books.now() + _PAUSE_SECONDS)
        self._nodes.move(node, "agent_silent", patience)

    def _follow_empty(self, node: NodeRecord, contact: Contact) -> None:
        lacking = standing.lacking_abilities(contact) if contact.attached else None
        if standing.is_outdated(self._config, node):
            self._nodes.move(node, "type_outdated")
        elif node.leaving in ("stop", "restart"):
            self._nodes.move(node, "emptied_to_stop")
        elif node.leaving == "delete" or (node.leaving == "drain" and not node.kept):
            self._nodes.move(node, "emptied_to_end")
        elif lacking and not standing.is_head(self._config, node):
            self._end_outdated_agent(node, lacking)

    def _end_outdated_agent(self, node: NodeRecord, lacking: str) -> None:
        if self._was_rented_since_loading(node):
            # Its successor would be set up in the same way, so renting one would only begin a loop.
            cause = (
                f"its last new node came with an older agent, which lacks {lacking}; "
                "have the cluster file install the head's rayfleet on workers, then run `rayfleet up`"
            )
            self._seen.paused[node.type] = Shortage(cause, until=math.inf)
            self._seen.with_older_agents.add(node.type)
            self._nodes.move(node, "agent_outdated", lacking)
        elif node.kept:
            self._nodes.replace_outdated(node, lacking)
        else:
            self._nodes.move(node, "agent_outdated", lacking)  # the planner rents another if it needs one

    def _was_rented_since_loading(self, node: NodeRecord) -> bool:
        machine = self._seen.machines.get(node.machine or "")
        if machine and machine.launched_at is not None and machine.launched_at < self._loaded_at:
            return False
        return node.claimed_at >= self._loaded_at

    def _follow_missing(self, node: NodeRecord, known_dead: bool) -> None:
        """Wait for a machine that Ray does not see. It may rejoin with its actions still running."""
        if node.key not in self._nodes.missing_since:
            self._nodes.mark_missing(node)
        missing_for = self._books.now() - self._nodes.missing_since[node.key]
        if missing_for > self._patience_with_missing(node, known_dead):
            is_head = standing.is_head(self._config, node)
            self._nodes.move(node, "head_replaced" if is_head else "missing_too_long")

    def _patience_with_missing(self, node: NodeRecord, known_dead: bool) -> float:
        if not known_dead:
            return self._config.settings.join_timeout  # after the head has restarted, rejoining is slow
        if self._nodes.contact(node).actions:
            return self._config.settings.lost_node_timeout
        return _DEAD_GRACE

    def _review_keeping(self, node: NodeRecord) -> None:
        """Stop keeping a node that a user added, once its time is over or it has idled long enough."""
        if not node.kept:
            return
        time_over = node.keep_until is not None and self._books.now() >= node.keep_until
        if time_over or self._has_idled_enough(node):
            self._nodes.stop_keeping(node)

    def _has_idled_enough(self, node: NodeRecord) -> bool:
        if node.keep_idle is None or not node.in_service:
            return False
        contact = self._nodes.contact(node)
        idle_for = self._books.now() - max(contact.busy_at, contact.changed_at)
        return contact.attached and idle_for >= node.keep_idle

    # Nodes that are stopping, stopped or terminating.

    def _follow_departure(self, node: NodeRecord) -> None:
        if node.machine is None or self._seen.is_gone(node):
            self._nodes.move(node, "cloud_confirmed")
        elif node.phase == "terminating":
            # Its actions wait for the cloud's word that it is gone, so that none runs twice at once.
            overdue = self._books.now() - node.since > self._config.settings.lost_node_timeout
            if overdue or self._seen.is_stopped(node):
                self._nodes.lose_actions(node)
        elif node.phase == "stopped" or self._seen.is_stopped(node):
            if node.phase == "stopping":
                self._nodes.move(node, "cloud_stopped")
            if node.leaving == "restart":
                self._nodes.resume(node)
