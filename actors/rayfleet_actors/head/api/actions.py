"""Submitting, reading, waiting for, stopping, restarting and deleting actions."""

import asyncio
import time
from collections.abc import Collection
from typing import Annotated, Any, Literal, NotRequired

from fastapi import Query, Request, Response
from pydantic import Field, SkipValidation
from typing_extensions import TypedDict

from rayfleet.errors import InvalidInput, NotFound
from rayfleet.protocol.views import ENDED_STATES, ActionView, DryRunView, SampleView, State
from rayfleet.protocol.wire import MOST_BATCH, MOST_PAGE
from rayfleet.specs.action import ActionSpec
from rayfleet.specs.fields import Text
from rayfleet_actors.head.api.context import (
    Body,
    Wait,
    caller_of,
    look_up_for_dry_run,
    own_action,
    reply,
    runtime_of,
    scheduler_of,
)
from rayfleet_actors.head.api.guard import guarded_router, needs
from rayfleet_actors.head.api.trees import Digest, Size
from rayfleet_actors.head.runtime import Runtime
from rayfleet_actors.protocol.messages import Submitter

router = guarded_router(tags=["actions"])
_VIEWS_AT_A_TIME = 100  # then others get a turn on the loop
_MOST_FILTERS = 32


class Origin(Body):
    """Where an action was typed. A process on the local cloud inherits both."""

    folder: Text | None = Field(None, max_length=4096)
    path: Text | None = Field(None, max_length=65536)

    def submitter(self) -> Submitter:
        return Submitter(self.folder, self.path)


class Submission(Body):
    actions: list[SkipValidation[ActionSpec]]  # by the scheduler, which every other way in shares
    submitter: Origin = Origin()


class Trial(Submission):
    tree_sizes: dict[Digest, Size] = Field({}, description="The bytes of inputs that are not uploaded yet")


class Accepted(TypedDict):
    ids: list[str]


class Awaited(Body):
    ids: list[Text] = Field(max_length=MOST_BATCH)
    until: Literal["ended", "running"] = "ended"


class Restart(Body):
    changes: dict[str, Any] = Field({})
    same_container: bool = False
    downstream: bool = False


class Restarted(ActionView):
    downstream: NotRequired[list[str]]  # the ids of the others that were restarted, if that was asked for


class Doomed(Body):
    ids: list[Text] = Field(max_length=MOST_BATCH)


class Deleted(TypedDict):
    ids: list[str]


class Why(TypedDict):
    why: str


def accept(request: Request, body: Submission, *, lease: bool) -> Response:
    user = caller_of(request).user
    submitter = body.submitter.submitter()
    ids = scheduler_of(request).submit(body.actions, user=user, submitter=submitter, lease=lease)
    return reply(Accepted(ids=ids))


@router.post("/v1/actions", response_model=Accepted)
@needs("submit")
async def submit(request: Request, body: Submission) -> Response:
    """Store all of the actions, or none. Give each an `id`, and the request is safe to repeat."""
    await runtime_of(request).sources.check(body.actions)
    return accept(request, body, lease=False)


@router.post("/v1/wait", response_model=list[ActionView])
@needs("read-only")
async def wait(request: Request, body: Awaited, wait: Wait = 0) -> Response:
    """These actions, in this order, as soon as all have ended (or run), or else after `wait` seconds."""
    runtime = runtime_of(request)
    deadline = time.monotonic() + wait
    reached = ENDED_STATES if body.until == "ended" else (*ENDED_STATES, "running")
    views: list[ActionView] = []
    for name in body.ids:  # first, so that an unknown one is refused at once
        views.append(runtime.scheduler.action(name))
        await _take_turns(len(views))
    if not wait:
        return reply(views)
    unfinished = [index for index, view in enumerate(views) if view["state"] not in reached]
    for count, index in enumerate(unfinished, 1):
        id = views[index]["id"]
        await _until_state(runtime, id, reached, deadline)
        views[index] = runtime.scheduler.action(id)
        await _take_turns(count)
    return reply(views)


async def _until_state(runtime: Runtime, id: str, states: Collection[str], deadline: float) -> None:
    while runtime.scheduler.state(id)[0] not in states:
        left = deadline - time.monotonic()
        if left <= 0:
            return
        await runtime.changed(id, left)


async def _take_turns(count: int) -> None:
    if count % _VIEWS_AT_A_TIME == 0:
        await asyncio.sleep(0)


