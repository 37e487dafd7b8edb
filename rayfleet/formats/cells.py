"""Undoes what spreadsheets and locales do to the text of a cell."""

import re
from collections.abc import Callable, Iterable
from functools import cached_property
from unicodedata import normalize

from rayfleet.errors import InvalidInput

_SPACE_IN_THOUSANDS = re.compile(r"(?<=[0-9])[ '\u2019](?=[0-9]{3}(?![0-9]))")
_WITH_A_MARK = re.compile(r"([0-9]*+[.,][0-9.,]*+)([^,|]*)")  # the digits, and what follows them
_EITHER_WAY = re.compile(r"[1-9][0-9]{0,2}[.,][0-9]{3}")
_DECIMALS = re.compile(r"[0-9,]*+(\.)[0-9]+|[0-9.]*+(,)[0-9]+")
_POINTS_IN_THOUSANDS = re.compile(r"[1-9][0-9]{0,2}(\.[0-9]{3})+")
_COMMAS_IN_THOUSANDS = re.compile(r"[1-9][0-9]{0,2}(,[0-9]{3})+(\.[0-9]*)?")
_SCIENTIFIC = re.compile(r"[0-9]{1,9}(\.[0-9]{0,18})?[eE][-+]?[0-9]{1,2}")


def tidy(cell: str) -> str:
    """Drop the invisible characters and extra spaces of a cell."""
    text = " ".join(cell.replace("\u200b", "").replace("\0", "").split())
    return text[2:-1] if text.startswith('="') and text.endswith('"') else text  # Excel's way to keep text


class Numbers:
    """Reads the numbers of one table. `1.024` and `1,024` are judged by how it writes its other numbers."""

    def __init__(self, delimiter: str, all_cells: Callable[[], Iterable[str]]) -> None:
        self.delimiter = delimiter
        self._all_cells = all_cells

    def plain(self, cell: str, column: str, unit: str) -> str:
        """Undo a locale's decimal commas and separators of thousands. A bare number is given `unit`."""
        if "|" in cell:  # a node's cards
            return "|".join(self.plain(part.strip(), column, unit) for part in cell.split("|"))
        text = normalize("NFKC", cell).removeprefix("'")
        text = _SPACE_IN_THOUSANDS.sub("", text)
        if not _SCIENTIFIC.fullmatch(text) and (match := _WITH_A_MARK.fullmatch(text)):
            digits, rest = match.groups()
            text = self._without_separators(digits, column, rest.strip() or unit) + rest
        if _SCIENTIFIC.fullmatch(text):
            text = f"{float(text):.6f}".rstrip("0").rstrip(".")
        if column == "gpus":
            text = re.sub(r"\.0+$", "", text)
        return text + unit if re.fullmatch(r"[0-9.]+", text) else text

    def _without_separators(self, digits: str, column: str, unit: str) -> str:
        if _EITHER_WAY.fullmatch(digits):
            return self._judged(digits, column, unit)
        if _COMMAS_IN_THOUSANDS.fullmatch(digits):
            return digits.replace(",", "")
        if "," in digits or _POINTS_IN_THOUSANDS.fullmatch(digits):
            return digits.replace(".", "").replace(",", ".")
        return digits

    def _judged(self, digits: str, column: str, unit: str) -> str:
        """Read a number whose one mark has three digits after it, or refuse to guess."""
        mark = digits[-4]
        as_decimal = digits.replace(mark, ".")
        as_thousands = digits.replace(mark, "")
        # Nobody counts thousandths of a MiB, or has thousands of CPUs or cards.
        seems_whole = "memory" in column and unit.lower().startswith("m")
        seems_decimal = column in ("cpus", "gpus")
        # A sheet with semicolons comes from a locale with decimal commas.
        marks = self._decimal_marks or {"," if self.delimiter == ";" else "."}
        if marks == {mark} and not seems_whole:
            return as_decimal
        if mark == "," and marks == {"."} and self.delimiter != ";" and not seems_decimal:
            return as_thousands
        if mark == "." and self._decimal_marks == {"."}:
            return as_decimal
        # A fourth decimal, or none at the end, takes the doubt away.
        fraction = f"{float(as_decimal):g}" if digits.endswith("0") else f"{as_decimal}0"
        raise InvalidInput(
            f"{column}: {digits!r} can be read in two ways, so it is ambiguous; "
            f"write {as_thousands} or {fraction}"
        )

    @cached_property
    def _decimal_marks(self) -> set[str]:
        """Find the marks that the table's other numbers plainly use for decimals."""
        numbers = (match[1] for cell in self._all_cells() if (match := _WITH_A_MARK.fullmatch(cell)))
        endings = (_DECIMALS.fullmatch(digits) for digits in numbers if not _EITHER_WAY.fullmatch(digits))
        return {ending[1] or ending[2] for ending in endings if ending}
