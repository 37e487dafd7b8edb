"""Decides, from what Ray and the cloud report, which transition each node is due for."""

import math
from dataclasses import replace

from rayfleet_actors.head.scheduler.actions.lifecycle import Lifecycle
from rayfleet_actors.head.scheduler.books import Books
from rayfleet_actors.head.scheduler.cluster import RayNode
from rayfleet_actors.head.scheduler.errors import IllegalTransition
from rayfleet_actors.head.scheduler.nodes import standing, timekeeping
from rayfleet_actors.head.scheduler.nodes.owner import Nodes
from rayfleet_actors.head.scheduler.nodes.service import Service
from rayfleet_actors.head.scheduler.nodes.sightings import Sightings
from rayfleet_actors.head.store.node_records import NodeRecord

_DEAD_GRACE = 10  # `ray up` restarts Ray on a node in less
_STALL_SECONDS = 60


class Supply:
    def __init__(self, books: Books, nodes: Nodes, seen: Sightings, lifecycle: Lifecycle) -> None:
        self._books = books
        self._config = books.config
        self._nodes = nodes
        self._seen = seen
        self._lifecycle = lifecycle
        self._service = Service(books, nodes, seen, lifecycle)
        self._time_noted_at = -math.inf

    def follow(self, set_aside: set[NodeRecord]) -> None:
        """Bring every node up to date with the latest sightings.

        A node whose transition is refused joins `set_aside`, and is skipped until its record changes.
        Otherwise it would roll back every tick, and no other node would ever be rented or released.
        """
        if self._nodes.some_unreadable:
            self._recover_nodes()
        if self._config.head_takes_actions:
            self._adopt_the_head()
        self._follow_clock()
        for node in [node for node in self._nodes if node not in set_aside]:
            try:
                self._follow(node.key)
            except IllegalTransition as error:
                set_aside.add(node)
                error.add_note(f"The node is left as it is. To end it, run: rayfleet nodes delete {node.key}")
                raise
        self._give_up_on_vanished_nodes()
        self._lifecycle.judge_held_endings()

    def _follow_clock(self) -> None:
        clock = self._books.clock
        if step := clock.take_step():
            self._nodes.shift_times(step)
        has_timed_nodes = any(map(timekeeping.is_timed, self._nodes))
        if has_timed_nodes and clock.steady() - self._time_noted_at >= timekeeping.NOTED_EVERY:
            timekeeping.note_time(self._books.store, clock)
            self._time_noted_at = clock.steady()

    def _follow(self, key: str) -> None:
        # Following one node may change another, so each is looked up afresh.
        node = self._nodes.get(key)
        if node is None:
            return
        self._seen.entered_at(node)  # keeps that stopwatch running
        if node.warm_until is not None and self._books.now() >= node.warm_until:
            self._nodes.let_cool(node)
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
            self._follow_restart(node)
        elif node.kept:
            self._review_keeping(node)
        elif node.name:
            self._nodes.move(node, "keeping_ended")
        elif self._has_stalled(node):
            self._nodes.move(node, "claim_stalled")

    def _follow_restart(self, node: NodeRecord) -> None:
        """Let a machine that does not come back be stopped again, as its disk is not ours to give up."""
        if self._time_in_phase(node) > self._config.settings.join_timeout:
            self._nodes.give_up_restart(node)

    def _time_in_phase(self, node: NodeRecord) -> float:
        return self._books.clock.steady() - self._seen.entered_at(node)

    def _has_stalled(self, node: NodeRecord) -> bool:
        last_progress = max(self._seen.entered_at(node), self._seen.booting_at.get(node.type, -math.inf))
        return self._books.clock.steady() - last_progress > _STALL_SECONDS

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
            self._service.follow(node, contact)
            present = self._nodes.get(node.key)
            if present and present.in_service:
                self._review_keeping(present)

    def _has_rejoined(self, node: NodeRecord, ray_node: RayNode) -> bool:
        placed = self._seen.claims.get(node.claim)
        claim_left_behind = placed is not None and placed.ray_id != ray_node.ray_id
        return node.key in self._nodes.missing or claim_left_behind

    def _follow_missing(self, node: NodeRecord, known_dead: bool) -> None:
        """Wait for a machine that Ray does not see. It may rejoin with its actions still running."""
        if node.key not in self._nodes.missing:
            self._nodes.mark_missing(node)
        missing_for = self._books.clock.lasted("missing", node.key)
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
        idle_for = self._books.clock.steady() - max(contact.busy_at, contact.changed_at)
        return contact.attached and idle_for >= node.keep_idle

    # Nodes that are stopping, stopped or terminating.

    def _follow_departure(self, node: NodeRecord) -> None:
        if node.machine is None or self._seen.is_gone(node):
            self._nodes.move(node, "cloud_confirmed")
            return
        is_stopped = node.phase == "stopped" or self._seen.is_stopped(node)
        # Its actions wait for the cloud's word that it is off, so that none runs twice at once.
        if is_stopped or self._time_in_phase(node) > self._config.settings.lost_node_timeout:
            self._nodes.lose_actions(node)
        if is_stopped and node.phase != "terminating":
            self._follow_stopped(node)
        elif not node.overdue and self._time_in_phase(node) > self._config.settings.join_timeout:
            self._nodes.mark_overdue(node)

    def _follow_stopped(self, node: NodeRecord) -> None:
        if node.phase == "stopping":
            has_stalled = node.cause == "restart_stalled"
            self._nodes.move(node, "restart_abandoned" if has_stalled else "cloud_stopped")
        if node.leaving == "restart":
            self._nodes.resume(node)
