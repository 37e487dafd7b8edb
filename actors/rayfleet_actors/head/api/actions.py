"""Submitting, reading, waiting for, stopping, restarting and deleting actions."""

import asyncio
import time
from typing import Annotated, Any, Literal, NotRequired

from fastapi import Query, Request, Response
from pydantic import Field, SkipValidation
from typing_extensions import TypedDict

from rayfleet.errors import InvalidInput, NotFound
from rayfleet.protocol.views import ActionView, DryRunView, SampleView, State
from rayfleet.protocol.wire import MOST_BATCH, MOST_PAGE, culprit_of, has_reached
from rayfleet.specs.action import ActionSpec
from rayfleet.specs.fields import Text
from rayfleet_actors.head.api.context import (
    Body,
    Wait,
    caller_of,
    find_action,
    find_id,
    look_up_for_dry_run,
    own_action,
    reply,
    require_own,
    runtime_of,
    scheduler_of,
)
from rayfleet_actors.head.api.guard import guarded_router, needs
from rayfleet_actors.head.api.listings import Listing, Turns
from rayfleet_actors.head.api.long_replies import reply_in_turns
from rayfleet_actors.head.api.trees import Digest, Size
from rayfleet_actors.head.artifacts.log_reading import last_words
from rayfleet_actors.head.runtime import Runtime
from rayfleet_actors.head.scheduler.actions import intake
from rayfleet_actors.protocol.messages import AttemptKey, Submitter
from rayfleet_actors.waiting import in_turns

router = guarded_router(tags=["actions"])
_VIEWS_AT_A_TIME = 50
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
    log: list[str]  # its last lines, if the action has failed; or those of the part that made it fail


@router.post("/v1/actions", response_model=Accepted)
@needs("submit")
async def submit(request: Request, body: Submission) -> Response:
    """Store all of the actions, or none. Give each an `id`, and the request is safe to repeat."""
    await runtime_of(request).sources.check(body.actions)
    origin = intake.Origin(caller_of(request).user, body.submitter.submitter())
    ids = await in_turns(scheduler_of(request).submit_in_steps(body.actions, origin))
    await asyncio.sleep(0)  # so that the order to start leaves before the reply
    return reply(Accepted(ids=ids))


@router.post("/v1/wait", response_model=list[ActionView])
@needs("read-only")
async def wait(request: Request, body: Awaited, wait: Wait = 0) -> Response:
    """These actions, in this order, as soon as all have ended (or run), or else after `wait` seconds."""
    runtime = runtime_of(request)
    deadline = time.monotonic() + wait
    turns = Turns()
    id_of: dict[str, str] = {}
    for name in dict.fromkeys(body.ids):  # first, so that an unknown one is refused at once
        id_of[name] = find_id(request, name)
        await turns.give_way()
    listing = Listing()
    for id in dict.fromkeys(id_of.values()):
        listing.add(await _awaited(runtime, id, body.until, deadline))
        await turns.give_way()
    return listing.reply(id_of[name] for name in body.ids)


async def _awaited(runtime: Runtime, id: str, until: str, deadline: float) -> ActionView:
    """Give an action's view once it has come that far, or at the deadline."""
    scheduler = runtime.scheduler
    while (left := deadline - time.monotonic()) > 0:
        if scheduler.live_state(id) in (None, until):  # a view costs far more
            view = scheduler.action(id)
            if has_reached(view, until):
                return view
        await runtime.changed(id, left)
    return scheduler.action(id)


@router.get("/v1/actions/{id}", response_model=ActionView)
@needs("read-only")
async def show(request: Request, id: str) -> Response:
    """Wherever a path has `id`, a unique start of it or a name serves too. The caller's own come first."""
    return reply(find_action(request, id))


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
    scheduler = scheduler_of(request)
    listing = Listing()
    turns = Turns()
    while wanted := min(limit - len(listing.texts), _VIEWS_AT_A_TIME):
        views = await in_turns(
            scheduler.actions_in_steps(state, labels, name, project, service, wanted, after)
        )
        for view in views:
            listing.add(view)
            await turns.give_way()
        if len(views) < wanted:
            break
        after = views[-1]["id"]
    return listing.reply(listing.texts)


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
    turns = Turns()
    for id in dict.fromkeys(ids):
        view = scheduler_of(request).action(id)
        if view["id"] != id:
            raise NotFound(f"No action has the id {id!r}. Deleting takes a whole id: see `rayfleet ps -a`.")
        require_own(request, view)
        await turns.give_way()
    return await runtime_of(request).remove(ids, caller_of(request).user)


@router.get("/v1/actions/{id}/why", response_model=Why)
@needs("read-only")
async def why(request: Request, id: str) -> Response:
    runtime = runtime_of(request)
    view = find_action(request, id)
    sentence = runtime.scheduler.why(view["id"])
    if view["state"] != "failed" and not view["kept_until"]:
        return reply(Why(why=sentence, log=[]))
    if culprit := culprit_of(view):
        view = runtime.scheduler.action(culprit["id"])
    await runtime.log_fetched(view["id"])
    key = AttemptKey(view["id"], view["attempt"])
    return reply(Why(why=sentence, log=last_words(runtime.scheduler.logs, key)))


@router.get("/v1/actions/{id}/samples", response_model=list[SampleView])
@needs("read-only")
async def samples(request: Request, id: str) -> Response:
    """Its use of CPU, memory and cards over time."""
    return reply(scheduler_of(request).samples(find_action(request, id)["id"]))


@router.post("/v1/dry-run", response_model=DryRunView)
@needs("read-only")
async def dry_run(request: Request, body: Trial) -> Response:
    """What submitting these would launch and cost."""
    await look_up_for_dry_run(request, body.actions)
    user = caller_of(request).user
    return await reply_in_turns(scheduler_of(request).dry_run_in_steps(body.actions, body.tree_sizes, user))


@router.get("/v1/counts", response_model=dict[State, int])
@needs("read-only")
async def counts(request: Request) -> Response:
    """The number of actions in each state."""
    return reply(scheduler_of(request).counts())
