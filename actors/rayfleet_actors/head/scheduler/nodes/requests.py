"""What users ask of nodes: add, stop, restart, drain and delete."""

from rayfleet.errors import Conflict, InvalidInput, NotFound
from rayfleet.specs.action import check_id
from rayfleet.specs.fields import suggestion
from rayfleet_actors.head.scheduler.books import Books
from rayfleet_actors.head.scheduler.nodes.lifecycle import Nodes
from rayfleet_actors.head.scheduler.nodes.supply import Supply
from rayfleet_actors.head.store.records import Hold, Leaving

_DOING: dict[Leaving, str] = {
    "stop": "being stopped",
    "restart": "being restarted",
    "drain": "drained",
    "delete": "being deleted",
}


def new_hold(
    books: Books, nodes: Nodes, type: str, name: str | None, keep_for: float | None, idle: float | None
) -> Hold:
    """Checked, but not yet stored."""
    offers = {key: offer for key, offer in books.config.catalog.items() if offer.claimable and not offer.head}
    if type not in offers:
        hint = suggestion(type, list(offers)) if offers else "the cluster file has none"
        raise InvalidInput(f"{type[:100]!r} is not a worker type that the fleet can use; {hint}")
    taken = {*books.config.catalog, *(text for h in books.holds.values() for text in (h.name, h.machine))}
    if name is not None and check_id(name) in taken:
        raise Conflict(f"The name {name!r} is taken by a node or a node type; choose another.")
    _check_room(books, nodes, type)
    hold = nodes.claim(type)
    hold.name, hold.kept, hold.keep_idle = name or hold.key, True, idle
    hold.keep_until = None if keep_for is None else books.now() + keep_for
    return hold


def _check_room(books: Books, nodes: Nodes, type: str) -> None:
    config = books.config
    running = [hold for hold in books.holds.values() if hold.phase not in ("stopped", "terminating")]
    workers = [hold for hold in running if not nodes.is_head(hold)]
    fix = "Delete a node, or raise it in the cluster file."
    if sum(hold.type == type for hold in workers) >= (limit := config.catalog[type].max_workers):
        raise Conflict(f"Type {type!r} is at its max_workers of {limit}. {fix}")
    if len(workers) >= config.max_workers:
        raise Conflict(f"The cluster is at its max_workers of {config.max_workers}. {fix}")
    types = [type, *(hold.type for hold in workers), *(t.name for t in config.catalog.values() if t.head)]
    hourly = sum(offer.price or 0 for name in types if (offer := config.catalog.get(name)))
    if (cap := config.settings.max_hourly_cost) is not None and hourly > cap:
        raise Conflict(f"That would cost ${hourly:.2f} an hour, over max_hourly_cost of ${cap:.2f}. {fix}")


def checked_target(books: Books, nodes: Nodes, supply: Supply, operation: str, reference: str) -> Hold:
    if operation not in _DOING:
        raise InvalidInput(
            f"{operation[:40]!r} is not an operation on nodes; {suggestion(operation, [*_DOING])}"
        )
    hold = next((h for h in books.holds.values() if reference in (h.machine, h.name, h.key)), None)
    if hold is None:
        machine = supply.machines.get(reference)
        if machine is None:
            raise NotFound(f"There is no node {reference[:100]!r}. `rayfleet nodes` lists them.")
        hold = nodes.claim(machine.type)
        hold.machine, hold.phase = machine.id, "stopped"
        if not machine.head and operation != "delete":
            raise Conflict(f"Node {reference} is not held by the fleet, so it can only be deleted.")
    if nodes.is_head(hold):
        raise InvalidInput("That is the head. `rayfleet up` restarts it, and `rayfleet down` ends it.")
    if operation == "delete":
        return hold
    offer = books.config.catalog.get(hold.type)
    if operation != "drain" and (books.config.cloud == "ssh" or offer is None or offer.spot):
        raise InvalidInput("Spot machines and your own machines are never stopped; drain or delete the node.")
    if hold.phase == "terminating" or hold.leaving == "delete":
        raise Conflict(f"Node {reference} is being deleted.")
    if hold.phase == "claiming":
        raise Conflict(f"Node {reference} is still starting; wait for it, or delete it.")
    if hold.phase == "stopped" and operation == "restart":
        _check_room(books, nodes, hold.type)
    return hold


def operate(nodes: Nodes, hold: Hold, operation: Leaving) -> None:
    reason = _DOING[operation]
    if hold.phase == "held":
        nodes.empty(hold, operation, reason)
    elif operation == "delete" and hold.machine is None:
        nodes.drop(hold, "withdrawn", "deleted on request")
    elif operation == "delete" and hold.phase != "terminating":
        hold.leaving = operation
        nodes.enter(hold, "terminating", reason)
    elif operation in ("stop", "restart"):
        hold.leaving = operation
        nodes.update(hold)
