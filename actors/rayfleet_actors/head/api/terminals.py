"""The terminal of an action with `tty`.

The head keeps nothing for these routes, and each request may be repeated. So a client rides out the loss of
its connection, of the scheduler or of the agent by asking again.
"""

import time
from typing import Annotated, NamedTuple

from fastapi import Query, Request, Response
from typing_extensions import TypedDict

from rayfleet.errors import Conflict
from rayfleet.protocol.views import ENDED_STATES, ActionView
from rayfleet.specs.units import MIB
from rayfleet_actors.head.api.bodies import limited_body
from rayfleet_actors.head.api.context import (
    BYTES,
    LARGEST_NUMBER,
    Position,
    Wait,
    own_action,
    reply,
    runtime_of,
)
from rayfleet_actors.head.api.guard import guarded_router, needs
from rayfleet_actors.head.api.streams import NewSize, ask_agent
from rayfleet_actors.head.runtime import Runtime
from rayfleet_actors.protocol.messages import CHUNK_BYTES, Agent, AttemptKey
from rayfleet_actors.protocol.terminals import Closed, Shown

router = guarded_router(tags=["streams"])
Number = Annotated[int, Query(ge=1, le=LARGEST_NUMBER, description="The attempt whose terminal is meant")]
_Cursor = Annotated[str | None, Query(pattern=r"^[0-9]{1,16}-[0-9]{1,16}$")]
_Typist = Annotated[str, Query(min_length=1, max_length=64, description="Any name that no other client has")]


class Typed(TypedDict):
    offset: int


class _Place(NamedTuple):
    """What a cursor stands for."""

    offset: int
    log_offset: int


@router.get("/v1/actions/{id}/terminal", response_class=Response, responses={200: BYTES})
@needs("submit")
async def read_terminal(
    request: Request, id: str, attempt: Number, cursor: _Cursor = None, wait: Wait = 0
) -> Response:
    """What the terminal has shown since `cursor`. `0-0` is its beginning; with none, its latest lines come.

    Go on from the header `rayfleet-cursor`. `rayfleet-skipped` counts bytes before these that are no longer
    kept. The last answer has the header `rayfleet-closed`.
    """
    runtime = runtime_of(request)
    deadline = time.monotonic() + wait
    view = _own_with_terminal(request, id, attempt)
    key = AttemptKey(view["id"], attempt)
    place = _Place(*map(int, cursor.split("-"))) if cursor else None
    news: Shown | Closed | None = Closed(0)
    if agent := _agent_unless_over(runtime, key):
        news = await ask_agent(agent.read_terminal(key, place and place.offset, wait), wait)
    if isinstance(news, Shown):
        return _answer(news.output, news.skipped, {"rayfleet-cursor": f"{news.offset}-{news.log_offset}"})
    if news and await _until_logged(runtime, key, news.log_size, deadline):
        return _last_answer(runtime, key, place)
    return _answer(b"", 0, {"rayfleet-cursor": cursor or ""})


@router.post("/v1/actions/{id}/terminal", response_model=Typed, openapi_extra={"requestBody": BYTES})
@needs("submit")
async def write_terminal(
    request: Request, id: str, attempt: Number, typist: _Typist, offset: Position
) -> Response:
    """Type the body. `offset` counts the bytes that this typist has typed before, and none is typed twice.

    The answer is the offset to go on from, as a terminal whose program does not read may take only a part.
    """
    key = AttemptKey(_own_with_terminal(request, id, attempt)["id"], attempt)
    keys = b"".join([part async for part in limited_body(request, MIB)])
    if agent := _agent_unless_over(runtime_of(request), key):
        return reply(Typed(offset=await ask_agent(agent.write_terminal(key, typist, offset, keys))))
    return reply(Typed(offset=offset + len(keys)))


@router.put("/v1/actions/{id}/terminal/size", status_code=204)
@needs("submit")
async def resize_terminal(request: Request, id: str, attempt: Number, body: NewSize) -> Response:
    key = AttemptKey(_own_with_terminal(request, id, attempt)["id"], attempt)
    if agent := _agent_unless_over(runtime_of(request), key):
        await ask_agent(agent.resize_terminal(key, body.size))
    return Response(status_code=204)


def _own_with_terminal(request: Request, id: str, attempt: int) -> ActionView:
    view = own_action(request, id)
    if attempt > view["attempt"]:
        raise Conflict(f"Action {view['id']} has no attempt {attempt}; its latest is {view['attempt']}.")
    if attempt == view["attempt"] and not view["spec"].get("tty"):
        raise Conflict(f"Action {view['id']} has no terminal; submit it with tty, or open a stream with one.")
    return view


def _is_over(runtime: Runtime, key: AttemptKey) -> bool:
    state, latest = runtime.scheduler.state(key.action)
    return key.number < latest or state in ENDED_STATES


def _agent_unless_over(runtime: Runtime, key: AttemptKey) -> Agent | None:
    return None if _is_over(runtime, key) else runtime.agent_of(key.action)[0]


async def _until_logged(runtime: Runtime, key: AttemptKey, size: int, deadline: float) -> bool:
    """Wait until the head has all of an attempt's log that it is going to get."""
    await runtime.log_fetched(key.action)
    while runtime.scheduler.logs.size(key) < size and not _is_over(runtime, key):
        if not await runtime.changed(key.action, max(0.0, deadline - time.monotonic())):
            return False
    return True


def _last_answer(runtime: Runtime, key: AttemptKey, place: _Place | None) -> Response:
    """Take what the terminal showed last from the log, as nothing else outlives its command."""
    logs = runtime.scheduler.logs
    size = logs.size(key)
    wanted = min(place.log_offset, size) if place else size
    offset = max(wanted, size - CHUNK_BYTES)
    output = b""
    while offset < size:
        start, data = logs.read(key, offset, size - offset)
        output += data
        offset = start + len(data) if data else size
    return _answer(output, size - wanted - len(output), {"rayfleet-closed": ""})


def _answer(output: bytes, skipped: int, headers: dict[str, str]) -> Response:
    headers |= {"rayfleet-skipped": str(skipped), "x-content-type-options": "nosniff"}
    return Response(output, headers=headers, media_type="application/octet-stream")
