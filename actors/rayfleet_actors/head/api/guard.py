"""Stands before every route: checks the token, the role that the route declares, and the body.

router = guarded_router(tags=["cluster"])

@router.get("/v1/nodes")
@needs("read-only")
async def nodes(request: Request) -> Response: ...
"""

import asyncio
import re
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, Literal, NamedTuple, TypeVar

from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute

from rayfleet.errors import Unauthorized
from rayfleet.protocol.wire import MOST_BODY_BYTES, Forbidden, Role
from rayfleet.specs.units import MIB
from rayfleet_actors.admission import failed_logins
from rayfleet_actors.head.access.tokens import Caller
from rayfleet_actors.head.api.bodies import with_checked_json
from rayfleet_actors.head.api.context import TooManyFailures, runtime_of
from rayfleet_actors.head.artifacts.serving.connections import let_in, visitor_of

Endpoint = TypeVar("Endpoint", bound=Callable[..., Any])
LeastRole = Role | Literal["anyone"]  # `anyone` needs no token, and is for routes that give no data

_RANK: dict[LeastRole, int] = {"anyone": 0, "read-only": 1, "submit": 2, "admin": 3}
_READING = ("GET", "HEAD")
_BATCH_FIELDS = {"actions", "ids"}
_MOST_BYTES_WITHOUT_A_BATCH = MIB
_SECTION = re.compile(r"/v1/[^/]*|/[^/]*/?")


class Access(NamedTuple):
    role: LeastRole
    most_json_bytes: int  # 0 for a route that takes no JSON, of whose body nothing is read here


def needs(role: LeastRole) -> Callable[[Endpoint], Endpoint]:
    """Declare the least role that may use a route. Write it below the route's own decorator."""

    def declare(endpoint: Endpoint) -> Endpoint:
        vars(endpoint)["role"] = role
        return endpoint

    return declare


class GuardedRoute(APIRoute):
    """A route that admits each request before reading it. It cannot be made without a declared role."""

    def __init__(self, path: str, endpoint: Callable[..., Any], **options: Any) -> None:
        if "role" not in vars(endpoint):
            raise TypeError(f"The route {path} declares no role. Put @needs(ROLE) on {endpoint.__name__}.")
        role: LeastRole = vars(endpoint)["role"]
        documented: dict[str, Any] = {"x-role": role}
        if role == "anyone":
            documented["security"] = []
        options["openapi_extra"] = documented | (options.get("openapi_extra") or {})
        super().__init__(path, endpoint, **options)

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        self.access = Access(vars(self.endpoint)["role"], self._most_json_bytes())
        role, most_bytes = self.access

        async def guarded(request: Request) -> Response:
            await admit(request, role)
            if most_bytes:
                request = await with_checked_json(request, most_bytes)
            return await handle(request)

        return guarded

    def _most_json_bytes(self) -> int:
        if self.body_field is None:
            return 0
        fields = getattr(self.body_field.field_info.annotation, "model_fields", ())
        return MOST_BODY_BYTES if _BATCH_FIELDS.intersection(fields) else _MOST_BYTES_WITHOUT_A_BATCH


def guarded_router(**options: Any) -> APIRouter:
    return APIRouter(route_class=GuardedRoute, **options)


def routes_of(routers: Iterable[APIRouter]) -> list[GuardedRoute]:
    """List the routers' routes, or raise TypeError for one that would be served unguarded."""
    routes = []
    for router in routers:
        for route in router.routes:
            if not isinstance(route, GuardedRoute):
                raise TypeError(
                    f"{route!r} is not guarded. Define it on a guarded_router(), with @needs(ROLE)."
                )
            routes.append(route)
    return routes


async def admit(request: Request, role: LeastRole) -> None:
    """Note who the caller is, or raise why they are refused. Nothing of the body is read."""
    if role == "anyone":
        return
    caller = await _identify(request)
    let_in(request.scope, caller.user)
    if _RANK[caller.role] < _RANK[role]:
        holder = caller.user or "an action"
        raise Forbidden(f"This takes a token with the role {role}, and {holder}'s is {caller.role}.")
    request.scope["rayfleet.caller"] = caller


async def _identify(request: Request) -> Caller:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    try:
        return runtime_of(request).tokens.identify(token.strip() if scheme.lower() == "bearer" else "")
    except Unauthorized as error:
        visitor = visitor_of(request.scope)
        if visitor and request.app.state.failed_logins.is_one_too_many(visitor.address, token):
            await asyncio.sleep(failed_logins.PAUSE_SECONDS)
            raise TooManyFailures(f"{error} {failed_logins.TOO_MANY}") from None
        raise


def role_without_route(request: Request, routes: Iterable[GuardedRoute]) -> LeastRole:
    """Say who may learn that a request has no route: whoever may use one of the routes beside it."""
    reads = request.method in _READING
    section = _section(request.scope["path"])
    beside = [
        route.access.role
        for route in routes
        if _section(route.path) == section and route.methods and ("GET" in route.methods) == reads
    ]
    usual: LeastRole = "read-only" if reads else "submit"
    return min(beside, key=lambda role: _RANK[role], default=usual)


def _section(path: str) -> str:
    """Give the start that a path shares with its neighbours: `/v1/tokens`, `/dashboard/` or `/health`."""
    match = _SECTION.match(path)
    return match[0] if match else path
