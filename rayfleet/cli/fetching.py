"""`get`."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

import click

from rayfleet import Action, Fleet, InvalidInput, NotFound
from rayfleet.cli.options import cluster_option, json_option
from rayfleet.cli.output import clean, print_json, say
from rayfleet.cli.progress import Progress
from rayfleet.cli.selection import cluster_or_history, filters, select, view_of
from rayfleet.cli.wording import NONE_MATCH, age_of
from rayfleet.client.outputs import Fetched, NoMatch, Origin, cluster_origin, download, why_no_outputs
from rayfleet.protocol.views import LIVE_STATES, ActionView
from rayfleet.specs.units import counted

if TYPE_CHECKING:
    from rayfleet_actors.head.scheduler.views.saved_history import SavedHistory


@click.command()
@click.argument("ids", nargs=-1)
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.option(
    "--only", metavar="GLOB...", multiple=True, help="Only what matches, such as '*.pt' or out/best."
)
@click.option("--group", is_flag=True, help="Those of every rank of an action with `nodes`, merged.")
@filters
@cluster_option
@json_option
def get(
    ids: Sequence[str],
    folder: Path,
    only: Sequence[str],
    group: bool,
    labels: dict[str, str],
    states: Sequence[str],
    cluster: str | None,
    as_json: bool,
) -> None:
    """Fetch actions' latest saved outputs, also while they run or after `down`.

    One id's files go into FOLDER itself. Those of several, or of a filter, go into FOLDER/ID.
    """
    if not (ids or labels or states):
        raise InvalidInput("Give an action and a folder, as in: rayfleet get ID results/")
    source = cluster_or_history(cluster)
    views = select(source, ids, labels, states)
    if not views:
        raise NotFound(NONE_MATCH)
    alone = len(ids) == 1 and len(views) == 1
    targets = []
    for view in views:
        target = folder.expanduser() if alone else folder.expanduser() / view["id"]
        # Rank 0 comes last, so that its file is the one that stays where several have the same name.
        targets += [(each, target) for each in [*_further_ranks(source, view, group), view]]
    with _origin_of(source) as origin, _warnings_as_notes():
        results, unmatched = _download_all(origin, targets, only)
    count = len({file for result in results for file in result.files})
    if unmatched and not count:
        raise NotFound("\n".join(unmatched.values()))
    if as_json:
        print_json({result.view["id"]: list(map(str, result.files)) for result in results})
    for result in results:
        if result.files and not as_json:
            click.echo("\n".join(map(clean, result.files)))
        if note := unmatched.get(result.view["id"]) or _note_on(result):
            say(note)
    if count:
        say(f"Fetched {counted(count, 'file')} into {folder}.")


def _further_ranks(source: "Fleet | SavedHistory", view: ActionView, wanted: bool) -> list[ActionView]:
    """List its other ranks that have outputs, the highest first. If they are not wanted, point them out."""
    ranks = [view_of(source, part["id"]) for part in view["parts"]] if view["role"] else []
    ranks = [rank for rank in reversed(ranks) if rank["has_outputs"]]
    if ranks and not wanted:
        say(
            f"These are the outputs of rank 0 of {view['id']}. Other ranks have some too, which --group adds."
        )
    return ranks if wanted else []


@contextmanager
def _origin_of(source: "Fleet | SavedHistory") -> Iterator[Origin]:
    if isinstance(source, Fleet):
        with cluster_origin(source._session, lambda id: Action(source._session, id).view) as origin:
            yield origin
    else:
        yield Origin(source.source, source.action, lambda id, _: source.outputs_archive(id) or nullcontext())


@contextmanager
def _warnings_as_notes() -> Iterator[None]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        yield
    for warning in caught:
        say(f"{warning.message}.")


def _download_all(
    origin: Origin, targets: Sequence[tuple[ActionView, Path]], only: Sequence[str]
) -> tuple[list[Fetched], dict[str, str]]:
    """Fetch each action's outputs into its folder.

    Also returns, by id, what to say of those that have nothing that `only` chooses.
    """
    results = []
    unmatched = {}
    with Progress() as progress:
        for view, target in targets:
            progress.update(f"Fetching the outputs of {view['id']}")
            try:
                results.append(download(origin, view, target, only, progress.transfer))
            except NoMatch as error:
                results.append(Fetched(view, []))
                unmatched[view["id"]] = str(error)
    return results, unmatched


def _note_on(result: Fetched) -> str | None:
    """Say why there is nothing, or that this is not the action's last word."""
    view = result.view
    saved = view["saved"]
    if not view["has_outputs"]:
        return why_no_outputs(view)
    if saved and view["state"] in LIVE_STATES:
        return f"{view['id']} is still {view['state']}; these are its outputs as they were {age_of(saved)}."
    if saved and view["attempts"] and view["attempts"][-1]["lost"]:
        return f"{view['id']} could not save its last outputs; these are as they were {age_of(saved)}."
    return None
