"""`logs`."""

from collections.abc import Iterable
from contextlib import nullcontext

import click

from rayfleet import Fleet, InvalidInput
from rayfleet.cli.following import await_actions, noting_requeues, print_log
from rayfleet.cli.options import cluster_option
from rayfleet.cli.output import print_json, say
from rayfleet.cli.selection import cluster_or_history, one_action
from rayfleet.cli.wording import standing
from rayfleet.protocol.lines import lines_of


@click.command()
@one_action
@click.option("-f", "--follow", is_flag=True, help="Go on until the action ends.")
@click.option("-n", "--tail", type=click.IntRange(0), metavar="N", help="Only the last N lines.")
@click.option("--attempt", type=click.IntRange(1), metavar="N", help="One attempt. Default: each in turn.")
@click.option("--group", is_flag=True, help="All of its group, or its Ray workers too, with prefixes.")
@cluster_option
@click.option("--json", "as_json", is_flag=True, help="Print each line as a JSON string.")
def logs(
    id: str,
    follow: bool,
    tail: int | None,
    attempt: int | None,
    group: bool,
    cluster: str | None,
    as_json: bool,
) -> None:
    """Print what an action wrote to stdout and stderr, also after `down`."""
    if group and attempt:
        raise InvalidInput("Each member of a group counts its own attempts; give --group or --attempt.")
    source = cluster_or_history(cluster)
    if not isinstance(source, Fleet):
        _print(source.group_log_bytes(id, tail) if group else source.log_bytes(id, attempt, tail), as_json)
        return
    action = source.action(id)
    if action.state in ("pending", "starting") and action.attempt == 1:
        if follow:
            await_actions(source, [action.id], until="running")
        else:
            say(standing([action.view]))
    with noting_requeues(action) if follow else nullcontext():
        _print(action.log_bytes(follow, attempt=attempt, tail=tail, group=group), as_json)


def _print(log: Iterable[bytes], as_json: bool) -> None:
    if as_json:
        for line in lines_of(log):
            print_json(line)
    else:
        print_log(log)
