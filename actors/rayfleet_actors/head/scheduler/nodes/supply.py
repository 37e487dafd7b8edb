"""Keeps the holds in step with what Ray and the cloud report, and with what the planner wants to buy."""

import math
from collections import Counter

from rayfleet.protocol.catalog import NodeType
from rayfleet.protocol.exchange import CloudReport, Machine, MachineOrders, Shortage
from rayfleet.specs.units import format_seconds
from rayfleet_actors.head.scheduler.actions.lifecycle import Lifecycle
from rayfleet_actors.head.scheduler.books import Books, Contact
from rayfleet_actors.head.scheduler.cluster import AgentWish, ClaimWish, ClusterView, PlacedClaim, RayNode
from rayfleet_actors.head.scheduler.nodes.lifecycle import JOINING, Nodes
from rayfleet_actors.head.store.records import Hold
from rayfleet_actors.protocol.messages import AgentConfig

_DEAD_GRACE = 10  # `ray up` restarts Ray on a node in less
_STALL_SECONDS = 60
_RECONNECT_SECONDS = 30
_PAUSE_SECONDS = 15 * 60


class Supply:
    def __init__(self, books: Books, nodes: Nodes, lifecycle: Lifecycle) -> None:
        self._books = books
        self._nodes = nodes
        self._lifecycle = lifecycle
        self.ray_nodes: dict[str, RayNode] = {}  # by machine
        self.claims: dict[str, PlacedClaim] = {}
        self.cloud: CloudReport | None = None
        self.machines: dict[str, Machine] = {}
        self._observed = False
        self._before_stop: set[str] = set()  # Ray ids from before their machines were stopped
        self._paused: dict[str, Shortage] = {}  # types whose last node's agent never answered
        self._booting_at: dict[str, float] = {}  # by type: when a machine was last seen on its way

    def observe(self, view: ClusterView, cloud: CloudReport | None) -> None:
        books = self._books
        self.claims, self.cloud, self._observed = view.claims, cloud, True
        self.machines = {machine.id: machine for machine in cloud.machines} if cloud else {}
        # Ray goes on listing those as dead, which would hide that the machine is booting again.
        stopped = {machine.id for machine in self.machines.values() if machine.stopped}
        self._before_stop = {
            node.ray_id
            for node in view.nodes
            if node.ray_id in self._before_stop or (node.machine in stopped and not node.alive)
        }
        known = (node for node in view.nodes if node.ray_id not in self._before_stop)
        self.ray_nodes = {node.machine: node for node in sorted(known, key=lambda node: node.alive)}
        for machine in self.machines.values():
            if not machine.stopped and machine.id not in self.ray_nodes:
                self._booting_at[machine.type] = books.now()
        self._hold_the_head()
        for hold in list(books.holds.values()):
            if hold.phase == "claiming":
                self._follow_claim(hold)
            elif hold.phase == "held":
                self._follow_held(hold)
            else:
                self._follow_departure(hold)
        self._lifecycle.give_up_on_vanished_nodes()
        books.planner.set_outside(*self._outside())
        books.planner.set_shortages(self.shortages())

    def shortages(self) -> dict[str, str]:
        known = self._paused | (self.cloud.shortages if self.cloud else {})
        return {type: s.cause for type, s in known.items() if s.until > self._books.now()}

    def _hold_the_head(self) -> None:
        books = self._books
        for node in self.ray_nodes.values() if books.config.head_takes_actions else ():
            type = books.config.catalog.get(node.type)
            if node.alive and type and type.head and not books.hold_on(node.machine):
                self._bind(self._nodes.claim(node.type), node)

    def _bind(self, hold: Hold, node: RayNode) -> None:
        hold.machine, hold.ip, hold.claimed_at = node.machine, node.ip, hold.since
        hold.hardware = self._nodes.hardware_of(hold.type)
        self._books.contacts.pop(node.machine, None)
        self._nodes.enter(hold, "held", JOINING)

    def _node_of(self, hold: Hold) -> RayNode | None:
        """The live node that its claim is placed on."""
        placed = self.claims.get(hold.claim)
        live = (node for node in self.ray_nodes.values() if node.alive)
        return next((node for node in live if node.ray_id == placed.ray_id), None) if placed else None

    def _follow_claim(self, hold: Hold) -> None:
        now = self._books.now()
        if hold.machine and self._is_gone(hold):
            self._nodes.drop(hold, "gone", "its machine no longer exists")
        elif hold.type not in self._books.config.catalog:
            self._nodes.enter(hold, "terminating", self._nodes.closed(hold))
        elif node := self._node_of(hold):
            self._take(hold, node)
        elif hold.machine:
            return  # it is restarting, and its disk is not ours to give up
        elif hold.kept:
            self._expire(hold)
        elif hold.name:
            self._nodes.drop(hold, "withdrawn", "its lease ended before a machine came")
        elif now - max(hold.since, self._booting_at.get(hold.type, 0)) > _STALL_SECONDS:
            self._nodes.drop(hold, "withdrawn", "no machine came, so the purchase is planned again")

    def _take(self, hold: Hold, node: RayNode) -> None:
        """Ray gives a node to any claim it likes, but a machine must go back to the hold that has it."""
        owner = self._books.hold_on(node.machine)
        if (owner is None and hold.machine is None) or owner is hold:
            self._bind(hold, node)
            return
        claim, hold.claim = hold.claim, self._nodes.claim_name()
        self._nodes.update(hold)
        waiting = (h for h in self._books.holds.values() if h.type == hold.type and h.machine is None)
        if (owner := owner or next(waiting, None)) is None:
            # While it idles it would take the new claim too, and the stopped machine would never start.
            owner = self._nodes.claim(hold.type)
            owner.machine = node.machine
            self._nodes.enter(owner, "terminating", "idle, and in the way of a node that is restarting")
        owner.claim = claim
        if owner.phase == "claiming":
            self._bind(owner, node)
        elif owner.phase == "held":
            self._nodes.update(owner)

    def _is_gone(self, hold: Hold) -> bool:
        return (
            self.cloud is not None and self.cloud.listed_at > hold.since and hold.machine not in self.machines
        )

    def _is_stopped(self, hold: Hold) -> bool:
        machine = self.machines.get(hold.machine or "")
        return bool(self.cloud and self.cloud.listed_at > hold.since and machine and machine.stopped)

    def _follow_held(self, hold: Hold) -> None:
        books, now = self._books, self._books.now()
        node, contact = self.ray_nodes.get(hold.machine or ""), books.contact(hold.machine or "")
        answers = node is not None and node.alive and contact.attached
        if not answers and (self._is_gone(hold) or self._is_stopped(hold)):
            self._nodes.drop(hold, "lost", "the cloud no longer runs it")
        elif node is None or not node.alive:
            self._follow_missing(hold, known_dead=node is not None)
        else:
            placed, was_missing = self.claims.get(hold.claim), self._nodes.missing_since.pop(hold.key, None)
            if was_missing is not None or (placed and placed.ray_id != node.ray_id):
                hold.claim, hold.ip, contact.changed_at = self._nodes.claim_name(), node.ip, now
                self._nodes.update(hold)
            self._follow_live(hold, contact)

    def _follow_live(self, hold: Hold, contact: Contact) -> None:
        now = self._books.now()
        silent = not contact.attached and now - contact.changed_at > self._patience
        # A silent agent alone never costs anyone a running action.
        wanted = any(action.attempt and not action.attempt.intent for action in contact.actions.values())
        if silent and not wanted and not self._nodes.is_head(hold):
            reason = f"its agent did not answer for {format_seconds(self._patience)}"
            if hold.reason == JOINING:
                cause = f"the last node was ended, as {reason}; see worker-*.err in Ray's logs"
                self._paused[hold.type] = Shortage(cause, now + _PAUSE_SECONDS)
            self._nodes.enter(hold, "terminating", reason)
        elif contact.actions or contact.strays:
            contact.busy_at = now
        elif self._nodes.is_outdated(hold):
            self._nodes.enter(hold, "terminating", self._nodes.closed(hold))
        elif hold.leaving in ("stop", "restart"):
            self._nodes.enter(hold, "stopping")
        elif hold.leaving == "delete" or (hold.leaving == "drain" and not hold.kept):
            self._nodes.enter(hold, "terminating")
        if hold.phase == "held":
            self._expire(hold)

    @property
    def _patience(self) -> float:
        return self._books.config.settings.lost_node_timeout

    def _follow_missing(self, hold: Hold, known_dead: bool) -> None:
        """It may rejoin with its actions still running; that takes longest after the head has restarted."""
        now = self._books.now()
        if hold.key not in self._nodes.missing_since:
            self._nodes.missing_since[hold.key] = now
            self._nodes.update(hold, "unreachable")
        if not self._books.contact(hold.machine or "").actions and known_dead:
            wait: float = _DEAD_GRACE
        else:
            wait = self._patience if known_dead else self._books.config.settings.join_timeout
        if now - self._nodes.missing_since[hold.key] <= wait:
            return
        if self._nodes.is_head(hold):
            self._nodes.drop(hold, "lost", "it is no longer the head")
        else:
            self._nodes.enter(hold, "terminating", "it stopped answering")

    def _follow_departure(self, hold: Hold) -> None:
        if hold.machine is None or self._is_gone(hold):
            self._nodes.drop(hold, "gone")
        elif hold.phase == "terminating":
            # Its actions wait for the cloud's word that it is gone, so that none runs twice at once.
            if self._is_stopped(hold) or self._books.now() - hold.since > self._patience:
                self._nodes.lose_actions(hold)
        elif hold.phase == "stopping" and self._is_stopped(hold):
            self._nodes.enter(hold, "stopped", "stopped on request")
        if hold.phase == "stopped" and hold.leaving == "restart" and hold.key in self._books.holds:
            hold.leaving, hold.reason, hold.claim = None, None, self._nodes.claim_name()
            if not hold.kept or (hold.keep_until or math.inf) <= self._books.now():
                # It must come back, even if no action waits for it.
                hold.kept, hold.keep_until, hold.keep_idle = True, None, hold.keep_idle or 0
            self._nodes.enter(hold, "claiming")

    def _expire(self, hold: Hold) -> None:
        now = self._books.now()
        lease_over = hold.keep_until is not None and now >= hold.keep_until
        contact = self._books.contacts.get(hold.machine or "")
        ready = hold.phase == "held" and contact is not None and contact.attached
        idle = now - max(contact.busy_at, contact.changed_at) if ready and contact else 0
        if hold.kept and (lease_over or (ready and hold.keep_idle is not None and idle >= hold.keep_idle)):
            hold.kept, hold.keep_until = False, None
            self._nodes.update(hold)

    def _outside(self) -> tuple[Counter[str], Counter[str]]:
        """Workers that we do not hold, by type: those that can be claimed, and those that only count."""
        books = self._books
        held = {hold.machine for hold in books.holds.values() if self._nodes.is_planned(hold)}
        types = {node.machine: node.type for node in self.ray_nodes.values() if node.alive}
        types |= {machine.id: machine.type for machine in self.machines.values() if not machine.stopped}
        idle: Counter[str] = Counter()
        busy: Counter[str] = Counter()
        for machine, name in types.items():
            type, node = books.config.catalog.get(name), self.ray_nodes.get(machine)
            if type and not type.head and machine not in held:
                taken = books.hold_on(machine) or (node and (node.in_use or not node.alive))
                (busy if taken or not type.claimable else idle)[name] += 1
        idle -= Counter(hold.type for hold in books.holds.values() if hold.machine is None)
        return idle, busy

    def purchase(self) -> None:
        books, now = self._books, self._books.now()
        if not self._observed or any(self._is_reconnecting(hold) for hold in books.holds.values()):
            return
        purchase = books.planner.purchase(now)
        for key in purchase.withdraw:
            if not (hold := books.holds[key]).kept and hold.machine is None:
                self._nodes.drop(hold, "withdrawn", self.shortages().get(hold.type, "no longer needed"))
            elif not hold.kept and hold.phase == "held" and not books.contact(hold.machine or "").actions:
                self._nodes.drop(hold, "released", "no longer needed")
        for node in purchase.release:
            self._release(node)
        for type in purchase.claim:
            self._nodes.update(self._nodes.claim(type), "claiming")
        for eviction in purchase.evict:
            self._lifecycle.interrupt(books.live[eviction.id], "requeue", eviction.reason)

    def _release(self, node: str) -> None:
        hold, status = self._books.hold_on(node), self._books.contact(node).status
        faults = [card.problem for card in status.cards if card.problem] if status else []
        if hold and faults and self._books.config.cloud != "ssh":
            # Left to idle, it would be handed to the next claim.
            self._nodes.enter(hold, "terminating", faults[0])
        elif hold:
            self._nodes.drop(hold, "released", "it has no action")

    def _is_reconnecting(self, hold: Hold) -> bool:
        """Buying waits a moment for a node that may have room once its agent is back."""
        if hold.phase != "held" or (hold.reason == JOINING and not self._nodes.is_head(hold)):
            return False
        contact = self._books.contact(hold.machine or "")
        return not contact.attached and self._books.now() - contact.changed_at < _RECONNECT_SECONDS

    def claim_wishes(self) -> dict[str, ClaimWish]:
        """A missing node's claim is given up, or Ray would buy a replacement for it."""
        return {
            hold.claim: ClaimWish(hold.type, hold.machine if hold.phase == "held" else None)
            for hold in self._books.holds.values()
            if (hold.phase == "held" and hold.key not in self._nodes.missing_since)
            or (hold.phase == "claiming" and hold.type in self._books.config.catalog)
        }

    def agent_wishes(self) -> dict[str, AgentWish]:
        config, wishes = self._books.config, {}
        for hold in self._books.holds.values():
            node = self._node_of(hold) if hold.phase == "held" else None
            if node and node.machine == hold.machine:
                machine = self.machines.get(node.machine)
                type = config.catalog.get(hold.type) or NodeType(hold.type, 0, None)
                agent = AgentConfig(
                    config.cluster,
                    node.machine,
                    type,
                    config.settings,
                    config.cloud == "local",
                    node.ip,
                    machine.public_ip if machine else None,
                )
                wishes[node.machine] = AgentWish(self.claims[hold.claim], agent)
        return wishes

    def for_provider(self) -> MachineOrders:
        def machines(*phases: str) -> list[str]:
            return sorted(h.machine for h in self._books.holds.values() if h.machine and h.phase in phases)

        return MachineOrders(
            machines("held"), machines("terminating"), machines("stopping", "stopped"), machines("claiming")
        )
