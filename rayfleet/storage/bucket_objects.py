"""Objects in S3, GCS or an S3-compatible service. This is the one place that reads obstore's errors."""

import logging
import math
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta
from itertools import islice
from pathlib import Path
from typing import Literal
from urllib.parse import quote

import obstore
from obstore import exceptions
from obstore.store import ObjectStore

from rayfleet.errors import Conflict, FleetError, InvalidInput, NoRoom, NotFound, Unavailable
from rayfleet.storage.connections import Connection
from rayfleet.storage.objects import Listed

log = logging.getLogger(__name__)

_PART_BYTES = 16 * 2**20
_QUICKLY_SENT = 2**20
_MOST_PARTS = 9000  # S3 and GCS take 10,000
_PARTS_AT_ONCE = 4
_PAGE = 1000
_LONGEST_SIGNATURE = 7 * 86400
_SIGN_AGAIN_AFTER = 600
_SIGNATURES_AT_ONCE = 32

_STATUS = re.compile(r"status code: (\d{3})")
_CODE = re.compile(r"<Code>(\w+)</Code>")
_MESSAGE = re.compile(r"<Message>([^<]{1,300})</Message>")
_BAD_KEY = re.compile(r'Path "(.{1,300}?)"', re.DOTALL)
_PASSING_CODES = (
    "RequestTimeout",
    "ExpiredToken",
    "SlowDown",
    "OperationAborted",
    "ConditionalRequestConflict",
)
_FULL_CODES = ("QuotaExceeded", "XMinioStorageFull", "XMinioAdminBucketQuotaExceeded")


class Forbidden(FleetError):
    """The bucket refuses these credentials, or this use of them."""


class NoSuchBucket(FleetError):
    """The bucket itself is absent, which must never pass for the absence of one object."""


class BucketObjects:
    def __init__(self, url: str, connect: Callable[[], Connection], *, direct: bool, advice: str) -> None:
        self.url = url.rstrip("/")
        self._prefix = self.url.partition("://")[2].partition("/")[2]
        self._connect = connect
        self._connecting = threading.Lock()
        self._connected: Connection | None = None
        self._direct = direct
        self._advice = advice
        self._signing_refused_at: float | None = None

    def __str__(self) -> str:
        return self.url

    @property
    def _connection(self) -> Connection:
        """Connect at first use, as finding credentials and the region takes requests that may fail."""
        with self._connecting:
            self._connected = self._connected or self._connect()
            return self._connected

    def read(self, name: str, offset: int = 0, size: int | None = None) -> bytes:
        if size == 0:
            self.describe(name)
            return b""
        try:
            with self._explained("read", name):
                return self._read(self._key(name), offset, size)
        except _PastTheEnd:
            return b""

    def _read(self, key: str, offset: int, size: int | None) -> bytes:
        store = self._connection.store
        if size is not None:
            return bytes(obstore.get_range(store, key, start=offset, length=size))
        if offset:
            return bytes(obstore.get(store, key, options={"range": {"offset": offset}}).bytes())
        return bytes(obstore.get(store, key).bytes())

    def read_version(self, name: str, version: str, offset: int, size: int) -> bytes:
        """Read a part of an object as it was listed. Raises Conflict if it has changed since."""
        with suppress(_PastTheEnd), self._explained("read", name):
            span: obstore.GetOptions = {"range": (offset, offset + size)} if size else {}
            answer = obstore.get(self._connection.store, self._key(name), options=span)
            if self._listed(answer.meta).version == version:
                return bytes(answer.bytes())
        raise Conflict(f"{self.url}/{name} has changed.")

    def write(self, name: str, data: bytes | Path) -> None:
        with self._explained("write", name):
            size = data.stat().st_size if isinstance(data, Path) else len(data)
            obstore.put(
                self._writer(size),
                self._key(name),
                data,
                use_multipart=size > _PART_BYTES,
                chunk_size=max(_PART_BYTES, math.ceil(size / _MOST_PARTS)),
                max_concurrency=_PARTS_AT_ONCE,
            )

    def create(self, name: str, data: bytes) -> None:
        with self._explained("write", name):
            obstore.put(self._writer(len(data)), self._key(name), data, mode="create", use_multipart=False)

    def _writer(self, size: int) -> ObjectStore:
        return self._connection.uploader if size > _QUICKLY_SENT else self._connection.store

    def size(self, name: str) -> int | None:
        try:
            return self.describe(name).size
        except NotFound:
            return None

    def describe(self, name: str) -> Listed:
        with self._explained("read", name):
            return self._listed(obstore.head(self._connection.store, self._key(name)))

    def listing(self, prefix: str) -> Iterator[Listed]:
        with self._explained("list", prefix):
            key = self._key(prefix).rstrip("/")
            for page in obstore.list(self._connection.store, key or None, chunk_size=_PAGE):
                yield from map(self._listed, page)

    def delete(self, names: Iterable[str]) -> None:
        remaining = iter(names)
        at_once = _PAGE if self.url.startswith("s3://") else 1  # GCS fails a batch at its first absent object
        while batch := list(islice(remaining, at_once)):
            with suppress(NotFound), self._explained("delete", batch[0]):
                obstore.delete(self._connection.store, [self._key(name) for name in batch])

    def sign(self, method: Literal["GET", "PUT"], names: list[str], seconds: float) -> list[str] | None:
        refused_at = self._signing_refused_at
        if not self._direct or (refused_at is not None and time.monotonic() < refused_at + _SIGN_AGAIN_AFTER):
            return None
        connection = self._connection
        keys = [self._key(name) for name in names]
        if connection.public_url:
            return [f"{connection.public_url}/{quote(key)}" for key in keys]
        try:
            with self._explained("sign links to", ""):
                return _signed(connection, method, keys, seconds)
        except FleetError as refusal:
            if connection.signer == "key":  # then it is not the signing that has failed
                raise
            if refused_at is None:
                log.warning("%s Until that is mended, the bytes of %s pass through the head.", refusal, self)
            self._signing_refused_at = time.monotonic()
            return None

    def _key(self, name: str) -> str:
        return "/".join(filter(None, (self._prefix, name)))

    def _listed(self, found: "obstore.ObjectMeta") -> Listed:
        name = found["path"].removeprefix(self._prefix).removeprefix("/")
        modified_at = found["last_modified"].timestamp()
        return Listed(name, found["size"], (found["e_tag"] or str(modified_at)).strip('"'), modified_at)

    @contextmanager
    def _explained(self, verb: str, name: str) -> Iterator[None]:
        try:
            yield
        except FleetError:
            raise
        except (exceptions.BaseError, OSError, ValueError) as error:
            kind = _kind_of(error)
            advice = "" if kind in (NotFound, Conflict, InvalidInput) else self._advice
            target = f"{self.url}/{name}".rstrip("/")
            raise kind(f"Cannot {verb} {target}: {_cause_of(error)}. {advice}".strip()) from None


