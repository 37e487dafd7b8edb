"""The history that `down` leaves on this machine."""

import os
from typing import TYPE_CHECKING

import click

from rayfleet.cli.output import moment, say
from rayfleet.errors import NotFound
from rayfleet.formats import connection
from rayfleet.specs.spelling import CLUSTER_NAME

if TYPE_CHECKING:
    from rayfleet_actors.head.scheduler.views.saved_history import SavedHistory


def cluster_named(given: str | None) -> str | None:
    """Give the name behind --cluster or RAYFLEET_CLUSTER, which is a file or the name itself."""
    given = given or os.environ.get("RAYFLEET_CLUSTER")
    if not given:
        return None
    is_name = CLUSTER_NAME.fullmatch(given) and connection.cluster_folder(given).is_dir()
    return given if is_name and not os.path.isfile(given) else connection.name_in_file(given)


def saved_history(cluster: str | None, down: NotFound) -> "SavedHistory":
    """Open that cluster's history, else that of the one last taken down. Raises `down` if there is none."""
    name = cluster_named(cluster)
    patterns = [f"{name or '*'}/{file}" for file in (connection.HISTORY_FILE, connection.BUCKET_HISTORY_FILE)]
    archives = [archive for pattern in patterns for archive in connection.clusters_folder().glob(pattern)]
    if not archives:
        raise down
    from rayfleet_actors.backup import open_history

    archive = max(archives, key=os.path.getmtime)
    saved = moment(os.path.getmtime(archive))
    say(f"Cluster {archive.parent.name!r} is down; this is its history until {saved}.")
    return click.get_current_context().with_resource(open_history(archive))
