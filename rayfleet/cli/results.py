"""`logs` and `get`."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

import click

from rayfleet import Fleet, InvalidInput, NotFound
from rayfleet.cli.following import await_actions, noting_requeues, print_log
from rayfleet.cli.options import cluster_option, connect, json_option
from rayfleet.cli.output import clean, counted, print_json, say
from rayfleet.cli.progress import Progress
from rayfleet.cli.selection import filters, handle, one_action, select
from rayfleet.cli.wording import NONE_MATCH, standing
from rayfleet.protocol.views import LIVE_STATES, ActionView


@click.command()
@one_action
@click.option("-f", "--follow", is_flag=True, help="Go on until the action ends.")
@click.option("-n", "--tail", type=click.IntRange(0), metavar="N", help="Only the last N lines.")
@click.option("--attempt", type=click.IntRange(1), metavar="N", help="One attempt. Default: each in turn.")
@cluster_option
@click.option("--json", "as_json", is_flag=True, help="Print each line as a JSON string.")
def logs(
    id: str, follow: bool, tail: int | None, attempt: int | None, cluster: str | None, as_json: bool
) -> None:
    """Print what an action wrote to stdout and stderr."""
    fleet = connect(cluster)
    action = fleet.action(id)
    if action.state in ("pending", "starting") and action.attempt == 1:
        if follow:
            await_actions(fleet, [action.id], until="running")
        else:
            say(standing([action.view]))
    with noting_requeues(action) if follow else nullcontext():
        if as_json:
            for line in action.logs(follow, attempt=attempt, tail=tail):
                print_json(line)
        else:
            print_log(action.log_bytes(follow, attempt=attempt, tail=tail))


@click.command()
@click.argument("ids", nargs=-1)
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@filters
@cluster_option
@json_option
def get(
    ids: Sequence[str],
    folder: Path,
    labels: dict[str, str],
    states: Sequence[str],
    cluster: str | None,
    as_json: bool,
) -> None:
    """Fetch what actions wrote to RAYFLEET_OUTPUT_DIR.

    One id's files go into FOLDER itself. Those of several, or of a filter, go into FOLDER/ID.
    """
    if not (ids or labels or states):
        raise InvalidInput("Give an action and a folder, as in: rayfleet get ID results/")
    fleet = connect(cluster)
    views = select(fleet, ids, labels, states)
    if not views:
        raise NotFound(NONE_MATCH)
    alone = len(ids) == 1 and len(views) == 1
    files = _download(fleet, views, folder, alone)
    if as_json:
        print_json({id: list(map(str, paths)) for id, paths in files.items()})
    for view in views:
        if not files[view["id"]]:
            say(_why_nothing(view))
        elif not as_json:
            click.echo("\n".join(map(clean, files[view["id"]])))
    if count := sum(map(len, files.values())):
        say(f"Fetched {counted(count, 'file')} into {folder}.")


def _download(fleet: Fleet, views: Sequence[ActionView], folder: Path, alone: bool) -> dict[str, list[Path]]:
    """Fetch each action's outputs, into a folder of its own unless it is `alone`. Returns the files by id."""
    files: dict[str, list[Path]] = {view["id"]: [] for view in views}
    with Progress() as progress:
        for number, view in enumerate(views, 1):
            progress.update(f"Fetching the outputs of {view['id']} ({number} of {len(views)})")
            if view["has_outputs"]:
                files[view["id"]] = handle(fleet, view).download(folder if alone else folder / view["id"])
    return files


def _why_nothing(view: ActionView) -> str:
    if view["state"] in LIVE_STATES:
        return f"{view['id']} is still {view['state']}; its outputs are saved when an attempt ends."
    return f"{view['id']} wrote nothing to $RAYFLEET_OUTPUT_DIR."