def _signed(
    connection: Connection, method: Literal["GET", "PUT"], keys: list[str], seconds: float
) -> list[str]:
    if connection.signer is None:
        raise Forbidden("These Google credentials cannot sign links, which takes a service account.")
    lifetime = timedelta(seconds=min(math.ceil(seconds), _LONGEST_SIGNATURE))
    if connection.signer == "key":
        return list(obstore.sign(connection.store, method, keys, lifetime))
    with ThreadPoolExecutor(_SIGNATURES_AT_ONCE) as threads:
        return list(threads.map(lambda key: obstore.sign(connection.store, method, key, lifetime), keys))


class _PastTheEnd(FleetError):
    """A range starts at or after the object's end."""


_BY_TYPE: dict[type[Exception], type[FleetError]] = {
    FileNotFoundError: NotFound,
    exceptions.AlreadyExistsError: Conflict,
    exceptions.PreconditionError: Conflict,
    exceptions.PermissionDeniedError: Forbidden,
    exceptions.UnauthenticatedError: Forbidden,
    exceptions.InvalidPathError: InvalidInput,
    exceptions.NotSupportedError: FleetError,
    ValueError: InvalidInput,
}
_BY_CODE: dict[str, type[FleetError]] = {
    "NoSuchBucket": NoSuchBucket,
    "AccessDenied": Forbidden,
    **dict.fromkeys(_PASSING_CODES, Unavailable),
    **dict.fromkeys(_FULL_CODES, NoRoom),
}
_BY_STATUS: dict[int, type[FleetError]] = {
    401: Forbidden,
    403: Forbidden,
    404: NoSuchBucket,
    408: Unavailable,
    416: _PastTheEnd,
    429: Unavailable,
    501: FleetError,
    507: NoRoom,
}


def _kind_of(error: Exception) -> type[FleetError]:
    """obstore has a type for only some answers. For a listing or a signature, the status is in its text."""
    text = str(error)
    if (code := _CODE.search(text)) and code[1] in _BY_CODE:
        return _BY_CODE[code[1]]
    for cause, kind in _BY_TYPE.items():
        if isinstance(error, cause):
            return kind
    if status := _STATUS.search(text):
        return _BY_STATUS.get(int(status[1]), FleetError if int(status[1]) < 500 else Unavailable)
    return Unavailable


def _cause_of(error: Exception) -> str:
    """Give the service's own words if there are any, and else obstore's without its debugging tail."""
    text = str(error).partition("\n\nDebug source")[0]
    if message := _MESSAGE.search(text):
        return message[1].rstrip(". ")
    if isinstance(error, exceptions.InvalidPathError) and (key := _BAD_KEY.search(text)):
        return f"the key {key[1]!r} cannot be a path; rename it"
    if isinstance(error, FileNotFoundError):
        return "it does not exist"
    if isinstance(error, exceptions.PermissionDeniedError | exceptions.UnauthenticatedError):
        return "access is denied"
    return " ".join(text.split())[:400].rstrip(".")
