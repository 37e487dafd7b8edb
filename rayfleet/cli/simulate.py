"""`rayfleet simulate`: the scheduler's own planning, with no cluster."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from rayfleet.cli.options import DURATION, json_option
from rayfleet.cli.output import clean, dollars, duration, print_fields, print_json, print_table, say, size
from rayfleet.errors import InvalidInput

if TYPE_CHECKING:
    from rayfleet.formats.tables import ActionRow
    from rayfleet.planning.model import Placement, Request

_POLICIES = ("least-waste", "best-fit", "spread", "whole-gpu")
_BOOT_TIME = 90.0
_MOST_ROWS_SHOWN = 40
_FILE = click.Path(path_type=Path)

Report = dict[str, Any]


@click.command()
@click.option("--actions", type=_FILE, required=True, help="CSV: name,cpus,memory,gpus,gpu_memory,gpu_model.")
@click.option("--nodes", type=_FILE, help="CSV of nodes, with the same columns; or a cluster file.")
@click.option(
    "-c",
    "--cluster",
    type=_FILE,
    help="A cluster file, to replay renting nodes. The actions then need submit_at and duration.",
)
@click.option(
    "--policy",
    type=click.Choice(_POLICIES, case_sensitive=False),
    help="Default: the cluster file's, else least-waste.",
)
@click.option(
    "--boot-time", type=DURATION, help="In a replay, from launching a node to using it. Default: 90s."
)
@json_option
def simulate(
    actions: Path,
    nodes: Path | None,
    cluster: Path | None,
    policy: str | None,
    boot_time: float | None,
    as_json: bool,
) -> None:
    """Try the placement and purchase of actions with no cluster."""
    if nodes is not None and cluster is None and nodes.suffix.lower() in (".yaml", ".yml", ".json"):
        nodes, cluster = None, nodes
    if nodes is not None and cluster is None:
        if boot_time is not None:
            raise InvalidInput("--boot-time applies to a replay; give --cluster FILE instead of --nodes.")
        report = _pack(nodes, actions, policy)
    elif cluster is not None and nodes is None:
        report = _replay(cluster, actions, policy, _BOOT_TIME if boot_time is None else boot_time)
    else:
        raise InvalidInput(
            "Give either --nodes nodes.csv, or --cluster cluster.yaml to replay renting nodes."
        )
    if as_json:
        print_json(report)
    else:
        _print(report)


def _pack(nodes_file: Path, actions_file: Path, policy: str | None) -> Report:
    from rayfleet.formats.tables import read_actions, read_nodes
    from rayfleet.planning.simulation import Packer, node_of
    from rayfleet.specs.settings import FleetSettings

    listed, actions = read_nodes(nodes_file), read_actions(actions_file)
    _say_all([*listed.notes, *actions.notes])
    settings = FleetSettings.parse({"policy": policy})
    nodes = [node_of(row.name, "", row.cpus, row.memory_mib, row.cards) for row in listed.rows]
    packer = Packer(nodes, settings)
    placed = {row.name: packer.place(_request(row)) for row in actions.rows}
    placements = [_entry(placement) for placement in placed.values() if placement]
    capacity = sum(card.mib for node in nodes for card in node.cards)
    granted = sum(sum(entry["gpu_memory_mib"]) for entry in placements)
    # Under whole-gpu a slice is granted all of its card, which says nothing of how much work fits.
    asked = sum(
        row.spec.gpu_memory * (1 if row.spec.split else len(placement.slices))
        if isinstance(row.spec.gpu_memory, int)
        else sum(piece.mib for piece in placement.slices)
        for row in actions.rows
        if (placement := placed[row.name])
    )
    return {
        "policy": settings.policy,
        "placements": placements,
        "unplaced": [name for name, placement in placed.items() if placement is None],
        "capacity_mib": capacity,
        "reserved_mib": granted,
        "allocated_mib": asked,
        "allocated_percent": round(100 * asked / capacity, 3) if capacity else None,
    }


def _replay(cluster_file: Path, actions_file: Path, policy: str | None, boot_time: float) -> Report:
    import numpy as np

    from rayfleet.formats.documents import read_document
    from rayfleet.formats.tables import read_actions
    from rayfleet.planning.pricing.cost import bill
    from rayfleet.planning.simulation import Job, Replay
    from rayfleet.specs.settings import FleetSettings
    from rayfleet_provider.setup.prepare import catalog_of

    actions = read_actions(actions_file, timed=True)
    _say_all(actions.notes)
    document = read_document(cluster_file, cluster=True)
    with document.located():
        catalog, settings = catalog_of(document.data), FleetSettings.of(document.data)
    settings = settings.model_copy(update={"policy": policy or settings.policy})
    idle_timeout = 60 * document.data.get("idle_timeout_minutes", 1)
    replay = Replay(
        catalog, document.data["max_workers"], settings, boot_time=boot_time, idle_timeout=idle_timeout
    )
    history = replay.run([Job(_request(row), row.duration or 0.0) for row in actions.rows])
    costs, waits = bill(history.rentals, history.stays, by="type"), list(history.waits.values()) or [0.0]
    unpriced = sorted({rental.type for rental in history.rentals if rental.price is None})
    # Files often give no price for the head, which costs the same under every policy.
    priced = costs.total.dollars is not None and all(catalog[type].head for type in unpriced)
    return {
        "policy": settings.policy,
        "placements": [
            _entry(placement) | {"start": history.started[id], "wait": round(history.waits[id], 3)}
            for id, placement in history.placements.items()
            if id not in history.unplaced
        ],
        "unplaced": list(history.unplaced),
        "reasons": history.unplaced,
        "cost": round(costs.total.dollars or 0.0, 4) if priced else None,
        "idle_cost": round(costs.idle.dollars or 0.0, 4) if priced else None,
        "unpriced_types": unpriced,
        "node_hours": round(costs.total.node_hours, 4),
        "wait": {
            "mean": round(float(np.mean(waits)), 3),
            "median": round(float(np.median(waits)), 3),
            "p95": round(float(np.percentile(waits, 95)), 3),
            "max": round(max(waits), 3),
        },
        "nodes": [
            {"id": one.node, "type": one.type, "price": one.price, "start": one.start, "end": one.end}
            for one in sorted(history.rentals, key=lambda rental: rental.start)
        ],
        "most_workers": history.most_workers,
        "preemptions": history.preemptions,
    }


def _say_all(notes: Iterable[str]) -> None:
    for note in notes:
        say(note)


def _request(row: "ActionRow") -> "Request":
    from rayfleet.planning.model import Request
    from rayfleet.planning.needs import need_of

    spec = row.spec
    project = spec.project or "default"
    return Request(row.name, need_of(spec), row.submit_at or 0.0, project, spec.priority, spec.preemptible)


def _entry(placement: "Placement") -> Report:
    return {
        "action": placement.id,
        "node": placement.node,
        "gpus": [piece.index for piece in placement.slices],
        "gpu_memory_mib": [piece.mib for piece in placement.slices],
    }


def _print(report: Report) -> None:
    placements, unplaced = report["placements"], report["unplaced"]
    if 0 < len(placements) <= _MOST_ROWS_SHOWN:
        rows = ((one["action"], one["node"], ",".join(map(str, one["gpus"])) or None) for one in placements)
        print_table(("ACTION", "NODE", "CARDS"), rows)
        click.echo()
    reasons = report.get("reasons", {})
    left = [f"{clean(name)}: {reasons[name]}" if name in reasons else name for name in unplaced[:5]]
    fields = [
        ("policy", report["policy"]),
        ("placed", f"{len(placements):,} of {len(placements) + len(unplaced):,}"),
        ("unplaced", left + [f"and {len(unplaced) - len(left):,} more"] * (len(unplaced) > len(left))),
    ]
    if report.get("capacity_mib"):
        amounts = f"{size(report['allocated_mib'])} of {size(report['capacity_mib'])}"
        fields.append(("GPU memory", f"{amounts} allocated ({report['allocated_percent']:.1f}%)"))
    if "cost" in report:
        idle = "" if report["cost"] is None else f", of which {dollars(report['idle_cost'])} idle"
        fields += [
            ("cost", dollars(report["cost"]) + idle),
            ("without a price", ", ".join(report["unpriced_types"])),
            ("nodes", f"{report['node_hours']:,.1f} node-hours; workers at once: {report['most_workers']:,}"),
            ("wait", ", ".join(f"{name} {duration(seconds)}" for name, seconds in report["wait"].items())),
            ("preemptions", report["preemptions"] or None),
        ]
    print_fields(fields)
