"""What changes in a message on its way through: its path, its hop's headers, and the fleet's tokens."""

import json
import re
from dataclasses import dataclass
from http import HTTPStatus
from urllib.parse import unquote_to_bytes

from rayfleet_actors.admission.failed_logins import WINDOW_SECONDS
from rayfleet_actors.gateway.wire import Head, Headers
from rayfleet_actors.protocol.gateway import token_digest

_TARGET = re.compile(rb"(?:https?://[^/]*)?/([^/?]*)([^?]*)\??(.*)", re.DOTALL)
_OF_ONE_HOP = frozenset(
    b"connection keep-alive proxy-connection proxy-authorization te trailer transfer-encoding upgrade "
    b"content-length".split()
)
_TOKEN_HEADERS = (b"x-rayfleet-token", b"x-ray-authorization")
_SHARED_TOKEN_HEADERS = (b"authorization", b"x-api-key")  # which may hold the replica's own token instead
_NOT_FORWARDED = _OF_ONE_HOP | {
    b"expect",
    b"forwarded",
    b"x-forwarded-for",
    b"x-forwarded-host",
    b"x-forwarded-prefix",
    b"x-forwarded-proto",
    *_TOKEN_HEADERS,
}
_TOKEN_PARAMETER = b"rayfleet_token="
# Cookies ignore ports, so a browser sends those of both dashboards to every service.
_DASHBOARD_COOKIES = (b"ray-authentication-token", b"rayfleet")
_UPGRADE = b"connection: upgrade\r\nupgrade: websocket\r\n"
_CHUNKED = b"transfer-encoding: chunked\r\n"
_ADVICE = {
    401: b"www-authenticate: Bearer\r\n",
    429: b"retry-after: %d\r\n" % WINDOW_SECONDS,
    503: b"retry-after: 1\r\n",
}
_PHRASES = {status.value: status.phrase.encode() for status in HTTPStatus}


@dataclass(slots=True)
class Request:
    head: Head
    service: str
    path: bytes  # what follows /NAME
    query: bytes  # without the fleet's tokens
    headers: Headers  # without the fleet's tokens
    tokens: list[str]  # the digests of those
    host: bytes
    expects_continue: bool


def read_request(head: Head, our_tokens: frozenset[str]) -> Request:
    match = _TARGET.fullmatch(head.target)
    service, path, query = match.groups() if match else (b"", b"", b"")
    tokens: list[str] = []
    headers = []
    host = b""
    expects = False
    if _TOKEN_PARAMETER in query:
        query, tokens = _take_tokens_from(query)
    for name, value in head.headers:
        if name in _NOT_FORWARDED:
            if name in _TOKEN_HEADERS:
                tokens.append(_digest_of(value))
            expects = expects or name == b"expect"
            continue
        if name == b"host":
            host = value
        elif name in _SHARED_TOKEN_HEADERS and (digest := _digest_of(value)) in our_tokens:
            tokens.append(digest)
            continue
        elif name == b"cookie":
            value = _without_dashboard_cookies(value)
        elif name == b"referer" and _TOKEN_PARAMETER in value:
            value = value.partition(b"?")[0]
        headers.append((name, value))
    return Request(head, service.decode("latin-1"), path, query, headers, tokens, host, expects)


def credentials_of(request: Request) -> tuple[str | bytes, ...]:
    """Give all that a request has offered as a token, known or not."""
    return (*request.tokens, *(value for name, value in request.headers if name in _SHARED_TOKEN_HEADERS))


def _take_tokens_from(query: bytes) -> tuple[bytes, list[str]]:
    """Give the query without its token parameters, and the digests of those."""
    kept = []
    tokens = []
    for parameter in query.split(b"&"):
        if parameter.startswith(_TOKEN_PARAMETER):
            tokens.append(token_digest(unquote_to_bytes(parameter.removeprefix(_TOKEN_PARAMETER))))
        else:
            kept.append(parameter)
    return b"&".join(kept), tokens


def _without_dashboard_cookies(header: bytes) -> bytes:
    kept = [cookie for cookie in header.split(b";") if not cookie.lstrip().startswith(_DASHBOARD_COOKIES)]
    return b";".join(kept).lstrip()


def request_head(request: Request, peer: bytes, scheme: bytes, keep_prefix: bool) -> bytes:
    head = request.head
    lines = [b"%s: %s\r\n" % header for header in request.headers]
    if not request.host:
        lines.append(b"host: localhost\r\n")
    if head.websocket:
        lines.append(_UPGRADE)
    elif head.chunked:
        lines.append(_CHUNKED)
    elif head.length is not None:
        lines.append(b"content-length: %d\r\n" % head.length)
    prefix = b"/" + request.service.encode()
    if keep_prefix:
        path = prefix + request.path
    else:
        path = request.path or b"/"
        # Only for a prefix that was taken off: frameworks add it to the path that they see.
        lines.append(b"x-forwarded-prefix: %s\r\n" % prefix)
    target = b"%s?%s" % (path, request.query) if request.query else path
    return b"%s %s HTTP/1.1\r\n%sx-forwarded-for: %s\r\nx-forwarded-proto: %s\r\n\r\n" % (
        head.method,
        target,
        b"".join(lines),
        peer,
        scheme,
    )


def response_head(
    response: Head, request: Request, scheme: bytes, *, keep_prefix: bool, chunked: bool, close: bool
) -> bytes:
    lines = [
        b"%s: %s\r\n"
        % (name, _relocated(value, request, scheme, keep_prefix) if name == b"location" else value)
        for name, value in response.headers
        if name not in _OF_ONE_HOP
    ]
    if response.websocket:
        lines.append(_UPGRADE)
    else:
        if chunked:
            lines.append(_CHUNKED)
        elif response.length is not None:
            lines.append(b"content-length: %d\r\n" % response.length)
        if close or request.head.version == "1.0":
            lines.append(b"connection: close\r\n" if close else b"connection: keep-alive\r\n")
    return b"%s%s\r\n" % (status_line(response.status), b"".join(lines))


def status_line(status: int) -> bytes:
    return b"HTTP/1.1 %d %s\r\n" % (status, _PHRASES.get(status, b""))


def own_response(status: int, message: str, *, with_body: bool = True) -> bytes:
    body = json.dumps({"error": message}).encode() + b"\n"
    return (
        b"%scontent-type: application/json\r\ncontent-length: %d\r\n%s"
        b"x-content-type-options: nosniff\r\nconnection: close\r\n\r\n%s"
        % (status_line(status), len(body), _ADVICE.get(status, b""), body if with_body else b"")
    )


def _digest_of(credentials: bytes) -> str:
    return token_digest(credentials.strip().rpartition(b" ")[2])


def _relocated(location: bytes, request: Request, scheme: bytes, keep_prefix: bool) -> bytes:
    """Put back into a redirect the prefix that was taken off, or it would lead to another service."""
    origin, prefix = b"", b"/%s/" % request.service.encode()
    for own in (b"http://%s/" % request.host, b"https://%s/" % request.host):
        if location.startswith(own):
            origin, location = b"%s://%s" % (scheme, request.host), location[len(own) - 1 :]
    if location.startswith(b"/") and not keep_prefix and not location.startswith((b"//", prefix)):
        location = prefix + location[1:]
    return origin + location
