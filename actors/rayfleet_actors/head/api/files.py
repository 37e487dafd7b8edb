"""Bytes in and out: code, logs and outputs."""

import time
from collections.abc import AsyncIterator
from typing import Annotated, Literal

from fastapi import Path, Query, Request, Response
from fastapi.responses import StreamingResponse
from typing_extensions import TypedDict

from rayfleet.errors import Conflict
from rayfleet.protocol.views import ENDED_STATES
from rayfleet.protocol.wire import MOST_CODE_BYTES
from rayfleet.specs.action import UPLOADED_CODE
from rayfleet_actors.head.api.bodies import limited_body
from rayfleet_actors.head.api.context import (
    BYTES,
    LARGEST_NUMBER,
    Position,
    Wait,
    find_action,
    reply,
    runtime_of,
)
from rayfleet_actors.head.api.guard import guarded_router, needs
from rayfleet_actors.head.artifacts.log_reading import first_attempt, start_of_tail
from rayfleet_actors.head.scheduler.core import Scheduler
from rayfleet_actors.protocol.messages import CHUNK_BYTES, AttemptKey

router = guarded_router(tags=["files"])
Digest = Annotated[str, Path(pattern=f"^{UPLOADED_CODE.pattern}$", description="Of the tar.gz")]
_OCTETS = "application/octet-stream"


class Presence(TypedDict):
    present: bool


@router.get("/v1/actions/{id}/logs", response_class=Response, responses={200: BYTES})
@needs("read-only")
async def logs(
    request: Request,
    id: str,
    attempt: Annotated[int | None, Query(ge=1, le=LARGEST_NUMBER)] = None,
    offset: Position = 0,
    tail: Annotated[int | None, Query(ge=0, le=LARGEST_NUMBER)] = None,
    wait: Wait = 0,
) -> Response:
    """Up to 4 MiB of one attempt's log: the first attempt's, or with `tail` the last lines of the latest.

    Go on from the headers `rayfleet-attempt` and `rayfleet-next-offset`. `rayfleet-next` is `more`, `wait`
    (it may write more), `attempt` (read the next one) or `end`. `rayfleet-skipped` counts bytes that rotation
    dropped before these.
    """
    runtime = runtime_of(request)
    scheduler = runtime.scheduler
    deadline = time.monotonic() + wait
    view = find_action(request, id)
    await runtime.log_fetched(view["id"])
    key = first_attempt(scheduler.logs, view, attempt, tail)
    if tail is not None:
        offset = start_of_tail(scheduler.logs, key, tail)
    while True:
        start, data = scheduler.logs.read(key, offset, CHUNK_BYTES)
        following = _what_follows(scheduler, key)
        left = deadline - time.monotonic()
        if data or following != "wait" or left <= 0:
            break
        await runtime.changed(key.action, left)
    headers = {
        "rayfleet-attempt": str(key.number),
        "rayfleet-skipped": str(start - offset),
        "rayfleet-next-offset": str(start + len(data)),
        "rayfleet-next": "more" if data and start + len(data) < scheduler.logs.size(key) else following,
        "x-content-type-options": "nosniff",
    }
    return Response(data, headers=headers, media_type=_OCTETS)


def _what_follows(scheduler: Scheduler, key: AttemptKey) -> Literal["attempt", "end", "wait"]:
    """Say what a reader should do once it has all that the attempt has logged so far."""
    state, latest = scheduler.state(key.action)
    if key.number < latest:
        return "attempt"
    return "end" if state in ENDED_STATES or scheduler.is_kept(key.action) else "wait"


@router.get("/v1/actions/{id}/outputs", response_class=Response, responses={200: BYTES})
@needs("read-only")
async def outputs(
    request: Request, id: str, offset: Annotated[int | None, Query(ge=0, le=LARGEST_NUMBER)] = None
) -> Response:
    """A tar of the latest saved outputs: all of it, or with `offset` up to 4 MiB. 204 if it left none.

    `rayfleet-size` is the size of the whole, and `etag` changes when newer outputs replace it. While the
    action is live and has saved none, the answer is 409.
    """
    view = find_action(request, id)
    saved = await runtime_of(request).archives.of(view["id"])
    if saved is None:
        if view["state"] not in ENDED_STATES:
            raise Conflict(
                f"Action {view['id']} is {view['state']}, and has saved no outputs yet. Wait for it."
            )
        return Response(status_code=204)
    headers = {"rayfleet-size": str(saved.size), "etag": f'"{saved.version}"'}
    first = await saved.read(offset or 0)
    if offset is not None:
        return Response(first, headers=headers, media_type=_OCTETS)

    async def whole() -> AsyncIterator[bytes]:
        part = first
        sent = 0
        while part:
            yield part
            sent += len(part)
            part = await saved.read(sent)

    return StreamingResponse(
        whole(), headers=headers | {"content-length": str(saved.size)}, media_type=_OCTETS
    )


@router.get("/v1/code/{digest}", response_model=Presence)
@needs("read-only")
async def has_code(request: Request, digest: Digest) -> Response:
    return reply(Presence(present=runtime_of(request).library.has_code(digest)))


@router.put("/v1/code/{digest}", status_code=204, openapi_extra={"requestBody": BYTES})
@needs("submit")
async def upload_code(request: Request, digest: Digest) -> Response:
    """Store a folder's tar.gz, which an action then names by this digest in `code`."""
    await runtime_of(request).library.write_code(digest, limited_body(request, MOST_CODE_BYTES))
    return Response(status_code=204)
