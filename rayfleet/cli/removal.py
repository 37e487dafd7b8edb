"""`rm`."""

from collections.abc import Sequence

import click

from rayfleet import Conflict
from rayfleet.cli.options import cluster_option, confirm, connect, json_option, yes_option
from rayfleet.cli.output import print_json, say
from rayfleet.cli.progress import Progress
from rayfleet.cli.selection import require_choice, select_own, several_actions
from rayfleet.cli.wording import NONE_MATCH, extent_of
from rayfleet.client.older_heads import require_newer_head
from rayfleet.protocol.views import ENDED_STATES, LIVE_STATES, ActionView
from rayfleet.protocol.wire import MOST_BATCH
from rayfleet.specs.units import counted, format_bytes

_MOST_LISTED = 10


@click.command()
@several_actions
@click.option(
    "-a", "--all", "every", is_flag=True, help="Every ended action of yours, or as an admin of anyone."
)
@yes_option
@cluster_option
@json_option
def rm(
    ids: Sequence[str],
    labels: dict[str, str],
    states: Sequence[str],
    every: bool,
    yes: bool,
    cluster: str | None,
    as_json: bool,
) -> None:
    """Delete ended actions, with their logs and outputs."""
    require_choice(ids, labels, states, every)
    fleet = connect(cluster)
    require_newer_head(fleet._session, "deleting actions")
    views = select_own(fleet, ids, labels, states, ENDED_STATES)
    for view in views:
        if view["state"] in LIVE_STATES:
            raise Conflict(f"{view['id']} is {view['state']}; first run: rayfleet stop {view['id']}")
    deleted: list[str] = []
    if views:
        _say_what_goes(views)
        confirm("Delete them for good?" if len(views) > 1 else "Delete it for good?", yes=yes)
        with Progress("Deleting"):
            for start in range(0, len(views), MOST_BATCH):
                deleted += fleet.delete(view["id"] for view in views[start : start + MOST_BATCH])
    else:
        say(NONE_MATCH if ids else "No ended action matches. `rayfleet ps -a` lists them all.")
    if as_json:
        print_json(deleted)
    elif deleted:
        click.echo("\n".join(deleted))


def _say_what_goes(views: Sequence[ActionView]) -> None:
    total = sum(map(_output_bytes, views))
    say(f"This deletes {counted(len(views), 'action')}, with logs and {format_bytes(total)} of outputs:")
    for view in sorted(views, key=_output_bytes, reverse=True)[:_MOST_LISTED]:
        name = f" ({view['name']})" if view["name"] else ""
        outputs = extent_of(view["saved"]) if view["saved"] and view["has_outputs"] else "no outputs"
        parts = ""
        if view["parts"]:
            parts = f", with the logs and outputs of its {'other ranks' if view['role'] else 'workers'}"
        say(f"  {view['id']}{name}: {view['state']}, {outputs}{parts}")
    if len(views) > _MOST_LISTED:
        say(f"  and {len(views) - _MOST_LISTED:,} more")


def _output_bytes(view: ActionView) -> int:
    return view["saved"]["bytes"] if view["saved"] else 0
