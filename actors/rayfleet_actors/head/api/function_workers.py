"""The workers of executors: actions that last only while their client keeps them, and tunnels to them."""

import time
from typing import Annotated

from fastapi import Query, Request, Response
from typing_extensions import TypedDict

from rayfleet.errors import Conflict, InvalidInput, NotFound
from rayfleet.protocol.views import ENDED_STATES, ActionView, State
from rayfleet_actors.head.api.actions import Accepted, Submission
from rayfleet_actors.head.api.context import Position, caller_of, own_action, reply, runtime_of, scheduler_of
from rayfleet_actors.head.api.guard import guarded_router, needs
from rayfleet_actors.head.scheduler.actions.intake import Origin
from rayfleet_actors.waiting import in_turns

router = guarded_router(tags=["functions"])
# A pending worker has nothing to lose and might rent a node. A placed one may be in the middle of a call.
PENDING_SECONDS = 15
PLACED_SECONDS = 60
_LONGEST_WAIT = 5


class TunnelView(TypedDict):
    url: str


@router.post("/v1/function-workers", response_model=Accepted)
@needs("submit")
async def submit_function_workers(request: Request, body: Submission) -> Response:
    """Queue actions that each get a `PORT`, and are stopped unless they are kept within 10 seconds."""
    await runtime_of(request).sources.check(body.actions)
    origin = Origin(caller_of(request).user, body.submitter.submitter(), of_executor=True)
    ids = await in_turns(scheduler_of(request).submit_in_steps(body.actions, origin))
    return reply(Accepted(ids=ids))


@router.post("/v1/function-workers/{id}/keep", response_model=ActionView)
@needs("submit")
async def keep_function_worker(
    request: Request,
    id: str,
    state: State | None = None,
    attempt: Position = 0,
    wait: Annotated[float, Query(ge=0, le=_LONGEST_WAIT)] = 0,
) -> Response:
    """Keeps it for a minute, or for 15 seconds while it is pending.

    Answers once its state or attempt is not the given one, or else after `wait` seconds. An open connection
    keeps nothing, as that of a closed laptop looks open for hours.
    """
    view = _own_worker(request, id)
    id = view["id"]
    runtime = runtime_of(request)
    scheduler = runtime.scheduler
    scheduler.keep(id, PENDING_SECONDS if view["state"] == "pending" else PLACED_SECONDS)
    deadline = time.monotonic() + wait
    while scheduler.state(id) == (state, attempt) and state not in ENDED_STATES:
        if not await runtime.changed(id, deadline - time.monotonic()):
            break
    return reply(scheduler.action(id))


@router.post("/v1/function-workers/{id}/tunnel", response_model=TunnelView)
@needs("submit")
async def open_tunnel(request: Request, id: str) -> Response:
    """A URL that is good once, within 30 seconds. One without a host is on the API's own address.

    A GET of it with `Upgrade: rayfleet-tunnel` becomes a plain connection to the worker's `PORT`.
    """
    view = _own_worker(request, id)
    if view["spec"].get("pool"):
        raise InvalidInput("pool: an executor's workers cannot be reached there; remove it from the kind")
    if view["state"] != "running" or not view["ports"]:
        raise Conflict(f"Worker {view['id']} has no port now; its state is {view['state']}.")
    host, _, port = view["ports"][0]["address"].rpartition(":")
    through_ray = bool(request.scope.get("through_ray"))
    url = runtime_of(request).files.tunnel_url(host, int(port), caller_of(request).user, absolute=through_ray)
    return reply(TunnelView(url=url))


def _own_worker(request: Request, id: str) -> ActionView:
    view = own_action(request, id)
    if not scheduler_of(request).is_of_executor(view["id"]):
        raise NotFound(f"{view['id']} is not an executor's worker.")
    return view
