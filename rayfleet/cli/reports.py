"""`ps`, `show` and `why`."""

from collections.abc import Iterator, Sequence
from typing import Any

import click

from rayfleet.cli import watch as watching
from rayfleet.cli.options import cluster_option, connect, json_option
from rayfleet.cli.output import (
    clean_lines,
    dollars,
    duration,
    json_text,
    moment,
    print_fields,
    print_json,
    say,
    size,
    state,
)
from rayfleet.cli.parts import belonging_of, part_line
from rayfleet.cli.selection import cluster_or_history, one_action, select, several_actions, view_of
from rayfleet.cli.wording import (
    action_table,
    age_of,
    command_of,
    extent_of,
    field_lines,
    field_value,
    gpu_of,
    input_lines,
    loss_of,
    progress_of,
    seconds_of,
    unsaved_of,
)
from rayfleet.protocol.views import ENDED_STATES, LIVE_STATES, ActionView, AttemptView


@click.command()
@several_actions
@click.option("-a", "--all", "every", is_flag=True, help="Ended actions too, even of a cluster that is down.")
@click.option("--project", metavar="NAME", help="Those of this project.")
@click.option("-q", "--quiet", is_flag=True, help="Print only the ids.")
@watching.watch_option
@cluster_option
@json_option
def ps(
    ids: Sequence[str],
    labels: dict[str, str],
    states: Sequence[str],
    every: bool,
    project: str | None,
    quiet: bool,
    watch: bool,
    cluster: str | None,
    as_json: bool,
) -> None:
    """List the live actions."""

    def report(views: list[ActionView]) -> str:
        views = [view for view in views if project is None or view["project"] == project]
        if as_json:
            return json_text(views)
        if quiet:
            return "\n".join(view["id"] for view in views)
        if not views and not watch and not (every or states or ids):
            which = "No live action matches" if labels or project else "No action is live"
            say(f"{which}. `rayfleet ps -a` lists the ended ones too.")
        return action_table(views)

    source = cluster_or_history(cluster) if every and not watch else connect(cluster)
    usual = () if every else LIVE_STATES
    watching.show(lambda: report(select(source, ids, labels, states, usual, with_parts=True)), watch=watch)


@click.command()
@one_action
@cluster_option
@json_option
def show(id: str, cluster: str | None, as_json: bool) -> None:
    """Show all about one action, also after `down`."""
    view = view_of(cluster_or_history(cluster), id)
    if as_json:
        print_json(view)
    else:
        print_fields([*_standing(view), *_use(view), *_data(view), *_history(view), *_request(view)])


@click.command()
@one_action
@cluster_option
@json_option
def why(id: str, cluster: str | None, as_json: bool) -> None:
    """Say what an action waits for, or why it ended.

    If it has failed, the end of its log follows.
    """
    action = connect(cluster).action(id)
    if as_json:
        sentence, log = action._why()
        view = action.view
        standing = {"id": action.id, "state": view["state"], "reason_code": view["reason_code"]}
        print_json(standing | {"why": sentence, "log": log})
    else:
        click.echo(clean_lines(action.why()))


_Fields = Iterator[tuple[str, object]]


def _standing(view: ActionView) -> _Fields:
    simulated = ", simulated" if view["simulated"] else ""
    cards = [
        f"{size(piece['memory_mib'])} of card {piece['index']} ({piece['uuid']}{simulated})"
        for piece in view["gpus"]
    ]
    yield "id", view["id"]
    yield "name", view["name"]
    yield "part", belonging_of(view)
    yield "state", state(view["state"])
    yield "reason", view["reason"]
    yield "reason code", view["reason_code"]
    yield "exit code", view["exit_code"]
    if view["healthy"] is not None:
        yield "health", "passing" if view["healthy"] else "failing"
    yield "progress", progress_of(view)
    yield "script" if view["spec"].get("script") else "command", (command_of(view) or "").splitlines()
    yield "node", view["node"]
    if cards or view["spec"].get("gpu_memory") or view["spec"].get("gpus"):
        yield "gpu", cards or f"{gpu_of(view)} asked for"
    yield "gpu limit", view["gpu_limit"]
    yield "container", view["container"]
    yield "ports", [f"{port['port']} at {port['address']}" for port in view["ports"]]
    if slowed := view["slowed"]:
        yield "slowed", [slowed["sentence"], slowed["advice"]]
    yield "notice", view["notices"]
    yield "advice", view["advice"]


def _use(view: ActionView) -> _Fields:
    now: dict[str, Any] = {} if view["state"] in ENDED_STATES else dict(view["usage"])
    peak: dict[str, Any] = dict(view["peak"])
    whose = now.get("gpu_utilization_of") or peak.get("gpu_utilization_of")
    for title, key, spell in (
        ("gpu memory", "gpu_memory_mib", size),
        ("card busy" if whose == "card" else "gpu busy", "gpu_utilization", "{:.0f}%".format),
        ("memory used", "memory_mib", size),
        ("cpus used", "cpus", "{:.2f}".format),
    ):
        readings = (("now", now.get(key)), ("at peak", peak.get(key)))
        yield title, ", ".join(f"{spell(value)} {when}" for when, value in readings if value is not None)
    yield "ranks" if view["role"] else "workers", list(map(part_line, view["parts"]))
    yield "cost", dollars(view["cost"]) if view["attempts"] else None


def _data(view: ActionView) -> _Fields:
    yield "inputs", input_lines(view["spec"])
    if saved := view["saved"]:
        whose = f"by attempt {saved['attempt']}" if saved["attempt"] else "by the action that it resumes from"
        unasked = ["these are the files that it made, as it kept no outputs"] if saved["unasked"] else []
        yield "saved", [f"{extent_of(saved)}, {age_of(saved)}, {whose}", *unasked]
    yield "fetch with", f"rayfleet get {view['id']} FOLDER" if view["has_outputs"] else None
    if unsaved := unsaved_of(view):
        ways_out = f"make room with `rayfleet rm`, or run: rayfleet stop --discard-outputs {view['id']}"
        yield "unsaved", [unsaved, ways_out]
    losses = ((each["attempt"], each["lost"]) for each in view["attempts"])
    yield "lost", [f"attempt {number}: {loss_of(lost)}" for number, lost in losses if lost]


def _history(view: ActionView) -> _Fields:
    yield "submitted", moment(view["submitted_at"]) + (f" by {view['user']}" if view["user"] else "")
    if view["started_at"]:
        yield "started", f"{moment(view['started_at'])}, for {duration(seconds_of(view))}"
    yield "ended", moment(view["ended_at"]) if view["ended_at"] else None
    if view["attempt"] > 1:
        yield "attempt", view["attempt"]
        yield "earlier", [_attempt(each) for each in view["attempts"] if each["attempt"] < view["attempt"]]


def _attempt(attempt: AttemptView) -> str:
    ending = attempt["reason"] or f"exit code {attempt['exit_code']}"
    if attempt["reason_code"]:
        ending += f" ({attempt['reason_code']})"
    return f"{attempt['attempt']} on {attempt['node']}, until {moment(attempt['ended_at'])}: {ending}"


def _request(view: ActionView) -> _Fields:
    yield "service", view["service"]
    for field, value in view["spec"].items():
        if field not in ("id", "name", "command", "script", "gpu_memory", "gpus", "inputs"):
            yield field, field_lines(value, "=") if isinstance(value, dict) else field_value(field, value)
