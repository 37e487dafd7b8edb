"""Stands before every route: checks the token, its role and the body's limits, and words the errors."""

import asyncio
import logging
from collections.abc import AsyncIterator
from typing import Any

from pydantic_core import from_json
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rayfleet.errors import FleetError, InvalidInput, LimitExceeded
from rayfleet.protocol.wire import MOST_BODY_BYTES, MOST_NESTING, ErrorView, Forbidden, Role
from rayfleet.specs.units import MIB
from rayfleet_actors.head.api.context import refusal, reply
from rayfleet_actors.head.runtime import Runtime

_log = logging.getLogger(__name__)
_RANK: dict[Role, int] = {"read-only": 0, "submit": 1, "admin": 2}
# By the path's part after /v1/: the least role that may read, and that may do anything else.
_ROLES: dict[str, tuple[Role, Role]] = {
    "wait": ("read-only", "read-only"),
    "dry-run": ("read-only", "read-only"),
    "streams": ("submit", "submit"),
    "nodes": ("read-only", "admin"),
    "secrets": ("read-only", "admin"),
    "tokens": ("admin", "admin"),
}
_USUAL_ROLES: tuple[Role, Role] = ("read-only", "submit")
_BINARY = ("code", "streams")  # their routes read the body themselves


def is_open(method: str, path: str) -> bool:
    """Besides health, only the dashboard's own files, which hold no data."""
    return method in ("GET", "HEAD") and (path in ("/health", "/") or path.startswith("/dashboard/"))


class Guard:
    def __init__(self, app: ASGIApp, runtime: Runtime) -> None:
        self._app = app
        self._runtime = runtime

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        begun = False

        async def watched_send(message: Message) -> None:
            nonlocal begun
            begun = True
            await send(message)

        scope["rayfleet.runtime"] = self._runtime
        try:
            if not is_open(scope["method"], scope["path"]):
                receive = await self._admit(scope, receive)
            await self._app(scope, receive, watched_send)
        except ClientDisconnect:
            pass
        except asyncio.CancelledError:
            pass  # the server is closing, and would log it as the application's fault
        except Exception as error:
            if begun:
                raise  # the server drops the connection, so that the reply is not taken for whole
            if isinstance(error, FleetError):
                response = refusal(error)
            else:
                _log.exception("%s %r failed", scope["method"], scope["path"])
                text = (
                    f"The scheduler met a fault of its own ({type(error).__name__}); its log has the details."
                )
                response = reply(ErrorView(error="FleetError", message=text, problems=[]), 500)
            await response(scope, receive, send)

    async def _admit(self, scope: Scope, receive: Receive) -> Receive:
        headers = dict(scope["headers"])
        scheme, _, token = headers.get(b"authorization", b"").decode("latin-1").partition(" ")
        caller = self._runtime.tokens.identify(token.strip() if scheme.lower() == "bearer" else "")
        subject = scope["path"].removeprefix("/v1/").partition("/")[0]
        reads = scope["method"] in ("GET", "HEAD")
        needed = _ROLES.get(subject, _USUAL_ROLES)[0 if reads else 1]
        if _RANK[caller.role] < _RANK[needed]:
            raise Forbidden(
                f"This takes a token with the role {needed}, and {caller.user}'s is {caller.role}."
            )
        scope["rayfleet.caller"] = caller
        if subject in _BINARY or (reads and b"content-length" not in headers):
            return receive
        body = b"".join([part async for part in limited_body(Request(scope, receive), MOST_BODY_BYTES)])
        body = body.removeprefix(b"\xef\xbb\xbf")
        if body:
            _check_json(body)
            # Whatever was declared: `curl -d` calls everything a form.
            scope["headers"] = list((headers | {b"content-type": b"application/json"}).items())
        return _replaying(body, receive)


async def limited_body(request: Request, most_bytes: int) -> AsyncIterator[bytes]:
    """A declared length that is too large is refused before any of the body is read."""
    declared, size = request.headers.get("content-length", ""), 0
    if not (declared.isdecimal() and int(declared[:20]) > most_bytes):
        async for part in request.stream():
            if (size := size + len(part)) > most_bytes:
                break
            yield part
        else:
            return
    raise LimitExceeded(f"The request is over {most_bytes // MIB} MiB; send less at a time.")


def _check_json(body: bytes) -> None:
    too_deep = LimitExceeded(f"The JSON is nested over {MOST_NESTING} levels deep; flatten it.")
    try:
        level: list[Any] = [from_json(body, allow_inf_nan=False)]
    except ValueError as error:
        if "recursion limit" in str(error):
            raise too_deep from None
        raise InvalidInput(f"The body is not valid JSON in UTF-8: {error}") from None
    for _ in range(MOST_NESTING + 1):
        nests = [value for value in level if isinstance(value, dict | list)]
        if not nests:
            return
        level = [item for nest in nests for item in (nest.values() if isinstance(nest, dict) else nest)]
    raise too_deep


def _replaying(body: bytes, receive: Receive) -> Receive:
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay
