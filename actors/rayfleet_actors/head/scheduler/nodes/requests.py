"""What users ask of nodes: add, stop, restart, drain and delete.

A request is checked before its transaction begins, so that a refusal has nothing to roll back.
"""

from collections import Counter
from dataclasses import replace

from rayfleet.errors import Conflict, InvalidInput, NotFound
from rayfleet.protocol.spending import allowance
from rayfleet.specs.action_types import check_id
from rayfleet.specs.fields import suggestion
from rayfleet_actors.head.scheduler.books import Books
from rayfleet_actors.head.scheduler.nodes import standing
from rayfleet_actors.head.scheduler.nodes.owner import Nodes
from rayfleet_actors.head.scheduler.nodes.sightings import Sightings
from rayfleet_actors.head.store.node_records import Leaving, NodeRecord

_OPERATIONS: tuple[Leaving, ...] = ("stop", "restart", "drain", "delete")
_RAISE_THE_LIMIT = "Delete a node, or raise it in the cluster file."
_IS_THE_HEAD = "That is the head. `rayfleet up` restarts it, and `rayfleet down` ends it."


class NodeRequests:
    def __init__(self, books: Books, nodes: Nodes, seen: Sightings) -> None:
        self._books = books
        self._config = books.config
        self._nodes = nodes
        self._seen = seen

    def check_addition(
        self, type: str, name: str | None, keep_for: float | None, idle: float | None
    ) -> NodeRecord:
        """Check a request for a node, and give the draft of its record."""
        self._check_type(type)
        if name is not None:
            self._check_name(name)
        self._check_limits(type)
        draft = self._nodes.draft(type)
        keep_until = None if keep_for is None else self._books.clock.before_step() + keep_for
        return replace(draft, name=name or draft.key, kept=True, keep_until=keep_until, keep_idle=idle)

    def _check_type(self, type: str) -> None:
        usable = [name for name, offer in self._config.catalog.items() if offer.claimable and not offer.head]
        if type not in usable:
            hint = suggestion(type, usable) if usable else "the cluster file has none"
            raise InvalidInput(f"{type[:100]!r} is not a worker type that the fleet can use; {hint}")

    def _check_name(self, name: str) -> None:
        check_id(name)
        if name in self._config.catalog or any(name in (node.name, node.machine) for node in self._nodes):
            raise Conflict(f"The name {name!r} is taken by a node or a node type; choose another.")

    def _check_limits(self, type: str) -> None:
        config = self._config
        workers = [
            node.type
            for node in self._nodes
            if node.phase not in ("stopped", "terminating") and not standing.is_head(config, node)
        ]
        workers += self._billed_outside()
        most_of_type = config.catalog[type].max_workers
        if workers.count(type) >= most_of_type:
            raise Conflict(f"Type {type!r} is at its max_workers of {most_of_type}. {_RAISE_THE_LIMIT}")
        if len(workers) >= config.max_workers:
            raise Conflict(f"The cluster is at its max_workers of {config.max_workers}. {_RAISE_THE_LIMIT}")
        cap = config.settings.max_hourly_cost
        if refusal := allowance(config.catalog, cap, Counter(workers), type, 1).refusal:
            raise Conflict(refusal)

    def _billed_outside(self) -> list[str]:
        """List the type of each running worker that is not the fleet's, and that no claim could take."""
        busy = {node.machine for node in self._seen.ray_nodes.values() if node.alive and node.in_use}
        workers = (machine for machine in self._seen.machines.values() if not machine.head)
        return [machine.type for machine in workers if machine.id in busy and not self._nodes.on(machine.id)]

    def check_operation(self, operation: str, reference: str, force: bool = False) -> NodeRecord:
        """Check an operation, and give its node: a draft, if the machine is not the fleet's."""
        if operation not in _OPERATIONS:
            hint = suggestion(operation, [*_OPERATIONS])
            raise InvalidInput(f"{operation[:40]!r} is not an operation on nodes; {hint}")
        if force and operation != "delete":
            raise InvalidInput(f"Only `delete` can be forced, and not `{operation}`.")
        named = (node for node in self._nodes if reference in (node.machine, node.name, node.key))
        node = next(named, None) or self._unclaimed(operation, reference)
        if standing.is_head(self._config, node):
            raise InvalidInput(_IS_THE_HEAD)
        if operation != "delete":
            self._check_node_allows(operation, node, reference)
        return node

    def _unclaimed(self, operation: str, reference: str) -> NodeRecord:
        machine = self._seen.machines.get(reference)
        if machine is None:
            raise NotFound(f"There is no node {reference[:100]!r}. `rayfleet nodes` lists them.")
        draft = replace(self._nodes.draft(machine.type), machine=machine.id, leaving="delete")
        if machine.head:
            raise InvalidInput(_IS_THE_HEAD)
        if operation != "delete":
            raise Conflict(f"Node {reference} is not claimed by the fleet, so it can only be deleted.")
        return draft

    def _check_node_allows(self, operation: str, node: NodeRecord, reference: str) -> None:
        offer = self._config.catalog.get(node.type)
        can_stop = self._config.cloud != "ssh" and offer is not None and not offer.spot
        if operation != "drain" and not can_stop:
            raise InvalidInput(
                "Spot machines and your own machines are never stopped; drain or delete the node."
            )
        if node.phase == "terminating" or node.leaving == "delete":
            raise Conflict(f"Node {reference} is being deleted.")
        if node.phase == "claiming":
            raise Conflict(f"Node {reference} is still starting; wait for it, or delete it.")
        if node.phase == "stopped" and operation == "restart":
            self._check_limits(node.type)

    def operate(self, node: NodeRecord, operation: Leaving, force: bool = False) -> None:
        """Carry out an operation that `check_operation` has passed."""
        if self._nodes.get(node.key) is None:
            self._nodes.add(node, "deleted_outright")
        elif node.in_service and force:
            self._nodes.delete_by_force(node)
        elif node.in_service:
            self._nodes.drain(node, then=operation)
        elif operation in ("stop", "restart"):
            self._nodes.change_plan(node, then=operation)
        elif operation == "delete" and node.machine is None:
            self._nodes.move(node, "claim_deleted")
        elif operation == "delete" and node.phase != "terminating":
            self._nodes.delete(node)
