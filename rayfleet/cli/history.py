"""`cost` and `events`."""

import json
import time
from collections.abc import Iterator
from datetime import datetime
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

import click

from rayfleet import Fleet
from rayfleet.cli.options import cluster_option, connect, json_option
from rayfleet.cli.output import clean, dollars, moment, print_json, print_table, say, styled
from rayfleet.cli.selection import cluster_or_history
from rayfleet.cli.wording import shortened
from rayfleet.errors import InvalidInput, NotFound
from rayfleet.planning.pricing.cost import KEPT_WARM, PLAIN_RAY
from rayfleet.protocol.views import ActionView, CostView, EventView
from rayfleet.specs.units import parse_seconds

if TYPE_CHECKING:
    from rayfleet_actors.head.scheduler.views.saved_history import SavedHistory

_MOST_NAMED = 2000


def _since(_: click.Context, __: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    try:
        return datetime.fromisoformat(text.strip()).timestamp()
    except (ValueError, OverflowError):
        try:
            return time.time() - parse_seconds(text)
        except InvalidInput:
            raise click.BadParameter("write a time ago such as 7d, or a date such as 2026-01-31") from None


@click.command()
@click.option("--by", default="action", metavar="action|project|type|label:KEY", help="Default: action.")
@click.option("--since", metavar="DURATION|DATE", callback=_since, help="Such as 7d or 2026-01-31.")
@cluster_option
@json_option
def cost(by: str, since: float | None, cluster: str | None, as_json: bool) -> None:
    """Show where the money went, also after `down`."""
    source = cluster_or_history(cluster)
    view = source.cost(by=by, since=since)
    if as_json:
        print_json(view)
    else:
        named = _costliest(source, view) if by == "action" else []
        _print_cost(view, {action["id"]: shortened(action["name"], 32) for action in named})


def _costliest(source: "Fleet | SavedHistory", view: CostView) -> list[ActionView]:
    """Fetch the actions of the bill's first lines, for their names."""
    if not isinstance(source, Fleet):
        return source.actions(limit=_MOST_NAMED)
    keys = (line["key"] for line in view["lines"][:-1])
    ids = [key for key in keys if key not in (PLAIN_RAY, KEPT_WARM)][:_MOST_NAMED]
    return list(source._session.json("POST", "/v1/wait", {"ids": ids}))  # which answers at once


def _print_cost(view: CostView, names: dict[str, str | None]) -> None:
    total = view["total"]
    whole = view["whole_card_total"]
    rows: list[tuple[object, ...]] = []
    for line in view["lines"]:
        share = f"{line['dollars'] / total:.0%}" if total and line["dollars"] is not None else None
        key = f"{line['key']} {names.get(line['key']) or ''}".rstrip()
        rows.append((key, dollars(line["dollars"]), share, dollars(line["whole_card_dollars"])))
    rows.append(tuple(styled(cell, bold=True) for cell in ("total", dollars(total), "", dollars(whole))))
    print_table((view["by"].upper(), "COST", "SHARE", "WITH WHOLE CARDS"), rows)
    if notes := list(_cost_notes(view)):
        click.echo("\n" + "\n".join(map(clean, notes)))


def _cost_notes(view: CostView) -> Iterator[str]:
    total = view["total"]
    whole = view["whole_card_total"]
    if whole > total * 1.005:
        yield f"Sharing cards saved {dollars(whole - total)} ({1 - total / whole:.0%})."
    if view["hourly_now"]:
        yield f"The nodes that are up cost {dollars(view['hourly_now'])} an hour."
    if view["unpriced_types"]:
        yield f"Left out for want of provider.fleet.prices: {', '.join(view['unpriced_types'])}."


@click.command()
@click.argument("subject", metavar="[ACTION|NODE]", required=False)
@click.option("-f", "--follow", is_flag=True, help="Go on until Ctrl-C.")
@click.option("--after", type=click.IntRange(0), default=0, metavar="NUMBER", help="Begin after this event.")
@click.option("--type", "pattern", default="*", metavar="PATTERN", help="Such as node.state or 'action.*'.")
@cluster_option
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list; with --follow, an event a line.")
def events(
    subject: str | None, follow: bool, after: int, pattern: str, cluster: str | None, as_json: bool
) -> None:
    """Print what happened, in order."""
    fleet = connect(cluster)
    subjects = _ids_meant(fleet, subject) if subject else set()
    chosen = (
        event
        for event in fleet.events(after, follow=follow)
        if fnmatchcase(event["type"], pattern) and (not subject or event["subject"] in subjects)
    )
    if as_json and not follow:
        print_json(list(chosen))
        return
    count = 0
    for event in chosen:
        click.echo(json.dumps(event) if as_json else _line(event))
        count += 1
    if not count:
        say("No event matches. `rayfleet events` prints them all.")


def _ids_meant(fleet: Fleet, subject: str) -> set[str]:
    """Find the ids that a user's word may stand for: itself, and an action's or else nodes'."""
    try:
        return {subject, fleet.action(subject).id}
    except NotFound:
        return {subject, *(node["id"] for node in fleet.nodes() if node["name"] == subject)}


def _line(event: EventView) -> str:
    data = {key: value for key, value in event["data"].items() if value not in (None, event["subject"])}
    words = [str(data.pop("state"))] if "state" in data else []
    words += [_fact(key, value) for key, value in data.items() if not isinstance(value, dict | list)]
    stamp = styled(f"{event['number']:>5}  {moment(event['at'])}", dim=True)
    return f"{stamp}  " + clean(f"{event['type']:13} {event['subject']}  {' '.join(words)}")


def _fact(key: str, value: object) -> str:
    if isinstance(value, float):
        value = round(value, 3)
    if " " in str(value):
        value = json.dumps(value, ensure_ascii=False)
    return f"{key}={value}"