@router.get("/v1/actions/{id}", response_model=ActionView)
@needs("read-only")
async def show(request: Request, id: str) -> Response:
    """Wherever a path has `id`, a unique start of it or a unique name serves too."""
    return reply(scheduler_of(request).action(id))


@router.get("/v1/actions", response_model=list[ActionView])
@needs("read-only")
async def list_actions(
    request: Request,
    state: Annotated[tuple[State, ...], Query(max_length=_MOST_FILTERS)] = (),
    label: Annotated[tuple[str, ...], Query(max_length=_MOST_FILTERS, description="KEY=VALUE")] = (),
    name: str | None = None,
    project: str | None = None,
    service: str | None = None,
    limit: Annotated[int, Query(ge=1, le=MOST_PAGE)] = MOST_PAGE,
    after: Annotated[str | None, Query(description="The last id of the page before")] = None,
) -> Response:
    """Oldest first."""
    if not all("=" in pair for pair in label):
        raise InvalidInput("label: write it as KEY=VALUE")
    labels = dict(pair.split("=", 1) for pair in label)
    return reply(scheduler_of(request).actions(state, labels, name, project, service, limit, after))


@router.post("/v1/actions/{id}/stop", response_model=ActionView)
@needs("submit")
async def stop(request: Request, id: str, discard_outputs: bool = False) -> Response:
    """`discard_outputs` gives up outputs that cannot be saved, so that the node is not kept for them."""
    id = own_action(request, id)["id"]
    scheduler = scheduler_of(request)
    user = caller_of(request).user
    reason = f"stopped by {user}" if user else "stopped on request"
    scheduler.stop(id, reason, discard_outputs=discard_outputs)
    return reply(scheduler.action(id))


@router.post("/v1/actions/{id}/restart", response_model=Restarted)
@needs("submit")
async def restart(request: Request, id: str, body: Restart | None = None) -> Response:
    """Begin a new attempt, with the fields in `changes` replaced.

    `downstream` also restarts what was stopped because of it: the caller's actions, or all for an admin.
    """
    id = own_action(request, id)["id"]
    scheduler = scheduler_of(request)
    caller = caller_of(request)
    body = body or Restart()
    await runtime_of(request).sources.check_restart(id, body.changes)
    owner = None if caller.role == "admin" else caller.user
    restarted = scheduler.restart(id, body.changes, body.same_container, body.downstream, owner)
    others = {"downstream": [other for other in restarted if other != id]} if body.downstream else {}
    return reply({**scheduler.action(id), **others})


@router.post("/v1/delete", response_model=Deleted)
@needs("submit")
async def delete_actions(request: Request, body: Doomed) -> Response:
    """Delete ended actions, given by whole ids, with their logs and outputs: all of them, or none."""
    return reply(Deleted(ids=await _delete(request, body.ids)))


@router.delete("/v1/actions/{id}", status_code=204)
@needs("submit")
async def delete_action(request: Request, id: str) -> Response:
    """Delete an ended action, given by its whole id, with its logs and outputs."""
    await _delete(request, [id])
    return Response(status_code=204)


async def _delete(request: Request, ids: list[str]) -> list[str]:
    """Take no name and no start of an id, or deleting `run-1` a second time would delete `run-10`."""
    for count, id in enumerate(ids, 1):
        if own_action(request, id)["id"] != id:
            raise NotFound(f"No action has the id {id!r}. Deleting takes a whole id: see `rayfleet ps -a`.")
        await _take_turns(count)
    return await runtime_of(request).remove(ids, caller_of(request).user)


@router.get("/v1/actions/{id}/why", response_model=Why)
@needs("read-only")
async def why(request: Request, id: str) -> Response:
    return reply(Why(why=scheduler_of(request).why(id)))


@router.get("/v1/actions/{id}/samples", response_model=list[SampleView])
@needs("read-only")
async def samples(request: Request, id: str) -> Response:
    """Its use of CPU, memory and cards over time."""
    return reply(scheduler_of(request).samples(id))


@router.post("/v1/dry-run", response_model=DryRunView)
@needs("read-only")
async def dry_run(request: Request, body: Trial) -> Response:
    """What submitting these would launch and cost."""
    await look_up_for_dry_run(request, body.actions)
    return reply(scheduler_of(request).dry_run(body.actions, body.tree_sizes))


@router.get("/v1/counts", response_model=dict[State, int])
@needs("read-only")
async def counts(request: Request) -> Response:
    """The number of actions in each state."""
    return reply(scheduler_of(request).counts())
