"""A repository whose bytes travel by signed URLs, to a bucket or to the head's file server."""

import itertools
import ssl
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, TypeVar

from rayfleet.errors import NotFound, Unavailable
from rayfleet.storage.carrying import Carrier, Refused, SendToHead
from rayfleet.storage.repository import MOST_IN_CALL, RENEW_SECONDS, Desk
from rayfleet.storage.transfers import Cancelled, IsCancelled

if TYPE_CHECKING:
    from tenacity import RetryCallState

_LOCATED_AHEAD = 200
_MOST_REFUSALS = 3
_CANCELLATION_NOTICED_WITHIN = 0.1
_Result = TypeVar("_Result")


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
        self._carrier = Carrier(head, tls, self._stop_if_cancelled)
        self._patience = patience
        self._cancelled = cancelled
        self._put_urls: dict[str, str] = {}
        self._get_urls: dict[str, str] = {}
        self._located_since = time.monotonic()
        self._expected: dict[str, None] = {}  # in their order
        self._locating = threading.Lock()

    def __enter__(self) -> "SignedRepository":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._carrier.close()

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
        url = self._put_urls.pop(name, None) or self._desk.offer_objects({name: len(data)}).get(name)
        try:
            if url is not None:
                self._carrier.request("PUT", url, {"content-length": str(len(data))}, data)
        except (Unavailable, Refused):
            self._forget_urls()
            raise

    def _get(self, name: str, offset: int, size: int | None) -> bytes:
        headers = {}
        if offset or size:
            last = offset + size - 1 if size else ""
            headers["range"] = f"bytes={offset}-{last}"
        try:
            status, data = self._carrier.request("GET", self._locate(name), headers)
        except (Unavailable, Refused):
            self._forget_urls()
            raise
        except NotFound:
            self._desk.locate_objects([name])  # so the head notices the loss, and takes a new upload
            raise
        if status == 200 and "range" in headers:  # a server may ignore the range
            return data[offset : offset + size if size else None]
        return data

    def _forget_urls(self) -> None:
        """Drop the URLs in hand after one has failed. They came from the same signer, for the same server."""
        self._put_urls.clear()
        self._get_urls.clear()

    def _locate(self, name: str) -> str:
        with self._locating:
            if time.monotonic() - self._located_since >= RENEW_SECONDS:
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

    def _patiently(self, call: Callable[..., _Result], *arguments: object) -> _Result:
        import tenacity

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type((Unavailable, Refused)),
            wait=tenacity.wait_random_exponential(multiplier=0.1, max=5),
            stop=_GivingUp(self._patience),
            sleep=self._pause,
            reraise=True,
        )
        return retrying(call, *arguments)

    def _pause(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while (left := until - time.monotonic()) > 0:
            self._stop_if_cancelled()
            time.sleep(min(left, _CANCELLATION_NOTICED_WITHIN))

    def _stop_if_cancelled(self) -> None:
        if self._cancelled and self._cancelled():
            raise Cancelled("The transfer was cancelled.")


class _GivingUp:
    """Says when to stop trying. Patience counts from the first failure, as one try can be long."""

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._deadline: float | None = None
        self._refusals = 0

    def __call__(self, state: "RetryCallState") -> bool:
        now = time.monotonic()
        self._deadline = self._deadline or now + self._patience
        if state.outcome and isinstance(state.outcome.exception(), Refused):
            self._refusals += 1
            return self._refusals >= _MOST_REFUSALS
        return now >= self._deadline
