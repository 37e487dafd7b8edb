"""The logs of a whole group, or of a Ray cluster with its workers, in one stream."""

import asyncio
import time
from typing import Annotated

from fastapi import Request, Response
from pydantic import Field

from rayfleet.protocol.group_logs import GroupLogView, MemberLines
from rayfleet.protocol.wire import MOST_BATCH
from rayfleet.specs.fields import Text
from rayfleet_actors.head.api.context import LARGEST_NUMBER, Body, Wait, find_id, reply, runtime_of
from rayfleet_actors.head.api.guard import guarded_router, needs
from rayfleet_actors.head.api.listings import Turns
from rayfleet_actors.head.artifacts.group_logs import MemberLog
from rayfleet_actors.head.runtime import Runtime
from rayfleet_actors.head.store.families import Member, members_of
from rayfleet_actors.waiting import first_of

router = guarded_router(tags=["files"])
_MOST_CHARACTERS = 4 * 2**20  # in one reply, but for one more piece
_LOOK_SECONDS = 1  # the reading gives way to others, and a change meanwhile wakes nobody
_GATHER_SECONDS = 0.05  # members often write at the same moment

_Count = Annotated[int, Field(ge=0, le=LARGEST_NUMBER)]


class Reader(Body):
    positions: dict[Text, tuple[_Count, _Count]] = Field(
        {}, max_length=MOST_BATCH, description="As the last reply gave them"
    )
    tail: _Count | None = Field(None, description="Begin with this many lines of each member")
    follow: bool = Field(False, description="Hold back a line until it has ended")


@router.post("/v1/actions/{id}/group-logs", response_model=GroupLogView)
@needs("read-only")
async def group_logs(request: Request, id: str, body: Reader, wait: Wait = 0) -> Response:
    """The next lines of each member of its group, or of the head and each worker of its Ray cluster.

    `next` is `more`, `wait` (they may write more) or `end`.
    """
    runtime = runtime_of(request)
    deadline = time.monotonic() + wait
    id = find_id(request, id)
    while True:
        members = members_of(runtime.store, id)
        view = await _read(runtime, members, body)
        left = deadline - time.monotonic()
        if view["members"] or view["next"] != "wait" or left <= 0:
            return reply(view)
        live = (member.id for member in members if not member.has_ended)
        await first_of(*(runtime.changed(each, min(left, _LOOK_SECONDS)) for each in live))
        await asyncio.sleep(_GATHER_SECONDS)
        body = Reader(positions=view["positions"], follow=body.follow)


async def _read(runtime: Runtime, members: list[Member], reader: Reader) -> GroupLogView:
    has_ended = all(member.has_ended for member in members)
    has_failed = any(runtime.scheduler.is_kept(member.id) for member in members if not member.has_ended)
    view = GroupLogView(members=[], positions={}, next="end" if has_ended or has_failed else "wait")
    turns = Turns()
    size = 0
    for member in members:
        await runtime.log_fetched(member.id)
        log = MemberLog(runtime.scheduler.logs, member, reader.positions.get(member.id), reader.tail)
        if size < _MOST_CHARACTERS and (lines := log.read(reader.follow)):
            view["members"].append(MemberLines(action=member.id, role=member.role, lines=lines))
            size += sum(map(len, lines)) + len(lines)
        view["positions"][member.id] = log.position
        if log.has_more:
            view["next"] = "more"
        await turns.give_way()
    return view
