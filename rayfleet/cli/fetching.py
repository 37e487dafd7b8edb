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
from rayfleet.cli.selection import cluster_or_history, filters, select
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
@filters
@cluster_option
@json_option
def get(
    ids: Sequence[str],
    folder: Path,
    only: Sequence[str],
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
    with _origin_of(source) as origin, _warnings_as_notes():
        results, unmatched = _download_all(origin, views, folder.expanduser(), alone, only)
    count = sum(len(result.files) for result in results)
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
    origin: Origin, views: Sequence[ActionView], folder: Path, alone: bool, only: Sequence[str]
) -> tuple[list[Fetched], dict[str, str]]:
    """Fetch each action's outputs, into a folder of its own unless it is `alone`.

    Also returns, by id, what to say of those that have nothing that `only` chooses.
    """
    results = []
    unmatched = {}
    with Progress() as progress:
        for view in views:
            progress.update(f"Fetching the outputs of {view['id']}")
            target = folder if alone else folder / view["id"]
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
