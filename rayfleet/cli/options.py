"""The options that commands share."""

from typing import TYPE_CHECKING

import click

import rayfleet
from rayfleet.cli.progress import Progress
from rayfleet.errors import InvalidInput
from rayfleet.specs.units import parse_seconds

if TYPE_CHECKING:
    from rayfleet import Fleet


def duration(value: object) -> float:
    """Parse a duration, as an option's type. Click shows this function's name, and its error's message."""
    return parse_seconds(value)


def _inherited(context: click.Context, _: click.Parameter, cluster: str | None) -> str | None:
    """Take --cluster from before the command too: `rayfleet -c X nodes add` is `rayfleet nodes add -c X`."""
    of_group = context.parent.params.get("cluster") if context.parent else None
    return cluster or of_group or context.find_root().params.get("cluster")


DURATION = duration
cluster_option = click.option(
    "-c",
    "--cluster",
    metavar="FILE|NAME|URL",
    callback=_inherited,
    help="The cluster. Default: $RAYFLEET_CLUSTER, else the one last brought up.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
yes_option = click.option("-y", "--yes", is_flag=True, help="Do not ask for confirmation.")


def confirm(question: str, *, yes: bool) -> None:
    try:
        agreed = yes or click.confirm(question, err=True)
    except click.Abort as error:
        if isinstance(error.__context__, EOFError):
            click.echo(err=True)
            raise InvalidInput("Nobody is there to confirm; add -y to go ahead.") from None
        raise
    if not agreed:
        raise click.Abort


def connect(cluster: str | None) -> "Fleet":
    """Connect to the cluster until the command ends."""
    with Progress("Connecting to the cluster"):
        fleet = rayfleet.connect(cluster)
    return click.get_current_context().with_resource(fleet)
