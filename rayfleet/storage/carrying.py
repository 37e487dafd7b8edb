"""Makes one request to a signed URL, and words what went wrong without showing the signature."""

import logging
import re
import ssl
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from rayfleet.errors import FleetError, NoRoom, NotFound, Unavailable

if TYPE_CHECKING:
    import httpx

# Takes a method, a target, headers, a body and a time-out. Gives a status, headers and a body.
SendToHead = Callable[[str, str, dict[str, str], bytes, float], tuple[int, Mapping[str, str], bytes]]

_SILENCE_SECONDS = 60.0
_LEAST_BYTES_A_SECOND = 8 * 2**10
_SLICE_BYTES = 2**18  # httpx copies what is left of a body after each write to the socket


class Refused(FleetError):
    """The server did not accept a URL or its bytes. A fresh URL may fare better."""


class Carrier:
    def __init__(
        self, head: SendToHead | None, tls: ssl.SSLContext | None, stop_if_cancelled: Callable[[], None]
    ) -> None:
        self._head = head
        self._tls = tls
        self._stop_if_cancelled = stop_if_cancelled
        self._clients: dict[bool, httpx.Client] = {}  # by whether they use TLS
        self._lock = threading.Lock()

    def close(self) -> None:
        with self._lock:
            while self._clients:
                self._clients.popitem()[1].close()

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
        import httpx

        slices = (body[start : start + _SLICE_BYTES] for start in range(0, len(body), _SLICE_BYTES))
        content = self._until_cancelled(slices) if body else None
        try:
            with self._client_for(url).stream(method, url, headers=headers, content=content) as response:
                # Not `read`, which would keep the bytes in a cycle until the collector runs.
                return response.status_code, b"".join(self._until_cancelled(response.iter_raw()))
        except httpx.HTTPError as error:
            cause = str(error) or type(error).__name__
            raise Unavailable(f"A transfer with {urlsplit(url).netloc} broke off: {cause}.") from None

    def _until_cancelled(self, parts: Iterable[bytes]) -> Iterator[bytes]:
        for part in parts:
            self._stop_if_cancelled()
            yield part

    def _client_for(self, url: str) -> "httpx.Client":
        is_secure = url.startswith("https:")
        with self._lock:
            if is_secure not in self._clients:
                self._clients[is_secure] = self._new_client(is_secure)
            return self._clients[is_secure]

    def _new_client(self, is_secure: bool) -> "httpx.Client":
        import httpx

        logging.getLogger("httpx").addFilter(_shows_no_signature)
        if not is_secure:  # it stays within the cluster, so it needs neither a proxy nor certificates
            unused = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            return httpx.Client(verify=unused, trust_env=False, timeout=_SILENCE_SECONDS)
        trusted = self._tls
        if trusted is None:
            trusted = httpx.create_ssl_context()
            trusted.load_default_certs()  # this machine's, which know a company's own issuer
        return httpx.Client(verify=trusted, timeout=_SILENCE_SECONDS)


def _shows_no_signature(record: logging.LogRecord) -> bool:
    """Drop the line that httpx logs for each request, if its URL is a signed one."""
    return "signature=" not in record.getMessage().lower()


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
