"""Versions of Python, and ranges of them. It loads no model, so the command line stays quick."""

import re
from datetime import date
from functools import lru_cache
from itertools import product

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from rayfleet.errors import InvalidInput

OLDEST_MINOR = 8  # the oldest that uv supports and can fetch
_YEAR_OF_MINOR_0 = 2011  # Python has one release a year, and 3.14 was that of 2025
_MOST_PATCHES = 40
_LONGEST = 100
_VERSION = re.compile(r"3\.[0-9]{1,2}(\.[0-9]{1,2})?")


def as_range(wanted: str) -> str:
    """Write a version as the range that it stands for. `3.12` is any 3.12.x."""
    if not _VERSION.fullmatch(wanted):
        return wanted
    return f"=={wanted}.*" if wanted.count(".") == 1 else f"=={wanted}"


def admits(wanted: str, version: str) -> bool:
    return SpecifierSet(as_range(wanted)).contains(version)


@lru_cache(maxsize=64)  # the actions of a sweep ask the same
def can_be_met(*wanted: str) -> bool:
    """Say whether any supported Python fits all of these versions and ranges."""
    together = SpecifierSet(",".join(map(as_range, wanted)))
    minors = range(OLDEST_MINOR, _newest_minor() + 1)
    return any(
        together.contains(f"3.{minor}.{patch}") for patch, minor in product(range(_MOST_PATCHES), minors)
    )


def is_a_range(text: str) -> bool:
    try:
        return len(text) <= _LONGEST and len(SpecifierSet(text)) > 0
    except InvalidSpecifier:
        return False


def check_python(text: str) -> str:
    text = text.strip()
    if not (_VERSION.fullmatch(text) or is_a_range(text)):
        raise InvalidInput(f"{text[:40]!r} is not a version of Python; write it like 3.12, 3.12.1 or >=3.11")
    if text == "3.1":
        raise InvalidInput('3.1 is too old. As a number, 3.10 is the same as 3.1, so write "3.10" in quotes')
    if not can_be_met(text):
        raise InvalidInput(
            f"{text} is too old, or does not exist yet; choose 3.{OLDEST_MINOR} or later, "
            "or give an image that has the older one"
        )
    return text


def _newest_minor() -> int:
    """Give the release that is being developed this year."""
    return date.today().year - _YEAR_OF_MINOR_0 + 1
