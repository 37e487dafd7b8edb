"""The routes as one application. `python -m` of this module prints its OpenAPI document."""

import json
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from rayfleet.protocol.wire import ErrorView
from rayfleet_actors.admission.failed_logins import FailedLogins
from rayfleet_actors.head.api import (
    access,
    actions,
    cluster,
    dashboard,
    failures,
    files,
    function_workers,
    group_logs,
    leases,
    services,
    shutdown,
    streams,
    terminals,
    trees,
)
from rayfleet_actors.head.api.context import own_version
from rayfleet_actors.head.api.guard import GuardedRoute, guarded_router, needs, routes_of

_ROLES = (
    "Each operation's `x-role` is the least role whose token may use it: `read-only`, `submit` or `admin`. "
    "`anyone` needs no token. Only its owner or an admin may change an action, a lease or a service."
)

router = guarded_router(include_in_schema=False)


@router.get("/openapi.json")
@needs("read-only")
async def openapi(request: Request) -> dict[str, Any]:
    return document(request.app)


def build_app() -> FastAPI:
    app = FastAPI(
        title="rayfleet",
        description=_ROLES,
        version=own_version(),
        openapi_url=None,  # its pages would load scripts from outside
        redirect_slashes=False,
        telemetry={"tracing": False, "metrics": False, "logs": False},  # Ray's process has a global meter
        generate_unique_id_function=lambda route: route.name,
        responses={"4XX": {"model": ErrorView, "description": "Refused; nothing was changed"}},
        exception_handlers={
            RequestValidationError: failures.invalid_fields,
            HTTPException: failures.refused_by_fastapi,
        },
    )
    app.router.route_class = GuardedRoute
    app.add_middleware(failures.WordedErrors)
    # The busiest first, as routes are tried in order.
    busiest = (actions, files, trees, cluster, streams, terminals, leases)
    modules = (*busiest, access, services, shutdown, dashboard)
    routers = [*(module.router for module in modules), function_workers.router, group_logs.router, router]
    app.state.routes = routes_of(routers)
    app.state.streams = {}
    app.state.failed_logins = FailedLogins()
    app.state.page_files = dashboard.page_files()
    for each in routers:
        app.include_router(each)
    return app


def document(app: FastAPI) -> dict[str, Any]:
    schema = app.openapi()
    schema["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    return schema | {"security": [{"token": []}]}


if __name__ == "__main__":
    print(json.dumps(document(build_app()), indent=1))
