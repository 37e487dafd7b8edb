"""Slices for users' own Ray actors and tasks."""

import asyncio
import time

from fastapi import Request, Response

from rayfleet.errors import NotFound
from rayfleet.protocol.views import ENDED_STATES, LeaseView
from rayfleet_actors.head.api.actions import Accepted, Submission
from rayfleet_actors.head.api.context import Wait, caller_of, own_action, reply, runtime_of, scheduler_of
from rayfleet_actors.head.api.guard import guarded_router, needs

router = guarded_router(tags=["leases"])
_RENEW_EVERY = 1.0
_RELEASE_SECONDS = 10.0  # its processes have five of them before they are killed


@router.post("/v1/leases", response_model=Accepted)
@needs("submit")
async def reserve(request: Request, body: Submission) -> Response:
    """Queue for room. A lease ends once nobody has kept it for 10 seconds."""
    user = caller_of(request).user
    submitter = body.submitter.submitter()
    ids = scheduler_of(request).submit(body.actions, user=user, submitter=submitter, lease=True)
    return reply(Accepted(ids=ids))


@router.get("/v1/leases/{id}", response_model=LeaseView)
@needs("read-only")
async def show_lease(request: Request, id: str, wait: Wait = 0) -> Response:
    """As soon as it is granted or has ended, or else after `wait` seconds."""
    id = _own_lease(request, id)
    runtime = runtime_of(request)
    deadline = time.monotonic() + wait
    while True:
        view = runtime.scheduler.lease(id)
        left = deadline - time.monotonic()
        if view["claim_id"] or view["action"]["state"] in ENDED_STATES or left <= 0:
            return reply(view)
        await runtime.changed(id, min(left, 0.5))  # its claim is no part of the action


@router.post("/v1/leases/{id}/hold", status_code=204)
@needs("submit")
async def hold(request: Request, id: str) -> Response:
    """Keeps the lease for as long as this request's connection is open. Answers when the lease ends."""
    id = _own_lease(request, id)
    scheduler = scheduler_of(request)
    hang_up = asyncio.create_task(_until_hang_up(request))
    try:
        while not hang_up.done() and scheduler.state(id)[0] not in ENDED_STATES:
            scheduler.renew(id)
            await asyncio.wait([hang_up], timeout=_RENEW_EVERY)
    finally:
        hang_up.cancel()
    # An owner that is alive after all must hear that it should ask again.
    return Response(status_code=204 if scheduler.state(id)[0] in ENDED_STATES else 503)


@router.get("/v1/leases/{id}/end", status_code=204, include_in_schema=False)
@needs("read-only")
async def end(request: Request, id: str) -> Response:
    """Answer when the lease ends. Pending in Ray, this is the lifeline of an owner with no connection."""
    id = _own_lease(request, id)
    runtime = runtime_of(request)
    while runtime.scheduler.state(id)[0] not in ENDED_STATES:
        await runtime.changed(id, 60)
    return Response(status_code=204)


@router.delete("/v1/leases/{id}", status_code=204)
@needs("submit")
async def release(request: Request, id: str) -> Response:
    """Ends what still holds the lease's cards. Answers once its slice is free, or after 10 seconds."""
    id = _own_lease(request, id)
    runtime = runtime_of(request)
    runtime.scheduler.stop(id, "released by its owner")
    deadline = time.monotonic() + _RELEASE_SECONDS
    while runtime.scheduler.state(id)[0] not in ENDED_STATES and (left := deadline - time.monotonic()) > 0:
        await runtime.changed(id, left)
    return Response(status_code=204)


def _own_lease(request: Request, id: str) -> str:
    view = own_action(request, id)
    if not view["lease"]:
        raise NotFound(f"{view['id']} is an action, not a lease.")
    return view["id"]


async def _until_hang_up(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
