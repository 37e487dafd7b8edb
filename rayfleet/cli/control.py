"""`wait`, `stop` and `restart`."""

from collections.abc import Callable, Sequence
from typing import Any

import click

from rayfleet import Action, Conflict, Fleet, InvalidInput, NotFound
from rayfleet.cli.action_files import Batch
from rayfleet.cli.action_flags import FieldsCommand, action_flags, given_fields, overlaid
from rayfleet.cli.following import await_actions
from rayfleet.cli.options import DURATION, cluster_option, connect, json_option
from rayfleet.cli.output import print_json, say
from rayfleet.cli.selection import handle, require_choice, select, several_actions
from rayfleet.cli.wording import NONE_MATCH, action_table
from rayfleet.protocol.views import ENDED_STATES, LIVE_STATES, ActionView

_all_live = click.option("-a", "--all", "every", is_flag=True, help="Every live action.")


@click.command()
@several_actions
@_all_live
@click.option("--until", type=click.Choice(["ended", "running"]), default="ended", help="Default: ended.")
@click.option("--timeout", type=DURATION, help="Give up after this long, with exit code 124.")
@cluster_option
@json_option
def wait(
    ids: Sequence[str],
    labels: dict[str, str],
    states: Sequence[str],
    every: bool,
    until: str,
    timeout: float | None,
    cluster: str | None,
    as_json: bool,
) -> None:
    """Wait for actions to end; exit 1 unless all succeeded."""
    require_choice(ids, labels, states, every)
    fleet = connect(cluster)
    chosen = select(fleet, ids, labels, states, LIVE_STATES if every else ())
    if not chosen and not every and not states:
        raise NotFound(NONE_MATCH)  # a misspelt label must not pass for success
    views = await_actions(fleet, [view["id"] for view in chosen], timeout, until)
    if as_json:
        print_json(views)
    elif views:
        click.echo(action_table(views))
    else:
        say(NONE_MATCH)
    if any(view["state"] in ("failed", "stopped") for view in views):
        click.get_current_context().exit(1)


@click.command()
@several_actions
@_all_live
@click.option("--no-wait", is_flag=True, help="Return before they have ended.")
@cluster_option
@json_option
def stop(
    ids: Sequence[str],
    labels: dict[str, str],
    states: Sequence[str],
    every: bool,
    no_wait: bool,
    cluster: str | None,
    as_json: bool,
) -> None:
    """Stop actions: TERM, then KILL after their stop_grace."""
    require_choice(ids, labels, states, every)
    fleet = connect(cluster)
    chosen = select(fleet, ids, labels, states, LIVE_STATES)
    for view in chosen:
        if view["state"] in ENDED_STATES:
            say(f"{view['id']} had already {view['state']}.")
    # The waiting ones go first, or they would start in the room that the others leave.
    chosen.sort(key=lambda view: view["state"] != "pending")
    views, refused = _apply(fleet, chosen, Action.stop)
    if not no_wait:
        views = await_actions(fleet, [view["id"] for view in views])
    _report(views, refused, as_json)


@click.command(cls=FieldsCommand)
@several_actions
@click.option("--same-container", is_flag=True, help="Keep the container, with the files in it.")
@action_flags(without=("id", "labels", "after", "group"))
@cluster_option
@json_option
def restart(
    ids: Sequence[str],
    labels: dict[str, str],
    states: Sequence[str],
    same_container: bool,
    cluster: str | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Begin a new attempt of actions, with any fields changed.

    \b
      rayfleet restart --state failed --label sweep=lr --gpu-memory 8GiB
    """
    require_choice(ids, labels, states)
    changes = Batch((), given_fields(flags, ()))
    fleet = connect(cluster)

    def begin_again(action: Action) -> None:
        merged = overlaid(action.view["spec"], changes.specs[0])
        with changes.located():
            action.restart(same_container=same_container, **{name: merged[name] for name in changes.specs[0]})

    views, refused = _apply(fleet, select(fleet, ids, labels, states), begin_again)
    _report(views, refused, as_json)


def _apply(
    fleet: Fleet, chosen: Sequence[ActionView], operation: Callable[[Action], None]
) -> tuple[list[ActionView], dict[str, Exception]]:
    """Operate on each action, whatever the others refuse. Returns the new views, and the refusals by id."""
    views: list[ActionView] = []
    refused: dict[str, Exception] = {}
    for view in chosen:
        action = handle(fleet, view)
        try:
            operation(action)
            views.append(action.view)
        except (Conflict, InvalidInput, NotFound) as error:
            refused[action.id] = error
    return views, refused


def _report(views: Sequence[ActionView], refused: dict[str, Exception], as_json: bool) -> None:
    if as_json:
        print_json(views)
    elif views:
        click.echo("\n".join(view["id"] for view in views))
    if refused:
        raise InvalidInput("\n".join(f"{id}: {error}" for id, error in refused.items()))
    if not views:
        say(NONE_MATCH)
