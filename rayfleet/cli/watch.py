"""A report that keeps itself current."""

import shutil
import sys
import time
from collections.abc import Callable

import click

from rayfleet.cli.output import styled
from rayfleet.specs.units import counted

_SECONDS = 1.0
# The alternate screen, without a cursor or line wrapping; and back.
_ENTER = "\x1b[?1049h\x1b[?25l\x1b[?7l"
_LEAVE = "\x1b[?7h\x1b[?25h\x1b[?1049l"

watch_option = click.option("-w", "--watch", is_flag=True, help="Keep it current until Ctrl-C.")


def show(report: Callable[[], str], *, watch: bool) -> None:
    """Print a report. With `watch`, redraw a terminal, or print it to a pipe again whenever it changes."""
    if not watch:
        if text := report():
            click.echo(text)
    elif sys.stdout.isatty():
        _redraw(report)
    else:
        shown = None
        while True:
            text = report()
            if text != shown:
                click.echo(text)
                shown = text
            time.sleep(_SECONDS)


def _redraw(report: Callable[[], str]) -> None:
    text = report()
    click.echo(_ENTER, nl=False)
    try:
        while True:
            lines = text.split("\n")
            room = max(shutil.get_terminal_size().lines - 2, 1)
            hidden = f"{counted(len(lines) - room, 'more line')}. " if len(lines) > room else ""
            footer = styled(f"{hidden}As of {time.strftime('%X')}. Ctrl-C ends.", dim=True)
            click.echo("\x1b[H" + "\x1b[K\n".join([*lines[:room], "", footer]) + "\x1b[J", nl=False)
            time.sleep(_SECONDS)
            text = report()
    finally:
        click.echo(_LEAVE, nl=False)
