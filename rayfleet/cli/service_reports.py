"""Puts services, and plans to deploy them, into words and tables."""

import click

from rayfleet.cli.output import clean, dollars, print_fields, print_json, print_table, size, state
from rayfleet.cli.wording import field_lines, input_lines
from rayfleet.protocol.service_views import ReplicaView, ServicePlanView, ServiceView
from rayfleet.protocol.views import DryRunView
from rayfleet.specs.units import counted

_CHANGES = {
    "create": "would be created",
    "new version": "would get a new version",
    "settings": "would change its settings and keep its replicas",
    "none": "would not change",
}


def _ready(view: ServiceView) -> str:
    return f"{view['replicas']}/{clean(view['desired'])}"


def summary(view: ServiceView) -> str:
    version = f" version {view['latest_version']}," if view["latest_version"] else ""
    reason = f": {view['reason'].rstrip('.')}" if view["reason"] else ""
    return f"{view['name']}:{version} {view['state']}, {_ready(view)} replicas ready{reason}."


def print_services(views: list[ServiceView]) -> None:
    print_table(("NAME", "STATE", "READY", "VERSION", "USER", "URL", "REASON"), map(_service_row, views))


def _service_row(view: ServiceView) -> tuple[object, ...]:
    reason = view["reason"] or ""
    return (
        view["name"],
        state(view["state"]),
        _ready(view),
        view["version"],
        view["user"],
        view["url"],
        reason,
    )


def print_service(view: ServiceView) -> None:
    newer = view["latest_version"] if view["latest_version"] != view["version"] else None
    guarded = view["auth"] == "token" and view["pool"] is None
    load = None if view["in_flight"] is None else f"{view['in_flight']} in flight, {view['queued']} queued"
    print_fields(
        [
            ("name", view["name"]),
            ("state", state(view["state"])),
            ("reason", view["reason"]),
            ("url", view["url"]),
            ("auth", f"token (rayfleet service show {view['name']} --token)" if guarded else view["auth"]),
            ("version", view["version"]),
            ("newer version" if view["version"] else "first version", newer),
            ("given up", view["failure"] if view["failure"] != view["reason"] else None),
            ("replicas", f"{_ready(view)} ready"),
            ("requests", load),
            ("autoscaling", field_lines(view["spec"].get("autoscaling", {}), ": ")),
            ("inputs", input_lines(view["spec"])),
            ("pool", view["pool"]),
            ("user", view["user"]),
        ]
    )
    if view["instances"]:
        click.echo()
        headers = ("REPLICA", "STATE", "NODE", "GPU MEMORY", "REQUESTS", "REASON")
        print_table(headers, map(_replica_row, view["instances"]))


def _replica_row(replica: ReplicaView) -> tuple[object, ...]:
    gpu_memory = size(sum(card["memory_mib"] for card in replica["gpus"]) or None)
    reason = replica["reason"] or ""
    return replica["id"], state(replica["state"]), replica["node"], gpu_memory, replica["in_flight"], reason


def print_plans(plans: list[ServicePlanView], as_json: bool) -> None:
    import yaml

    if as_json:
        print_json(plans[0] if len(plans) == 1 else plans)
        return
    for plan in plans:
        if plan["placement"] is None:  # it would run on Kubernetes
            click.echo(yaml.safe_dump_all(plan["manifests"], explicit_start=True, sort_keys=False), nl=False)
        else:
            click.echo(f"{plan['name']} {_CHANGES[plan['change']]}.")
            _print_placement(plan["placement"])


def _print_placement(placement: DryRunView) -> None:
    if placement["start_now"]:
        click.echo(f"  {counted(placement['start_now'], 'replica')} would start on nodes that are up.")
    if placement["launches"]:
        nodes = ", ".join(f"{count} {clean(type)}" for type, count in placement["launches"].items())
        click.echo(f"  It would launch {nodes}; cost an hour: {dollars(placement['hourly_cost'])}.")
    for reason in dict.fromkeys(placement["waiting"]):
        click.echo(f"  {clean(reason)}")
