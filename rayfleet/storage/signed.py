"""A repository whose bytes travel by signed URLs, to a bucket or to the head's file server."""

import itertools
import re
import ssl
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, TypeVar
from urllib.parse import urlsplit

from rayfleet.errors import FleetError, NoRoom, NotFound, Unavailable
from rayfleet.storage.repository import MOST_IN_CALL, RENEW_SECONDS, Desk
from rayfleet.storage.transfers import Cancelled, IsCancelled

if TYPE_CHECKING:
    import httpx

_LOCATED_AHEAD = 200
_SILENCE_SECONDS = 60.0
_SLICE_BYTES = 2**20  # httpx copies what is left of a body after each write to the socket
_MOST_REFUSALS = 3
_Result = TypeVar("_Result")

# Takes a method, a target, headers, a body and a time-out. Gives a status, headers and a body.
SendToHead = Callable[[str, str, dict[str, str], bytes, float], tuple[int, Mapping[str, str], bytes]]


class _Refused(FleetError):
    """The server did not accept a URL or its bytes. A fresh URL may fare better."""


class SignedRepository:
    """Gets URLs from a desk, and uses them. It sends no credentials but the URL itself.

    A URL with no host is one of the head's file server. It is given to `head`, which raises Unavailable if
    nothing answers. Any other goes to a client of the repository's own, which trusts `tls`.
    What fails with Unavailable is tried again for `patience` seconds. Close it after use.
    """

    def __init__(
        self,
        desk: Desk,
        *,
        head: SendToHead | None = None,
        tls: ssl.SSLContext | None = None,
        patience: float = 120.0,
        cancelled: IsCancelled | None = None,
    ) -> None:
        self._desk = desk
        self._head = head
        self._tls = tls
        self._patience = patience
        self._cancelled = cancelled
        self._clients: dict[bool, httpx.Client] = {}  # by whether they use TLS
        self._put_urls: dict[str, str] = {}
        self._get_urls: dict[str, str] = {}
        self._located_since = time.monotonic()
        self._expected: dict[str, None] = {}  # in their order
        self._locating = threading.Lock()
        self._connecting = threading.Lock()

    def __enter__(self) -> "SignedRepository":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self._connecting:
            while self._clients:
                self._clients.popitem()[1].close()

    def find(self, tree: str) -> str | None:
        return self._patiently(self._desk.find_tree, tree)

    def missing(self, sizes: Mapping[str, int]) -> set[str]:
        absent: set[str] = set()
        unasked = iter(sizes.items())
        while batch := dict(itertools.islice(unasked, MOST_IN_CALL)):
            urls = self._patiently(self._desk.offer_objects, batch)
            self._put_urls.update(urls)
            absent.update(urls)
        return absent

    def put(self, object: str, data: bytes) -> None:
        self._patiently(self._put, object, data)

    def commit(self, manifest: str) -> None:
        self._patiently(self._desk.commit_tree, manifest)

    def expect(self, objects: Sequence[str]) -> None:
        with self._locating:
            self._expected = dict.fromkeys(objects)

    def get(self, object: str, offset: int = 0, size: int | None = None) -> bytes:
        return b"" if size == 0 else self._patiently(self._get, object, offset, size)

    def _put(self, name: str, data: bytes) -> None:
        # A URL is used once, so every further try has a fresh one.
        url = self._put_urls.pop(name, None) or self._desk.offer_objects({name: len(data)}).get(name)
        if url is not None:
            self._request("PUT", url, {"content-length": str(len(data))}, data)

    def _get(self, name: str, offset: int, size: int | None) -> bytes:
        headers = {"accept-encoding": "identity"}
        if offset or size:
            last = offset + size - 1 if size else ""
            headers["range"] = f"bytes={offset}-{last}"
        try:
            status, data = self._request("GET", self._locate(name), headers)
        except (Unavailable, _Refused):
            self._get_urls.clear()  # they were signed together, for the same server
            raise
        if status == 200 and "range" in headers:  # a server may ignore the range
            return data[offset : offset + size if size else None]
        return data

    def _locate(self, name: str) -> str:
        with self._locating:
            if time.monotonic() - self._located_since > RENEW_SECONDS:
                self._get_urls.clear()
                self._located_since = time.monotonic()
            url = self._get_urls.get(name)
            if url is None:
                unlocated = (other for other in self._expected if other not in self._get_urls)
                names = dict.fromkeys([name, *itertools.islice(unlocated, _LOCATED_AHEAD)])
                urls = self._desk.locate_objects(list(names))
                self._get_urls.update(urls)
                url = urls[name]
            self._expected.pop(name, None)
            return url

    def _request(
        self, method: str, url: str, headers: dict[str, str], body: bytes = b""
    ) -> tuple[int, bytes]:
        server = urlsplit(url).netloc
        try:
            if not server and self._head:
                status, _, data = self._head(method, url, headers, body, _SILENCE_SECONDS)
            else:
                status, data = self._send(method, url, headers, body)
        except Unavailable as error:
            raise Unavailable(_without_queries(str(error))) from None
        if status not in range(200, 300):
            raise _failure(server or "The head", status, data)
        return status, data

    def _send(self, method: str, url: str, headers: dict[str, str], body: bytes) -> tuple[int, bytes]:
        import httpx

        client = self._client_for(url)
        content = _slices(body) if body else None
        try:
            with client.stream(method, url, headers=headers, content=content) as response:
                # Not `read`, which would keep the bytes in a cycle until the collector runs.
                return response.status_code, b"".join(response.iter_raw())
        except httpx.HTTPError as error:
            cause = str(error) or type(error).__name__
            raise Unavailable(f"A transfer with {urlsplit(url).netloc} broke off: {cause}.") from None

    def _client_for(self, url: str) -> "httpx.Client":
        import httpx

        is_secure = url.startswith("https:")
        with self._connecting:
            if is_secure not in self._clients:
                # Plain HTTP stays within the cluster, so it needs neither a proxy nor certificates.
                trusted = (self._tls or True) if is_secure else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
                self._clients[is_secure] = httpx.Client(
                    verify=trusted, trust_env=is_secure, timeout=_SILENCE_SECONDS
                )
            return self._clients[is_secure]

    def _patiently(self, call: Callable[..., _Result], *arguments: object) -> _Result:
        import tenacity

        def has_been_refused_enough(state: tenacity.RetryCallState) -> bool:
            failure = state.outcome.exception() if state.outcome else None
            refusals.extend([failure] if isinstance(failure, _Refused) else [])
            return len(refusals) >= _MOST_REFUSALS

        refusals: list[_Refused] = []
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type((Unavailable, _Refused)),
            wait=tenacity.wait_random_exponential(multiplier=0.1, max=5),
            stop=tenacity.stop_after_delay(self._patience) | has_been_refused_enough,  # type: ignore[operator]
            sleep=self._pause,
            reraise=True,
        )
        return retrying(call, *arguments)

    def _pause(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while not (self._cancelled and self._cancelled()):
            left = until - time.monotonic()
            if left <= 0:
                return
            time.sleep(min(left, 0.1))
        raise Cancelled("The transfer was cancelled.")


def _slices(data: bytes) -> Iterator[bytes]:
    for start in range(0, len(data), _SLICE_BYTES):
        yield data[start : start + _SLICE_BYTES]


def _failure(server: str, status: int, body: bytes) -> FleetError:
    text = body[:2000].decode(errors="replace")
    # A bucket's answer can quote the signature, so only its code is shown.
    code = re.search(r"<Code>(\w+)</Code>", text)
    said = code[1] if code else "" if "<" in text else _without_queries(text[:300]).strip()
    if status == 507:
        return NoRoom(said if said and not code else f"{server} has no room left. Free some space there.")
    message = f"{server} answered a transfer with status {status}. {said}".strip()
    if status == 404:
        return NotFound(message)
    if status >= 500 or status in (408, 429) or said == "RequestTimeout":
        return Unavailable(message)
    return _Refused(f"{message.rstrip('.')}. Check fleet.storage, and the head's permissions and clock.")


def _without_queries(text: str) -> str:
    return re.sub(r"\?\S+", "", text)
