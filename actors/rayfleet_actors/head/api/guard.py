"""Stands before every route: checks the token, the role that the route declares, and the body.

router = guarded_router(tags=["cluster"])

@router.get("/v1/nodes")
@needs("read-only")
async def nodes(request: Request) -> Response: ...
"""

import re
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, Literal, NamedTuple, TypeVar

from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute

from rayfleet.protocol.wire import Forbidden, Role
from rayfleet_actors.head.api.bodies import with_checked_json
from rayfleet_actors.head.api.context import runtime_of

Endpoint = TypeVar("Endpoint", bound=Callable[..., Any])
LeastRole = Role | Literal["anyone"]  # `anyone` needs no token, and is for routes that give no data

_RANK: dict[LeastRole, int] = {"anyone": 0, "read-only": 1, "submit": 2, "admin": 3}
_READING = ("GET", "HEAD")
_SECTION = re.compile(r"/v1/[^/]*|/[^/]*/?")


class Access(NamedTuple):
    role: LeastRole
    raw_body: bool = False  # the route reads its body itself, as bytes


def needs(role: LeastRole, *, raw_body: bool = False) -> Callable[[Endpoint], Endpoint]:
    """Declare the least role that may use a route. Write it below the route's own decorator."""

    def declare(endpoint: Endpoint) -> Endpoint:
        vars(endpoint)["access"] = Access(role, raw_body)
        return endpoint

    return declare


class GuardedRoute(APIRoute):
    """A route that admits each request before reading it. It cannot be made without a declared role."""

    def __init__(self, path: str, endpoint: Callable[..., Any], **options: Any) -> None:
        if "access" not in vars(endpoint):
            raise TypeError(f"The route {path} declares no role. Put @needs(ROLE) on {endpoint.__name__}.")
        self.access: Access = vars(endpoint)["access"]
        documented: dict[str, Any] = {"x-role": self.access.role}
        if self.access.role == "anyone":
            documented["security"] = []
        options["openapi_extra"] = documented | (options.get("openapi_extra") or {})
        super().__init__(path, endpoint, **options)

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        access = self.access

        async def guarded(request: Request) -> Response:
            return await handle(await admit(request, access))

        return guarded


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


async def admit(request: Request, access: Access) -> Request:
    """Give the request for the route to read, or raise why it is refused."""
    if access.role == "anyone":
        return request
    scope = request.scope
    headers = dict(scope["headers"])
    scheme, _, token = headers.get(b"authorization", b"").decode("latin-1").partition(" ")
    caller = runtime_of(request).tokens.identify(token.strip() if scheme.lower() == "bearer" else "")
    if _RANK[caller.role] < _RANK[access.role]:
        raise Forbidden(
            f"This takes a token with the role {access.role}, and {caller.user}'s is {caller.role}."
        )
    scope["rayfleet.caller"] = caller
    has_no_body = scope["method"] in _READING and b"content-length" not in headers
    if access.raw_body or has_no_body:
        return request
    return await with_checked_json(request)


def access_without_route(request: Request, routes: Iterable[GuardedRoute]) -> Access:
    """Say who may learn that a request has no route: whoever may use one of the routes beside it."""
    reads = request.method in _READING
    section = _section(request.scope["path"])
    beside = [
        route.access
        for route in routes
        if _section(route.path) == section and route.methods and ("GET" in route.methods) == reads
    ]
    usual = Access("read-only" if reads else "submit")
    return min(beside, key=lambda access: _RANK[access.role], default=usual)


def _section(path: str) -> str:
    """Give the start that a path shares with its neighbours: `/v1/tokens`, `/dashboard/` or `/health`."""
    match = _SECTION.match(path)
    return match[0] if match else path
