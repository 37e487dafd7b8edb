"""The services' part of the HTTP API."""

from contextlib import suppress
from typing import Annotated

from fastapi import Query, Request, Response
from pydantic import Field, SkipValidation
from typing_extensions import TypedDict

from rayfleet.errors import NotFound
from rayfleet.protocol.service_views import ServiceLogView, ServicePlanView, ServiceView
from rayfleet.protocol.wire import Forbidden
from rayfleet.specs.service import ServiceSpec
from rayfleet_actors.head.api.actions import Origin
from rayfleet_actors.head.api.context import LARGEST_NUMBER, Body, caller_of, look_up_for_dry_run, reply
from rayfleet_actors.head.api.guard import guarded_router, needs
from rayfleet_actors.head.services.pools import Services

router = guarded_router(tags=["services"])


class ServiceRequest(Body):
    service: SkipValidation[ServiceSpec]  # by the route, so that a problem's path is the one in the file
    submitter: Origin = Origin()
    force: bool = False
    new_token: bool = False


class ServiceScale(Body):
    replicas: int | None = Field(None, ge=0)
    min_scale: int | None = Field(None, ge=0)
    max_scale: int | None = Field(None, ge=0)


class ServiceToken(TypedDict):
    token: str


def _services(request: Request) -> Services:
    services: Services = request.app.state.services
    return services


async def _check_owner(request: Request, name: str) -> None:
    """Raise Forbidden unless the caller is an admin or the service's owner."""
    caller = caller_of(request)
    if caller.role == "admin":
        return
    owner = (await _services(request).show(name))["user"]
    if owner != caller.user:
        who = f"an admin, or {owner} with a submit token," if owner else "an admin"
        raise Forbidden(
            f"Only {who} may change {name} or read its token. Any submit token opens its address."
        )


@router.get("/v1/services", response_model=list[ServiceView])
@needs("read-only")
async def services(request: Request) -> Response:
    return reply(await _services(request).all())


@router.post("/v1/services", response_model=ServiceView)
@needs("submit")
async def deploy_service(request: Request, body: ServiceRequest) -> Response:
    """Create or update a service. Without `force`, the request is safe to repeat."""
    spec = ServiceSpec.parse(body.service)
    user = caller_of(request).user
    with suppress(NotFound):
        await _check_owner(request, spec.name)
    submitter = body.submitter.submitter()
    return reply(await _services(request).deploy(spec, user, submitter, body.force, body.new_token))


@router.post("/v1/dry-run/service", response_model=ServicePlanView)
@needs("read-only")
async def plan_service(request: Request, body: ServiceRequest) -> Response:
    spec = ServiceSpec.parse(body.service)
    user = caller_of(request).user
    await look_up_for_dry_run(request, [spec.action()])
    return reply(await _services(request).plan(spec, user, body.submitter.submitter(), body.force))


@router.get("/v1/services/{name}", response_model=ServiceView)
@needs("read-only")
async def service(request: Request, name: str) -> Response:
    return reply(await _services(request).show(name))


@router.delete("/v1/services/{name}", status_code=204)
@needs("submit")
async def delete_service(request: Request, name: str) -> Response:
    await _check_owner(request, name)
    await _services(request).delete(name)
    return Response(status_code=204)


@router.get("/v1/services/{name}/token", response_model=ServiceToken)
@needs("submit")
async def service_token(request: Request, name: str) -> Response:
    await _check_owner(request, name)
    return reply(ServiceToken(token=await _services(request).token(name)))


@router.post("/v1/services/{name}/scale", response_model=ServiceView)
@needs("submit")
async def scale_service(request: Request, name: str, body: ServiceScale) -> Response:
    await _check_owner(request, name)
    return reply(await _services(request).scale(name, body.replicas, body.min_scale, body.max_scale))


@router.get("/v1/services/{name}/logs", response_model=list[ServiceLogView])
@needs("read-only")
async def service_logs(
    request: Request,
    name: str,
    cursor: Annotated[list[str] | None, Query(description="REPLICA=CURSOR, from an earlier answer")] = None,
    tail: Annotated[int | None, Query(ge=0, le=LARGEST_NUMBER)] = None,
) -> Response:
    """More of each replica's log; an empty list once all is read."""
    cursors = {}
    for pair in cursor or ():
        replica, _, place = pair.partition("=")
        cursors[replica] = place
    return reply(await _services(request).logs(name, cursors, tail))
