"""Runs the two simulations of `rayfleet simulate` on a user's files, and gives their results as JSON."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rayfleet.cli.output import say
from rayfleet.client.platforms import require_launcher
from rayfleet.formats.documents import read_document
from rayfleet.formats.tables import ActionRow, read_actions, read_nodes
from rayfleet.planning.model import Placement, Request
from rayfleet.planning.needs import need_of
from rayfleet.planning.pricing.cost import bill
from rayfleet.planning.simulation import History, Job, Packer, Replay, node_of
from rayfleet.protocol.catalog import NodeType
from rayfleet.specs.settings import FleetSettings

Report = dict[str, Any]


def pack(nodes_file: Path, actions_file: Path, policy: str | None) -> Report:
    """Place the actions in order on the given nodes, where none of them ever ends."""
    listed = read_nodes(nodes_file)
    actions = read_actions(actions_file)
    _say_all([*listed.notes, *actions.notes])
    settings = FleetSettings.parse({"policy": policy})
    nodes = [node_of(row.name, "", row.cpus, row.memory_mib, row.cards) for row in listed.rows]
    packer = Packer(nodes, settings)
    placements = []
    unplaced = []
    asked = 0
    for row in actions.rows:
        if placement := packer.place(_request(row), row.gpu_utilization):
            placements.append(_entry(placement))
            asked += _asked_mib(row, placement)
        else:
            unplaced.append(row.name)
    capacity = sum(card.mib for node in nodes for card in node.cards)
    return {
        "policy": settings.policy,
        "placements": placements,
        "unplaced": unplaced,
        "capacity_mib": capacity,
        "reserved_mib": sum(sum(entry["gpu_memory_mib"]) for entry in placements),
        "allocated_mib": asked,
        "allocated_percent": round(100 * asked / capacity, 3) if capacity else None,
    }


def _asked_mib(row: ActionRow, placement: Placement) -> int:
    """Give the GPU memory that a placed action asked for.

    Under whole-gpu a slice is granted all of its card, which says nothing of how much work fits.
    """
    if not isinstance(row.spec.gpu_memory, int):
        return sum(piece.mib for piece in placement.slices)
    return row.spec.gpu_memory * (1 if row.spec.split else len(placement.slices))


def replay(cluster_file: Path, actions_file: Path, policy: str | None, boot_time: float) -> Report:
    """Play the actions through time, renting the cluster file's node types as the scheduler would."""
    require_launcher("read a cluster file's node types")
    from rayfleet_provider.setup.prepare import catalog_of  # packing has no use for the provider

    actions = read_actions(actions_file, timed=True)
    _say_all(actions.notes)
    document = read_document(cluster_file, cluster=True)
    with document.located():
        catalog = catalog_of(document.data)
        settings = FleetSettings.of(document.data)
    settings = settings.model_copy(update={"policy": policy or settings.policy})
    idle_timeout = 60 * document.data.get("idle_timeout_minutes", 1)
    player = Replay(
        catalog, document.data["max_workers"], settings, boot_time=boot_time, idle_timeout=idle_timeout
    )
    history = player.run(
        [Job(_request(row), row.duration or 0.0, row.gpu_utilization) for row in actions.rows]
    )
    return {
        "policy": settings.policy,
        "placements": [
            _entry(placement) | {"start": history.started[id], "wait": round(history.waits[id], 3)}
            for id, placement in history.placements.items()
            if id not in history.unplaced
        ],
        "unplaced": list(history.unplaced),
        "reasons": history.unplaced,
        **_costs(history, catalog),
        "wait": _waits(history),
        "nodes": [
            {"id": one.node, "type": one.type, "price": one.price, "start": one.start, "end": one.end}
            for one in sorted(history.rentals, key=lambda rental: rental.start)
        ],
        "most_workers": history.most_workers,
        "preemptions": history.preemptions,
    }


def _costs(history: History, catalog: Mapping[str, NodeType]) -> Report:
    costs = bill(history.rentals, history.stays, by="type")
    unpriced = sorted({rental.type for rental in history.rentals if rental.price is None})
    # Files often give no price for the head, which costs the same under every policy.
    priced = costs.total.dollars is not None and all(catalog[type].head for type in unpriced)
    return {
        "cost": round(costs.total.dollars or 0.0, 4) if priced else None,
        "idle_cost": round(costs.idle.dollars or 0.0, 4) if priced else None,
        "unpriced_types": unpriced,
        "node_hours": round(costs.total.node_hours, 4),
    }


def _waits(history: History) -> Report:
    waits = list(history.waits.values()) or [0.0]
    return {
        "mean": round(float(np.mean(waits)), 3),
        "median": round(float(np.median(waits)), 3),
        "p95": round(float(np.percentile(waits, 95)), 3),
        "max": round(max(waits), 3),
    }


def _say_all(notes: Iterable[str]) -> None:
    for note in notes:
        say(note)


def _request(row: ActionRow) -> Request:
    spec = row.spec
    project = spec.project or "default"
    return Request(row.name, need_of(spec), row.submit_at or 0.0, project, spec.priority, spec.preemptible)


def _entry(placement: Placement) -> Report:
    return {
        "action": placement.id,
        "node": placement.node,
        "gpus": [piece.index for piece in placement.slices],
        "gpu_memory_mib": [piece.mib for piece in placement.slices],
    }
