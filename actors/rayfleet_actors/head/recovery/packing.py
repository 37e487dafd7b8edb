"""The bytes of the store's parts: gzip of one line of JSON, which in a whole is followed by the file."""

import base64
import gzip
import json
import shutil
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from io import BytesIO
from typing import IO, Any

from rayfleet.errors import NewerFormat
from rayfleet.storage.versions import Format
from rayfleet_actors.head.store.journal import Commit, Statement

_WHOLE = Format("copy of the store")
_CHANGES = Format("copy of the store's changes")
_FASTEST = 1
_BLOCK_BYTES = 2**20


class Undecodable(Exception):
    """An object's bytes are not what was written."""


def pack_whole(content: IO[bytes], target: IO[bytes]) -> None:
    with gzip.GzipFile(fileobj=target, mode="wb", compresslevel=_FASTEST) as packed:
        packed.write(json.dumps(_WHOLE.stamp({})).encode() + b"\n")
        shutil.copyfileobj(content, packed, _BLOCK_BYTES)


def unpack_whole(source: IO[bytes], target: IO[bytes], where: str) -> None:
    with _decoding(), gzip.GzipFile(fileobj=source, mode="rb") as packed:
        _WHOLE.upgrade(json.loads(packed.readline()), where)
        shutil.copyfileobj(packed, target, _BLOCK_BYTES)


def pack_changes(commits: Iterable[Commit]) -> bytes:
    record = _CHANGES.stamp({"commits": [(commit.number, commit.statements) for commit in commits]})
    return compress(json.dumps(record, default=_encode_bytes).encode())


def unpack_changes(data: bytes, where: str) -> list[tuple[int, list[Statement]]]:
    with _decoding():
        record = _CHANGES.upgrade(json.loads(gzip.decompress(data), object_hook=_decode_bytes), where)
        return [(number, statements) for number, statements in record["commits"]]


def compress(data: bytes) -> bytes:
    return gzip.compress(data, _FASTEST)


def decompress(data: bytes) -> bytes:
    with _decoding():
        return gzip.GzipFile(fileobj=BytesIO(data)).read()


def _encode_bytes(value: bytes) -> dict[str, str]:
    return {"base64": base64.b64encode(value).decode()}


def _decode_bytes(record: dict[str, Any]) -> object:
    return base64.b64decode(record["base64"]) if "base64" in record else record


@contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except NewerFormat:
        raise
    except (gzip.BadGzipFile, zlib.error, EOFError, ValueError, KeyError) as error:
        raise Undecodable(str(error)) from error
