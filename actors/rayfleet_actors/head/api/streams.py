"""Byte streams to a running action: a command beside it, or one of its ports."""

import asyncio
import os
import time
from collections.abc import Awaitable
from dataclasses import dataclass
from typing import Self, TypeVar

from fastapi import Request, Response
from pydantic import Field, model_validator
from typing_extensions import TypedDict

from rayfleet.errors import Conflict, FleetError, InvalidInput, LimitExceeded, NotFound, Unavailable
from rayfleet.protocol.terminals import DEFAULT_TERM, MOST_CELLS, Size, Terminal
from rayfleet.specs.action_types import Command
from rayfleet_actors.head.api.bodies import limited_body
from rayfleet_actors.head.api.context import BYTES, Body, Wait, caller_of, own_action, reply, runtime_of
from rayfleet_actors.head.api.guard import guarded_router, needs
from rayfleet_actors.protocol.messages import CHUNK_BYTES, Agent, StreamTarget

router = guarded_router(tags=["streams"])
T = TypeVar("T")
MOST_STREAMS = 256  # for each user
_ANSWER_SECONDS = 100  # beyond a poll's own wait; the SDK gives up at 120, without the cause
_ABANDONED_AFTER = 150.0  # by then the agent has closed its side


class NewSize(Body):
    columns: int = Field(ge=1, le=MOST_CELLS)
    rows: int = Field(ge=1, le=MOST_CELLS)

    @property
    def size(self) -> Size:
        return Size(self.columns, self.rows)


class NewTerminal(NewSize):
    term: str = Field(DEFAULT_TERM, pattern=r"^[A-Za-z0-9][A-Za-z0-9.+_-]{0,63}$")


class Target(Body):
    command: Command | None = None
    port: int | None = Field(None, ge=1, le=65535)
    ssh: bool = False
    terminal: NewTerminal | None = None

    @model_validator(mode="after")
    def _one_of_them(self) -> Self:
        if (self.command is not None) + (self.port is not None) + self.ssh != 1:
            raise InvalidInput("give either command or port, or else ssh")
        if self.terminal and self.command is None:
            raise InvalidInput("a terminal is for a command; give one, or leave terminal out")
        return self


class Opened(TypedDict):
    stream: str


@dataclass
class Stream:
    agent: Agent
    name: str  # the agent's
    user: str | None
    used_at: float


@router.post("/v1/actions/{id}/streams", response_model=Opened)
@needs("submit")
async def open_stream(request: Request, id: str, body: Target) -> Response:
    """A stream that nobody reads for a minute is closed, and none outlives the scheduler."""
    view = own_action(request, id)
    if view["state"] == "running" and view["reason_code"] == "restart_requested":
        raise Conflict(
            f"Action {view['id']} is restarting. First run: rayfleet wait {view['id']} --until running"
        )
    agent, key = runtime_of(request).agent_of(view["id"])
    user = caller_of(request).user
    streams = _streams(request)
    _forget_abandoned(streams)
    if sum(stream.user == user for stream in streams.values()) >= MOST_STREAMS:
        raise LimitExceeded(f"A user has at most {MOST_STREAMS} streams open at once; close some.")
    command = ["sh", "-c", body.command] if isinstance(body.command, str) else body.command
    if command and body.terminal:
        terminal = Terminal(body.terminal.size, body.terminal.term)
        name = await ask_agent(agent.open_terminal(key, command, terminal))
    else:
        name = await ask_agent(agent.open_stream(key, StreamTarget(command, body.port, ssh=body.ssh)))
    stream = os.urandom(16).hex()
    streams[stream] = Stream(agent, name, user, time.monotonic())
    return reply(Opened(stream=stream))


@router.get("/v1/streams/{stream}", response_class=Response, responses={200: BYTES})
@needs("submit")
async def read_stream(request: Request, stream: str, wait: Wait = 0) -> Response:
    """`rayfleet-out` bytes of output, then those of stderr.

    The last answer has the header `rayfleet-closed`, which gives a command's exit code.
    """
    found = _find(request, stream)
    data = await ask_agent(found.agent.read_stream(found.name, wait), wait)
    headers = {"rayfleet-out": str(len(data.out))}
    if data.closed:
        headers["rayfleet-closed"] = "" if data.exit_code is None else str(data.exit_code)
    return Response(data.out + data.err, headers=headers, media_type="application/octet-stream")


@router.post("/v1/streams/{stream}", status_code=204, openapi_extra={"requestBody": BYTES})
@needs("submit")
async def write_stream(request: Request, stream: str) -> Response:
    """An empty body ends the input."""
    found = _find(request, stream)
    data = b"".join([part async for part in limited_body(request, CHUNK_BYTES)])
    await ask_agent(found.agent.write_stream(found.name, data))
    return Response(status_code=204)


@router.put("/v1/streams/{stream}/size", status_code=204)
@needs("submit")
async def resize_stream(request: Request, stream: str, body: NewSize) -> Response:
    """Change the size of a command's terminal."""
    found = _find(request, stream)
    await ask_agent(found.agent.resize_stream(found.name, body.size))
    return Response(status_code=204)


@router.delete("/v1/streams/{stream}", status_code=204)
@needs("submit")
async def close_stream(request: Request, stream: str) -> Response:
    found = _find(request, stream)
    del _streams(request)[stream]
    await ask_agent(found.agent.close_stream(found.name))
    return Response(status_code=204)


def _streams(request: Request) -> dict[str, Stream]:
    streams: dict[str, Stream] = request.app.state.streams
    return streams


def _forget_abandoned(streams: dict[str, Stream]) -> None:
    now = time.monotonic()
    for name, stream in list(streams.items()):
        if now - stream.used_at > _ABANDONED_AFTER:
            del streams[name]


def _find(request: Request, stream: str) -> Stream:
    found = _streams(request).get(stream)
    if found is None or found.user != caller_of(request).user:
        raise NotFound("The stream is closed, as after a restart of the scheduler; open another.")
    found.used_at = time.monotonic()
    return found


async def ask_agent(call: Awaitable[T], wait: float = 0) -> T:
    try:
        async with asyncio.timeout(wait + _ANSWER_SECONDS):
            return await call
    except Exception as error:
        cause = getattr(error, "cause", error)  # Ray wraps what an actor raises, with its traceback
        if isinstance(cause, FleetError):
            raise cause from None
        raise Unavailable(f"The action's node stopped answering ({type(cause).__name__}).") from None
