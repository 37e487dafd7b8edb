"""`rayfleet simulate`: the scheduler's own planning, with no cluster."""

from pathlib import Path
from typing import Any

import click

from rayfleet.cli.options import DURATION, json_option
from rayfleet.cli.output import clean, dollars, duration, print_fields, print_json, print_table, size
from rayfleet.errors import InvalidInput

_POLICIES = ("least-waste", "best-fit", "spread", "whole-gpu")
_BOOT_TIME = 90.0
_MOST_ROWS_SHOWN = 40
_MOST_UNPLACED_SHOWN = 5
_FILE = click.Path(path_type=Path)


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
    from rayfleet.cli.simulations import pack, replay

    if nodes is not None and cluster is None and nodes.suffix.lower() in (".yaml", ".yml", ".json"):
        cluster = nodes
        nodes = None
    if nodes is not None and cluster is None:
        if boot_time is not None:
            raise InvalidInput("--boot-time applies to a replay; give --cluster FILE instead of --nodes.")
        report = pack(nodes, actions, policy)
    elif cluster is not None and nodes is None:
        report = replay(cluster, actions, policy, _BOOT_TIME if boot_time is None else boot_time)
    else:
        raise InvalidInput(
            "Give either --nodes nodes.csv, or --cluster cluster.yaml to replay renting nodes."
        )
    if as_json:
        print_json(report)
    else:
        _print(report)


def _print(report: dict[str, Any]) -> None:
    placements = report["placements"]
    if 0 < len(placements) <= _MOST_ROWS_SHOWN:
        rows = ((one["action"], one["node"], ",".join(map(str, one["gpus"])) or None) for one in placements)
        print_table(("ACTION", "NODE", "CARDS"), rows)
        click.echo()
    fields: list[tuple[str, object]] = [
        ("policy", report["policy"]),
        ("placed", f"{len(placements):,} of {len(placements) + len(report['unplaced']):,}"),
        ("unplaced", _unplaced_lines(report["unplaced"], report.get("reasons", {}))),
    ]
    if report.get("capacity_mib"):
        amounts = f"{size(report['allocated_mib'])} of {size(report['capacity_mib'])}"
        fields.append(("GPU memory", f"{amounts} allocated ({report['allocated_percent']:.1f}%)"))
    if "cost" in report:
        fields += _replay_fields(report)
    print_fields(fields)


def _unplaced_lines(names: list[str], reasons: dict[str, str]) -> list[str]:
    shown = names[:_MOST_UNPLACED_SHOWN]
    lines = [f"{clean(name)}: {reasons[name]}" if name in reasons else name for name in shown]
    if len(names) > len(shown):
        lines.append(f"and {len(names) - len(shown):,} more")
    return lines


def _replay_fields(report: dict[str, Any]) -> list[tuple[str, object]]:
    idle = "" if report["cost"] is None else f", of which {dollars(report['idle_cost'])} idle"
    return [
        ("cost", dollars(report["cost"]) + idle),
        ("without a price", ", ".join(report["unpriced_types"])),
        ("nodes", f"{report['node_hours']:,.1f} node-hours; workers at once: {report['most_workers']:,}"),
        ("wait", ", ".join(f"{name} {duration(seconds)}" for name, seconds in report["wait"].items())),
        ("preemptions", report["preemptions"] or None),
    ]
