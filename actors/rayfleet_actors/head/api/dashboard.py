"""The web page: plain files that hold no data, and the one route that only the page needs."""

from importlib.resources import files
from pathlib import PurePath
from typing import Annotated

from fastapi import APIRouter, FastAPI, Query, Request, Response

from rayfleet.errors import NotFound
from rayfleet.protocol.views import State
from rayfleet_actors.head import dashboard
from rayfleet_actors.head.api.context import reply, scheduler_of
from rayfleet_actors.head.store.history import History

_MOST_ROWS = 200
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    "content-security-policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}


def mount(app: FastAPI) -> None:
    contents = {file.name: file.read_bytes() for file in files(dashboard).joinpath("static").iterdir()}
    router = APIRouter(include_in_schema=False)

    @router.get("/dashboard/{name}")
    async def page_file(name: str) -> Response:
        if name not in contents:
            raise NotFound("The dashboard has no such file.")
        return Response(contents[name], headers=_HEADERS, media_type=_TYPES.get(PurePath(name).suffix))

    @router.get("/")
    async def page() -> Response:
        return await page_file("index.html")

    router.get("/v1/newest-actions")(_newest_actions)
    app.include_router(router)


async def _newest_actions(
    request: Request, state: State | None = None, text: Annotated[str, Query(max_length=200)] = ""
) -> Response:
    """Those whose id, name or project holds `text`."""
    scheduler = scheduler_of(request)
    ids = History(scheduler.store).newest(state, text, _MOST_ROWS)
    return reply([scheduler.action(id) for id in ids])
