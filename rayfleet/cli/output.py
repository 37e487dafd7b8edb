"""Data for stdout and notes for stderr. Users' text never reaches the terminal as control characters."""

import json
import os
import shutil
import sys
import time
from collections.abc import Iterable, Sequence

import click

from rayfleet.specs.units import format_seconds

UNKNOWN = "-"
_COLORS = {
    "pending": "yellow",
    "draining": "yellow",
    "closed": "yellow",
    "releasing": "yellow",
    "starting": "cyan",
    "updating": "cyan",
    "running": "green",
    "ready": "green",
    "succeeded": "blue",
    "idle": "blue",
    "failed": "red",
    "unreachable": "red",
}


class Styled(str):
    """Text that the CLI has styled itself, so `clean` leaves its colour codes in."""


def clean(value: object) -> str:
    """Make one printable line of a value, with control characters as escapes."""
    if isinstance(value, Styled):
        return value
    text = UNKNOWN if value is None else str(value)
    if text.isprintable():
        return text
    return "".join(sign if sign.isprintable() else ascii(sign)[1:-1] for sign in text)


def clean_lines(text: str) -> str:
    return "\n".join(clean(line) for line in text.split("\n"))


def styled(value: object, color: str | None = None, *, bold: bool = False, dim: bool = False) -> Styled:
    if os.environ.get("NO_COLOR"):
        return Styled(clean(value))
    return Styled(click.style(clean(value), fg=color, bold=bold or None, dim=dim or None))


def state(name: str) -> Styled:
    return styled(name, _COLORS.get(name))


def size(mib: float | None) -> str:
    if mib is None:
        return UNKNOWN
    return f"{mib:.0f}MiB" if 0 < mib < 1024 else f"{round(mib / 1024, 1):g}GiB"


def dollars(amount: float | None) -> str:
    if amount is None:
        return "unknown"
    if 0 < amount < 0.0001:
        return "<$0.0001"
    return f"${amount:.4f}" if 0 < amount < 0.1 else f"${amount:,.2f}"


def duration(seconds: float | None) -> str:
    return UNKNOWN if seconds is None else format_seconds(round(max(seconds, 0)))


def moment(unix_seconds: float | None) -> str:
    return UNKNOWN if unix_seconds is None else time.strftime("%F %T", time.localtime(unix_seconds))


def say(message: str) -> None:
    """Print a note on stderr, where a person sees it and a pipe does not."""
    click.echo(clean_lines(message), err=True)


def json_text(data: object) -> str:
    return json.dumps(data, indent=2 if sys.stdout.isatty() else None)


def print_json(data: object) -> None:
    click.echo(json_text(data))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    click.echo(table(headers, rows))


def print_fields(fields: Iterable[tuple[str, object]]) -> None:
    """Print a name and a value a line, leaving out the empty ones. A list takes a line an item."""
    shown = [(name, value) for name, value in fields if value not in (None, "", [])]
    width = max((len(name) for name, _ in shown), default=0)
    for name, value in shown:
        label = name
        for item in value if isinstance(value, list) else [value]:
            click.echo(f"{styled(label.ljust(width), dim=True)}  {clean(item)}")
            label = ""


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Align rows in columns. On a terminal the last one is cut to fit; a pipe gets all of it."""
    cells: list[Sequence[str]] = [
        [styled(header, bold=True) for header in headers],
        *([clean(cell) for cell in row] for row in rows),
    ]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)][:-1]
    room = max(shutil.get_terminal_size().columns - sum(widths) - 2 * len(widths), 24)
    cut = sys.stdout.isatty()
    lines = []
    for *leading, last in cells:
        if cut and len(last) > room and not isinstance(last, Styled):
            last = last[: room - 3] + "..."
        padded = (cell + " " * (width - _width(cell)) for cell, width in zip(leading, widths, strict=True))
        lines.append("  ".join((*padded, last)).rstrip())
    return "\n".join(lines)


def _width(text: str) -> int:
    text = click.unstyle(text) if "\x1b" in text else text
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)
