"""Slices for users' own Ray actors and tasks."""

import asyncio
import time

from fastapi import APIRouter, Request, Response

from rayfleet.errors import NotFound
from rayfleet.protocol.views import ENDED_STATES, LeaseView
from rayfleet_actors.head.api.actions import Accepted, Submission, accept
from rayfleet_actors.head.api.context import Wait, own_action, reply, runtime_of, scheduler_of

router = APIRouter(tags=["leases"])
_RENEW_EVERY = 1.0


@router.post("/v1/leases", response_model=Accepted)
async def reserve(request: Request, body: Submission) -> Response:
    """Queue for room. A lease ends once it has not been held for 10 seconds."""
    return accept(request, body, lease=True)


@router.get("/v1/leases/{id}", response_model=LeaseView)
async def show_lease(request: Request, id: str, wait: Wait = 0) -> Response:
    """As soon as it is granted or has ended, or else after `wait` seconds."""
    runtime, deadline, id = runtime_of(request), time.monotonic() + wait, _own_lease(request, id)
    while True:
        view, left = runtime.scheduler.lease(id), deadline - time.monotonic()
        if view["claim_id"] or view["action"]["state"] in ENDED_STATES or left <= 0:
            return reply(view)
        await runtime.changed(id, min(left, 0.5))  # its claim is no part of the action


@router.post("/v1/leases/{id}/hold", status_code=204)
async def hold(request: Request, id: str) -> Response:
    """Keeps the lease for as long as this request's connection is open. Answers when the lease ends."""
    scheduler, id = scheduler_of(request), _own_lease(request, id)
    hang_up = asyncio.create_task(_until_hang_up(request))
    try:
        while not hang_up.done() and scheduler.state(id)[0] not in ENDED_STATES:
            scheduler.renew(id)
            await asyncio.wait([hang_up], timeout=_RENEW_EVERY)
    finally:
        hang_up.cancel()
    # A holder that is alive after all must hear that it should hold again.
    return Response(status_code=204 if scheduler.state(id)[0] in ENDED_STATES else 503)


@router.get("/v1/leases/{id}/end", status_code=204, include_in_schema=False)
async def end(request: Request, id: str) -> Response:
    """An answer that stays pending in Ray, as the lifeline of a holder that has no connection."""
    runtime, id = runtime_of(request), _own_lease(request, id)
    while runtime.scheduler.state(id)[0] not in ENDED_STATES:
        await runtime.changed(id, 60)
    return Response(status_code=204)


@router.delete("/v1/leases/{id}", status_code=204)
async def release(request: Request, id: str) -> Response:
    scheduler_of(request).stop(_own_lease(request, id), "released by its owner")
    return Response(status_code=204)


def _own_lease(request: Request, id: str) -> str:
    view = own_action(request, id)
    if not view["lease"]:
        raise NotFound(f"{view['id']} is an action, not a lease.")
    return view["id"]


async def _until_hang_up(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
