"""Chooses actions by ids, --label and --state."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

import click
from click.shell_completion import CompletionItem

import rayfleet
from rayfleet.cli.options import connect
from rayfleet.cli.output import say
from rayfleet.errors import FleetError, InvalidInput, NotFound
from rayfleet.protocol.views import ENDED_STATES, LIVE_STATES, ActionView
from rayfleet.specs.units import counted

if TYPE_CHECKING:
    from rayfleet import Action, Fleet
    from rayfleet_actors.head.scheduler.views.saved_history import SavedHistory

_Command = TypeVar("_Command", bound=Callable[..., Any])
_STATES = (*LIVE_STATES, *ENDED_STATES)


def complete_action(context: click.Context, _: click.Parameter, begun: str) -> list[CompletionItem]:
    cluster = context.params.get("cluster") or context.find_root().params.get("cluster")
    with suppress(FleetError), rayfleet.connect(cluster, timeout=0) as fleet:
        views = fleet._action_views(LIVE_STATES, limit=1000) + fleet._action_views(ENDED_STATES, limit=1000)
        return [
            CompletionItem(view["id"], help=view["name"]) for view in views if view["id"].startswith(begun)
        ]
    return []


def _labels(_: click.Context, __: click.Parameter, items: Sequence[str]) -> dict[str, str]:
    labels: dict[str, str] = {}
    for item in items:
        key, equals, value = item.partition("=")
        if not key or not equals:
            raise click.BadParameter(f"write KEY=VALUE, not {item[:60]!r}")
        if labels.setdefault(key, value) != value:
            raise click.BadParameter(f"{key!r} is given twice, and no action has both values; keep one")
    return labels


def _states(_: click.Context, __: click.Parameter, items: Sequence[str]) -> list[str]:
    states = [word.strip().lower() for item in items for word in item.split(",")]
    if unknown := [word for word in states if word not in _STATES]:
        raise click.BadParameter(f"{unknown[0][:40]!r} is not a state; choose from {', '.join(_STATES)}")
    return states


one_action = click.argument("id", shell_complete=complete_action)


def filters(command: _Command) -> _Command:
    """Give the command `labels` and `states`."""
    by_label = click.option(
        "-l",
        "--label",
        "labels",
        metavar="KEY=VALUE...",
        multiple=True,
        callback=_labels,
        help="Those with all of these labels.",
    )
    by_state = click.option(
        "--state",
        "states",
        metavar="STATE...",
        multiple=True,
        callback=_states,
        shell_complete=lambda _, __, begun: [state for state in _STATES if state.startswith(begun)],
        help="Those in any of these states.",
    )
    return by_label(by_state(command))


def several_actions(command: _Command) -> _Command:
    """Give the command `ids`, `labels` and `states`."""
    return click.argument("ids", nargs=-1, shell_complete=complete_action)(filters(command))


def cluster_or_history(cluster: str | None) -> "Fleet | SavedHistory":
    """Connect to the cluster or, if it is down, open the history that it left."""
    try:
        return connect(cluster)
    except NotFound as down:
        from rayfleet.cli.archive import saved_history

        return saved_history(cluster, down)


def view_of(source: "Fleet | SavedHistory", reference: str) -> ActionView:
    return source.action(reference).view if isinstance(source, rayfleet.Fleet) else source.action(reference)


def select(
    source: "Fleet | SavedHistory",
    ids: Sequence[str],
    labels: dict[str, str],
    states: Sequence[str],
    usual: Sequence[str] = (),
    *,
    with_parts: bool = False,
) -> list[ActionView]:
    """List the named actions that pass the filters.

    With none named it is all that pass, and `usual` gives the states unless the user has. Ray workers and
    further ranks are then left out unless `with_parts`, as what is done to their parent is done to them.
    """
    if not ids:
        if isinstance(source, rayfleet.Fleet):
            views = source._action_views(states or usual, labels)
        else:
            views = source.actions(states or usual, labels, limit=2**31)
        return [view for view in views if with_parts or view["parent"] is None]
    # `rayfleet wait "$(rayfleet submit -f sweep.yaml)"` gives an id a line.
    named = (view_of(source, line) for id in ids for line in id.strip().split("\n"))
    by_id = {view["id"]: view for view in named}
    return [
        view
        for view in by_id.values()
        if labels.items() <= view["labels"].items() and (not states or view["state"] in states)
    ]


def select_own(
    fleet: "Fleet",
    ids: Sequence[str],
    labels: dict[str, str],
    states: Sequence[str],
    usual: Sequence[str] = (),
    *,
    or_others: bool = False,
) -> list[ActionView]:
    """Select as `select` does, but let filters choose only the caller's own actions, unless it is an admin.

    `or_others` gives other users' if none of the caller's match. Filters never choose the action that asks.
    """
    views = select(fleet, ids, labels, states, usual)
    if ids:
        return views
    views = [view for view in views if view["id"] != os.environ.get("RAYFLEET_ACTION_ID")]
    if fleet._about["role"] != "submit":  # with `read-only`, it is for the head to refuse a change
        return views
    own = [view for view in views if view["user"] == fleet._about["user"]]
    if or_others and not own:
        return views
    if others := len(views) - len(own):
        say(f"Leaving out {counted(others, 'action')} of other users.")
    return own


def require_choice(*choices: object) -> None:
    if not any(choices):
        raise InvalidInput("Say which actions: give ids, --label or --state. `rayfleet ps` lists them.")


def handle(fleet: "Fleet", view: ActionView) -> "Action":
    """Make an Action of a view that was already fetched, with no request."""
    return rayfleet.Action(fleet._session, view["id"], view)
