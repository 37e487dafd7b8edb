"""What every route needs. Plain functions, as each FastAPI dependency adds to a request's time."""

import json
from collections.abc import Sequence
from functools import cache
from importlib.metadata import version
from typing import Annotated

from fastapi import Query, Request, Response
from pydantic import ConfigDict

from rayfleet.errors import FleetError, Unauthorized
from rayfleet.protocol.views import ActionView
from rayfleet.protocol.wire import LONGEST_POLL, PREFER_HEADER, Forbidden, describe_error
from rayfleet.specs.fields import Spec
from rayfleet_actors.admission import failed_logins
from rayfleet_actors.head.access.tokens import Caller
from rayfleet_actors.head.runtime import Runtime
from rayfleet_actors.head.scheduler.core import Scheduler
from rayfleet_actors.head.store.naming import own_first

LARGEST_NUMBER = 2**53
Wait = Annotated[float, Query(ge=0, le=LONGEST_POLL, description="Seconds to wait for something to report")]
Position = Annotated[int, Query(ge=0, le=LARGEST_NUMBER)]
BYTES = {"content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}}


class TooManyFailures(Unauthorized):
    """The token is refused, and its address is over the cap on failed log-ins."""


class Body(Spec):
    """A request's JSON."""

    model_config = ConfigDict(defer_build=False)  # FastAPI warns about a model that is built late


@cache
def own_version() -> str:
    return version("rayfleet")


def runtime_of(request: Request) -> Runtime:
    runtime: Runtime = request.app.state.runtime
    return runtime


def scheduler_of(request: Request) -> Scheduler:
    return runtime_of(request).scheduler


def caller_of(request: Request) -> Caller:
    caller: Caller = request.scope["rayfleet.caller"]
    return caller


def find_id(request: Request, reference: str) -> str:
    """Find the id that the caller means: their own action's first, unless they say that they hold an id."""
    scheduler = scheduler_of(request)
    if request.headers.get(PREFER_HEADER) != "id":
        reference = own_first(scheduler.store, reference, caller_of(request).user)
    return scheduler.id_of(reference)


def find_action(request: Request, reference: str) -> ActionView:
    return scheduler_of(request).action(find_id(request, reference))


def own_action(request: Request, id: str) -> ActionView:
    """Find an action that the caller may change or enter, or raise Forbidden."""
    return require_own(request, find_action(request, id))


def require_own(request: Request, view: ActionView) -> ActionView:
    caller = caller_of(request)
    if caller.role != "admin" and view["user"] != caller.user:
        owner = view["user"] or "the cluster's owner"
        raise Forbidden(f"Action {view['id']} belongs to {owner}; only they or an admin may do this.")
    return view


async def look_up_for_dry_run(request: Request, specs: Sequence[object]) -> None:
    """Check URL inputs only for who could submit them: a look-up sends the secrets that a spec names."""
    if caller_of(request).role != "read-only":
        await runtime_of(request).sources.check(specs)


def reply(view: object, status: int = 200) -> Response:
    """Answer with a view as JSON. Views are the scheduler's own, so they are not validated again."""
    return Response(json.dumps(view, separators=(",", ":")), status, media_type="application/json")


def refusal(error: FleetError) -> Response:
    status, view = describe_error(error)
    response = reply(view, status)
    if isinstance(error, TooManyFailures):
        response.status_code = 429
        response.headers["retry-after"] = str(failed_logins.WINDOW_SECONDS)
    if status == 401:
        response.headers["www-authenticate"] = "Bearer"
    return response
