"""The web page: plain files without data, and the one route that only the page needs."""

from importlib.resources import files
from pathlib import PurePath
from typing import Annotated

from fastapi import Query, Request, Response

from rayfleet.errors import NotFound
from rayfleet.protocol.views import State
from rayfleet_actors.head import dashboard
from rayfleet_actors.head.api.context import scheduler_of
from rayfleet_actors.head.api.guard import guarded_router, needs
from rayfleet_actors.head.api.long_replies import reply_in_turns

_MOST_ROWS = 200
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    "content-security-policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}


router = guarded_router(include_in_schema=False)


def page_files() -> dict[str, bytes]:
    """Read the page's files, once, so that an upgrade on disk does not change a running scheduler's page."""
    return {file.name: file.read_bytes() for file in files(dashboard).joinpath("static").iterdir()}


@router.get("/dashboard/{name}")
@needs("anyone")
async def page_file(request: Request, name: str) -> Response:
    content = request.app.state.page_files.get(name)
    if content is None:
        raise NotFound("The dashboard has no such file.")
    return Response(content, headers=_HEADERS, media_type=_TYPES.get(PurePath(name).suffix))


@router.get("/")
@needs("anyone")
async def page(request: Request) -> Response:
    return await page_file(request, "index.html")


@router.get("/v1/newest-actions")
@needs("read-only")
async def newest_actions(
    request: Request, state: State | None = None, text: Annotated[str, Query(max_length=200)] = ""
) -> Response:
    """List the newest actions whose id, name or project contains `text`."""
    return await reply_in_turns(scheduler_of(request).newest_actions(state, text, _MOST_ROWS))
