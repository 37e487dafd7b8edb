"""HTTP over kept-alive connections.

Built on http.client: a request costs a fraction of what it does in httpx, and so does the import.
"""

import hashlib
import os
import selectors
import socket
import ssl
import sys
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any, NamedTuple, Protocol

from rayfleet.client.session import Reply, Unreachable
from rayfleet.errors import Unauthorized
from rayfleet.storage.platforms import LONGEST_WAIT
from rayfleet.storage.repository import FILES_PROTOCOL

_CONNECT_TIME = 10.0
_MOST_IDLE = 16
_connections: "weakref.WeakSet[HTTPConnection]" = weakref.WeakSet()


class Endpoint(NamedTuple):
    host: str
    port: int
    token: str | None
    tls: bool = False
    prefix: str = ""

    @property
    def url(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{'https' if self.tls else 'http'}://{host}:{self.port}{self.prefix}"

    def __repr__(self) -> str:
        return self.url  # without the token


class Locator(Protocol):
    advice: str  # for when nothing answers

    def locate(self) -> Endpoint:
        """Say where the head is. Asked before each new connection, as a replaced head is elsewhere."""


class HttpTransport:
    """Sends requests over HTTP. It is safe to share between threads, to fork and to pickle.

    One `for_files` reaches only the file server, to which the head hands its connections for good.
    """

    def __init__(self, locator: Locator, *, for_files: bool = False) -> None:
        self.locator = locator
        self._for_files = for_files
        self._idle: list[tuple[HTTPConnection, Endpoint]] = []
        weakref.finalize(self, _close_all, self._idle)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.locator,)

    def send(self, method: str, target: str, headers: dict[str, str], body: bytes, timeout: float) -> Reply:
        connection, endpoint = self._reuse() or self._connect()
        try:
            connection.sock.settimeout(timeout)
            # A server that refuses a body does not read it, and its answer says why.
            with suppress(ConnectionError):
                headers = headers if self._for_files else headers | _credentials(endpoint)
                connection.request(method, endpoint.prefix + target, body or None, headers)
            if LONGEST_WAIT:
                _await_answer(connection.sock, timeout, LONGEST_WAIT)
            # Closed here, because its finalizer would swallow a Ctrl-C that came while it did that.
            with connection.getresponse() as response:
                answer = {name.lower(): value for name, value in response.getheaders()}
                reply = Reply(response.status, answer, response.read())
        except BaseException as error:
            connection.close()
            if isinstance(error, OSError | HTTPException):
                raise self._unreachable(endpoint, error, sent=True) from None
            raise
        if len(self._idle) < _MOST_IDLE and (reply.status < 400 or not body):
            self._idle.append((connection, endpoint))
        else:
            connection.close()
        return reply

    def keep_lease(self, lease_path: str) -> Callable[[], bool]:
        connection, endpoint = self._connect()

        def until_broken() -> bool:
            try:
                return connection.getresponse().status < 500
            except (OSError, HTTPException):
                return False
            finally:
                connection.close()

        with suppress(OSError):
            connection.sock.settimeout(None)
            connection.request("POST", f"{endpoint.prefix}{lease_path}/hold", b"", _credentials(endpoint))
        return until_broken

    def open_socket(self) -> tuple[socket.socket, Endpoint]:
        """Make a new connection, for the caller to use and to close."""
        connection, endpoint = self._connect()
        return connection.sock, endpoint

    def close(self) -> None:
        _close_all(self._idle)

    def _reuse(self) -> tuple[HTTPConnection, Endpoint] | None:
        while True:
            try:
                connection, endpoint = self._idle.pop()
            except IndexError:
                return None
            # An idle connection is readable only once the server has closed it.
            if connection.sock is not None and not _is_readable(connection.sock, 0):
                return connection, endpoint
            connection.close()

    def _connect(self) -> tuple[HTTPConnection, Endpoint]:
        endpoint = self.locator.locate()
        try:
            if endpoint.tls:
                connection: HTTPConnection = _connect_tls(endpoint, self._for_files)
            else:
                connection = HTTPConnection(endpoint.host, endpoint.port, timeout=_CONNECT_TIME)
                connection.connect()
        except OSError as error:
            raise self._unreachable(endpoint, error, sent=False) from None
        connection.auto_open = 0  # a silent reconnection would skip the check of the certificate
        _connections.add(connection)
        return connection, endpoint

    def _unreachable(self, endpoint: Endpoint, error: Exception, *, sent: bool) -> Unreachable:
        cause = getattr(error, "strerror", None) or str(error).strip()[:80] or type(error).__name__
        return Unreachable(f"No answer from {endpoint.url} ({cause}). {self.locator.advice}", sent=sent)


def _is_readable(sock: socket.socket, seconds: float) -> bool:
    with selectors.DefaultSelector() as watcher:
        watcher.register(sock, selectors.EVENT_READ)
        return bool(watcher.select(seconds))


def _await_answer(sock: socket.socket, timeout: float, step: float) -> None:
    """Wait in short steps, so that Ctrl-C need not wait for the end of a long poll."""
    give_up_at = time.monotonic() + timeout
    while not _is_readable(sock, step):
        if time.monotonic() > give_up_at:
            raise TimeoutError("timed out")


def _credentials(endpoint: Endpoint) -> dict[str, str]:
    return {"authorization": f"Bearer {endpoint.token}"} if endpoint.token else {}


def _connect_tls(endpoint: Endpoint, for_files: bool) -> HTTPSConnection:
    """Connect, and check the head's certificate.

    Where a head signs its own certificate, its tokens end in that certificate's fingerprint.
    """
    pinned = (endpoint.token or "").partition(".sha256-")[2]
    if pinned:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    else:
        context = ssl.create_default_context()
    if for_files:
        context.set_alpn_protocols([FILES_PROTOCOL, "http/1.1"])
    connection = HTTPSConnection(endpoint.host, endpoint.port, timeout=_CONNECT_TIME, context=context)
    try:
        connection.connect()
    except ssl.SSLCertVerificationError as error:
        raise Unauthorized(
            f"The certificate of {endpoint.url} is not trusted ({error.verify_message}). Set RAYFLEET_TOKEN "
            "to a token from `rayfleet token create`, or SSL_CERT_FILE to the certificate of its issuer."
        ) from None
    if pinned and hashlib.sha256(connection.sock.getpeercert(True) or b"").hexdigest() != pinned:
        connection.close()
        raise Unauthorized(
            f"{endpoint.url} is not the cluster that made this token: its certificate differs. "
            "Check the URL, or ask for a new token."
        )
    return connection


def _close_all(idle: list[tuple[HTTPConnection, Endpoint]]) -> None:
    while idle:
        idle.pop()[0].close()


def _disown_connections() -> None:
    """Drop the connections in a forked child, which must not use them or keep its parent's leases alive."""
    for connection in list(_connections):
        if connection.sock is not None and connection.sock.fileno() >= 0:
            os.close(connection.sock.detach())  # close() would wait for a reader that is not in the child
        connection.sock = None


if sys.platform != "win32":  # which has no fork
    os.register_at_fork(after_in_child=_disown_connections)
