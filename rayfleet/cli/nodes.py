"""`nodes` and its operations."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress

import click

import rayfleet
from rayfleet.cli import watch as watching
from rayfleet.cli.bars import bar, legend
from rayfleet.cli.options import DURATION, cluster_option, confirm, connect, json_option, yes_option
from rayfleet.cli.output import (
    clean,
    counted,
    dollars,
    duration,
    json_text,
    print_json,
    print_table,
    say,
    size,
    state,
    styled,
    table,
)
from rayfleet.cli.wording import shortened
from rayfleet.errors import FleetError
from rayfleet.protocol.views import CardView, NodeTypeView, NodeView
from rayfleet.protocol.wire import NodeOperation

_MOST_HOLDERS = 4


@click.group(invoke_without_command=True)
@watching.watch_option
@cluster_option
@json_option
@click.pass_context
def nodes(context: click.Context, watch: bool, cluster: str | None, as_json: bool) -> None:
    """List the nodes, with each card as a bar of its slices."""
    if context.invoked_subcommand is None:
        fleet = connect(cluster)
        watching.show(lambda: (json_text if as_json else _report)(fleet.nodes()), watch=watch)
    elif watch or as_json:
        context.fail(
            f"--watch and --json are not for `nodes` here; put flags after {context.invoked_subcommand}."
        )


def _report(views: Sequence[NodeView]) -> str:
    header, *rows = table(
        ("NODE", "TYPE", "STATE", "ACTIONS", "CPUS", "MEMORY", "$/HOUR", "UP", "NOTE"), map(_row, views)
    ).split("\n")
    cards = [card for view in views for card in view["gpus"]]
    width = max((len(_card_name(card)) for card in cards), default=0)
    lines = [header]
    for view, row in zip(views, rows, strict=True):
        lines += [row, *(_card_line(card, width) for card in view["gpus"])]
    lines += ["", _totals(views)]
    return "\n".join([*lines, legend()] if cards else lines)


def _row(view: NodeView) -> tuple[object, ...]:
    cpus = None if view["cpus"] is None else f"{view['reserved_cpus']:g}/{view['cpus']:g}"
    memory = (
        view["memory_mib"] and f"{round(view['reserved_memory_mib'] / 1024, 1):g}/{size(view['memory_mib'])}"
    )
    price = None if view["price"] is None else dollars(view["price"]).removeprefix("$")
    up = duration(view["since"] and time.time() - view["since"])
    name = f"{view['name']} ({view['id']})" if view["name"] not in (None, view["id"]) else view["id"]
    return (
        name,
        view["type"],
        state(view["state"]),
        view["actions"],
        cpus,
        memory,
        price,
        up,
        ", ".join(_notes(view)),
    )


def _notes(view: NodeView) -> Iterator[str]:
    if view["head"]:
        yield "head"
    if view["spot"]:
        yield "spot"
    if view["keep_until"] and view["keep_until"] > time.time():
        yield f"kept for {duration(view['keep_until'] - time.time())}"
    if view["reason"]:
        yield view["reason"]


def _card_name(card: CardView) -> str:
    unmarked = card["simulated"] and "simulated" not in card["model"].lower()
    return clean(f"{card['index']} {card['model']}{' (simulated)' if unmarked else ''}")


def _card_line(card: CardView, width: int) -> str:
    name = f"  {_card_name(card):{width}}"
    if card["problem"]:
        return f"{name}  {styled(card['problem'], 'red')}"
    holders = [f"{shortened(s['name'], 20) or s['action']} {size(s['reserved_mib'])}" for s in card["slices"]]
    if len(holders) > _MOST_HOLDERS:
        holders[_MOST_HOLDERS - 1 :] = [f"{len(holders) - _MOST_HOLDERS + 1} more"]
    figures = f"{round(card['reserved_mib'] / 1024, 1):g}/{size(card['total_mib'])}"
    used = "" if card["used_mib"] is None else f", {size(card['used_mib'])} used"
    return f"{name}  {bar(card)}  {figures}{used}" + (
        f"  {styled(', '.join(holders), dim=True)}" if holders else ""
    )


def _totals(views: Sequence[NodeView]) -> str:
    up = [view for view in views if view["state"] != "stopped"]
    parts = [
        counted(len(up), "node") + (f" and {len(views) - len(up)} stopped" if len(up) < len(views) else "")
    ]
    cards = [card for view in up for card in view["gpus"]]
    if cards:
        reserved, total = sum(c["reserved_mib"] for c in cards), sum(c["total_mib"] for c in cards)
        parts.append(f"{size(reserved)} of {size(total)} reserved on {counted(len(cards), 'card')}")
    prices = [view["price"] for view in up]
    if known := [price for price in prices if price is not None]:
        unknown = f" (plus {counted(prices.count(None), 'node')} of unknown price)" if None in prices else ""
        parts.append(f"{dollars(sum(known))} an hour{unknown}")
    return ", ".join(parts)


@nodes.command()
@cluster_option
@json_option
def types(cluster: str | None, as_json: bool) -> None:
    """List the node types, with cards, price and availability."""
    views = connect(cluster).node_types()
    if as_json:
        print_json(views)
    else:
        print_table(
            ("TYPE", "CARDS", "CPUS", "MEMORY", "$/HOUR", "NODES", "AVAILABLE"), map(_type_row, views)
        )


def _type_row(view: NodeTypeView) -> tuple[object, ...]:
    offers = Counter(
        f"{card['model']} {size(card['memory_mib'])}".removesuffix(" -") for card in view["gpus"]
    )
    cards = ", ".join(f"{count} x {offer}" for offer, count in offers.items())
    if cards and view["simulated"] and "simulated" not in cards.lower():
        cards += " (simulated)"
    available = "head" if view["head"] else "yes" if view["available"] else f"no: {view['reason']}"
    return (
        *(view["name"] + (" (spot)" if view["spot"] else ""), cards or None, f"{view['cpus']:g}"),
        *(size(view["memory_mib"]), dollars(view["price"]).removeprefix("$")),
        *(view["nodes"] if view["head"] else f"{view['nodes']}/{view['max_workers']}", available),
    )


@nodes.command()
@click.argument("type")
@click.option("--name", metavar="NAME", help="A name, for --node and for these commands.")
@click.option("--for", "keep_for", type=DURATION, help="Keep it for this long, such as 8h.")
@click.option("--idle", type=DURATION, help="Keep it until it has idled for this long.")
@cluster_option
@json_option
def add(
    type: str,
    name: str | None,
    keep_for: float | None,
    idle: float | None,
    cluster: str | None,
    as_json: bool,
) -> None:
    """Rent a machine of a type, and print its name."""
    name = connect(cluster).add_node(type, name=name, keep_for=keep_for, idle=idle)
    if as_json:
        print_json({"name": name})
    else:
        click.echo(name)
    say("It is on its way. Watch it with: rayfleet nodes --watch")


def _complete_node(context: click.Context, _: click.Parameter, begun: str) -> list[str]:
    with suppress(FleetError), rayfleet.connect(context.params.get("cluster"), timeout=0) as fleet:
        return [name for view in fleet.nodes() if (name := view["name"] or view["id"]).startswith(begun)]
    return []


def _add_operation(operation: NodeOperation, doing: str, text: str) -> None:
    @nodes.command(operation, help=text)
    @click.argument("names", metavar="NODE...", nargs=-1, required=True, shell_complete=_complete_node)
    @yes_option
    @cluster_option
    def operate(names: Sequence[str], yes: bool, cluster: str | None) -> None:
        fleet = connect(cluster)
        busy = sum(view["actions"] for view in fleet.nodes() if view["id"] in names or view["name"] in names)
        if busy and operation != "drain":
            confirm(f"This interrupts {counted(busy, 'action')}. Go ahead?", yes=yes)
        for name in names:
            fleet.operate_node(operation, name)
            say(f"{doing} {name}.")


_add_operation("stop", "Stopping", "Stop machines, keeping their disks.")
_add_operation("restart", "Restarting", "Restart machines, or start stopped ones.")
_add_operation("drain", "Draining", "Place nothing more on nodes, and requeue their actions.")
_add_operation("delete", "Deleting", "Give machines back to the cloud.")
