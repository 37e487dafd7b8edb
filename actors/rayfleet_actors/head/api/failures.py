"""Turns whatever a request raises into the API's one form of error."""

import asyncio
import logging

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rayfleet.errors import FleetError, InvalidInput, NotFound
from rayfleet.protocol.wire import ErrorView
from rayfleet.specs.fields import InvalidFields, problem_of
from rayfleet_actors.head.api.context import own_version, refusal, reply
from rayfleet_actors.head.api.guard import admit, role_without_route

_MOST_PROBLEMS = 10

logger = logging.getLogger(__name__)


class WordedErrors:
    """Middleware that answers a FleetError with its status and message, and any other error with 500."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        begun = False

        async def watched_send(message: Message) -> None:
            nonlocal begun
            begun = True
            await send(message)

        try:
            await self._app(scope, receive, watched_send)
        except ClientDisconnect:
            pass
        except asyncio.CancelledError:
            pass  # the server is closing, and would log it as the application's fault
        except Exception as error:
            if begun:
                raise  # the server drops the connection, so that the reply is not taken for whole
            await _answer_to(error, scope)(scope, receive, send)


def _answer_to(error: Exception, scope: Scope) -> Response:
    if isinstance(error, FleetError):
        return refusal(error)
    logger.error("%s %r failed", scope["method"], scope["path"], exc_info=error)
    text = f"The scheduler met a fault of its own ({type(error).__name__}); its log has the details."
    return reply(ErrorView(error="FleetError", message=text, problems=[]), 500)


async def invalid_fields(request: Request, error: RequestValidationError) -> Response:
    problems = []
    for detail in error.errors()[:_MOST_PROBLEMS]:
        detail["loc"] = detail["loc"][1:] or detail["loc"]  # without `body` or `query`
        if request.scope["path"].startswith("/v1/secrets/"):
            detail["input"] = ...  # never repeated, even when it is wrong
        problems.append(problem_of(detail, ()))
    return refusal(InvalidFields(problems))


async def refused_by_fastapi(request: Request, error: HTTPException) -> Response:
    """Word one of FastAPI's own refusals, which are mostly of a path or a method that has no route."""
    asked = f"{request.method} {request.scope['path'][:200]}"
    cause: FleetError = InvalidInput(f"{asked}: {error.detail}")
    if error.status_code in (404, 405):
        await admit(request, role_without_route(request, request.app.state.routes))
        cause = NotFound(f"This cluster has no route {asked}. It runs rayfleet {own_version()}.")
    response = refusal(cause)
    response.status_code = error.status_code
    response.headers.update(error.headers or {})
    return response
