"""Draws a card as a bar of its slices."""

import sys
from itertools import cycle, groupby
from typing import TYPE_CHECKING

from rayfleet.cli.output import Styled, styled

if TYPE_CHECKING:
    from rayfleet.protocol.views import CardView

_WIDTH = 32
_BLOCKS = "█▒▓·"  # used, reserved, foreign, free
_ASCII = "#=x."
_COLORS = ("cyan", "magenta", "green", "yellow", "blue")


def legend() -> Styled:
    used, reserved, foreign, free = _glyphs()
    return styled(f"{used} used  {reserved} reserved  {foreign} not the fleet's  {free} free", dim=True)


def bar(card: "CardView") -> Styled:
    used, reserved, foreign, free = _glyphs()
    parts: list[tuple[int, str, str | None]] = []
    for holder, color in zip(card["slices"], cycle(_COLORS)):
        used_mib = holder["used_mib"] or 0
        held_mib = holder["reserved_mib"]
        parts.append((min(used_mib, held_mib), used, "red" if used_mib > held_mib else color))
        parts.append((max(held_mib - used_mib, 0), reserved, color))
    parts.append((card["foreign_mib"] or 0, foreign, "bright_black"))

    # Rounding the running total keeps many small slices from adding up to too much.
    cells: list[tuple[str, str | None]] = []
    total = 0
    for mib, glyph, shade in parts:
        total += mib
        end = min(_WIDTH, round(_WIDTH * total / max(card["total_mib"], 1)))
        cells += [(glyph, shade)] * (max(end, 1 if mib else 0) - len(cells))
    cells += [(free, "bright_black")] * (_WIDTH - len(cells))
    return Styled("".join(styled(glyph * len(list(run)), shade) for (glyph, shade), run in groupby(cells)))


def _glyphs() -> list[str]:
    return list(_BLOCKS if (sys.stdout.encoding or "").lower().startswith("utf") else _ASCII)
