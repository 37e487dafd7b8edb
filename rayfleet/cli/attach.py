"""`exec` and `port-forward`."""

import re
import sys
from collections.abc import Sequence

import click

from rayfleet.cli.action_flags import typed_command
from rayfleet.cli.options import cluster_option, connect
from rayfleet.cli.output import say
from rayfleet.cli.selection import one_action
from rayfleet.errors import InvalidInput


@click.command("exec")
@one_action
@click.argument("words", nargs=-1, metavar="[-- COMMAND...]")
@click.option("-it", "-ti", "-t", "--tty", "tty", is_flag=True, help="On a terminal; by default a shell.")
@click.option("--no-stdin", is_flag=True, help="Do not pass standard input on.")
@cluster_option
def exec_beside(id: str, words: Sequence[str], tty: bool, no_stdin: bool, cluster: str | None) -> None:
    """Run a command beside a running action, and exit with its code.

    \b
      rayfleet exec train -- nvidia-smi
      rayfleet exec -it train
    """
    if tty and no_stdin:
        raise InvalidInput("-it passes your keys on, and --no-stdin does not; keep one.")
    if tty:
        code = connect(cluster).action(id).exec(typed_command(words) or None, tty=True)
        click.get_current_context().exit(code)
    if not words:
        raise InvalidInput("Say what to run after --, or add -it for a shell.")
    stdin = None if no_stdin or sys.stdin is None else sys.stdin.buffer
    action = connect(cluster).action(id)
    code = action.exec(typed_command(words), stdin=stdin, stdout=sys.stdout.buffer, stderr=sys.stderr.buffer)
    click.get_current_context().exit(code)


@click.command("port-forward")
@one_action
@click.argument("ports", metavar="[LOCAL:]PORT")
@cluster_option
def port_forward(id: str, ports: str, cluster: str | None) -> None:
    """Reach an action's port from this machine, until Ctrl-C.

    Prints the local address. Without LOCAL it has the same port if that is free.
    """
    local_port, port = _parse_ports(ports)
    action = connect(cluster).action(id)
    try:
        forward = action.port_forward(port, port if local_port is None else local_port)
    except InvalidInput:  # the local port is taken
        if local_port is not None:
            raise
        forward = action.port_forward(port)
    with forward:
        click.echo(f"127.0.0.1:{forward.port}")
        say(f"Forwarding to port {port} of {action.id}. Ctrl-C ends.")
        forward.wait()


def _parse_ports(text: str) -> tuple[int | None, int]:
    """Give the local port, if one is named, and the action's."""
    match = re.fullmatch(r"(?:([0-9]{1,5}):)?([0-9]{1,5})", text)
    if not match or not 0 < int(match[2]) < 2**16 or int(match[1] or 0) >= 2**16:
        raise InvalidInput(
            f"{text[:40]!r} is not a port; write it like 8888, or 9000:8888 for local port 9000."
        )
    local_port = int(match[1]) if match[1] else None
    return local_port, int(match[2])
