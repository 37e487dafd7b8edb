"""Where a node gets a source's bytes: from a link, or from a bucket that the head or the node can open.

Each call blocks and is one try. It raises Unavailable if another may help.
"""

import asyncio
from collections.abc import Coroutine, Iterator, Mapping
from typing import Any, Protocol, TypeVar

import httpx

from rayfleet.errors import Conflict, FleetError, LimitExceeded, NotFound, StoreError, Unavailable
from rayfleet.storage import web
from rayfleet_actors.protocol.messages import CHUNK_BYTES, Head
from rayfleet_actors.protocol.sources import RemoteFile

MOST_FILES = 1_000_000
UNKNOWN = -1  # the size of a file that can be had only whole
_HEAD_SECONDS = 300
_UNKNOWN_TIME = 946684800.0  # the year 2000; zip refuses files from before 1980
_T = TypeVar("_T")


class SourceChanged(FleetError):
    def __init__(self, name: str) -> None:
        super().__init__(f"{name} changed while it was fetched; run this again once nothing writes to it")


class HeadAway(Unavailable):
    """The head is restarting, which is worth a longer wait."""


class StartOver(Unavailable):
    """The server cannot go on from where the download broke."""


class Reader(Protocol):
    def files(self, client: httpx.Client) -> tuple[list[RemoteFile], int]:
        """List the files, and give their size as far as it is known."""

    def expect(self, files: list[RemoteFile]) -> None:
        """Get ready, in one step, for many files that will be read next."""

    def read(self, client: httpx.Client, file: RemoteFile, start: int, end: int) -> Iterator[bytes]: ...


class Link:
    def __init__(self, url: str) -> None:
        self._url = url
        self._begun_version = ""

    def files(self, client: httpx.Client) -> tuple[list[RemoteFile], int]:
        found = web.look_up(client, self._url)
        has_ranges = found.offset is not None and found.version
        size = found.size if has_ranges and found.size is not None else UNKNOWN
        modified_at = found.modified_at or _UNKNOWN_TIME
        return [RemoteFile("", size, found.version, modified_at)], found.size or 0

    def expect(self, files: list[RemoteFile]) -> None:
        pass

    def read(self, client: httpx.Client, file: RemoteFile, start: int, end: int) -> Iterator[bytes]:
        if file.size != UNKNOWN:
            return _read_range(client, self._url, web.shown(self._url), file, start, end)
        return self._read_rest(client, start) if start else self._read_whole(client)

    def _read_whole(self, client: httpx.Client) -> Iterator[bytes]:
        with web.opened(client, self._url, {}) as answer:
            self._begun_version = "" if web.is_encoded(answer) else web.describe(answer).version
            yield from answer.iter_bytes()

    def _read_rest(self, client: httpx.Client, start: int) -> Iterator[bytes]:
        if self._begun_version:
            with web.opened(client, self._url, {"Range": f"bytes={start}-"}) as answer:
                found = web.describe(answer)
                if (found.offset, found.version) == (start, self._begun_version):
                    yield from answer.iter_raw()
                    return
        raise StartOver(f"cannot fetch {web.shown(self._url)}: its connection keeps breaking")


class Opener(Protocol):
    """Whoever has the credentials for a bucket."""

    def files(self) -> Iterator[tuple[str, int, str, float]]: ...

    def sign(self, names: list[str]) -> list[str] | None: ...

    def read(self, name: str, version: str, offset: int, size: int) -> bytes: ...


class ThroughHead:
    """Has the head open a bucket. Make it on the agent's loop, and call it from other threads."""

    def __init__(self, url: str, keys: Mapping[str, str], head: Head) -> None:
        self._url = url
        self._keys = dict(keys)
        self._head = head
        self._loop = asyncio.get_running_loop()

    def files(self) -> Iterator[RemoteFile]:
        cursor = None
        while True:
            page = self._ask(self._head.list_source(self._url, self._keys, cursor))
            yield from page.files
            if not (cursor := page.cursor):
                return

    def sign(self, names: list[str]) -> list[str] | None:
        return self._ask(self._head.sign_source(self._url, self._keys, names))

    def read(self, name: str, version: str, offset: int, size: int) -> bytes:
        file = RemoteFile(name, UNKNOWN, version, 0)
        return self._ask(self._head.read_source(self._url, self._keys, file, offset, size))

    def _ask(self, call: Coroutine[Any, Any, _T]) -> _T:
        future = asyncio.run_coroutine_threadsafe(call, self._loop)
        try:
            return future.result(_HEAD_SECONDS)
        except StoreError:
            raise
        except (Unavailable, TimeoutError) as error:
            future.cancel()
            raise HeadAway(str(error) or "the head does not answer") from None


class Bucket:
    def __init__(self, url: str, opener: Opener) -> None:
        self._url = url.rstrip("/")
        self._opener = opener
        self._links: dict[str, str] = {}
        self._can_sign = True
        self._is_gcs = url.lower().startswith("gs")

    def files(self, client: httpx.Client) -> tuple[list[RemoteFile], int]:
        files = []
        for found in self._opener.files():
            files.append(RemoteFile(*found))
            if len(files) > MOST_FILES:
                raise LimitExceeded(f"{self._url} has over {MOST_FILES:,} files; pack them into archives")
        return files, sum(file.size for file in files)

    def expect(self, files: list[RemoteFile]) -> None:
        self._links = {}
        self._sign([file.name for file in files])

    def _sign(self, names: list[str]) -> None:
        links = self._opener.sign(names) if self._can_sign else None
        self._can_sign = links is not None
        self._links.update(zip(names, links or (), strict=False))

    def read(self, client: httpx.Client, file: RemoteFile, start: int, end: int) -> Iterator[bytes]:
        name = f"{self._url}/{file.name}".rstrip("/")
        if file.name not in self._links:
            self._sign([file.name])
        if link := self._links.get(file.name):
            try:
                yield from _read_range(client, link, name, file, start, end, as_stored=self._is_gcs)
                return
            except (web.Refused, NotFound):
                # The link has expired, or GCS reads a character of its name otherwise than it was signed.
                # An unsigned read gets the bytes all the same, or else the bucket's reason.
                self._links = {}
        yield from self._read_unsigned(name, file, start, end)

    def _read_unsigned(self, name: str, file: RemoteFile, start: int, end: int) -> Iterator[bytes]:
        for offset in range(start, max(end, 1), CHUNK_BYTES):
            try:
                yield self._opener.read(file.name, file.version, offset, min(CHUNK_BYTES, end - offset))
            except Conflict:
                raise SourceChanged(name) from None


def _read_range(
    client: httpx.Client,
    link: str,
    name: str,
    file: RemoteFile,
    start: int,
    end: int,
    as_stored: bool = False,
) -> Iterator[bytes]:
    is_part = (start, end) != (0, file.size)
    headers = {"Range": f"bytes={start}-{end - 1}"} if is_part else {}
    if as_stored:  # or GCS would unzip an object that is stored with gzip, and ignore the range
        headers["Accept-Encoding"] = "gzip"
    try:
        with web.opened(client, link, headers, name) as answer:
            found = web.describe(answer)
            if found.version != file.version or found.size not in (None, file.size):
                raise SourceChanged(name)
            if is_part and found.offset != start:
                raise Unavailable(f"{name} was asked for a range, and answered with other bytes")
            yield from answer.iter_raw()
    except web.PastTheEnd:
        raise SourceChanged(name) from None
