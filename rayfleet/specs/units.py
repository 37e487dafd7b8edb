"""Sizes and durations, as people type them."""

import math
import re
from fractions import Fraction
from functools import lru_cache

from rayfleet.errors import InvalidInput

MIB = 2**20
_LARGEST_MIB = 2**40
_LONGEST_SECONDS = 100 * 365 * 86400

_NUMBER = r"(?:[0-9]{1,18}(?:\.[0-9]{0,18})?|\.[0-9]{1,18})"
_SIZE = re.compile(rf"({_NUMBER})\s*(?:([kmgtp])i?b?|b)", re.IGNORECASE | re.ASCII)
_DURATION_PART = re.compile(rf"({_NUMBER})\s*([a-z]+)\s*")
_CLOCK = re.compile(r"(?:([0-9]{1,5})(?:-| days?, ))?([0-9]{1,6}):([0-5][0-9]):([0-5][0-9](?:\.[0-9]{1,9})?)")
_SECONDS = {
    name: seconds
    for names, seconds in (
        ("ms", 0.001),
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3600),
        ("d day days", 86400),
        ("w week weeks", 604800),
    )
    for name in names.split()
}


def parse_mib(value: object) -> int:
    """Read a size that a user gave, and refuse one that is beyond belief."""
    mib = read_mib(value)
    if mib > _LARGEST_MIB:
        raise InvalidInput(f"{' '.join(str(value).split())} is larger than any machine; check the unit")
    return mib


def read_mib(value: object) -> int:
    """Read any size as whole MiB, rounded up. Every unit is binary, as NVIDIA counts."""
    return _mib_in(" ".join(str(value).split()))


@lru_cache(maxsize=256)  # a sweep repeats a few sizes, and exact fractions are slow
def _mib_in(text: str) -> int:
    if re.fullmatch(_NUMBER, text):
        raise InvalidInput(f"{text} has no unit; write {text}GiB or {text}MiB")
    match = _SIZE.fullmatch(text)
    if not match:
        raise InvalidInput(f"{text[:40]!r} is not a size; write it like 6GiB, 1.5GiB or 512MiB")
    power = " kmgtp".index((match[2] or " ").lower())
    return math.ceil(Fraction(match[1]) * Fraction(1024**power, MIB))


def format_mib(mib: int) -> str:
    """Write a size so that `parse_mib` reads it back exactly."""
    if mib >= 1024 and mib % 256 == 0:
        return f"{mib / 1024:.2f}".rstrip("0").rstrip(".") + "GiB"
    return f"{mib}MiB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_bytes(count: float) -> str:
    """Write a size for people to read, to one decimal of its largest unit."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if round(count, 1) < 1024:
            return f"{round(count, 1):g}{unit}"
        count /= 1024
    return f"{round(count, 1):g}TiB"


def parse_seconds(value: object) -> float:
    """Read seconds from text such as `1m5s` or `1:30:00`, or a bare number of seconds."""
    text = " ".join(str(value).lower().split())
    if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value <= _LONGEST_SECONDS:
        return float(value)
    text = _with_units(text)
    parts = _DURATION_PART.findall(text) if len(text) < 100 else []
    if not parts or _DURATION_PART.sub("", text) or any(unit not in _SECONDS for _, unit in parts):
        raise InvalidInput(f"{text[:40]!r} is not a duration; write it like 30s, 1m5s, 8h, 7d or 1:30:00")
    seconds = sum(float(number) * _SECONDS[unit] for number, unit in parts)
    if seconds > _LONGEST_SECONDS:
        raise InvalidInput(f"{text} is over a hundred years; check the unit")
    return seconds


def _with_units(text: str) -> str:
    """Give units to a bare number or a clock's time, before which days may stand as in Slurm or Python."""
    if clock := _CLOCK.fullmatch(text):
        return "{}d{}h{}m{}s".format(*clock.groups("0"))
    if short := re.fullmatch(r"([0-9]{1,6}):([0-5][0-9])", text):
        first, second = short.groups()
        raise InvalidInput(f"{text} can be read in two ways; write {first}h{second}m or {first}m{second}s")
    return f"{text}s" if re.fullmatch(_NUMBER, text) else text


def format_seconds(seconds: float) -> str:
    """Write a duration for people, in its two largest units, such as `1m5s`."""
    if seconds < 10:
        return f"{round(seconds, 2):g}s"
    rest = round(seconds)
    parts: list[str] = []
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60), ("s", 1)):
        count, rest = divmod(rest, length)
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return "".join(parts[:2])
