"""Makes one request to a signed URL, and words what went wrong without showing the signature.

Built on urllib3: receiving costs a quarter of the CPU that it does in httpx.
"""

import io
import logging
import re
import ssl
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import unquote, urlsplit

from rayfleet.errors import FleetError, NoRoom, NotFound, Unavailable

if TYPE_CHECKING:
    import urllib3

# Takes a method, a target, headers, a body and a time-out. Gives a status, headers and a body.
SendToHead = Callable[[str, str, dict[str, str], bytes, float], tuple[int, Mapping[str, str], bytes]]

_SILENCE_SECONDS = 60.0
_LEAST_BYTES_A_SECOND = 8 * 2**10
_SLICE_BYTES = 2**19  # the time-out and cancellation apply to each
_MOST_CONNECTIONS = 64  # kept open to one server
_AS_IT_COMES: dict[str, Any] = {"redirect": False, "preload_content": False, "decode_content": False}
_Part = TypeVar("_Part")


class Refused(FleetError):
    """The server did not accept a URL or its bytes. A fresh URL may fare better."""


class Carrier:
    def __init__(
        self, head: SendToHead | None, tls: ssl.SSLContext | None, stop_if_cancelled: Callable[[], None]
    ) -> None:
        self._head = head
        self._tls = tls
        self._stop_if_cancelled = stop_if_cancelled
        self._pools: dict[tuple[str, str], urllib3.PoolManager] = {}  # by scheme and server
        self._lock = threading.Lock()

    def close(self) -> None:
        with self._lock:
            self._pools.clear()  # a pool closes its connections when it is dropped

    def request(self, method: str, url: str, headers: dict[str, str], body: bytes = b"") -> tuple[int, bytes]:
        """Give the status and the body of a success. Raises Unavailable if another try may help."""
        server = urlsplit(url).netloc
        send = self._send_directly if server else self._send_to_head
        try:
            status, data = send(method, url, headers, body)
        except Unavailable as error:
            raise Unavailable(_without_queries(str(error))) from None
        if status not in range(200, 300):
            raise _failure(server or "The head", status, data)
        return status, data

    def _send_to_head(self, method: str, url: str, headers: dict[str, str], body: bytes) -> tuple[int, bytes]:
        if self._head is None:
            raise FleetError("The head named its file server without an address, and there is no way to it.")
        # A socket's time-out is for the whole of a body, however well that is moving.
        timeout = _SILENCE_SECONDS + len(body) / _LEAST_BYTES_A_SECOND
        status, _, data = self._head(method, url, headers, body, timeout)
        return status, data

    def _send_directly(
        self, method: str, url: str, headers: dict[str, str], body: bytes
    ) -> tuple[int, bytes]:
        import urllib3

        whole = memoryview(body)
        slices = (whole[start : start + _SLICE_BYTES] for start in range(0, len(body), _SLICE_BYTES))
        content: Any = self._until_cancelled(slices) if body else None
        received = io.BytesIO()
        try:
            pool = self._pool_for(url)
            with pool.urlopen(method, url, body=content, headers=headers, **_AS_IT_COMES) as response:
                received.writelines(
                    self._until_cancelled(response.stream(_SLICE_BYTES, decode_content=False))
                )
        except urllib3.exceptions.HTTPError as error:
            raise Unavailable(f"A transfer with {urlsplit(url).netloc} broke off: {_cause(error)}.") from None
        return response.status, received.getvalue()

    def _until_cancelled(self, parts: Iterable[_Part]) -> Iterator[_Part]:
        for part in parts:
            self._stop_if_cancelled()
            yield part

    def _pool_for(self, url: str) -> "urllib3.PoolManager":
        scheme, server, *_ = urlsplit(url)
        with self._lock:
            if (scheme, server) not in self._pools:
                self._pools[scheme, server] = self._new_pool(scheme, server)
            return self._pools[scheme, server]

    def _new_pool(self, scheme: str, server: str) -> "urllib3.PoolManager":
        from urllib.request import getproxies, proxy_bypass

        import urllib3

        logging.getLogger("urllib3.connectionpool").addFilter(_shows_no_signature)
        options: dict[str, Any] = {
            "maxsize": _MOST_CONNECTIONS,
            "retries": False,
            "timeout": _SILENCE_SECONDS,
        }
        if scheme != "https":  # it stays within the cluster, so it needs neither a proxy nor certificates
            return urllib3.PoolManager(**options)
        options["ssl_context"] = self._tls or _usual_trust()
        proxy = getproxies().get("https")
        if not proxy or proxy_bypass(server):
            return urllib3.PoolManager(**options)
        address = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
        log_in = urllib3.make_headers(proxy_basic_auth=unquote(address.auth)) if address.auth else None
        return urllib3.ProxyManager(address._replace(auth=None).url, proxy_headers=log_in, **options)


def _usual_trust() -> ssl.SSLContext:
    """Trust this machine's issuers, which may include a company's own, and the public ones in any case."""
    import certifi

    context = ssl.create_default_context()
    context.load_verify_locations(certifi.where())
    return context


def _shows_no_signature(record: logging.LogRecord) -> bool:
    """Drop the line that urllib3 logs for a request, if its URL is a signed one."""
    return "signature=" not in record.getMessage().lower()


def _cause(error: BaseException) -> str:
    """Give the reason, without the wrapper that urllib3 has put around it."""
    inner = error.__cause__ or error.__context__ or error
    return getattr(inner, "strerror", None) or str(inner) or type(inner).__name__


def _failure(server: str, status: int, body: bytes) -> FleetError:
    said = _reason(body[:2000].decode(errors="replace"))
    if status == 507:
        return NoRoom(f"{server} has no room for these files. {said}".strip())
    message = f"{server} answered a transfer with status {status}. {said}".strip()
    if status == 404:
        return NotFound(message)
    if status >= 500 or status in (408, 429) or said == "RequestTimeout.":
        return Unavailable(message)
    return Refused(f"{message} Check fleet.storage, and the head's permissions and clock.")


def _reason(answer: str) -> str:
    """Give the file server's own words. A bucket's can quote the signature, so only their code is given."""
    if not answer.lstrip().startswith(("<", "{")):
        return _without_queries(answer).strip()[:500]
    code = re.search(r"<Code>(\w+)</Code>", answer)
    return f"{code[1]}." if code else ""


def _without_queries(text: str) -> str:
    return re.sub(r"\?\S+", "", text)
