"""Turns the bytes of a user's file into text. Nothing is guessed from statistics: UTF-8 is always UTF-8."""

import codecs
import json
import re
from pathlib import Path

from rayfleet.errors import InvalidInput

_AS_WINDOWS = "rayfleet-windows-1252"


def read_bounded(file: Path, most_bytes: int) -> bytes:
    """Read a small file that the user named. It may be a pipe."""
    try:
        with file.open("rb") as opened:
            content = opened.read(most_bytes + 1)
    except (OSError, ValueError) as error:
        raise InvalidInput(f"cannot read {file}: {getattr(error, 'strerror', error)}") from None
    if len(content) > most_bytes:
        raise InvalidInput(f"{file} is over {most_bytes // 1024} KiB; is it the right file?")
    return content


def decode(content: bytes, errors: str = "replace") -> str:
    """Decode UTF-8, UTF-16 or UTF-32, with or without a byte-order mark. `errors` is as in `bytes.decode`."""
    return content.decode(json.detect_encoding(content), errors)


def decode_document(content: bytes, source: str) -> str:
    """Decode a document or a table, which may also be Windows-1252, and give it plain newlines."""
    try:
        text = decode(content, _AS_WINDOWS)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InvalidInput(f"{source}, line {line}: is not text; save it as UTF-8") from None
    text = re.sub(r"\r+\n|\r", "\n", text).rstrip("\x1a\0")
    return re.sub(r"(?m)^\ufeff+", "", text)  # files joined by `cat` have several


def decode_secret(content: bytes) -> str:
    """Decode a secret, in which no character may be guessed. Other data raises UnicodeDecodeError."""
    has_mark = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    if b"\0" in content and not has_mark:  # a binary key could pass for UTF-16
        start = content.index(b"\0")
        raise UnicodeDecodeError("utf-8", content, start, start + 1, "NUL is not text")
    return decode(content, "strict")


def _rest_as_windows(error: UnicodeError) -> tuple[str, int]:
    """Read on in Windows-1252. Nearly any bytes pass for that, so binary or mixed content is refused."""
    assert isinstance(error, UnicodeDecodeError)
    content = error.object
    rest = content[error.start :].decode("cp1252", "replace")
    is_binary = b"\0" in content or "\ufffd" in rest
    is_partly_unicode = error.encoding != "utf-8" or not content.decode(errors="ignore").isascii()
    if is_binary or is_partly_unicode:
        raise error
    return rest, len(content)


codecs.register_error(_AS_WINDOWS, _rest_as_windows)
