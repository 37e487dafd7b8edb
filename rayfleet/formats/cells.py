"""Undoes what spreadsheets and locales do to the text of a cell."""

import re
from unicodedata import normalize

from rayfleet.errors import InvalidInput

_SPACE_IN_THOUSANDS = re.compile(r"(?<=[0-9])[ '\u2019](?=[0-9]{3}(?![0-9]))")
_WITH_COMMA = re.compile(r"([0-9.]*,[0-9.,]*)([^,|]*)")  # the digits, and what follows them
_COMMAS_IN_THOUSANDS = re.compile(r"[1-9][0-9]{0,2}(,[0-9]{3})+(\.[0-9]*)?")
_SCIENTIFIC = re.compile(r"[0-9]{1,9}(\.[0-9]{0,18})?[eE][-+]?[0-9]{1,2}")


def tidy(cell: str) -> str:
    """Drop the invisible characters and extra spaces of a cell."""
    text = " ".join(cell.replace("\u200b", "").replace("\0", "").split())
    return text[2:-1] if text.startswith('="') and text.endswith('"') else text  # Excel's way to keep text


def plain_number(cell: str, column: str, unit: str, delimiter: str) -> str:
    """Undo a locale's decimal commas and separators of thousands. A bare number is given `unit`."""
    text = normalize("NFKC", cell).removeprefix("'")
    text = _SPACE_IN_THOUSANDS.sub("", text)
    text = _without_commas(text, column, unit, delimiter)
    if _SCIENTIFIC.fullmatch(text):
        text = f"{float(text):.6f}".rstrip("0").rstrip(".")
    if column == "gpus":
        text = re.sub(r"\.0+$", "", text)
    return text + unit if re.fullmatch(r"[0-9.]+", text) else text


def _without_commas(text: str, column: str, unit: str, delimiter: str) -> str:
    match = _WITH_COMMA.fullmatch(text)
    if not match:
        return text
    digits, rest = match.groups()
    as_decimal = digits.replace(".", "").replace(",", ".") + rest
    as_thousands = digits.replace(",", "") + rest
    if not _COMMAS_IN_THOUSANDS.fullmatch(digits):
        return as_decimal
    if digits.count(",") > 1 or "." in digits:
        return as_thousands
    # What is left is like 1,024. A sheet with semicolons comes from a locale with decimal commas.
    if delimiter == ";":
        # Nobody counts thousandths of a MiB, so there the comma may separate thousands after all.
        if "memory" in column and (rest.strip() or unit).lower().startswith("m"):
            raise InvalidInput(f"{column}: {text!r} can be read in two ways; write it without the comma")
        return as_decimal
    if column == "cpus":
        raise InvalidInput(f"{column}: {text!r} can be read in two ways; write it with a point or as a whole")
    return as_thousands
