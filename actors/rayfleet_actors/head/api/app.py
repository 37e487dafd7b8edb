"""The routes as one application. `python -m` of this module prints its OpenAPI document."""

import json
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from rayfleet.errors import FleetError, InvalidInput, NotFound
from rayfleet.protocol.wire import ErrorView
from rayfleet.specs.fields import InvalidFields, problem_of
from rayfleet_actors.head.api import access, actions, cluster, dashboard, files, leases, services, streams
from rayfleet_actors.head.api.context import refusal

# The busiest first, as routes are tried in order.
_ROUTERS = [module.router for module in (actions, files, cluster, streams, leases, access, services)]
_MOST_PROBLEMS = 10


def build_app() -> FastAPI:
    app = FastAPI(
        title="rayfleet",
        version=cluster.own_version(),
        openapi_url=None,  # its pages would load scripts from outside
        redirect_slashes=False,
        telemetry={"tracing": False, "metrics": False, "logs": False},  # Ray's process has a global meter
        generate_unique_id_function=lambda route: route.name,
        responses={"4XX": {"model": ErrorView, "description": "Refused; nothing was changed"}},
        exception_handlers={RequestValidationError: _invalid, HTTPException: _unrouted},
    )
    app.state.streams = {}
    for router in _ROUTERS:
        app.include_router(router)
    dashboard.mount(app)

    @app.get("/openapi.json", include_in_schema=False)
    async def openapi() -> dict[str, Any]:
        return document(app)

    return app


def document(app: FastAPI) -> dict[str, Any]:
    schema = app.openapi()
    schema["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    return schema | {"security": [{"token": []}]}


async def _invalid(request: Request, error: RequestValidationError) -> Response:
    problems = []
    for detail in error.errors()[:_MOST_PROBLEMS]:
        detail["loc"] = detail["loc"][1:] or detail["loc"]  # without `body` or `query`
        if request.scope["path"].startswith("/v1/secrets/"):
            detail["input"] = ...  # never repeated, even when it is wrong
        problems.append(problem_of(detail, ()))
    return refusal(InvalidFields(problems))


async def _unrouted(request: Request, error: HTTPException) -> Response:
    route = f"{request.method} {request.scope['path'][:200]}"
    cause: FleetError = InvalidInput(f"{route}: {error.detail}")
    if error.status_code in (404, 405):
        cause = NotFound(f"This cluster has no route {route}. It runs rayfleet {cluster.own_version()}.")
    response = refusal(cause)
    response.status_code = error.status_code
    response.headers.update(error.headers or {})
    return response


if __name__ == "__main__":
    print(json.dumps(document(build_app()), indent=1))
