"""A browser's CORS preflight to a guarded service, which cannot carry a token.

Anyone may send one, so it never waits for a replica, counts as no load, and carries nothing but CORS.
"""

import asyncio
import contextlib
from dataclasses import replace

from rayfleet_actors.gateway.balancer import Balancer
from rayfleet_actors.gateway.headers import Request, request_head, status_line
from rayfleet_actors.gateway.replica import Replica
from rayfleet_actors.gateway.wire import Broken, Head, Headers

_ANSWER_SECONDS = 10
_METHOD = b"access-control-request-method"
# What a preflight asks, and the header that grants it.
_GRANTS = {
    b"origin": b"access-control-allow-origin",
    _METHOD: b"access-control-allow-methods",
    b"access-control-request-headers": b"access-control-allow-headers",
}
_PASSED_ON = (b"host", b"origin", b"access-control-")
_PASSED_BACK = (b"access-control-", b"vary")


def is_preflight(request: Request) -> bool:
    head = request.head
    if head.method != b"OPTIONS" or head.length or head.chunked or head.websocket:
        return False
    return {b"origin", _METHOD} <= {name for name, _ in request.headers}


async def answer_preflight(request: Request, balancer: Balancer, peer: bytes, scheme: bytes) -> bytes:
    """Give a free replica's answer, or else leave to send the request itself, which needs the token."""
    asked = _only(request.headers, _PASSED_ON)
    with balancer.spare_replica() as replica, contextlib.suppress(Broken, TimeoutError):
        if replica:
            bare = replace(request, headers=asked, query=b"")
            response = await _ask(replica, request_head(bare, peer, scheme, replica.endpoint.keep_prefix))
            if response.status >= 200:
                return _without_body(response.status, _only(response.headers, _PASSED_BACK))
    granted = [(_GRANTS[name], value) for name, value in asked if name in _GRANTS]
    # The browser must not remember it, as the replica may be stricter.
    terms = [(b"access-control-allow-credentials", b"true"), (b"access-control-max-age", b"0")]
    return _without_body(204, granted + terms)


async def _ask(replica: Replica, opening: bytes) -> Head:
    async with asyncio.timeout(_ANSWER_SECONDS):
        upstream = await replica.connection()
        try:
            await upstream.send(opening)
            return await upstream.head()
        finally:
            upstream.close()


def _only(headers: Headers, beginnings: tuple[bytes, ...]) -> Headers:
    return [(name, value) for name, value in headers if name.startswith(beginnings)]


def _without_body(status: int, headers: Headers) -> bytes:
    lines = b"".join(b"%s: %s\r\n" % header for header in headers)
    return status_line(status) + lines + b"content-length: 0\r\nconnection: close\r\n\r\n"
