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
    """As an option's type; click shows the function's name, and the message of its error."""
    return parse_seconds(value)


def _inherited(context: click.Context, _: click.Parameter, cluster: str | None) -> str | None:
    """`rayfleet -c X nodes add` and `rayfleet nodes add -c X` are the same."""
    return (
        cluster
        or (context.parent.params.get("cluster") if context.parent else None)
        or (context.find_root().params.get("cluster"))
    )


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
    """The connection is closed when the command ends."""
    with Progress("Connecting to the cluster"):
        fleet = rayfleet.connect(cluster)
    return click.get_current_context().with_resource(fleet)
